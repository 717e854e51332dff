"""Default fits to many rows and many classes, on the CPU."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from benchmarks import accuracy
from benchmarks.accuracy import Score, lacking
from benchmarks.harness import Result, in_fresh_process, peak_megabytes, seconds, skipped, speedup, timed
from benchmarks.ridge import DATA
from torchkreg import KernelRidge, KernelRidgeDiscriminant
from torchkreg.datasets import sphere_regression
from torchkreg.embeddings import LonLat

KIN40K_ROWS, TUNING_ROWS = 36_000, 10_000
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FEATURES = Path(__file__).parents[1] / "build" / "benchmarks" / "features"


def kin40k_fit(rows: int) -> tuple[Score, float]:
    accuracy.scored(accuracy.auto_fit, [accuracy.uci("kin40k", 300)])  # Load the compiled loops.
    return accuracy.scored(accuracy.auto_fit, [accuracy.uci("kin40k", rows)]), peak_megabytes()


def kin40k() -> Iterator[Result]:
    case = f"kin40k, {KIN40K_ROWS:,} × 8"
    if reason := lacking("uci/kin40k.csv.gz"):
        yield skipped(case, "CatBoost", reason)
        return
    ours, megabytes = in_fresh_process(kin40k_fit, KIN40K_ROWS)
    accuracy.peer_score("CatBoost", [accuracy.uci("kin40k", 300)])  # Keep its import out of the time.
    theirs = accuracy.peer_score("CatBoost", [accuracy.uci("kin40k", KIN40K_ROWS)])
    yield accuracy.against_the_best(f"{case}, RMSE: auto_fit", ours, {"CatBoost": theirs})
    if not theirs.failure:
        yield speedup(f"{case}: auto_fit", "CatBoost", ours.time, theirs.time)
    yield Result(f"{case}: auto_fit", "peak memory", megabytes / 1024, "GB")


def encode(texts: list[str]) -> Tensor:
    """Mean-pooled features (n, 384) of unit length."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model, parts = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER), []
    order = np.argsort([len(text) for text in texts])  # Texts of like length need little padding.
    for start in range(0, len(texts), 64):
        batch = [texts[i] for i in order[start : start + 64]]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            parts.append((model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(parts))[order.argsort()]


def intents(part: str) -> tuple[Tensor, np.ndarray]:
    table, saved = pd.read_csv(DATA / f"banking77_{part}.csv"), FEATURES / f"banking77_{part}.pt"
    if not saved.exists():
        FEATURES.mkdir(parents=True, exist_ok=True)
        torch.save(encode(table.text.tolist()), saved)
    return torch.load(saved), table.category.to_numpy(str)


def cholesky_seconds(n: int) -> float:
    matrix = torch.full((n, n), 0.5, dtype=torch.float64).fill_diagonal_(1)
    return min(timed(lambda: torch.linalg.cholesky(matrix))[0] for _ in range(2))


def banking77() -> Iterator[Result]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    case, peer = "Banking77 on MiniLM features, KernelRidgeDiscriminant()", "logistic regression"
    if reason := lacking("banking77_train.csv", "banking77_test.csv", package="transformers"):
        yield skipped(case, peer, reason)
        return
    try:
        (x, y), (query, truth) = intents("train"), intents("test")
    except OSError:
        yield skipped(case, peer, f"{ENCODER} could not be loaded")
        return

    def classify(rows: slice) -> np.ndarray:
        model = KernelRidgeDiscriminant().fit(x[rows], y[rows])
        return model.classes[model.predict_proba(query).argmax(1).numpy()]

    classify(slice(None, None, 20))
    elapsed, labels = timed(lambda: classify(slice(None)))
    logistic = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100, 1000]}, cv=3)
    logistic.fit(x.numpy(), y)
    ours, theirs = (labels == truth).mean(), (logistic.predict(query.numpy()) == truth).mean()
    detail = f"accuracy {ours:.1%} against {theirs:.1%}; the peer's penalty is chosen by three folds"
    yield Result(case, peer, (1 - ours) / (1 - theirs), "× its error", at_most=1, detail=detail)
    unit = cholesky_seconds(len(x))
    case, detail = f"{case}: fit and probabilities", f"{seconds(elapsed)} against {seconds(unit)}"
    yield Result(case, f"one float64 Cholesky, n = {len(x):,}", elapsed / unit, "× the time", detail=detail)


def fit_times(n: int) -> tuple[float, float]:
    """The seconds of a default fit, and of one that is given the same bandwidth and penalty."""
    x, y, _ = sphere_regression(n)
    elapsed, model = timed(lambda: KernelRidge(LonLat()).fit(x, y))
    given = KernelRidge(LonLat(), bandwidth=model.bandwidth.item(), penalty=model.penalty.item())
    return elapsed, timed(lambda: given.fit(x, y))[0]


def tuning() -> Iterator[Result]:
    fit_times(TUNING_ROWS // 4)
    (small, small_solve), (large, large_solve) = fit_times(TUNING_ROWS), fit_times(10 * TUNING_ROWS)
    detail = (
        f"{seconds(large)} against {seconds(small)}; with the bandwidth and penalty given, "
        f"{seconds(large_solve)} against {seconds(small_solve)}"
    )
    case = f"Sphere, n = {10 * TUNING_ROWS:,}: the default ridge's tuning and fit"
    yield Result(case, f"n = {TUNING_ROWS:,}", large / small, "× the time", detail=detail)


def run() -> Iterator[Result]:
    for part in (kin40k, banking77, tuning):
        yield from part()
