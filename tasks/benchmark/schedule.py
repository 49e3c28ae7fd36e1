"""From a spec to the list of what will run. Creating it refuses whatever would fail later."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from conformal.errors import InputError
from conformal.learner import Capabilities
from conformal.methods import Full, Method, choose_method
from conformal.scores import as_score
from conformal.validation import check_bounds, check_within_bounds
from icl.options import require_known
from tasks.benchmark.contenders import Contender
from tasks.benchmark.functions import FunctionTrials
from tasks.benchmark.learners import is_in_context, is_interval_method
from tasks.benchmark.priors import PriorSpec, is_prior_factory
from tasks.benchmark.sources import BUNDLED, PACKAGED_PREFIXES, TableColumns, is_file_source
from tasks.benchmark.tables import LabelledTable, TableTrials
from tasks.benchmark.trials import Dataset, Trial
from tasks.engine.grid import split_replicate
from tasks.engine.plugins import is_plugin, load_object
from tasks.engine.spec import prefix_errors, require_distinct
from tasks.engine.steps import seed_for
from tasks.errors import UnavailableError, attribute_errors
from tasks.report.results import OWN_METHOD as OWN_METHOD
lazy from conformal.configuration import choose_score
lazy from conformal.encoding import Encoder
lazy from conformal.labels import Strata
lazy from conformal.learners.inspection import get_capabilities
lazy from icl import InContextRegressor
lazy from icl.devices import pick_device
lazy from icl.priors import FUNCTION_CLASSES, PRIORS

if TYPE_CHECKING:
    from tasks.benchmark.spec import BenchmarkSpec, ContenderSpec, DataSpec

MAX_VALUE_COUNT = 2 * 10**8
"""In one data set's trials, or in one learner's stored predictions for them: 1.6 GB."""
MINIMUM_QUERIES = 30


@dataclass(frozen=True)
class Entry:
    """One contender on one data set."""

    name: str
    spec: ContenderSpec
    contenders: dict[str, Contender]
    """By the name of the method in the spec. A model that is not yet trained has only its name."""
    is_in_context: bool
    stores_predictions: bool


@dataclass(frozen=True)
class Section:
    """One data set, and the contenders that run on it."""

    name: str
    spec: DataSpec
    dataset: Dataset
    entries: list[Entry] = field(default_factory=list)


@dataclass
class Schedule:
    spec: BenchmarkSpec
    sections: list[Section] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    """The `learner`, `dataset` and `reason` of each omission."""
    download_error: UnavailableError | None = None
    """After one failed download, a suite's other tables are not tried: each could take minutes."""

    @classmethod
    def create(cls, spec: BenchmarkSpec) -> Schedule:
        schedule, datasets = cls(spec), spec.list_datasets()
        if spec.device.startswith("cuda"):
            pick_device(spec.device)
        for name, job in spec.models.items():
            with prefix_errors(f"models.{name}"):
                job.job().resolve()
        for name, data in datasets:
            with prefix_errors(f"datasets.{name}"):
                schedule._add_dataset(name, data)
        if schedule.skipped and not any(
            isinstance(s.dataset, TableTrials) for s in schedule.sections
        ):
            for name, data in spec.list_fallback_datasets():
                schedule._add_dataset(name, data)
        for name, contender in spec.list_contenders().items():
            schedule._add_contender(name, contender)
        schedule.sections = [section for section in schedule.sections if section.entries]
        if not schedule.sections:
            reasons = dict.fromkeys(each["reason"] for each in schedule.skipped)
            raise InputError(" ".join(["Nothing can run.", *list(reasons)[:3]]))
        return schedule

    def _add_dataset(self, name: str, data: DataSpec) -> None:
        require_distinct("regimes", data.regimes)
        seed = seed_for(self.spec.seed, data.seed) if data.seed else self.spec.seed
        is_table = _is_table(data.source)
        try:
            if self.download_error and data.source.startswith("openml"):
                raise self.download_error
            dataset = (
                self._split_table(name, data, seed)
                if is_table
                else _draw_prior(data, seed, self.spec.is_leaderboard)
            )
        except UnavailableError as error:
            if self.spec.is_required(name):
                raise
            if data.source.startswith("openml") and error.__cause__:
                self.download_error = error
            self.skipped.append({"learner": "", "dataset": name, "reason": str(error)})
        else:
            self.sections.append(Section(name, data, dataset))

    def _split_table(self, name: str, data: DataSpec, seed: int) -> TableTrials:
        if (data.regimes, data.options, data.instances, data.dim) != (["in-sample"], {}, 1, 1):
            raise InputError("regimes, options, instances and dim apply to function classes only.")
        table = data.load_table(data.source)
        query_count = (
            min(data.queries, MINIMUM_QUERIES) if self.spec.is_leaderboard else data.queries
        )
        if data.rows + query_count > table.count_splittable_rows():
            raise UnavailableError(
                f"{data.rows} rows and {query_count} queries exceed the {len(table.y)} rows of "
                f"{data.source}. Ask for fewer."
            )
        _check_value_count(data.trials * (data.rows + query_count) * (table.X.shape[1] + 2))
        # A file's path is no part of the seed, so that a copy elsewhere gives the same trials.
        key = split_replicate(name)[0] if is_file_source(data.source) else data.source
        as_array = _uses_array(table, data.source) and not self.spec.is_leaderboard
        names = (seed, key, data.dim, "plan")
        return TableTrials(table, data.rows, data.queries, seed_for(seed, "split"), names, as_array)

    def _add_contender(self, name: str, contender: ContenderSpec) -> None:
        errors: list[InputError] = []
        sections = [section for section in self.sections if contender.runs_on(section.name)]
        key = "learners" if name in self.spec.learners else "contenders"
        for section in sections:
            try:
                if errors and isinstance(errors[-1].__cause__, UnavailableError):
                    raise errors[-1]
                with prefix_errors(f"{key}.{name} on {section.name}"):
                    section.entries.append(self._create_entry(name, contender, section))
            except InputError as error:
                errors.append(error)
                reason = str(error.__cause__)
                self.skipped.append({"learner": name, "dataset": section.name, "reason": reason})
        runs_somewhere = self.spec.is_leaderboard and len(errors) < len(sections)
        if errors and not (contender.optional or runs_somewhere):
            raise errors[0]

    def _create_entry(self, name: str, spec: ContenderSpec, section: Section) -> Entry:
        data, models, device = section.spec, self.spec.models, self.spec.device
        if spec.use == "bayes" and isinstance(section.dataset, TableTrials):
            raise InputError("Only a function class has a Bayes predictor.")
        learner = spec.get_learner(section.name, data)
        base = Contender(learner, device=device, seed=spec.seed)
        if job := models.get(learner.use):
            if learner.options:
                raise InputError("A trained model takes no options. Set them under `models`.")
            # A default checkpoint stands in for the model, which is not yet trained.
            model, capabilities = InContextRegressor(), job.get_capabilities()
        else:
            learner.checkpoint(other_names=["bayes", *models])
            if is_interval_method(model := learner.build(device)):
                _check_interval_method(spec)
                return Entry(name, spec, {OWN_METHOD: base}, False, False)
            capabilities = get_capabilities(model)
        methods = {each: _resolve_method(spec, each, capabilities, data) for each in spec.methods}
        trial = section.dataset.draw_trial(0)
        is_array = isinstance(trial.X, np.ndarray)
        row_count, model_count = map(
            max, zip(*(_measure_plan(m, data.rows) for m in methods.values()), strict=True)
        )
        column_count = (
            trial.X if is_array else Encoder().fit(trial.X).transform(trial.X[:1])
        ).shape[1]
        if job:
            job.check_limits(row_count, column_count)
        else:
            learner.check(row_count, column_count, device)
        score = spec.score
        if score == "auto":
            score = choose_score(model, capabilities, next(iter(methods.values()))).name  # type: ignore[assignment]
        _check_score(score, model, capabilities)
        base = replace(base, score=score, side=spec.side, bounds=spec.bounds, by=spec.by)
        _check_bounds_and_strata(base, section.dataset, trial)
        has_full = any(isinstance(method, Full) for method in methods.values())
        if stores_predictions := is_array and not has_full and not self.spec.is_leaderboard:
            query_count = spec.count_trials(data) * len(data.regimes) * data.queries
            _check_value_count(
                query_count * model_count * (1 + len(getattr(as_score(score), "levels", ())))
            )
        contenders = {key: replace(base, method=method) for key, method in methods.items()}
        return Entry(name, spec, contenders, is_in_context(model), stores_predictions)


