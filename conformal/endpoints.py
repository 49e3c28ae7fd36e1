"""From calibrated predictions to intervals, for any method that has a plan."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformal.arrays import Bools, Floats, Ints
from conformal.calibration import Calibration
from conformal.design import UNSEEN_STRATUM, Design, Queries
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.intervals import Intervals, find_infinite
from conformal.methods import Full, JackknifePlusAB, Method, as_method
from conformal.options import IntervalOptions
from conformal.prediction import Prediction
from conformal.scores import Side
from conformal.validation import check_bounds, check_within_bounds, format_some
from conformal.weights import as_weights

ESTIMATED_RATIO = "the ratio is estimated"
PACKAGE_PREFIX = __file__.removesuffix("endpoints.py")


def compute_endpoints(
    requests: Sequence[IntervalOptions],
    calibration: Calibration,
    predictions: Iterable[tuple[slice, Prediction]],
    queries: Queries,
) -> Floats:
    """Chunks of [Q, M] predictions -> [R, 2, Q]: the endpoints for each of R requests."""
    endpoints = np.empty((len(requests), 2, len(queries)))
    endpoints[:, 0], endpoints[:, 1] = -np.inf, np.inf
    for chunk, prediction in predictions if calibration.has_held_out_prediction.any() else ():
        part = queries[chunk]
        prediction = calibration.score.prepare(prediction, part.names)
        for rows, members in calibration.design.match_strata(part.strata):
            stratum = calibration if rows is None else calibration.select(rows)
            weights = None if part.weights is None else part.weights[members]
            for options, result in zip(requests, endpoints[..., chunk], strict=True):
                for score, alpha, side in options.get_tails():
                    level = options.get_level(alpha, stratum.design, weights)
                    scored = stratum if score == stratum.score else replace(stratum, score=score)
                    lower, upper = options.method.ends(scored, prediction[members], level)
                    if side != "upper":
                        result[0, members] = lower - options.inflation
                    if side != "lower":
                        result[1, members] = upper + options.inflation
    return endpoints


def create_intervals(
    options: IntervalOptions,
    endpoints: Floats,
    design: Design,
    queries: Queries,
    pieces: list[Floats] | None = None,
    strata_labels: Any = None,
) -> Intervals:
    """Wrap [2, Q] endpoints, and warn if some are infinite. `strata_labels` [Q] are for that."""
    lower, upper = endpoints
    if (is_infinite := find_infinite(lower, upper, options.side)).any():
        cause = _explain_infinite(options, design, queries, is_infinite, strata_labels)
        message = f"{is_infinite.sum()} of {len(queries)} intervals are infinite: {cause}"
        warnings.warn(message, InfiniteIntervalWarning, skip_file_prefixes=(PACKAGE_PREFIX,))
    if (is_empty := lower > upper).any():
        lower[is_empty] = upper[is_empty] = (lower[is_empty] + upper[is_empty]) / 2
    if np.isfinite(options.bounds).any():
        lower, upper = lower.clip(*options.bounds), upper.clip(*options.bounds)
        pieces = pieces and [np.unique(each.clip(*options.bounds), axis=0) for each in pieces]
    guarantee, size = options.create_guarantee(design), float(design.get_effective_size())
    name = options.method.name
    return Intervals(
        lower, upper, options.alpha, name, guarantee, size, pieces, queries.names, options.side
    )


def _explain_infinite(
    options: IntervalOptions, design: Design, queries: Queries, is_infinite: Bools, labels: Any
) -> str:
    required, units = options.count_required_units(), "groups" if options.grouped else "rows"
    level = f"alpha={options.alpha:g}" + (f" and delta={options.delta:g}" if options.delta else "")
    if queries.strata is not None:
        strata = {code: design.select(rows) for code, rows in design.get_strata_rows().items()}
        large = [code for code, stratum in strata.items() if stratum.get_mass() >= required]
        if (is_small := is_infinite & ~np.isin(queries.strata, large)).any():
            labels = queries.strata if labels is None else labels
            is_unseen = queries.strata == UNSEEN_STRATUM
            causes = {
                "is unseen in training": is_unseen,
                f"has under the {required} calibration {units} that {level} needs": is_small
                & ~is_unseen,
            }
            clauses = [
                f"stratum {format_some(list(dict.fromkeys(labels[mask])))} {cause}"
                for cause, mask in causes.items()
                if mask.any()
            ]
            return f"{', and '.join(clauses)}. Add {units}, or merge strata."
    elif (count := design.count_units()) < required:
        return (
            f"at {level}, {required} {units} are needed for calibration, and there are {count}. "
            f"Add {units} or raise alpha."
        )
    if options.weighted:
        return (
            f"the weight of row {format_some(queries.names[is_infinite])} is too large beside the "
            f"{design.row_count} calibration rows, which are worth "
            f"{design.get_effective_size():.1f} after weighting. Add similar training rows, or "
            "raise alpha."
        )
    if isinstance(options.method, JackknifePlusAB):
        return "too many rows are in every bag. Use more or smaller bags."
    if isinstance(options.method, Full):
        return "the learner can fit any label there. Use a more regularised learner."
    return f"{options.method.name} returned infinite endpoints. Check the method and the score."


def prediction_intervals(
    method: str | Method,
    calibration: Calibration,
    query: Prediction,
    alpha: float = 0.1,
    *,
    side: Side = "both",
    weights: Floats | None = None,
    query_weights: Floats | None = None,
    query_strata: Ints | None = None,
    inflation: float = 0.0,
    delta: float | None = None,
    ratio_bound: float | None = None,
    bounds: Any = None,
    estimated: bool = False,
) -> Intervals:
    """Intervals from stored predictions [Q, M], with optional weights [N] and query_weights [Q]."""
    method, subsets, query_count = as_method(method), calibration.subsets, len(query.mean)
    model_count = 1 if method.centred_on_all_rows else subsets.n_models
    if query.mean.shape[1:] != (model_count,):
        raise InputError(
            f"{method.name} needs predictions of shape (queries, {model_count}); "
            f"got {query.mean.shape}."
        )
    if weights is not None or query_weights is not None:
        calibration = calibration.with_weights(as_weights(weights, subsets.n_rows, "training"))
        query_weights = as_weights(query_weights, query_count, "new")
    if calibration.design.strata is not None or query_strata is not None:
        if calibration.design.strata is None or np.shape(query_strata) != (query_count,):  # type: ignore[arg-type]
            raise InputError("Pass strata to calibrate, and one of query_strata for each query.")
        query_strata = np.asarray(query_strata)
    options = IntervalOptions(
        method,
        calibration.score,
        alpha,
        side,
        inflation,
        delta,
        ratio_bound,
        check_bounds(bounds),
        weighted=weights is not None,
        grouped=subsets.groups is not None,
        approximations=(ESTIMATED_RATIO,) * estimated,
    )
    check_within_bounds(calibration.y, options.bounds, subsets.calibration)
    queries = Queries(np.arange(query_count), query_weights, query_strata)
    (endpoints,) = compute_endpoints([options], calibration, [(slice(None), query)], queries)
    return create_intervals(options, endpoints, calibration.design, queries)
