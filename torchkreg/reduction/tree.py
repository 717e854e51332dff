"""Split points into compact runs of equal size."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchkreg.core.statistics import column_means


def leaves(points: Tensor, rows: Tensor, size: int, wanted: Sequence[int] | None = None) -> Iterator[Tensor]:
    """Those of a tree that halves `rows` of `points` (n, D) across the direction of their greatest spread.

    All but the last have `size` rows. If only some are `wanted`, by their numbers, no other is split.
    """
    count = math.ceil(len(rows) / size)
    if not (wanted := range(count) if wanted is None else wanted):
        return
    if count == 1:
        yield rows
        return
    part = points.detach()[rows]
    sample = part[:: math.ceil(len(rows) / 256)].double()
    sample = sample - column_means(sample)
    direction = sample[sample.norm(dim=1).argmax(0, keepdim=True)][0]
    for _ in range(3):
        direction = torch.nn.functional.normalize(sample @ direction @ sample, dim=0, eps=1e-300)
    rows, half = rows[(part @ direction.to(part.dtype)).argsort(stable=True)], count // 2
    yield from leaves(points, rows[: half * size], size, [k for k in wanted if k < half])
    yield from leaves(points, rows[half * size :], size, [k - half for k in wanted if k >= half])
