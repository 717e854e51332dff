"""Normal coordinates about an anchor, for means far outside their points.

In negative curvature, negative weights can leave the objective a narrow valley that circles the points at an
exponential length. Geodesic steps keep running out of it, but in these coordinates it is short and round.
"""

import torch
from torch import Tensor

from torchkreg.manifolds.frechet.fields import Field, Slope
from torchkreg.manifolds.space import Space


def lowered(space: Space, x: Tensor, v: Tensor) -> Tensor:
    """The array whose dot product with a tangent vector at `x` is that vector's inner product with `v`."""
    return torch.func.grad(lambda u: space.inner(x, u, v).sum())(v)


class Chart:
    """Holds a point as the pair (anchor, coordinates) along dimension 1, and a vector as (0, change)."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def enter(self, anchor: Tensor, x: Tensor) -> Tensor:
        return torch.stack([anchor, self.space.logmap(anchor, x)], 1)

    def leave(self, pair: Tensor) -> Tensor:
        return self.space.advance(pair[:, 0], pair[:, 1])

    def field(self, field: Field) -> Field:
        """`field`, seen in the coordinates."""

        def in_chart(pair: Tensor, rows: Tensor) -> Slope:
            x, vjp = torch.func.vjp(self.leave, pair)[:2]
            found = field(x.detach(), rows)
            descent = self.space.egrad2rgrad(pair[:, 0], vjp(lowered(self.space, x, found.descent))[0][:, 1])
            descent = torch.stack([torch.zeros_like(descent), descent], 1)
            return Slope(found.energy, descent, descent)

        return in_chart

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return self.space.inner(x[:, 0], u[:, 1], None if v is None else v[:, 1])

    def advance(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v

    def unsqueezed(self, value: Tensor, keepdim: bool = True) -> Tensor:
        return self.space.unsqueezed(value, keepdim)[..., None]
