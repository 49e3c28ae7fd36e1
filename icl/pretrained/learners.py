"""The scikit-learn estimators, and the loading of their packages and checkpoints."""

import copy
import os
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, ClassVar

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble
from conformal.schema import TypedTable
from conformal.subsets import Subsets
from conformal.validation import check_integer
from icl.devices import pick_device
from icl.estimator import SubsetRegressor
from icl.pretrained.backend import Backend
from icl.pretrained.ensemble import CacheBudget, PretrainedEnsemble
from icl.torch_settings import use_default_settings

AUTO_ROW_LIMITS = {"cpu": (50, 1000), "cuda": (200, 5000)}
"""The most rows for which `method="auto"` takes jackknife+, and CV+."""


class PretrainedRegressor(SubsetRegressor):
    """A network from another package, with that package's preprocessing fitted on each subset.

    Parameters
    ----------
    model : the path of a checkpoint file, or the file name of a published one, which the package
        downloads. None selects the package's default.
    n_estimators : the number of preprocessed copies of each subset. None selects the package's
        default. Time and memory are proportional to it.
    device : "auto" (CUDA where there is one), "cpu", "cuda" or "cuda:N".
    random_state : the seed of the package's preprocessing, which is the same for all subsets.
    cache_bytes : the memory for encoded subsets. Any beyond it are encoded again by each `predict`.
    """

    network_name: ClassVar[str]
    """In lower case, also the name of the package and of the extra that installs it."""
    _cache_budget: CacheBudget

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        n_estimators: int | None = None,
        device: str = "auto",
        random_state: int | None = 0,
        cache_bytes: int = 1 << 30,
    ) -> None:
        self.model = model
        self.n_estimators = n_estimators
        self.device = device
        self.random_state = random_state
        self.cache_bytes = cache_bytes

    @property
    def required_packages(self) -> tuple[str, ...]:
        return *super().required_packages, self.network_name.lower()

    @use_default_settings()
    def load_backend(self) -> Backend:
        """The network, read again only when its file or the options change."""
        package = self.network_name.lower()
        if find_spec(package) is None:
            raise InputError(
                f"{self.network_name} needs the {package} extra: pip install 'icj[{package}]'."
            )
        # Refitting an uncached subset must reproduce it, so the seed is never left unset.
        seed = 0 if self.random_state is None else self.random_state
        check_integer("random_state", seed, 0)
        check_integer("cache_bytes", self.cache_bytes, 0)
        options = {"random_state": int(seed)}
        if self.n_estimators is not None:
            check_integer("n_estimators", self.n_estimators, 1)
            options["n_estimators"] = int(self.n_estimators)
        model = _locate_checkpoint(self.model)
        stamp = (model.stat().st_mtime_ns, model.stat().st_size) if isinstance(model, Path) else ()
        return _load_backend(self.network_name, model, stamp, self.device, **options)

    def get_capabilities(self) -> Capabilities:
        backend = self.load_backend()
        limits = (min(limit, backend.max_rows) for limit in AUTO_ROW_LIMITS[backend.device.type])
        return Capabilities(("mean", "quantiles"), "typed", backend.max_rows, *limits)

    def _fit_table(self, table: TypedTable, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        # A table that needs encoding takes several calls of `_fit_floats`, which share one budget.
        learner = copy.copy(self)
        learner._cache_budget = CacheBudget(self.cache_bytes)
        return SubsetRegressor._fit_table(learner, table, y, subsets, seed)

    def _fit_floats(self, X: Floats, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        backend = self.load_backend()
        if (row_count := subsets.get_largest_size()) > backend.max_rows:
            raise InputError(
                f"Got {row_count:,} rows in one context; {self.network_name} takes at most "
                f"{backend.max_rows:,} on {backend.device}. Use fewer rows, or smaller bags."
            )
        return PretrainedEnsemble(backend, X, y, subsets, self._cache_budget)


class TabICL(PretrainedRegressor):
    """TabICL, from the `tabicl` extra. `PretrainedRegressor` describes the parameters."""

    network_name = "TabICL"


class TabPFN(PretrainedRegressor):
    """TabPFN, from the `tabpfn` extra. `PretrainedRegressor` describes the parameters."""

    network_name = "TabPFN"


def _locate_checkpoint(model: str | os.PathLike[str] | None) -> Path | str | None:
    """An existing file as a Path, and a published file name as a string."""
    if model is None:
        return None
    if (path := Path(model).expanduser()).is_file():
        return path.resolve()
    if model == path.name and path.suffix in (".ckpt", ".safetensors"):
        return path.name
    raise InputError(
        f"model={os.fspath(model)!r} is not a file. Give the path of a checkpoint, or the file "
        "name of a published one."
    )


@lru_cache(maxsize=2)
def _load_backend(
    name: str, model: Path | str | None, stamp: object, device: str, **options: Any
) -> Backend:
    backend_class = getattr(
        import_module(f"{__package__}.{name.lower()}_backend"), f"{name}Backend"
    )
    torch_device = pick_device(device)
    description = f"the {name} checkpoint {model}" if model else f"the default {name} checkpoint"
    try:
        backend: Backend = backend_class(model, torch_device, options)
    except InputError:
        raise
    except UnpicklingError as error:
        # torch's own message advises unsafe loading.
        raise InputError(
            f"Cannot load {description}: it is damaged, or holds objects other than weights."
        ) from error
    except Exception as error:
        # The packages report a failed download or a wrong file with many exception types.
        raise InputError(f"Cannot load {description}: {type(error).__name__}: {error}") from error
    return backend
