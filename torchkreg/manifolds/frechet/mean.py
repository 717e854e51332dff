"""The public function: checks its input, and reduces each space to one that a solver knows."""

import math
from typing import Any

import geoopt
import torch
from torch import Tensor
from torch._C._functorch import get_interpreter_stack

from torchkreg.core import checks
from torchkreg.core.tracing import without_autocast
from torchkreg.manifolds.catalogue import corrected
from torchkreg.manifolds.frechet.circle import circle_mean
from torchkreg.manifolds.frechet.descent import Stopping
from torchkreg.manifolds.frechet.implicit import iterated_mean
from torchkreg.manifolds.lorentz import Lorentz
from torchkreg.manifolds.output import checked, shaped
from torchkreg.manifolds.product import ProductManifold, joined_with_flags
from torchkreg.manifolds.quaternions import Quaternions
from torchkreg.manifolds.rotations import Rotations, matrix_to_quaternion, quaternion_to_matrix
from torchkreg.manifolds.scaled import Scaled
from torchkreg.manifolds.space import Space, warn_not_unique
from torchkreg.manifolds.sphere import Sphere
from torchkreg.manifolds.stereographic import PoincareBall, Stereographic
from torchkreg.manifolds.torus import Torus


def frechet_mean(
    manifold: geoopt.Manifold,
    points: Any,
    weights: Any = None,
    *,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    warn: bool = True,
) -> Tensor:
    """The point x (..., *point_shape) that minimises Σ wᵢ d²(x, pᵢ), differentiable once in both inputs.

    Args:
        manifold: any geoopt manifold with a `logmap`.
        points: (..., n, *point_shape). Angles and scalars may also be (n,).
        weights: (..., n), equal by default. Leading dimensions broadcast against those of `points`, so
            (m, n) gives m means of the same points. Weights may be negative, with a positive sum.
            A point whose weight is 0 in every mean is absent, whatever it holds.
        tolerance: the largest residual ‖Σ wᵢ logₓ pᵢ‖ / Σ |wᵢ|. The default is 1e-10 for float64 and 1e-7
            otherwise, eased to 1e-6 for rows that rounding keeps from getting there.
        max_iterations: the most passes over a row's points.
        warn: whether to give a `NotUniqueWarning` where several points are equally good.

    Raises:
        ValueError: a point is off the manifold, or a row of weights has no positive, finite sum.
        ConvergenceError: the residual stays above the tolerance.

    The minimum is global on the torus and in flat spaces, and with positive weights in spaces without
    positive curvature. Elsewhere it is the local minimum reached from the extrinsic mean.
    """
    if torch.compiler.is_compiling():  # As a decorator, this would load the compiler on import.
        eager = torch.compiler.disable(frechet_mean)
        return eager(manifold, points, weights, tolerance=tolerance, max_iterations=max_iterations, warn=warn)
    if any(t.key().name == "Vmap" for t in get_interpreter_stack() or ()):
        raise RuntimeError("frechet_mean cannot run under vmap; give it leading batch dimensions instead")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}")
    points = checks.as_tensor(points, "points")
    space = manifold if isinstance(manifold, Space) else corrected(manifold).to(points.device)
    scalars = points.ndim == 1 and space.check_point(points[:, None])
    points = shaped(space, points[:, None] if scalars else points, "points")
    weights = _checked_weights(weights, points, space.ndim)
    with without_autocast(points.device):
        points, weights = _on_manifold(space, points, weights)
        mean, tied = _mean(space, points, weights, Stopping.choose(tolerance, max_iterations, points.dtype))
    if warn:
        warn_not_unique(tied, space)
    return mean[..., 0] if scalars else mean


def _checked_weights(weights: Any, points: Tensor, point_ndim: int) -> Tensor:
    listing = points.shape[:-point_ndim]
    if not listing or listing[-1] == 0:
        raise ValueError(f"points must be (..., n, *point_shape) with n > 0, got shape {tuple(points.shape)}")
    if weights is None:
        return points.new_ones(listing[-1])
    weights = checks.as_tensor(weights, "weights")
    weights = weights.to(points.device, checks.precision(weights))
    clash = any(1 not in (a, b) and a != b for a, b in zip(listing[::-1], weights.shape[::-1], strict=False))
    if clash or weights.shape[-1:] != listing[-1:]:
        raise ValueError(
            f"weights of shape {tuple(weights.shape)} do not broadcast against {tuple(listing)}, "
            f"the shape (..., n) in which the points are listed"
        )
    sums = weights.detach().sum(-1)
    unusable = ~(sums.isfinite() & (sums > 0))
    if unusable.any():
        row, total = checks.first_row(unusable, unusable.ndim), float(sums[unusable][0])
        raise ValueError(f"weights must have a positive, finite sum, but {row} sums to {total:.3g}")
    return weights


