"""The learned distribution of heads, and the heads that each fold draws from it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from icl.networks.kernel.columns import WAVES, Inputs
from icl.networks.kernel.heads import Heads

# Each head's settings, with the mean and standard deviation from which training starts.
_SETTINGS = {
    "rate": (0.0, 0.45),
    "noise": (-2.8, 2.3),
    "additive": (-0.7, 1.3),
    "linear": (-2.3, 1.0),
    "rough": (-2.0, 1.5),
    "smooth": (0.5, 1.0),
    "unevenness": (0.0, 0.4),
    "boost": (1.3, 0.2),
    "threshold": (0.0, 0.8),
    "additive_focus": (0.8, 0.2),
    "additive_jitter": (0.3, 0.3),
    "linear_focus": (0.6, 0.3),
    "decay": (2.5, 0.7),
    "bend": (0.7, 1.5),
    "tilt": (-2.0, 0.6),
    "pairs": (-1.0, 1.5),
}
_COLUMN_DRAWS = 5
_LEVELS = (0.7, 3.7)


class Draw(NamedTuple):
    """Standard normal numbers that, with a fold's column scores, determine H heads."""

    settings: Tensor  # [H, settings]
    columns: Tensor  # [H, P, _COLUMN_DRAWS]
    guided: Tensor  # [H, 1]


def draw(heads: int, inputs: Inputs, seed: int) -> Draw:
    """Guided heads cost more, since folds differ on them, and pay off more in larger tables."""
    sobol = torch.quasirandom.SobolEngine(len(_SETTINGS), scramble=True, seed=seed)
    settings = torch.special.ndtri(sobol.draw(heads).clamp(1e-3, 1 - 1e-3))
    shape = heads, len(inputs.binary), _COLUMN_DRAWS
    columns = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    share = (inputs.size.sum().exp() / 8).clamp(1 / 6, 3 / 4)
    guided = torch.arange(heads).to(share) < share * heads - 1e-6
    return Draw(settings.to(share), columns.to(share), guided[:, None])


class Proposal(nn.Module):
    """Heads with sparse, uneven relevances. Guided ones favour the columns a fold finds useful.

    A fold's labels act only through the level (0, 1 or 2) that each head gives each column.
    Folds that differ by one row agree on most levels, and so share most of their heads.
    """

    def __init__(self) -> None:
        super().__init__()
        mean, spread = torch.tensor(list(_SETTINGS.values())).T
        self.mean = nn.Parameter(mean.clone())
        self.log_spread = nn.Parameter(spread.log())
        self.coupling = nn.Parameter(torch.zeros(len(mean), len(mean)))
        self.by_size = nn.Parameter(torch.zeros(2, len(mean)))
        self.if_guided = nn.Parameter(torch.zeros(len(mean)))
        self.if_binary = nn.Parameter(torch.zeros(3))
        self.scoring = nn.Parameter(torch.tensor([0.5, 1.0, 1.8, 2.4]))

    def levels(self, noise: Draw, inputs: Inputs, statistics: Tensor, blurred: bool) -> Tensor:
        """statistics [F, P, 4] -> [F, H, P]. Training blurs the levels, to get a gradient."""
        score = statistics @ self.scoring.to(statistics)
        margins = torch.where(noise.guided, score[:, None], 1.0)
        margins += 1.5 * noise.columns[..., 0] - self._settings(noise, inputs)["threshold"]
        low, high = (
            (2.5 * (margins - at)).sigmoid() if blurred else (margins > at).char() for at in _LEVELS
        )
        return low + high

    def heads(self, noise: Draw, inputs: Inputs, levels: Tensor) -> Heads:
        """The heads for levels [H, P]."""
        s = self._settings(noise, inputs)
        _, uneven, jitter, bending, tilting = noise.columns.unbind(-1)
        kind = self.if_binary[:, None] * inputs.binary
        weight = s["boost"].exp() * levels + s["unevenness"].exp() * uneven
        relevance = (weight + kind[0]).log_softmax(-1)
        zero = torch.zeros_like(s["rate"])
        joint, additive, linear = torch.stack([zero, s["additive"], s["linear"]]).softmax(0)
        curves = (s["additive_focus"] * weight + s["additive_jitter"] * jitter + kind[1]).softmax(
            -1
        )
        waves = (-s["decay"] * torch.arange(1, WAVES + 1).to(zero).log()).softmax(-1)
        return Heads(
            bend=(s["bend"] + bending).sigmoid(),
            stretch=(s["rate"].clamp(max=3) + relevance / 2).exp(),
            shape=joint * torch.cat([s["rough"], zero, s["smooth"]], dim=-1).softmax(-1),
            slopes=linear * (s["linear_focus"] * weight + kind[2]).softmax(-1),
            spectrum=2 * additive * (curves[..., None] * waves[:, None]).flatten(1),
            pairs=s["pairs"][:, 0].clamp(max=2).exp(),
            noise=s["noise"][:, 0].exp(),
            tilt=(s["tilt"] + relevance / 2).exp() * tilting,
        )

    def _settings(self, noise: Draw, inputs: Inputs) -> dict[str, Tensor]:
        """Each setting as [H, 1]. The factors slow the learning of the less certain parts."""
        mixed = noise.settings + 0.2 * noise.settings @ self.coupling.to(inputs.size)
        shift = inputs.size @ self.by_size.to(inputs.size) + noise.guided * self.if_guided
        values = self.mean + mixed * self.log_spread.exp() + 0.5 * shift
        return dict(zip(_SETTINGS, values.T[..., None], strict=True))
