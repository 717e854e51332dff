"""Timing, memory and reporting for every benchmark."""

import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch


@dataclass(frozen=True)
class Result:
    """One line of the performance page: `value` is ours against `peer`, in `unit`."""

    case: str
    peer: str
    value: float
    unit: str = "× faster"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""  # both times, and the accuracy reached

    @property
    def is_skipped(self) -> bool:
        return self.unit == "skipped"

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds for one call, and what it returned."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def best_times(*works: Callable[[], Any], budget: float = 1.0) -> list[float]:
    """The least seconds for each of `works` after a warm-up. They take turns, so drift hits all alike."""
    for work in works:
        work()
    times: list[list[float]] = [[] for _ in works]
    while len(times[0]) < 2 or sum(map(sum, times)) < budget * len(works):
        for work, record in zip(works, times, strict=True):
            record.append(timed(work)[0])
    return [min(record) for record in times]


def seconds(value: float) -> str:
    return (
        f"{value:.3g} s"
        if value >= 1
        else f"{value * 1e3:.3g} ms"
        if value >= 1e-3
        else f"{value * 1e6:.3g} µs"
    )


def speedup(
    case: str, peer: str, ours: float, theirs: float, at_least: float | None = None, note: str = ""
) -> Result:
    detail = f"{seconds(ours)} against {seconds(theirs)}" + (f"; {note}" if note else "")
    return Result(case, peer, theirs / ours, at_least=at_least, detail=detail)


def skipped(case: str, peer: str, reason: str) -> Result:
    return Result(case, peer, math.nan, "skipped", detail=reason)


def peak_megabytes() -> float:
    """This process's largest resident size so far, with the most that it has held on a GPU."""
    on_gpu = torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_initialized() else 0
    return on_gpu + resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(topic: str) -> list[Result]:
    return list(import_module(f"benchmarks.{topic}").run())


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a module-level function where nothing else has raised the peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()
