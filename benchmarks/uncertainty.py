"""Prediction intervals and diagnostics, on a sphere whose northern half is three times as noisy."""

from collections.abc import Iterator

import numpy as np

import torchkreg as tk
from benchmarks.harness import Result, best_times, in_fresh_process, peak_megabytes, speedup, timed

COVERAGE = 0.9


def sample(n: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    places, y, truth = tk.datasets.sphere_regression(n, noise=0.15, seed=seed)
    return tk.embeddings.LonLat()(places).numpy(), (
        truth + (y - truth) * (1 + 2 * (places[:, 1] > 0))
    ).numpy()


def interval_score(lower: np.ndarray, upper: np.ndarray, y: np.ndarray) -> float:
    """The width, plus a fine for each miss. The true quantiles minimise it."""
    missed = (lower - y).clip(0) + (y - upper).clip(0)
    return float(np.mean(upper - lower + 2 / (1 - COVERAGE) * missed))


def against_mapie(n: int) -> Iterator[Result]:
    from mapie.regression import CrossConformalRegressor
    from sklearn.kernel_ridge import KernelRidge

    (x, y), (query, truth) = sample(n), sample(2000, seed=1)

    def ours() -> tuple[np.ndarray, ...]:
        model = tk.KernelRidge(beta=3, penalty=0.1, intercept=False).fit(x, y)
        return tuple(end.numpy() for end in tk.Conformal(model).interval(query, COVERAGE)[1:])

    def theirs() -> tuple[np.ndarray, ...]:
        model = CrossConformalRegressor(KernelRidge(alpha=0.1, kernel="rbf", gamma=3), COVERAGE, cv=5)
        return tuple(model.fit_conformalize(x, y).predict_interval(query)[1][:, :, 0].T)

    case, peer = f"ridge with 90% intervals, n = {n:,}, m = 2000", "MAPIE's CV+, five folds"
    yield speedup(case, peer, *best_times(ours, theirs), at_least=2)
    scores = [interval_score(*method(), truth) for method in (ours, theirs)]
    detail = f"{scores[0]:.3f} against {scores[1]:.3f}"
    yield Result(case, peer, scores[0] / scores[1], "× its interval score", at_most=1, detail=detail)


def costs(n: int) -> tuple[dict[str, float], float]:
    """The time of each call as a multiple of the fit's or the prediction's, and the peak memory."""
    (x, y), query = (part.astype(np.float32) for part in sample(n)), sample(n, seed=1)[0].astype(np.float32)
    model = tk.ExtrinsicSmoother()
    tk.Conformal(model.fit(x[:5000], y[:5000])).interval(query[:5000])
    fit, conformal = timed(lambda: model.fit(x, y))[0], tk.Conformal(model)
    ratios = {"calibration": timed(lambda: conformal.interval(query[:1]))[0] / fit}
    calls = {
        "intervals": lambda: conformal.interval(query),
        "effective sample size": lambda: tk.diagnostics.effective_sample_size(model, query),
        "far from the data": lambda: tk.diagnostics.is_far(model, query),
        "five heaviest rows": lambda: tk.diagnostics.heaviest(model, query),
    }
    predict, *times = best_times(lambda: model.predict(query), *calls.values(), budget=0.1)
    return ratios | {name: time / predict for name, time in zip(calls, times, strict=True)}, peak_megabytes()


def run() -> Iterator[Result]:
    for n in 500, 4000:
        yield from against_mapie(n)
    ratios, megabytes = in_fresh_process(costs, 100_000)
    for name, ratio in ratios.items():
        peer = "our `fit`" if name == "calibration" else "our `predict`"
        yield Result(f"{name}, smoother, m = n = 100,000", peer, ratio, "× its time")
    yield Result("all of those", "a float32 matrix of weights: 40,000 MB", megabytes, "MB", at_most=1024)
