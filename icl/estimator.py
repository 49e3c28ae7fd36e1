"""What the two learners share as scikit-learn estimators."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from conformal.arrays import Floats, Table
from conformal.batch import Dataset, DatasetPrediction, predict_dataset
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble, Prediction, get_all_rows_fit
from conformal.learners.encoded import fit_encoded
from conformal.plans import AllRows, Plan
from conformal.schema import Schema, TypedTable
from conformal.subsets import Subsets
from conformal.validation import check_finite_targets
from icl.torch_settings import use_default_settings

GPU_BATCH_SIZE = 64


class SubsetRegressor(RegressorMixin, BaseEstimator):
    """A learner over tables as they come, for which an ordinary fit is the plan with all rows."""

    is_refitted_on_load: ClassVar[bool] = True

    @property
    def required_packages(self) -> tuple[str, ...]:
        """What a saved model needs beyond the dependencies of `conformal`."""
        return "safetensors", "torch"

    def _fit_floats(self, X: Floats, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        raise NotImplementedError

    def _predict_floats(
        self, datasets: Sequence[Dataset], subsets: Sequence[Subsets]
    ) -> list[DatasetPrediction]:
        """Finite data sets of one shape, each with at least one subset."""
        raise NotImplementedError

    def _fit_table(self, table: TypedTable, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        use_blocks = subsets.holds_out_each_row()
        return fit_encoded(
            partial(self._fit_floats, seed=seed), table, y, subsets, seed, use_blocks
        )

    def get_capabilities(self) -> Capabilities:
        return Capabilities(inputs="typed")

    def get_batch_size(self) -> int:
        """How many data sets to pass to `predict_datasets` at once."""
        return 1

    @use_default_settings()
    def predict_datasets(self, datasets: Sequence[Dataset], plan: Plan) -> list[DatasetPrediction]:
        """Each data set's held-out and query predictions; on a GPU, computed together."""
        subsets = [plan.draw(len(data.y), data.seed) for data in datasets]
        results, by_shape = {}, defaultdict(list)
        is_batched = self.get_batch_size() > 1
        for index, data in enumerate(datasets):
            if is_batched and subsets[index].n_models and _is_encoded(data):
                by_shape[data.X.shape, data.queries.shape].append(index)
            else:
                results[index] = predict_dataset(self, data, subsets[index])
        for indices in by_shape.values():
            batch = [datasets[i] for i in indices], [subsets[i] for i in indices]
            results.update(zip(indices, self._predict_floats(*batch), strict=True))
        return [results[index] for index in range(len(datasets))]

    @use_default_settings()
    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> Ensemble:
        schema, table = read_table(X)
        y = np.asarray(column_or_1d(y, warn=True), dtype=np.float64)
        check_consistent_length(table, y)
        check_finite_targets(y)
        subsets = plan.draw(len(y), seed)
        result = TableEnsemble(schema, self.create_snapshot(), table, y.copy(), subsets, seed)
        vars(result)["ensemble"] = self._fit_table(table, y, subsets, seed)
        return result

    def create_snapshot(self) -> Self:
        """An unfitted copy, which later changes to the options or their files do not affect."""
        snapshot: Self = clone(self)
        return snapshot

    def fit(self, X: Table, y: Any) -> Self:
        if not isinstance(X, TypedTable):
            validate_data(self, X, y, skip_check_array=True)
        self.ensemble_ = self.fit_subsets(X, y, AllRows(), seed=0)
        return self

    def predict(self, X: Table, return_std: bool = False) -> Any:
        """[Q] means, and with `return_std` also the scales of a model that predicts them."""
        check_is_fitted(self)
        prediction = self.ensemble_.predict(X)[:, 0]
        if return_std and prediction.scale is None:
            raise InputError("This model predicts no scale. Omit return_std.")
        return (prediction.mean, prediction.scale) if return_std else prediction.mean

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@dataclass(frozen=True)
class TableEnsemble:
    """An ensemble over typed tables, with the schema of the table that the user gave, if any.

    The stored state of an in-context fit is its arguments, and loading repeats it: caches and
    factorisations take hundreds of times the memory of the table.
    """

    schema: Schema | None
    learner: SubsetRegressor
    table: TypedTable
    y: Floats
    subsets: Subsets
    seed: int

    @property
    def is_refitted_on_load(self) -> bool:
        return self.learner.is_refitted_on_load

    @cached_property
    @use_default_settings()
    def ensemble(self) -> Ensemble:
        return self.learner._fit_table(self.table, self.y, self.subsets, self.seed)

    @use_default_settings()
    def held_out(self) -> Prediction:
        return self.ensemble.held_out()

    @use_default_settings()
    def predict(self, X: Table) -> Prediction:
        return self.ensemble.predict(X if self.schema is None else self.schema.read(X))

    def on_all_rows(self) -> Ensemble | None:
        ensemble = AllRowsEnsemble(self)
        return ensemble if ensemble.ensemble else None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state if self.is_refitted_on_load else state | {"ensemble": self.ensemble}


@dataclass(frozen=True)
class AllRowsEnsemble:
    """The fit on all rows that `source` has for free."""

    source: TableEnsemble

    @cached_property
    def ensemble(self) -> Any:
        return get_all_rows_fit(self.source.ensemble)

    @use_default_settings()
    def held_out(self) -> Prediction:
        return self.ensemble.held_out()  # type: ignore[no-any-return]

    @use_default_settings()
    def predict(self, X: Table) -> Prediction:
        schema = self.source.schema
        return self.ensemble.predict(X if schema is None else schema.read(X))  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source}


def read_table(X: Table) -> tuple[Schema | None, TypedTable]:
    if isinstance(X, TypedTable):
        return None, X
    schema = Schema.infer(X)
    return schema, schema.read(X)


def _is_encoded(data: Dataset) -> bool:
    """Whether the data set is valid and encoding would leave it unchanged."""
    X, y, queries = arrays = data[:3]
    return (
        all(isinstance(array, np.ndarray) and array.dtype == np.float64 for array in arrays)
        and (X.ndim, X.shape[:1], X.shape[1:]) == (2, y.shape, queries.shape[1:])
        and X.size > 0
        and len(X) > 1
        and all(np.isfinite(array).all() for array in arrays)
    )
