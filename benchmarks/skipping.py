"""Small bandwidths, where the plan skips most pairs: unit sphere, float32, the plan's own cost included."""

from collections.abc import Iterator
from unittest.mock import patch

import torch

from benchmarks import peers
from benchmarks.harness import Result, best_times, in_fresh_process, peak_megabytes, speedup
from torchkreg import ExtrinsicSmoother
from torchkreg.reduction.fused import Reduction

ON_GPU = peers.DEVICE == "cuda"


def data(n: int, width: int = 3) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    query, x = peers.sphere(n, 3, 1), peers.sphere(n, 3)
    rotation = torch.linalg.qr(peers.sphere(width, 3, 3)).Q.T
    return query @ rotation, x @ rotation, peers.sphere(n, 2, 2)[:, :1].clone()


@torch.no_grad()
def times(n: int, bandwidth: float, width: int = 3, budget: float = 1.0) -> tuple[float, float, str]:
    """Ours on every query, attention's scaled up from a slice, and a note on that and on both errors."""
    query, x, y = data(n, width)
    model, rows = ExtrinsicSmoother(bandwidth=bandwidth).to(peers.DEVICE), min(n, 2**16 if ON_GPU else 512)
    works = lambda: model(query, x, y), lambda: peers.attention(query[:rows], x, y, bandwidth)
    errors = [peers.error(work(), query, x, y, bandwidth) for work in works]
    ours, theirs = best_times(*works, budget=budget)
    return (
        ours,
        theirs * n / rows,
        f"peer timed on {rows} queries; error {errors[0]:.0e} against {errors[1]:.0e}",
    )


@torch.no_grad()
def total_megabytes(n: int, bandwidth: float) -> float:
    ExtrinsicSmoother(bandwidth=bandwidth).to(peers.DEVICE)(*data(n))
    return peak_megabytes()


@torch.no_grad()
def plan_overhead(bandwidth: float) -> Result:
    tensors, model = data(2**17 if ON_GPU else 2**14), ExtrinsicSmoother(bandwidth=bandwidth).to(peers.DEVICE)

    def without_plan() -> None:
        with patch.object(Reduction, "_plan_pays", lambda _: False):
            model(*tensors)

    default, plain = best_times(lambda: model(*tensors), without_plan)
    case = f"m = n = {len(tensors[0]):,}, h = {bandwidth}: little or nothing to skip"
    return Result(case, "no plan", default / plain, "× its time", at_most=1.05)


@torch.no_grad()
def one_query() -> Result:
    query, x, y = data(2**20)
    model, query = ExtrinsicSmoother(bandwidth=0.01).fit(x, y), query[:1]
    ours = best_times(lambda: model.predict(query), budget=0.2)[0]
    dense = [lambda peer=peer: peer(query, x, y, 0.01) for peer in (peers.dense, peers.attention)]
    return speedup(
        "one query, 1,048,576 stored points", "a dense pass", ours, min(best_times(*dense, budget=0.2)), 20
    )


def run() -> Iterator[Result]:
    for n, bandwidth, width, target in (2**17, 0.02, 3, 50), (2**20, 0.01, 3, 300), (2**17, 0.02, 128, 20):
        ours, theirs, note = times(n, bandwidth, width)
        target = (20 if n == 2**20 else None) if ON_GPU else target
        yield speedup(f"m = n = {n:,}, h = {bandwidth}, D = {width}", "attention", ours, theirs, target, note)
    used = in_fresh_process(total_megabytes, 2**20, 0.01)
    yield Result("m = n = 1,048,576, h = 0.01", "none", used, "MB for the process", at_most=1000)
    yield from map(plan_overhead, (0.3, 0.15))
    yield one_query()
