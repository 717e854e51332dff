"""The solver for full rank beyond memory: conjugate gradients on the reduction."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from torchkreg.core.errors import ConvergenceError
from torchkreg.core.sampling import seeded
from torchkreg.solvers import pivoting
from torchkreg.solvers.base import Block, Solution, Solver, Sweep
from torchkreg.solvers.krylov import Outcome, Systems
from torchkreg.solvers.pivoting import Factor, pivoted_cholesky
from torchkreg.solvers.problem import (
    LEAST_WEIGHT,
    Limits,
    Problem,
    as_right_hand_side,
    bordered,
    fit_rows,
    with_gradient,
)

FOLDS = 10
HELD_OUT_FOLDS = 5  # A sweep scores one of this many.
FACTOR_ELEMENTS = {"cpu": 10**8, "cuda": 10**9}  # The default preconditioner's largest size.
RANK_PER_ROOT = 8  # At this rank over √n, making the preconditioner costs about as much as iterating.
# Iterations grow as the root of the factor's mean error over the penalty. Past this ratio, they cost more
# than a factor of five times the rank.
HARD = 15
PENALTIES_AT_ONCE, BAND = 16, 20


def largest_rank(rows: int, device: torch.device) -> int:
    return FACTOR_ELEMENTS.get(device.type, FACTOR_ELEMENTS["cuda"]) // rows


def folds(problem: Problem, count: int) -> Tensor:
    """A repeatable fold (n,) for each row. Groups stay whole, and are dealt out evenly."""
    ids = torch.arange(len(problem), device=problem.device) if problem.groups is None else problem.groups
    names, ids = ids.unique(return_inverse=True)
    keys = torch.rand(len(names), generator=seeded(), device="cpu").to(ids.device)
    return (keys.argsort().argsort() % count)[ids]


class ConjugateGradients(Solver):
    """n² operations for each iteration, and n · rank numbers for the preconditioner.

    Exact leave-one-out would take a solve for each row, so tenfold cross-validation stands in for it.
    """

    name, leave_one_out = "cg", f"{FOLDS}-fold"
    runs_on_shards = replaceable = holds_out = True
    polishes = False  # Whether to go on past the tolerance, in float64.

    def __init__(self, problem: Problem, penalty: float, factor: Factor | None = None) -> None:
        super().__init__(problem, penalty)
        self._given = factor

    @classmethod
    def require_room(cls, rows: int, limits: Limits, device: torch.device, sweeps: bool = False) -> None:
        pivoting.require_room(rows, min(rows, limits.max_rank or 0), device)

    @cached_property
    def factor(self) -> Factor:
        problem, given, n = self.problem, self._given, self.problem.size
        balanced = int(RANK_PER_ROOT * n**0.5)
        rank = problem.limits.max_rank or max(16, min(largest_rank(n, problem.device), balanced))
        if given is None or not (given.converged or len(given.rows) >= rank):
            given = pivoted_cholesky(problem.operator, problem.weights, self.penalty, min(n, rank))
        most = problem.limits.max_rank or min(largest_rank(n, problem.device), 5 * balanced, n // 2)
        if given.converged or given.error <= HARD * n * self.penalty or most < 1.5 * len(given.rows):
            return given
        self._given = given = None  # Its memory is needed.
        return pivoted_cholesky(problem.operator, problem.weights, n * self.penalty, most)

    @cached_property
    def _system(self) -> Systems:
        return Systems(self.problem.operator, self.factor, self.problem.weights.detach() / self.penalty)

    def _inverse(self, systems: Systems, outcomes: list[Outcome]) -> Callable[[Tensor], Tensor]:
        """The bordered inverse for each of the systems. Failing to converge is an error."""
        problem, limits = self.problem, self.problem.limits

        def inverse(right_hand_side: Tensor) -> Tensor:
            outcome = systems.solve(right_hand_side, limits, self.polishes)
            outcomes[:] = [outcome]
            if not outcome.converged.all():
                raise ConvergenceError(
                    "conjugate gradients stopped at a relative residual of "
                    f"{outcome.residuals.max():.3g} after {outcome.passes} iterations, short of the "
                    f"tolerance {limits.tolerance:.3g}. Raise the penalty, max_rank or max_iterations"
                )
            return outcome.solution

        return lambda right_hand_side: bordered(inverse, right_hand_side, problem.intercept, problem.operator)

    def inverse(self, right_hand_side: Tensor) -> Tensor:
        return self._inverse(self._system, [])(right_hand_side)[0]

    def solve(self) -> Solution:
        problem, outcomes = self.problem, list[Outcome]()
        coefficients = fit_rows(problem, self._inverse(self._system, outcomes))[0]
        residuals, root = outcomes[0].residuals_of_columns[0], problem.weights.sqrt()[:, None]
        if problem.intercept:  # α combines the solutions for y and for 1, and so does its residual.
            residuals = residuals[:, :-1] - residuals[:, -1:] * (coefficients[-1:] - problem.origin)
        top, bottom = (
            problem.operator.inner(root * v, root * v) for v in (residuals, problem.values - problem.origin)
        )
        residual = (top / bottom.clamp_min(1e-300)).max().sqrt().item()
        report = self.report(rank=len(self.factor.rows), residual=residual, iterations=outcomes[0].passes)
        return Solution(coefficients, None, report)

    def left_out(self, penalty: Tensor) -> Tensor:
        problem, operator, fold = self.problem, self.problem.operator, folds(self.problem, FOLDS)
        held = fold == fold.unique()[:, None]
        noise = penalty / problem.weights.masked_fill(held, LEAST_WEIGHT)
        with torch.no_grad():
            inverse = self._inverse(
                Systems(operator, self.factor, problem.weights / penalty, absent=held), []
            )
            coefficients = fit_rows(problem, inverse)
        coefficients = with_gradient(problem, noise, coefficients, None, inverse)
        result = torch.empty_like(problem.values)
        for rows, fit in zip(held, coefficients, strict=True):
            result[rows] = operator.evaluate(operator.points[rows], operator.points, fit[:-1]) + fit[-1:]
        return result

    def sweep(self) -> Sweep:
        return HeldOutSweep(self.problem, self.factor)


class HeldOutSweep:
    """Fits to four fifths of the groups, scored on the rest. A penalty that does not converge gives NaN.

    The degrees of freedom are Hutchinson's estimate from one random probe, scaled up to all the rows.
    """

    def __init__(self, problem: Problem, factor: Factor) -> None:
        self.problem, self.factor, self.held = problem, factor, folds(problem, HELD_OUT_FOLDS) == 0
        self._freedom: dict[float, float] = {}

    def blocks(self, penalties: Tensor) -> Iterator[Block]:
        problem, held = self.problem, self.held
        # Increasing penalties share a preconditioner for as long as they stay near one another.
        bands = ((penalties / penalties[0]).log() / math.log(BAND)).floor().unique(return_counts=True)[1]
        parts = [
            self._residuals(some)
            for band in penalties.split(bands.tolist())
            for some in band.split(PENALTIES_AT_ONCE)
        ]
        residuals, rows = torch.cat(parts), torch.arange(len(problem), device=problem.device)
        yield Block(rows[~held], residuals[:, ~held], None)
        yield Block(rows[held], None, residuals[:, held])

    def _residuals(self, penalties: Tensor) -> Tensor:
        problem, operator, training = self.problem, self.problem.operator, ~self.held
        weights, middle = problem.weights.masked_fill(self.held, LEAST_WEIGHT), penalties.log().mean().exp()
        systems = Systems(operator, self.factor, weights / middle, middle / penalties)
        signs = torch.randint(2, (len(problem), 1), generator=seeded(), device="cpu")
        probe = (2 * signs.to(problem.device) - 1) * (training / problem.weights.sqrt())[:, None]

        def inverse(right_hand_side: Tensor) -> Tensor:
            outcome = systems.solve(right_hand_side, problem.limits)
            return outcome.solution.masked_fill(~outcome.converged[:, None, None], torch.nan)

        values = torch.cat([problem.values - problem.origin, probe], 1)
        fits = bordered(inverse, as_right_hand_side(values), problem.intercept, operator)
        residuals = fits[:, :-1] * (penalties[:, None] / weights)[..., None]
        held = operator.evaluate(operator.points[self.held], operator.points, fits[:, :-1].nan_to_num())
        residuals[:, self.held] = values[self.held] - held - fits[:, -1:]
        unexplained = residuals[..., -1] @ (probe[:, 0] * weights) / training.sum()
        self._freedom.update(
            zip(penalties.tolist(), (len(problem) * (1 - unexplained)).tolist(), strict=True)
        )
        return residuals[..., :-1]

    def degrees_of_freedom(self, penalties: Tensor) -> Tensor:
        """For penalties that `blocks` has been given."""
        return penalties.new_tensor([self._freedom[penalty] for penalty in penalties.tolist()])
