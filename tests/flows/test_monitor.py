"""The monitor preset, with no server."""

import numpy as np
import pandas as pd
import pytest

from conformal.errors import InputError
from flows.experiments import monitor
from flows.registry import load_spec


def test_the_example_says_that_it_is_simulated_and_has_no_alarm():
    results = monitor.run(load_spec("monitor"))
    assert results.finding.startswith(monitor.EXAMPLE_NOTE) and not results.alarms
    assert list(results.metrics["label"]) == ["all", "east", "north", "west", "latest"]
    assert list(results.figures) == list(results.tables) == ["By store", "Over time (day)"]


def test_each_run_reads_the_labels_that_have_arrived_since(tmp_path):
    path, days = tmp_path / "outcomes.csv", pd.date_range("2025-01-01", periods=4).repeat(100)
    y = np.where(np.arange(400) < 300, 0.5, 2)
    spec = load_spec("monitor", [f"file={path}", "target=y", "time=day"])
    rows = pd.DataFrame({"day": days, "lower": 0, "upper": 1})
    rows.assign(y=np.where(y < 1, y, np.nan)).to_csv(path, index=False)
    assert not monitor.run(spec).alarms
    rows.assign(y=y).to_csv(path, index=False)
    results = monitor.run(spec)
    assert "too little in 2025-01-04" in results.alarms[-1]
    assert list(results.means["coverage"]) == [0.75, 0]
    pd.DataFrame({"day": days, "y": y}).to_csv(path, index=False)
    with pytest.raises(InputError, match="no columns 'lower' and 'upper'"):
        monitor.run(spec)


@pytest.mark.parametrize("settings", [["file=a.csv"], ["file=a.csv", "target=y", "last_days=3"]])
def test_an_incomplete_spec_is_refused_before_the_run(settings):
    with pytest.raises(InputError, match=r"`target`|--time"):
        load_spec("monitor", settings).check()
