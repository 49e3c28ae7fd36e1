"""Conversion of a `random_state` argument to an integer seed."""

from numbers import Integral
from typing import Any

import numpy as np

from conformal.errors import InputError


def draw_seed(random_state: Any) -> int:
    """An integer is returned unchanged. A Generator or RandomState is advanced by one draw."""
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32:
        return int(random_state)
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    raise InputError(
        "random_state must be None, an integer from 0 to 2**32 - 1, or a NumPy Generator or "
        f"RandomState; got {random_state!r}."
    )
