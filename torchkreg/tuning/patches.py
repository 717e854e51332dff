"""Patches of neighbouring rows, at every density from the data's own down to one patch for all."""

import math

import torch
from torch import Tensor

from torchkreg.core.sampling import shuffled
from torchkreg.reduction.tree import leaves

THINNING = 8  # Each level holds one row in this many of the level before.
LEAST_SHARE = 1 / 16  # of a level's patches, so that no feature much larger than 16 of them is missed


def patches(points: Tensor, size: int, rows: int) -> Tensor:
    """Rows (B, b) of `points` (n, D), with b ≤ `size`. One patch holds them all if it can.

    A random sample cannot show detail finer than its spacing, and a patch none wider than itself, so every
    level of thinning has patches of its own. Past about `rows` rows, a level keeps an evenly spread share.
    """
    if len(points) <= size:
        return partition(points, size)
    size, order = _even(len(points), size), shuffled(len(points), points.device)
    count, found = len(points) // size, list[Tensor]()
    while count:
        kept = min(count, max(rows // size, int(count * LEAST_SHARE)))
        wanted = [(2 * k + 1) * count // (2 * kept) for k in range(kept)]
        found += leaves(points, order[: count * size], size, wanted)
        count = math.ceil(count / THINNING) if count > 1 else 0
    return torch.stack(found)


def partition(points: Tensor, size: int) -> Tensor:
    """The first level alone, and whole. Fewer than B rows are left over, as the patches are equal."""
    if len(points) <= size:
        return torch.arange(len(points), device=points.device)[None]
    size, order = _even(len(points), size), shuffled(len(points), points.device)
    return torch.stack(list(leaves(points, order[: len(points) // size * size], size)))


def _even(rows: int, size: int) -> int:
    return rows // math.ceil(rows / size)
