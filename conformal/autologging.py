"""MLflow's autologging would create a run for each of the many fits within one conformal fit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def suspend_autologging() -> Iterator[None]:
    # Autologging is off unless the user has imported this module.
    module = sys.modules.get("mlflow.utils.autologging_utils")
    # `disable_autologging` enables it on exit, so it must not be nested.
    is_enabled = module is not None and not vars(module).get("_AUTOLOGGING_GLOBALLY_DISABLED")
    with module.disable_autologging() if module and is_enabled else nullcontext():
        yield
