"""The `tabular` model against the usual learners, on repeated splits of real tables."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from conformal.encoding import Encoder
from conformal.errors import InputError
from conformal.methods import Full, as_method
from conformal.quantile import get_minimum_row_count
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.learners import LearnerSpec, is_interval_method
from tasks.benchmark.metrics import THIRDS
from tasks.benchmark.schedule import MINIMUM_QUERIES, OWN_METHOD
from tasks.benchmark.sources import BUNDLED, TableColumns
from tasks.benchmark.submission import collect_metrics, submit_evaluation
from tasks.benchmark.tables import LabelledTable, TableTrials
from tasks.engine.spec import Alpha, Count, ScoreName, Spec, create_optional_field
from tasks.engine.steps import seed_for
from tasks.report.results import Results, summarise
from tasks.studies.tables import plot_score_ratios

BY = ("dataset", "rows", "learner", "method", "score", "alpha")
DEFAULT_MODEL = "tabular"
NOTE = (
    "`ratio` is the mean interval score over that of the best peer on the same splits; under 1, "
    "{ours} wins. A table is left out at the sizes that it is too short for."
)


class TableFile(TableColumns):
    path: str
    target: str | int | None = "last"
    ignore: list[str | int] = []

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, values: Any) -> Any:
        return {"path": values} if isinstance(values, str) else values

    def read_table(self) -> tuple[str, LabelledTable]:
        """The file's stem, and its rows."""
        return Path(self.path).stem, self.add_bounds(self.read_file(self.path))


class TablesSpec(Spec):
    files: list[TableFile] = Field([], description="By default, scikit-learn's bundled tables.")
    rows: Annotated[list[PositiveInt], Field(min_length=1)] = Field(
        [100], description="To train on."
    )
    queries: int = Field(300, ge=MINIMUM_QUERIES, description="The most test rows in a split.")
    trials: Count = 5
    alpha: Alpha = 0.1
    model: LearnerSpec = LearnerSpec(use=DEFAULT_MODEL)
    method: str = "jackknife+"
    score: ScoreName = create_optional_field("normalized", "The score of `model`.")
    peers: Annotated[dict[str, LearnerSpec], Field(min_length=1)]
    peer_method: str = "cv+"
    peer_scores: Annotated[list[ScoreName], Field(min_length=1)] = Field(["absolute", "normalized"])

    @cached_property
    def tables(self) -> dict[str, LabelledTable]:
        if not self.files:
            return {name: TableColumns().load_table(name) for name in BUNDLED}
        tables = [file.read_table() for file in self.files]
        counts = Counter(stem for stem, _ in tables)
        return {
            stem if counts[stem] == 1 else f"{stem} ({number})": table
            for number, (stem, table) in enumerate(tables, 1)
        }

    @property
    def model_name(self) -> str:
        """The `learner` of the model's rows: what it uses, marked if a peer has that name."""
        use = self.model.use
        return f"{use} (model)" if use in self.peers and use != DEFAULT_MODEL else use

    def _collect_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        omitted = ("peer_scores", "rows", "files")
        omitted += (
            () if configuration["learner"] == self.model_name else ("model.use", "model.options")
        )  # type: ignore[assignment]
        settings = super()._collect_settings(configuration)
        files = [
            each for each in self.files if configuration["dataset"].startswith(Path(each.path).stem)
        ]
        settings = {key: value for key, value in settings.items() if not key.startswith(omitted)}
        return settings | {"file": [each.model_dump(mode="json") for each in files]}

    def sizes(self, available: int) -> list[int]:
        return [rows for rows in sorted(set(self.rows)) if rows + MINIMUM_QUERIES <= available]

    def check(self) -> None:
        methods = [as_method(name) for name in (self.method, self.peer_method) if name != "auto"]
        if self.model_name in self.peers:
            raise InputError(f"A peer cannot be called {self.model_name!r}. Give it another name.")
        # The signed score calibrates each side at alpha / 2.
        tail_count = 2 if "signed" in (self.score, *self.peer_scores) else 1
        if min(self.rows) < (needed := max(2, get_minimum_row_count(self.alpha / tail_count))):
            raise InputError(f"At alpha={self.alpha:g}, {needed} rows are needed. Raise `rows`.")
        for name, table in self.tables.items():
            if not (sizes := self.sizes(table.count_splittable_rows())):
                raise InputError(
                    f"{name} has {len(table.y)} rows: too few to train on {min(self.rows)} and "
                    f"test on {MINIMUM_QUERIES}{' of other groups' * (table.groups is not None)}. "
                    "Lower `rows`."
                )
            if table.groups is not None and any(isinstance(each, Full) for each in methods):
                raise InputError(f"{name} has a `group`, which full conformal cannot take.")
            _check_unit_count(name, table, sizes[0], needed)
            columns = Encoder().fit(table.X).transform(table.X[:1]).shape[1]
            for learner in (self.model, *self.peers.values()):
                learner.check(sizes[-1], columns, self.device)


