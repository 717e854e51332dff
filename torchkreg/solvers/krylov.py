"""Preconditioned conjugate gradients, for a batch of weightings of one kernel matrix."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchkreg.core.krylov import Iteration
from torchkreg.core.progress import progress
from torchkreg.solvers.features import gram
from torchkreg.solvers.operator import KernelOperator, across
from torchkreg.solvers.pivoting import Factor
from torchkreg.solvers.problem import LEAST_WEIGHT, Limits

CHECK_EVERY = 1e-3  # The true residual is taken each time the running one has fallen by this factor.
POLISH = 1e-5  # Polishing aims at this share of the tolerance: one more pass, with an accurate factor.
SETBACKS = 4  # Give up once the true residual has exceeded the running one this many times.
ROUNDING = 1e-15  # A residual under this times ‖K‖ ‖α‖ cannot be told from zero,
LOOSEST = 1e-4  # but one over this is never accepted for that reason.


class Outcome(NamedTuple):
    solution: Tensor  # (B, n, C)
    residuals: Tensor  # (B,) true, relative, for the worst column
    residuals_of_columns: Tensor  # (B, n, C) right-hand side − (K + diag(1 / precision)) solution
    converged: Tensor  # (B,)
    passes: int


class Systems:
    """B systems K + diag(1 / (scale · precision)) that share every pass over K. `precision` (n,) is w / λ.

    `scales` (B,) should lie near 1, and `absent` (B, n) takes rows out. Each system is solved as I + S K S,
    with S² its precision, which lets a weight vanish. The preconditioner replaces K by the factor's F′F
    plus the diagonal that it misses.
    """

    def __init__(
        self,
        operator: KernelOperator,
        factor: Factor,
        precision: Tensor,
        scales: Tensor | None = None,
        absent: Tensor | None = None,
    ) -> None:
        self.operator, self.factor = operator, factor.rows
        diagonal = 1 + precision * factor.remainder
        spread = (precision / diagonal).sqrt()
        cores = self._gram(torch.arange(len(precision), device=precision.device), spread)[None]
        precisions, diagonals = precision[None], diagonal[None]
        if absent is not None:
            cores = cores - torch.stack([self._gram(rows.nonzero()[:, 0], spread) for rows in absent])
            precisions, diagonals = (
                precisions.masked_fill(absent, LEAST_WEIGHT),
                diagonals.masked_fill(absent, 1),
            )
        if scales is not None:
            cores, precisions = cores * scales[:, None, None], precisions * scales[:, None]
        self.root, self.diagonal = precisions.sqrt()[..., None], diagonals[..., None]
        self.norm = operator.total(precisions.sum(1)).view(-1, 1, 1)
        # The norm of a float32 product's error in I + S K S, roughly. From 1 on, passes need float64.
        self.float32_error = 2e-7 * operator.total(precisions.square().sum(1)).max().sqrt().item()
        cores = operator.total(cores)
        cores.diagonal(0, 1, 2).add_(1 + ROUNDING * self.norm[..., 0])
        self.cores = torch.linalg.cholesky(cores)

    def _gram(self, rows: Tensor, spread: Tensor) -> Tensor:
        total = self.factor.new_zeros(len(self.factor), len(self.factor))
        for part in rows.split(2048):
            total += gram(self.factor.index_select(1, part).mul_(spread[part]))
        return total

    def _project(self, vectors: Tensor) -> Tensor:
        return (vectors.mT.contiguous() @ self.factor.mT).mT  # BLAS is twice as quick this way round.

    def _precondition(self, residual: Tensor) -> Tensor:
        scaled = residual / self.diagonal
        inner = self.operator.total(across(self._project, self.root * scaled))
        inner = torch.linalg.solve_triangular(self.cores, inner, upper=False)
        inner = torch.linalg.solve_triangular(self.cores.mT, inner, upper=True)
        return scaled - self.root / self.diagonal * across(lambda v: (v.mT @ self.factor).mT, inner)

    def _apply(self, vectors: Tensor, rough: bool) -> Tensor:
        scaled, dtype = self.root * vectors, torch.float32 if rough else torch.float64
        size = self._length(scaled).clamp_min(1e-300)  # Float32 could not hold every scale.
        return vectors + self.root * size * across(self.operator.product, (scaled / size).to(dtype))

    def _length(self, vectors: Tensor) -> Tensor:
        return self.operator.inner(vectors, vectors).sqrt()

    def solve(self, right_hand_side: Tensor, limits: Limits, polish: bool = False) -> Outcome:
        """Iterate on `right_hand_side` (..., n, C) until the true float64 residual meets the tolerance.

        Passes are in float32 for as long as the true residual keeps up with the running one. To `polish`
        is to aim much lower, in float64, and to settle for the tolerance if rounding prevents that.
        """
        target = self.root * right_hand_side
        size = self._length(target).clamp_min(1e-300)
        target, rough = target / size, not polish and self.float32_error < 1
        iteration = Iteration(target, self.operator.inner, self._precondition)
        checked = running = iteration.squared.sqrt()
        aim, passes, setbacks = limits.tolerance * (POLISH if polish else 1), 0, 0
        goal = torch.full_like(checked, aim)
        with progress("conjugate gradients") as bar:
            while not (checked <= goal).all() and passes < limits.max_iterations and setbacks < SETBACKS:
                iteration.step(partial(self._apply, rough=rough), running > goal / 8)
                running, passes = iteration.squared.sqrt(), passes + 1
                goal = (ROUNDING * self.norm * self._length(iteration.solution)).clamp(aim, max(aim, LOOSEST))
                due = not (running > (CHECK_EVERY * rough * checked).maximum(0.8 * goal)).any()
                if due or passes >= limits.max_iterations or (rough and passes % 32 == 0):
                    iteration.set_residual(target - self._apply(iteration.solution, rough=False))
                    checked, passes = iteration.squared.sqrt(), passes + 1
                    if not (checked <= goal.maximum((4 if rough else 1) * running)).all():
                        rough, iteration.direction, setbacks = False, torch.zeros_like(target), setbacks + 1
                    running = checked
                bar.set_postfix(residual=running.max().item(), refresh=False)
                bar.update()
        converged = (checked <= goal.clamp_min(limits.tolerance)).all(2)[:, 0]
        solution, residual = iteration.solution * size * self.root, iteration.residual * size / self.root
        return Outcome(solution, checked.amax((1, 2)), residual, converged, passes)
