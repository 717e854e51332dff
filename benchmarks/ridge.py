"""Kernel ridge against scikit-learn, himalaya and GPyTorch, on the CPU."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sklearn.kernel_ridge import KernelRidge as ScikitRidge
from torch import Tensor

from benchmarks.harness import Result, best_times, in_fresh_process, peak_megabytes, seconds, speedup, timed
from torchkreg import KernelRidge, KernelRidgeDiscriminant
from torchkreg.datasets import two_class_mixture
from torchkreg.solvers import KernelOperator
from torchkreg.solvers.sizes import SIZES

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
PENALTIES = np.arange(1, 101) / 1000
WIDE = {"rows": 50_000, "width": 16, "bandwidth": 4.0, "penalty": 0.1}
PEER_ITERATIONS, PEER_RANK, PEER_ROWS = 16, 100, 2000


def table(name: str) -> np.ndarray | None:
    return np.loadtxt(DATA / name, delimiter=",", skiprows=1) if (DATA / name).exists() else None


def mixture(n: int) -> tuple[Tensor, Tensor, Any]:
    """With the book's own means where they are at hand."""
    means = table("esl_mixture_means.csv")
    return two_class_mixture(n, means=None if means is None else means[:, :2])


def low_rank() -> Iterator[Result]:
    x, labels, _ = mixture(4000)
    x, y = x.numpy(), 2.0 * labels.numpy() - 1

    def path(solver: str | None = None) -> Any:
        return KernelRidge(beta=1, penalty=PENALTIES[0], solver=solver).fit(x, y).path(PENALTIES)

    ours, theirs = best_times(path, lambda: ScikitRidge(kernel="rbf", gamma=1).fit(x, y))
    fast, exact = path(), path("exact")
    columns = "leave_one_out", "gcv", "degrees_of_freedom", "rate"
    error = max((getattr(fast, name) / getattr(exact, name) - 1).abs().max().item() for name in columns)
    case = "Mixture, n = 4000: fit and a path of 100 penalties"
    yield speedup(case, "one scikit-learn fit", ours, theirs, 2, f"solver {fast.solver}")
    yield Result(case, "the exact path", error, "relative error", at_most=1e-6)


def full_rank() -> Iterator[Result]:
    from himalaya.kernel_ridge import solve_multiple_kernel_ridge_random_search as search
    from sklearn.metrics.pairwise import rbf_kernel

    data, name = table("spambase.csv"), "Spambase"
    if data is None:
        data, name = np.random.default_rng(0).normal(size=(4601, 58)), "Normal points"
    x = (data[:, :-1] - data[:, :-1].mean(0)) / data[:, :-1].std(0)
    y, beta, name = np.where(data[:, -1] > 0, 1.0, -1.0), 1 / 57, f"{name}, 4601 × 57"
    model = KernelRidge(beta=beta, penalty=1, intercept=False)
    peer = ScikitRidge(kernel="rbf", gamma=beta)

    def fit() -> KernelRidge:
        return KernelRidge(beta=beta, penalty=1, intercept=False).fit(x, y)

    ours, theirs = best_times(fit, lambda: peer.fit(x, y), budget=2)
    gap = np.abs(model.fit(x, y).predict(x[:500]).numpy() - peer.predict(x[:500])).max()
    yield speedup(f"{name}: one fit", "scikit-learn", ours, theirs, 1.5, f"predictions differ by {gap:.0e}")

    ours = timed(lambda: fit().path(PENALTIES))[0]
    rows, kernel = np.arange(len(x)), rbf_kernel(x, gamma=beta)[None]
    fold = [(rows[rows % 5 > 0], rows[rows % 5 == 0])]
    options = {"n_iter": 1, "alphas": PENALTIES, "cv": fold, "return_weights": None, "progress_bar": False}
    theirs = 5 * timed(lambda: search(kernel, y[:, None], **options, n_alphas_batch=10))[0]
    note = "the peer's time is five times that of one fold, without its kernel matrix or refit"
    yield speedup(f"{name}: fit and a path of 100 penalties", "himalaya, five folds", ours, theirs, 5, note)


