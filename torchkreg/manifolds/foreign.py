"""Any other geoopt manifold, through the maps it has."""

import copy
from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.space import ROUNDING, Shape, Space


class Foreign(Space, listed=False):
    """A frozen copy of a `manifold` that has no corrected class. Its points are their own embedding.

    If it has no distance, the chord stands in.
    """

    def __init__(self, manifold: geoopt.Manifold) -> None:
        super().__init__()
        self.base = copy.deepcopy(manifold).requires_grad_(False)
        self.name = manifold.name or type(manifold).__name__
        self.ndim, self.reversible = max(manifold.ndim, 1), manifold.reversible
        self.has_distance = self.has("dist") or self.has("dist2")
        self.means_agree = not self.has_distance and not self.has("logmap")

    def has(self, method: str) -> bool:
        """Whether the manifold implements `method`, which geoopt's base class leaves out."""
        return getattr(type(self.base), method) is not getattr(geoopt.Manifold, method)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        point = self.projx(x)
        return point, ~(self.magnitude(point - x) <= ROUNDING * self.magnitude(point))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        if self.means_agree:
            return super().dist2(x, y, keepdim=keepdim)
        # The square of a square root has a NaN gradient at 0, which must not reach the inputs.
        same = self.total(x != y, True) == 0
        x, y = torch.where(same, x.detach(), x), torch.where(same, y.detach(), y)
        if self.has_distance:
            squared = self.total(self.base.dist2(x, y, keepdim=True), True)
        else:
            squared = self.inner(x, self.base.logmap(x, y), keepdim=True)
        return self.total(torch.where(same, 0, squared), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.has("logmap"):
            raise NotImplementedError(
                f"{type(self.base).__name__} has no logmap, so it has no Fréchet mean; use the extrinsic one"
            )
        # Between equal points the chord has the right derivative, where a quotient of norms has NaN.
        same = self.total(x != y, True) == 0
        log = self.base.logmap(torch.where(same, x.detach(), x), torch.where(same, y.detach(), y))
        return torch.where(same, self.base.proju(x, y - x), log)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self.total(self.base.inner(x, u, v, keepdim=True), keepdim)

    def projx(self, x: Tensor) -> Tensor:
        return self.base.projx(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.proju(x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.egrad2rgrad(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.expmap(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.retr(x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.base.transp(x, y, v) if self.has("transp") else self.base.proju(y, v)

    def _check_shape(self, shape: Shape, name: str) -> tuple[bool, str | None]:
        return self.base.check_point(torch.empty(shape, device="meta"), explain=True)

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return self.base.check_point_on_manifold(x, atol=atol, rtol=rtol)

    def _check_vector_on_tangent(self, x: Tensor, u: Tensor, **tolerances: Any) -> tuple[bool, str | None]:
        return self.base.check_vector_on_tangent(x, u, ok_point=True, explain=True, **tolerances)
