"""What a solver learns from a pass over a block's points, and such passes in torch, on any device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchkreg.manifolds.linalg import eigh
from torchkreg.manifolds.quaternions import Quaternions
from torchkreg.manifolds.space import Space
from torchkreg.manifolds.spd import SymmetricPositiveDefinite, coloured, whitened
from torchkreg.manifolds.sphere import Sphere

# An inner product gives log p with an error of ε / (1 + cos θ). That matters once 1 + cos θ is no more than
# this times the point's weight.
ANTIPODAL = 1e-4


class Slope(NamedTuple):
    """The objective at x, for weights that sum to 1."""

    energy: Tensor  # ½ Σ w d²(x, p), of shape (b,)
    descent: Tensor  # minus its gradient, Σ w logₓ p
    step: Tensor  # the descent, times an estimate of the inverse Hessian if there is one


#: The slope at points (b, *point_shape) of a block's rows (b,).
Field = Callable[[Tensor, Tensor], Slope]


def pruned(points: Tensor, weights: Tensor, cut: float) -> tuple[Tensor, Tensor]:
    """Points (1 or b, n, ...) and weights (b, n), without columns of size below `cut` if that halves them."""
    sizes = weights.abs()
    selected = int((sizes > cut).sum(-1).max())
    if 2 * selected > weights.shape[-1]:
        return points, weights
    columns = sizes.topk(max(selected, 1), sorted=False).indices
    sets = torch.arange(len(points), device=points.device)[:, None]
    return points[sets, columns], weights.gather(-1, columns)


def slope_by_maps(space: Space, x: Tensor, points: Tensor, weights: Tensor) -> Slope:
    """The slope at `x` (b, ...) from the space's own maps."""
    descents = space.descent(x[:, None], points)
    stein = isinstance(space, SymmetricPositiveDefinite) and space.metric == "SM"
    # Near its minimum Stein's divergence is an eighth of the squared length of its descent direction.
    squared = 8 * space.dist2(x[:, None], points) if stein else space.inner(x[:, None], descents)
    descent = space.proju(x, torch.einsum("bn,bn...->b...", weights, descents))
    return Slope((weights * squared).sum(-1) / 2, descent, descent)


def slope_on_sphere(space: Space, x: Tensor, points: Tensor, weights: Tensor) -> Slope:
    """Two matrix products, since logₓ p is the tangent part of p times a function of the angle."""
    cosines = (x[:, None] @ points.mT)[:, 0] if len(points) > 1 else x @ points[0].mT
    signed, factor = weights, 1.0
    if isinstance(space, Quaternions):
        signed, cosines, factor = torch.where(cosines < 0, -weights, weights), cosines.abs(), 4.0
    elif cosines.min() < ANTIPODAL - 1 and (cosines + 1 <= ANTIPODAL * weights.abs()).any():
        return slope_by_maps(space, x, points, weights)
    angles = cosines.clamp_(max=1 - 1e-16).acos_()
    descent = space.proju(x, torch.einsum("bn,bnd->bd", signed * angles / angles.sin(), points))
    return Slope((weights * angles.square_()).sum(-1) * (factor / 2), descent, descent)


def slope_on_spd(space: Space, x: Tensor, points: Tensor, weights: Tensor) -> Slope:
    """Sums the logarithms where x is the identity, and carries only the sum back."""
    factor = torch.linalg.cholesky(x)
    values, vectors = eigh(whitened(factor[:, None], points))
    logs = values.log()
    weighted = weights[..., None] * logs
    descent = coloured(factor, torch.einsum("bnik,bnjk->bij", vectors * weighted[..., None, :], vectors))
    return Slope((weighted * logs).sum((-2, -1)) / 2, descent, descent)


def is_affine_invariant(space: Space) -> bool:
    return type(space) is SymmetricPositiveDefinite and space.metric == "AIM"


def is_spherical(space: Space) -> bool:
    return type(space) in (Sphere, Quaternions)


def torch_field(space: Space, points: Tensor, weights: Tensor, sums: Tensor, cut: float) -> Field:
    """The field of points (1 or b, n, ...) with weights (b, n), whose `sums` (b,) are known."""
    points, shares = pruned(points, weights / sums[:, None], cut)
    by_coordinate = points.is_cpu and points.ndim == 3 and not is_spherical(space)
    if by_coordinate:  # Sums over a short last dimension are many times as fast in this layout.
        points = points.mT.contiguous()
    general = slope_on_spd if is_affine_invariant(space) else slope_by_maps
    slope = slope_on_sphere if is_spherical(space) else general

    def field(x: Tensor, rows: Tensor) -> Slope:
        own = points if len(points) == 1 else points[rows]
        return slope(space, x, own.mT if by_coordinate else own, shares[rows])

    return field
