"""Preconditioned conjugate gradients, for a batch of weightings of one kernel matrix."""

from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchkreg.core.krylov import Iteration
from torchkreg.core.progress import progress
from torchkreg.core.tracing import without_autocast
from torchkreg.solvers.operator import KernelOperator, across
from torchkreg.solvers.pivoting import Factor
from torchkreg.solvers.preconditioner import Preconditioner
from torchkreg.solvers.problem import LEAST_WEIGHT, Limits

CHECK_EVERY = 1e-3  # The true residual is taken each time the running one has fallen by this factor.
GAIN = 3e-2  # Float32 passes go on for as long as the true one falls by this factor between those times.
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


class Solvable(Protocol):
    def solve(self, right_hand_side: Tensor, limits: Limits, polish: bool = False) -> Outcome: ...


class Systems:
    """B systems K + diag(1 / (scale · precision)) that share every pass over K. `precision` (n,) is w / λ.

    `scales` (B,) should lie near 1, and `absent` (B, n) takes rows out. Each system is solved as I + S K S,
    with S² its precision, which lets a weight vanish. The `factor` and `patch` are the preconditioner's.
    """

    def __init__(
        self,
        operator: KernelOperator,
        factor: Factor,
        patch: int,
        precision: Tensor,
        scales: Tensor | None = None,
        absent: Tensor | None = None,
    ) -> None:
        precisions = precision[None] if absent is None else precision.masked_fill(absent, LEAST_WEIGHT)
        scales = precision.new_ones(1) if scales is None else scales
        self.precondition = Preconditioner(operator, factor, precisions.sqrt(), scales, patch)
        precisions = precisions * scales[:, None]
        self.operator, self.root = operator, precisions.sqrt()[..., None]
        self.norm = operator.total(precisions.sum(1)).view(-1, 1, 1)
        # The norm of a float32 product's error in I + S K S, roughly. From 1 on, passes need float64.
        self.float32_error = 2e-7 * operator.total(precisions.square().sum(1)).max().sqrt().item()

    def _apply(self, vectors: Tensor, rough: bool) -> Tensor:
        scaled, dtype = self.root * vectors, torch.float32 if rough else torch.float64
        size = self._length(scaled).clamp_min(1e-300)  # Float32 could not hold every scale.
        with without_autocast(vectors.device):
            return vectors + self.root * size * across(self.operator.product, (scaled / size).to(dtype))

    def _length(self, vectors: Tensor) -> Tensor:
        return self.operator.inner(vectors, vectors).sqrt()

    def solve(self, right_hand_side: Tensor, limits: Limits, polish: bool = False) -> Outcome:
        """Iterate on `right_hand_side` (..., n, C) until the true float64 residual meets the tolerance.

        Passes are in float32 for as long as the true residual keeps falling with the running one. To `polish`
        is to aim much lower, in float64, and to settle for the tolerance if rounding prevents that.
        """
        target = self.root * right_hand_side
        size = self._length(target).clamp_min(1e-300)
        target, rough = target / size, not polish and self.float32_error < 1
        iteration = Iteration(target, self.operator.inner, self.precondition)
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
                    before, checked, passes = checked, iteration.squared.sqrt(), passes + 1
                    if not (checked <= goal.maximum((4 if rough else 1) * running)).all():
                        # Float32's error is relative to the correction, so a restart can gain as much again.
                        rough = rough and bool((checked <= goal.maximum(GAIN * before)).all())
                        iteration.direction, setbacks = torch.zeros_like(target), setbacks + (not rough)
                    running = checked
                bar.set_postfix(residual=running.max().item(), refresh=False)
                bar.update()
        converged = (checked <= goal.clamp_min(limits.tolerance)).all(2)[:, 0]
        solution, residual = iteration.solution * size * self.root, iteration.residual * size / self.root
        return Outcome(solution, checked.amax((1, 2)), residual, converged, passes)
