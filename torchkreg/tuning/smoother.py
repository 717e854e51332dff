"""Choose a smoother's bandwidth from its leave-one-out errors."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.core.progress import progress
from torchkreg.tuning import search
from torchkreg.tuning.bandwidths import log_grid

RACE_ROWS = 2**11  # Up to here every bandwidth is scored on every row.
TUNING_ROWS = 2**17  # Past here a fixed sample of rows is scored, each still against the whole support.
TORCH_PAIRS = 2**20  # A whole search this small ends before Numba would have loaded.
CONTENDER = 1.1  # A bandwidth within this factor of the least loss is scored again by the dearer estimate.
CONCENTRATED = 0.12  # The worst 1% of rows hold 0.08 of the loss under Gaussian noise.

RowErrors = Callable[[float, Tensor | slice], Tensor]  # from a log bandwidth and rows


def is_small(points: Tensor) -> bool:
    """Whether a search over points (n, D) should stay in plain torch."""
    n, width = points.shape
    return points.is_cpu and n * n * (1 + width // 16) <= TORCH_PAIRS


def choose(
    points: Tensor, kernel: Kernel, errors: RowErrors, dearer: RowErrors | None = None
) -> tuple[float, dict[float, float]]:
    """The log bandwidth with the least mean error over points (n, D), and each mean that was measured.

    With `dearer`, that is the error to minimise, and `errors` only shows where to look.
    """
    n, generator = len(points), torch.Generator().manual_seed(0)
    shuffled = torch.randperm(n, generator=generator, device="cpu")[:TUNING_ROWS].to(points.device)
    scored = shuffled if n > TUNING_ROWS else slice(None)
    # A compact kernel's error has a kink wherever a point comes into reach, so it needs a finer grid.
    step = math.log(2) / (1 if n > RACE_ROWS else 2) / (4 if kernel.compact else 1)
    grid = whole_grid = log_grid(points, step)
    with progress("choosing the bandwidth") as bar:

        def measure(errors: RowErrors, log_bandwidth: float, rows: Tensor | slice) -> Tensor:
            bar.update()
            return errors(log_bandwidth, rows)

        def race(rows: Tensor, factors: Tensor) -> list[float]:
            return search.race(
                lambda h, part: measure(errors, h, rows[part]) * factors[part], whole_grid, len(rows), 256
            )

        in_full = cache(lambda h: measure(errors, h, scored))
        if n > RACE_ROWS:
            grid = race(shuffled, torch.ones_like(shuffled))
        best, tried = search.minimise(lambda h: in_full(h).mean().item(), grid, step)
        if n > RACE_ROWS and (drawn := _by_importance(in_full(best), generator)) is not None:
            rivals = race(shuffled[drawn[0]] if n > TUNING_ROWS else drawn[0], drawn[1])
            grid = sorted({*grid, *rivals}, reverse=True)
            best, tried = search.minimise(lambda h: in_full(h).mean().item(), grid, step)
        if dearer is not None:
            grid = [h for h in sorted(grid, key=tried.__getitem__)[:6] if tried[h] <= CONTENDER * tried[best]]
            best, tried = search.minimise(
                lambda h: measure(dearer, h, scored).mean().item(), grid or [best], step
            )
    return best, tried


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
