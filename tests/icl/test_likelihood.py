"""The explicit gradient of the marginal likelihood, against autograd."""

import pytest
import torch
from numpy.testing import assert_allclose

from icl.networks.stack.kernels import Kernels, Rows


@pytest.mark.parametrize(("numeric_count", "category_count"), [(1, 0), (3, 2), (30, 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-3), (torch.float32, 1e-2)])
def test_gradient_equals_autograd(numeric_count, category_count, dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    x, y = (
        torch.randn(40, numeric_count, generator=generator),
        torch.randn(3, 40, generator=generator),
    )
    codes = torch.randint(3, (40, category_count), generator=generator).float()
    codes[:2] = torch.nan
    rows = Rows(x, x.sigmoid(), codes, torch.zeros_like(x))
    kernels = Kernels(rows, [False, False, True])
    kernels.values += 0.4 * torch.randn(kernels.values.shape, generator=generator)
    actual = kernels.compute_gradient(Rows(*(part.to(dtype) for part in rows)), y.to(dtype))

    kernels.values.requires_grad_()
    weights = kernels.compute_weights(torch.float64)
    embedding = kernels.embed(Rows(*(part.double() for part in rows)), weights)
    covariance = kernels.compute_covariance(embedding, embedding, weights)
    normal = torch.distributions.MultivariateNormal(
        torch.zeros(40, dtype=torch.float64), covariance + embedding.noise.diag_embed()
    )
    (expected,) = torch.autograd.grad(-normal.log_prob(y.double()).sum(), kernels.values)
    assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
