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
from torchkreg.manifolds.lorentz import Lorentz
from torchkreg.manifolds.space import KINDS, Space
from torchkreg.manifolds.spd import SymmetricPositiveDefinite
from torchkreg.manifolds.sphere import Sphere
from torchkreg.manifolds.stereographic import PoincareBall, Stereographic
from torchkreg.manifolds.stiefel import CanonicalStiefel, EuclideanStiefel

KINDS["BirkhoffPolytope"] = geoopt.BirkhoffPolytope


def as_given(constant: Tensor) -> float:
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


# Exact classes only: a user's subclass may have another geometry. The spaces that are built from
# corrected ones, `Scaled` and `ProductManifold`, add their own entries.
CORRECTIONS: dict[type, Callable[[Any], Space]] = {
    original: correct
    for originals, correct in (
        ([geoopt.Euclidean], lambda m: Euclidean(m.ndim)),
        ([geoopt.Sphere, geoopt.SphereExact], _sphere),
        ([geoopt.CanonicalStiefel], lambda m: CanonicalStiefel()),
        ([geoopt.EuclideanStiefel, geoopt.EuclideanStiefelExact], lambda m: EuclideanStiefel()),
        ([geoopt.SymmetricPositiveDefinite], lambda m: SymmetricPositiveDefinite(m.default_metric)),
        ([geoopt.PoincareBall, geoopt.PoincareBallExact], lambda m: PoincareBall(as_given(m.c))),
        ([geoopt.Stereographic, geoopt.StereographicExact], lambda m: Stereographic(as_given(m.k))),
        ([geoopt.SphereProjection, geoopt.SphereProjectionExact], lambda m: Stereographic(as_given(m.k))),
        ([geoopt.Lorentz], lambda m: Lorentz(as_given(m.k))),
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
    return CORRECTIONS.get(type(manifold), Foreign)(manifold)


def describe(manifold: geoopt.Manifold) -> dict[str, Any]:
    """`manifold` as plain values, which `torch.load(weights_only=True)` accepts and `rebuild` reads."""
    space = corrected(manifold)
    kind = type(space.base if isinstance(space, Foreign) else space)
    name, arguments = kind.__name__, space.arguments()
    if KINDS.get(name) is not kind:
        raise TypeError(
            f"{kind.__module__}.{kind.__qualname__} cannot be described in plain values. "
            f"The classes that can are {', '.join(KINDS)}."
        )
    if name == "ProductManifold":
        pairs = zip(space.manifolds, space.shapes, strict=True)
        arguments = {"factors": [[describe(part), list(shape)] for part, shape in pairs]}
    elif name == "Scaled":
        arguments = {"manifold": describe(space.base), **arguments}
    elif name == "BirkhoffPolytope":
        arguments = {key: getattr(space.base, key) for key in ("max_iter", "tol", "eps")}
    return {"name": name, **arguments}


def rebuild(description: dict[str, Any]) -> geoopt.Manifold:
    """The manifold that `describe` gave `description` for."""
    arguments = dict(description)
    if (name := arguments.pop("name", None)) not in KINDS:
        raise ValueError(f"the name {name!r} is none of {', '.join(KINDS)}")
    if name == "ProductManifold":
        return KINDS[name](*((rebuild(part), tuple(shape)) for part, shape in arguments["factors"]))
    if name == "Scaled":
        arguments["manifold"] = rebuild(arguments["manifold"])
    return KINDS[name](**arguments)
