"""Bandwidths that follow from the data's own scale."""

import math
from dataclasses import dataclass

from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.statistics import column_means
from torchkreg.reduction.neighbours import Neighbours


def spread(points: Tensor) -> float:
    """The root mean square distance of points (n, D) from their mean, or 1 if they all coincide."""
    return (points.detach() - column_means(points)).norm().item() / math.sqrt(len(points)) or 1.0


def spacing(points: Tensor) -> float:
    """A short but typical distance from one of the points (n, D) to the nearest that differs from it."""
    sample = points[:: math.ceil(len(points) / (256 if points.numel() < 2**15 else 32))]
    nearest = Neighbours(points).nearest(sample, 1, apart=True)[0][:, 0]
    return min(spread(points), nearest.kthvalue(1 + len(sample) // 10).values.item())


def log_grid(points: Tensor, step: float) -> list[float]:
    """Log bandwidths, `step` apart, from well over the points' spread down to well under their spacing."""
    top = math.log(4 * spread(points))
    return [top - k * step for k in range(1 + math.ceil((top - math.log(spacing(points) / 8)) / step))]


@dataclass(frozen=True)
class RateRule:
    """The bandwidth c · n^(−1/(2γ + d)), which attains the optimal rate. Pass it as `bandwidth`.

    Attributes:
        smoothness: The Hölder exponent γ of the target.
        dimension: The intrinsic dimension d. By default the embedding's, or else the number of columns.
        constant: c. By default the root mean square radius of the embedded points: 1 on the unit sphere.
    """

    smoothness: float = 1.0
    dimension: float | None = None
    constant: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                checks.positive_number(value, name)

    def __call__(self, points: Tensor, dimension: float | None = None, rows: int | None = None) -> float:
        """The bandwidth for points (n, D) of an intrinsic `dimension`, or the `rows` that they sample."""
        exponent = 2 * self.smoothness + (self.dimension or dimension or points.shape[-1])
        return (self.constant or spread(points)) * (rows or len(points)) ** (-1 / exponent)
