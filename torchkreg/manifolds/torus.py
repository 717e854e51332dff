"""Angles: the circle and its products."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkreg.manifolds.scalar import negligible
from torchkreg.manifolds.space import Shape, Submanifold


class Torus(Submanifold):
    """`n` angles (..., n), in radians or `degrees`; one angle is the circle.

    Any real number is an angle. Means lie within half a turn of 0, and distances are in the angles' unit.
    """

    name = "Torus"
    ndim = 1

    def __init__(self, n: int | None = None, *, degrees: bool = False) -> None:
        super().__init__()
        self.sizes, self.degrees = (n,), bool(degrees)
        self.period = 360.0 if degrees else math.tau

    def arguments(self) -> dict[str, Any]:
        return {"n": self.sizes[0], "degrees": self.degrees}

    def embed(self, x: Tensor) -> Tensor:
        radians = x * (math.tau / self.period)
        return torch.cat([radians.cos(), radians.sin()], -1)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        cosine, sine = flat.chunk(2, -1)
        tied = cosine.abs() + sine.abs() <= negligible(flat)
        return torch.atan2(sine, torch.where(tied, 1, cosine)) * (self.period / math.tau), tied.any(-1)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.projx(x), self.no_ties(x)

    def projx(self, x: Tensor) -> Tensor:
        return x - self.period * torch.round(x.detach() / self.period)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.broadcast_tensors(x, u)[1]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x + u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.projx(y - x)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.total(self.logmap(x, y).square(), keepdim)

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return True
