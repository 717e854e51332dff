"""Riemannian descent on many means at once, each with its own step length and its own end."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchkreg.manifolds.frechet.chart import Chart
from torchkreg.manifolds.frechet.creases import follow_creases
from torchkreg.manifolds.frechet.fields import Field
from torchkreg.manifolds.space import Space

# After this many passes, a row has stalled and goes on by the method of `creases` or `chart`.
_PATIENCE = 80


class Stopping(NamedTuple):
    """The residual aimed at, the one accepted from a row that stalls, and the most passes."""

    tolerance: float
    eased: float
    max_iterations: int

    @classmethod
    def choose(cls, tolerance: float | None, max_iterations: int, dtype: torch.dtype) -> "Stopping":
        if tolerance is not None:
            return cls(tolerance, tolerance, max_iterations)
        return cls(1e-10 if dtype == torch.float64 else 1e-7, 1e-6, max_iterations)


def descend(
    space: Space,
    field: Field,
    start: Tensor,
    anchors: Callable[[Tensor], Tensor],
    mass: Tensor,
    stopping: Stopping,
) -> tuple[Tensor, Tensor]:
    """Minimise from `start` (b, *point_shape). Returns points, and residuals in units of `mass` (b,).

    `anchors` gives, for some of the rows, one of the points that carry their weight.
    """
    passes = min(_PATIENCE, stopping.max_iterations)
    rows = torch.arange(len(start), device=start.device)
    x, residuals = _secant_steps(space, field, start, rows, mass, stopping.tolerance, passes)
    rows, passes = rows[residuals > stopping.eased], stopping.max_iterations - passes
    if len(rows) == 0 or passes == 0:
        return x, residuals
    if space.has_cut_locus:
        x[rows], residuals[rows] = follow_creases(
            space, field, x[rows], rows, mass[rows], stopping.eased, passes
        )
        return x, residuals
    chart, rest = Chart(space), (rows, mass[rows], stopping.eased, (passes + 1) // 2)
    pairs = _secant_steps(chart, chart.field(field), chart.enter(anchors(rows), x[rows]), *rest)[0]
    x[rows], residuals[rows] = _secant_steps(space, field, chart.leave(pairs), *rest)
    return x, residuals


def _secant_steps(
    space: Space | Chart, field: Field, x: Tensor, rows: Tensor, mass: Tensor, tolerance: float, passes: int
) -> tuple[Tensor, Tensor]:
    """Barzilai-Borwein steps: unit steps diverge on widely spread points in negative curvature."""

    def norm(x: Tensor, u: Tensor) -> Tensor:
        return space.inner(x, u).clamp_min(0).sqrt()

    result, residuals = x.clone(), torch.zeros_like(mass)
    places = torch.arange(len(x), device=x.device)
    energy, descent, step = field(x, rows)
    length, reach = torch.ones_like(mass), torch.ones_like(mass)
    for done in range(1, max(passes, 1) + 1):
        residual, speed = norm(x, descent) / mass, norm(x, step)
        result[places], residuals[places] = x, residual
        going = ((residual > tolerance) & (length * speed > 1e-4 * tolerance)).nonzero()[:, 0]
        if len(going) == 0 or done >= passes:
            break
        places, rows, x, energy, descent, step, speed, length, reach, mass = (
            value[going] for value in (places, rows, x, energy, descent, step, speed, length, reach, mass)
        )
        length = torch.minimum(length, reach / speed)
        trial = space.advance(x, space.unsqueezed(length) * step)
        found = field(trial, rows)

        before, after = (
            space.inner(x, descent, step),
            space.inner(trial, found.descent, space.transp(x, trial, step)),
        )
        gain = energy - found.energy
        # Near the minimum the gain is below rounding error, so the slope along the step decides.
        level = (gain >= -1e-8 * mass * (1 + energy.abs())) & (after >= -0.9 * before)
        accepted = (level | (gain >= 1e-4 * length * before + 1e-8 * mass)) & found.energy.isfinite()
        secant = torch.where(after < before, before / (before - after), 4).nan_to_num(0.25)

        reach = torch.where(accepted, (2 * length * speed).clamp_min(1), reach)
        length = length * torch.where(accepted, secant.clamp(max=100), secant.clamp(0.05, 0.5))
        take = space.unsqueezed(accepted)
        x, energy = torch.where(take, trial, x), torch.where(accepted, found.energy, energy)
        descent, step = torch.where(take, found.descent, descent), torch.where(take, found.step, step)
    return result, residuals
