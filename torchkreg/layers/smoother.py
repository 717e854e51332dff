"""The extrinsic kernel smoother."""

import math
import warnings
from typing import ClassVar

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.kernels import KernelLike
from torchkreg.estimators.local_linear import LocalLinear
from torchkreg.layers.base import KernelLayer
from torchkreg.manifolds import ConvergenceError, NotUniqueWarning, frechet_mean
from torchkreg.reduction import Support
from torchkreg.reduction.own_rows import OwnRows
from torchkreg.tuning import smoother as tuning
from torchkreg.tuning.bandwidths import RateRule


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

    Attributes:
        curve: [bandwidth, leave-one-out loss] for each bandwidth that `fit` scored in full.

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
        self.curve: list[list[float]] = []

    def leave_one_out(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Each stored row's prediction from the others, shaped like the targets. Differentiable.

        If `fit` had `groups`, a row's whole group is left out. `rows` restricts the result to some rows.
        """
        return self._left_out(self._stored_support(), rows, self.log_bandwidth.exp(), self._iterates)

    @property
    def _iterates(self) -> bool:
        """Whether the mean is a Fréchet mean that projection would not give."""
        return self.mean == "frechet" and self.output is not None and not self.output.manifold.means_agree

    def _values(self, targets: Tensor, leading: int) -> Tensor:
        if self._iterates:
            return targets.reshape(*targets.shape[:leading], -1)
        return super()._values(targets, leading)

    def _left_out(self, support: Support, rows: Tensor | slice, bandwidth: Tensor, iterate: bool) -> Tensor:
        assert support.groups is not None
        shape = self.support_targets.shape[1:]
        return self._smooth(support.points[rows], support, support.groups[rows], shape, bandwidth, iterate)

    def _estimate(
        self, query: Tensor, support: Support, query_groups: Tensor | None, shape: torch.Size
    ) -> Tensor:
        return self._smooth(query, support, query_groups, shape, self.log_bandwidth.exp(), self._iterates)

    def _lines(self, support: Support) -> LocalLinear | None:
        if self.degree == 0:
            return None
        return support.derived("lines", lambda: LocalLinear(support, rough=self._fitting))

    def _equivalent_weights(self, points: Tensor) -> Tensor:
        support, bandwidth = self._stored_support(), self.bandwidth.double()
        lines = self._lines(support)

        def keep(part: Tensor, weights: Tensor) -> Tensor:
            return weights if lines is None else lines.weights(part, weights, bandwidth)

        return support.map_weights(keep, points, bandwidth, self.kernel, None, False)

    def _smooth(
        self,
        query: Tensor,
        support: Support,
        query_groups: Tensor | None,
        shape: torch.Size,
        bandwidth: Tensor,
        iterate: bool,
    ) -> Tensor:
        bandwidth = checks.cast(checks.cast(bandwidth, query.device), torch.float64)
        arguments = query, bandwidth, self.kernel, query_groups, self._checks_values
        lines = self._lines(support)
        if not iterate:
            return self._targets((lines or support).mean(*arguments), shape)
        assert self.output is not None
        manifold, point = self.output.manifold, shape or (1,)
        targets = support.values.unflatten(-1, point)
        targets = targets.unsqueeze(-len(point) - 2) if support.values.ndim > 2 else targets

        def combine(part: Tensor, weights: Tensor) -> Tensor:
            weights = weights if lines is None else lines.weights(part, weights, bandwidth)
            return frechet_mean(manifold, targets, weights).flatten(-len(point))

        means = support.map_weights(combine, *arguments)
        return means.reshape(*means.shape[:-1], *shape)

    def _tune(self) -> None:
        self.curve = []
        if not self.tunes_bandwidth or self.bandwidth_rule is not None:
            return
        stored, targets, weights = self._stored_support(), self.support_targets, self.support_weights
        weights = None if weights is None else weights / weights.mean()
        small = OwnRows(stored) if self.loop is None and tuning.is_small(stored.points) else None

        def errors_against(values: Tensor, iterate: bool) -> tuning.RowErrors:
            support = small.with_values(values) if small else stored.for_search(values, self.loop)

            def errors(log_bandwidth: float, rows: Tensor | slice) -> Tensor:
                bandwidth = torch.full((), math.exp(log_bandwidth), dtype=torch.float64, device=self.device)
                try:
                    squared = self.errors(self._left_out(support, rows, bandwidth, iterate), targets[rows])
                except ConvergenceError:
                    return torch.full_like(stored.points[rows, 0], torch.inf, dtype=torch.float64)
                return squared if weights is None else squared * weights[rows]

            return errors

        extrinsic = super()._values(targets.to(stored.values.dtype), 1) if self._iterates else stored.values
        refined = errors_against(stored.values, True) if self._iterates else None
        with warnings.catch_warnings(action="ignore", category=NotUniqueWarning):
            best, tried = tuning.choose(stored.points, self.kernel, errors_against(extrinsic, False), refined)
        self._use_log_bandwidth(best)
        self.curve = [[math.exp(h), loss] for h, loss in sorted(tried.items())]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, degree={self.degree}" + (
            f", mean={self.mean!r}" if self.output else ""
        )
