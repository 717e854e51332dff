"""Products of spaces."""

import math
from collections.abc import Iterator
from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.catalogue import CORRECTIONS, corrected
from torchkreg.manifolds.space import Shape, Space


def joined(parts: list[Tensor], batch_ndim: int) -> Tensor:
    """`parts` side by side, each with all but its first `batch_ndim` dimensions, possibly none, flattened."""
    return torch.cat([x.reshape(*x.shape[:batch_ndim], math.prod(x.shape[batch_ndim:])) for x in parts], -1)


def joined_with_flags(pairs: list[tuple[Tensor, Tensor]], batch_ndim: int) -> tuple[Tensor, Tensor]:
    """The factors' points `joined`, and where (...) any of their flags is set."""
    return joined([p[0] for p in pairs], batch_ndim), joined([p[1] for p in pairs], batch_ndim).any(-1)


class ProductManifold(Space, geoopt.ProductManifold):
    """Points (..., size) that join the flattened points of each (manifold, shape) given.

    A shape with more dimensions than one point has holds several points of that manifold.
    """

    def __init__(self, *manifolds_with_shape: tuple[geoopt.Manifold, int | Shape]) -> None:
        factors = []
        for manifold, shape in manifolds_with_shape:
            space, shape = corrected(manifold), geoopt.utils.size2shape(shape)
            factors.append((space, (1,) * (space.ndim - len(shape)) + shape if shape == () else shape))
        super().__init__(*factors)
        self.means_agree = all(space.means_agree for space, _ in factors)
        # Only the shape of each embedding is wanted, so the point need not be valid.
        ones = [(space, torch.ones(shape[-space.ndim :], device=space.device)) for space, shape in factors]
        self.widths = [space.embed(point).shape[-1] for space, point in ones]

    def factors(self, x: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Each factor with its part (..., *shape) of points (..., size)."""
        return zip(self.manifolds, self.unpack_tensor(x), strict=True)

    def embed(self, x: Tensor) -> Tensor:
        return joined([space.embed(part) for space, part in self.factors(x)], x.ndim - 1)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        found, start = [], 0
        for space, shape, width in zip(self.manifolds, self.shapes, self.widths, strict=True):
            copies = shape[: -space.ndim]
            stop = start + width * math.prod(copies)
            found.append(
                space.nearest(flat[..., start:stop].unflatten(-1, (*copies, width)), shape[-space.ndim :])
            )
            start = stop
        return joined_with_flags(found, flat.ndim - 1)

    def needs_float64(self, x: Tensor) -> bool:
        return any(space.needs_float64(part) for space, part in self.factors(x))

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return joined_with_flags([space.snap(part) for space, part in self.factors(x)], x.ndim - 1)

    def fault(self, x: Tensor) -> str:
        refused = ((space, part[space.snap(part)[1]]) for space, part in self.factors(x))
        return next(space.fault(points[0]) for space, points in refused if len(points))

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return all(space.contains(part, atol, rtol) for space, part in self.factors(x))

    def projx(self, x: Tensor) -> Tensor:
        return joined([space.projx(part) for space, part in self.factors(x)], x.ndim - 1)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        pairs = zip(self.factors(x), self.unpack_tensor(y), strict=True)
        squares = [space.dist2(a, b) for (space, a), b in pairs]
        return joined(squares, max(x.ndim, y.ndim) - 1).sum(-1, keepdim=keepdim)


for _original in geoopt.ProductManifold, geoopt.StereographicProductManifold:
    CORRECTIONS[_original] = lambda m: ProductManifold(*zip(m.manifolds, m.shapes, strict=True))
