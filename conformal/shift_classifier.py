"""The default classifier of `estimate_likelihood_ratio`."""

from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, ndtri
from sklearn.base import BaseEstimator, ClassifierMixin

from conformal.arrays import Bools, Floats

SELECTION_LEVEL = 0.02
"""The probability that any term of a group is selected when none has an effect."""
SELECTED_VARIANCE = 4.0
"""The prior variance of a selected term's coefficient, per standard deviation of its column."""
MAX_STANDARD_SCORE = 4.0
"""Standardised values are clipped to this before squaring, which limits an outlier's leverage."""
_VARIANCE_GRID = np.geomspace(1e-5, SELECTED_VARIANCE, 40)


class ShiftClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression on standardised columns and their squares, with adaptive shrinkage.

    The log ratio of two Gaussians with diagonal covariances has this form. Linear terms and then
    squares get Gaussian priors from the data. A term that is significant alone is barely
    penalised. The other terms of its group share one prior variance, chosen by marginal
    likelihood, which is near zero if they are noise. X is finite floats, and y is 0 or 1.
    """

    def fit(self, X: Floats, y: Any) -> Self:
        X, y = np.asarray(X, dtype=np.float64), np.asarray(y, dtype=np.float64)
        self.classes_ = np.array([0, 1])
        minimum, maximum = X.min(axis=0), X.max(axis=0)
        self.mean_, self.scale_ = X.mean(axis=0), np.where(maximum > minimum, X.std(axis=0), np.inf)
        # The square of a column with two values is linear in it.
        self.is_squared_ = ((minimum < X) & (maximum > X)).any(axis=0)
        linear, squares = self._compute_terms(X)

        log_odds = np.full(len(y), logit(y.mean()))
        linear_variances = _estimate_prior_variances(linear, y, log_odds)
        intercept, coefficients = _fit_logistic(linear, y, linear_variances)
        log_odds = intercept + linear @ coefficients
        parents = linear[:, self.is_squared_]
        square_variances = _estimate_prior_variances(squares, y, log_odds, parents)
        if not square_variances.any():
            self.intercept_ = intercept
            self.coef_ = np.pad(coefficients, (0, squares.shape[1]))
            return self
        # The vertex of a parabola need not be the pooled mean, so a square needs its linear term.
        linear_variances[self.is_squared_] = np.maximum(
            linear_variances[self.is_squared_], square_variances
        )
        self.intercept_, self.coef_ = _fit_logistic(
            np.hstack([linear, squares]), y, np.append(linear_variances, square_variances)
        )
        return self

    def predict_proba(self, X: Floats) -> Floats:
        terms = np.hstack(self._compute_terms(np.asarray(X, dtype=np.float64)))
        probability = expit(self.intercept_ + terms @ self.coef_)
        return np.column_stack([1 - probability, probability])

    def _compute_terms(self, X: Floats) -> tuple[Floats, Floats]:
        linear = (X - self.mean_) / self.scale_
        clipped = linear[:, self.is_squared_].clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return linear, (clipped**2 - 1) / np.sqrt(2)


def _estimate_prior_variances(
    terms: Floats, y: Floats, log_odds: Floats, parents: Floats | None = None
) -> Floats:
    """Prior variances [P] for adding `terms` [N, P] to a model with `log_odds` [N].

    With p = expit(log_odds) and w = p (1 - p), the likelihood is approximated by that of a
    regression of (y - p) / sqrt(w) on sqrt(w) terms, with unit noise. `parents` [N, P] holds, for
    each term, a column to adjust it for.
    """
    if not terms.shape[1]:
        return np.empty(0)
    probability = expit(log_odds).clip(1e-6, 1 - 1e-6)
    root = np.sqrt(probability * (1 - probability))[:, None]
    response = (y - probability) / root[:, 0]
    fitted = root * np.column_stack([np.ones(len(y)), log_odds])
    design = _project_out(root * terms, fitted)
    if parents is not None:
        parents = _project_out(root * parents, fitted)
        design -= parents * (parents * design).sum(axis=0) / ((parents**2).sum(axis=0) + 1e-9)
    z_scores = response @ design / np.sqrt((design**2).sum(axis=0) + 1e-9)
    is_selected: Bools = np.abs(z_scores) > -ndtri(SELECTION_LEVEL / (2 * len(z_scores)))
    remaining = _project_out(design[:, ~is_selected], design[:, is_selected])
    variance, gain = _maximise_evidence(remaining, response)
    # Shrinkage corrects only part of a real shift, which costs coverage, whereas noisy weights
    # only cost width. So the penalty is relaxed in proportion to the evidence, less Akaike's
    # charge of 2 for the estimated variance.
    variance *= max(gain - 2, 0)
    return np.where(is_selected, SELECTED_VARIANCE, min(variance, SELECTED_VARIANCE))


def _project_out(columns: Floats, basis: Floats) -> Floats:
    """The residuals of `columns` [N, P] after least squares on `basis` [N, K]."""
    return np.asarray(columns - basis @ (np.linalg.pinv(basis, 1e-9) @ columns))


def _maximise_evidence(design: Floats, response: Floats) -> tuple[float, float]:
    """The prior variance v that maximises the marginal likelihood of `response`, and its gain.

    If design' design has eigenvalues h, and design' response has coordinates g in its eigenbasis,
    the gain in twice the log marginal likelihood over v = 0 is the sum of
    v g^2 / (1 + v h) - log(1 + v h).
    """
    if design.shape[1] <= len(design):
        eigenvalues, vectors = np.linalg.eigh(design.T @ design)
        squared_scores = (response @ design @ vectors) ** 2
    else:
        eigenvalues, vectors = np.linalg.eigh(design @ design.T)
        squared_scores = eigenvalues * (response @ vectors) ** 2
    inflation = 1 + _VARIANCE_GRID[:, None] * eigenvalues.clip(0)
    gains = (_VARIANCE_GRID[:, None] * squared_scores / inflation - np.log(inflation)).sum(axis=1)
    return (
        (float(_VARIANCE_GRID[gains.argmax()]), float(gains.max())) if gains.max() > 0 else (0, 0)
    )


def _fit_logistic(terms: Floats, y: Floats, variances: Floats) -> tuple[float, Floats]:
    """The posterior mode: intercept, coefficients [P]. A prior variance of 0 excludes a term."""
    is_used = variances > 0
    design = np.column_stack([np.ones(len(y)), terms[:, is_used]])
    precisions = np.append(0.0, 1 / variances[is_used])
    # Diagonal preconditioning: the precisions span several orders of magnitude.
    scales = 1 / np.sqrt(precisions + y.var() * (design**2).sum(axis=0))

    def compute_loss(scaled: Floats) -> tuple[float, Floats]:
        parameters = scaled * scales
        log_odds = design @ parameters
        loss = np.logaddexp(0, log_odds).sum() - y @ log_odds + precisions @ parameters**2 / 2
        return float(loss), scales * ((expit(log_odds) - y) @ design + precisions * parameters)

    start = np.append(logit(y.mean()), np.zeros(is_used.sum())) / scales
    solution = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options={"gtol": 1e-3})
    parameters, coefficients = solution.x * scales, np.zeros(len(variances))
    coefficients[is_used] = parameters[1:]
    return float(parameters[0]), coefficients
