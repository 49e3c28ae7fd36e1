"""Features of a series for the default model. Each is a difference of two past values."""

import numpy as np

from conformal.arrays import Floats, Ints

LAG_COUNT = 7
LEVEL_RATES = (0.3, 0.1, 0.02, 0.002)
TREND_RATES = (0.05, 0.002)
DEVIATION_RATE = 0.15

type Term = tuple[int, int | Ints]
"""A channel, and an offset from the origin that is at most 0, perhaps for each horizon."""


def choose_profiles(season: int) -> list[tuple[int, float]]:
    """The period and smoothing rate of each seasonal profile."""
    if season == 1:
        return []
    profiles = [(season, 1.0), (season, 0.15)]
    if season == 7:  # Daily data repeat after 52 weeks, and on the same date.
        profiles += [(364, 0.4), (365, 0.4)]
    elif season >= 24 and season not in (52, 53, 365):  # Intraday data repeat weekly.
        profiles += [(7 * season, 1.0), (7 * season, 0.25), (5 * season, 0.25)]
    return profiles


class SeriesFeatures:
    """A ring buffer of *channels*: the series and exponential moving averages of it.

    The channels are zero, the series, its levels, its trends, and for each seasonal profile: the
    average at the same phase, the series' deviation from it, and that deviation smoothed.
    `retention` is how many steps after its target a training row can still be computed.
    """

    def __init__(self, horizon: int, season: int, retention: int) -> None:
        self.profiles = choose_profiles(season)
        first_profile = 2 + len(LEVEL_RATES) + len(TREND_RATES)
        self.profile_channels = list(range(first_profile, first_profile + len(self.profiles)))
        pairs = self._list_terms(np.arange(1, horizon + 1))
        channels = np.array([[channel for channel, _ in pair] for pair in pairs]).T[:, None]
        offsets = np.array(
            [[np.broadcast_to(offset, horizon) for _, offset in pair] for pair in pairs]
        ).transpose(1, 2, 0)  # [2, H, P]
        self.multipliers: Floats = np.ones(offsets.shape[1:])
        self.multipliers[:, : len(TREND_RATES)] = np.arange(1, horizon + 1)[:, None]
        length = retention + horizon + 2 - int(offsets.min())
        self.buffer = np.full((length, first_profile + 3 * len(self.profiles)), np.nan)
        self.flat_offsets = np.ascontiguousarray(offsets * self.buffer.shape[1] + channels)
        self.step_count = 0

    def append(self, value: float) -> None:
        step, length = self.step_count, len(self.buffer)
        previous = self.buffer[(step - 1) % length].tolist()
        if step == 0:
            previous = [0.0] + [value] * (1 + len(LEVEL_RATES)) + [0.0] * len(previous)
        row, deviations, smoothed = [0.0, value], [], []
        inputs = [value] * len(LEVEL_RATES) + [value - previous[1]] * len(TREND_RATES)
        # A rate of at least 1 / count makes each average unbiased from the start.
        for rate, new, old in zip(LEVEL_RATES + TREND_RATES, inputs, previous[2:], strict=False):
            row.append(old + max(rate, 1 / (step + 1)) * (new - old))
        for period, rate in self.profiles:
            channel = len(row)
            deviation = value - self.buffer.item((step - period) % length, channel)
            deviations.append(deviation := 0.0 if step < period else deviation)
            row.append(value - (1 - max(rate, 1 / (step // period + 1))) * deviation)
            old = previous[channel + 2 * len(self.profiles)]
            smoothed.append(old + DEVIATION_RATE * (deviation - old))
        self.buffer[step % length] = row + deviations + smoothed
        self.step_count += 1

    def shift_level(self, offset: float) -> None:
        """Add `offset` to all past values."""
        self.buffer[:, 1 : 2 + len(LEVEL_RATES)] += offset
        self.buffer[:, self.profile_channels] += offset

    def get_values(self, steps: Ints) -> Floats:
        return np.asarray(self.buffer[steps % len(self.buffer), 1])

    def compute_features(self, origins: int | Ints) -> Floats:
        """One origin, or origins [T, 1, H, 1] -> [H, P] or [T, H, P]; 0 before the series."""
        indices = self.flat_offsets + origins % len(self.buffer) * self.buffer.shape[1]
        terms = self.buffer.take(indices)  # Negative indices wrap around.
        features = (terms[..., 0, :, :] - terms[..., 1, :, :]) * self.multipliers
        if self.step_count <= len(self.buffer):
            features[np.isnan(features)] = 0
        return np.asarray(features)

    def _list_terms(self, horizons: Ints) -> list[tuple[Term, Term]]:
        zero, count = (0, 0), len(self.profiles)
        pairs: list[tuple[Term, Term]] = [
            ((2 + len(LEVEL_RATES) + index, 0), zero) for index in range(len(TREND_RATES))
        ]
        pairs += [((1, -lag), (1, -lag - 1)) for lag in range(LAG_COUNT)]
        pairs += [((2 + index, 0), (1, 0)) for index in range(len(LEVEL_RATES))]
        for (period, _), profile in zip(self.profiles, self.profile_channels, strict=True):
            deviation, smoothed = profile + count, profile + 2 * count
            # The latest step with the same phase as the target.
            same_phase = -(-horizons % period)
            pairs += [
                ((profile, same_phase), (profile, same_phase - horizons)),
                ((profile, same_phase - 1), (profile, same_phase)),
                ((profile, np.minimum(same_phase + 1, 0)), (profile, same_phase)),
                ((deviation, 0), (smoothed, 0)),
                ((deviation, 0), (deviation, -1)),
                ((deviation, -1), (deviation, -2)),
                ((smoothed, 0), zero),
            ]
        return pairs
