"""Run compiled code that releases the GIL on as many threads as torch uses.

Numba's own pools ignore torch's setting, and some abort after a fork.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def _pool(process: int, helpers: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but none of its threads."""
    return ThreadPoolExecutor(helpers, thread_name_prefix="torchkreg")


def share(work: Callable[[Iterator[tuple[int, int]]], None], tasks: int, cost: float) -> None:
    """Call `work` once on each thread, with one shared iterator over ranges of tasks.

    `cost` is the whole job's rough time in nanoseconds. Ranges are short enough to balance the
    threads, and to let Ctrl-C through.
    """
    threads = min(torch.get_num_threads(), tasks, 1 + int(cost / 2e5))
    pieces = min(tasks, max(threads, min(int(cost / 1e6), 16 * threads), int(cost / 1e8)))
    ranges = iter([(tasks * i // pieces, tasks * (i + 1) // pieces) for i in range(pieces)])
    helpers = [
        _pool(os.getpid(), torch.get_num_threads() - 1).submit(work, ranges) for _ in range(threads - 1)
    ]
    try:
        work(ranges)
    finally:
        list(ranges)  # After an interrupt, leave the helpers nothing to start.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
