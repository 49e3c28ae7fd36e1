"""Muon on the hidden matrices and Adam on the rest, with all state on the device."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from icl.networks import Network
from icl.training.recipe import TrainingConfig


class Optimizer:
    """One update rule for a network.

    `torch.optim.Muon` takes one matrix at a time and reads its rate on the host. This one takes
    all matrices of a shape together, and can be captured in a CUDA graph.
    """

    def __init__(self, network: Network, recipe: TrainingConfig, dtype: torch.dtype) -> None:
        self.dtype, self.recipe = dtype, recipe
        self.parameters = [p for p in network.parameters() if p.requires_grad]
        self.rate = torch.tensor(recipe.learning_rate, device=network.device)
        hidden = network.hidden_matrices() if recipe.optimizer == "muon" else []
        by_shape: dict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for matrix in hidden:
            by_shape[matrix.shape].append(matrix)
        self.stacks = list(by_shape.values())
        self.momenta = [stack[0].new_zeros(len(stack), *stack[0].shape) for stack in self.stacks]
        rest = [p for p in self.parameters if all(p is not matrix for matrix in hidden)]
        betas = (0.9, 0.99 if recipe.optimizer == "muon" else 0.999)
        self.adam = torch.optim.Adam(
            rest, self.rate, betas, fused=True, capturable=self.rate.is_cuda
        )
        for p in rest:
            self.adam.state[p] = {
                "step": torch.zeros((), device=p.device),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }

    def state(self) -> list[Tensor]:
        """Every tensor that a step changes, in a fixed order."""
        moments = [tensor for state in self.adam.state.values() for tensor in state.values()]
        return [tensor.detach() for tensor in (*self.parameters, *self.momenta, *moments)]

    def step(self, loss: Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip, foreach=True)
        self.adam.step()
        with torch.no_grad():
            for stack, momentum in zip(self.stacks, self.momenta, strict=True):
                gradient = torch.stack([matrix.grad for matrix in stack])  # type: ignore[misc]
                momentum.lerp_(gradient, 1 - self.recipe.momentum)
                direction = gradient.lerp_(momentum, self.recipe.momentum)
                update = _orthogonalize(direction.to(self.dtype))
                if self.recipe.weight_decay:
                    torch._foreach_mul_(list(stack), 1 - self.rate * self.recipe.weight_decay)
                # This factor gives the update Adam's typical size, so one rate serves both.
                size = self.rate * (0.2 * math.sqrt(max(stack[0].shape)))
                torch._foreach_sub_(list(stack), (update.float() * size).unbind())


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1, by Muon's five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x  # type: ignore[no-any-return]
