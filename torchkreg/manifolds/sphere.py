"""The unit sphere."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.linalg import pivot
from torchkreg.manifolds.scalar import arc_ratio, cosine_and_sinc, negligible, safe_sqrt
from torchkreg.manifolds.space import Shape, Space


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


def squared_arc(x: Tensor, y: Tensor) -> Tensor:
    """The squared angle (...) between unit vectors (..., d), from the chords to `y` and to its antipode."""
    chord, other_chord = (x - y).square().sum(-1), (x + y).square().sum(-1)
    return chord * arc_ratio(chord / 4, other_chord / 4).square()


def follow_arc(x: Tensor, u: Tensor) -> Tensor:
    """The end of the great-circle arc that leaves unit vectors `x` with velocity `u`, all (..., d)."""
    cosine, sinc = cosine_and_sinc(_dot(u, u))
    return cosine * x + sinc * u


def arc_velocity(x: Tensor, y: Tensor) -> Tensor:
    """The inverse of `follow_arc`, for `y` other than the antipode of `x`."""
    difference, total = y - x, y + x
    chord, other_chord = _dot(difference, difference), _dot(total, total)
    acute = chord <= other_chord
    shorter = torch.where(acute, difference, total)
    tangent = shorter - _dot(x, shorter) * x
    # Both forms are cos²(θ/2). The second keeps the result's length right next to the antipode.
    half_cosine = torch.where(acute, other_chord / 4, _dot(tangent, tangent) / torch.where(acute, 1, chord))
    half_cosine = safe_sqrt(half_cosine).clamp_min(torch.finfo(x.dtype).eps)
    return tangent * (arc_ratio(chord / 4, other_chord / 4) / half_cosine)


class Sphere(Space, geoopt.Sphere):
    """Unit vectors (..., d), optionally within the span of `intersection` or orthogonal to `complement`.

    Distances and maps are accurate for near points, where geoopt clamps.
    """

    requirement = "Points must have length 1."

    def __init__(self, intersection: Any = None, complement: Any = None, *, projector: Any = None) -> None:
        super().__init__(intersection=intersection, complement=complement)
        if projector is not None:
            self.projector = torch.tensor(projector, dtype=torch.float64)

    def arguments(self) -> dict[str, Any]:
        return {"projector": None if self.projector is None else self.projector.tolist()}

    def extra_repr(self) -> str:
        return ""

    def _project_on_subspace(self, x: Tensor) -> Tensor:
        return x if self.projector is None else x @ self.projector.to(x).mT

    def _normalise(self, x: Tensor, noise: float) -> tuple[Tensor, Tensor]:
        x = self._project_on_subspace(x)
        tied = torch.linalg.vector_norm(x.detach(), dim=-1) <= noise
        if self.projector is None:
            fallback = (torch.arange(x.shape[-1], device=x.device) == 0).to(x.dtype)
        else:
            fallback = self.projector.index_select(0, pivot(self.projector.diagonal()))[0].to(x)
        x = torch.where(tied[..., None], fallback, x)
        return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True), tied

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        return self._normalise(flat, negligible(flat))

    def projx(self, x: Tensor) -> Tensor:
        return self._normalise(x, 0.0)[0]

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.unsqueezed(squared_arc(x, y), keepdim)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return follow_arc(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # Every direction leads to the antipode; take the axis that is most nearly tangent.
        fixed = x.detach()
        room = (1 if self.projector is None else self.projector.diagonal().to(x)) - fixed.square()
        axis = self.proju(fixed, torch.zeros_like(fixed).scatter(-1, pivot(room), 1.0))
        half_turn = axis * (torch.pi / torch.linalg.vector_norm(axis, dim=-1, keepdim=True))
        return torch.where(_dot(x + y, x + y) <= negligible(x) ** 2, half_turn, arc_velocity(x, y))
