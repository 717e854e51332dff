"""Numba loops that sum the logarithms of many points, and their second moments.

Each row's points that matter are gathered into a small buffer, one coordinate a line. The loops over it use
only arithmetic and square roots, so that they run on the vector lanes.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

SPHERE, PROJECTIVE, SPD = range(3)

_BUFFER = 256
# Lines of the buffer: up to eight coordinates from 0, then these.
_LOGS, _WEIGHT, _MOMENT_WEIGHT, _COSINE, _SCALE, _LINES = 8, 16, 17, 18, 19, 20
_ROOT_TWO = math.sqrt(2)

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "cache": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
}
_compiled, _inlined = numba.njit(**_OPTIONS), numba.njit(inline="always", **_OPTIONS)

# φ / sin φ on [0, π/2] as a polynomial in 2 cos φ - 1, highest power first. Its error is below 1e-14.
_ARC_RATIO = tuple(
    np.polynomial.chebyshev.cheb2poly(
        np.polynomial.chebyshev.chebinterpolate(lambda t: 1 / np.sinc(np.arccos((t + 1) / 2) / np.pi), 17)
    )[::-1]
)
# atanh(u) / u as a polynomial in u², exact to rounding for |u| < 0.172.
_ATANH = tuple(1 / (2 * power + 1) for power in range(9, -1, -1))


@intrinsic
def _reinterpret(context: Any, value: Any) -> Any:
    """The bits of a float64 as an int64, or the reverse."""
    other = numba.int64 if value == numba.float64 else numba.float64
    return other(value), lambda target, builder, _, args: builder.bitcast(
        args[0], target.get_value_type(other)
    )


@_inlined
def _polynomial(coefficients: tuple[float, ...], t: float) -> float:
    value = 0.0
    for index in range(len(coefficients)):
        value = value * t + coefficients[index]
    return value


@_inlined
def _log(value: float) -> float:
    """log of a positive number. The library's is a call, which would keep a loop off the vector lanes."""
    exponent = (_reinterpret(value * _ROOT_TWO) >> 52) - 1023  # type: ignore[call-arg]
    mantissa = _reinterpret(_reinterpret(value) - (exponent << 52))  # type: ignore[call-arg]
    u = (mantissa - 1) / (mantissa + 1)
    return np.int32(exponent) * math.log(2) + 2 * u * _polynomial(_ATANH, u * u)


@_compiled
def _combine(buffer: NDArray, target: int, coefficients: NDArray, count: int) -> None:
    """Write a linear combination of the coordinates to the line `target`."""
    out = buffer[target]
    out[:count] = 0
    for line in range(len(coefficients)):
        source, coefficient = buffer[line], coefficients[line]
        for k in range(count):
            out[k] += coefficient * source[k]


@_compiled
def _sphere_logs(
    buffer: NDArray, x: NDArray, count: int, projective: bool, antipodal: float, scalars: NDArray
) -> None:
    """Adds Σ w θ², or NaN near an antipode, and Σ w θ cot θ to `scalars`."""
    _combine(buffer, _COSINE, x, count)
    energy = across = 0.0
    for k in range(count):
        weight, signed = buffer[_WEIGHT, k], buffer[_COSINE, k]
        sign = -1.0 if projective & (signed < 0) else 1.0
        cosine = sign * signed
        half_cosine = math.sqrt(0.5 + 0.5 * cosine)
        half_ratio = _polynomial(_ARC_RATIO, 2 * half_cosine - 1)
        ratio, squared = half_ratio / half_cosine, 2 * (1 - cosine) * half_ratio * half_ratio
        energy += weight * (squared if cosine > antipodal - 1 else math.nan)
        across += weight * ratio * cosine
        # The Hessian is θ cot θ across the arc and 1 along it; the logarithm's square carries the difference.
        buffer[_MOMENT_WEIGHT, k] = weight * ((1 - ratio * cosine) / squared if squared > 1e-6 else 1 / 3)
        buffer[_SCALE, k] = sign * ratio
    scalars[0] += energy
    scalars[1] += across
    cosines, scales = buffer[_COSINE], buffer[_SCALE]
    for line in range(len(x)):
        source, out, centre = buffer[line], buffer[_LOGS + line], x[line]
        for k in range(count):
            out[k] = scales[k] * (source[k] - cosines[k] * centre)


@_inlined
def _eigenvalues(
    xx: float, xy: float, xz: float, yy: float, yz: float, zz: float
) -> tuple[float, float, float]:
    """Ascending eigenvalues of a positive definite matrix of trace 3."""
    a, b, c = xx - 1, yy - 1, zz - 1
    variance = (a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6 + 1e-60
    spread = math.sqrt(variance)
    skew = (a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)) / (
        2 * variance * spread
    )
    # The root of 4t³ - 3t = |skew| near 1 belongs to the eigenvalue that stands apart, and is well conditioned.
    size = min(abs(skew), 1.0)
    root = 0.86609 + size * (0.16521 + size * (-0.04064 + size * 0.00937))
    root = (8 * root * root * root + size) / (12 * root * root - 3)
    root = (8 * root * root * root + size) / (12 * root * root - 3)
    apart = 1 + 2 * spread * (root if skew >= 0 else -root)
    # The other two follow from the trace and from a determinant by elimination, which keeps small ones accurate.
    minor, mixed = xx * yy - xy * xy, xx * yz - xy * xz
    product = (minor * (xx * zz - xz * xz) - mixed * mixed) / (xx * apart)
    half_sum = (3 - apart) / 2
    upper = half_sum + math.sqrt(max(half_sum * half_sum - product, 0.0))
    lower = product / upper
    return (lower, upper, apart) if skew >= 0 else (apart, lower, upper)


