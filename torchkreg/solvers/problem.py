"""A ridge's linear system, and its derivative."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.core.ranks import ONE_PROCESS
from torchkreg.core.statistics import column_means
from torchkreg.solvers.implicit import Inverse, implicit
from torchkreg.solvers.operator import KernelOperator

# Stands in for a weight of 0. The row then moves no prediction, yet needs no case of its own.
LEAST_WEIGHT = 1e-60


@dataclass(frozen=True)
class Limits:
    """`tolerance` bounds the relative error. `max_rank` bounds the centres, or a factor's columns."""

    tolerance: float = 1e-6
    max_rank: int | None = None
    max_iterations: int = 1000


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise Σ w_i ‖y_i − g(x_i) − b‖² + λ ‖g‖², for float64 `values` y (n, C) and positive `weights` (n,).

    `groups` (n,) say what is left out together. Without an `intercept`, b is 0.
    """

    operator: KernelOperator
    values: Tensor
    weights: Tensor
    groups: Tensor | None = None
    intercept: bool = True
    limits: Limits = Limits()

    def __len__(self) -> int:
        """The rows held here."""
        return len(self.values)

    @property
    def size(self) -> int:
        """The rows of all ranks."""
        return sum(self.operator.counts)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @cached_property
    def total_weight(self) -> float:
        return self.operator.total(self.weights.detach().sum()).item()

    @cached_property
    def origin(self) -> Tensor:
        """A constant (1, C) that the intercept absorbs. Taking it out first keeps large offsets harmless."""
        if not self.intercept:
            return self.values.new_zeros(1, self.values.shape[1])
        return self.operator.ranks.broadcast(column_means(self.values, self.weights))

    def take(self, rows: Tensor) -> Self:
        """The problem of some `rows` (k,) of all ranks, which every rank then holds whole."""
        ranks, parts = self.operator.ranks, (self.operator.points, self.values, self.weights)
        points, values, weights = (ranks.take(part, rows) for part in parts)
        groups = None if self.groups is None else ranks.take(self.groups, rows)
        operator = replace(self.operator, points=points, ranks=ONE_PROCESS)
        return replace(self, operator=operator, values=values, weights=weights, groups=groups)

    def at(self, bandwidth: float, kernel: Kernel) -> Self:
        value = self.operator.bandwidth.new_full((), bandwidth)
        return replace(self, operator=replace(self.operator, bandwidth=value, kernel=kernel))


def bordered(
    inverse: Inverse, right_hand_side: Tensor, intercept: bool, operator: KernelOperator | None = None
) -> Tensor:
    """Solve A α + b = r[:−1] with Σ α = r[−1], as [α; b] (..., n + 1, C), given A⁻¹."""
    top, bottom = right_hand_side[..., :-1, :], right_hand_side[..., -1:, :]
    if not intercept:
        solved = inverse(top)
        return torch.cat([solved, torch.zeros_like(solved[..., :1, :])], -2)
    solved = inverse(torch.nn.functional.pad(top, (0, 1), value=1))
    sums = solved.sum(-2, keepdim=True)
    sums = sums if operator is None else operator.total(sums)
    offset = (sums[..., :-1] - bottom) / sums[..., -1:]
    return torch.cat([solved[..., :-1] - solved[..., -1:] * offset, offset], -2)


def as_right_hand_side(values: Tensor) -> Tensor:
    """That (..., n + 1, C) of the fit to `values` (..., n, C)."""
    return torch.nn.functional.pad(values, (0, 0, 0, 1))


def fit_rows(problem: Problem, inverse: Inverse) -> Tensor:
    """[α; b] with a coefficient for every row, from the `inverse` of the bordered system."""
    coefficients = inverse(as_right_hand_side(problem.values - problem.origin))
    coefficients[..., -1:, :] += problem.origin
    return coefficients


def with_gradient(
    problem: Problem, noise: Tensor, coefficients: Tensor, centres: Tensor | None, inverse: Inverse
) -> Tensor:
    """Known `coefficients`, as a differentiable function of the problem and of `noise` (..., n) = λ / w.

    The intercept, and the coefficients of any `centres`, are the same on all ranks. Their gradients add
    up before the solve, and each rank's residual for them is its share of the whole.
    """
    ranks, own = problem.operator.ranks, len(problem) if centres is None else 0

    def shared_inverse(gradient: Tensor) -> Tensor:
        return inverse(torch.cat([gradient[..., :own, :], ranks.total(gradient[..., own:, :])], -2))

    def residual(solution: Tensor, values: Tensor, noise: Tensor, *tensors: Tensor) -> Tensor:
        operator = problem.operator.with_tensors(*tensors)
        alpha, offset = solution[..., :-1, :], solution[..., -1:, :]
        if centres is None:
            top = values - offset - operator.apply(alpha) - noise * alpha
            return torch.cat([top, -alpha.sum(-2, keepdim=True)], -2)
        points, chosen = operator.points, ranks.take(operator.points, centres)
        scaled = (values - offset - operator.evaluate(points, chosen, alpha)) / noise
        top = (
            operator.evaluate(chosen, points, scaled) - operator.evaluate(chosen, chosen, alpha) / ranks.size
        )
        return torch.cat([top, scaled.sum(-2, keepdim=True)], -2)

    tensors = problem.values, noise[..., None], *problem.operator.tensors
    return implicit(coefficients, shared_inverse, residual, *tensors)
