"""Learning a scale for each feature, against kernelsmooth, which tunes a bandwidth for each."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.harness import Result, best_times, seconds, speedup, timed
from torchkreg import ExtrinsicSmoother, datasets, learn_embedding
from torchkreg.embeddings import Scale


def learned(embedding: nn.Module, x: Tensor, y: Tensor, query: Tensor) -> Tensor:
    return learn_embedding(ExtrinsicSmoother(embedding).fit(x, y)).predict(query)


def against_kernelsmooth(n: int, noise_columns: int, at_least: float | None = None) -> Iterator[Result]:
    from kernelsmooth import KernelRegression

    x, y, _ = datasets.hidden_sphere(n, noise_columns=noise_columns)
    query, _, truth = datasets.hidden_sphere(2000, noise_columns=noise_columns, seed=1)
    case, peer = f"fit, learn Scale({x.shape[1]}) and predict, n = {n}", 'kernelsmooth "lscv"'

    def ours() -> Tensor:
        return learned(Scale(x.shape[1]), x, y, query)

    theirs, found = timed(lambda: KernelRegression("lscv").fit(x.numpy(), y.numpy()).predict(query.numpy()))
    yield speedup(case, peer, *best_times(ours), theirs, at_least)
    errors = [(p.flatten() - truth).square().mean().item() for p in (ours(), torch.from_numpy(found))]
    detail = "{:.3g} against {:.3g}, from the true function".format(*errors)
    yield Result(case, peer, errors[0] / errors[1], "× the error", at_most=1.05, detail=detail)


def growth(name: str, make: type[nn.Module], *arguments: int) -> Result:
    query, _, truth = datasets.hidden_sphere(2000, seed=1)

    def measure(n: int) -> tuple[float, str]:
        x, y, _ = datasets.hidden_sphere(n)
        torch.manual_seed(0)
        model = ExtrinsicSmoother(make(*arguments)).fit(x, y)
        took = timed(lambda: learn_embedding(model))[0]
        return took, f"{seconds(took)} (error {(model.predict(query) - truth).square().mean():.2g})"

    _, small, large = map(measure, (2000, 5000, 50_000))  # The first is a warm-up.
    case = f"learn {name}, n = 50,000"
    return Result(
        case, "n = 5000", large[0] / small[0], "× the time", detail=f"{large[1]} against {small[1]}"
    )


class Network(nn.Sequential):
    def __init__(self, features: int) -> None:
        super().__init__(nn.Linear(features, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 4))


def run() -> Iterator[Result]:
    yield from against_kernelsmooth(5000, 0, at_least=10)
    yield from against_kernelsmooth(500, 0)
    yield from against_kernelsmooth(2000, 7)
    yield growth("Scale(10)", Scale, 10)
    yield growth("a network", Network, 10)
