"""Riemannian descent on many means at once, each with its own step length and its own end."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..space import Space

# After this many passes a row is limited by rounding or by a kink, and the default tolerance is eased.
_PATIENCE = 50
_EASED = 1e-6


class ConvergenceError(RuntimeError):
    """An iteration ended with its residual above the tolerance."""


class Stopping(NamedTuple):
    tolerance: float
    eased: float
    max_iterations: int

    @classmethod
    def choose(cls, tolerance: float | None, max_iterations: int, dtype: torch.dtype) -> "Stopping":
        if tolerance is not None:
            return cls(tolerance, tolerance, max_iterations)
        return cls(1e-10 if dtype == torch.float64 else 1e-7, _EASED, max_iterations)


class Slope(NamedTuple):
    """What a pass over the points finds at x, with weights that sum to 1."""

    energy: Tensor  # ½ Σ w d²(x, p), of shape (b,)
    pull: Tensor  # minus its gradient, Σ w logₓ p
    step: Tensor  # the pull, times an estimate of the inverse Hessian if there is one


#: The slope at points (b, *point_shape) of the block's rows (b,).
Field = Callable[[Tensor, Tensor], Slope]


def descend(
    space: Space, field: Field, start: Tensor, mass: Tensor, stopping: Stopping
) -> tuple[Tensor, Tensor]:
    """Minimise from `start` (b, *point_shape). Returns the points, and the residuals (b,) of rows that failed.

    `mass` (b,) is Σ |w|, the unit of the residual. Rows that converged report 0. Step lengths follow
    Barzilai and Borwein, since unit steps diverge where negative curvature meets widely spread points.
    """

    def each(value: Tensor) -> Tensor:
        return space.kept(value, True)

    def norm(x: Tensor, u: Tensor) -> Tensor:
        return space.inner(x, u).clamp_min(0).sqrt()

    result, failures = start.clone(), torch.zeros_like(mass)
    rows, x = torch.arange(len(start), device=start.device), start
    energy, pull, step = field(x, rows)
    length, reach = torch.ones_like(mass), torch.ones_like(mass)
    for iteration in range(1, stopping.max_iterations + 1):
        limit = stopping.tolerance if iteration <= _PATIENCE else stopping.eased
        residual = norm(x, pull) / mass
        result[rows], failures[rows] = x, torch.where(residual <= limit, 0, residual)
        going = (residual > limit).nonzero()[:, 0]
        if len(going) == 0 or iteration == stopping.max_iterations:
            break
        rows, x, energy, pull, step, length, reach, mass = (
            value[going] for value in (rows, x, energy, pull, step, length, reach, mass)
        )
        speed = norm(x, step)
        length = torch.minimum(length, reach / speed)
        trial = space.advance(x, each(length) * step)
        found = field(trial, rows)

        before, after = (
            space.inner(x, pull, step),
            space.inner(trial, found.pull, space.transp(x, trial, step)),
        )
        gain = energy - found.energy
        # Near the minimum the gain drowns in rounding, and the slope along the step decides.
        level = (gain >= -max(limit, 1e-12) * mass * (1 + energy.abs())) & (after >= -0.9 * before)
        accepted = (level | (gain >= 1e-4 * length * before + 1e-12 * mass)) & found.energy.isfinite()
        secant = torch.where(after < before, before / (before - after), 4).nan_to_num(0.25)

        # A negative weight makes a crease at its point's cut locus. If a vanishing step crosses one, both
        # pulls are subgradients here, and their shortest mixture runs along the crease or proves a minimum.
        creased = ~accepted & (length * speed <= limit * mass) & found.energy.isfinite()
        change = space.proju(x, found.pull) - pull
        share = (-space.inner(x, pull, change) / space.inner(x, change)).nan_to_num(0).clamp(0, 1)
        pull = torch.where(each(creased), pull + each(share) * change, pull)
        step = torch.where(each(creased), pull, step)

        reach = torch.where(accepted, (2 * length * speed).clamp_min(1), reach)
        length = length * torch.where(accepted, secant.clamp(max=100), secant.clamp(0.05, 0.3))
        length = torch.where(creased, 1, length)
        x, energy = torch.where(each(accepted), trial, x), torch.where(accepted, found.energy, energy)
        pull, step = (
            torch.where(each(accepted), found.pull, pull),
            torch.where(each(accepted), found.step, step),
        )
    return result, failures
