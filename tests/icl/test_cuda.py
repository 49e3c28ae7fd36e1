"""`gpu_check`, and the faults of CUDA training, emulated on the CPU."""

import os
import subprocess
import sys
import warnings
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformal.errors import InputError
from icl import devices, gpu_check
from icl.gpu_check import prompting, training
from icl.networks import block, gpt2
from icl.priors import Batch
from icl.training import Job, step

CPU = torch.device("cpu")
TINY_JOB = Job(
    "gpt2",
    network={"width": 32, "layers": 2, "max_context": 12},
    recipe={"steps": 300, "batch": 32, "learning_rate": 0.01},
)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    device = torch.device("cuda")
    checks = [training.check_gradients, training.check_steps, training.check_learning]
    checks += [prompting.check_agreement, prompting.check_retraining]
    assert [str(m) for check in checks for m in check(device) if not m.has_passed] == []


def test_the_check_runs_with_only_torch_and_transformers():
    absent = ["sklearn", "scipy", "pandas", "pydantic", "prefect", "mlflow", "threadpoolctl"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from icl.gpu_check import main
assert main(["--device", "cuda"]) == 2
sys.exit(main(["--device", "cpu", "--no-training"]))
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "finds 0 CUDA GPUs" in done.stderr
    assert done.stdout.count("ok, at") == 3 + len(prompting.COLUMN_COUNTS)


@pytest.mark.filterwarnings("ignore::icl.training.UntrainedModelWarning")
def test_an_undertrained_model_misses_its_goal():
    job = Job("gpt2", network={"width": 16, "layers": 1}, recipe={"steps": 1})
    seconds, width = training.check_goal(training.Goal(job, 600, 0.57), CPU, dataset_count=2)
    assert (seconds.has_passed, width.has_passed) == (True, False)


@pytest.mark.usefixtures("use_batches")
def test_the_speed_check_compares_results_and_holds_both_targets(monkeypatch):
    monkeypatch.setattr(prompting, "ROW_COUNT", 6)
    monkeypatch.setattr(prompting, "FOLDS", prompting.LeaveOneOut().draw(6, 0))
    milliseconds = iter([10, 4, 2])
    monkeypatch.setattr(
        prompting, "measure_milliseconds", lambda function, _: (next(milliseconds), function())
    )
    missed = [m for m in prompting.check_speed(CPU, batch_size=2) if not m.has_passed]
    assert [(m.name, m.value) for m in missed] == [("GPT-2 small, float16: speed-up", 5)]


@pytest.fixture
def emulate_cudnn(monkeypatch):
    """Attention as on a Hopper GPU: under autocast, with cuDNN enabled, the backward pass reads
    the output's gradient with the strides of the first gradient of that shape."""
    cached_strides = {}

    def misread(gradient):
        strides = cached_strides.setdefault(gradient.shape, gradient.stride())
        return gradient.as_strided(gradient.shape, strides)

    def attend(q, k, v):
        output = block.attend_causally(q, k, v)
        if step_flags["bfloat16"] and torch.backends.cuda.cudnn_sdp_enabled():
            output.register_hook(misread)
        return output

    # Products stay in float32, which a CPU without native bfloat16 computes much faster.
    step_flags, compute_loss = {}, step.Step.compute_loss

    def record_flags(self, *arguments):
        step_flags["bfloat16"] = self.recipe.bfloat16
        return compute_loss(self, *arguments)

    monkeypatch.setattr(step, "has_bfloat16", lambda device: False)
    monkeypatch.setattr(step.Step, "compute_loss", record_flags)
    monkeypatch.setattr(gpt2, "attend_causally", attend)


def enable_cudnn(monkeypatch):
    backends = [*step.ATTENTION_BACKENDS, SDPBackend.CUDNN_ATTENTION]
    monkeypatch.setattr(step, "ATTENTION_BACKENDS", backends)


def use_two_gradient_layouts(monkeypatch):
    def compute_loss(self, batch, context, objective):
        tokens = self._embed(gpt2.interleave(batch.x, batch.y)[:, : 2 * context + 1], 0)
        *layers, last = self.blocks()
        for layer in layers:
            tokens = layer.finish(tokens, gpt2.attend_causally(*layer.project(tokens)))
        attended = gpt2.attend_causally(*last.project(tokens))[:, :, ::2]
        prediction = self._read(last.finish(tokens[:, ::2], attended))
        return objective(prediction, Batch(*(part[:, : context + 1] for part in batch)))

    monkeypatch.setattr(gpt2.GPT2Network, "loss", compute_loss)


@pytest.mark.usefixtures("emulate_cudnn")
@pytest.mark.parametrize("has_cudnn", [False, True])
@pytest.mark.parametrize("has_two_layouts", [False, True])
def test_either_fix_alone_gives_right_gradients(has_cudnn, has_two_layouts, monkeypatch):
    if has_cudnn:
        enable_cudnn(monkeypatch)
    if has_two_layouts:
        use_two_gradient_layouts(monkeypatch)
    (cosine,) = training.check_gradients(CPU)
    assert cosine.has_passed != (has_cudnn and has_two_layouts)


@pytest.mark.usefixtures("emulate_cudnn")
def test_the_check_exits_with_1_under_the_fault(monkeypatch, capsys):
    enable_cudnn(monkeypatch)
    use_two_gradient_layouts(monkeypatch)
    monkeypatch.setattr(prompting, "COLUMN_COUNTS", {})
    assert gpu_check.main(["--device", "cpu", "--no-training"]) == 1
    (missed,) = [line for line in capsys.readouterr().out.splitlines() if "MISSED" in line]
    assert "gradient cosine" in missed


@pytest.mark.usefixtures("emulate_cudnn")
@pytest.mark.filterwarnings("ignore::icl.training.UntrainedModelWarning")
def test_the_learning_check_fails_under_the_fault_only(monkeypatch):
    assert [str(m) for m in training.check_learning(CPU, TINY_JOB) if not m.has_passed] == []
    enable_cudnn(monkeypatch)
    use_two_gradient_layouts(monkeypatch)
    assert not next(training.check_learning(CPU, TINY_JOB)).has_passed


@pytest.mark.parametrize("backends", [[SDPBackend.CUDNN_ATTENTION], [SDPBackend.MATH]])
def test_a_step_keeps_the_callers_attention_backends(backends):
    parts = TINY_JOB.resolve()
    batch = parts.prior.sample(2, 5, torch.Generator())
    with sdpa_kernel(backends):
        step.Step(parts.network(parts.config), parts.recipe)(batch, 4, 0.01)
        flags = torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()
    assert flags == (SDPBackend.CUDNN_ATTENTION in backends, False)


def test_each_graph_is_captured_on_a_stream_of_its_own_device(monkeypatch):
    current_devices, captures = [], []

    @contextmanager
    def select_device(device):
        current_devices.append(device)
        yield
        current_devices.pop()

    @contextmanager
    def capture(graph, pool=None, stream=None):
        captures.append((current_devices[-1].index, stream.device.index))
        yield

    cuda = mock.MagicMock(device=select_device, graph=capture)
    cuda.Stream = lambda device: mock.Mock(device=device)
    parts = TINY_JOB.resolve()
    steps = [step.Step(parts.network(parts.config), parts.recipe) for _ in range(2)]
    monkeypatch.setattr(step, "torch", mock.Mock(wraps=torch, cuda=cuda))
    for index in range(2):
        current = steps.pop()
        weight = current.optimizer.state()[0].zero_()
        current.device = torch.device("cuda", index)
        current.run = lambda *_, weight=weight: weight.add_(1)
        current.graphs = step._GraphCache(current.device)
        for _ in range(2):
            current(parts.prior.sample(2, 5, torch.Generator()), 4, 0.01)
        # The warm-up is undone. This mock executes the capture, and not the replays.
        assert (weight == 1).all()
        graphs = weakref.ref(current.graphs)
        del current
        assert graphs() is None, "The graphs must not wait for the garbage collector."
    assert captures == [(0, 0), (1, 1)]


@pytest.fixture
def old_driver(monkeypatch):
    """NVML lists a GPU, and the first kernel fails."""
    error = RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", kernel := mock.Mock(side_effect=error))
    devices._run_trial_kernel.cache_clear()
    yield kernel
    devices._run_trial_kernel.cache_clear()


def test_auto_falls_back_to_the_cpu_after_one_trial_kernel(old_driver):
    with pytest.warns(UserWarning, match="driver on your system is too old. Using the CPU"):
        assert [devices.pick_device("auto") for _ in range(2)] == [CPU, CPU]
    assert old_driver.call_count == 1
    with pytest.raises(InputError, match=r"too old\. Update the NVIDIA driver"):
        devices.pick_device("cuda")


def test_the_device_cpu_runs_no_trial_kernel(old_driver):
    with warnings.catch_warnings(action="error"):
        assert devices.pick_device("cpu") == CPU
    assert not old_driver.called