def _check_unit_count(name: str, table: LabelledTable, row_count: int, required_count: int) -> None:
    """Refuse groups or strata with which a typical split gives infinite intervals."""
    units = np.arange(len(table.y)) if table.groups is None else table.groups
    strata = np.zeros(len(units)) if table.strata is None else table.strata
    count = pd.Series(units).groupby(strata).nunique().min() * row_count / len(units)
    if count < required_count:
        kind = "rows" if table.groups is None else "groups"
        kind += " in the smallest stratum" * (table.strata is not None)
        raise InputError(
            f"{row_count} rows of {name} hold about {count:.1f} {kind}, and finite intervals need "
            f"{required_count}. Raise `rows` or `alpha`."
        )


def run(spec: TablesSpec) -> Results:
    ours = spec.model_name
    entries = [(ours, spec.model, spec.method, spec.score)] + [
        (name, peer, spec.peer_method, score)
        for score in dict.fromkeys(spec.peer_scores)
        for name, peer in spec.peers.items()
    ]
    protocol = Protocol(range(spec.trials), (spec.alpha,), ("seconds", "thirds"))
    submissions = []
    for dataset, table in spec.tables.items():
        seed = seed_for(spec.seed, dataset)
        for row_count in spec.sizes(table.count_splittable_rows()):
            trials = TableTrials(table, row_count, spec.queries, seed, (seed,))
            for name, learner, method, score in entries:
                contender = Contender(learner, method, score, device=spec.device)
                if is_interval_method(learner.build(spec.device)):
                    # One stored result serves as its entry under every score.
                    contender, method = Contender(learner, device=spec.device), OWN_METHOD
                labels = dict(zip(BY[:5], (dataset, row_count, name, method, score), strict=True))
                submissions.append(submit_evaluation(labels, trials, contender, protocol))
    metrics, failures = collect_metrics(submissions)
    means = summarise(metrics, BY)
    columns = [*BY[:5], "coverage", "guarantee", "width", "interval_score", *THIRDS, "seconds"]
    results = Results(
        metrics, BY, {"Every learner": means[[*columns, "cached"]]}, failures=failures
    )
    against = {score: _compare_with_best(means, ours, score) for score in spec.peer_scores}
    summary = pd.concat([table[table["learner"] == ours] for table in against.values()])
    if summary.empty:
        return results
    overall = _summarise_tables(summary)
    return replace(
        results,
        finding="\n".join(_describe(overall, ours, spec.alpha)),
        summary=summary[
            ["dataset", "rows", "coverage", "width", "peer_score", "best_peer", "ratio"]
        ],
        tables={"Over all tables": overall, **results.tables},
        figures={
            f"Against peers with {s} scores": plot_score_ratios(t)
            for s, t in against.items()
            if len(t)
        },
        notes=[NOTE.format(ours=ours)],
    )


def _compare_with_best(means: pd.DataFrame, ours: str, score: str) -> pd.DataFrame:
    """Ours and the peers with this score, each beside the best of those peers on its table."""
    is_ours = means["learner"] == ours
    peers = means[~is_ours & (means["score"] == score)]
    best = peers.sort_values("interval_score").drop_duplicates(["dataset", "rows"])
    best = best[["dataset", "rows"]].assign(
        best_peer=best["learner"], lowest=best["interval_score"]
    )
    table = pd.concat([means[is_ours], peers]).merge(best)
    return table.assign(peer_score=score, ratio=table["interval_score"] / table["lowest"])


def _summarise_tables(summary: pd.DataFrame) -> pd.DataFrame:
    return summary.groupby(["peer_score", "rows"], as_index=False).agg(
        tables=("dataset", "size"),
        coverage=("coverage", "mean"),
        ratio=("ratio", lambda ratios: float(np.exp(np.log(ratios).mean()))),
        losses=("ratio", lambda ratios: int((ratios > 1).sum())),
    )


def _describe(overall: pd.DataFrame, ours: str, alpha: float) -> list[str]:
    return [
        f"With {row['rows']} rows, {ours} has {row['ratio']:.3f} times the interval score of the "
        f"best peer with {row['peer_score']} scores, and loses on {row['losses']} of "
        f"{row['tables']} tables. It covers {row['coverage']:.1%}, against a target of "
        f"{100 * (1 - alpha):g}%."
        for row in overall.to_dict("records")
    ]
