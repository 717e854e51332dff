"""The solver for kernel matrices of low numerical rank, as those of low-dimensional data are."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchkreg.core.errors import ConvergenceError
from torchkreg.solvers import memory, pivoting
from torchkreg.solvers.base import Report, Sweep
from torchkreg.solvers.conjugate_gradients import ConjugateGradients
from torchkreg.solvers.features import Features
from torchkreg.solvers.pivoting import Factor, pivoted_cholesky
from torchkreg.solvers.problem import Limits, Problem

DEFAULT_RANK = 2**12


class LowRank(ConjugateGradients):
    """n · r² operations for a factor whose error, measured on every row, is within the tolerance.

    The factor answers for leave-one-out and the path. It says little of points away from the support,
    so the coefficients are finished against the true kernel, in two or three passes over all pairs.
    """

    name, leave_one_out = "low_rank", "low-rank"
    holds_out, polishes = False, True

    def __init__(self, problem: Problem, penalty: float, factor: Factor | None = None) -> None:
        limits = problem.limits
        if factor is None:
            rank = min(problem.size, limits.max_rank or DEFAULT_RANK)
            factor = pivoted_cholesky(problem.operator, problem.weights, limits.tolerance * penalty, rank)
        if not factor.converged:
            raise ConvergenceError(
                f"at rank {len(factor.rows):,} the kernel's error is still {factor.error / penalty:.3g} of "
                f"the penalty, short of the tolerance {limits.tolerance:.3g}. Raise max_rank, or leave "
                "solver as None"
            )
        super().__init__(problem, penalty, factor)

    @classmethod
    def require_room(cls, rows: int, limits: Limits, device: torch.device, sweeps: bool = False) -> None:
        pivoting.require_room(rows, min(rows, limits.max_rank or DEFAULT_RANK), device)

    @cached_property
    def features(self) -> Features:
        return Features(self.problem, self.factor)

    def report(self, **measured: Any) -> Report:
        return super().report(**measured, kernel_error=self.factor.error / self.penalty)

    def left_out(self, penalty: Tensor) -> Tensor:
        return self.features.left_out(penalty)

    def sweep(self) -> Sweep:
        job = f"a path of rank {len(self.factor.rows):,} on {len(self.problem):,} rows"
        memory.require(self.factor.rows.numel(), self.problem.device, job, "use the solver 'nystrom'")
        return self.features.spectrum()
