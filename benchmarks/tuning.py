"""Choosing the bandwidth and predicting, with noise 0.3. Errors are against the true function."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.harness import Result, best_times, seconds, speedup, timed
from torchkreg import ExtrinsicSmoother

Problem = tuple[np.ndarray, np.ndarray, np.ndarray]  # x, y and the truth


def noisy(x: np.ndarray, truth: np.ndarray) -> Problem:
    return x, truth + 0.3 * np.random.default_rng(1).standard_normal(len(x)), truth


def cube(n: int, width: int) -> Problem:
    x = np.random.default_rng(0).random((n, width))
    return noisy(x, np.sin(8 * x).sum(1))


def sphere(n: int) -> Problem:
    x = peers.sphere(n, 3, device="cpu").double().numpy()
    return noisy(x, np.sin(5 * x[:, 0]) * x[:, 1] + np.cos(3 * x[:, 2]))


def ours(x: np.ndarray, y: np.ndarray, **options: object) -> np.ndarray:
    return ExtrinsicSmoother(**options).fit(x, y).predict(x).numpy()


def fast_lpr(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from fastlpr import cv_fastlpr

    bandwidths = np.geomspace(0.01, 1, 20)[:, None].repeat(x.shape[1], 1)  # in standard deviations
    return cv_fastlpr(x, y, bandwidths, {"order": 0}).yhat.ravel()


def measured(method: Callable, problem: Problem) -> tuple[float, float]:
    """Seconds, and the root mean square error."""
    elapsed, predictions = timed(lambda: method(*problem[:2]))
    return elapsed, float(np.sqrt(np.mean((predictions - problem[2]) ** 2)))


def against_fast_lpr(width: int, target: float) -> Iterator[Result]:
    for method in ours, fast_lpr:
        measured(method, cube(10_000, width))
    (elapsed, error), (theirs, their_error) = (measured(f, cube(100_000, width)) for f in (ours, fast_lpr))
    case = f"tune and predict, n = 100,000, D = {width}, float64"
    yield speedup(case, "fastLPR, 20 bandwidths", elapsed, theirs, target)
    detail = f"{error:.4f} against {their_error:.4f}"
    yield Result(case, "fastLPR", error / their_error, "× its error", at_most=1.05, detail=detail)


def local_linear() -> Result:
    from kernelsmooth import LocalLinearRegression

    x, y, _ = sphere(10_000)
    # The peer whitens its inputs, so its bandwidth is in standard deviations.
    peer = LocalLinearRegression(0.15 / x.std(), diag_cov=True)
    times = best_times(
        partial(ours, x, y, bandwidth=0.15, degree=1), lambda: peer.fit(x, y).predict(x[:1000])
    )
    case, note = "degree 1, m = n = 10,000, D = 3, float64", "peer timed on 1000 queries"
    return speedup(case, "kernelsmooth", times[0], 10 * times[1], 30, note)


def run() -> Iterator[Result]:
    yield from against_fast_lpr(1, 2)
    yield from against_fast_lpr(2, 5)
    small, large = (measured(ours, sphere(n))[0] for n in (100_000, 1_000_000))
    case, detail = "tune and predict, n = 1,000,000, sphere", f"{seconds(large)} against {seconds(small)}"
    yield Result(case, "n = 100,000", large / small, "× its time", at_most=25, detail=detail)
    yield local_linear()
