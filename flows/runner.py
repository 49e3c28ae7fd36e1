"""What every flow gets around its own steps: Prefect, MLflow, Dask, the verdict and the report."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import FailedRun
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Failed

from conformal.errors import InputError
from flows.options import Options
from flows.preparation import prepare_spec
from flows.recovery import close_crashed_runs
from flows.registry import find_experiment, load_spec
from flows.summary import publish_summary
from flows.variants import run_variants
from tasks.engine.cluster import dask_cluster
from tasks.engine.dispatch import PrefectDispatcher, shorten_error_logs
from tasks.engine.grid import flatten
from tasks.engine.isolation import stop_worker
from tasks.engine.spec import Spec
from tasks.engine.steps import RunContext, dispatching
from tasks.errors import AlarmError, ContenderError, RunError
from tasks.files import content_digest
from tasks.report import bundle, history
from tasks.report.alarms import Verdict, detect_regressions
from tasks.report.figure_cache import store_figures
from tasks.report.outputs import write_outputs
from tasks.report.results import Failure, Results
from tasks.report.text import format_summary
from tasks.tracking import mlflow_logging
from tasks.tracking.tracker import Run, Tracker, TrackingError
from tasks.workspace.directory import Workspace
from tasks.workspace.provenance import get_user_commit, provenance
from tasks.workspace.runs import RunRecord, read_run_records


@dataclass(frozen=True)
class Outcome:
    report: Path
    models: dict[str, str]
    """The URI of each registered model."""
    results: Results


def deployable(name: str) -> Flow[..., Any]:
    """The flow of one experiment, with typed parameters, as schedules and workers run it."""
    experiment = find_experiment(name)

    def run(spec: Any, settings: list[str] = [], options: Options = Options()) -> Any:  # noqa: B006, B008
        """Run an experiment.

        Args:
            spec: A preset's name, a TOML file, or the spec itself.
            settings: Changes to the spec, each as key=value.
            options: How to carry the run out.
        """
        os.environ["ICJ_HOME"] = str(Workspace.current().root)
        shorten_error_logs()
        try:
            if options.out and not (options.folder or options.out.is_absolute()):
                raise InputError(
                    f"A worker's own directory is temporary, so {options.out} would be lost. "
                    "Give `out` as an absolute path, or set `folder`."
                )
            if not options.folder:
                Tracker.current().check_artifact_location()
            with chdir(options.folder or "."), Workspace.current().guard_disk_space():
                source = spec if isinstance(spec, str) else spec.model_dump(exclude_unset=True)
                chosen = load_spec(source, settings, name)
                chosen, digest = prepare_spec(chosen, options)
                with get_client(sync_client=True) as client:
                    tags = [*flow_run.tags, f"seed={chosen.seed}"]
                    client.update_flow_run(flow_run.id, tags=tags)
                execute_spec(chosen, digest, options)
        except (InputError, RunError) as error:
            return Failed(message=str(error))
        return None

    run.__annotations__["spec"] = str | experiment.spec
    run.__name__, run.__qualname__, run.__module__ = name, name, "flows.deployed"
    return Flow(
        run, name=name, description=experiment.description, persist_result=False, log_prints=True
    )


def run_now(spec: Spec, digest: str, options: Options) -> Outcome:
    """Run a spec from `prepare_spec`, as a flow in this process."""
    outcomes: list[Outcome | Exception] = []  # Dask pickles this closure with the flow.

    def run(spec_values: dict[str, Any]) -> Any:
        try:
            outcomes.append(execute_spec(spec, digest, options))
        except (InputError, RunError) as error:
            outcomes.append(error)
            return Failed(message=str(error))  # Raising would add a traceback to Prefect's page.
        return None

    flow = Flow(
        run,
        name=spec.flow,
        flow_run_name=lambda: spec.name,
        persist_result=False,
        validate_parameters=False,
    )
    try:
        with suppress(FailedRun):
            flow(spec.model_dump(mode="json"))
    finally:
        # The server may stop next, so Prefect's background senders must finish now.
        APILogHandler().flush()
        EventsWorker.drain_all(timeout=2)  # Prefect has no public flush for events.
    (outcome,) = outcomes
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def execute_spec(spec: Spec, digest: str, options: Options) -> Outcome:
    workspace, tracker = Workspace.current(), Tracker.current()
    tracker.reconcile_runs()
    close_crashed_runs(workspace)
    tags = {f"icj.{key}": value for key, value in provenance().items()}
    tags |= {"icj.spec": digest, "icj.flow_run": str(flow_run.id), "mlflow.source.name": "icj"}
    tags |= {"icj.user_commit": get_user_commit(Path.cwd())}
    experiment = tracker.get_or_create_experiment(spec.name)
    with workspace.lock("runs"):
        record = RunRecord.start(workspace, spec.name, digest, str(flow_run.id))
        number = sum(each.name == spec.name for each in read_run_records(workspace))
    title, tags["icj.run_number"] = f"{spec.name} #{number}", str(number)
    with tracker.create_run(experiment, title, tags).running() as run:
        run.log(flatten(spec.model_dump(mode="json")))
        context = RunContext(
            remeasure=options.remeasure, journal=record.journal, curve=run.log_curve_point
        )
        with _dispatch_steps(context, options.cluster, run) as digests:
            results = run_variants(find_experiment(spec.flow).run, spec)
        # Files first: whatever happens to a server from here on, the results are safe.
        facts = {"run": title, "seed": str(spec.seed), **provenance(), "MLflow": run.url}
        verdict = _save_results(spec, results, options, record, facts, digests)
        page = (options.out or record.output) / "report.html"
        _print_summary(results, verdict, page)
        problems = [*Failure.describe(results.failures), *(f"ALARM {a}" for a in verdict.alarms)]
        publish_summary(spec.name, results, problems, run, page)
        run.log_artifacts(record.output)
        children = mlflow_logging.log_configurations(run, results, spec, tags)
        mlflow_logging.log_description(run, results, problems, children)
        models = mlflow_logging.log_models(run, results)
        run.log(tags={"icj.alarms": " ".join(verdict.alarms) or "none"})
        if results.failures:
            remedy = f"The results of the others are in {page}."
            raise ContenderError("\n".join([*Failure.describe(results.failures), remedy]), page)
        if verdict.alarms and options.strict:
            raise AlarmError("\n".join(["This run regressed.", *verdict.alarms]), page)
    return Outcome(page, models, results)


def _save_results(
    spec: Spec,
    results: Results,
    options: Options,
    record: RunRecord,
    facts: dict[str, str],
    digests: dict[str, str],
) -> Verdict:
    """Compare the results with their history, and write the outputs."""
    baselines = history.read_baselines(spec, results, options.fresh, record)
    verdict = detect_regressions(results.metrics, results.by, baselines, results.expects_infinite)
    verdict = replace(verdict, alarms=[*results.alarms, *verdict.alarms])
    values = spec.model_dump(mode="json")
    write_outputs(
        record.output, results, verdict, values, facts, store_figures(results, values, record)
    )
    trained = {
        name: content_digest(step.directory / "checkpoint" / "model.safetensors")
        for name, step in results.models.items()
    }
    bundle.write_bundle(record.output, values, digests, trained, verdict.configurations)
    if options.out:
        bundle.copy_files(record.output, options.out)
    record.mark("failed" if results.failures else "regressed" if verdict.alarms else "passed")
    return verdict


@contextmanager
def _dispatch_steps(context: RunContext, setting: str | None, run: Run) -> Iterator[dict[str, str]]:
    """Yields the digests of the steps' data and checkpoints, filled in as they are submitted."""
    with dask_cluster(setting) as cluster:
        dispatcher, start = PrefectDispatcher(context, cluster), time.perf_counter()
        try:
            with dispatching(dispatcher):
                yield dispatcher.digests
        finally:
            stop_worker()
        entries = [ref.wait() for ref in dispatcher.refs if not ref.get_failure()]
        wall = time.perf_counter() - start
        dispatcher.await_records(flow_run.id)
    computed = [entry.seconds for entry in entries if not entry.cached]
    cached, work = len(entries) - len(computed), sum(computed)
    line = f"{len(entries)} steps, {cached} of them cached, took {wall:.1f} s"
    print(f"{line} for {work:.1f} s of computing.", file=sys.stderr)
    totals = {"count": len(entries), "cached": cached, "wall_seconds": wall, "work_seconds": work}
    with suppress(TrackingError):  # The outputs come first; the next call reports the failure.
        run.log(metrics=[(f"steps/{name}", value, 0) for name, value in totals.items()])


def _print_summary(results: Results, verdict: Verdict, page: Path) -> None:
    lines = [format_summary(results), *(f"ALARM {alarm}" for alarm in verdict.alarms)]
    if verdict.earlier_runs and not verdict.alarms:
        lines.append(f"No regression against {verdict.earlier_runs} earlier run(s).")
    text = "\n".join([*lines, "", f"Report: {page}"])
    print(f"\n{text}", flush=True)
