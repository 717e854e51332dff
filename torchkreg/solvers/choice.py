"""Choose a solver from the number of rows and the measured rank."""

from typing import NamedTuple

import torch

from torchkreg.core.sampling import shuffled
from torchkreg.solvers import exact, memory
from torchkreg.solvers.base import Gathered, Solver
from torchkreg.solvers.conjugate_gradients import ConjugateGradients, largest_rank
from torchkreg.solvers.low_rank import DEFAULT_RANK, LowRank
from torchkreg.solvers.nystrom import Nystrom
from torchkreg.solvers.pivoting import pivoted_cholesky
from torchkreg.solvers.problem import Problem

SOLVERS: dict[str, type[Solver]] = {
    solver.name: solver for solver in (exact.Exact, LowRank, ConjugateGradients, Nystrom)
}
PROBE_ROWS, FEW_COLUMNS, NEGLIGIBLE = 512, 4, 1e-9


class Sizes(NamedTuple):
    """The most rows for each choice."""

    small: int  # Exact, without measuring the rank.
    exact: int
    low_rank: int
    cg: int


SIZES = {"cpu": Sizes(1024, 10_000, 2**15, 2**17), "cuda": Sizes(4096, 2**15, 2**18, 2**20)}


def sizes_for(device: torch.device) -> Sizes:
    return SIZES.get(device.type, SIZES["cuda"])


def needs_centres(problem: Problem) -> bool:
    """Whether passes over all pairs cost too much, even though they skip the distant ones."""
    n, most, operator = problem.size, sizes_for(problem.device).cg, problem.operator
    if n <= most:
        return False
    sample = shuffled(n, "cpu")[: 2 * PROBE_ROWS].to(problem.device)
    points = operator.ranks.take(operator.points.detach(), sample)
    entries = operator.block(points[::2], points[1::2]).detach()
    # Skipping goes by whole blocks, and only helps in few dimensions, where it leaves a few times too many.
    return points.shape[1] > FEW_COLUMNS or 3 * (entries > NEGLIGIBLE).double().mean().item() * n**2 > most**2


def choose(problem: Problem, penalty: float, name: str | None = None, tuning: bool = False) -> Solver:
    """The solver called `name`, or else the quickest of the most accurate ones that `problem` can afford.

    `tuning` repeats an eigendecomposition, so it leaves the exact solver sooner.
    """
    n, sizes, sharded = problem.size, sizes_for(problem.device), problem.operator.ranks.size > 1
    if name is not None or n <= sizes.small // (4 if tuning else 1):
        solver = exact.Exact if name is None else SOLVERS[name]
        return (
            Gathered(problem, penalty, solver)
            if sharded and not solver.runs_on_shards
            else solver(problem, penalty)
        )
    if needs_centres(problem):
        return Nystrom(problem, penalty)
    if n > sizes.low_rank:
        nystrom = Nystrom(problem, penalty, patience=1 / 4)
        return nystrom if nystrom.converged else ConjugateGradients(problem, penalty)
    dense = not sharded and n <= sizes.exact // (2 if tuning else 1)
    dense = dense and 8 * exact.GRAPH_MATRICES * n * n <= memory.capacity(problem.device) / 2
    limit = problem.limits.max_rank or min(DEFAULT_RANK, largest_rank(n, problem.device))
    limit, goal = min(limit, n // (2 if tuning else 3)), problem.limits.tolerance * penalty
    factor = pivoted_cholesky(problem.operator, problem.weights, goal, limit, 1 / 8 if dense else 1 / 4)
    # A penalty so small that rounding stops the factor short of the goal is the exact solver's, if it fits.
    if factor.converged and (factor.error <= goal or tuning or not dense):
        return LowRank(problem, penalty, factor)
    if dense:
        return exact.Exact(problem, penalty)
    return ConjugateGradients(problem, penalty, factor)
