"""Choose a solver from the sizes and the measured rank."""

from torchkreg.core.sampling import shuffled
from torchkreg.solvers import exact, memory
from torchkreg.solvers.averaged import Averaged
from torchkreg.solvers.base import Gathered, Solver
from torchkreg.solvers.conjugate_gradients import ConjugateGradients, largest_rank
from torchkreg.solvers.low_rank import DEFAULT_RANK, LowRank
from torchkreg.solvers.nystrom import Nystrom
from torchkreg.solvers.pivoting import pivoted_cholesky
from torchkreg.solvers.problem import Problem
from torchkreg.solvers.sizes import SIZES, Sizes, sizes_for

__all__ = ["SIZES", "SOLVERS", "Sizes", "choose", "needs_centres", "sizes_for"]

SOLVERS: dict[str, type[Solver]] = {
    solver.name: solver for solver in (exact.Exact, LowRank, ConjugateGradients, Nystrom, Averaged)
}
PROBE_ROWS, FEW_COLUMNS, NEGLIGIBLE = 512, 4, 1e-9
# A pass costs each pair its columns of points and of values, and this many more operations for the kernel.
# Forty passes and a Cholesky factor then cost the same at `Sizes.exact` rows when a pair costs EVEN.
KERNEL_COST, EVEN = 20, 80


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


def suits_exact(problem: Problem, tuning: bool) -> bool:
    """Whether the exact solver is affordable with gradients, or at least quicker than iterating."""
    n, operator = problem.size, problem.operator
    most = sizes_for(problem.device).exact // (2 if tuning else 1)
    matrices = memory.capacity(problem.device) / 2 / (8 * n * n)
    pair = KERNEL_COST + operator.points.shape[1] + problem.values.shape[1]
    affordable = n <= most and matrices >= exact.GRAPH_MATRICES
    quicker = not tuning and n <= most * pair / EVEN and matrices >= 2 * exact.SOLVE_MATRICES
    return operator.ranks.size == 1 and (affordable or quicker)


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
        nystrom = Nystrom(problem, penalty)
        return nystrom if nystrom.harmless else Averaged(problem, penalty)
    if n > sizes.low_rank:
        nystrom = Nystrom(problem, penalty, patience=1 / 4)
        return nystrom if nystrom.converged else ConjugateGradients(problem, penalty)
    dense = suits_exact(problem, tuning)
    limit = problem.limits.max_rank or min(DEFAULT_RANK, largest_rank(n, problem.device))
    limit, goal = min(limit, n // (2 if tuning else 3)), problem.limits.tolerance * penalty
    factor = pivoted_cholesky(problem.operator, problem.weights, goal, limit, 1 / 8 if dense else 1 / 4)
    # A penalty so small that rounding stops the factor short of the goal is the exact solver's, if it fits.
    if factor.converged and (factor.error <= goal or tuning or not dense):
        return LowRank(problem, penalty, factor)
    if dense:
        return exact.Exact(problem, penalty)
    return ConjugateGradients(problem, penalty, factor)
