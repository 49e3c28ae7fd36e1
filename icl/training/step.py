"""One training step: run directly, or replayed as a CUDA graph."""

import gc
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from icl.devices import has_bfloat16
from icl.networks import Network
from icl.priors import Batch
from icl.torch_settings import ATTENTION_BACKENDS
from icl.training.optimizer import Optimizer
from icl.training.recipe import TrainingConfig


class Step:
    """Loss, gradient and update. Nothing in it waits for the device."""

    def __init__(self, network: Network, recipe: TrainingConfig) -> None:
        self.network, self.recipe, self.device = network, recipe, network.device
        self.bfloat16 = recipe.bfloat16 and has_bfloat16(self.device)
        dtype = torch.bfloat16 if self.bfloat16 else torch.float32
        self.optimizer = Optimizer(network, recipe, dtype)
        on_gpu = self.device.type == "cuda"
        if on_gpu and recipe.compile:
            network.compile_training()
        # Random context sizes would need a new graph at almost every step.
        is_graphed = on_gpu and network.graphable and recipe.contexts != "random"
        self.graphs = _GraphCache(self.device) if is_graphed else None

    def __call__(self, batch: Batch, context: int, rate: float) -> Tensor:
        """Update the weights at the learning rate `rate`, and return the loss before it."""
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            self.optimizer.rate.fill_(rate)
            if self.graphs is None:
                return self.run(batch, context)
            return self.graphs.replay(self, batch, context)

    def compute_loss(self, batch: Batch, context: int) -> Tensor:
        """The forward pass, which also fixes the attention backend of the backward pass."""
        with (
            sdpa_kernel(ATTENTION_BACKENDS),
            torch.autocast(self.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False),
        ):
            return self.network.loss(batch, context, self.recipe.loss)

    def run(self, batch: Batch, context: int) -> Tensor:
        loss = self.compute_loss(batch, context)
        self.optimizer.step(loss)
        return loss.detach()


class _GraphCache:
    """A CUDA graph for each batch shape, since small networks are bound by kernel launches.

    The graphs share one memory pool. That is safe in any order of replay, because only the loss
    outlives a step, and it is copied at once.
    """

    def __init__(self, device: torch.device) -> None:
        # Destroying a graph invalidates any capture in progress. So earlier graphs are collected
        # now, and these hold no reference to their step, which would leave them to the collector.
        gc.collect()
        # torch's default capture stream belongs to whichever device captured first.
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.replays: dict[tuple[int, ...], Callable[[Batch], Tensor]] = {}

    def replay(self, step: Step, batch: Batch, context: int) -> Tensor:
        shape = (context, *batch.x.shape)
        if shape not in self.replays:
            self.replays[shape] = self._capture(step, batch, context)
        return self.replays[shape](batch)

    def _capture(self, step: Step, batch: Batch, context: int) -> Callable[[Batch], Tensor]:
        inputs = Batch(*(part.clone() for part in batch))
        state = step.optimizer.state()
        saved_state = [tensor.clone() for tensor in state]
        # Libraries initialize and compile on first use, which must precede the capture.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(1 if self.replays else 3):
                step.run(inputs, context)
        torch.cuda.current_stream().wait_stream(self.stream)
        torch._foreach_copy_(state, saved_state)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream):
            loss = step.run(inputs, context)

        def replay(batch: Batch) -> Tensor:
            torch._foreach_copy_(list(inputs), list(batch))
            graph.replay()
            return loss.clone()

        return replay
