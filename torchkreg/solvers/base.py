"""What a solver supplies, and what it declares that it can do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from torchkreg.solvers.problem import Limits, Problem


@dataclass(frozen=True)
class Report:
    """How a model was solved.

    Attributes:
        solver: Its name: "exact", "low_rank", "cg", "nystrom" or "averaged".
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
    """A method for one problem. It is built for a `penalty`, and also serves any larger one.

    Attributes:
        name: Its key in `SOLVERS`.
        leave_one_out: What `left_out` computes.
        exact: Whether its results are exact up to rounding.
        runs_on_shards: Whether it takes a sharded problem. Otherwise each rank hands it all rows.
        replaceable: Whether it only approaches the exact fit, so that tuning may use any accurate solver.
        holds_out: Whether its sweep scores rows that it holds out, at the cost of a solve for each penalty.
        streams: Whether its sweep passes over all rows again for each batch of penalties.
        centres: The rows that get a coefficient, if not all.
    """

    name: ClassVar[str]
    leave_one_out: ClassVar[str] = "approximate"
    exact: ClassVar[bool] = False
    runs_on_shards: ClassVar[bool] = False
    replaceable: ClassVar[bool] = False
    holds_out: ClassVar[bool] = False
    streams: ClassVar[bool] = False
    centres: Tensor | None = None

    def __init__(self, problem: Problem, penalty: float) -> None:
        self.problem, self.penalty = problem, penalty

    @classmethod
    def require_room(cls, rows: int, limits: Limits, device: torch.device, sweeps: bool = False) -> None:
        """Raise a MemoryError if a fit to `rows`, or with `sweeps` a sweep of them, would not fit."""

    def solve(self) -> Solution:
        """The fit, without a graph."""
        raise NotImplementedError

    def inverse(self, right_hand_side: Tensor) -> Tensor:
        """The solution of the system behind `solve` for another `right_hand_side` (k + 1, C)."""
        raise NotImplementedError

    def left_out(self, penalty: Tensor) -> Tensor:
        """Each row's prediction (n, C) without its group. Differentiable, in the `penalty` too."""
        raise NotImplementedError

    def sweep(self) -> Sweep:
        raise NotImplementedError

    def short_sweep(self) -> Sweep | None:
        """A sweep that is quicker for a few penalties, and good enough to rank them, if there is one."""
        return None

    def workable_penalty(self) -> float:
        """The `penalty`, or a larger one if `solve` would hardly converge at that."""
        return self.penalty

    def report(self, **measured: Any) -> Report:
        return Report(self.name, self.exact, self.leave_one_out, **measured)

    def equivalent_weights(self, query: Tensor) -> Tensor:
        """The L (m, n) for which the fit at `query` (m, D) is L y."""
        problem, operator = self.problem, self.problem.operator
        centres = operator.points if self.centres is None else operator.points[self.centres]
        solution = self.inverse(
            torch.nn.functional.pad(operator.block(centres, query), (0, 0, 0, 1), value=1)
        )
        if self.centres is None:
            return solution[:-1].mT
        fitted = operator.evaluate(operator.points, centres, solution[:-1]) + solution[-1:]
        return fitted.mT * problem.weights / self.penalty


class Gathered(Solver):
    """Runs a solver that needs all rows on a sharded problem: each rank solves it, and keeps its part."""

    def __init__(self, problem: Problem, penalty: float, solver: type[Solver]) -> None:
        super().__init__(problem, penalty)
        self.whole = solver(problem.take(torch.arange(problem.size, device=problem.device)), penalty)
        self.centres = self.whole.centres

    def solve(self) -> Solution:
        solution = self.whole.solve()
        return solution._replace(coefficients=own_part(solution.coefficients, self.centres, self.problem))

    def inverse(self, right_hand_side: Tensor) -> Tensor:
        solution = self.whole.inverse(all_parts(right_hand_side, self.centres, self.problem))
        return own_part(solution, self.centres, self.problem)


def own_part(coefficients: Tensor, centres: Tensor | None, problem: Problem) -> Tensor:
    """This rank's [α; b] from that of all. Coefficients of rows are sharded, and those of centres are not."""
    ranks = problem.operator.ranks
    if centres is not None or ranks.size == 1:
        return coefficients
    return torch.cat([coefficients[ranks.own(problem.operator.counts)], coefficients[-1:]])


def all_parts(coefficients: Tensor, centres: Tensor | None, problem: Problem) -> Tensor:
    """The inverse of `own_part`."""
    ranks = problem.operator.ranks
    if centres is not None or ranks.size == 1:
        return coefficients
    return torch.cat([ranks.gather(coefficients[:-1], problem.operator.counts), coefficients[-1:]])
