"""Time against n on the unit sphere, with a bandwidth that shrinks as n^(−1/4), and its picture."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import peers, skipping
from benchmarks.harness import Result

PICTURE = Path(__file__).parents[1] / "docs" / "images" / f"scaling-{peers.DEVICE}.png"


def run() -> Iterator[Result]:
    sizes = 2 ** np.arange(10, 22 if peers.DEVICE == "cpu" else 24)
    ours, theirs = np.transpose([skipping.times(int(n), 0.32 * n**-0.25, budget=0.1)[:2] for n in sizes])
    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    axes.loglog(sizes, theirs, "s--", color="grey", label="attention, scaled up from a slice of the queries")
    axes.loglog(sizes, ours, "o-", label="ExtrinsicSmoother")
    axes.set(xlabel="m = n", ylabel="seconds", title="Unit sphere, h = 0.32 n$^{-1/4}$, float32")
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    axes.figure.savefig(PICTURE, dpi=100)
    slope = np.polyfit(np.log(sizes[-6:]), np.log(ours[-6:]), 1)[0]
    detail = "all pairs give 2, and the pairs within reach 1.5"
    yield Result(f"n from {sizes[-6]:,} to {sizes[-1]:,}", "none", slope, "is the power of n", detail=detail)
