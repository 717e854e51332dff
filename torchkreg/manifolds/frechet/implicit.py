"""The iterated mean as one autograd node: solved block by block, differentiated through its optimality."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.krylov import Iteration
from torchkreg.manifolds.frechet.batch import Batch
from torchkreg.manifolds.frechet.chart import lowered
from torchkreg.manifolds.frechet.compiled_fields import compiled_field, is_worth_compiling
from torchkreg.manifolds.frechet.descent import Stopping, descend
from torchkreg.manifolds.frechet.fields import is_spherical, pruned, torch_field
from torchkreg.manifolds.space import Space

# The float64 entries that one temporary of a block may hold.
BLOCK_ENTRIES = 2**20
_COMPILED_BLOCK_PAIRS = 2**25


def _cut(stopping: Stopping, count: int) -> float:
    """The share below which weights are skipped.

    Together they move the residual by at most the tolerance times a ten-thousandth of the farthest distance.
    """
    return 1e-4 * stopping.tolerance / count


def _solve(space: Space, batch: Batch, stopping: Stopping) -> tuple[Tensor, Tensor]:
    point_shape = batch.points.shape[2:]
    compiled = batch.shared and batch.points.is_cpu
    compiled = compiled and is_worth_compiling(space, point_shape, batch.run * batch.count)
    per_pair = 1 if is_spherical(space) and batch.shared else math.prod(point_shape)
    pairs = _COMPILED_BLOCK_PAIRS if compiled else BLOCK_ENTRIES // per_pair
    means, residuals = batch.points.new_empty(batch.size, *point_shape), batch.points.new_empty(batch.size)
    ties = torch.empty_like(residuals, dtype=torch.bool)
    embedded = space.embed(batch.points).nan_to_num(0.0, 0.0, 0.0)  # Those of weight 0 may overflow.
    for rows, points, weights in batch.blocks(pairs):
        sums = weights.sum(-1).double()
        start, ties[rows] = space.start(
            _average(embedded[batch.point_index(rows)], weights, sums), point_shape
        )
        search = partial(_search, space, weights, sums, start, stopping, compiled)
        try:  # The compiled loops never read a point of weight 0.
            found = search(points) if compiled else _despite_overflow(search, points, weights, start)
            means[rows], residuals[rows] = found
        except torch.linalg.LinAlgError as error:
            raise ConvergenceError(
                f"The Fréchet mean on the {space!r} is too near singular for float64. Use the extrinsic mean."
            ) from error
    failed = ~(residuals <= stopping.eased)
    if failed.any():
        raise ConvergenceError(
            f"The Fréchet mean on the {space!r} did not converge for {checks.first_row(failed, 1)}: "
            f"its residual is {float(residuals[failed][0]):.3g}, above the tolerance {stopping.eased:.3g}, "
            f"with max_iterations={stopping.max_iterations}. Raise either, or use the extrinsic mean."
        )
    return means, ties


def _search(
    space: Space,
    weights: Tensor,
    sums: Tensor,
    start: Tensor,
    stopping: Stopping,
    compiled: bool,
    points: Tensor,
) -> tuple[Tensor, Tensor]:
    cut, mass = _cut(stopping, weights.shape[-1]), torch.linalg.vector_norm(weights, 1, dim=-1) / sums
    field = (compiled_field if compiled else torch_field)(space, points, weights, sums, cut)
    return descend(space, field, start, partial(_heaviest, points, weights), mass, stopping)


def _despite_overflow(
    compute: Callable[[Tensor], tuple[Tensor, Tensor]], points: Tensor, weights: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """`compute(points)` for a block. A distant point of weight 0 can overflow, and 0 · ∞ is NaN.

    Each row then gets its own copy of the points, with its `x` in place of those of weight 0.
    """
    with suppress(torch.linalg.LinAlgError):
        results = compute(points)
        if math.isfinite(sum(result.sum() for result in results)) or weights.all():
            return results
    absent = (weights == 0).view(*weights.shape, *[1] * (points.ndim - 2))
    return compute(torch.where(absent, x[:, None], points))


def _heaviest(points: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    return points[rows % len(points), weights[rows].argmax(-1)]


def _average(embedded: Tensor, weights: Tensor, sums: Tensor) -> Tensor:
    if len(embedded) > 1:
        return (weights.double()[:, None] @ embedded)[:, 0] / sums[:, None]
    parts = weights.split(max(1, BLOCK_ENTRIES // weights.shape[-1]))
    columns = embedded[0].mT.contiguous()  # BLAS is twice as fast with the few columns on the left.
    return torch.cat([(columns @ part.double().mT).mT for part in parts]) / sums[:, None]


def _conjugate_gradients(
    space: Space, x: Tensor, hessian: Callable[[Tensor], Tensor], target: Tensor, stopping: Stopping
) -> Tensor:
    """The tangent vectors v at `x` (b, ...) with hessian(v) = target."""
    iteration = Iteration(target, lambda u, v: space.unsqueezed(space.inner(x, u, None if v is u else v)))
    initial = iteration.squared
    going = torch.ones_like(initial, dtype=torch.bool)

    def is_flat(direction: Tensor, curvature: Tensor) -> Tensor:
        """A mean that is not unique has no derivative along its flat direction."""
        return curvature.abs() <= 1e-9 * iteration.inner(direction, direction)

    for done in range(stopping.max_iterations):
        limit = stopping.tolerance if done < x[0].numel() else stopping.eased
        going = going & (iteration.squared > limit**2 * initial)
        if not going.any():
            return iteration.solution
        going = iteration.step(hessian, going, partial(space.proju, x), is_flat)
    worst = float((iteration.squared / initial).where(going, 0).max().sqrt())
    raise ConvergenceError(f"The gradient of the Fréchet mean did not converge: its residual is {worst:.3g}.")


def _block_gradients(
    space: Space, x: Tensor, weights: Tensor, gradient: Tensor, stopping: Stopping, points: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean keeps Σ w logₓ p at 0, so it moves by the inverse Hessian times the change of that sum."""

    def total_descent(x: Tensor, points: Tensor, shares: Tensor) -> Tensor:
        return torch.einsum("bn,bn...->b...", shares, space.descent(x[:, None], points))

    sums = weights.sum(-1, keepdim=True).double()
    shares = weights / sums
    near = pruned(points, shares, _cut(stopping, shares.shape[-1]))
    through_mean = torch.func.vjp(lambda x: total_descent(x, *near), x)[1]
    # `lowered` is linear and symmetric, so its vjp repeats it without recording a graph each time.
    lower = torch.func.vjp(partial(lowered, space, x), torch.zeros_like(x))[1]

    def hessian(v: Tensor) -> Tensor:
        return -space.egrad2rgrad(x, through_mean(lower(v)[0])[0])

    adjoint = _conjugate_gradients(space, x, hessian, space.egrad2rgrad(x, gradient), stopping)
    through_inputs = torch.func.vjp(lambda *inputs: total_descent(x, *inputs), points, shares)[1]
    to_points, to_shares = through_inputs(lower(adjoint)[0])
    return to_points, to_shares / sums


