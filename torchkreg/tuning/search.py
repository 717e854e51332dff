"""Searches along one number, which know no model."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Number = TypeVar("Number", int, float)

NEGLIGIBLE = 1e-6  # A relative gain this small ends a search.


class Minimum(NamedTuple):
    """The minimiser, its loss, and the loss at every number that was tried."""

    x: float
    loss: float
    tried: dict[float, float]


def minimise(
    losses: Callable[[list[float]], list[float]],
    grid: Sequence[float],
    step: float,
    bounds: tuple[float, float],
    *,
    stride: int = 1,
    tolerance: float = NEGLIGIBLE,
    basins: int = 0,
) -> Minimum:
    """Minimise a non-negative loss, for which `losses` scores several numbers at a time.

    `grid` holds numbers that lie multiples of `step` apart. While the best has no neighbour on one side, the
    search walks on, `stride` steps at a time, until it meets `bounds` or its relative gains shrink to under
    `tolerance`. It then refines the lowest `basins` local minima that could hold the global one. With none,
    it tries nothing more, and interpolates.
    """
    tried: dict[float, float] = {}

    def measure(numbers: list[float]) -> list[float]:
        if new := [x for x in numbers if x not in tried]:
            tried.update(
                (x, math.inf if math.isnan(loss) else loss) for x, loss in zip(new, losses(new), strict=True)
            )
        return [tried[x] for x in numbers]

    places, lattice = {round((x - grid[0]) / step): x for x in grid}, dict[int, float]()
    while new := [k for k in places if k not in lattice]:
        lattice.update(zip(new, measure([places[k] for k in new]), strict=True))
        best = least(lattice)
        sides = [side for side in (-1, 1) if best + side in lattice]
        if len(sides) == 2 or (
            sides and _levels_off([lattice.get(best + j * sides[0]) for j in range(3)], tolerance)
        ):
            break
        onward = {k: grid[0] + k * step for k in range(best - stride, best + stride + 1)}
        places = {k: x for k, x in onward.items() if bounds[0] <= x <= bounds[1]} | places
    dips = [k for k in lattice if min(lattice.get(k - 1, -1), lattice.get(k + 1, -1)) >= lattice[k]]
    for k in sorted(dips, key=lattice.__getitem__)[:basins]:
        # A convex dip falls no further below its middle than its higher side rises above it.
        if 2 * lattice[k] - max(lattice[k - 1], lattice[k + 1]) <= min(tried.values()):
            _refine(lambda x: measure([x])[0], *(places[j] for j in (k - 1, k, k + 1)))
    x = least(tried)
    if (
        not basins and best in dips and max(lattice[best - 1], lattice[best + 1]) < 2 * tried[x]
    ):  # Gentle enough.
        move, gain = _vertex(tried.__getitem__, places[best - 1], x, places[best + 1])
        return Minimum(x + move, tried[x] - gain, tried)
    return Minimum(x, tried[x], tried)


def least(losses: dict[Number, float]) -> Number:
    """The number with the least loss. Of equally good bandwidths or penalties, the largest is the safest."""
    lowest = min(losses.values())
    return max(x for x, loss in losses.items() if loss <= lowest * (1 + 1e-9))


def _levels_off(losses: list[Any], tolerance: float) -> bool:
    """Whether the gains, latest first, are small and shrinking. They grow on the way off a plateau."""
    return None not in losses and losses[1] - losses[0] <= min(
        tolerance * losses[0], abs(losses[2] - losses[1])
    )


def _vertex(loss: Callable[[float], float], left: float, middle: float, right: float) -> tuple[float, float]:
    """The move from `middle` to the minimum of the parabola through a bracket, and what it would gain."""
    rise_left, rise_right = ((loss(x) - loss(middle)) / abs(x - middle) for x in (left, right))
    if (curvature := (rise_left + rise_right) / (right - left)) <= 0:
        return 0.0, 0.0
    move = (rise_left / curvature - (middle - left)) / 2
    return move, curvature * move**2


def _refine(loss: Callable[[float], float], left: float, middle: float, right: float) -> None:
    """Shrink a bracket by parabolas, with a golden section whenever they stall on one side.

    Brent's method starts afresh from golden sections, and so takes about twice as many losses.
    """
    nearby = (right - left) / 8
    for _ in range(12):
        if not 0 < loss(middle) * (1 + NEGLIGIBLE) < max(loss(left), loss(right)):
            return
        move, gain = _vertex(loss, left, middle, right)
        far = left if middle - left > right - middle else right
        if not gain > NEGLIGIBLE * loss(middle):
            if min(middle - left, right - middle) < nearby and not math.isnan(move):
                return
            move = 0.382 * (far - middle) if math.isnan(move) else math.copysign(nearby / 2, far - middle)
        elif abs(far - middle) > 8 * min(middle - left, right - middle) > 8 * abs(move) > nearby / 8:
            move = 0.382 * (far - middle)
        if (x := middle + move) in (left, middle, right):  # The move was lost in rounding.
            return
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