def _is_table(source: str) -> bool:
    if source in BUNDLED or source.startswith(PACKAGED_PREFIXES):
        return True
    if is_plugin(source):
        return not is_prior_factory(load_object(source))
    if source in PRIORS:
        return False
    if not is_file_source(source):
        require_known(source, [*FUNCTION_CLASSES, *BUNDLED], "source")
    return True


def _uses_array(table: LabelledTable, source: str) -> bool:
    """Files and suites stay frames even if numeric, since a frame's columns are checked."""
    return table.is_numeric and not (is_file_source(source) or source.startswith(PACKAGED_PREFIXES))


def _draw_prior(data: DataSpec, seed: int, is_leaderboard: bool) -> FunctionTrials:
    if keys := list(data.model_dump(include=set(TableColumns.model_fields))):
        raise InputError(f"{keys[0]} applies to tables only. Remove it.")
    prior = PriorSpec(data.source, data.dim, data.options)
    row_count = data.rows + len(data.regimes) * data.queries
    _check_value_count(data.instances * data.trials * row_count * (data.dim + 2))
    if not prior.has_instances() and data.regimes != ["in-sample"]:
        raise InputError("Only a FunctionClass can be queried on a grid. Remove `regimes`.")
    # On a leaderboard, each trial has a new function unless the spec says otherwise.
    count = data.instances * (data.trials if is_leaderboard and data.instances == 1 else 1)
    dataset = FunctionTrials(prior, count, data.rows, data.queries, tuple(data.regimes), seed)
    with attribute_errors(InputError):
        dataset.draw_trial(0)
    return dataset


