"""The face of a manifold that the layers see."""

from collections.abc import Sequence
from typing import Any

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.manifolds.catalogue import corrected
from torchkreg.manifolds.euclidean import Euclidean
from torchkreg.manifolds.space import Space, warn_not_unique
from torchkreg.manifolds.torus import Torus


def shaped(space: Space, points: Any, name: str) -> Tensor:
    """`points` as a floating tensor (..., *point_shape), or a ValueError."""
    points = checks.as_tensor(points, name)
    fits, reason = False, f"one point has {space.ndim} dimensions"
    if points.ndim >= space.ndim:
        fits, reason = space.check_point(points, explain=True)
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, which does not fit the {space!r}: {reason}"
        )
    return points if points.is_floating_point() else points.to(checks.precision(points))


def checked(space: Space, points: Any, name: str) -> Tensor:
    """`points` (..., *point_shape) moved onto `space`, or a ValueError if rounding cannot explain the gap."""
    points = shaped(space, points, name)
    if not is_concrete():
        return space.snap(points)[0]
    checks.require_finite(points, name, points.ndim - space.ndim)
    with without_autocast(points.device):
        snapped, off = space.snap(points)
        if off.any():
            row, fault = checks.first_row(off, off.ndim), space.fault(points.detach()[off][0])
            raise ValueError(f"{name}: {row} is not on the {space!r}. {fault}".strip())
    return snapped


class OutputSpace(nn.Module):
    """A manifold as the output of a layer: check the targets, embed them, average, and project back.

    `manifold` is any geoopt manifold. It is copied, with corrected maps and no trainable parameter.
    """

    def __init__(self, manifold: geoopt.Manifold) -> None:
        super().__init__()
        self.manifold = corrected(manifold)

    @property
    def point_ndim(self) -> int:
        """How many trailing dimensions make one point. At least 1: a scalar or an angle has shape (1,)."""
        return self.manifold.ndim

    @property
    def takes_scalars(self) -> bool:
        """Whether a point can be one number, so that n of them may come as (n,)."""
        space = self.manifold
        return isinstance(space, Torus | Euclidean) and space.ndim == 1 and space.sizes in ((), (None,), (1,))

    def check(self, points: Tensor, name: str) -> Tensor:
        """`points` (..., *point_shape) moved exactly onto the manifold, differentiably.

        Raises a ValueError with `name`, the row and its distance if rounding cannot explain the gap. Under
        `torch.compile` and `torch.func` only the shape is checked.
        """
        return checked(self.manifold, points, name)

    def embed(self, points: Tensor) -> Tensor:
        """Equivariant Euclidean coordinates (..., E) of checked points (..., *point_shape)."""
        with without_autocast(points.device):
            return self.manifold.embed(points)

    def project(self, flat: Tensor, point_shape: Sequence[int], *, warn: bool = True) -> Tensor:
        """The points (..., *point_shape) nearest to coordinates (..., E).

        Where there are several, one is returned with a `NotUniqueWarning`. A search over candidates can
        pass `warn=False`, which also saves a synchronisation on CUDA.
        """
        with without_autocast(flat.device):
            # NaN in a row must come out as NaN in that row, not as an error from a factorisation.
            poison = flat.detach().sum(-1, keepdim=True) * 0
            points, tied = self.manifold.nearest(flat.nan_to_num(0.0, 0.0, 0.0), tuple(point_shape))
        if warn:
            warn_not_unique(tied & (poison[..., 0] == 0), self.manifold)
        return points + self.manifold.unsqueezed(poison[..., 0])

    def squared_distance(self, a: Tensor, b: Tensor) -> Tensor:
        """The squared geodesic distance (...) between points (..., *point_shape), which broadcast."""
        with without_autocast(a.device):
            dtype = torch.result_type(a, b)
            return self.manifold.dist2(a.to(dtype), b.to(dtype))
