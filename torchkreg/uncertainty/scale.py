"""A model of how large the error is at each place."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from torchkreg.reduction import Support
from torchkreg.reduction.neighbours import Neighbours
from torchkreg.uncertainty.nearness import Nearness, reduce

FEW_ROWS = 4.0  # Fewer neighbours than this may just be lucky, so a wider average counts for more.
WIDENINGS = (1, 3, 9)  # The bandwidths tried in turn, before the overall error takes over.
LEAST_FACTOR = 1e-3  # Where every neighbour was predicted exactly, a scale of 0 would make scores infinite.
ENOUGH_ROWS = 256.0  # A wider average would be hardly less noisy, and could skip fewer pairs.
EVIDENCE = 3.0  # The gain in log likelihood that justifies a departure from the plainest scale.
VARIOGRAM_ROWS = 2**10

Difference = Callable[[Tensor, Tensor], Tensor]


class ErrorScale:
    """The expected size (m, C) of each of C errors, as the product of two terms.

    The first depends on the gap between the query and the data. It rises from a floor to `ceiling`, the
    error of a blind guess. The second is a local average of how far the errors exceeded the first.
    Both are fitted by the likelihood of exponentially distributed sizes.

    Args:
        sizes: The absolute leave-one-out errors (n, C) of the rows of `nearness`.
        difference: The same measure (k, C) between the targets of two lists (k,) of those rows.

    Attributes:
        left_out: The scale (n, C) at each row, with its own group left out.
    """

    def __init__(self, nearness: Nearness, sizes: Tensor, difference: Difference) -> None:
        self.nearness, sizes = nearness, _without_outliers(sizes)
        self.unit = (nearness.weights @ sizes / len(sizes)).clamp_min(1e-150)
        sizes = sizes / self.unit
        gaps, sample = nearness.gap(nearness.points, nearness.groups), nearness.sample
        self.ceiling = self._change(difference, sample, sample.roll(1)).clamp(1, 1e100)
        reach = self._reach(difference, self.ceiling)
        self.floor, self.length, self.power = self._fit_rise(gaps[sample], sizes[sample], reach)
        rise = self._rise(gaps, self.floor, self.length, self.power)
        excess = (sizes / rise).to(nearness.points.dtype)
        self.excess = Support(
            nearness.points, excess, nearness.weights, nearness.groups, loop=nearness.loop, cached=True
        )
        self.bandwidth = self._fit_bandwidth()
        self.left_out = self.unit * rise * self._local(nearness.points, nearness.groups, self.bandwidth)[0]

    def __call__(self, points: Tensor) -> Tensor:
        rise = self._rise(self.nearness.gap(points), self.floor, self.length, self.power)
        return self.unit * rise * self._local(points, None, self.bandwidth)[0]

    def _rise(self, gaps: Tensor, floor: Tensor, length: Tensor, power: Tensor) -> Tensor:
        reached = torch.sigmoid(power * (gaps[:, None].log() - length.log()))
        return torch.hypot(floor, self.ceiling * reached)

    def _local(self, points: Tensor, groups: Tensor | None, bandwidth: float | None) -> tuple[Tensor, Tensor]:
        """The second term (m, C), and the number of neighbours (m,) behind it."""
        factor, unsettled = self.unit.new_zeros(len(points), len(self.unit)), self.unit.new_ones(len(points))
        neighbours = torch.zeros_like(unsettled)
        for width in [] if bandwidth is None else [bandwidth * widening for widening in WIDENINGS]:
            rows = unsettled.nonzero()[:, 0]
            own = None if groups is None else groups[rows]
            mean, log_mass = reduce(self.excess, points[rows], width, own)
            # Trust must soon be complete: even a small share of the overall error would swamp a quiet region.
            trust = (1.02 * torch.sigmoid(2 * (log_mass - math.log(FEW_ROWS)))).clamp_max(1)
            factor[rows] += (unsettled[rows] * trust)[:, None] * mean.clamp_min(LEAST_FACTOR)
            unsettled[rows] *= 1 - trust
            neighbours = log_mass.exp() if width == bandwidth else neighbours
        return factor + unsettled[:, None], neighbours

    def _loss(self, sizes: Tensor, scale: Tensor) -> Tensor:
        """The negative log likelihood (..., C) of the sample's sizes (k, C) under a scale (..., k, C)."""
        return self.nearness.weights[self.nearness.sample] @ (scale.log() + sizes / scale)

    def _change(self, difference: Difference, rows: Tensor, others: Tensor) -> Tensor:
        """The mean difference (C,) between the targets of `rows` (k,) and `others` (k,), in errors."""
        weights = (self.nearness.weights[rows].log() + self.nearness.weights[others].log()).softmax(0)
        return weights @ _without_outliers(difference(rows, others)) / self.unit

    def _reach(self, difference: Difference, blind: Tensor) -> Tensor:
        """The distance (C,) over which the targets make half of their whole change, from their variogram.

        The errors themselves cannot tell it, unless some rows are as isolated as a query may be.
        """
        rows = self.nearness.sample[:VARIOGRAM_ROWS]
        points = self.nearness.points[rows]
        distances, neighbours = Neighbours(points).nearest(points[: VARIOGRAM_ROWS // 2], len(rows))
        half = 1.1 * (2 + (blind.square() - 2) / 4).sqrt()  # Noise alone makes a difference √2 errors.
        reach = torch.full_like(blind, self.nearness.spread)
        for rank in (2**k for k in reversed(range((len(rows) - 1).bit_length()))):
            change = self._change(difference, rows[: len(distances)], rows[neighbours[:, rank]])
            halfway = distances[:, rank].mean() * half / change
            reach = torch.where(change > half, reach.minimum(halfway), reach)
        return reach

    def _fit_rise(self, gaps: Tensor, sizes: Tensor, reach: Tensor) -> Tensor:
        """The floor, length and power (3, C). The length may fall short of `reach`, but not exceed it."""
        # A model that bridges its usual gaps well has shown that it reaches further than the targets suggest.
        longest = reach.maximum(gaps.median() * (2 * self.ceiling) ** 0.25).clamp_min(self.nearness.spacing)
        floors = 2 ** -sizes.new_tensor([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]).view(-1, 1, 1)
        least, best = torch.full_like(self.unit, torch.inf), self.unit.new_ones(3, len(self.unit))
        for k, (power, shrink) in enumerate(sizes.new_tensor(list(product([4, 2, 1], range(10))))):
            length = longest * 2 ** (-shrink / 2)
            losses = self._loss(sizes, self._rise(gaps, floors, length, power))
            loss, index = (losses + (EVIDENCE if k else 0)).min(0)
            found = torch.stack(torch.broadcast_tensors(floors.flatten()[index], length, power))
            least, best = least.minimum(loss), torch.where(loss < least, found, best)
        return best

    def _fit_bandwidth(self) -> float | None:
        """That of the second term, or None if the errors are much the same everywhere."""
        sample = self.nearness.sample
        points, groups = self.nearness.points[sample], self.nearness.groups[sample]
        excess = self.excess.values[sample].double()
        least, best = self._loss(excess, torch.ones_like(excess)).mean().item() - EVIDENCE, None
        bandwidth = self.nearness.typical / 2
        while bandwidth < 2 * self.nearness.spread:
            factor, neighbours = self._local(points, groups, bandwidth)
            if (loss := self._loss(excess, factor).mean().item()) < least:
                least, best = loss, bandwidth
            if neighbours.quantile(0.25) > ENOUGH_ROWS:
                break
            bandwidth *= 2 if len(sample) < len(self.nearness.points) else math.sqrt(2)
        return best


def _without_outliers(sizes: Tensor) -> Tensor:
    """A few wild targets would otherwise set the scale of all the others."""
    limit = 4 * sizes.kthvalue(math.ceil(0.95 * len(sizes)), dim=0).values
    return torch.where(limit > 0, sizes.minimum(limit), sizes)
