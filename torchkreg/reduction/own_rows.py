"""Leave-one-out at many bandwidths on a small support, from distances that are computed once."""

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.reduction.dense import distances
from torchkreg.reduction.support import Support
from torchkreg.reduction.torch_loop import LOG2_E


class OwnRows(Support):
    """A support (n, D) of positive weights in two groups or more, for one search. It holds 2n² numbers."""

    def __init__(self, support: Support) -> None:
        points, weights, groups = support.points, support.weights, support.groups
        assert groups is not None
        super().__init__(points, support.values, weights, groups, loop="torch", cached=True)
        weights = torch.ones_like(groups) if weights is None else weights
        self.shares = (weights.double() / weights.max()).unsqueeze(1)
        squared = distances(points, points).square_().masked_fill_(groups[:, None] == groups, torch.inf)
        nearest = squared.amin(1, keepdim=True)
        self.in_range = bool(nearest.isfinite().all())
        self.excess, self.scratch = squared.sub_(nearest), torch.empty_like(squared)

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        assert self.groups is not None
        own = query_groups is not None and query_groups.is_set_to(self.groups)
        if not (
            own and kernel.log_profile is gaussian and self.in_range and 1e-100 < bandwidth.item() < 1e100
        ):
            return super().mean(query, bandwidth, kernel, query_groups, validate)
        weights = torch.mul(self.excess, gaussian(LOG2_E / bandwidth.item() ** 2), out=self.scratch).exp2_()
        sums = weights @ torch.cat([self.shares * self.values, self.shares], 1)
        return (sums[:, :-1] / sums[:, -1:]).to(self.values.dtype)
