"""`python -m icl.gpu_check`: compare CUDA with the CPU, and time prompting and training.

It needs only torch and transformers, so that it runs on a bare GPU host.
"""

import argparse
import sys
from importlib.util import find_spec

from conformal.errors import InputError
from icl.devices import pick_device
from icl.gpu_check import prompting, training
from icl.torch_settings import use_default_settings


@use_default_settings()
def main(arguments: list[str] | None = None) -> int:
    """0 if every limit holds, 1 if one is missed, 2 with no such device."""
    parser = argparse.ArgumentParser(prog="python -m icl.gpu_check", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-training", action="store_true", help="skip the two timed trainings")
    options = parser.parse_args(arguments)
    try:
        device = pick_device(options.device)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    checks = [training.check_gradients(device), training.check_steps(device)]
    checks += [prompting.check_agreement(device)]
    checks += [prompting.check_retraining(device)] if find_spec("sklearn") else []
    if device.type == "cuda":
        checks += [training.check_learning(device), prompting.check_speed(device)]
        checks += [prompting.time_set(device)]
    if not options.no_training:
        checks += [training.check_goal(goal, device) for goal in training.GOALS]
    has_passed = True
    for check in checks:
        for measurement in check:
            print(measurement, flush=True)
            has_passed &= measurement.has_passed
    return int(not has_passed)
