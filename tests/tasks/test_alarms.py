import numpy as np
import pandas as pd
import pytest

from tasks.report.alarms import detect_regressions

BY = ["learner"]


def compare_runs(metrics, by, earlier):
    return detect_regressions(metrics, by, {"a": earlier})


def draw(rng, coverage=0.9, width=1.0, speedup=100.0, trials=40, **extra):
    """A run on fresh data, with one configuration."""
    return pd.DataFrame(
        {
            "learner": "a",
            "coverage": rng.binomial(50, rng.beta(coverage * 101, (1 - coverage) * 101, trials))
            / 50,
            "guarantee": 0.9,
            "width": width * rng.lognormal(0, 0.1, trials),
            "speedup": speedup * rng.lognormal(0, 0.08),
            **extra,
        }
    )


@pytest.mark.parametrize(("earlier", "trials"), [(1, 40), (5, 40), (1, 3), (3, 1)])
def test_noise_alone_seldom_raises_an_alarm(earlier, trials):
    rng = np.random.default_rng(0)
    runs = [draw(rng, trials=trials) for _ in range(60)]
    alarms = [compare_runs(runs[i], BY, runs[i - earlier : i]).alarms for i in range(earlier, 60)]
    assert sum(map(bool, alarms)) <= 1


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"coverage": 0.84}, "Coverage"),
        ({"width": 1.15}, "Width"),
        ({"width": np.inf, "infinite_share": 1.0}, "Every interval is infinite"),
        ({"speedup": 35}, "Speed-up"),
    ],
)
@pytest.mark.parametrize("earlier", [1, 5])
def test_each_regression_is_caught(change, word, earlier):
    rng = np.random.default_rng(1)
    (alarm,) = compare_runs(draw(rng, **change), BY, [draw(rng) for _ in range(earlier)]).alarms
    assert alarm.startswith(word) and alarm.endswith("Configuration: a.")


@pytest.mark.parametrize(
    "harmless",
    [
        {"width": 0.5, "speedup": 900},
        {"coverage": 0.5, "guarantee": np.nan},
        {"speedup": 1, "cached": True},
        {"learner": "new", "width": 9},
    ],
)
def test_what_is_no_regression(harmless):
    rng = np.random.default_rng(2)
    assert compare_runs(draw(rng, **harmless), BY, [draw(rng)]).alarms == []


def test_coverage_is_judged_with_no_history():
    assert compare_runs(draw(np.random.default_rng(3), coverage=0.7), BY, []).alarms


@pytest.mark.parametrize("trial_count", [1, 3])
def test_gross_undercoverage_raises_an_alarm_with_few_trials(trial_count):
    rows = pd.DataFrame({"learner": "a", "coverage": [0.0, 0.01, 0.03][:trial_count]})
    (alarm,) = compare_runs(rows.assign(guarantee=0.8, queries=300), BY, []).alarms
    assert "below the guaranteed 0.800" in alarm


def test_one_missed_query_raises_no_alarm():
    rows = pd.DataFrame({"learner": ["a"], "coverage": 0.0, "guarantee": 0.9, "queries": 1})
    assert compare_runs(rows, BY, []).alarms == []


def test_more_infinite_intervals_raise_an_alarm():
    rng = np.random.default_rng(4)
    earlier = [draw(rng, infinite_share=0.02)]
    assert (
        "50% of the intervals" in compare_runs(draw(rng, infinite_share=0.5), BY, earlier).alarms[0]
    )
    assert compare_runs(draw(rng, infinite_share=0.05), BY, earlier).alarms == []
    assert "Every interval" in compare_runs(draw(rng, infinite_share=1.0), BY, []).alarms[0]