@_compiled
def _spd_logs(buffer: NDArray, whitening: NDArray, count: int) -> None:
    """log Z is the quadratic in Z that interpolates log at its eigenvalues, so no eigenvector is needed."""
    for line in range(6):
        _combine(buffer, _LOGS + line, whitening[line], count)
    # Constant offsets in one flat array let the compiler see that the lines do not overlap.
    flat = buffer.reshape(-1)
    at = _LOGS * _BUFFER
    for k in range(count):
        xx, xy, xz = flat[at + k], flat[at + _BUFFER + k], flat[at + 2 * _BUFFER + k]
        yy, yz, zz = flat[at + 3 * _BUFFER + k], flat[at + 4 * _BUFFER + k], flat[at + 5 * _BUFFER + k]
        size = (xx + yy + zz) / 3
        diagonal, off = 1 / size, 1 / size * (1 / _ROOT_TWO)
        xx, yy, zz, xy, xz, yz = xx * diagonal, yy * diagonal, zz * diagonal, xy * off, xz * off, yz * off
        low, middle, high = _eigenvalues(xx, xy, xz, yy, yz, zz)
        # Parting equal nodes costs an error of the gap squared.
        low, high = min(low, middle * (1 - 1e-7)), max(high, middle * (1 + 1e-7))
        linear = _log(low / middle) / (low - middle)
        quadratic = (_log(high / middle) / (high - middle) - linear) / (high - low)
        constant = _log(middle * size) if low > 0 else math.nan
        linear += quadratic * (middle - low)
        xx, yy, zz = xx - middle, yy - middle, zz - middle
        flat[at + k] = constant + linear * xx + quadratic * (xx * xx + xy * xy + xz * xz)
        flat[at + _BUFFER + k] = _ROOT_TWO * (linear * xy + quadratic * (xy * (xx + yy) + xz * yz))
        flat[at + 2 * _BUFFER + k] = _ROOT_TWO * (linear * xz + quadratic * (xz * (xx + zz) + xy * yz))
        flat[at + 3 * _BUFFER + k] = constant + linear * yy + quadratic * (xy * xy + yy * yy + yz * yz)
        flat[at + 4 * _BUFFER + k] = _ROOT_TWO * (linear * yz + quadratic * (yz * (yy + zz) + xy * xz))
        flat[at + 5 * _BUFFER + k] = constant + linear * zz + quadratic * (xz * xz + yz * yz + zz * zz)


@_compiled
def _add_moments(buffer: NDArray, moment_weights: NDArray, count: int, out: NDArray) -> None:
    width, weights = out.shape[1], buffer[_WEIGHT]
    for i in range(width):
        first, total = buffer[_LOGS + i], 0.0
        for k in range(count):
            total += weights[k] * first[k]
        out[width, i] += total
        for j in range(i + 1):
            second, total = buffer[_LOGS + j], 0.0
            for k in range(count):
                total += moment_weights[k] * first[k] * second[k]
            out[i, j] += total
            out[j, i] = out[i, j]


@_compiled
def _list_kept(weights: NDArray, cut: float, kept: NDArray) -> int:
    found = np.uint64(0)
    for column in range(len(weights)):
        kept[found] = column
        found += np.uint64(abs(weights[column]) > cut)
    return int(np.int64(found))


@_compiled
def _gather(source: NDArray, chosen: NDArray, out: NDArray) -> None:
    for k in range(len(chosen)):
        out[k] = source[chosen[k]]


@_compiled
def sum_moments(
    geometry: int,
    columns: NDArray,
    weights: NDArray,
    cuts: NDArray,
    frames: NDArray,
    rows: NDArray,
    out: NDArray,
    first: int,
    stride: int,
    antipodal: float,
) -> None:
    """For every `stride`-th of `rows`, add to `out` (b, d + 2, d) the second moment, the sum and two scalars.

    `columns` (d, n) holds the points, and `frames` each current mean (b, 1, d) or its whitening (b, 6, 6).
    Weights no larger than a row's cut are skipped.
    """
    width = len(columns)
    buffer = np.zeros((_LINES, _BUFFER))
    kept = np.empty(weights.shape[1], np.uint32)
    for index in range(first, len(rows), stride):
        row = rows[index]
        found = _list_kept(weights[row], cuts[row], kept)
        for start in range(0, found, _BUFFER):
            chosen = kept[start : min(start + _BUFFER, found)]
            count = len(chosen)
            _gather(weights[row], chosen, buffer[_WEIGHT])
            for line in range(width):
                _gather(columns[line], chosen, buffer[line])
            if geometry == SPD:
                _spd_logs(buffer, frames[index], count)
            else:
                scalars = out[index, width + 1]
                _sphere_logs(buffer, frames[index, 0], count, geometry == PROJECTIVE, antipodal, scalars)
            _add_moments(buffer, buffer[_WEIGHT if geometry == SPD else _MOMENT_WEIGHT], count, out[index])
