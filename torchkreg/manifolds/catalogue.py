"""From geoopt's classes to the corrected ones, and between manifolds and plain descriptions."""

import copy
import math
from collections.abc import Callable
from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.manifolds.euclidean import Euclidean
from torchkreg.manifolds.foreign import Foreign
from torchkreg.manifolds.grassmann import Grassmann
from torchkreg.manifolds.kendall import KendallShapes
from torchkreg.manifolds.lorentz import Lorentz
from torchkreg.manifolds.product import ProductManifold
from torchkreg.manifolds.quaternions import Quaternions
from torchkreg.manifolds.rotations import Rotations
from torchkreg.manifolds.scaled import Scaled
from torchkreg.manifolds.simplex import Simplex
from torchkreg.manifolds.space import Space
from torchkreg.manifolds.spd import SymmetricPositiveDefinite
from torchkreg.manifolds.sphere import Sphere
from torchkreg.manifolds.stereographic import PoincareBall, Stereographic
from torchkreg.manifolds.stiefel import CanonicalStiefel, EuclideanStiefel
from torchkreg.manifolds.torus import Torus

_SIMPLE: dict[str, Any] = {
    space.__name__: space
    for space in (
        CanonicalStiefel,
        Euclidean,
        EuclideanStiefel,
        Grassmann,
        KendallShapes,
        Lorentz,
        PoincareBall,
        Quaternions,
        Rotations,
        Simplex,
        Sphere,
        Stereographic,
        SymmetricPositiveDefinite,
        Torus,
        geoopt.BirkhoffPolytope,
    )
}


def _number(constant: Tensor) -> float:
    """The number that geoopt was given and stored, in float32, with an error in its last digits."""
    if constant.numel() != 1:
        raise ValueError(
            f"a manifold's curvature or scale must be one number, got shape {tuple(constant.shape)}"
        )
    value = float(constant.detach())
    short = float(f"{value:.5g}")
    return short if math.isclose(value, short, rel_tol=4 * torch.finfo(constant.dtype).eps) else value


def _sphere(manifold: Any) -> Sphere:
    return Sphere(projector=None if manifold.projector is None else manifold.projector.tolist())


# Exact classes only: a user's subclass may have another geometry.
_CORRECTIONS: dict[type, Callable[[Any], Space]] = {
    original: correct
    for originals, correct in (
        ([geoopt.Euclidean], lambda m: Euclidean(m.ndim)),
        ([geoopt.Sphere, geoopt.SphereExact], _sphere),
        ([geoopt.CanonicalStiefel], lambda m: CanonicalStiefel()),
        ([geoopt.EuclideanStiefel, geoopt.EuclideanStiefelExact], lambda m: EuclideanStiefel()),
        ([geoopt.SymmetricPositiveDefinite], lambda m: SymmetricPositiveDefinite(m.default_metric)),
        ([geoopt.PoincareBall, geoopt.PoincareBallExact], lambda m: PoincareBall(_number(m.c))),
        ([geoopt.Stereographic, geoopt.StereographicExact], lambda m: Stereographic(_number(m.k))),
        ([geoopt.SphereProjection, geoopt.SphereProjectionExact], lambda m: Stereographic(_number(m.k))),
        ([geoopt.Lorentz], lambda m: Lorentz(_number(m.k))),
        ([geoopt.Scaled], lambda m: Scaled(m.base, _number(m.scale))),
        (
            [geoopt.ProductManifold, geoopt.StereographicProductManifold],
            lambda m: ProductManifold(*zip(m.manifolds, m.shapes, strict=True)),
        ),
    )
    for original in originals
}


def corrected(manifold: geoopt.Manifold) -> Space:
    """A new manifold with the geometry of `manifold` and accurate maps. Its curvature and scale are fixed."""
    if not isinstance(manifold, geoopt.Manifold):
        raise TypeError(
            f"expected an instance of a geoopt manifold, such as geoopt.Sphere(), got {manifold!r}"
        )
    if isinstance(manifold, Space):
        return copy.deepcopy(manifold)
    return _CORRECTIONS.get(type(manifold), Foreign)(manifold)


def describe(manifold: geoopt.Manifold) -> dict[str, Any]:
    """`manifold` as plain values, which `torch.load(weights_only=True)` accepts and `rebuild` reads."""
    space = corrected(manifold)
    if type(space) is ProductManifold:
        pairs = zip(space.manifolds, space.shapes, strict=True)
        return {
            "name": "ProductManifold",
            "factors": [[describe(part), list(shape)] for part, shape in pairs],
        }
    if type(space) is Scaled:
        return {"name": "Scaled", "manifold": describe(space.base), **space.arguments()}
    kind = type(space.base if isinstance(space, Foreign) else space)
    if _SIMPLE.get(kind.__name__) is not kind:
        raise TypeError(
            f"{kind.__module__}.{kind.__qualname__} cannot be described in plain values. "
            f"The classes that can are ProductManifold, Scaled, {', '.join(_SIMPLE)}."
        )
    if kind is geoopt.BirkhoffPolytope:
        return {
            "name": kind.__name__,
            **{key: getattr(space.base, key) for key in ("max_iter", "tol", "eps")},
        }
    return {"name": kind.__name__, **space.arguments()}


def rebuild(description: dict[str, Any]) -> geoopt.Manifold:
    """The manifold that `describe` gave `description` for."""
    arguments = dict(description)
    name = arguments.pop("name", None)
    if name == "ProductManifold":
        return ProductManifold(*((rebuild(part), tuple(shape)) for part, shape in arguments["factors"]))
    if name == "Scaled":
        return Scaled(rebuild(arguments.pop("manifold")), **arguments)
    if name not in _SIMPLE:
        raise ValueError(f"the name {name!r} is none of ProductManifold, Scaled, {', '.join(_SIMPLE)}")
    return _SIMPLE[name](**arguments)
