"""Hyperbolic space as a hyperboloid."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.scalar import arc_ratio, cosine_and_sinc
from torchkreg.manifolds.space import ROUNDING, Shape, Space

# Convex combinations have a squared Minkowski norm of at least 1, but negative weights can take it to the
# light cone, where normalising sends a point to infinity. The divisor therefore stops shrinking here.
LEAST_SQUARED_NORM = 0.25
FLOAT32_HEIGHT = 250  # Past this x₀, rounding is over 1% of x₀² − ‖x₁…‖². It is geoopt's margin in the ball.


def _minkowski(u: Tensor, v: Tensor) -> Tensor:
    products = u * v
    return products[..., 1:].sum(-1, keepdim=True) - products[..., :1]


class Lorentz(Space, geoopt.Lorentz):
    """Points (..., 1 + d) with x₀ > 0 and x₀² - ‖x₁…‖² = `k`. The curvature, -1/k, is fixed."""

    requirement = "The first coordinate must be sqrt(k + the sum of the others' squares)."

    def __init__(self, k: float | Tensor = 1.0) -> None:
        geoopt.Manifold.__init__(self)
        if not k > 0:
            raise ValueError(f"k must be positive, got {k}")
        self.register_buffer("k", torch.tensor(float(k), dtype=torch.float64))

    def arguments(self) -> dict[str, Any]:
        return {"k": float(self.k)}

    def _lift(self, spatial: Tensor) -> Tensor:
        return torch.cat([(self.k + spatial.square().sum(-1, keepdim=True)).sqrt(), spatial], -1)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        wide = flat.double()
        squared_norm = torch.where(wide[..., :1] > 0, -_minkowski(wide, wide) / self.k, 0)
        point = self._lift(wide[..., 1:] / squared_norm.clamp_min(LEAST_SQUARED_NORM).sqrt())
        return point.to(flat.dtype), squared_norm[..., 0] <= 0

    def needs_float64(self, x: Tensor) -> bool:
        return bool((x[..., 0] > FLOAT32_HEIGHT * self.k.sqrt()).any())

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        point = self.projx(x)
        # Far out the hyperboloid nears the light cone, so x₀ must be right to more digits.
        return point, (point - x)[..., 0].abs() > ROUNDING * self.k.sqrt() + 1e-3 * point[..., 0]

    def projx(self, x: Tensor) -> Tensor:
        return self._lift(x[..., 1:])

    def _squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return _minkowski(y - x, y - x)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        # Recomputing x₀ in float64 saves the digits that the Minkowski product cancels.
        chord = self._squared_chord(self.projx(x.double()), self.projx(y.double())).clamp_min(0)
        squared = chord * arc_ratio(-chord / (4 * self.k)).square()
        return self.unsqueezed(squared[..., 0], keepdim).to(torch.result_type(x, y))

    def norm(self, x: Tensor, u: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.inner(x, u, keepdim=keepdim).clamp_min(0).sqrt()

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, torch.cat([-u[..., :1], u[..., 1:]], -1))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        cosh, sinhc = cosine_and_sinc(-_minkowski(u, u) / self.k)
        return self.projx(cosh * x + sinhc * u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        half_sinh = self._squared_chord(x, y) / (4 * self.k)
        return (y - x - 2 * half_sinh * x) * (arc_ratio(-half_sinh) / (1 + half_sinh).sqrt())

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v + (x + y) * (_minkowski(y, v) / (self.k - _minkowski(x, y)))

    def transp_follow_expmap(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.transp(x, self.expmap(x, u), v)

    def shape_fault(self, shape: Shape) -> str | None:
        return None if shape[-1] >= 2 else "a vector of at least two coordinates"

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        ok = bool((_minkowski(x, u).abs() <= atol + rtol * (x * u)[..., :1].abs()).all())
        return ok, None if ok else "the Minkowski product of `x` and `u` is not zero"
