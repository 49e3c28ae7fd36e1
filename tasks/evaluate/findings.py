"""An evaluation in words."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from tasks.evaluate.coverage import ASSUMED_CALIBRATION_ROWS, CONFIDENCE, FALSE_ALARM_RATE
from tasks.evaluate.options import EvaluateOptions

if TYPE_CHECKING:
    from tasks.evaluate.cross_validation import Comparison

USEFUL_WIDTH_RATIO = 0.9
"""The columns are useful if they bring the mean width to this fraction of the baseline's."""
COMPARISON_SIGNIFICANCE = 0.05
MAXIMUM_NAMED = 5


def format_level(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def describe_coverage(
    table: pd.DataFrame, options: EvaluateOptions, calibration_count: float | None
) -> tuple[list[str], list[str]]:
    """The sentences of the finding, and the alarms among them."""
    overall = list(table[table["scope"] == "overall"].itertuples())
    if not overall[0].labelled_count:
        text = (
            f"No label has arrived for any of the {overall[0].row_count:,} rows, so coverage "
            f"cannot be measured yet. Fill in {options.target!r}."
        )
        return [text], [text]
    sentences = [_describe_overall(row, calibration_count) for row in overall]
    alarms = [text for text, row in zip(sentences, overall, strict=True) if row.is_low]
    low = table[table["is_low"] & (table["scope"] != "overall")]
    local = [
        _describe_low(rows, options) for _, rows in low.groupby(["alpha", "scope"], sort=False)
    ]
    if alarms:
        return [
            *alarms,
            *(text for text in sentences if text not in alarms),
            *local,
        ], alarms + local
    scopes = [f"any value of {options.by!r}"] * bool(options.by) + ["any period"] * bool(
        options.time
    )
    if scopes and not local:
        sentences.append(f"Coverage is not significantly low in {' or '.join(scopes)}.")
    return [*local, *sentences], local


def _describe_overall(row: Any, calibration_count: float | None) -> str:
    measured = (
        f"the {format_level(row.alpha)} intervals cover {row.coverage:.1%} of "
        f"{row.labelled_count:,} labelled rows ({CONFIDENCE:.0%} confidence interval "
        f"{row.coverage_lower:.1%} to {row.coverage_upper:.1%})."
    )
    if row.is_low:
        return f"Coverage is too low: {measured}"
    if row.coverage_upper < 1 - row.alpha:
        count = calibration_count or ASSUMED_CALIBRATION_ROWS
        return (
            f"Overall coverage is under the level, but not significantly: {measured} A model that "
            f"is calibrated on {count:,.0f} rows can fall this short by chance."
        ) + " If yours had more, pass --calibration-rows." * (calibration_count is None)
    if row.coverage_upper - row.coverage_lower > 0.25:
        return f"Too few labels to judge coverage: {measured}"
    if row.infinite_count > row.row_count * row.alpha / 2:
        fraction = row.infinite_count / row.row_count
        return (
            f"Coverage holds overall, but {fraction:.0%} of the intervals are infinite: {measured}"
        )
    return f"Coverage holds overall: {measured}"


def _describe_low(rows: pd.DataFrame, options: EvaluateOptions) -> str:
    is_period = rows["scope"].iloc[0] == "period"
    # The latest periods, and the least covered labels, matter most.
    named = rows.tail(MAXIMUM_NAMED) if is_period else rows.nsmallest(MAXIMUM_NAMED, "coverage")
    parts = [
        f"{row.label if is_period else repr(row.label)} ({row.coverage:.1%} of "
        f"{row.labelled_count:,} rows)"
        for row in named.itertuples()
    ]
    rest = f" and {len(rows) - len(named):,} more" * (len(rows) > len(named))
    location = "in" if is_period else f"where {options.by!r} is"
    level = format_level(rows["alpha"].iloc[0])
    return f"The {level} intervals cover too little {location} {', '.join(parts)}{rest}."


def describe_usefulness(
    comparisons: Sequence[Comparison], target: str, has_low_coverage: bool
) -> tuple[list[str], bool]:
    """The answer to "is this table good enough?", and whether it is yes."""
    first = comparisons[0]
    is_narrow = first.mean_width < USEFUL_WIDTH_RATIO * first.baseline_width
    is_useful = is_narrow and first.p_value < COMPARISON_SIGNIFICANCE
    if has_low_coverage:
        answer = f"This table is not good enough as it is: intervals for {target!r} miss too often."
    elif is_useful:
        answer = f"This table is good enough to predict {target!r}, if the width below suits you."
    elif is_narrow:
        answer = (
            f"This table is not shown to be good enough to predict {target!r}: the gain from its "
            "columns could be chance. Add rows."
        )
    else:
        answer = (
            f"This table is not good enough to predict {target!r}: its columns barely narrow the "
            "intervals, if at all. Add more informative columns, or rows."
        )
    return [answer, *map(_describe_widths, comparisons)], is_useful and not has_low_coverage


def _describe_widths(comparison: Comparison) -> str:
    width, baseline = comparison.mean_width, comparison.baseline_width
    change = ""
    if baseline > 0 and math.isfinite(width):
        change = f", {abs(1 - width / baseline):.0%} {'less' if width < baseline else 'more'}"
    return (
        f"The {format_level(comparison.alpha)} intervals are {format_number(width)} wide on "
        f"average{change}{' than' if change else ', against'} the {format_number(baseline)} of "
        "intervals that use no columns."
    )


def describe_method(table: pd.DataFrame, calibration_count: float | None) -> Iterator[str]:
    first = table.iloc[0]
    if 0 < first["labelled_count"] < first["row_count"]:
        yield (
            f"{first['row_count'] - first['labelled_count']:,} of {first['row_count']:,} rows have "
            "no label yet. If labels arrive sooner for some outcomes, the coverage is biased."
        )
    count = calibration_count or ASSUMED_CALIBRATION_ROWS
    yield (
        f"The tests allow for the variation of a model that is calibrated on {count:,.0f} rows"
        f"{' (see --calibration-rows)' * (calibration_count is None)}. Together they have a false "
        f"alarm rate of at most {FALSE_ALARM_RATE:.0%}."
    )
