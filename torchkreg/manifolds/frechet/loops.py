"""Numba loops that sum the logarithms of many points, and their second moments.

The points that matter to a row are gathered into a buffer, a few vectors at a time. The formulas use only
arithmetic, square roots and logarithms, and no branch, so each lane can hold one point.
"""

import hashlib
import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchkreg.reduction.numba_loop import entry_point, inlined, lanes
from torchkreg.reduction.numba_loop.lanes import full, load, log, spread, sqrt, store, where

SPHERE, PROJECTIVE, BALL, SPD = range(4)
Vector = Any

_LANES = lanes.BYTES // 8
_VECTORS = 16
_ROOT_TWO = math.sqrt(2)

# φ / sin φ on [0, π/2] as a polynomial in 2 cos φ - 1, highest power first. Its error is below 1e-14.
_NODES = np.polynomial.chebyshev.chebpts1(18)
_ARC_RATIO = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.chebyshev.chebfit(_NODES, 1 / np.sinc(np.arccos((_NODES + 1) / 2) / np.pi), 17)
)[::-1].copy()


@inlined
def _add(totals: NDArray, line: int, value: Vector) -> None:
    store(totals, line, load(totals, line) + value)


@inlined
def _combination(points: NDArray, vector: int, table: NDArray, row: int, width: int) -> Vector:
    """The coordinates of the points in one `vector`, combined by a `row` of the `table`."""
    total = full(points, 0.0)
    for line in range(width):
        total = total + spread(table, row, line) * load(points, line * _VECTORS + vector)
    return total


@inlined
def _sphere_logs(
    points: NDArray, vector: int, x: NDArray, width: int, projective: bool, margin: Vector, logs: NDArray
) -> tuple[Vector, Vector, Vector]:
    """Writes the logarithms at `x`. Returns θ² (NaN near the antipode), θ cot θ and (1 - θ cot θ) / θ².

    The Hessian is θ cot θ across the arc and 1 along it, and the logarithm's square carries the difference.
    """
    signed = _combination(points, vector, x, 0, width)
    sign = where(signed < 0, -1.0 if projective else 1.0, full(points, 1.0))
    cosine = sign * signed
    half_cosine = sqrt(0.5 + 0.5 * cosine)
    t, half_ratio = 2 * half_cosine - 1, full(points, 0.0)
    for index in range(len(_ARC_RATIO)):
        half_ratio = half_ratio * t + _ARC_RATIO[index]
    ratio, squared = half_ratio / half_cosine, 2 * (1 - cosine) * half_ratio * half_ratio
    for line in range(width):
        store(
            logs, line, sign * ratio * (load(points, line * _VECTORS + vector) - signed * spread(x, 0, line))
        )
    across = ratio * cosine
    along = where(squared > 1e-6, (1 - across) / squared, 1 / 3)
    return where(cosine + 1 > margin, squared, math.nan), across, along


@inlined
def _ball_logs(
    points: NDArray, vector: int, x: NDArray, width: int, logs: NDArray
) -> tuple[Vector, Vector, Vector]:
    """As `_sphere_logs`, in the unit Poincaré ball, with coth for cot and an orthonormal frame at `x`."""
    chord, room, own_room = full(points, 0.0), full(points, 1.0), full(points, 1.0)
    for line in range(width):
        here, there = spread(x, 0, line), load(points, line * _VECTORS + vector)
        store(logs, line, there - here)
        chord = chord + (there - here) * (there - here)
        room, own_room = room - there * there, own_room - here * here
    z = where(own_room > 0, chord / (room * own_room), math.nan)  # sinh²(θ/2)
    sinh, cosh = sqrt(z), sqrt(1 + z)
    series = 1 - z * (1 / 6 - z * (3 / 40 - z * (5 / 112 - z * (35 / 1152))))
    half_ratio = where(z < 1e-3, series, log(sinh + cosh) / sinh)
    ratio, squared = half_ratio / cosh, 4 * z * half_ratio * half_ratio
    for line in range(width):
        store(logs, line, 2 * ratio * (load(logs, line) / room - z * spread(x, 0, line)))
    across = ratio * (1 + 2 * z)
    return squared, across, where(squared > 1e-6, (1 - across) / squared, -1 / 3)


