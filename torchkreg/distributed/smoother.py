"""The smoother on a sharded support."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.distributed.layer import ShardedLayer
from torchkreg.estimators.local_linear import LocalLinear, moments
from torchkreg.estimators.local_linear.estimate import ACCURACY, MOMENT_WIDTH, ROUGH_ACCURACY
from torchkreg.estimators.local_linear.regressors import Regressors
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.manifolds import NotUniqueWarning
from torchkreg.reduction import Support
from torchkreg.reduction.shards import Shards
from torchkreg.tuning import smoother as tuning


class ShardedLines(LocalLinear):
    """Local lines from moments that every rank takes about the same point, so that they merge as means do."""

    def __init__(self, support: Support, shards: Shards, rough: bool) -> None:
        if (width := support.points.shape[-1]) > MOMENT_WIDTH:
            raise ValueError(
                f"with degree=1, a sharded embedding may have {MOMENT_WIDTH} columns at most; got {width}"
            )
        self.support, self.wide = support, support.double()
        self.reach, self.tolerance = ROUGH_ACCURACY if rough else ACCURACY[support.points.dtype]
        means = torch.cat([t.detach().mean(0, keepdim=True) for t in (self.wide.points, self.wide.values)], 1)
        centre, self.origin = (shards.total(means) / shards.size).tensor_split([width], 1)
        self.regressors = Regressors(centre, None)
        self.points = self.regressors(support.points)
        self.radius = shards.largest(self.points.detach().norm(dim=-1).max())

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        columns = moments.column_count(self.points.shape[-1], self.origin.shape[-1])
        mean = self._from_moments(query.double(), bandwidth, kernel, query_groups, validate, columns)
        return (mean + self.origin).to(query.dtype)

    def _radius(self) -> Tensor:
        return self.radius


class ShardedExtrinsicSmoother(ShardedLayer, ExtrinsicSmoother):
    """What `shard` turns an `ExtrinsicSmoother` into."""

    @classmethod
    def check(cls, layer: Any) -> None:
        if layer._iterates:
            raise ValueError(
                "mean='frechet' iterates over all rows on one device, so its support cannot be sharded: "
                "use mean='extrinsic'"
            )
        if layer.bandwidth_rule is not None:
            raise ValueError("a sharded smoother takes a number or None as its bandwidth, not a RateRule")

    def _lines(self, support: Support) -> LocalLinear | None:
        if self.degree == 0:
            return None
        return support.derived("lines", lambda: ShardedLines(support, self.shards, self._fitting))

    def _smooth(self, query: Tensor, support: Support, query_groups: Tensor | None, *rest: Any) -> Tensor:
        smooth = super()._smooth
        return self._together(lambda rows, groups: smooth(rows, support, groups, *rest), query, query_groups)

    def _tune(self) -> None:
        """Every rank runs the same search on the same sample of rows, each against the whole support."""
        self.curve = []
        if not self.tunes_bandwidth:
            return
        stored, smooth = self._stored_support(), super()._smooth
        support = stored.for_search(stored.values, self.loop)
        points, groups, targets, weights = self._sample(
            tuning.TUNING_ROWS, stored.points, stored.groups, self.support_targets, self.support_weights
        )
        weights = None if weights is None else weights / weights.mean()

        def errors(log_bandwidth: float, rows: Tensor | slice) -> Tensor:
            bandwidth = torch.tensor(math.exp(log_bandwidth), dtype=torch.float64)
            left_out = smooth(points[rows], support, groups[rows], targets.shape[1:], bandwidth, False)
            squared = self.errors(left_out, targets[rows])
            # Devices that round differently must still take the same turns.
            return self.shards.broadcast(squared if weights is None else squared * weights[rows], 0)

        with warnings.catch_warnings(action="ignore", category=NotUniqueWarning):
            best, tried = tuning.choose(points, self.kernel, errors)
        self._use_log_bandwidth(best)
        self.curve = [[math.exp(h), loss] for h, loss in sorted(tried.items())]
