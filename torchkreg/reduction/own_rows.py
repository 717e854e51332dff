"""Leave-one-out at many bandwidths on a small support, from distances that are computed once."""

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.reduction.support import Support
from torchkreg.reduction.torch_loop import LOG2_E


class OwnRows(Support):
    """A grouped support (n, D) on the torch loop, for calls without a graph. It holds two n × n matrices."""

    def __init__(self, support: Support) -> None:
        assert support.groups is not None
        super().__init__(
            support.points, support.values, support.weights, support.groups, loop="torch", kept=True
        )
        points = support.points.double()
        weights = torch.ones_like(points[:, 0]) if support.weights is None else support.weights.double()
        self.shares = (weights / weights.max()).unsqueeze(1)
        squared = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist").square_()
        squared.masked_fill_((support.groups[:, None] == support.groups) | (weights == 0), torch.inf)
        nearest = squared.amin(1, keepdim=True)
        self.all_supported = bool(nearest.isfinite().all())
        self.excess, self.scratch = squared.sub_(nearest), torch.empty_like(squared)

    def double(self) -> Support:
        other = self.with_values(self.values.double())
        other.points, other._layouts = self.points.double(), []
        return other

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        assert self.groups is not None
        own = query_groups is not None and query_groups.is_set_to(self.groups)
        if not (own and kernel.log_profile is gaussian and self.all_supported):
            return super().mean(query, bandwidth, kernel, query_groups, validate)
        weights = torch.mul(self.excess, gaussian(LOG2_E / bandwidth.item() ** 2), out=self.scratch).exp2_()
        sums = weights @ torch.cat([self.shares * self.values, self.shares], 1)
        return (sums[:, :-1] / sums[:, -1:]).to(self.values.dtype)
