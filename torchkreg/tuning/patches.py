"""Patches of neighbouring rows, at every density from the data's own down to one patch for all."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchkreg.core.sampling import shuffled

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
        found += _split(points.detach(), order[: count * size], size, wanted)
        count = math.ceil(count / THINNING) if count > 1 else 0
    return torch.stack(found)


def partition(points: Tensor, size: int) -> Tensor:
    """The first level alone, and whole. Fewer than B rows are left over, as the patches are equal."""
    if len(points) <= size:
        return torch.arange(len(points), device=points.device)[None]
    size, order = _even(len(points), size), shuffled(len(points), points.device)
    count = len(points) // size
    return torch.stack(list(_split(points.detach(), order[: count * size], size, list(range(count)))))


def _even(rows: int, size: int) -> int:
    return rows // math.ceil(rows / size)


def _split(points: Tensor, rows: Tensor, size: int, wanted: list[int]) -> Iterator[Tensor]:
    """The `wanted` leaves of a tree that halves the `rows` across the direction of their greatest spread."""
    if not wanted:
        return
    if len(rows) == size:
        yield rows
        return
    part = points[rows]
    sample = part[:: math.ceil(len(rows) / 256)].double()
    sample = sample - sample.mean(0)
    direction = sample[sample.norm(dim=1).argmax(0, keepdim=True)][0]
    for _ in range(3):
        direction = torch.nn.functional.normalize(sample @ direction @ sample, dim=0, eps=1e-300)
    rows, half = rows[(part @ direction.to(part.dtype)).argsort(stable=True)], len(rows) // size // 2
    yield from _split(points, rows[: half * size], size, [k for k in wanted if k < half])
    yield from _split(points, rows[half * size :], size, [k - half for k in wanted if k >= half])
