"""The gradient of one kernel's marginal likelihood, without autograd over N x N matrices.

With K the covariance and a = K^-1 y, the loss (log det K + y'a) / 2 has the gradient
G = (K^-1 - a a') / 2 in K. A term f(T) of K, elementwise in a symmetric matrix T, passes on
S = G f'(T). If T = X X', the gradient in X is 2 S X. If T holds the squared distances between the
rows of X, it is 4 (diag(S 1) - S) X. Autograd would keep about twenty N x N matrices for this, and
would not use their symmetry.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_FLOAT32_CONDITION = 3e5
"""Up to this bound on a covariance's condition number, it is inverted in float32."""
MINIMUM_SQUARED_DISTANCE = 1e-5


class Terms(NamedTuple):
    """The inputs of one covariance, or the gradient in each."""

    smooth: Tensor  # [N, features], as in `Embedding`
    linear: Tensor
    waves: Tensor
    steps: Tensor
    noise: Tensor  # [N]
    coefficients: Tensor
    """[5]: of the Matérn polynomial (three), the squared additive term and the L1 term."""
    categories: Tensor
    """[4, C]: each category column's weight in the smooth, L1, additive and linear terms."""


def compute_gradient(terms: Terms, matches: Tensor, y: Tensor, is_plain: bool) -> Terms:
    """matches [C, N, N] is 1 where two rows share a category, and y is [N].

    Unless `is_plain`, the kernel has no additive or L1 term.
    """
    c0, c1, c2, pairs, step = terms.coefficients.tolist()
    gradient = Terms(*map(torch.zeros_like, terms))
    weights, flat_matches = terms.categories, matches.flatten(1)

    def add_categories(matrix: Tensor, index: int, is_distance: bool = False) -> Tensor:
        if len(matches):
            matrix.view(-1).addmv_(flat_matches.T, weights[index], alpha=-1 if is_distance else 1)
        return matrix

    def compute_distances(x: Tensor, index: int) -> Tensor:
        squares = compute_squared_distances(x, x, float(weights[index].sum()))
        return add_categories(squares, index, is_distance=True)

    def backpropagate(slope: Tensor, x: Tensor, index: int, is_distance: bool = False) -> Tensor:
        if not is_distance:
            gradient.categories[index] = flat_matches @ slope.view(-1)
            return 2 * (slope @ x)
        totals = slope.sum(1, keepdim=True)
        gradient.categories[index] = totals.sum() - flat_matches @ slope.view(-1)
        return torch.addmm(totals * x, slope, x, beta=4, alpha=-4)

    distance = compute_distances(terms.smooth, 0).clamp_(min=MINIMUM_SQUARED_DISTANCE).sqrt_()
    decay = exp_negative(distance)
    covariance = torch.addcmul(distance.new_tensor(c0), distance, distance.mul(c2).add_(c1))
    covariance = torch.addcmul(distance.new_ones(()), covariance, decay, out=covariance)
    add_categories(covariance.addmm_(terms.linear, terms.linear.T), 3)
    if is_plain:
        additive = add_categories(terms.waves @ terms.waves.T, 2)
        l1_decay = exp_negative(compute_distances(terms.steps, 1))
        covariance.add_(additive).addcmul_(additive, additive, value=pairs)
        covariance.add_(l1_decay, alpha=step)
    slope = _compute_slope(covariance, terms.noise, y)

    gradient.noise.copy_(slope.diagonal())
    gradient.linear.copy_(backpropagate(slope, terms.linear, 3))
    if is_plain:
        gradient.coefficients[4] = l1_decay.mul_(slope).sum()
        gradient.steps.copy_(backpropagate(l1_decay.mul_(-step), terms.steps, 1, True))
        product = torch.mul(slope, additive, out=l1_decay)
        gradient.coefficients[3] = product.view(-1) @ additive.view(-1)
        product = torch.add(slope, product, alpha=2 * pairs, out=product)
        gradient.waves.copy_(backpropagate(product, terms.waves, 2))
    first = torch.mul(decay.mul_(slope), distance, out=covariance)
    gradient.coefficients[:3] = torch.stack(
        [decay.sum(), first.sum(), first.view(-1) @ distance.view(-1)]
    )
    # In the squared distance: exp(-d) ((c1 - c0) / d + 2 c2 - c1 - c2 d) / 2.
    first.mul_(-c2 / 2).add_(decay, alpha=c2 - c1 / 2)
    first.addcdiv_(decay, distance, value=(c1 - c0) / 2)
    # The slope is zero where the distance was clamped.
    first.mul_(torch.threshold_(distance, 1.001 * MINIMUM_SQUARED_DISTANCE**0.5, 0).sign_())
    gradient.smooth.copy_(backpropagate(first, terms.smooth, 0, True))
    return gradient


def _compute_slope(covariance: Tensor, noise: Tensor, y: Tensor) -> Tensor:
    """G of the module's docstring. Adds the noise to `covariance`."""
    # The eigenvalues lie between the smallest noise and the trace.
    condition = covariance.diagonal().add_(noise).sum() / noise.min()
    dtype = covariance.dtype if condition < MAX_FLOAT32_CONDITION else torch.float64
    # LAPACK takes and returns column-major matrices, and these are symmetric.
    inverse = torch.cholesky_inverse(factorize(covariance.T, dtype)).T.to(y.dtype).contiguous()
    dual = inverse @ y
    return inverse.addr_(dual, dual, beta=0.5, alpha=-0.5)


def factorize(covariance: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The Cholesky factor, with jitter where rounding has made the matrix indefinite."""
    covariance = covariance.to(dtype)
    for jitter in (1e-5, 1e-4, 1e-3, 1e-2, 1e-1):
        lower, failures = torch.linalg.cholesky_ex(covariance)
        if not failures.any():
            break
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        diagonal += jitter * (failures > 0)[..., None] * diagonal
    return lower  # type: ignore[no-any-return]


def compute_squared_distances(a: Tensor, b: Tensor, offset: float = 0.0) -> Tensor:
    """[..., A, features] and [..., B, features] -> [..., A, B], plus `offset`, in one product."""
    a_norms, b_norms = (x.square().sum(-1, keepdim=True) for x in (a, b))
    left = torch.cat([-2 * a, a_norms + offset, torch.ones_like(a_norms)], dim=-1)
    return left @ torch.cat([b, torch.ones_like(b_norms), b_norms], dim=-1).mT


def exp_negative(x: Tensor) -> Tensor:
    """exp(-x), by the faster exp2. The floor avoids subnormal numbers, which are slow."""
    return x.mul(-math.log2(math.e)).clamp_(min=-60).exp2_()
