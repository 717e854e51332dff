"""Choose a smoother's bandwidth from its leave-one-out errors."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.progress import progress
from torchkreg.core.sampling import seeded, shuffled
from torchkreg.estimators.embedded import Embedded
from torchkreg.estimators.smoother import Smoother
from torchkreg.reduction.own_rows import OwnRows
from torchkreg.tuning import search
from torchkreg.tuning.bandwidths import log_grid

RACE_ROWS = 2**11  # Up to here every bandwidth is scored on every row.
TUNING_ROWS = 2**17  # Past here a fixed sample of rows is scored, each still against the whole support.
TORCH_PAIRS = 2**20  # A whole search this small ends before Numba would have loaded.
CONTENDER = 1.1  # A bandwidth within this factor of the least loss is scored again by the Fréchet mean.
CONCENTRATED = 0.12  # The worst 1% of rows hold 0.08 of the loss under Gaussian noise.
REACH = 20  # How far past the grid, in its logarithm, a bandwidth may be sought.


def choose_bandwidth(smoother: Smoother, embedded: Embedded) -> search.Minimum:
    """The log bandwidth with the least weighted leave-one-out error. All ranks take the same turns."""
    support, scored = embedded.support, embedded.sample(TUNING_ROWS)
    points, groups, (n, width) = scored.support.points, scored.support.groups, scored.support.points.shape
    assert groups is not None
    if (groups == groups[0]).all():
        raise ValueError(f"no support left to choose a bandwidth by: {checks.TWO_GROUPS}")
    if (
        scored is embedded
        and support.loop is None
        and points.is_cpu
        and n * n * (1 + width // 16) <= TORCH_PAIRS
    ):
        embedded = replace(embedded, support=OwnRows(support))
    weights = None if scored.data.weights is None else scored.weights / scored.weights.mean()
    # A Fréchet mean is dear, so the extrinsic mean shows where to look.
    trials = {iterates: replace(smoother, frechet=iterates, trial=True) for iterates in (False, True)}

    def errors(log_bandwidth: float, rows: Tensor | slice = slice(None), frechet: bool = False) -> Tensor:
        bar.update()
        bandwidth = points.new_full((), math.exp(log_bandwidth), dtype=torch.float64)
        try:
            squared = scored.errors(
                trials[frechet].estimate(embedded, bandwidth, points[rows], groups[rows]), rows
            )
        except ConvergenceError:
            return torch.full_like(groups[rows], torch.inf, dtype=torch.float64)
        return support.ranks.broadcast(squared if weights is None else squared * weights[rows])

    def race(rows: Tensor, factors: Tensor) -> list[float]:
        return search.race(lambda h, part: errors(h, rows[part]) * factors[part], whole_grid, len(rows), 256)

    def minimise(errors: Callable[[float], Tensor], grid: list[float]) -> search.Minimum:
        bounds = whole_grid[-1] - REACH, whole_grid[0] + REACH
        return search.minimise(
            lambda logs: [errors(h).mean().item() for h in logs], grid, step, bounds, basins=3
        )

    # A compact kernel's error has a kink wherever a point comes into reach, so it needs a finer grid.
    step = math.log(2) / (1 if n > RACE_ROWS else 2) / (4 if smoother.kernel.compact else 1)
    grid = whole_grid = log_grid(points, step)
    in_full, generator = cache(errors), seeded()
    with progress("choosing the bandwidth") as bar:
        if n > RACE_ROWS:
            grid = race(order := shuffled(n, points.device, generator), torch.ones_like(order))
        best = minimise(in_full, grid)
        if n > RACE_ROWS and (drawn := _by_importance(in_full(best.x), generator)) is not None:
            best = minimise(in_full, grid := sorted({*grid, *race(*drawn)}, reverse=True))
        if smoother.frechet:
            grid = [
                h
                for h in sorted(grid, key=best.tried.__getitem__)[:6]
                if best.tried[h] <= CONTENDER * best.loss
            ]
            best = minimise(lambda h: errors(h, frechet=True), grid or [best.x])
    return best


def _by_importance(errors: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor] | None:
    """Rows for a second race, with factors that keep it unbiased, if a few rows hold much of the loss.

    A uniform sample can miss those rows, and with them a narrow feature that a smaller bandwidth would fit.
    """
    total = errors.sum()
    if not errors.topk(len(errors) // 100).values.sum() > CONCENTRATED * total:
        return None
    chances = (errors / total + 1 / len(errors)) / 2
    rows = chances.cpu().multinomial(len(errors), replacement=True, generator=generator).to(errors.device)
    return rows, 1 / (len(errors) * chances[rows])
