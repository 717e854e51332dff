"""Matrices with orthonormal columns."""

import geoopt
from torch import Tensor

from torchkreg.manifolds.linalg import polar, polar_with_ties
from torchkreg.manifolds.space import Shape, Space


class _Frames(Space, listed=False):
    # Geodesic distance has no closed form here, so `dist` is the chord, whose mean is the polar factor.
    means_agree = True
    requirement = "Columns must be orthonormal."

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        return polar_with_ties(flat.unflatten(-1, point_shape))

    def projx(self, x: Tensor) -> Tensor:
        return polar(x)


class CanonicalStiefel(_Frames, geoopt.CanonicalStiefel):
    """Orthonormal frames (..., n, k) with geoopt's canonical inner product, and the chord as distance."""


class EuclideanStiefel(_Frames, geoopt.EuclideanStiefel):
    """Orthonormal frames (..., n, k) with the Euclidean inner product, and the chord as distance."""


def Stiefel(canonical: bool = True) -> CanonicalStiefel | EuclideanStiefel:
    """Orthonormal frames (..., n, k). As in geoopt, `canonical` picks the class."""
    return CanonicalStiefel() if canonical else EuclideanStiefel()