@inlined
def _eigenvalues(
    xx: Vector, xy: Vector, xz: Vector, yy: Vector, yz: Vector, zz: Vector
) -> tuple[Vector, Vector, Vector]:
    """Ascending eigenvalues of positive definite matrices of trace 3."""
    a, b, c = xx - 1, yy - 1, zz - 1
    variance = (a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) * (1 / 6) + 1e-60
    width = sqrt(variance)
    skew = (a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)) / (
        2 * variance * width
    )
    lowest_apart = skew < 0
    # The root of 4t³ - 3t = |skew| near 1 is well conditioned, and gives the eigenvalue that stands apart.
    size = where(lowest_apart, -skew, skew)
    root = 0.86609 + size * (0.16521 + size * (-0.04064 + size * 0.00937))
    for _ in range(2):
        root = (8 * root * root * root + size) / (12 * root * root - 3)
    apart = 1 + 2 * width * where(lowest_apart, -root, root)
    # The others follow from the trace and the determinant. Elimination keeps small ones accurate.
    minor, mixed = xx * yy - xy * xy, xx * yz - xy * xz
    product = (minor * (xx * zz - xz * xz) - mixed * mixed) / (xx * apart)
    half_sum = (3 - apart) * 0.5
    discriminant = half_sum * half_sum - product
    upper = half_sum + sqrt(where(discriminant > 0, discriminant, 0.0))
    lower = product / upper
    low, middle = where(lowest_apart, apart, lower), where(lowest_apart, lower, upper)
    return low, middle, where(lowest_apart, upper, apart)


@inlined
def _spd_logs(points: NDArray, vector: int, whitening: NDArray, logs: NDArray) -> None:
    """log Z is the quadratic in Z that interpolates log at its eigenvalues, so no eigenvector is needed."""
    for line in range(6):
        store(logs, line, _combination(points, vector, whitening, line, 6))
    size = (load(logs, 0) + load(logs, 3) + load(logs, 5)) * (1 / 3)
    diagonal = 1 / size
    off = diagonal * (1 / _ROOT_TWO)
    xx, yy, zz = load(logs, 0) * diagonal, load(logs, 3) * diagonal, load(logs, 5) * diagonal
    xy, xz, yz = load(logs, 1) * off, load(logs, 2) * off, load(logs, 4) * off
    low, middle, high = _eigenvalues(xx, xy, xz, yy, yz, zz)
    # Equal eigenvalues are moved apart, which changes the result by the square of the gap.
    low = where(low < middle * (1 - 1e-7), low, middle * (1 - 1e-7))
    high = where(high > middle * (1 + 1e-7), high, middle * (1 + 1e-7))
    linear = log(low / middle) / (low - middle)
    quadratic = (log(high / middle) / (high - middle) - linear) / (high - low)
    constant = where(low > 0, log(middle * size), math.nan)
    linear = linear + quadratic * (middle - low)
    xx, yy, zz = xx - middle, yy - middle, zz - middle
    store(logs, 0, constant + linear * xx + quadratic * (xx * xx + xy * xy + xz * xz))
    store(logs, 1, _ROOT_TWO * (linear * xy + quadratic * (xy * (xx + yy) + xz * yz)))
    store(logs, 2, _ROOT_TWO * (linear * xz + quadratic * (xz * (xx + zz) + xy * yz)))
    store(logs, 3, constant + linear * yy + quadratic * (xy * xy + yy * yy + yz * yz))
    store(logs, 4, _ROOT_TWO * (linear * yz + quadratic * (yz * (yy + zz) + xy * xz)))
    store(logs, 5, constant + linear * zz + quadratic * (xz * xz + yz * yz + zz * zz))


