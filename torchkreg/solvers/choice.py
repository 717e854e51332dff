"""Choose a solver from the number of rows and the measured rank."""

from typing import NamedTuple

import torch

from torchkreg.solvers import exact, memory
from torchkreg.solvers.conjugate_gradients import FACTOR_ELEMENTS, ConjugateGradients
from torchkreg.solvers.low_rank import DEFAULT_RANK, LowRank
from torchkreg.solvers.nystrom import Nystrom
from torchkreg.solvers.pivoting import pivoted_cholesky
from torchkreg.solvers.problem import Problem, Solver

SOLVERS = {solver.name: solver for solver in (exact.Exact, LowRank, ConjugateGradients, Nystrom)}


class Sizes(NamedTuple):
    """The most rows for each choice."""

    small: int  # Exact, without measuring the rank.
    exact: int
    low_rank: int
    cg: int


SIZES = {"cpu": Sizes(1024, 10_000, 2**15, 2**17), "cuda": Sizes(4096, 2**15, 2**18, 2**20)}


def sizes_for(device: torch.device) -> Sizes:
    return SIZES.get(device.type, SIZES["cuda"])


def choose(problem: Problem, penalty: float, name: str | None = None, sizes: Sizes | None = None) -> Solver:
    """The solver called `name`, or else the quickest of the most accurate ones that `problem` can afford."""
    if name is not None:
        return SOLVERS[name](problem, penalty)
    n, sizes = len(problem), sizes or sizes_for(problem.device)
    if n <= sizes.small:
        return exact.Exact(problem, penalty)
    if n > sizes.low_rank:
        nystrom = Nystrom(problem, penalty)
        return nystrom if nystrom.converged or n > sizes.cg else ConjugateGradients(problem, penalty)
    dense = n <= sizes.exact and memory.fits(exact.SWEEP_MATRICES * n * n, problem.device)
    largest = FACTOR_ELEMENTS.get(problem.device.type, FACTOR_ELEMENTS["cuda"]) // n
    limit, goal = (
        min(n // 3, problem.limits.max_rank or min(DEFAULT_RANK, largest)),
        problem.limits.tolerance * penalty,
    )

    def hopeless(rank: int, share: float) -> bool:
        # The error's logarithm falls ever more slowly, once the pivots have covered the points.
        return rank >= limit // (8 if dense else 2) and share < (rank / limit) ** 1.5

    factor = pivoted_cholesky(problem.operator, problem.weights, goal, limit, hopeless)
    # A penalty so small that rounding stops the factor short of the goal is the exact solver's, if it fits.
    if factor.converged and (factor.error <= goal or not dense):
        return LowRank(problem, penalty, factor)
    return (exact.Exact if dense else ConjugateGradients)(problem, penalty)
