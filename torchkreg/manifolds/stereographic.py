"""Spaces of constant curvature in stereographic coordinates, the Poincaré ball among them."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.lorentz import LEAST_SQUARED_NORM
from torchkreg.manifolds.scalar import arc_ratio, negligible, safe_sqrt
from torchkreg.manifolds.space import Shape, Space

# geoopt's point check refuses points nearer than this to the ball's boundary, relative to its radius.
_MARGIN_FLOAT32, _MARGIN_FLOAT64 = 4e-3, 1e-5
# How far outside the ball a point may lie. It is small, since distances diverge at the boundary.
_ROUNDING = 1e-3


def _squared_norm(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)


class Stereographic(Space, geoopt.Stereographic):
    """Points (..., d) of the space of fixed curvature `k`, embedded in its hyperboloid, plane or sphere."""

    requirement = "With curvature k < 0, points must have a norm below 1 / sqrt(-k)."

    def __init__(self, k: float | Tensor = 0.0) -> None:
        geoopt.Manifold.__init__(self)
        self.register_buffer("curvature", torch.tensor(float(k), dtype=torch.float64))
        self.means_agree, self.has_cut_locus = float(k) == 0, float(k) > 0

    @property
    def k(self) -> Tensor:
        """The sectional curvature."""
        return self.curvature

    def arguments(self) -> dict[str, Any]:
        return {"k": float(self.k)}

    def _factor(self, x: Tensor) -> Tensor:
        """The ratio (..., 1) of lengths in the space to lengths in coordinates."""
        return 2 / (1 + self.k * _squared_norm(x))

    def _reach(self, x: Tensor) -> Tensor:
        """The norm (..., 1) as a share of the ball's radius; 0 where there is no boundary."""
        return safe_sqrt(-self.k * _squared_norm(x))

    def embed(self, x: Tensor) -> Tensor:
        # (t, s) with t² + k‖s‖² = 1, whatever the sign of k.
        factor = self._factor(x.double())
        return torch.cat([factor - 1, factor * x], -1).to(x.dtype)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        height, spatial = flat[..., :1].double(), flat[..., 1:].double()
        spherical, spread = self.k > 0, self.k * _squared_norm(spatial)
        squared_norm = torch.where(spherical | (height > 0), height.square() + spread, 0)
        tied = squared_norm <= negligible(flat) ** 2
        squared_norm = torch.where(spherical, squared_norm, squared_norm.clamp_min(LEAST_SQUARED_NORM))
        height = torch.where(spherical, height, safe_sqrt(squared_norm - spread))
        # A sphere's pole has no coordinates, so it is moved by a rounding error.
        divisor = (safe_sqrt(squared_norm) + height).clamp_min(negligible(height))
        pole = (height < 0) & (spread < negligible(height) * squared_norm)
        far = safe_sqrt(self.k * negligible(height)).clamp_min(1e-30).reciprocal()
        point = torch.where(pole, far, spatial / divisor)
        return self.finish(point, flat.dtype), tied[..., 0]

    def start(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        # Outside the light cone it is only the projection that fails; the mean is still well defined.
        return self.nearest(flat, point_shape)[0], self.no_ties(flat)

    def advance(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u, project=False)

    def finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.projx(x.to(dtype))

    def needs_float64(self, x: Tensor) -> bool:
        return bool((self._reach(x) > 1 - _MARGIN_FLOAT32).any())

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        reach = self._reach(x.double())
        point = torch.where(reach < 1, x, x * ((1 - _MARGIN_FLOAT64) / reach.clamp_min(1)).to(x.dtype))
        return point, reach[..., 0] > 1 + _ROUNDING

    def projx(self, x: Tensor) -> Tensor:
        limit = 1 - (_MARGIN_FLOAT64 if x.dtype == torch.float64 else _MARGIN_FLOAT32)
        return x / (self._reach(x) / limit).clamp_min(1)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self.total(self._factor(x).square() * u * (u if v is None else v), keepdim)

    def _squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return self._factor(x) * self._factor(y) * _squared_norm(y - x)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        chord = self._squared_chord(x.double(), y.double())
        squared = chord * arc_ratio(self.k * chord / 4).square()
        return self.unsqueezed(squared[..., 0], keepdim).to(torch.result_type(x, y))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        half_sine = self.k * self._squared_chord(x, y) / 4
        ratio = arc_ratio(half_sine) / safe_sqrt(1 - half_sine).clamp_min(negligible(x))
        return ratio * (self._factor(y) / self._factor(x) * (y - x) + 2 * half_sine * x / self._factor(x))

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return (self._reach(x.double()) < 1).all()


class PoincareBall(Stereographic, geoopt.PoincareBall):
    """Hyperbolic space of fixed curvature -`c`, as points (..., d) of norm below 1 / sqrt(c)."""

    requirement = "Points must have a norm below 1 / sqrt(c)."

    def __init__(self, c: float | Tensor = 1.0) -> None:
        if not c > 0:
            raise ValueError(f"c must be positive, got {c}")
        super().__init__(-float(c))

    @property
    def c(self) -> Tensor:
        """Minus the sectional curvature."""
        return -self.curvature

    def arguments(self) -> dict[str, Any]:
        return {"c": float(self.c)}
