"""The iterated mean as one autograd node: solved block by block, differentiated through its optimality."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.errors import ConvergenceError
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
    embedded = space.embed(batch.points)
    for rows, points, weights in batch.blocks(pairs):
        sums = weights.sum(-1).double()
        mass = torch.linalg.vector_norm(weights, 1, dim=-1) / sums
        start, ties[rows] = space.start(
            _average(embedded[batch.point_index(rows)], weights, sums), point_shape
        )
        field = (compiled_field if compiled else torch_field)(
            space, points, weights, sums, _cut(stopping, batch.count)
        )
        anchors = partial(_heaviest, points, weights)
        try:
            means[rows], residuals[rows] = descend(space, field, start, anchors, mass, stopping)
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
    solution, residual, direction = torch.zeros_like(target), target, target
    squared = initial = space.inner(x, target)
    for iteration in range(stopping.max_iterations):
        limit = stopping.tolerance if iteration < x[0].numel() else stopping.eased
        going = squared > limit**2 * initial
        if not going.any():
            return solution
        image = hessian(direction)
        curvature = space.inner(x, direction, image)
        # A mean that is not unique has no derivative along its flat direction.
        going = going & (curvature.abs() > 1e-9 * space.inner(x, direction))
        length = space.kept(torch.where(going, squared / curvature, 0), True)
        solution, residual = solution + length * direction, space.proju(x, residual - length * image)
        squared, previous = torch.where(going, space.inner(x, residual), 0), squared
        direction = residual + space.kept(torch.where(going, squared / previous, 0), True) * direction
    worst = float((squared / initial).nan_to_num(0).max().sqrt())
    raise ConvergenceError(f"The gradient of the Fréchet mean did not converge: its residual is {worst:.3g}.")


def _block_gradients(
    space: Space, x: Tensor, points: Tensor, weights: Tensor, gradient: Tensor, stopping: Stopping
) -> tuple[Tensor, Tensor]:
    """The mean keeps Σ w logₓ p at 0, so it moves by the inverse Hessian times the change of that sum."""

    def total_pull(x: Tensor, points: Tensor, shares: Tensor) -> Tensor:
        return torch.einsum("bn,bn...->b...", shares, space.pull(x[:, None], points))

    sums = weights.sum(-1, keepdim=True).double()
    shares = weights / sums
    near = pruned(points, shares, _cut(stopping, shares.shape[-1]))
    through_mean = torch.func.vjp(lambda x: total_pull(x, *near), x)[1]

    def hessian(v: Tensor) -> Tensor:
        return -space.egrad2rgrad(x, through_mean(lowered(space, x, v))[0])

    adjoint = _conjugate_gradients(space, x, hessian, space.egrad2rgrad(x, gradient), stopping)
    through_inputs = torch.func.vjp(lambda *inputs: total_pull(x, *inputs), points, shares)[1]
    to_points, to_shares = through_inputs(lowered(space, x, adjoint))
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
        for rows, *block in batch.blocks(BLOCK_ENTRIES // (4 * math.prod(point_shape))):
            parts = _block_gradients(ctx.space, means[rows], block[0], block[1], gradient[rows], ctx.stopping)
            to_points.index_add_(0, batch.point_index(rows), parts[0])
            to_weights.index_add_(0, batch.weight_rows[rows], parts[1].to(weights.dtype))
        return None, to_points.reshape(points.shape), to_weights.reshape(weights.shape), None


def iterated_mean(space: Space, points: Tensor, weights: Tensor, stopping: Stopping) -> tuple[Tensor, Tensor]:
    """Means (..., *point_shape) of float64 `points` (..., n, *point_shape), and where they are not unique."""
    return _IteratedMean.apply(space, points, weights, stopping)
