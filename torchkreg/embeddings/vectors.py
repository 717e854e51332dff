"""Embeddings of spaces whose points are vectors."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkreg import manifolds
from torchkreg.core import checks
from torchkreg.core.checks import size
from torchkreg.embeddings.checked import CheckedEmbedding
from torchkreg.manifolds.scalar import arc_ratio, safe_sqrt

# Spaces are modules, so as attributes they would show in every embedding's state and training mode.
_RADIANS, _DEGREES = manifolds.Torus(), manifolds.Torus(degrees=True)
_LINES, _SIMPLEX = manifolds.Quaternions(), manifolds.Simplex()
_BALL, _HYPERBOLOID = manifolds.PoincareBall(), manifolds.Lorentz()


def unit(x: Tensor, dim: int = -1) -> Tensor:
    """Vectors of any scale, with length 1 along `dim`. NaN where they vanish."""
    x = x / x.detach().abs().amax(dim, keepdim=True)
    return x / torch.linalg.vector_norm(x, dim=dim, keepdim=True)


class Angles(CheckedEmbedding):
    """`n` angles (..., n) as their cosines and sines (..., 2n): the circle, or a torus.

    Angles are in radians, in `degrees`, or of any `period`, such as 24 for the hour of the day.
    """

    def __init__(self, n: int | None = None, *, degrees: bool = False, period: float | None = None) -> None:
        super().__init__(size(n, "n"))
        if degrees and period is not None:
            raise ValueError("pass either degrees=True or a period, not both")
        self.degrees = bool(degrees)
        self.period = None if period is None else checks.positive_number(period, "period")

    def _map(self, x: Tensor) -> Tensor:
        period = self.period or (360.0 if self.degrees else None)
        # The remainder is exact, so a timestamp loses no digits to its many whole turns.
        return _RADIANS.embed(x if period is None else x.fmod(period) * (math.tau / period))

    def _dimension(self, *shape: Any) -> int:
        return shape[0]

    def arguments(self) -> dict[str, Any]:
        return {"n": self.shape[0], "degrees": self.degrees, "period": self.period}


class LonLat(CheckedEmbedding):
    """Longitude and latitude (..., 2), in that order, as unit vectors (..., 3).

    They are in degrees, unless `radians` is set. Any longitude is accepted.
    """

    requirement = "Its latitude, the second column, lies past a pole. Are the columns swapped?"

    def __init__(self, *, radians: bool = False) -> None:
        super().__init__(2)
        self.radians = bool(radians)

    def _map(self, x: Tensor) -> Tensor:
        cos_lon, cos_lat, sin_lon, sin_lat = (_RADIANS if self.radians else _DEGREES).embed(x).unbind(-1)
        return torch.stack([cos_lat * cos_lon, cos_lat * sin_lon, sin_lat], -1)

    def _outside(self, x: Tensor) -> Tensor:
        return x[..., 1].abs() > (1.571 if self.radians else 90.0001)  # A saved pole may be rounded up.

    def _dimension(self, *shape: Any) -> int:
        return 2

    def arguments(self) -> dict[str, Any]:
        return {"radians": self.radians}


class Directions(CheckedEmbedding):
    """Non-zero vectors (..., n) as unit vectors (..., n): the sphere."""

    requirement = "It is zero, so it has no direction."

    def __init__(self, n: int | None = None) -> None:
        super().__init__(size(n, "n", 2))

    def _map(self, x: Tensor) -> Tensor:
        return unit(x)

    def _dimension(self, *shape: Any) -> int:
        if shape[0] < 2:
            raise ValueError(f"{type(self).__name__} needs vectors of at least two entries; got {shape[0]}")
        return shape[0] - 1

    def arguments(self) -> dict[str, Any]:
        return {"n": self.shape[0]}


class Axes(Directions):
    """Non-zero vectors (..., n), with x and −x alike, as the projectors (..., n(n+1)/2) on their lines."""

    def _map(self, x: Tensor) -> Tensor:
        return _LINES.embed(unit(x))


class Quaternions(CheckedEmbedding):
    """Non-zero quaternions (..., 4) as rotation matrices (..., 9), so that q and −q are alike.

    With the scalar part first, the points are those of `Rotations`. With it last, the distances still are.
    """

    requirement = "It is zero, so it is no rotation."

    def __init__(self) -> None:
        super().__init__(4)

    def _map(self, x: Tensor) -> Tensor:
        return manifolds.quaternion_to_matrix(unit(x)).flatten(-2)

    def _dimension(self, *shape: Any) -> int:
        return 3


class Compositions(CheckedEmbedding):
    """`n` positive parts (..., n) of any total, as centred log-ratios (..., n): Aitchison's geometry.

    With `roots`, as the square roots of their shares: Hellinger's geometry, in which a part may be zero.
    """

    requirement = "No part may be negative, nor all zero. A zero has no log-ratio, so it needs roots=True."

    def __init__(self, n: int | None = None, *, roots: bool = False) -> None:
        super().__init__(size(n, "n", 2))
        self.roots = bool(roots)

    def _map(self, x: Tensor) -> Tensor:
        shares = x / x.sum(-1, keepdim=True)
        return safe_sqrt(shares) if self.roots else _SIMPLEX.embed(shares)

    def _outside(self, x: Tensor) -> Tensor:
        return (x < 0).any(-1)

    def _dimension(self, *shape: Any) -> int:
        if shape[0] < 2:
            raise ValueError(f"Compositions needs at least two parts; got {shape[0]}")
        return shape[0] - 1

    def arguments(self) -> dict[str, Any]:
        return {"n": self.shape[0], "roots": self.roots}


class Hyperbolic(CheckedEmbedding):
    """Points of `dim`-dimensional hyperbolic space of curvature −`c`, as tangents (..., dim) at its origin.

    Inputs are (..., dim) in the Poincaré ball, or with `lorentz` (..., 1 + dim) on the hyperboloid. No
    Euclidean embedding keeps all hyperbolic distances; this one keeps those along each line through the
    origin, and shortens the others.
    """

    def __init__(self, dim: int | None = None, *, c: float = 1.0, lorentz: bool = False) -> None:
        self.dim, self.c, self.lorentz = size(dim, "dim"), checks.positive_number(c, "c"), bool(lorentz)
        super().__init__(None if self.dim is None else self.dim + self.lorentz)
        self.requirement = (
            "Its first coordinate must be sqrt(1/c + the sum of the others' squares)."
            if lorentz
            else _BALL.requirement
        )

    def _snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (_HYPERBOLOID if self.lorentz else _BALL).snap(x.double() * math.sqrt(self.c))

    def _map(self, x: Tensor) -> Tensor:
        point = self._snap(x)[0]
        sinh = (point if self.lorentz else _BALL.embed(point))[..., 1:]
        return (sinh * arc_ratio(-sinh.square().sum(-1, keepdim=True)) / math.sqrt(self.c)).to(x.dtype)

    def _outside(self, x: Tensor) -> Tensor:
        return self._snap(x)[1]

    def _dimension(self, *shape: Any) -> int:
        if shape[0] <= self.lorentz:
            raise ValueError(f"a point of the hyperboloid has at least two coordinates; got {shape[0]}")
        return shape[0] - self.lorentz

    def arguments(self) -> dict[str, Any]:
        return {"dim": self.dim, "c": self.c, "lorentz": self.lorentz}
