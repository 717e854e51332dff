"""How far queries lie from a fitted layer's support, in its embedding."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torchkreg.core.kernels import KERNELS
from torchkreg.core.modules import evaluating
from torchkreg.core.sampling import shuffled
from torchkreg.estimators.embedded import Embedded
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.reduction import Support
from torchkreg.tuning.bandwidths import spacing, spread

SAMPLE_ROWS = 2**12  # Rows that stand for the whole support when a few numbers are estimated.
FAR_QUANTILE = 0.99


def as_predicting(model: KernelLayer, distinct: bool) -> Embedded:
    """The model's `embedded` rows as `predict` sees them."""
    require_layer(model, whole=True)
    with torch.no_grad(), evaluating(model.embedding):
        return model.embedded(distinct)


def reduce(
    support: Support, points: Tensor, bandwidth: float, groups: Tensor | None = None, kernel: str = "gaussian"
) -> tuple[Tensor, Tensor]:
    """`support.average` at points (m, D), in the higher precision of the two."""
    support = support.double() if points.dtype == torch.float64 else support
    width = torch.tensor(bandwidth, dtype=torch.float64, device=points.device)
    return support.average(points.to(support.points.dtype), width, KERNELS[kernel], groups)


class Nearness:
    """Distances to the distinct rows of a layer.

    Attributes:
        points: (n, D).
        groups: (n,). Without groups, each row is its own.
        weights: (n,), in float64, with mean 1.
        sample: The indices of a fixed sample of them.
    """

    def __init__(self, distinct: Embedded) -> None:
        support = distinct.support
        assert support.groups is not None
        self.points, self.groups, self.loop = support.points.detach(), support.groups, support.loop
        self.weights = distinct.weights / distinct.weights.mean()
        self.sample = shuffled(len(distinct), self.points.device)[:SAMPLE_ROWS]
        self.spread, self.spacing = spread(self.points), spacing(self.points)
        self._bare = Support(self.points, self.points[:, :1], None, self.groups, loop=self.loop, cached=True)

    @classmethod
    def of(cls, model: KernelLayer) -> "Nearness":
        distinct = as_predicting(model, distinct=True)
        return distinct.support.derived("nearness", lambda: cls(distinct))

    def nearest(self, points: Tensor, groups: Tensor | None = None) -> Tensor:
        """The distance (m,) from points (m, D) to the nearest row outside their `groups`.

        A narrow Gaussian's log mass is that of its nearest point, so the fused reduction finds it.
        """
        width = self.spacing / 1024
        return width * (-2 * reduce(self._bare, points, width, groups)[1]).clamp_min(0).sqrt()

    def gap(self, points: Tensor, groups: Tensor | None = None) -> Tensor:
        """A smooth `nearest` (m,), which goes on falling as more rows crowd around."""
        log_mass = reduce(self._bare, points, self.typical, groups)[1]
        return self.typical * (2 * torch.nn.functional.softplus(-log_mass)).sqrt()

    @cached_property
    def _left_out(self) -> Tensor:
        distances = self.nearest(self.points[self.sample], self.groups[self.sample])
        return distances.nan_to_num(posinf=0)  # A single group has no other to be near.

    @cached_property
    def typical(self) -> float:
        """The median distance between a row and the nearest of another group, or more if rows repeat."""
        return max(self._left_out.median().item(), self.spacing)

    def is_far(self, points: Tensor, bandwidth: float) -> Tensor:
        """Whether points (m, D) are more isolated than nearly all rows, by a distance that matters."""
        rank = math.ceil(FAR_QUANTILE * len(self._left_out))
        usual = 1.02 * self._left_out.kthvalue(rank).values.item()  # On a grid, every row is at the limit.
        return self.nearest(points) > max(usual, min(bandwidth, self.spread / 10))