@inlined
def _add_moments(logs: NDArray, width: int, weight: Vector, moment_weight: Vector, totals: NDArray) -> None:
    for i in range(width):
        _add(totals, width * width + i, weight * load(logs, i))
        weighted = moment_weight * load(logs, i)
        for j in range(i + 1):
            _add(totals, width * i + j, weighted * load(logs, j))


@inlined
def _select(weights: NDArray, cut: float, selected: NDArray) -> int:
    found = np.uint64(0)
    for column in range(len(weights)):
        selected[found] = column
        found += np.uint64(abs(weights[column]) > cut)
    return int(np.int64(found))


@inlined
def _gather(source: NDArray, chosen: NDArray, out: NDArray, padding: float) -> None:
    for k in range(len(chosen)):
        out[k] = source[chosen[k]]
    for k in range(len(chosen), len(out)):
        out[k] = padding


@inlined
def _sum_row(
    geometry: int,
    width: int,
    columns: NDArray,
    weights: NDArray,
    selected: NDArray,
    frame: NDArray,
    antipodal: float,
    scratch: tuple[NDArray, NDArray, NDArray],
) -> None:
    points, logs, totals = scratch
    for start in range(0, len(selected), _VECTORS * _LANES):
        chosen = selected[start : start + _VECTORS * _LANES]
        # Spare lanes repeat a real point, with no weight.
        _gather(weights, chosen, points[width], 0.0)
        for line in range(width):
            _gather(columns[line], chosen, points[line], columns[line, chosen[0]])
        for vector in range(-(-len(chosen) // _LANES)):
            weight = load(points, width * _VECTORS + vector)
            if geometry == SPD:
                _spd_logs(points, vector, frame, logs)
                _add_moments(logs, width, weight, weight, totals)
            else:
                if geometry == BALL:
                    squared, across, along = _ball_logs(points, vector, frame, width, logs)
                else:
                    margin = antipodal * where(weight < 0, -weight, weight)
                    squared, across, along = _sphere_logs(
                        points, vector, frame, width, geometry == PROJECTIVE, margin, logs
                    )
                _add_moments(logs, width, weight, weight * along, totals)
                _add(totals, width * (width + 1), weight * squared)
                _add(totals, width * (width + 1) + 1, weight * across)


@cache
def compile_sum_moments(geometry: int, width: int) -> Callable[..., None]:
    """The loop over rows, unrolled for `width` coordinates."""
    # Numba notices edits only to this file, but it keys the cache on what a function closes over.
    lanes_version = hashlib.sha256(inspect.getsource(lanes).encode()).hexdigest()

    def sum_moments(
        columns: NDArray,
        weights: NDArray,
        sums: NDArray,
        cut: float,
        frames: NDArray,
        rows: NDArray,
        out: NDArray,
        margin: float,
    ) -> None:
        """Write to `out` (b, (d + 2) d) the lower triangle of the second moment, the sum and two scalars.

        `columns` (d, n) holds the points, and `frames` the mean (b, 1, d) or its whitening (b, 6, 6) for each
        of `rows` (b,). Weights no larger than `cut` times their row's sum are skipped.
        """
        _ = lanes_version
        selected, totals = np.empty(weights.shape[1], np.uint32), np.empty((out.shape[1], _LANES))
        scratch = np.empty((width + 1, _VECTORS * _LANES)), np.empty((width, _LANES)), totals
        for index, row in enumerate(rows):
            totals.fill(0.0)
            found = _select(weights[row], cut * sums[row], selected)
            antipodal = margin / sums[row]
            _sum_row(
                geometry, width, columns, weights[row], selected[:found], frames[index], antipodal, scratch
            )
            for line in range(len(totals)):
                out[index, line] = totals[line].sum()

    return entry_point(sum_moments, error_model="numpy")