def wide_data() -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(int(WIDE["rows"]), int(WIDE["width"]) + 1, dtype=torch.float64, generator=generator)
    return x[:, 1:].contiguous(), (x[:, 1:].sum(1) / 2).sin() + x[:, 1] * x[:, 2] / 2 + 0.3 * x[:, 0]


def wide_fit() -> tuple[float, float, Any]:
    x, y = wide_data()
    options: dict[str, Any] = {"bandwidth": WIDE["bandwidth"], "penalty": WIDE["penalty"], "intercept": False}
    KernelRidge(**options, solver="cg").fit(x[:2000], y[:2000])  # Load the compiled loops.
    time, model = timed(lambda: KernelRidge(**options).fit(x, y))
    return time, peak_megabytes(), model.report


def gpytorch_progress() -> tuple[float, float]:
    """The seconds and residual of GPyTorch's first iterations.

    Its matrix would take 20 GB, so it makes rows in blocks, and that is timed on some of them. The
    iterations themselves run on our product, which gives the same numbers sooner.
    """
    import gpytorch
    from linear_operator.operators import KernelLinearOperator
    from linear_operator.utils import linear_cg

    (x, y), kernel = wide_data(), gpytorch.kernels.RBFKernel().double()
    kernel.lengthscale, y = WIDE["bandwidth"], y[:, None]
    lazy = KernelLinearOperator(x, x, lambda a, b: kernel(a, b).to_dense())
    operator = KernelOperator(x, x.new_tensor(WIDE["bandwidth"]), KernelRidge().kernel)

    def product(vectors: Tensor) -> Tensor:
        return operator.product(vectors) + WIDE["penalty"] * vectors

    def blocks(size: int) -> float:
        return timed(lambda: [kernel(part, x) @ y for part in x[:PEER_ROWS].split(size)])[0]

    with torch.no_grad(), gpytorch.settings.max_preconditioner_size(PEER_RANK), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        system = lazy.add_diagonal(x.new_tensor(WIDE["penalty"]))
        setup, (preconditioner, *_) = timed(system._preconditioner)  # noqa: SLF001
        one_pass = min(blocks(64), blocks(500)) * len(x) / PEER_ROWS
        limits = {"max_iter": PEER_ITERATIONS, "max_tridiag_iter": 0}
        solution = linear_cg(product, y, tolerance=1e-6, preconditioner=preconditioner, **limits)
        return setup + PEER_ITERATIONS * one_pass, ((y - product(solution)).norm() / y.norm()).item()


def conjugate_gradients() -> Iterator[Result]:
    ours, megabytes, report = in_fresh_process(wide_fit)
    theirs, residual = gpytorch_progress()
    case = "n = 50,000, D = 16: one fit"
    note = (
        f"a lower bound: {report.solver} reached a residual of {report.residual:.0e}, and the peer was "
        f"stopped at {residual:.0e} after {PEER_ITERATIONS} iterations, timed on {PEER_ROWS} of the rows"
    )
    yield speedup(case, f"GPyTorch's conjugate gradients, rank {PEER_RANK}", ours, theirs, 2, note)
    yield Result(case, "peak memory", megabytes / 1024, "GB", at_most=2)


