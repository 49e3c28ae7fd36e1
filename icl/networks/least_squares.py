"""Attention that solves ridge regression, with keys as inputs and labels as values.

Axes: G contexts, S solvers (heads), N rows, P columns, F features of each column.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

WAVES, HINGES, POWERS = 16, 8, 3


class Solution(NamedTuple):
    features: Tensor  # [G or 1, S, N, P, F]
    inverse: Tensor  # [G or 1, S, N, N]
    dual: Tensor  # [G, S, N]
    downdate: Tensor | None = None  # [G, S, N]: u, where the inverse is really A - u u'


class LeastSquaresAttention(nn.Module):
    """Each solver learns features of a column, a kernel over them and a noise level.

    Float64 throughout: the systems are too badly conditioned for float32.
    """

    def __init__(self, solvers: int, features: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(torch.linspace(0.3, 3.3, WAVES // 2))
        self.knot = nn.Parameter(torch.linspace(-2, 2, HINGES + 1)[:-1])
        self.mix = nn.Parameter(0.05 * torch.randn(solvers, features, 1 + POWERS + WAVES + HINGES))
        self.pooled = nn.Parameter(torch.zeros_like(self.mix))
        # A tenth of the logarithms of the noise variance and of the quadratic term's weight, so
        # that they can cross orders of magnitude at the learning rate of the other weights.
        self.noise = nn.Parameter(torch.linspace(-0.4, -0.1, solvers))
        self.quadratic = nn.Parameter(torch.full((solvers,), -0.2))

    def features(self, x: Tensor) -> Tensor:
        """[G, N, P] -> [G, S, N, P, F]: powers, waves and hinges of a value and its row, mixed."""
        x = x[..., None]
        angle = x * self.frequency
        powers = [torch.ones_like(x), x, x.square() / 2, x**3 / 4]
        basis = torch.cat([*powers, angle.sin(), angle.cos(), (x - self.knot).relu()], dim=-1)
        own = torch.einsum("gnpb,sfb->gsnpf", basis, self.mix.double())
        row = torch.einsum("gnb,sfb->gsnf", basis.mean(2), self.pooled.double())
        return (own + row[..., None, :]).contiguous()

    def fit(self, features: Tensor, y: Tensor) -> tuple[Solution, Tensor, Tensor]:
        """The solution, and each row's leave-one-out mean and variance [G, S, N].

        Leaving a row out makes it look to later layers as a query would.
        """
        gram = self._kernel(_products(features, features))
        # The relative term keeps the system solvable for columns of any size.
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        system = gram + torch.diag_embed(self._noise() + 1e-10 * diagonal)
        inverse = _Inverse.apply(system)
        dual = (inverse @ y[:, None, :, None]).squeeze(-1)
        variance = 1 / inverse.diagonal(dim1=-2, dim2=-1)
        return Solution(features, inverse, dual), y[:, None] - dual * variance, variance

    def fit_without(
        self, whole: Solution, dropped: Tensor, y: Tensor
    ) -> tuple[Solution, Tensor, Tensor]:
        """`fit` for G contexts, each the one context of `whole` less the row `dropped` [G].

        Without row i the inverse is A - u u', where u = A_i / sqrt(A_ii), so nothing is solved
        again. A holds no labels; y [G, N - 1] has only those of the rows that stay.
        """
        inverse, kept = whole.inverse[0], rows_without(dropped, y.shape[1])
        diagonal = inverse.diagonal(dim1=-2, dim2=-1)
        u = (inverse[:, dropped] * diagonal[:, dropped, None].rsqrt()).transpose(0, 1)
        labels = y.new_zeros(len(y), y.shape[1] + 1).scatter_(1, kept, y)
        dual = (labels @ inverse).transpose(0, 1) - u * (u @ labels[..., None])
        index = kept[:, None].expand(-1, len(inverse), -1)
        variance = 1 / (diagonal - u.square()).gather(2, index)
        mean = y[:, None] - dual.gather(2, index) * variance
        return Solution(whole.features, whole.inverse, dual, u), mean, variance

    def predict(self, solution: Solution, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Each solver's mean and variance [G, S, Q], at features [G or 1, S, Q, P, F]."""
        cross = self._kernel(_products(queries, solution.features))
        prior = self._kernel(queries.square().sum(-1).mean(-1, keepdim=True)).squeeze(-1)
        unexplained = prior - (_times(cross, solution.inverse) * cross).sum(-1)
        if solution.downdate is not None:
            unexplained = unexplained + _times(cross, solution.downdate[..., None])[..., 0].square()
        mean = _times(cross, solution.dual[..., None])[..., 0]
        return mean, unexplained.relu() + self._noise()

    def _kernel(self, products: Tensor) -> Tensor:
        weight = (10 * self.quadratic.double()).exp()[:, None, None]
        return torch.addcmul(products, weight * products, products)

    def _noise(self) -> Tensor:
        return (10 * self.noise.double()).exp()[:, None] + 1e-4


def rows_without(dropped: Tensor, count: int) -> Tensor:
    """[G] -> [G, count]: the first `count` row numbers other than the dropped one."""
    rows = torch.arange(count, device=dropped.device)
    return rows + (rows >= dropped[:, None])


def _products(a: Tensor, b: Tensor) -> Tensor:
    return _times(a.flatten(-2) / a.shape[-2], b.flatten(-2).mT)


def _times(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, but without copying an operand that all contexts share."""
    return torch.einsum("gsij,gsjk->gsik", a, b)


class _Inverse(torch.autograd.Function):
    """The inverse of positive definite matrices, with a gradient that needs no factorisation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(matrix).L
        if matrix.is_cpu:
            inverse = torch.cholesky_inverse(factor)
        else:  # On CUDA, cholesky_inverse waits for the device in order to check for errors.
            identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
            root = torch.linalg.solve_triangular(factor, identity, upper=False)
            inverse = root.mT @ root
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        inverse: Tensor = ctx.saved_tensors[0]
        return -inverse @ gradient @ inverse
