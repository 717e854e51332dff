"""Between manifolds and plain descriptions."""

from typing import Any

import geoopt

from torchkreg.manifolds.corrections import corrected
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
        return {"name": kind.__name__} | {key: getattr(space.base, key) for key in ("max_iter", "tol", "eps")}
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
