"""Fits with no settings on public tables, beside CatBoost, GPyTorch and xRFM, on the CPU."""

import contextlib
import io
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

import torchkreg as tk
from benchmarks.harness import Result, seconds, skipped, speedup, timed
from benchmarks.ridge import DATA

SETS = (
    "yacht",
    "housing",
    "pendulum",
    "airfoil",
    "skillcraft",
    "parkinsons",
    "elevators",
    "kin40k",
    "pumadyn32nm",
)
TRAINING_ROWS, TEST_ROWS, LBFGS_STEPS = 2000, 3000, 30

Predict = Callable[[np.ndarray], Any]
Fit = Callable[[np.ndarray, np.ndarray], Predict]


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    query: np.ndarray
    truth: np.ndarray


class Score(NamedTuple):
    """A test error and the seconds of the fit, or the reason that there are none."""

    error: float = math.nan
    time: float = math.nan
    failure: str = ""

    def __str__(self) -> str:
        return self.failure or f"{self.error:.3g} in {seconds(self.time)}"


def auto_fit(x: np.ndarray, y: np.ndarray) -> Predict:
    return tk.auto_fit(x, y, classify=True if y.dtype == bool else None).predict


def default_ridge(x: np.ndarray, y: np.ndarray) -> Predict:
    return tk.KernelRidge().fit(x, y).predict


def catboost(x: np.ndarray, y: np.ndarray) -> Predict:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if y.dtype == bool else CatBoostRegressor
    model = kind(verbose=False, allow_writing_files=False, thread_count=torch.get_num_threads())
    return model.fit(x, y.astype(float)).predict


def gaussian_process(x: np.ndarray, y: np.ndarray) -> Predict:
    """An exact float64 Matérn 3/2 process with a length for each column, by L-BFGS on its likelihood."""
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.MaternKernel(1.5, ard_num_dims=x.shape[1])
            )

        def forward(self, points: torch.Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(points), self.kernel(points))

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = -likelihood(model(inputs), targets)
        value.backward()
        return value.detach()

    def predict(query: np.ndarray) -> torch.Tensor:
        with torch.no_grad(), cholesky, gpytorch.settings.skip_posterior_variances():
            return model.eval()(torch.from_numpy(query)).mean

    inputs, targets = torch.from_numpy(x), torch.from_numpy(y)
    model, cholesky = Process().double(), gpytorch.settings.max_cholesky_size(len(x))
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=LBFGS_STEPS, line_search_fn="strong_wolfe")
    with cholesky:
        optimiser.step(loss)
    return predict