def arm(n: int, noise: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Angles and noisy distances from a planar arm's tip to a point, then queries and their truth."""
    generator = torch.Generator().manual_seed(0)
    x = (torch.rand(504_000, 8, generator=generator).double() * 2 - 1) * 3**0.5
    angles = (0.7 * x).cumsum(1)
    truth = (angles.cos().sum(1) - 2).hypot(angles.sin().sum(1) - 1)
    truth = (truth - truth.mean()) / truth.std()
    y = truth + noise * torch.randn(len(x), generator=generator)
    return x[:n], y[:n], x[-4000:], truth[-4000:]


def averaging() -> Iterator[Result]:
    """With parts a sixteenth of their usual size, so that the whole fit can be compared."""

    def error(n: int, noise: float, penalty: float, solver: str) -> float:
        x, y, query, truth = arm(n, noise)
        model = KernelRidge(bandwidth=8, penalty=penalty, kernel="matern32", solver=solver, tolerance=1e-2)
        with patch.dict(SIZES, cpu=SIZES["cpu"]._replace(cg=8192)):
            return (model.fit(x, y).predict(query) - truth).square().mean().sqrt().item()

    for data in ((0.02, 1e-4), (0.3, 1e-2)):
        ours = [error(n, *data, "averaged") for n in (8192, 8193, 16_384, 32_768)]
        centres, whole = (error(32_768, *data, solver) for solver in ("nystrom", "cg"))
        case = f"Arm, noise {data[0]}, n = 32,768: the average of four parts"
        detail = f"{', '.join(f'{e:.3f}' for e in ours)} from 8192 rows up; the whole fit has {whole:.3f}"
        yield Result(case, "2048 centres", ours[-1] / centres, "× the error", at_most=1, detail=detail)


def default_fit(n: int) -> tuple[float, float, float, Any]:
    x, y, truth = mixture(n)
    KernelRidgeDiscriminant().fit(x[:2000], y[:2000])
    time, model = timed(lambda: KernelRidgeDiscriminant().fit(x, y))
    return time, peak_megabytes(), truth.error(model.predict) - truth.bayes_error, model.report


def a_million() -> Iterator[Result]:
    smaller = in_fresh_process(default_fit, 100_000)[0]
    time, megabytes, excess, report = in_fresh_process(default_fit, 1_000_000)
    case = "Mixture, n = 1,000,000, all defaults"
    detail = f"{seconds(time)} against {seconds(smaller)}; {report.solver}, rank {report.rank}"
    yield Result(case, "n = 100,000", time / smaller, "× the time", at_most=12, detail=detail)
    yield Result(case, "the Bayes rule", excess, "more test error", at_most=0.002)
    yield Result(case, "peak memory", megabytes / 1024, "GB", at_most=4)


def prediction() -> Iterator[Result]:
    for n, m, width in ((200, 1, 2), (1000, 100, 10), (4000, 4000, 57), (4000, 10_000, 2)):
        x, query = np.split(np.random.default_rng(0).normal(size=(n + m, width)), [n])
        models = KernelRidge(beta=1 / width, penalty=1), ScikitRidge(kernel="rbf", gamma=1 / width)
        calls = [partial(model.fit(x, x[:, 0]).predict, query) for model in models]
        case = f"Predict {m:,} queries from {n:,} points, D = {width}"
        # In turns, each library's idle threads would spin against the other's.
        ours, theirs = (best_times(call, budget=0.3)[0] for call in calls)
        yield speedup(case, "scikit-learn", ours, theirs, 1)


def episodes(batch: int, n: int, m: int, width: int) -> Iterator[Result]:
    import gpytorch

    query, x, y = torch.randn(batch, m, width), torch.randn(batch, n, width), torch.randn(batch, n, 5)
    model, kernel = KernelRidge(beta=1 / width, penalty=1, intercept=False), gpytorch.kernels.RBFKernel()
    kernel.lengthscale = (width / 2) ** 0.5

    def theirs() -> Tensor:
        return kernel(query, x) @ kernel(x).add_jitter(1.0).solve(y)

    def step(call: Callable[[], Tensor]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(call().sum(), (query, x))

    calls = lambda: model(query, x, y), theirs
    x, query = x.requires_grad_(), query.requires_grad_()
    case, note = f"{batch} episodes of {n} points and {m} queries, D = {width}", "we solve in float64"
    for name, wrap in (("forward", torch.no_grad()), ("forward and backward", step)):
        ours, peer = best_times(*map(wrap, calls), budget=0.3)
        yield speedup(f"{case}: {name}", "GPyTorch, float32", ours, peer, 1, note)


def small_calls() -> Iterator[Result]:
    yield from prediction()
    for shape in ((1, 25, 75, 64), (256, 25, 75, 64), (1024, 5, 15, 16), (32, 100, 100, 512)):
        yield from episodes(*shape)


def run() -> Iterator[Result]:
    for part in (low_rank, full_rank, small_calls, conjugate_gradients, averaging, a_million):
        yield from part()
