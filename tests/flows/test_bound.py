from pathlib import Path

import pytest
from click.testing import CliRunner

from conformal.bounds import stable
from conformal.bounds.catalogue import BOUNDS
from conformal.errors import InputError
from flows.commands.bound import OPTIONS, command


def bound(line):
    result = CliRunner().invoke(command, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_every_bound_is_listed_and_every_option_has_a_flag():
    listing = bound("")
    assert all(f"{name}: " in listing for name in BOUNDS)
    assert {option for entry in BOUNDS.values() for option in entry.options} == set(OPTIONS)


@pytest.mark.parametrize(
    "line, words",
    [
        ("weighted-split --rows 1e4 --ratio-bound 2", "<= 0.110704, except with probability 0.05"),
        ("theorem-1 --rows 376 --ratio-bound 18.9764", "vacuous"),
        ("lemma-3 --rows 1e4 --ratio-bound 2", "unproved"),
        ("split-hoeffding --target 0.12", "3,745 rows are enough"),
        ("eq-2 --target 0.15", "no number of rows is enough"),
        ("theorem-2 -n 1e6 --stability 16 --features 1 --density 1", "0.144849"),
        ("--rows 5", "too few for this bound"),
    ],
)
def test_answers(line, words):
    assert words in bound(line)


@pytest.mark.parametrize(
    "line, message",
    [
        ("theorem1 --rows 9", "Did you mean one of: theorem-1"),
        ("theorem-1 --rows 9", "also needs --ratio-bound"),
        ("split --rows 9 --ratio-bound 2", "does not use --ratio-bound"),
        ("split --rows 0", "n must be"),
        ("split --rows 9 --alpha 2", "alpha must"),
        ("split --alpha 0.2", "Give --rows"),
        ("icj-proposition-1 -n 9 --attention-norm 999 --layers 9", "too extreme"),
    ],
)
def test_bad_input(line, message):
    with pytest.raises(InputError, match=message):
        bound(line)


def test_help_docstring_and_docs_define_stability_by_removing_a_row():
    page = (Path(__file__).parents[2] / "docs/reference/bounds.md").read_text("utf-8")
    for text, expected in (
        (bound("--help"), "removing a row moves the predictor by at most c_n/2"),
        (stable.__doc__, "removing one of n rows moves the predictor by at most c_n / 2"),
        (page, "Removing one of n rows moves its predictions by at most c(n)/2"),
    ):
        assert expected in " ".join(text.split())
