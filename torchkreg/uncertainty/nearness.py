"""How far queries lie from a fitted layer's support, in its embedding."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import KERNELS
from torchkreg.distributed import is_sharded
from torchkreg.embeddings.base import evaluating
from torchkreg.layers.base import KernelLayer
from torchkreg.reduction import Support
from torchkreg.tuning.bandwidths import spacing, spread

SAMPLE_ROWS = 2**12  # Rows that stand for the whole support when a few numbers are estimated.
FAR_QUANTILE = 0.99


def stored_support(model: KernelLayer) -> Support:
    """The support as `predict` sees it."""
    if not isinstance(model, KernelLayer):
        raise TypeError(f"model must be a smoother, ridge or discriminant; got a {type(model).__name__}")
    if is_sharded(model):
        raise ValueError("this needs the whole support in one process: see torchkreg.distributed.unshard")
    with torch.no_grad(), evaluating(model.embedding):
        return model._stored_support()


def embedded(model: KernelLayer, query: Any) -> tuple[Tensor, torch.Size]:
    """The points (m, D) of `query` (..., *input shape) as `predict` sees them, and its leading shape."""
    query = model._as_query(query)
    shape = query.shape[: query.ndim - model.support_inputs.ndim + 1]
    checks.require_finite(query, "query", len(shape))
    with torch.no_grad(), evaluating(model.embedding):
        return model._embed(query.reshape(shape.numel(), *model.support_inputs.shape[1:]), 1, "query"), shape


def reduce(
    support: Support, points: Tensor, bandwidth: float, groups: Tensor | None = None, kernel: str = "gaussian"
) -> tuple[Tensor, Tensor]:
    """`support.average` at points (m, D), in the higher precision of the two."""
    support = support.double() if points.dtype == torch.float64 else support
    width = torch.tensor(bandwidth, dtype=torch.float64, device=points.device)
    return support.average(points.to(support.points.dtype), width, KERNELS[kernel], groups)


class Nearness:
    """The rows of a stored support that have weight, and distances to them.

    Attributes:
        rows: Their indices (n,) in the support.
        points: (n, D).
        groups: (n,). Without groups, each row is its own.
        weights: (n,), in float64, with mean 1.
        sample: The indices of a fixed sample of them.
    """

    def __init__(self, support: Support) -> None:
        assert support.groups is not None
        weights = torch.ones_like(support.groups) if support.weights is None else support.weights
        self.rows = weights.nonzero()[:, 0]
        self.points, self.groups = support.points.detach()[self.rows], support.groups[self.rows]
        self.weights = weights[self.rows].double() / weights[self.rows].double().mean()
        self.loop = support.loop
        shuffled = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(0), device="cpu")
        self.sample = shuffled[:SAMPLE_ROWS].to(self.rows.device)
        self.spread, self.spacing = spread(self.points), spacing(self.points)
        self._bare = Support(self.points, self.points[:, :1], None, self.groups, loop=self.loop, kept=True)

    @classmethod
    def of(cls, support: Support) -> "Nearness":
        """Built once for as long as the layer keeps `support`."""
        return support.derived("nearness", lambda: cls(support))

    def nearest(self, points: Tensor, groups: Tensor | None = None) -> Tensor:
        """The distance (m,) from points (m, D) to the nearest row outside their `groups`.

        A narrow Gaussian's log mass is that of its nearest point, so the fused reduction finds it.
        """
        width = self.spacing / 32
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
