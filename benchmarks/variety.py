"""The smoother's other options and shapes, each against the fastest plain torch for the job."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from os import environ

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.all_pairs import call
from benchmarks.harness import Result, best_times, seconds, speedup, timed
from torchkreg import ExtrinsicSmoother

BANDWIDTH = 0.4
PROFILES: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": lambda r: (r * r / -2).exp(),
    "laplace": lambda r: (-r).exp(),
    "matern32": lambda r: (1 + 3**0.5 * r) * (-(3**0.5) * r).exp(),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 / 3 * r * r) * (-(5**0.5) * r).exp(),
    "epanechnikov": lambda r: (1 - r * r).relu(),
    "tricube": lambda r: (1 - r**3).relu() ** 3,
}
FIRST_CALL = """
import time, torch
start = time.perf_counter()
import torchkreg
x = torch.randn(3000, 3)
torchkreg.ExtrinsicSmoother().fit(x[:300], x[:300, 0]).predict(x[:300])
middle = time.perf_counter()
torchkreg.ExtrinsicSmoother().fit(x, x[:, 0]).predict(x)
print(middle - start, time.perf_counter() - middle)
"""


def tiled(query: Tensor, x: Tensor, y: Tensor, kernel: str = "gaussian", **options: Tensor) -> Tensor:
    """The dense formula on 128 queries at a time, which keeps it in cache."""
    parts, step = [], 8192 if x.is_cuda else 128
    for start in range(0, query.shape[-2], step):
        weights = PROFILES[kernel](torch.cdist(query[..., start : start + step, :], x) / BANDWIDTH)
        if options:
            others = options["query_groups"][start : start + step, None] != options["groups"]
            weights = weights * options["sample_weight"] * others
        parts.append(weights @ y / weights.sum(-1, keepdim=True))
    return torch.cat(parts, -2)


def compare(
    case: str,
    m: int,
    n: int,
    width: int = 3,
    outputs: int = 1,
    batch: tuple[int, ...] = (),
    dtype: torch.dtype = torch.float32,
    gradients: bool = False,
    kernel: str = "gaussian",
    **options: Tensor,
) -> Result:
    shapes = (m, width), (n, width), (n, outputs)
    tensors = [torch.randn(*batch, *shape, dtype=dtype, device=peers.DEVICE) for shape in shapes]
    tensors = [(t / t.norm(dim=-1, keepdim=True)).requires_grad_(gradients) for t in tensors]
    model = ExtrinsicSmoother(bandwidth=BANDWIDTH, kernel=kernel).to(peers.DEVICE)
    rivals = {"tiled dense": partial(tiled, kernel=kernel, **options)}
    if kernel == "gaussian" and not options:
        rivals |= {f.__name__: partial(f, bandwidth=BANDWIDTH) for f in (peers.dense, peers.attention)}
    works = [partial(call, function, tensors) for function in (partial(model, **options), *rivals.values())]
    torch.testing.assert_close(works[0](), works[1](), atol=2e-3, rtol=0)
    ours, *theirs = best_times(*works, budget=0.1)
    fastest, name = min(zip(theirs, rivals, strict=True))
    case += f": {' × '.join(f'{size:,}' for size in (*batch, m, n))}, D = {width}"
    return speedup(case + (", with backward" if gradients else ""), name, ours, fastest)


def wide_local_linear(width: int) -> Result:
    """A curved surface in R^width, against one batched solve of each query's normal equations."""
    x = (torch.rand(2000, 2) @ (3 * torch.randn(2, width))).sin().to(peers.DEVICE) / width**0.5
    y, model = x[:, :9].sum(1), ExtrinsicSmoother(bandwidth=0.1, degree=1)

    def solved(query: Tensor) -> Tensor:
        weights = (torch.cdist(query, x).square() / -0.02).softmax(1)
        design = torch.nn.functional.pad(x - query[:, None], (1, 0), value=1)
        ridge = torch.diag(torch.tensor([0] + [1e-4] * width, device=x.device))
        weighted = design.mT * weights[:, None]
        return torch.linalg.solve(weighted @ design + ridge, weighted @ y)[:, 0]

    ours, theirs = best_times(lambda: model.fit(x, y).predict(x), lambda: solved(x[:10]), budget=0)
    case = f"degree 1: 2,000 × 2,000, D = {width}"
    return speedup(case, "dense normal equations", ours, 200 * theirs, note="peer timed on 10 queries")


def first_calls() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cache:
        start = partial(subprocess.check_output, env={**environ, "NUMBA_CACHE_DIR": cache}, text=True)
        cold, warm = (list(map(float, start([sys.executable, "-c", FIRST_CALL]).split())) for _ in range(2))
    torch_alone = timed(lambda: subprocess.check_call([sys.executable, "-c", "import torch"]))[0]
    detail = f"{seconds(warm[0])} beside {seconds(torch_alone)}"
    yield Result(
        "import, then tune on 300 rows", "import torch", warm[0] / torch_alone, "× its time", detail=detail
    )
    detail = f"{seconds(cold[1])} the first time on a machine, which compiles the loop"
    yield Result("a process's first fit on 3,000 rows", "none", warm[1], "s", detail=detail)


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    for kernel in PROFILES:
        yield compare(kernel, 3000, 7000, kernel=kernel)
    for width in 3, 40:
        yield compare("float64", 3000, 5000, width, dtype=torch.float64)
    for outputs in 10, 200:
        yield compare(f"{outputs} outputs", 3000, 5000, 8, outputs)
    ids = torch.arange(5000, device=peers.DEVICE) % 50
    yield compare(
        "weights and groups", 3000, 5000, sample_weight=ids + 1.0, groups=ids, query_groups=ids[:3000]
    )
    for gradients in False, True:
        yield compare("episodes", 15, 25, 64, 5, (32,), gradients=gradients)
        yield compare("episodes", 50, 100, 6, 1, (1000,), gradients=gradients)
        for size in 100, 300, 700, 1500:
            yield compare("small", size, size, 5, gradients=gradients)
        yield compare("wide", 1000, 3000, 768, 10, gradients=gradients)
        yield compare("few queries", 4, 200_000, 12, gradients=gradients)
        yield compare("few points", 200_000, 20, 12, gradients=gradients)
    yield wide_local_linear(1000)
    yield from first_calls()