def _check_interval_method(spec: ContenderSpec) -> None:
    defaults = spec.parse(spec.use)
    for key in ("methods", "method_options", "score", "side", "bounds", "by"):
        if getattr(spec, key) != getattr(defaults, key):
            raise InputError(
                f"{spec.use} makes its own intervals, so `{key}` has no effect. Remove it."
            )


def _resolve_method(
    spec: ContenderSpec, name: str, capabilities: Capabilities, data: DataSpec
) -> Method:
    if name != "auto":
        return spec.create_method(name)
    method = choose_method(capabilities, data.rows, None)
    return spec.create_method(method.name) if method.name in spec.method_options else method


def _measure_plan(method: Method, row_count: int) -> tuple[int, int]:
    """The most rows in one fit, and the number of fits."""
    subsets = method.plan.draw(row_count, 0)
    largest_size = row_count if method.centred_on_all_rows else subsets.get_largest_size()
    return largest_size + isinstance(method, Full), subsets.n_models


def _check_score(score: str, model: Any, capabilities: Capabilities) -> None:
    # A regressor gets a second model for its scale, and an undeclared learner may have one.
    is_declared = hasattr(model, "fit_subsets") and hasattr(model, "get_capabilities")
    output = as_score(score).output
    if is_declared and output != "mean" and not {"scale", output} & set(capabilities.outputs):
        raise InputError("This learner predicts no scale. Use the score 'absolute' or 'signed'.")


def _check_bounds_and_strata(contender: Contender, dataset: Dataset, trial: Trial) -> None:
    if isinstance(dataset, TableTrials):
        check_within_bounds(dataset.table.y, check_bounds(contender.bounds))
    if contender.by is not None:
        count = len(Strata.fit(contender.get_selector(trial.X), trial.X.copy())[0].labels)
        if count > len(trial.y) / 2:
            raise InputError(
                f"by={contender.by!r} gives {count} strata for {len(trial.y)} training rows. "
                "Use a column with few values, or a module:function that bins it."
            )


def _check_value_count(count: int) -> None:
    if count > MAX_VALUE_COUNT:
        raise InputError(
            f"That is {count:.2g} numbers, and the limit is {MAX_VALUE_COUNT:.0g}. "
            "Use fewer trials, rows or queries, or several data sets."
        )
