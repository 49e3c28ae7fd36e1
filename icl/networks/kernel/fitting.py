"""The learning algorithm: draw heads, rank them by each fold's evidence, and solve the best."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from icl.networks.kernel.columns import Inputs
from icl.networks.kernel.evidence import column_statistics, fold_evidence
from icl.networks.kernel.heads import Heads
from icl.networks.kernel.labels import Labels
from icl.networks.kernel.mixture import Blend, Mixture, Rules, solve
from icl.networks.kernel.proposal import Draw, Proposal, draw

PILOT_ROWS = 600
"""A fold chooses its heads on at most this many of its rows: the first ones."""


class Choice(NamedTuple):
    """The heads that each of F folds keeps, best first."""

    heads: Heads
    kept: Tensor  # [F, K], positions in `heads`
    warps: Tensor  # [F, K]

    def folds(self, index: Tensor | slice) -> "Choice":
        return Choice(self.heads, self.kept[index], self.warps[index])


class Fitter(NamedTuple):
    proposal: Proposal
    blend: Blend
    heads: int
    kept: int
    seed: int = 0
    blurred: bool = False

    def fit(self, inputs: Inputs, labels: Tensor) -> Iterator[Mixture]:
        """One fit on all rows for each labelling in [G, N]."""
        pilot = slice(PILOT_ROWS)
        choice = self.choose(inputs.rows(pilot), [Labels(y[pilot], False) for y in labels])
        for at, y in enumerate(labels):
            yield self.solve(choice.folds(slice(at, at + 1)), inputs, Labels(y, False))

    def leave_one_out(self, inputs: Inputs, y: Tensor, folds: Tensor) -> Mixture:
        """Of the N folds that each leave one row out, solve only `folds`."""
        # All folds whose row comes after the first PILOT_ROWS have the same pilot.
        pilot = slice(PILOT_ROWS + 1)
        pilot_folds = folds.clamp(max=PILOT_ROWS)
        choice = self.choose(inputs.rows(pilot), [Labels(y[pilot], True)], pilot_folds)
        return self.solve(choice, inputs, Labels(y, True), folds)

    def choose(
        self, inputs: Inputs, labellings: Sequence[Labels], folds: Tensor | slice = slice(None)
    ) -> Choice:
        """For these `folds` of the labellings in turn. A head that several draw is tried once."""
        noise = draw(self.heads, inputs, self.seed)
        statistics = torch.cat([column_statistics(inputs, labels) for labels in labellings])[folds]
        levels = self.proposal.levels(noise, inputs, statistics, self.blurred)
        slots, levels, drawn = _distinct(levels)
        heads = self.proposal.heads(Draw(*(part[slots] for part in noise)), inputs, levels)
        with torch.no_grad():
            rules = self.blend(inputs.size)
            evidence = fold_evidence(heads, inputs, labellings)[:, folds]
            logits, warps = (rules.temperature * evidence + rules.warp_prior).max(-1)
            best = logits.T.gather(1, drawn).topk(min(self.kept, self.heads)).indices
        kept = drawn.gather(1, best)
        return Choice(heads, kept, warps.T.gather(1, kept))

    def solve(
        self, choice: Choice, inputs: Inputs, labels: Labels, folds: Tensor | None = None
    ) -> Mixture:
        rules: Rules = self.blend(inputs.size)
        # With many rows, a few heads hold all the weight, and each costs more.
        count = math.ceil(self.kept / max(1, labels.seen / PILOT_ROWS))
        kept, warps = choice.kept[:, :count], choice.warps[:, :count]
        if folds is not None:
            uses = [(head[None], (kept == head).nonzero().T) for head in kept.unique()]
            groups = [(head, folds[row], warps[row, rank][None]) for head, (row, rank) in uses]
        else:
            groups = [(kept[0], kept.new_zeros(1), warps.T)]
        parts = [
            solve(choice.heads.take(heads), head_folds, bends, inputs, labels, rules)
            for heads, head_folds, bends in groups
        ]
        return Mixture(parts, inputs, labels, rules)


def _distinct(levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """levels [F, H, P] -> the U distinct heads' slots [U] and levels [U, P], and [F, H] in U."""
    folds, count, columns = levels.shape
    slots = torch.arange(count, device=levels.device)
    if folds == 1:
        return slots, levels[0], slots[None]
    # A 64-bit hash of each head, since `unique` over whole rows is many times slower.
    salt = torch.randint(2**62, (columns,), generator=torch.Generator().manual_seed(0))
    codes, drawn = ((levels * salt.to(slots)).sum(-1) + slots).unique(return_inverse=True)
    first = drawn.new_empty(len(codes))
    first[drawn.flatten()] = torch.arange(folds * count, device=levels.device)
    return first % count, levels.flatten(0, 1)[first], drawn
