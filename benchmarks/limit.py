"""The most float32 arithmetic that this machine can do, in flops a second."""

import time

import numba
import numpy as np
import torch

from benchmarks import peers
from benchmarks.harness import best_times
from torchkreg.reduction import threads
from torchkreg.reduction.numba_loop import lanes
from torchkreg.reduction.numba_loop.lanes import load, store

STEPS, TASKS = 2**22, 8


def matrix_rate() -> float:
    """That of the faster matrix product of torch and NumPy, whose BLAS differ."""
    a, b, out = torch.randn(3, *[2048 if peers.DEVICE == "cpu" else 8192] * 2, device=peers.DEVICE)
    products = [lambda: torch.mm(a, b, out=out)]
    if a.is_cpu:
        products.append(lambda: np.matmul(a.numpy(), b.numpy(), out=out.numpy()))
    elapsed = min(best_times(work, budget=0.3)[0] for work in products)
    time.sleep(0.3)  # NumPy's threads spin for a while.
    return 2 * len(a) ** 3 / elapsed


@numba.njit(nogil=True)
def _multiply_and_add(buffer: np.ndarray) -> None:
    x, y = load(buffer, 0), load(buffer, 1)
    a, b, c, d, e = load(buffer, 2), load(buffer, 3), load(buffer, 4), load(buffer, 5), load(buffer, 6)
    for _ in range(STEPS):
        a, b, c, d, e = a * x + y, b * x + y, c * x + y, d * x + y, e * x + y
    store(buffer, 0, a + b + c + d + e)


def vector_peak() -> float:
    """That of a CPU's fused multiply-adds, with nothing else to do."""
    width = lanes.BYTES // 4

    def work(ranges) -> None:
        for start, stop in ranges:
            for _ in range(start, stop):
                _multiply_and_add(np.full((7, width), 0.5, np.float32))

    return 2 * 5 * width * STEPS * TASKS / best_times(lambda: threads.share(work, TASKS, 1e8), budget=0.3)[0]
