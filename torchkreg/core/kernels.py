"""Each radial profile and its slope, written once for every back end.

A profile gives log K as a function of s = (distance / bandwidth)², and its slope is d log K / ds.
The formulas use only operators, literals and `xp.sqrt`, `xp.log` and `xp.where`, so that Numba
and Triton can compile them with their own `xp`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch as xp

Formula = Callable[[Any], Any]


def gaussian(s: Any) -> Any:
    return -0.5 * s


def gaussian_slope(s: Any) -> Any:
    return -0.5


def laplace(s: Any) -> Any:
    return -xp.sqrt(s)


def laplace_slope(s: Any) -> Any:
    # The cusp has no slope. Zero is the subgradient that favours no direction.
    return xp.where(s > 0, -0.5 / xp.sqrt(xp.where(s > 0, s, 1.0)), 0.0)


def matern32(s: Any) -> Any:
    r = xp.sqrt(3 * s)
    return xp.log(1 + r) - r


def matern32_slope(s: Any) -> Any:
    return -1.5 / (1 + xp.sqrt(3 * s))


def matern52(s: Any) -> Any:
    r = xp.sqrt(5 * s)
    return xp.log(1 + r + s * 5 / 3) - r


def matern52_slope(s: Any) -> Any:
    r = xp.sqrt(5 * s)
    return -(1 + r) * 5 / (6 + 6 * r + 10 * s)


# Past its reach a compact kernel continues as exp(-1000 s). That underflows to exactly zero beside
# any point in reach, and gives a query with none in reach the value of its nearest points.
def epanechnikov(s: Any) -> Any:
    return xp.where(s < 1, xp.log(xp.where(s < 1, 1 - s, 1.0)), -1000 * s)


def epanechnikov_slope(s: Any) -> Any:
    return xp.where(s < 1, -1 / xp.where(s < 1, 1 - s, 1.0), -1000.0)


def tricube(s: Any) -> Any:
    u = 1 - s * xp.sqrt(s)
    return xp.where(u > 0, 3 * xp.log(xp.where(u > 0, u, 1.0)), -1000 * s)


def tricube_slope(s: Any) -> Any:
    r = xp.sqrt(s)
    u = 1 - s * r
    return xp.where(u > 0, -4.5 * r / xp.where(u > 0, u, 1.0), -1000.0)


@dataclass(frozen=True)
class Kernel:
    """A radial kernel. Write your own as `Kernel("cauchy", lambda s: -torch.log1p(s))`.

    Attributes:
        name: What the kernel is called in messages and state dicts.
        log_profile: Maps a tensor s = (distance / bandwidth)² to log K, element by element.
        slope: d log K / ds. Only the built-in kernels need it; autograd serves the others.
        positive_definite: Whether kernel ridge may use it.
        max_slope: A bound on |slope|, which limits how far an error in s moves the weights.
        float32_floor: A query whose log mass is lower than this is reduced again in float64.
        compact: Whether K vanishes beyond one bandwidth.
        terms: The kernels that this one is the mean of, if any. Each takes an equal run of the columns.
    """

    name: str
    log_profile: Formula
    slope: Formula | None = None
    positive_definite: bool = False
    max_slope: float = math.inf
    float32_floor: float = -24.0
    compact: bool = False
    terms: tuple["Kernel", ...] = ()

    def split(self, points: Any) -> list[tuple["Kernel", Any]]:
        """Each radial kernel in this one, with its columns of `points` (..., D)."""
        if not self.terms:
            return [(self, points)]
        if points.shape[-1] % len(self.terms):
            raise ValueError(
                f"the kernel {self.name!r} gives each of its {len(self.terms)} terms an equal share of the "
                f"embedding's columns, but there are {points.shape[-1]}"
            )
        return list(zip(self.terms, points.chunk(len(self.terms), -1), strict=True))


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("gaussian", gaussian, gaussian_slope, positive_definite=True, max_slope=0.5),
        Kernel("laplace", laplace, laplace_slope, positive_definite=True),
        Kernel("matern32", matern32, matern32_slope, positive_definite=True, max_slope=1.5),
        Kernel("matern52", matern52, matern52_slope, positive_definite=True, max_slope=5 / 6),
        Kernel("epanechnikov", epanechnikov, epanechnikov_slope, float32_floor=-0.7, compact=True),
        Kernel("tricube", tricube, tricube_slope, float32_floor=-4.0, compact=True),
    )
}

SMOOTHEST_FIRST = tuple(KERNELS[name] for name in ("gaussian", "matern52", "matern32", "laplace"))

KernelLike = str | Kernel | Formula


def as_kernel(kernel: KernelLike, sums: bool = False) -> Kernel:
    """Look a kernel up by name, or wrap a function from s to log K. With `sums`, "+" may join names."""
    if isinstance(kernel, str) and "+" in kernel:
        terms = tuple(as_kernel(name.strip()) for name in kernel.split("+"))
        name, definite = "+".join(term.name for term in terms), all(term.positive_definite for term in terms)
        kernel = Kernel(name, terms[0].log_profile, positive_definite=definite, terms=terms)
    if isinstance(kernel, Kernel):
        if kernel.terms and not sums:
            raise ValueError(f"only a ridge takes a sum of kernels; got {kernel.name!r}")
        return kernel
    if isinstance(kernel, str) and kernel in KERNELS:
        return KERNELS[kernel]
    if callable(kernel):
        return Kernel("custom", kernel)
    raise ValueError(f"kernel must be one of {', '.join(KERNELS)}, or a function; got {kernel!r}")


def is_built_in(kernel: Kernel) -> bool:
    if kernel.terms:
        return all(map(is_built_in, kernel.terms))
    return kernel.name in KERNELS and KERNELS[kernel.name].log_profile is kernel.log_profile


def signature(kernel: Kernel) -> list[float]:
    """A few values of K, which tell apart kernels of one name."""
    return kernel.log_profile(xp.tensor([0.1, 0.7, 3, 20], dtype=xp.float64)).exp().tolist()