def xrfm(x: np.ndarray, y: np.ndarray) -> Predict:
    """It needs validation rows, and is given a fifth."""
    from xrfm import xRFM

    inputs, targets, held = torch.from_numpy(x).float(), torch.from_numpy(y).float()[:, None], len(x) // 5
    model = xRFM(device="cpu", verbose=False, random_state=0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model.fit(inputs[held:], targets[held:], inputs[:held], targets[:held])
    return lambda query: model.predict(torch.from_numpy(query).float())


OURS: dict[str, Fit] = {"auto_fit": auto_fit, "KernelRidge()": default_ridge}
# Each peer's package is its name in lower case.
PEERS: dict[str, Fit] = {"CatBoost": catboost, "GPyTorch": gaussian_process, "xRFM": xrfm}


def lacking(*files: str, package: str | None = None) -> str:
    """Why a case that needs these data `files` and this `package` cannot run, or nothing."""
    reasons = [f"{name} is not in ../shared/data" for name in files if not (DATA / name).exists()]
    return "; ".join(reasons + [f"{package} is not installed"] * bool(package and not find_spec(package)))


def standardised(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = train.mean(0), np.where(np.ptp(train, axis=0) > 0, train.std(0), 1)
    return (train - mean) / deviation, (test - mean) / deviation


def uci(name: str, rows: int) -> Split:
    """Of the shuffled rows, the first quarter or `TEST_ROWS` are the test set, and the next `rows` train."""
    table = np.loadtxt(DATA / "uci" / f"{name}.csv.gz", delimiter=",")
    table, held = table[np.random.default_rng(0).permutation(len(table))], min(len(table) // 4, TEST_ROWS)
    train, test = standardised(table[held : held + rows], table[:held])
    return Split(*(part.copy() for part in (train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])))


def five_folds(x: np.ndarray, y: np.ndarray) -> list[Split]:
    """By row index mod 5, with the inputs standardised."""
    splits = []
    for fold in range(5):
        held = np.arange(len(x)) % 5 == fold
        train, test = standardised(x[~held], x[held])
        splits.append(Split(train, y[~held], test, y[held]))
    return splits


def scored(fit: Fit, splits: list[Split]) -> Score:
    """The root mean square error, or for labels the percentage wrong, over all test rows."""
    total, squares = 0.0, []
    for x, y, query, truth in splits:
        elapsed, predict = timed(lambda x=x, y=y: fit(x, y))
        total += elapsed
        squares.append((np.asarray(predict(query), float).ravel() - truth) ** 2)
    mean = float(np.concatenate(squares).mean())
    return Score(100 * mean if splits[0].y.dtype == bool else math.sqrt(mean), total)


def peer_score(name: str, splits: list[Split]) -> Score:
    """A peer that fails is reported as such. A failure of ours ends the run."""
    if reason := lacking(package=name.lower()):
        return Score(failure=f"skipped ({reason})")
    try:
        with warnings.catch_warnings(action="ignore"):
            score = scored(PEERS[name], splits)
    except (RuntimeError, ValueError) as error:
        return Score(failure=f"failed ({type(error).__name__})")
    return score if math.isfinite(score.error) else Score(failure="diverged")


def warm_up() -> None:
    """Keep imports and compilation out of the times."""
    x = np.random.default_rng(0).normal(size=(300, 3))
    splits = five_folds(x, np.sin(x).sum(1))[:1]
    for fit in OURS.values():
        scored(fit, splits)
    for name in PEERS:
        peer_score(name, splits)


def against_the_best(case: str, ours: Score, peers: dict[str, Score]) -> Result:
    detail = f"{ours}; " + ", ".join(f"{name} {score}" for name, score in peers.items())
    if not (errors := {name: score.error for name, score in peers.items() if not score.failure}):
        return skipped(case, ", ".join(peers), detail)
    best = min(errors, key=errors.__getitem__)
    peer = best if len(peers) == 1 else f"the best peer, {best}"
    return Result(case, peer, ours.error / errors[best], "× its error", at_most=1, detail=detail)


def total_time(case: str, peer: str, sets: list[dict[str, Score]]) -> Result:
    if not (both := [scores for scores in sets if not scores[peer].failure]):
        return skipped(case, peer, "the peer fitted none of these sets")
    ours, theirs = (sum(scores[name].time for scores in both) for name in ("auto_fit", peer))
    return speedup(case, peer, ours, theirs, note=f"summed over the {len(both)} sets that the peer fitted")


def tables() -> Iterator[Result]:
    ratios: dict[str, list[float]] = {method: [] for method in OURS}
    everything, largest = [], []
    for name in SETS:
        if reason := lacking(f"uci/{name}.csv.gz"):
            yield skipped(name, "the best peer", reason)
            continue
        split = uci(name, TRAINING_ROWS)
        peers = {peer: peer_score(peer, [split]) for peer in PEERS}
        ours = {method: scored(fit, [split]) for method, fit in OURS.items()}
        for method, score in ours.items():
            case = f"{name}, {len(split.x)} × {split.x.shape[1]}, RMSE: {method}"
            yield (result := against_the_best(case, score, peers))
            if not result.is_skipped:
                ratios[method].append(result.value)
        everything.append(ours | peers)
        if len(split.x) == TRAINING_ROWS:
            largest.append(ours | peers)
    for method, values in ratios.items():
        if values:
            wins = sum(value <= 1 for value in values)
            detail = f"no worse on {wins} of {len(values)} sets; from {min(values):.3g} to {max(values):.3g}"
            case, median = f"Median over the sets: {method}", statistics.median(values)
            yield Result(case, "the best peer on each", median, "× its error", at_most=1, detail=detail)
    if everything:
        yield total_time("auto_fit on all the sets", "CatBoost", everything)
        yield total_time(f"auto_fit at {TRAINING_ROWS} rows", "GPyTorch", largest)


def spambase() -> Iterator[Result]:
    case = "Spambase, five folds, % wrong: auto_fit"
    if reason := lacking("spambase.csv"):
        yield skipped(case, "CatBoost", reason)
        return
    table = np.loadtxt(DATA / "spambase.csv", delimiter=",", skiprows=1)
    splits = five_folds(table[:, :-1], table[:, -1] > 0)
    yield against_the_best(case, scored(auto_fit, splits), {"CatBoost": peer_score("CatBoost", splits)})


def meuse() -> Iterator[Result]:
    case = "Meuse, (x, y, √dist) → log zinc, five folds, RMSE"
    if reason := lacking("meuse.csv"):
        yield skipped(case, "the best peer", reason)
        return
    table = np.genfromtxt(DATA / "meuse.csv", delimiter=",", names=True, usecols=("x", "y", "dist", "zinc"))
    y = np.log(table["zinc"])
    splits = five_folds(np.column_stack([table["x"], table["y"], np.sqrt(table["dist"])]), y)
    # Centred, since the peers' priors expect it. The error keeps its unit.
    splits = [Split(x, y - y.mean(), query, truth - y.mean()) for x, y, query, truth in splits]
    peers = {peer: peer_score(peer, splits) for peer in PEERS}
    for method, fit in OURS.items():
        yield against_the_best(f"{case}: {method}", scored(fit, splits), peers)


def run() -> Iterator[Result]:
    warm_up()
    for part in (tables, spambase, meuse):
        yield from part()
