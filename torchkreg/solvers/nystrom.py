"""The solver for any number of rows: a fit to all of them, by functions centred on a few."""

from functools import cached_property

import torch
from torch import Tensor

from torchkreg.core.sampling import shuffled
from torchkreg.solvers import memory
from torchkreg.solvers.base import Solution, Solver, Sweep
from torchkreg.solvers.exact import Dense
from torchkreg.solvers.features import Features
from torchkreg.solvers.pivoting import pivoted_cholesky
from torchkreg.solvers.problem import Limits, Problem

CENTRES = {"cpu": 2**11, "cuda": 2**13}  # The default limit.
SAMPLE_ROWS = 2**14  # Centres are pivots among at least this many rows.
SLACK = 1e3  # Rows outside the sample are fitted less well, so the full tolerance on it would buy nothing.
ADEQUATE = 0.1  # Centres with this kernel error are preferred to conjugate gradients.
# The kernel's mean error over the penalty is about what the centres add to the squared error, over the
# noise's variance. Up to this, they are preferred to an average of parts.
HARMLESS = 0.01


def _rank_and_sample(rows: int, limits: Limits, device: torch.device) -> tuple[int, int]:
    rank = min(rows, limits.max_rank or CENTRES.get(device.type, CENTRES["cuda"]))
    return rank, min(rows, max(SAMPLE_ROWS, 4 * rank))


class Nystrom(Solver):
    """n · r² operations and r² numbers, for r centres. Rows stream past a tile at a time.

    Centres are added until they span the kernel on a sample of rows, or reach `max_rank`. Leave-one-out is
    that of this model, with its centres held fixed.
    """

    name, leave_one_out = "nystrom", "nystrom"
    runs_on_shards = streams = True

    def __init__(self, problem: Problem, penalty: float, patience: float = 1.0) -> None:
        super().__init__(problem, penalty)
        limits = problem.limits
        self.require_room(problem.size, limits, problem.device)
        rank, size = _rank_and_sample(problem.size, limits, problem.device)
        sample = shuffled(problem.size, "cpu")[:size].to(problem.device)
        part = problem.take(sample)
        scaled = penalty * part.total_weight / problem.total_weight
        factor = pivoted_cholesky(
            part.operator, part.weights, SLACK * limits.tolerance * scaled, rank, patience
        )
        self.features = Features(problem, factor, sample)
        self.converged = factor.converged or factor.error <= ADEQUATE * scaled
        self.harmless = factor.converged or factor.error <= HARMLESS * size * penalty
        self.centres = self.features.centres

    @classmethod
    def require_room(cls, rows: int, limits: Limits, device: torch.device, sweeps: bool = False) -> None:
        rank, size = _rank_and_sample(rows, limits, device)
        memory.require(rank * (size + 6 * rank), device, f"a fit with {rank:,} centres", "lower max_rank")

    @cached_property
    def _system(self) -> Dense:
        return Dense(self.features.system(self.features.known_moments[0], self.penalty), True)

    def _coefficients(self, projected: Tensor) -> Tensor:
        features, solution = self.features, self._system(projected)
        alpha = torch.linalg.solve_triangular(features.triangle.mT, solution[: features.rank], upper=True)
        return torch.cat([alpha, solution[-1:] * self.problem.intercept])

    def inverse(self, right_hand_side: Tensor) -> Tensor:
        whitened = torch.cat(
            [self.features.whiten(right_hand_side[:-1]), right_hand_side[-1:][: self.problem.intercept]]
        )
        return self.penalty * self._coefficients(whitened)

    def solve(self) -> Solution:
        problem, rank, (square, projected) = self.problem, self.features.rank, self.features.known_moments
        coefficients = self._coefficients(projected)
        coefficients[-1:] += problem.origin
        error = max(
            0.0, problem.operator.diagonal * problem.total_weight - square.diagonal()[:rank].sum().item()
        )
        return Solution(coefficients, self.centres, self.report(rank=rank, kernel_error=error / self.penalty))

    def left_out(self, penalty: Tensor) -> Tensor:
        return self.features.left_out(penalty)

    def sweep(self) -> Sweep:
        return self.features.spectrum()
