"""The preconditioned conjugate gradient iteration, for a batch of weightings of one kernel matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkreg.progress import progress
from torchkreg.solvers.features import gram
from torchkreg.solvers.operator import KernelOperator, across
from torchkreg.solvers.pivoting import Factor

CHECK_EVERY = 1e-3  # The true residual is taken each time the running one has fallen by this factor.
ROUNDING = 1e-15  # A residual under this times ‖K‖ ‖α‖ cannot be told from zero,
LOOSEST = 1e-4  # but one over this is never accepted for that reason.


class Outcome(NamedTuple):
    solution: Tensor  # (B, n, C)
    residuals: Tensor  # (B,) true, relative, for the worst column
    residuals_of_columns: Tensor  # (B, n, C) load − (K + diag(1 / precision)) solution
    converged: Tensor  # (B,)
    passes: int


class Systems:
    """B systems K + diag(1 / precision) for `precisions` (B, n) = w / λ. They share every pass over K.

    Each is solved as I + S K S with S = √precision, which lets a weight vanish. The preconditioner
    replaces K by the factor's F′F plus the diagonal that it misses.
    """

    def __init__(self, operator: KernelOperator, factor: Factor, precisions: Tensor) -> None:
        self.operator, self.factor, self.root = operator, factor.rows, precisions.sqrt()[..., None]
        self.diagonal = 1 + (precisions * factor.remainder)[..., None]
        self.norm = operator.total(precisions.sum(1)).view(-1, 1, 1)
        # About the norm of S (K's rounding in float32) S, which must not outweigh I.
        self.float32_error = 2e-7 * operator.total(precisions.square().sum(1)).max().sqrt().item()
        cores = self.factor.new_zeros(len(precisions), len(self.factor), len(self.factor))
        for core, scales in zip(cores, (self.root / self.diagonal.sqrt())[..., 0], strict=True):
            for columns, scale in zip(self.factor.split(2048, 1), scales.split(2048), strict=True):
                core += gram(columns * scale)
        cores = operator.total(cores)
        cores.diagonal(0, 1, 2).add_(1 + ROUNDING * self.norm[..., 0])
        self.cores = torch.linalg.cholesky(cores)

    def _precondition(self, residual: Tensor) -> Tensor:
        scaled = residual / self.diagonal
        inner = self.operator.total(across(self.factor.__matmul__, self.root * scaled))
        inner = torch.linalg.solve_triangular(self.cores, inner, upper=False)
        inner = torch.linalg.solve_triangular(self.cores.mT, inner, upper=True)
        return scaled - self.root / self.diagonal * across(lambda v: (v.mT @ self.factor).mT, inner)

    def _apply(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        scaled = self.root * vectors
        size = self._length(scaled).clamp_min(1e-300)  # Float32 could not hold every scale.
        return vectors + self.root * size * across(self.operator.product, (scaled / size).to(dtype))

    def _length(self, vectors: Tensor) -> Tensor:
        return self.operator.inner(vectors, vectors).sqrt()

    def solve(self, load: Tensor, tolerance: float, max_iterations: int, rough: bool = True) -> Outcome:
        """Iterate on `load` (..., n, C) until the true float64 residual meets the tolerance.

        If `rough`, passes are in float32 for as long as the true residual keeps up with the running one.
        """
        inner, load = self.operator.inner, self.root * load
        size = self._length(load).clamp_min(1e-300)
        load, rough, passes = load / size, rough and self.float32_error < 1, 0
        solution, direction, residual, previous = torch.zeros_like(load), torch.zeros_like(load), load, load
        checked = running = energy = self._length(load)
        goal = torch.full_like(checked, tolerance)
        with progress("conjugate gradients") as bar:
            while not (checked <= goal).all() and passes < max_iterations and checked.isfinite().all():
                guess = self._precondition(residual)
                # Polak and Ribière's form, which tolerates rough products and a replaced residual.
                direction = guess + _ratio(inner(guess, residual - previous), energy) * direction
                energy, previous = inner(guess, residual), residual
                product = self._apply(direction, torch.float32 if rough else torch.float64)
                step = _ratio(inner(direction, residual), inner(direction, product)) * (running > goal / 8)
                solution, residual = solution + step * direction, residual - step * product
                running, passes = self._length(residual), passes + 1
                goal = (ROUNDING * self.norm * self._length(solution)).clamp(
                    tolerance, max(tolerance, LOOSEST)
                )
                due = (CHECK_EVERY * rough * checked).maximum(0.8 * goal)
                if (running <= due).all() or passes >= max_iterations or (rough and passes % 32 == 0):
                    residual = load - self._apply(solution, torch.float64)
                    checked, passes = self._length(residual), passes + 1
                    if (checked > goal.maximum(4 * running)).any():
                        rough, direction = False, torch.zeros_like(load)
                    running = checked
                bar.set_postfix(residual=running.max().item(), refresh=False)
                bar.update()
        solution, residual = solution * size * self.root, residual * size / self.root
        return Outcome(solution, checked.amax((1, 2)), residual, (checked <= goal).all(2)[:, 0], passes)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom > 0, top / bottom, 0)
