"""What a solver is given, and what it gives back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from torchkreg.reduction import Support
from torchkreg.solvers.implicit import Inverse, implicit
from torchkreg.solvers.operator import KernelOperator, across, kernel_sum, matrix

# Stands in for a weight of 0. The row then moves no prediction, yet needs no case of its own.
LEAST_WEIGHT = 1e-60


@dataclass(frozen=True)
class Limits:
    """`tolerance` bounds the relative error. `max_rank` bounds the centres, or a factor's columns."""

    tolerance: float = 1e-6
    max_rank: int | None = None
    max_iterations: int = 1000


@dataclass(frozen=True)
class Report:
    """How a model was solved.

    Attributes:
        solver: "exact", "low_rank", "cg" or "nystrom".
        exact: Whether the coefficients and `leave_one_out` are exact up to rounding.
        leave_one_out: What `leave_one_out` computes: "exact", "low-rank", "10-fold" or "nystrom".
        rank: That of the factor or the preconditioner, or the number of centres.
        kernel_error: trace(W (K − its approximation)) / penalty, measured on every row. It bounds the
            error that the approximation puts in the fitted values, relative to the residuals' norm.
        residual: ‖y − (K + λ/W) α − b‖ / ‖y‖ with the true kernel in float64, weighted, for the worst target.
        iterations: Passes over all pairs.
    """

    solver: str
    exact: bool
    leave_one_out: str
    rank: int | None = None
    kernel_error: float | None = None
    residual: float | None = None
    iterations: int | None = None


class Solution(NamedTuple):
    """f = Σ_j K(·, centre_j) coefficients[j] + coefficients[−1]. Without `centres` (k,), every row is one."""

    coefficients: Tensor  # (k + 1, C)
    centres: Tensor | None
    report: Report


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
        return len(self.values)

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
        return self.operator.inner(self.weights.detach()[:, None], self.values.detach()) / self.total_weight

    def take(self, rows: Tensor) -> Self:
        old = self.operator
        operator = KernelOperator(old.points[rows], old.bandwidth, old.kernel, old.loop)
        groups = None if self.groups is None else self.groups[rows]
        return replace(
            self, operator=operator, values=self.values[rows], weights=self.weights[rows], groups=groups
        )

    def present(self) -> Tensor:
        """The rows whose weight is not a stand-in for 0."""
        return (self.weights > LEAST_WEIGHT).nonzero()[:, 0]

    def at(self, bandwidth: float) -> Self:
        old = self.operator
        value = old.bandwidth.new_full((), bandwidth)
        return replace(self, operator=KernelOperator(old.points, value, old.kernel, old.loop))


class Block(NamedTuple):
    """For P penalties and some `rows` (k,): y − f, and y − its left-out prediction, each (P, k, C).

    A sweep that holds some rows out has only one of the two for each row.
    """

    rows: Tensor
    residuals: Tensor | None
    left_out: Tensor | None


class Sweep(Protocol):
    """Fits at many penalties (P,), from work that they share."""

    def blocks(self, penalties: Tensor) -> Iterator[Block]: ...

    def degrees_of_freedom(self, penalties: Tensor) -> Tensor: ...


class Solver:
    """A method for one problem. It is built for a `penalty`, and also serves any larger one."""

    name: ClassVar[str]
    leave_one_out: ClassVar[str]
    centres: Tensor | None = None  # The rows that get a coefficient, if not all.

    def __init__(self, problem: Problem, penalty: float) -> None:
        self.problem, self.penalty = problem, penalty

    def solve(self) -> Solution:
        """The fit, without a graph."""
        raise NotImplementedError

    def left_out(self, penalty: Tensor) -> Tensor:
        """Each row's prediction (n, C) without its group. Differentiable, in the `penalty` too."""
        raise NotImplementedError

    def sweep(self) -> Sweep:
        raise NotImplementedError

    def inverse(self, load: Tensor) -> Tensor:
        """The solution of the system behind `solve` for another right-hand side (k + 1, C)."""
        raise NotImplementedError

    def equivalent_weights(self, query: Tensor) -> Tensor:
        """The L (m, n) for which the fit at `query` (m, D) is L y."""
        problem, operator = self.problem, self.problem.operator
        centres = operator.points if self.centres is None else operator.points[self.centres]
        columns = matrix(centres, query, operator.bandwidth, operator.kernel)
        solution = self.inverse(torch.nn.functional.pad(columns, (0, 0, 0, 1), value=1))
        if self.centres is None:
            return solution[:-1].mT
        spread = evaluate(operator, operator.points, centres, solution[:-1]) + solution[-1:]
        return spread.mT * problem.weights / self.penalty


def bordered(
    inverse: Inverse, load: Tensor, intercept: bool, operator: KernelOperator | None = None
) -> Tensor:
    """Solve A α + b = load[:−1] with Σ α = load[−1], as [α; b] (..., n + 1, C), given A⁻¹."""
    top, bottom = load[..., :-1, :], load[..., -1:, :]
    if not intercept:
        solved = inverse(top)
        return torch.cat([solved, torch.zeros_like(solved[..., :1, :])], -2)
    solved = inverse(torch.nn.functional.pad(top, (0, 1), value=1))
    sums = solved.sum(-2, keepdim=True)
    sums = sums if operator is None else operator.total(sums)
    offset = (sums[..., :-1] - bottom) / sums[..., -1:]
    return torch.cat([solved[..., :-1] - solved[..., -1:] * offset, offset], -2)


def as_load(values: Tensor) -> Tensor:
    """The right-hand side (..., n + 1, C) of the fit to `values` (..., n, C)."""
    return torch.nn.functional.pad(values, (0, 0, 0, 1))


def fit_rows(problem: Problem, inverse: Inverse) -> Tensor:
    """[α; b] with a coefficient for every row, from the `inverse` of the bordered system."""
    coefficients = inverse(as_load(problem.values - problem.origin))
    coefficients[..., -1:, :] += problem.origin
    return coefficients


def evaluate(operator: KernelOperator, query: Tensor, centres: Tensor, alpha: Tensor) -> Tensor:
    """K(query, centres) α for a batch `alpha` (..., k, C), differentiable."""

    def product(vectors: Tensor) -> Tensor:
        support = Support(centres, vectors, loop=operator.loop)
        return kernel_sum(query, support, operator.bandwidth, operator.kernel)

    return across(product, alpha)


def with_gradient(
    problem: Problem, noise: Tensor, coefficients: Tensor, centres: Tensor | None, inverse: Inverse
) -> Tensor:
    """Known `coefficients`, as a differentiable function of the problem and of `noise` (..., n) = λ / w."""
    kernel, loop = problem.operator.kernel, problem.operator.loop

    def residual(
        solution: Tensor, values: Tensor, points: Tensor, bandwidth: Tensor, noise: Tensor
    ) -> Tensor:
        product = partial(evaluate, KernelOperator(points, bandwidth, kernel, loop))
        alpha, offset = solution[..., :-1, :], solution[..., -1:, :]
        if centres is None:
            top = values - offset - product(points, points, alpha) - noise * alpha
            return torch.cat([top, -alpha.sum(-2, keepdim=True)], -2)
        chosen = points[centres]
        pull = (values - offset - product(points, chosen, alpha)) / noise
        top = product(chosen, points, pull) - product(chosen, chosen, alpha)
        return torch.cat([top, pull.sum(-2, keepdim=True)], -2)

    tensors = problem.operator.points, problem.operator.bandwidth, noise[..., None]
    return implicit(coefficients, inverse, residual, problem.values, *tensors)
