"""Many regressors: each query's covariance is only ever applied, through a tile of kernel weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchkreg.core.errors import ConvergenceError
from torchkreg.core.krylov import Iteration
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
    """Conjugate gradients for all queries at once, differentiable to any order by the implicit rule.

    `solvers.implicit` would hold each tile of weights in a closure, where checkpointing cannot free it.
    """

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, points: Tensor, ridge: Tensor, offset: Tensor, tolerance: float
    ) -> Tensor:
        size, apply = (
            offset.norm(dim=-1, keepdim=True),
            partial(_apply, weights, points, ridge, weights @ points),
        )
        iteration = Iteration((offset / size).nan_to_num(0.0), lambda a, b: (a * b).sum(-1, keepdim=True))
        for _ in range(MAX_ITERATIONS):
            if not (active := iteration.squared > tolerance**2).any():
                break
            iteration.step(apply, active)
        else:
            raise ConvergenceError(
                f"the local slopes did not converge: the residual is {iteration.squared.max().sqrt():.2g} "
                f"after {MAX_ITERATIONS} iterations. Try a wider bandwidth, or degree=0"
            )
        direction = iteration.solution * size
        ctx.save_for_backward(weights, points, ridge, direction)
        ctx.tolerance = tolerance
        return direction

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        *system, direction = ctx.saved_tensors
        adjoint = _Solve.apply(*system, gradient, ctx.tolerance)
        vjp = torch.func.vjp(lambda w, x, ridge: _apply(w, x, ridge, w @ x, direction), *system)[1]
        return *vjp(-adjoint), adjoint, None
