"""The smoother where no pair can be skipped: unit sphere, h = 0.3, float32, through the layer."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks import limit, peers
from benchmarks.harness import Result, best_times, in_fresh_process, peak_megabytes, speedup
from torchkreg import ExtrinsicSmoother

BANDWIDTH = 0.3
ON_GPU = peers.DEVICE == "cuda"
SIZE = 100_000 if ON_GPU else 16_384


def data(n: int, width: int, gradients: bool = False) -> list[torch.Tensor]:
    tensors = peers.sphere(n, width, 1), peers.sphere(n, width), peers.sphere(n, 2, 2)[:, :1].clone()
    return [tensor.requires_grad_(gradients) for tensor in tensors]


def layer() -> ExtrinsicSmoother:
    return ExtrinsicSmoother(bandwidth=BANDWIDTH).to(peers.DEVICE)


def call(function: Callable, tensors: list[torch.Tensor]) -> torch.Tensor:
    with torch.set_grad_enabled(tensors[0].requires_grad):
        result = function(*tensors)
    if result.requires_grad:
        result.square().sum().backward()
    return result.detach()


def rivals(gradients: bool) -> dict[str, Callable]:
    functions = {"attention": peers.attention}
    if ON_GPU and not gradients:  # With a graph, the dense formula outgrows the card.
        compiled = torch.compile(peers.dense)
        functions["compiled dense"] = lambda q, *rest, bandwidth: torch.cat(
            [compiled(part, *rest, bandwidth) for part in q.split(10_000)]
        )
    if ON_GPU and find_spec("pykeops"):
        functions["KeOps"] = peers.keops
    return {name: partial(function, bandwidth=BANDWIDTH) for name, function in functions.items()}


def against_peers(width: int, gradients: bool) -> Iterator[Result]:
    tensors, functions = data(SIZE, width, gradients), {"ours": layer(), **rivals(gradients)}
    errors = [
        peers.error(call(f, tensors), *(t.detach() for t in tensors), BANDWIDTH) for f in functions.values()
    ]
    times = best_times(*(partial(call, f, tensors) for f in functions.values()))
    case = f"m = n = {SIZE:,}, D = {width}, " + ("forward and backward" if gradients else "forward")
    target = {(False, False): 2, (False, True): 3, (True, False): 1.5}.get((width > 16, gradients))
    target = (2 if width >= 32 and not gradients else None) if ON_GPU else target
    for name, theirs, error in list(zip(functions, times, errors, strict=True))[1:]:
        note = f"{SIZE**2 / times[0]:.2g} pairs/s; error {errors[0]:.0e} against {error:.0e}"
        yield speedup(case, name, times[0], theirs, target, note)
    if ON_GPU and width == 3 and not gradients:
        yield Result(case, "none", SIZE**2 / times[0] / 1e12, "e12 pairs/s", at_least=2)
    if not gradients:
        yield from share_of_limit(case, width, partial(call, functions["ours"], tensors))


def share_of_limit(case: str, width: int, ours: Callable) -> Iterator[Result]:
    limits = {"the matrix product": limit.matrix_rate()}
    if not ON_GPU:
        limits["the processor's peak"] = limit.vector_peak()
    rate = 2 * width * SIZE**2 / best_times(ours, budget=0.5)[0]
    for name, most in limits.items():
        detail = (
            f"{rate / 1e9:.0f} of {most / 1e9:.0f} GFLOP/s, counting only the 2D flops of a pair's distance"
        )
        target = 75 if (width, name, ON_GPU) == (128, "the matrix product", False) else None
        yield Result(case, name, 100 * rate / most, "% of its rate", target, detail=detail)


def extra_megabytes(n: int) -> float:
    call(layer(), data(4096, 3, True))
    tensors = data(n, 3, True)
    before = peak_megabytes()
    call(layer(), tensors)
    return peak_megabytes() - before


def run() -> Iterator[Result]:
    for width in (3, 16, 32, 128) if ON_GPU else (3, 16, 128):
        for gradients in False, True:
            yield from against_peers(width, gradients)
    tensors = data(100, 3)
    ours, theirs = best_times(
        partial(call, layer(), tensors), partial(call, peers.dense, [*tensors, BANDWIDTH])
    )
    detail = f"{ours * 1e6:.0f} µs against {theirs * 1e6:.0f} µs"
    yield Result(
        "m = n = 100, D = 3", "the dense formula", ours / theirs, "× its time", at_most=2, detail=detail
    )
    used = in_fresh_process(extra_megabytes, 200_000)
    yield Result("m = n = 200,000, forward and backward", "the inputs", used, "MB more", at_most=300)
