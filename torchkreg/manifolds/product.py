"""Products of spaces."""

import math
from collections.abc import Iterator
from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.space import Shape, Space


def flatten_after(x: Tensor, batch_ndim: int) -> Tensor:
    """`x` with all but its first `batch_ndim` dimensions, possibly none, merged into one."""
    return x.reshape(*x.shape[:batch_ndim], math.prod(x.shape[batch_ndim:]))


class ProductManifold(Space, geoopt.ProductManifold):
    """Points (..., size) that join the flattened points of each (manifold, shape) given.

    A shape with more dimensions than one point has holds several points of that manifold.
    """

    def __init__(self, *manifolds_with_shape: tuple[geoopt.Manifold, int | Shape]) -> None:
        from torchkreg.manifolds.catalogue import corrected  # The catalogue lists this class.

        factors = []
        for manifold, shape in manifolds_with_shape:
            space, shape = corrected(manifold), geoopt.utils.size2shape(shape)
            factors.append((space, (1,) * (space.ndim - len(shape)) + shape if shape == () else shape))
        super().__init__(*factors)
        self.requirement = " ".join(dict.fromkeys(space.requirement for space, _ in factors)).strip()
        self.means_agree = all(space.means_agree for space, _ in factors)
        # Only the shape of each embedding is wanted, so the point need not be valid.
        self.widths = [space.embed(_any_point(space, shape)).shape[-1] for space, shape in factors]

    def arguments(self) -> dict[str, Any]:
        return {}

    def factors(self, x: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Each factor with its part (..., *shape) of points (..., size)."""
        return zip(self.manifolds, self.unpack_tensor(x), strict=True)

    def embed(self, x: Tensor) -> Tensor:
        return torch.cat(
            [flatten_after(space.embed(part), x.ndim - 1) for space, part in self.factors(x)], -1
        )

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        points, ties, start = [], [], 0
        for space, shape, width in zip(self.manifolds, self.shapes, self.widths, strict=True):
            copies = shape[: -space.ndim]
            stop = start + width * math.prod(copies)
            point, tied = space.nearest(
                flat[..., start:stop].unflatten(-1, (*copies, width)), shape[-space.ndim :]
            )
            points.append(flatten_after(point, flat.ndim - 1))
            ties.append(flatten_after(tied, flat.ndim - 1))
            start = stop
        return torch.cat(points, -1), torch.cat(ties, -1).any(-1)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        snapped = [space.snap(part) for space, part in self.factors(x)]
        point, distances, off = (
            torch.cat([flatten_after(result[i], x.ndim - 1) for result in snapped], -1) for i in range(3)
        )
        return point, torch.linalg.vector_norm(distances, dim=-1), off.any(-1)

    def projx(self, x: Tensor) -> Tensor:
        return torch.cat(
            [flatten_after(space.projx(part), x.ndim - 1) for space, part in self.factors(x)], -1
        )

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        batch_ndim = max(x.ndim, y.ndim) - 1
        pairs = zip(self.factors(x), self.unpack_tensor(y), strict=True)
        squares = [flatten_after(space.dist2(a, b), batch_ndim) for (space, a), b in pairs]
        return torch.cat(squares, -1).sum(-1, keepdim=keepdim)


def _any_point(space: Space, shape: Shape) -> Tensor:
    return torch.ones(shape[-space.ndim :], device=space.device)
