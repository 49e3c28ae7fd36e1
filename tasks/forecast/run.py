"""`icj forecast`: read the series, call the library, and write the results."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import pandas as pd

from conformal.errors import InputError
from conformal.validation import format_some
from tasks.files import atomic
from tasks.forecast.inputs import SeriesTable, read_series_table
from tasks.forecast.options import ForecastOptions
from tasks.forecast.series import SeriesForecast, forecast_table
from tasks.spreadsheets import writing
lazy from tasks.forecast.figures import MAX_PANELS, plot_fan_chart

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def forecast_file(options: ForecastOptions) -> list[str]:
    """Write all outputs or none, and return the lines for stderr."""
    table = read_series_table(options)
    for path, suffixes in ((options.out, writing.SUFFIXES), (options.plot, PLOT_SUFFIXES)):
        if path and path.exists() and path.samefile(table.sheet.path):
            raise InputError(f"{path} is the input, which is never overwritten. Use another name.")
        if path:
            writing.check_output_path(path, suffixes)
    forecasts, skipped = forecast_table(table, options.create_forecaster())
    lines = list(_describe_forecasts(options, table, forecasts))
    with ExitStack() as stack:
        if options.plot:
            figure = plot_fan_chart(forecasts, table.target)
            figure.savefig(stack.enter_context(atomic(options.plot)), dpi=110)
            if len(forecasts) > MAX_PANELS:
                lines.append(f"The chart shows the first {MAX_PANELS} series.")
        output, notation = _create_output(table, forecasts), (table.sheet.separator, table.decimal)
        if escaped_count := writing.write_table(output, options.out, *notation):
            lines.append(
                f"Put an apostrophe before {escaped_count} cells that a spreadsheet would run as "
                "formulas."
            )
    if skipped:
        lines.append(
            f"Warning: No forecast for {len(skipped):,} series: {format_some(list(skipped))}. "
            f"For the first: {next(iter(skipped.values()))}"
        )
    return lines


def _create_output(table: SeriesTable, forecasts: Sequence[SeriesForecast]) -> pd.DataFrame:
    times = pd.Series(forecasts[0].times.append([each.times for each in forecasts[1:]]))
    if table.digit_format:
        times = times.dt.strftime(table.digit_format).astype(int)
    elif table.zone:
        times = times.dt.tz_convert(table.zone)
    elif times.dtype.kind == "M" and times.dt.tz is None and times.eq(times.dt.normalize()).all():
        times = times.dt.date
    keys = {}
    if table.by:
        labels = [each.label for each in forecasts]
        keys[table.by] = pd.Series(labels).repeat(len(forecasts[0].means)).reset_index(drop=True)
    keys[table.time or "row"] = times
    results = {"prediction": np.concatenate([each.means for each in forecasts])}
    for index, level in enumerate(levels := forecasts[0].intervals):
        suffix = f"_{100 * (1 - level.alpha):.15g}" if len(levels) > 1 else ""
        for side in ("lower", "upper"):
            endpoints = [getattr(each.intervals[index], side) for each in forecasts]
            results[side + suffix] = np.concatenate(endpoints)
    if len(keys | results) < 1 + bool(table.by) + len(results):
        raise InputError(
            f"The output has the columns {format_some([*keys, *results])}, and --time or --by has "
            "one of those names. Rename that column."
        )
    return pd.DataFrame(keys | results)


def _describe_forecasts(
    options: ForecastOptions, table: SeriesTable, forecasts: Sequence[SeriesForecast]
) -> Iterator[str]:
    value_count = sum(each.history.count() for each in forecasts)
    line = f"Forecast {table.target!r} for {options.horizon} steps from {value_count:,} values"
    yield line + f" in {len(forecasts):,} series" * bool(table.by) + f", with {options.learner}."
    steps = ", ".join([*dict.fromkeys(each.step or "one row" for each in forecasts)][:6])
    seasons = format_some(sorted({each.season for each in forecasts}))
    yield f"Step: {steps}. Season, in steps: {seasons}."
    if missing_count := sum(each.missing_count for each in forecasts):
        yield f"Treated {missing_count:,} steps with no row or no value as missing, not as zero."
    yield from table.sheet.describe_encoding()
    if table.sheet.skipped_rows:
        rows = format_some(table.sheet.skipped_rows)
        yield f"Passed over as titles, units, totals or notes: row {rows} of {table.sheet.path}."
    yield (
        "Guarantee: None for a single forecast. The intervals are calibrated on a backtest, and "
        "hold if the next errors resemble the recent ones. Long-run coverage needs a "
        "ConformalForecaster that is updated with each value."
    )
