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
from torchkreg.solvers.krylov import Outcome, Solvable, Systems
from torchkreg.solvers.pivoting import Factor, pivoted_cholesky
from torchkreg.solvers.preconditioner import WIDTH, needs_patches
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
FACTOR_ELEMENTS = {"cpu": 10**8, "cuda": 10**9}  # The most float64 numbers in each default factor.
# A rank of c √n costs a fixed number of passes. At the balanced rank, as many as iterating does.
FIRST_RANK, BALANCED_RANK, LAST_RANK = 3, 8, 40
# Patches of √n rows cost about ten passes. In fewer dimensions than this, smaller ones screen as well.
PATCH_COLUMNS = 8
# Iterations grow as the root of the factor's mean error over the penalty. Past this ratio, they cost more
# than twice the rank does. Beside patches, doubling must also divide the error by STEEP.
HARD, STEEP = 15, 3
HARDEST = 300  # At this ratio a Gaussian takes about a hundred iterations.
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
    """n² operations for each iteration, and about n √n numbers for the preconditioner.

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
    def _preconditioning(self) -> tuple[Factor, bool]:
        """The factor, whose rank doubles for as long as that pays, and whether it needs patches too."""
        problem, factor, n, penalty = self.problem, self._given, self.problem.size, self.penalty
        operator, weights, asked = problem.operator, problem.weights.detach(), problem.limits.max_rank
        most = min(n, asked or max(16, min(largest_rank(n, problem.device), int(LAST_RANK * n**0.5), n // 2)))
        rank = most if asked else min(most, int(FIRST_RANK * n**0.5))
        self._given = None  # Its memory may be needed.
        if factor is None or not (factor.converged or len(factor.rows) >= rank):
            factor = pivoted_cholesky(operator, weights, penalty, rank, begun=factor)
        local = not factor.converged and needs_patches(operator, factor, weights / penalty)
        # On shards, patches miss the neighbours that other ranks hold, so the factor still has to grow.
        covered = local and operator.screens and operator.ranks.size == 1
        while not factor.converged:
            rank, hard = len(factor.rows), factor.error > HARD * n * penalty
            if covered:
                gained = operator.total(factor.rows[rank // 2 :].square().sum(0) @ weights).item()
                hard = hard and gained > (STEEP - 1) * factor.error
            wanted = min(most, max(2 * rank * hard, 0 if covered else int(BALANCED_RANK * n**0.5)))
            if wanted < 1.1 * rank:
                break
            factor = pivoted_cholesky(operator, weights, penalty, wanted, begun=factor)
        return factor, local and not factor.converged

    @property
    def factor(self) -> Factor:
        return self._preconditioning[0]

    def workable_penalty(self) -> float:
        problem = self.problem
        if problem.operator.screens:
            return self.penalty
        return max(self.penalty, self.factor.error / (HARDEST * problem.size))

    def systems(
        self, precision: Tensor, scales: Tensor | None = None, absent: Tensor | None = None
    ) -> Solvable:
        problem, (factor, local) = self.problem, self._preconditioning
        room = 2 * largest_rank(len(problem) * (1 if absent is None else len(absent)), problem.device)
        wanted = problem.size**0.5 * min(1, problem.operator.points.shape[1] / PATCH_COLUMNS)
        patch = max(1, min(int(wanted), room // WIDTH)) if local else 0
        return Systems(problem.operator, factor, patch, precision, scales, absent)

    @cached_property
    def _system(self) -> Solvable:
        return self.systems(self.problem.weights.detach() / self.penalty)

    def _inverse(self, systems: Solvable, outcomes: list[Outcome]) -> Callable[[Tensor], Tensor]:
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
            inverse = self._inverse(self.systems(problem.weights / penalty, absent=held), [])
            coefficients = fit_rows(problem, inverse)
        coefficients = with_gradient(problem, noise, coefficients, None, inverse)
        result = torch.empty_like(problem.values)
        for rows, fit in zip(held, coefficients, strict=True):
            result[rows] = operator.evaluate(operator.points[rows], operator.points, fit[:-1]) + fit[-1:]
        return result

    def sweep(self) -> Sweep:
        return HeldOutSweep(self)


class HeldOutSweep:
    """Fits to four fifths of the groups, scored on the rest. A penalty that does not converge gives NaN.

    The degrees of freedom are Hutchinson's estimate from one random probe, scaled up to all the rows.
    """

    def __init__(self, solver: ConjugateGradients) -> None:
        self.problem, self.systems = solver.problem, solver.systems
        self.held = folds(self.problem, HELD_OUT_FOLDS) == 0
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
        systems = self.systems(weights / middle, middle / penalties)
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
