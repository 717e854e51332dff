"""The solver for any number of rows: a fit to all of them, by functions centred on a few."""

from functools import cached_property

import torch
from torch import Tensor

from torchkreg.solvers import memory
from torchkreg.solvers.exact import Dense
from torchkreg.solvers.features import Features
from torchkreg.solvers.pivoting import pivoted_cholesky
from torchkreg.solvers.problem import Problem, Report, Solution, Solver
from torchkreg.solvers.spectrum import Spectrum

CENTRES = {"cpu": 2**11, "cuda": 2**13}  # The default limit.
SAMPLE_ROWS = 2**14  # Centres are pivots among at least this many rows.
SLACK = 1e3  # Rows outside the sample are fitted less well, so the full tolerance on it would buy nothing.
ADEQUATE = 0.1  # Centres with this kernel error are preferred to conjugate gradients.


class Nystrom(Solver):
    """n · r² operations and r² numbers, for r centres. Rows stream past a tile at a time.

    Centres are added until they span the kernel on a sample of rows, or reach `max_rank`. Leave-one-out is
    that of this model, with its centres held fixed.
    """

    name, leave_one_out = "nystrom", "nystrom"

    def __init__(self, problem: Problem, penalty: float, patience: float = 1.0) -> None:
        super().__init__(problem, penalty)
        device, limits, present = problem.device, problem.limits, problem.present()
        rank = min(len(present), limits.max_rank or CENTRES.get(device.type, CENTRES["cuda"]))
        size = min(len(present), max(SAMPLE_ROWS, 4 * rank))
        memory.require(rank * (size + 6 * rank), device, f"a fit with {rank:,} centres", "lower max_rank")
        sample = shuffled(present)[:size]
        part = problem.take(sample)
        scaled = penalty * part.total_weight / problem.total_weight
        factor = pivoted_cholesky(
            part.operator, part.weights, SLACK * limits.tolerance * scaled, rank, patience
        )
        self.features = Features(problem, factor, sample)
        self.converged = factor.converged or factor.error <= ADEQUATE * scaled
        self.centres = self.features.centres

    @cached_property
    def _system(self) -> Dense:
        return Dense(self.features.system(self.features.known_moments[0], self.penalty), True)

    def _coefficients(self, projected: Tensor) -> Tensor:
        features, solution = self.features, self._system(projected)
        alpha = torch.linalg.solve_triangular(features.triangle.mT, solution[: features.rank], upper=True)
        return torch.cat([alpha, solution[-1:] * self.problem.intercept])

    def inverse(self, load: Tensor) -> Tensor:
        whitened = torch.cat([self.features.whiten(load[:-1]), load[-1:][: self.problem.intercept]])
        return self.penalty * self._coefficients(whitened)

    def solve(self) -> Solution:
        problem, rank, (square, projected) = self.problem, self.features.rank, self.features.known_moments
        coefficients = self._coefficients(projected)
        coefficients[-1:] += problem.origin
        peak = problem.operator.kernel.log_profile(square.new_zeros(())).exp()
        error = (peak * problem.total_weight - square.diagonal()[:rank].sum()).clamp_min(0).item()
        report = Report(self.name, False, self.leave_one_out, rank, error / self.penalty)
        return Solution(coefficients, self.centres, report)

    def left_out(self, penalty: Tensor) -> Tensor:
        return self.features.left_out(penalty)

    def sweep(self) -> Spectrum:
        return self.features.spectrum()


def shuffled(rows: Tensor) -> Tensor:
    """The same order on every call and device, whatever the global seed."""
    return rows[
        torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu").to(rows.device)
    ]
