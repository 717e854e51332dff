"""Choose a smoother's bandwidth from its leave-one-out errors."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.progress import progress
from torchkreg.core.sampling import seeded, shuffled
from torchkreg.estimators.embedded import Embedded
from torchkreg.estimators.smoother import Smoother
from torchkreg.reduction.dense import distances
from torchkreg.reduction.own_rows import OwnRows
from torchkreg.tuning import search
from torchkreg.tuning.bandwidths import log_grid, spacing

RACE_ROWS = 2**11  # Up to here every bandwidth is scored on every row.
TUNING_ROWS = 2**17  # Past here a fixed sample of rows is scored, each still against the whole support.
TORCH_PAIRS = 2**20  # A whole search this small ends before Numba would have loaded.
CONTENDER = 1.1  # A bandwidth within this factor of the least loss is scored again by the Fréchet mean.
CONCENTRATED = 0.12  # The worst 1% of rows hold 0.08 of the loss under Gaussian noise.
REACH = 20  # How far past the grid, in its logarithm, a bandwidth may be sought.


def choose_bandwidth(smoother: Smoother, embedded: Embedded) -> search.Minimum:
    """The log bandwidth with the least weighted leave-one-out error. All ranks take the same turns.

    Where rows are predicted from repeats of their own input, that error says nothing about the gaps between
    inputs, and the widest bandwidth that does about as well is taken.
    """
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
            in_full = cache(partial(errors, frechet=True))
            best = minimise(in_full, grid or [best.x])
        if _is_replicated(points, groups):
            # From here on the kernels of neighbouring points overlap, and the fit between them has no steps.
            overlap = math.log(spacing(points) / (1 if smoother.kernel.compact else 2))
            best = best if best.x >= overlap else _widest_as_good(in_full, best, overlap)
    return best


def _is_replicated(points: Tensor, groups: Tensor) -> bool:
    """Whether most rows, judged by a sample, share their point with a row of another group."""
    rows = slice(None, None, math.ceil(len(points) / 32))
    repeats = (distances(points[rows], points) == 0) & (groups[rows, None] != groups)
    return bool(2 * repeats.any(1).sum() > len(repeats))


def _widest_as_good(errors: Callable[[float], Tensor], best: search.Minimum, top: float) -> search.Minimum:
    """Widen from `best`, up to `top`, while the loss rises by no more than two paired standard errors.

    A prediction that moves by d adds 2rd + d² to a squared residual r². Only 2rd is chance: the spread of d²
    would excuse any bias that few rows carry. For n rows with noise σ, the fit moves by about 4σ/√n.
    """
    tried, least = dict(best.tried), errors(best.x)

    def as_good(log_bandwidth: float) -> bool:
        wider = errors(log_bandwidth)
        tried[log_bandwidth] = loss = wider.mean().item()
        standard_error = (2 * least.sqrt() * (wider.sqrt() - least.sqrt())).norm().item() / len(least)
        return loss - 2 * standard_error <= best.loss * (1 + search.NEGLIGIBLE)

    low, high = top if as_good(top) else best.x, top
    while high - low > 0.02:  # Bisect to 2% of the bandwidth.
        middle = (low + high) / 2
        low, high = (middle, high) if as_good(middle) else (low, middle)
    return search.Minimum(low, tried[low], tried)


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