class _IteratedMean(torch.autograd.Function):
    @staticmethod
    def forward(space: Space, points: Tensor, weights: Tensor, stopping: Stopping) -> tuple[Tensor, Tensor]:
        batch = Batch(points.detach(), weights.detach(), space.ndim)
        means, ties = _solve(space, batch, stopping)
        return means.reshape((*batch.shape, *means.shape[1:])).clone(), ties.reshape(batch.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.space, points, weights, ctx.stopping = inputs
        ctx.save_for_backward(points, weights, output[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        points, weights, means = ctx.saved_tensors
        batch = Batch(points, weights, ctx.space.ndim)
        point_shape = batch.points.shape[2:]
        means, gradient = means.reshape(-1, *point_shape), gradient.reshape(-1, *point_shape)
        to_points, to_weights = torch.zeros_like(batch.points), torch.zeros_like(batch.weights)
        for rows, own, shares in batch.blocks(BLOCK_ENTRIES // (4 * math.prod(point_shape))):
            compute = partial(_block_gradients, ctx.space, means[rows], shares, gradient[rows], ctx.stopping)
            parts = _despite_overflow(compute, own, shares, means[rows])
            to_points.index_add_(0, batch.point_index(rows), parts[0].sum_to_size(own.shape))
            to_weights.index_add_(0, batch.weight_rows[rows], parts[1].to(weights.dtype))
        return None, to_points.reshape(points.shape), to_weights.reshape(weights.shape), None


def iterated_mean(space: Space, points: Tensor, weights: Tensor, stopping: Stopping) -> tuple[Tensor, Tensor]:
    """Means (..., *point_shape) of float64 `points` (..., n, *point_shape), and where they are not unique."""
    return _IteratedMean.apply(space, points, weights, stopping)
