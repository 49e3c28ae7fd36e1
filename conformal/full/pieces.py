"""Sets of targets as [K, 2] sorted, disjoint intervals."""

import numpy as np

from conformal.arrays import Bools, Floats
from conformal.scores import Side

WHOLE_LINE = np.array([[-np.inf, np.inf]])
WHOLE_LINE.flags.writeable = False


def merge_intervals(edges: Floats, accepted: Bools) -> Floats:
    """K + 1 increasing edges, and whether each interval between two is accepted -> pieces."""
    changes = np.flatnonzero(np.diff(accepted, prepend=False, append=False))
    return edges[changes].reshape(-1, 2)


def intersect_pieces(first: Floats, second: Floats) -> Floats:
    starts = np.maximum.outer(first[:, 0], second[:, 0]).ravel()
    stops = np.minimum.outer(first[:, 1], second[:, 1]).ravel()
    return np.column_stack([starts, stops])[starts <= stops]


def keep_side(pieces: Floats, side: Side) -> Floats:
    """For one side, the half-line that ends where the set does."""
    if side == "both":
        return pieces
    return np.array([[-np.inf, pieces[-1, 1]] if side == "upper" else [pieces[0, 0], np.inf]])
