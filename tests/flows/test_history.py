"""What a run stores, and what later runs make of it."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import flows
from conformal.errors import InputError
from flows.options import Options
from flows.preparation import prepare_spec
from flows.registry import load_spec
from flows.variants import run_variants
from tasks.benchmark.run import run_benchmark
from tasks.engine.steps import RunContext, StepFuture, dispatching
from tasks.engine.store import write_frame
from tasks.report import bundle, history
from tasks.report.alarms import detect_regressions
from tasks.report.figure_cache import store_figures
from tasks.report.results import Results
from tasks.workspace.directory import Workspace
from tasks.workspace.runs import RunRecord

BY = ["dataset", "rows", "learner"]
SPEC = {"name": "n", "datasets": {"d": {"source": "linear"}}, "learners": {"a": {"use": "ridge"}}}


def record_run(settings, widths, fresh=True):
    """Store a run whose learners have these mean widths, and return its verdict."""
    spec, digest = prepare_spec(load_spec(SPEC, settings), Options(fresh=fresh))
    record = RunRecord.start(Workspace.current(), "n", digest, "")
    rows = [(name, width * (1 + 0.01 * i)) for name, width in widths.items() for i in range(20)]
    metrics = pd.DataFrame(rows, columns=["learner", "width"]).assign(dataset="d", rows=100)
    baselines = history.read_baselines(spec, Results(metrics, BY), fresh, record)
    verdict = detect_regressions(metrics, BY, baselines)
    record.output.mkdir()
    write_frame(metrics, record.output / "metrics.parquet")
    bundle.write_bundle(record.output, spec.model_dump(mode="json"), {}, {}, verdict.configurations)
    record.mark("regressed" if verdict.alarms else "passed")
    return verdict


def test_each_configuration_has_its_own_history():
    record_run({}, {"a": 1})
    assert record_run({}, {"a": 2}).configurations == ["d, rows=100, a"]
    others = {"learners.b": "forest", "learners.c": "boosting"}
    assert record_run(others, {"a": 2, "b": 1, "c": 1}).configurations == ["d, rows=100, a"]
    # That run is a baseline for the learners that had no alarm in it.
    assert record_run(others, {"a": 1, "b": 2, "c": 1}).configurations == ["d, rows=100, b"]


@pytest.mark.parametrize(
    ("settings", "fresh"),
    [({"learners.a.options.alpha": 9}, True), ({"datasets.d.dim": 2}, True), ({}, False)],
)
def test_other_settings_start_a_new_history(settings, fresh):
    record_run({}, {"a": 1})
    verdict = record_run(settings, {"a": 2}, fresh)
    assert (verdict.alarms, verdict.earlier_runs) == ([], 0)


def test_speed_is_not_compared_across_hardware(home):
    record_run({}, {"a": 1})
    (path,) = home.glob("runs/*/output/metrics.parquet")
    write_frame(metrics := pd.read_parquet(path).assign(speedup=1.0), path)
    record = RunRecord.start(Workspace.current(), "n", "", "")
    for hardware, expected in ((record.hardware, True), ("another", False)):
        record = RunRecord(**vars(record) | {"hardware": hardware})
        (frames,) = history.read_baselines(
            load_spec(SPEC), Results(metrics, BY), True, record
        ).values()
        assert ("speedup" in frames[0]) == expected


def test_history_holds_every_run_including_those_of_format_1():
    record = RunRecord.start(Workspace.current(), "n", "", "").mark("passed")
    record.output.mkdir()
    pd.DataFrame({"width": [2.0, 3.0], "infinite": [0, 0.5]}).to_parquet(
        record.output / "metrics.parquet"
    )
    (record.output / "report.html").write_text("<tr><th>commit</th><td>b30a6ce</td></tr>")
    record_run({}, {"a": 1})
    frame = flows.load_history("n")
    assert frame["run"].nunique() == 2 and frame["time"].is_monotonic_increasing
    old = frame[:2][["commit", "width", "finite_width", "infinite_share"]].to_numpy().tolist()
    assert old == [["b30a6ce", 2, 2, 0], ["b30a6ce", np.inf, 3, 0.5]]
    with pytest.raises(InputError, match="Choose from: n"):
        flows.load_history("other")


def test_a_fresh_run_replaces_the_seed_everywhere_and_says_so(capsys):
    given = load_spec(
        "paper-cpu", {"seed": 7, "classes": ["linear"], "dims": [1], "sweep_dims": []}
    )
    given.check()
    spec, _ = prepare_spec(given, Options(fresh=True))
    assert spec.seed != 7 and spec.comparison.seed == spec.seed
    assert f"the seed is {spec.seed} in place of the spec's 7" in capsys.readouterr().err


def test_a_second_run_into_one_directory_leaves_no_stale_file(tmp_path):
    (tmp_path / "out/figures").mkdir(parents=True)
    (tmp_path / "out/figures/mine.png").touch()
    for name in ("first", "second"):
        (tmp_path / name / "figures").mkdir(parents=True)
        (tmp_path / name / "figures" / f"{name}.png").touch()
        bundle.write_bundle(tmp_path / name, {}, {}, {}, [])
        bundle.copy_files(tmp_path / name, tmp_path / "out")
    assert {path.stem for path in tmp_path.glob("out/figures/*")} == {"mine", "second"}


def test_the_outputs_hold_plugin_sources_that_another_directory_can_run(tmp_path, monkeypatch):
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "project/bundled_helper.py").write_text("from sklearn.linear_model import Ridge")
    (tmp_path / "project/bundled_model.py").write_text("from bundled_helper import Ridge")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["commit", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    spec = load_spec(SPEC, {"learners.a.use": "bundled_model:Ridge"})
    spec.check()
    (tmp_path / "out").mkdir()
    bundle.write_bundle(tmp_path / "out", spec.model_dump(mode="json"), {}, {}, [])
    record = json.loads((tmp_path / "out/provenance.json").read_text())
    assert set(record["plugins"]) == {"bundled_helper.py", "bundled_model.py"}
    assert len(record["user_commit"]) == 12 and record["packages"]["numpy"] == np.__version__
    command = [sys.executable, "-c", "from flows.cli import main; main()", "run", "--check"]
    result = subprocess.run([*command, "../out/spec.json"], cwd="../elsewhere", capture_output=True)
    assert json.loads(result.stdout) == spec.model_dump(mode="json")


def test_repeating_a_run_names_each_input_that_has_changed(tmp_path, monkeypatch):
    def run(source):
        def submit(call, upstream):
            return StepFuture(lambda: call.execute([each.entry for each in upstream]))

        dispatcher = SimpleNamespace(context=RunContext(), digests={}, submit=submit)
        with dispatching(dispatcher):
            results = run_variants(
                lambda each: run_benchmark(each).results, spec := load_spec(source)
            )
        bundle.write_bundle(tmp_path, spec.model_dump(mode="json"), dispatcher.digests, {}, [])
        return [alarm.partition(" differs from")[0] for alarm in results.alarms]

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "y"])
    frame.to_csv("t.csv", index=False)
    (tmp_path / "repeated_strata.py").write_text("def get_sign(X): return X['x'] > 0\n")
    data = {"source": "t.csv", "rows": 30, "queries": 5, "trials": 1}
    contender = {"use": "ridge", "by": "repeated_strata:get_sign"}
    assert run({"datasets": {"d": data}, "contenders": {"a": contender}}) == []
    assert run("spec.json") == []
    (frame * 2).to_csv("t.csv", index=False)
    (tmp_path / "repeated_strata.py").write_text("def get_sign(X): return X['x'] < 0\n")
    assert run("spec.json") == ["t.csv", "repeated_strata.py"]


@pytest.mark.parametrize(
    ("coverage", "regime", "alarm_count"),
    [(0.02, "in-sample", 1), (0.82, "in-sample", 0), (0.02, "extrapolation", 0)],
)
def test_an_interval_method_that_covers_little_gets_an_alarm(coverage, regime, alarm_count):
    labels = {"method": "own", "regime": regime, "alpha": 0.1, "guarantee": np.nan, "queries": 50}
    metrics = pd.DataFrame({"trial": range(3), "coverage": coverage, **labels})
    assert len(detect_regressions(metrics, ["method"], {}).alarms) == alarm_count


def test_figures_are_rendered_again_only_if_the_metrics_change(monkeypatch):
    rendered = []

    def store(width):
        record = RunRecord.start(Workspace.current(), "n", "", "")
        record.journal.write_text("step/key\n")
        figure = Figure(figsize=(1, 1))
        monkeypatch.setattr(figure, "savefig", lambda path, **_: rendered.append(path.touch()))
        results = Results(pd.DataFrame({"width": [width]}), figures={"Plot": figure})
        return store_figures(results, {"flow": "unstable"}, record)

    assert store(1.0) == store(1.0) != store(2.0)
    assert len(rendered) == 4  # A PNG and a PDF for each of two widths.
