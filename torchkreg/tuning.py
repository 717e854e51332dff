"""Choose a smoother's bandwidth from its leave-one-out errors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchkreg import search
from torchkreg.bandwidths import log_grid
from torchkreg.kernels import Kernel
from torchkreg.progress import progress

RACE_ROWS = 2**11  # Up to here every bandwidth is scored on every row.
TUNING_ROWS = 2**17  # Past here a fixed sample of rows is scored, each still against the whole support.
TORCH_PAIRS = 2**20  # A whole search this small ends before Numba would have loaded.
CONTENDER = 1.1  # A bandwidth within this factor of the least loss is scored again by the dearer estimate.

RowErrors = Callable[[float, Tensor | slice], Tensor]  # from a log bandwidth and rows


def loop_for(points: Tensor) -> str | None:
    """The tile loop for a search over points (n, D), or None to leave that to the reduction."""
    n, width = points.shape
    return "torch" if points.is_cpu and n * n * (1 + width // 16) <= TORCH_PAIRS else None


def choose(
    points: Tensor, kernel: Kernel, errors: RowErrors, dearer: RowErrors | None = None
) -> tuple[float, dict[float, float]]:
    """The log bandwidth with the least mean error over points (n, D), and each mean that was measured.

    With `dearer`, that is the error to minimise, and `errors` only shows where to look.
    """
    n = len(points)
    shuffled = torch.randperm(n, generator=torch.Generator().manual_seed(0), device="cpu").to(points.device)
    scored = shuffled[:TUNING_ROWS] if n > TUNING_ROWS else slice(None)
    # A compact kernel's error has a kink wherever a point comes into reach, so it needs a finer grid.
    step = math.log(2) / (1 if n > RACE_ROWS else 2) / (4 if kernel.compact else 1)
    with progress("choosing the bandwidth") as bar:

        def measure(errors: RowErrors, log_bandwidth: float, rows: Tensor | slice) -> Tensor:
            bar.update()
            return errors(log_bandwidth, rows)

        grid = log_grid(points, step)
        if n > RACE_ROWS:
            grid = search.race(
                lambda h, rows: measure(errors, h, shuffled[rows]), grid, min(n, TUNING_ROWS), 256
            )
        best, tried = search.minimise(lambda h: measure(errors, h, scored).mean().item(), grid, step)
        if dearer is not None:
            on_grid = sorted(grid, key=tried.__getitem__)
            grid = [h for h in on_grid[:6] if tried[h] <= CONTENDER * tried[best]] or [best]
            best, tried = search.minimise(lambda h: measure(dearer, h, scored).mean().item(), grid, step)
    return best, tried
