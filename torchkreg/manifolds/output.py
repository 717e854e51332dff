"""The face of a manifold that the layers see."""

from collections.abc import Sequence

import geoopt
import torch
from torch import Tensor, nn

from ..tracing import without_autocast
from .catalogue import corrected
from .space import Space, values_are_hidden, warn_not_unique


def first_row(flags: Tensor) -> tuple[tuple[int, ...], str]:
    """The index of the first flag that is set, and words for it."""
    index = tuple(flags.nonzero()[0].tolist())
    others = int(flags.sum()) - 1
    words = f"row {index[0] if len(index) == 1 else index}" if index else "the point"
    return index, f"{words} (and {others} more)" if others else words


def checked(space: Space, points: Tensor, name: str) -> Tensor:
    """`points` (..., *point_shape) moved onto `space`, or a ValueError if rounding cannot explain the gap."""
    if isinstance(points, geoopt.ManifoldTensor):
        points = points.as_subclass(Tensor)
    if not points.is_floating_point():
        if points.is_complex():
            raise ValueError(f"{name} must be real, got {points.dtype}")
        points = points.to(torch.get_default_dtype())
    fits, reason = (
        space._check_shape(tuple(points.shape), name)
        if points.ndim >= space.ndim
        else (False, f"one point has {space.ndim} dimensions")
    )
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, which does not fit the {space!r}: {reason}"
        )
    if values_are_hidden():
        return space.snap(points)[0]
    broken = ~points.isfinite().flatten(-space.ndim).all(-1)
    if broken.any():
        raise ValueError(f"{name}: {first_row(broken)[1]} holds NaN or infinity")
    with without_autocast(points.device):
        snapped, distance, off = space.snap(points)
    if off.any():
        index, row = first_row(off)
        raise ValueError(
            f"{name}: {row} is not on the {space!r}, at a distance of {float(distance[index]):.3g} from it. "
            f"{space.requirement}".strip()
        )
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

    def check(self, points: Tensor, name: str) -> Tensor:
        """`points` (..., *point_shape) moved exactly onto the manifold, differentiably.

        Raises a ValueError with `name`, the row and its distance if rounding cannot explain the gap. Under
        `torch.compile` and `vmap` only the shape is checked.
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
        return points + self.manifold.kept(poison[..., 0], True)

    def squared_distance(self, a: Tensor, b: Tensor) -> Tensor:
        """The squared geodesic distance (...) between points (..., *point_shape), which broadcast."""
        with without_autocast(a.device):
            dtype = torch.result_type(a, b)
            return self.manifold.dist2(a.to(dtype), b.to(dtype))
