"""Rotations of space as unit quaternions."""

import torch
from torch import Tensor

from torchkreg.manifolds.linalg import leading_part, pack_symmetric, pivoted_factor, unpack_symmetric
from torchkreg.manifolds.space import Shape, Submanifold
from torchkreg.manifolds.sphere import arc_velocity, follow_arc, squared_arc


def _beside(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x * y).sum(-1, keepdim=True) < 0, -y, y)


class Quaternions(Submanifold):
    """Unit quaternions (..., 4), with q and -q the same point. Distance is the angle turned.

    The scalar part may come first or last. Means have a first entry that is not negative.
    """

    name = "Quaternions"
    ndim = 1
    sizes = (4,)
    metric_factor = 4.0
    requirement = "Quaternions must have length 1."

    def embed(self, x: Tensor) -> Tensor:
        return pack_symmetric(x[..., :, None] * x[..., None, :])

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        projector, tied = leading_part(unpack_symmetric(flat, 4), 1, projector=True)
        return self.finish(pivoted_factor(projector, 1)[..., 0], flat.dtype), tied

    def finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.where(x[..., :1] < 0, -x, x).to(dtype)

    def projx(self, x: Tensor) -> Tensor:
        x = torch.where((x == 0).all(-1, keepdim=True), 1, x)
        return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - self.total(x * u, keepdim=True) * x

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return follow_arc(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return arc_velocity(x, _beside(x, y))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.unsqueezed(4 * squared_arc(x, _beside(x, y)), keepdim)
