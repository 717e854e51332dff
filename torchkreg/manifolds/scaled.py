"""A space with its distances multiplied by a constant."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.catalogue import CORRECTIONS, as_given, corrected
from torchkreg.manifolds.space import Shape, Space


class Scaled(Space, geoopt.Scaled):
    """`manifold` with distances times the fixed `scale`. Unlike geoopt's, it pickles.

    As in geoopt, tangent vectors are in the scaled unit, so the inner product is that of `manifold`.
    """

    def __init__(self, manifold: geoopt.Manifold, scale: float | Tensor = 1.0) -> None:
        geoopt.Manifold.__init__(self)
        if not scale > 0:
            raise ValueError(f"scale must be positive, got {scale}")
        self.base = corrected(manifold)
        self.register_buffer("_scale", torch.tensor(float(scale), dtype=torch.float64))
        self.register_buffer("_log_scale", None)
        self.means_agree = self.base.means_agree

    def __getattr__(self, name: str) -> Any:
        # geoopt forwards to the base, whose other maps would ignore the scale.
        return torch.nn.Module.__getattr__(self, name)

    def arguments(self) -> dict[str, Any]:
        return {"scale": float(self.scale)}

    def embed(self, x: Tensor) -> Tensor:
        return self.base.embed(x) * self.scale

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        return self.base.nearest(flat / self.scale, point_shape)

    def needs_float64(self, x: Tensor) -> bool:
        return self.base.needs_float64(x)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.snap(x)

    def fault(self, x: Tensor) -> str:
        return self.base.fault(x)

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return self.base.contains(x, atol, rtol)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        squared = self.base.dist2(x, y, keepdim=keepdim)
        return squared * self.scale.to(squared).square()

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.base.logmap(x, y) * self.scale

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.expmap(x, u / self.scale)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.retr(x, u / self.scale)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.retr_transp(x, u / self.scale, v)


CORRECTIONS[geoopt.Scaled] = lambda m: Scaled(m.base, as_given(m.scale))
