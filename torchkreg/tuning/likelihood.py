"""The marginal likelihood of the Gaussian process whose posterior mean is a ridge.

Each target is b + g(x) + noise, where g has covariance σ² K, the noise has variance σ² λ / w, and b has a
flat prior. σ² takes its most likely value. Patches of rows count as independent, each with its own b.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchkreg.core.errors import ConvergenceError
from torchkreg.core.kernels import Kernel
from torchkreg.core.statistics import column_means
from torchkreg.reduction.dense import squared_distances
from torchkreg.reduction.tiling import row_slices
from torchkreg.solvers.operator import from_logs, mean_of


@dataclass(eq=False)
class Likelihood:
    """That of float64 `values` (B, b, C) in B patches of b rows, with `weights` and any `groups` (B, b).

    Attributes:
        pooled: Whether the columns share one σ², as the coordinates of a point or the codes of a class do.
    """

    values: Tensor
    weights: Tensor
    groups: Tensor | None
    intercept: bool
    pooled: bool

    def __post_init__(self) -> None:
        if self.intercept:  # A large offset would round away the rest.
            self.values = self.values - column_means(self.values, self.weights)
        if not self.pooled:  # A constant is infinitely likely under every model, so it decides nothing.
            self.values = self.values[..., self.values.flatten(0, 1).any(0)]

    @property
    def is_flat(self) -> bool:
        """Whether the values have nothing to explain."""
        return not self.values.any()

    def __call__(
        self, points: Tensor, kernel: Kernel, penalty: Tensor, shared: Tensor | float = 0.0
    ) -> Tensor:
        """Its logarithm, the mean over columns, for `points` (B, b, D) in units of the bandwidth.

        The rows of a group have a common offset of variance σ² `shared`, so that K need not explain it.
        """
        (count, size, _), squares, log_determinant = self.values.shape, 0.0, 0.0
        for tile in row_slices(count, 4 * size * size, points.device):
            matrices = mean_of(
                [_Gram.apply(part, term) for term, part in kernel.split(points[tile].double())]
            )
            if self.groups is not None:
                matrices = matrices + shared * (self.groups[tile, :, None] == self.groups[tile, None])
            terms = _Terms.apply(matrices, penalty / self.weights[tile], self.values[tile], self.intercept)
            squares, log_determinant = squares + terms[0], log_determinant + terms[1]
        assert isinstance(squares, Tensor)
        freedom = count * (size - self.intercept)
        variance = (squares.mean() if self.pooled else squares) / freedom
        result = -(freedom * (variance.log().mean() + math.log(2 * math.pi * math.e)) + log_determinant) / 2
        if not result.isfinite():
            raise ConvergenceError("the kernel matrix is singular at this penalty: pass a larger one")
        return result


class _Gram(torch.autograd.Function):
    """K (B, b, b) among points (B, b, D). Autograd would keep every step of the profile."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, kernel: Kernel) -> Tensor:
        points = points - column_means(points)
        squares = squared_distances(points, points)
        matrices = from_logs(kernel.log_profile(squares))
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(points, matrices * _slope(kernel, squares))
        return matrices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        points, slopes = ctx.saved_tensors
        pulls = slopes * gradient  # Both are symmetric.
        return 4 * (pulls.sum(-1, keepdim=True) * points - pulls @ points), None


def _slope(kernel: Kernel, squares: Tensor) -> Any:
    if kernel.slope is not None:
        return kernel.slope(squares)
    with torch.enable_grad():
        apart = squares.masked_fill(squares == 0, 1).requires_grad_()
        return torch.autograd.grad(kernel.log_profile(apart).sum(), apart)[0] * (squares > 0)


class _Terms(torch.autograd.Function):
    """For A = K + diag(noise): y′A⁻¹y (C,) and log det A, over all patches, with any b integrated out."""

    @staticmethod
    def forward(
        ctx: Any, grams: Tensor, noise: Tensor, values: Tensor, intercept: bool
    ) -> tuple[Tensor, Tensor]:
        matrices = grams.clone()
        matrices.diagonal(0, -2, -1).add_(noise)
        factor, failed = torch.linalg.cholesky_ex(matrices)
        log_determinant = 2 * factor.diagonal(0, -2, -1).log().sum().masked_fill(failed.any(), torch.nan)
        solved = torch.cholesky_solve(torch.nn.functional.pad(values, (0, 1), value=1), factor)
        alpha, of_ones = solved[..., :-1], solved[..., -1:]
        if intercept:
            mass = of_ones.sum(-2, keepdim=True)
            of_ones, log_determinant = of_ones / mass.sqrt(), log_determinant + mass.log().sum()
            alpha = alpha - of_ones * (of_ones.mT @ values)
        ctx.save_for_backward(factor, alpha, of_ones * intercept)
        return (alpha * values).sum((0, 1)), log_determinant

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_squares: Tensor, to_log_determinant: Tensor) -> tuple[Tensor | None, ...]:
        factor, alpha, of_ones = ctx.saved_tensors
        scaled = torch.cat([alpha * to_squares, of_ones * to_log_determinant], -1)
        gradient = torch.cholesky_inverse(factor).mT.mul_(to_log_determinant)
        gradient.baddbmm_(scaled, torch.cat([alpha, of_ones], -1).mT, alpha=-1)
        return gradient, gradient.diagonal(0, -2, -1), 2 * scaled[..., :-1], None
