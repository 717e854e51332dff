"""Many regressors: each query's covariance is only ever applied, through a tile of kernel weights."""

from typing import Any

import torch
from torch import Tensor

from torchkreg.core.errors import ConvergenceError
from torchkreg.core.tracing import is_traced
from torchkreg.estimators.local_linear import moments

MAX_ITERATIONS = 1000


def tilted(weights: Tensor, query: Tensor, points: Tensor, ridge: Tensor, tolerance: float) -> Tensor:
    """Local linear weights (..., m, n) from kernel ones, `query` (..., m, r) and `points` (..., n, r)."""
    centre = weights @ points
    if not is_traced():
        direction = _Solve.apply(weights, points, ridge, query - centre, tolerance)
    else:  # A tracer cannot follow an iteration to its end.
        around = points.unsqueeze(-3) - centre.unsqueeze(-2)
        direction = moments.solve((around * weights.unsqueeze(-1)).mT @ around, ridge, query - centre)
    return weights + _tilt(weights, points, centre, direction)


def _tilt(weights: Tensor, points: Tensor, centre: Tensor, direction: Tensor) -> Tensor:
    return weights * (direction @ points.mT).sub_((direction * centre).sum(-1, keepdim=True))


def _apply(weights: Tensor, points: Tensor, ridge: Tensor, centre: Tensor, direction: Tensor) -> Tensor:
    """(Σ + ridge · I) direction, for each query's own Σ."""
    tilt = _tilt(weights, points, centre, direction)
    # The tilt sums to zero but for rounding, which the points' distance from the origin would magnify.
    return tilt @ points - tilt.sum(-1, keepdim=True) * centre + ridge * direction


class _Solve(torch.autograd.Function):
    """Conjugate gradients for all queries at once, differentiable to any order by the implicit rule."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, points: Tensor, ridge: Tensor, offset: Tensor, tolerance: float
    ) -> Tensor:
        centre, direction = weights @ points, torch.zeros_like(offset)
        size = offset.norm(dim=-1, keepdim=True)
        residual = step = (offset / size).nan_to_num(0.0)
        squared = residual.square().sum(-1, keepdim=True)
        for _ in range(MAX_ITERATIONS):
            if not (active := squared > tolerance**2).any():
                break
            product = _apply(weights, points, ridge, centre, step)
            length = torch.where(active, squared / (step * product).sum(-1, keepdim=True), 0)
            direction, residual = direction + length * step, residual - length * product
            previous, squared = squared, residual.square().sum(-1, keepdim=True)
            step = residual + torch.where(active, squared / previous, 0) * step
        else:
            raise ConvergenceError(
                f"the local slopes did not converge: the residual is {squared.max().sqrt():.2g} after "
                f"{MAX_ITERATIONS} iterations. Try a wider bandwidth, or degree=0"
            )
        direction = direction * size
        ctx.save_for_backward(weights, points, ridge, direction)
        ctx.tolerance = tolerance
        return direction

    @staticmethod
    def backward(ctx: Any, d_direction: Tensor) -> tuple[Any, ...]:
        *system, direction = ctx.saved_tensors
        adjoint = _Solve.apply(*system, d_direction, ctx.tolerance)
        pullback = torch.func.vjp(lambda w, x, ridge: _apply(w, x, ridge, w @ x, direction), *system)[1]
        return *pullback(-adjoint), adjoint, None
