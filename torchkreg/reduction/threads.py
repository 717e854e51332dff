"""Run compiled code that releases the GIL on as many threads as torch uses.

Numba's own pools ignore torch's setting, and some abort after a fork.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from torchkreg.core.progress import progress

Work = Callable[[Iterator[tuple[int, int]]], None]
LONG = 4e9  # Nanoseconds from which a job may show progress.

# Torch's OpenMP workers spin for milliseconds after each operation, and would starve threads of our
# own. So the work goes to those same workers, except in a forked child, which does not inherit them.
_OPENMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # noqa: SLF001
_OPENMP_PROCESS = os.getpid()
_OpenMPTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def share(work: Work, tasks: int, cost: float) -> None:
    """Call `work` once on each thread, with one shared iterator over ranges of tasks.

    `cost` is the whole job's rough time in nanoseconds. Ranges are short enough to balance the
    threads, and to let Ctrl-C through.
    """
    threads = min(torch.get_num_threads(), tasks, 1 + int(cost / 2e5))
    pieces = min(tasks, max(threads, min(int(cost / 1e6), 16 * threads), int(cost / 1e8)))
    ranges = iter([(tasks * i // pieces, tasks * (i + 1) // pieces) for i in range(pieces)])
    if cost < LONG:
        return _run(work, ranges, threads)
    with progress("summing kernels", total=pieces) as bar:

        def counted(part: tuple[int, int]) -> tuple[int, int]:
            bar.update()
            return part

        _run(work, map(counted, ranges), threads)  # Unlike a generator, `map` can be shared by threads.


def _run(work: Work, ranges: Iterator[tuple[int, int]], threads: int) -> None:
    if threads <= 1:
        return work(ranges)
    failures: list[BaseException] = []

    def guarded(_: object) -> None:
        try:
            work(ranges)
        except BaseException as failure:
            failures.append(failure)
            list(ranges)  # Leave the other threads nothing to start.

    if _OPENMP_PARALLEL is not None and os.getpid() == _OPENMP_PROCESS:
        _OPENMP_PARALLEL(_OpenMPTask(guarded), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            pool.map(guarded, range(threads - 1))
            guarded(None)
    if failures:
        raise failures[0]
