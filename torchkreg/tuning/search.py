"""Searches along one number, which know no model."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

NEGLIGIBLE = 1e-6  # A relative gain this small ends a search.


def minimise(
    loss: Callable[[float], float], grid: Iterable[float], step: float, basins: int = 3, widen: int = 60
) -> tuple[float, dict[float, float]]:
    """The global minimiser of a non-negative `loss`, and every value tried.

    `grid` holds points that lie multiples of `step` apart; of equal losses, the earliest wins. The
    search walks up to `widen` steps past the grid while the loss still falls, then refines the lowest
    `basins` local minima that could hold the global one.
    """
    tried: dict[float, float] = {}

    def measure(x: float) -> float:
        if x not in tried:
            value = loss(x)
            tried[x] = math.inf if math.isnan(value) else value
        return tried[x]

    grid = list(grid)
    places = {round((x - grid[0]) / step): x for x in grid}
    lattice = {k: measure(x) for k, x in places.items()}
    for _ in range(widen):
        best = min(lattice, key=lattice.__getitem__)
        known = [lattice[k] for k in (best - 1, best + 1) if k in lattice]
        if len(known) == 2 or (known and known[0] <= lattice[best] * (1 + NEGLIGIBLE)):
            break
        k = best - 1 if best - 1 not in lattice else best + 1
        lattice[k] = measure(grid[0] + k * step)
    dips = [k for k in lattice if min(lattice.get(k - 1, -1), lattice.get(k + 1, -1)) >= lattice[k]]
    for k in sorted(dips, key=lattice.__getitem__)[:basins]:
        # A convex dip falls no further below its middle than its higher side rises above it.
        if 2 * lattice[k] - max(lattice[k - 1], lattice[k + 1]) <= min(tried.values()):
            _refine(measure, *(places.get(j, grid[0] + j * step) for j in (k - 1, k, k + 1)))
    return min(tried, key=tried.__getitem__), tried


def _refine(loss: Callable[[float], float], left: float, middle: float, right: float) -> None:
    """Shrink a bracket by parabolas, with a golden section whenever they stall on one side."""
    nearby = (right - left) / 8
    for _ in range(12):
        rise_left, rise_right = ((loss(x) - loss(middle)) / abs(x - middle) for x in (left, right))
        if max(loss(left), loss(right)) <= loss(middle) * (1 + NEGLIGIBLE):
            return
        curvature = (rise_left + rise_right) / (right - left)
        move = (rise_left / curvature - (middle - left)) / 2
        far = left if middle - left > right - middle else right
        if not curvature * move**2 > NEGLIGIBLE * loss(middle):
            if min(middle - left, right - middle) < nearby and not math.isnan(move):
                return
            move = 0.382 * (far - middle) if math.isnan(move) else math.copysign(nearby / 2, far - middle)
        elif abs(far - middle) > 8 * min(middle - left, right - middle) > 8 * abs(move) > nearby / 8:
            move = 0.382 * (far - middle)
        x = middle + move
        if loss(x) < loss(middle):
            left, middle, right = (middle, x, right) if x > middle else (left, x, middle)
        else:
            left, right = (left, x) if x > middle else (x, right)


def race(
    errors: Callable[[float, slice], Tensor], candidates: Sequence[float], rows: int, first: int
) -> list[float]:
    """The candidates that may have the least mean error, judged on ever more of `rows` shuffled rows.

    `errors(candidate, rows)` gives one error for each row of a slice. A candidate leaves once a paired
    comparison shows, by 3.5 standard errors, that it cannot gain on the leader.
    """
    seen: dict[float, list[Tensor]] = {candidate: [] for candidate in candidates}
    start, stop = 0, first
    while 4 * stop <= rows and len(seen) > 2:
        for candidate, parts in seen.items():
            parts.append(errors(candidate, slice(start, stop)))
        table = torch.stack([torch.cat(parts) for parts in seen.values()]).nan_to_num(nan=torch.inf)
        leader = int(table.mean(1).argmin())
        excess = table - table[leader]
        hopeful = (
            excess.mean(1) - 3.5 * excess.std(1) / math.sqrt(stop) < -100 * NEGLIGIBLE * table[leader].mean()
        )
        hopeful[leader] = True
        seen = {
            candidate: parts for (candidate, parts), keep in zip(seen.items(), hopeful, strict=True) if keep
        }
        start, stop = stop, 4 * stop
    return list(seen)