def _on_manifold(space: Space, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Checked points and their weights. An invalid point that no mean uses is replaced by a valid one."""
    snapped, off = space.snap(points.nan_to_num(0.0, 0.0, 0.0))
    invalid = off | space.total(0 * points.detach() + 0 * snapped.detach()).isnan()
    if not invalid.any():
        return snapped, weights
    used = torch.broadcast_tensors(weights != 0, invalid)[0].sum_to_size(invalid.shape) > 0
    absent, valid = invalid & ~used, points.detach()[~invalid]
    if len(valid):
        points = torch.where(space.unsqueezed(absent), valid[0], points)
    return checked(space, points, "points"), torch.where(absent, 0, weights)


def _mean(space: Space, points: Tensor, weights: Tensor, stopping: Stopping) -> tuple[Tensor, Tensor]:
    """The means, in the dtype of `points`, and where they are not unique."""
    if isinstance(space, Scaled):
        return _mean(space.base, points, weights, stopping)
    if isinstance(space, ProductManifold):
        return _product_mean(space, points, weights, stopping)
    if isinstance(space, Torus):
        mean, tied = circle_mean(points.mT, weights[..., None, :], space.period)
        return space.projx(mean).to(points.dtype), tied.any(-1)
    if space.means_agree:
        dtype = torch.promote_types(torch.result_type(points, weights), torch.float32)
        total = torch.einsum("...n,...ne->...e", weights.to(dtype), space.embed(points.to(dtype)))
        average = total / weights.to(dtype).sum(-1, keepdim=True)
        return space.nearest(average.to(points.dtype), points.shape[-space.ndim :])
    wide = points.double()
    if isinstance(space, Sphere) and points.shape[-1] == 2:
        angle, tied = circle_mean(torch.atan2(points[..., 1], points[..., 0]), weights, math.tau)
        mean = torch.stack([angle.cos(), angle.sin()], -1)
    elif isinstance(space, Rotations) and space.n == 2:
        column, tied = _mean(Sphere(), points[..., 0], weights, stopping)
        mean = torch.stack([column, torch.stack([-column[..., 1], column[..., 0]], -1)], -1)
    elif isinstance(space, Rotations) and space.n == 3:
        mean, tied = iterated_mean(Quaternions(), matrix_to_quaternion(wide), weights, stopping)
        mean = quaternion_to_matrix(mean)
    elif isinstance(space, Stereographic) and space.k > 0:
        # On the sphere itself, no step can run into the chart's pole.
        scales = torch.cat([wide.new_ones(1), space.k.sqrt().to(wide).expand(wide.shape[-1])])
        mean, tied = _mean(Sphere(), space.embed(wide) * scales, weights, stopping)
        mean = space.nearest(mean / scales, wide.shape[-1:])[0]
    elif isinstance(space, Lorentz):
        # Far from the origin, the ball's coordinates lose half as many digits as the hyperboloid's.
        ball, radius = PoincareBall(1 / space.k).to(wide.device), space.k.sqrt()
        inside = radius * wide[..., 1:] / (radius + space.projx(wide)[..., :1])
        mean, tied = iterated_mean(ball, inside, weights, stopping)
        mean = space.projx(ball.embed(mean))
    else:
        mean, tied = iterated_mean(space, wide, weights, stopping)
    return space.finish(mean, points.dtype), tied


def _product_mean(
    space: ProductManifold, points: Tensor, weights: Tensor, stopping: Stopping
) -> tuple[Tensor, Tensor]:
    means = []
    for factor, part in space.factors(points):
        copies = part.ndim - (points.ndim - 1) - factor.ndim
        listed = part.movedim(points.ndim - 2, -factor.ndim - 1)
        means.append(_mean(factor, listed, weights.unflatten(-1, (*[1] * copies, -1)), stopping))
    return joined_with_flags(means, max(points.ndim - 2, weights.ndim - 1))
