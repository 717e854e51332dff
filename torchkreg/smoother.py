"""The extrinsic kernel smoother."""

import math
from copy import copy
from typing import ClassVar

import geoopt
import torch
from torch import Tensor, nn

from torchkreg import search
from torchkreg.bandwidths import RateRule, log_grid
from torchkreg.kernels import KernelLike
from torchkreg.layer import KernelLayer
from torchkreg.progress import progress
from torchkreg.reduction import Support

RACE_ROWS = 2**11  # Up to here every bandwidth is scored on every row.
TUNING_ROWS = 2**17  # Past here a fixed sample of rows is scored, each still against the whole support.
TORCH_TUNING_PAIRS = 2**21  # A whole search this small ends before Numba would have loaded.


class ExtrinsicSmoother(KernelLayer):
    """f(z) = Σ K(‖e(z_i) − e(z)‖ / h) y_i / Σ K(‖e(z_i) − e(z)‖ / h), after Imaizumi and Yano.

    Args:
        embedding: The module e, from inputs (n, ...) to points (n, D). None leaves inputs as they are.
        bandwidth: h, or a `RateRule`. With None, `fit` minimises the leave-one-out error.
        kernel: "gaussian", "laplace", "matern32", "matern52", "epanechnikov", "tricube", or your own.
        degree: 0 for a local mean, 1 for a local linear fit.
        output: The geoopt manifold that the targets lie on.
        mean: "extrinsic" embeds the targets, averages and projects. "frechet" minimises the weighted
            squared geodesic distance.

    Example:
        >>> model = ExtrinsicSmoother(bandwidth=0.5).fit([0, 1, 2], [1, 2, 6])
        >>> round(model.predict([1]).item(), 5)
        2.31952
    """

    SETTINGS: ClassVar[tuple[str, ...]] = (*KernelLayer.SETTINGS, "degree", "mean", "curve")

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        kernel: KernelLike = "gaussian",
        degree: int = 0,
        output: geoopt.Manifold | None = None,
        mean: str = "extrinsic",
    ) -> None:
        super().__init__(embedding, bandwidth, kernel, output)
        if degree not in (0, 1):
            raise ValueError(f"degree must be 0 or 1; got {degree!r}")
        if mean not in ("extrinsic", "frechet"):
            raise ValueError(f"mean must be 'extrinsic' or 'frechet'; got {mean!r}")
        self.degree, self.mean = int(degree), mean
        self.curve: list[
            list[float]
        ] = []  # [bandwidth, leave-one-out loss] for each one that `fit` scored in full

    def leave_one_out(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Each stored row's prediction from the others, shaped like the targets. Differentiable.

        If `fit` had `groups`, a row's whole group is left out. `rows` restricts the result to some rows.
        """
        return self._left_out(self._stored_support(), rows, self.log_bandwidth.exp())

    def _left_out(self, support: Support, rows: Tensor | slice, bandwidth: Tensor) -> Tensor:
        assert support.groups is not None
        shape = self.support_targets.shape[1:]
        return self._smooth(support.points[rows], support, support.groups[rows], shape, bandwidth)

    def _estimate(
        self, query: Tensor, support: Support, query_groups: Tensor | None, shape: torch.Size
    ) -> Tensor:
        return self._smooth(query, support, query_groups, shape, self.log_bandwidth.exp())

    def _smooth(
        self,
        query: Tensor,
        support: Support,
        query_groups: Tensor | None,
        shape: torch.Size,
        bandwidth: Tensor,
    ) -> Tensor:
        bandwidth = bandwidth.to(query.device, torch.float64)
        mean = support.mean(query, bandwidth, self.kernel, query_groups, self._checks_values)
        return self._targets(mean, shape)

    def _tune(self) -> None:
        self.curve = []
        if not self.tunes_bandwidth or self.bandwidth_rule is not None:
            return
        support, weights = self._stored_support(), self.support_weights
        n = len(support.points)
        if (
            support.loop is None
            and self.device.type == "cpu"
            and n * n * (1 + support.points.shape[1] // 16) <= TORCH_TUNING_PAIRS
        ):
            support = copy(support)
            support.loop = "torch"
        shuffled = torch.randperm(n, generator=torch.Generator().manual_seed(0), device="cpu").to(self.device)
        scored = shuffled[:TUNING_ROWS] if n > TUNING_ROWS else slice(None)
        # A compact kernel's error has a kink wherever a point comes into reach, so it needs a finer grid.
        step = math.log(2) / (1 if n > RACE_ROWS else 2) / (4 if self.kernel.compact else 1)

        with progress("choosing the bandwidth") as bar:

            def errors(log_bandwidth: float, rows: Tensor | slice) -> Tensor:
                bar.update()
                bandwidth = torch.tensor(math.exp(log_bandwidth), dtype=torch.float64)
                squared = self.errors(self._left_out(support, rows, bandwidth), self.support_targets[rows])
                return squared if weights is None else squared * weights[rows] / weights.mean()

            grid = log_grid(support.points, step)
            if n > RACE_ROWS:
                grid = search.race(lambda h, rows: errors(h, shuffled[rows]), grid, min(n, TUNING_ROWS), 256)
            best, tried = search.minimise(lambda h: errors(h, scored).mean().item(), grid, step)
        self._use_log_bandwidth(best)
        self.curve = [[math.exp(h), loss] for h, loss in sorted(tried.items())]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, degree={self.degree}" + (
            f", mean={self.mean!r}" if self.output else ""
        )
