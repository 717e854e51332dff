"""torchmetrics for predictions on a manifold. They sum in float64, and merge exactly across ranks."""

from typing import Any

import geoopt
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from torchkreg.core import checks
from torchkreg.estimators.embedded import geodesic_r2
from torchkreg.manifolds.output import OutputSpace

__all__ = ["GeodesicError", "GeodesicR2"]


class _GeodesicMetric(Metric):
    is_differentiable = False
    full_state_update = False
    total: Tensor

    def __init__(self, manifold: geoopt.Manifold, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Not a submodule, so that `half()` and state dicts leave its constants alone.
        self._spaces = [OutputSpace(manifold)]
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def _space(self, device: torch.device) -> OutputSpace:
        return self._spaces[0].to(device)

    def _squared(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The squared distances (n,), and the targets (n, *point_shape) in float64."""
        checks.require_shape(predictions, "predictions", targets.shape, "one for each target")
        space = self._space(targets.device)
        if targets.ndim == 1 and space.manifold.check_point(targets[:, None]):
            predictions, targets = predictions[:, None], targets[:, None]
        predictions, targets = (
            space.check(points.detach(), name).double().unsqueeze(0).flatten(0, -1 - space.point_ndim)
            for points, name in ((predictions, "predictions"), (targets, "targets"))
        )
        return space.squared_distance(predictions, targets), targets


class GeodesicError(_GeodesicMetric):
    """The geodesic distance between predictions and targets, both (..., *point_shape), over all rows.

    Args:
        manifold: Any geoopt manifold. Angles and scalars may also be (n,).
        average: "rms" for the root mean square, "mean" for the mean, or "squared" for the mean square.

    Example:
        >>> error = GeodesicError(geoopt.Sphere())
        >>> round(error(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]])).item(), 4)
        1.5708
    """

    higher_is_better = False
    rows: Tensor

    def __init__(self, manifold: geoopt.Manifold, average: str = "rms", **kwargs: Any) -> None:
        super().__init__(manifold, **kwargs)
        if average not in ("rms", "mean", "squared"):
            raise ValueError(f"average must be 'rms', 'mean' or 'squared'; got {average!r}")
        self.average = average
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        squared, _ = self._squared(predictions, targets)
        self.total += (squared.sqrt() if self.average == "mean" else squared).sum()
        self.rows += len(squared)

    def compute(self) -> Tensor:
        mean = self.total / self.rows
        return mean.sqrt() if self.average == "rms" else mean


class GeodesicR2(_GeodesicMetric):
    """1 − Σ d²(prediction, target) / Σ d²(Fréchet mean of the targets, target), for (..., *point_shape).

    In flat space it is the usual R², with each column weighted by its variance. If all targets are equal,
    it is 1 for exact predictions and 0 otherwise. It keeps every target until `reset`.

    Args:
        manifold: Any geoopt manifold. Angles and scalars may also be (n,).
    """

    higher_is_better = True
    entries: list[Tensor] | Tensor
    point_shape: Tensor

    def __init__(self, manifold: geoopt.Manifold, **kwargs: Any) -> None:
        super().__init__(manifold, **kwargs)
        # A rank that saw no batch contributes a flat, empty tensor of the metric's dtype, and no shape.
        self.add_state("entries", [], dist_reduce_fx="cat")
        no_shape = torch.zeros(self._spaces[0].point_ndim, dtype=torch.int64)
        self.add_state("point_shape", no_shape, dist_reduce_fx="max")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        squared, targets = self._squared(predictions, targets)
        self.total += squared.sum()
        self.point_shape = self.point_shape.new_tensor(targets.shape[1:])
        assert isinstance(self.entries, list)
        self.entries.append(targets.flatten().clone())

    def compute(self) -> Tensor:
        parts = self.entries if isinstance(self.entries, list) else [self.entries]
        if not any(map(len, parts)):
            return self.total * torch.nan
        targets = dim_zero_cat(self.entries).view(-1, *self.point_shape.tolist())
        return geodesic_r2(self._space(targets.device), self.total, targets)
