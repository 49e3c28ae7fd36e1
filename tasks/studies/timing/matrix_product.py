"""The time that ICJ+ with GPT-2 would take at the processor's matrix-product rate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from conformal.errors import InputError
from icl.networks import Network
from tasks.benchmark.trials import Trial
from tasks.studies.timing.problem import Problem, Solution, Solver

MATRIX_SIZE = 1536


def count_operations(width: int, layer_count: int, row_count: int, query_count: int) -> int:
    """The floating-point operations in the matrix products that exact ICJ+ needs.

    Fold i reuses the tokens before row i, and encodes the others. Of the last layer these need only
    keys and values. Its held-out row and every query pass through all layers. In a layer a token
    costs 24 width^2 operations, and 4 width for each token that it attends to.
    """
    length = 2 * (row_count - 1)
    context = sum(
        (layer_count - 1) * (24 * width**2 + 4 * width * position) + 4 * width**2
        for fold in range(row_count)
        for position in range(2 * fold + 1, length + 1)
    )
    query = layer_count * (24 * width**2 + 4 * width * (length + 1))
    return context + row_count * (query_count + 1) * query


def create_product_solvers(network: Network, problem: Problem) -> list[Solver]:
    """One for each library. It multiplies square matrices for as many operations as ICJ+."""
    if network.device.type != "cpu":
        raise InputError("The matrix-product rate is measured on the CPU only. Set device=cpu.")
    config = network.config
    operation_count = count_operations(config.width, config.layers, problem.rows, problem.queries)
    fraction = 2 * MATRIX_SIZE**3 / operation_count
    matrix = torch.rand(MATRIX_SIZE, MATRIX_SIZE, generator=torch.Generator().manual_seed(0))
    array, output = matrix.numpy(), torch.empty_like(matrix)
    products: list[Callable[[], Any]] = [
        partial(torch.mm, matrix, matrix, out=output),
        partial(np.matmul, array, array, out=output.numpy()),
    ]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.nn.functional.linear, *[matrix.to_mkldnn()] * 2))

    def solve(multiply: Callable[[], Any], data: Trial) -> Solution:
        product_count = math.ceil(1 / fraction)
        for _ in range(product_count):
            multiply()
        return Solution(None, product_count * fraction)

    return [partial(solve, multiply) for multiply in products]
