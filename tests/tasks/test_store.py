import errno
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformal.errors import InputError
from tasks.engine.spec import Settings
from tasks.engine.steps import (
    Label,
    RunContext,
    StepFuture,
    cache_partial_result,
    dispatching,
    read,
    seed_for,
    step,
)
from tasks.engine.store import entry_name
from tasks.errors import DiskFullError
from tasks.workspace.directory import Workspace

CALLS = []


@pytest.fixture(autouse=True)
def _forget_calls():
    CALLS.clear()


@step
def numbers(count: int, name: str = Label("")):
    CALLS.append("numbers")
    return pd.DataFrame({"value": [np.inf, *range(abs(count))]})


@dataclass(frozen=True)
class Wrapped:
    inner: list[StepFuture]


@step(timed=True)
def total(wrapped: Wrapped):
    CALLS.append("total")
    return {"sum": pd.DataFrame({"rows": [len(read(wrapped.inner))], "seconds": 1.0})}


@step(cached=False)
def always():
    CALLS.append("always")


@step
def in_parts():
    def piece(index):
        CALLS.append(index)
        if CALLS == [0, 1, 2]:
            raise KeyboardInterrupt
        return pd.DataFrame({"index": [index]})

    return pd.concat([cache_partial_result(str(i), lambda i=i: piece(i)) for i in range(4)])


def test_a_second_call_is_cached_and_says_so():
    first, second = (total(Wrapped([numbers(3)])) for _ in range(2))
    assert CALLS == ["numbers", "total"]
    assert read([first, second], "sum")["cached"].tolist() == [False, True]
    assert second.seconds == first.seconds


def test_labels_and_the_way_of_passing_arguments_do_not_count():
    assert numbers(3, Label("a")).directory == numbers(name=Label("b"), count=3).directory


def test_downstream_depends_on_content_and_not_on_how_it_was_made():
    for count in (3, -3, 4):
        total(Wrapped([numbers(count)]))
    assert CALLS == ["numbers", "total", "numbers", "numbers", "total"]


@pytest.mark.parametrize("name", ["result.parquet", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda p: p.write_bytes(p.read_bytes()[:20])])
def test_damaged_files_are_recomputed(name, damage):
    damage(numbers(2).directory / name)
    assert numbers(2).read()["value"].tolist() == [np.inf, 0, 1]
    assert CALLS == ["numbers", "numbers"]


def test_an_interrupted_step_keeps_its_sound_parts(home):
    with pytest.raises(KeyboardInterrupt):
        in_parts()
    kept = sorted(
        home.glob("store/in_parts/*.partial/.part*"),
        key=lambda p: pd.read_parquet(p).iat[0, 0],
    )
    kept[1].write_bytes(b"PAR1")
    ref = in_parts()
    assert ref.read()["index"].tolist() == [0, 1, 2, 3]
    assert CALLS == [0, 1, 2, 1, 2, 3]
    assert {path.name for path in ref.directory.iterdir()} == {"manifest.json", "result.parquet"}


def test_measuring_anew_reruns_the_timed_steps_only():
    class InPlace:
        context, digests = RunContext(remeasure=True), {}

        def submit(self, call, upstream):
            entry = call.execute([ref.entry for ref in upstream])
            return StepFuture(lambda: entry)

    total(Wrapped([numbers(1)]))
    with dispatching(InPlace()):
        total(Wrapped([numbers(1)]))
    always(), always()
    assert CALLS == ["numbers", "total", "total", "always", "always"]


def key(value):
    return entry_name("step", "code", value)


def test_keys_see_through_representation(tmp_path):
    class Base(Settings):
        a: int = 1

    class Wider(Base):
        b: int

    class Holder(Settings):
        inner: Base

    matrix = np.arange(6.0).reshape(2, 3)
    assert key(np.int64(1)) == key(1) and key(matrix) == key(np.asfortranarray(matrix))
    assert key({"a": 1, "b": 2}) == key({"b": 2, "a": 1})
    assert key(matrix) != key(matrix.reshape(3, 2))
    assert key(Holder(inner=Wider(b=1))) != key(Holder(inner=Wider(b=2)))
    for name, text in {"a": "x", "b": "x", "c": "y"}.items():
        (tmp_path / name).write_text(text)
    assert key(tmp_path / "a") == key(tmp_path / "b") != key(tmp_path / "c")
    with pytest.raises(TypeError, match="set"):
        key({1, 2})


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(VALUES, VALUES)
def test_keys_are_equal_exactly_when_the_values_are(one, other):
    assert (key(one) == key(other)) == (one == other)


def test_seeds_depend_on_names_alone():
    assert seed_for(0, "a") == seed_for(np.int64(0), "a") != seed_for(1, "a")


def test_formats_carry_versions(home):
    assert pq.read_schema(numbers(1).directory / "result.parquet").metadata[b"icj.format"] == b"2"
    (home / "workspace.json").write_text('{"format": 2, "secret": ""}')
    with pytest.raises(InputError, match="format 2"):
        numbers(1)


def test_a_failed_write_is_named_and_stores_nothing(monkeypatch, home):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pq, "write_table", full)
    with pytest.raises(DiskFullError, match="disk is full"), Workspace.current().guard_disk_space():
        numbers(1)
    assert not [path for path in (home / "store").rglob("*") if path.is_file()]
