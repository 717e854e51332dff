"""The theorems, measured: the slope of log error against log n, beside −2γ/(2γ + d).

Run `python -m benchmarks.rates`. Repeat r of every case trains on seed r, so nothing is picked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import geoopt
import numpy as np

from benchmarks.harness import Result
from torchkreg import ExtrinsicSmoother, RateRule, datasets

MARGIN = 0.07
TEST_SEED = 1000
OUTPUTS = {"sphere": geoopt.Sphere, "spd": geoopt.SymmetricPositiveDefinite}


@dataclass(frozen=True)
class Case:
    """`sample(n, smoothness=, seed=)` draws data. The bandwidth is the theorem's, unless it is `tuned`."""

    name: str
    sample: Callable[..., datasets.Sample]
    dimension: int
    smoothness: float = 1.0
    output: geoopt.Manifold | None = None
    mean: str = "extrinsic"
    tuned: bool = False
    sizes: Sequence[int] = tuple(2**k for k in range(10, 17))
    queries: int = 1000
    repeats: int = 5

    @property
    def theory(self) -> float:
        return -2 * self.smoothness / (2 * self.smoothness + self.dimension)

    def errors(self) -> np.ndarray:
        """Mean squared errors (repeats, sizes) against the true function, geodesic if there is an output."""
        # At 2, Weierstrass's function just fails to have second derivatives, and its bias gains a logarithm.
        draw = partial(self.sample, smoothness=3 if self.smoothness == 2 else self.smoothness)
        rule = None if self.tuned else RateRule(self.smoothness, self.dimension)
        model = ExtrinsicSmoother(bandwidth=rule, output=self.output, mean=self.mean)
        errors = np.empty((self.repeats, len(self.sizes)))
        for repeat, row in enumerate(errors):
            x, y, _ = draw(max(self.sizes), seed=repeat)
            query, _, truth = draw(self.queries, seed=TEST_SEED + repeat)
            row[:] = [model.errors(model.fit(x[:n], y[:n]).predict(query), truth).mean() for n in self.sizes]
        return errors

    def slope(self) -> tuple[float, float]:
        """The least squares slope, and its standard error over the repeats."""
        slopes = np.polyfit(np.log(self.sizes), np.log(self.errors()).T, 1)[0]
        return slopes.mean(), slopes.std(ddof=1) / self.repeats**0.5


def on(manifold: str, smoothness: float = 1.0, ambient: int | None = None, output: str | None = None) -> Case:
    name = f"{manifold}{f' → {output}' if output else ''}, γ = {smoothness:g}"
    return Case(
        name + (f", D = {ambient:,}" if ambient else ""),
        partial(datasets.holder_regression, manifold=manifold, ambient=ambient, output=output),
        datasets.DIMENSIONS[manifold],
        smoothness,
        OUTPUTS[output]() if output else None,
    )


def rectangle(side: int, blur: float) -> Case:
    name = f"{side} × {side} images of a {'blurred' if blur else 'sharp'} moving rectangle, γ = 1"
    return Case(name, partial(datasets.moving_rectangle, side=side, blur=blur), 2)


def cases() -> Iterator[Case]:
    fewer = [2**k for k in range(9, 14)]
    for manifold in datasets.DIMENSIONS:
        yield from (on(manifold, smoothness) for smoothness in (0.5, 1, 2))
    yield replace(on("sphere"), tuned=True, sizes=Case.sizes[:-1])
    for ambient in 3, 300, 10_000:
        yield replace(on("sphere", ambient=ambient), sizes=fewer, queries=400, repeats=3)
    for output in OUTPUTS:
        for mean in "extrinsic", "frechet":
            yield replace(on("sphere", output=output), mean=mean, sizes=Case.sizes[:-1], queries=400)
    yield replace(rectangle(32, 0.05), sizes=fewer)
    # Past a pixel, sharp images move apart as the root of the shift, so the rule's power does not suit them.
    yield replace(rectangle(16, 0), tuned=True, sizes=fewer, repeats=3)


def run() -> Iterator[Result]:
    for case in cases():
        slope, error = case.slope()
        name = case.name + ", Fréchet mean" * (case.mean == "frechet") + ", tuned bandwidth" * case.tuned
        detail = f"slope {slope:.3f} ± {error:.3f}, n = {case.sizes[0]:,} to {case.sizes[-1]:,}"
        detail += "; the target has two continuous derivatives" * (case.smoothness == 2)
        gap = abs(slope - case.theory)
        yield Result(name, f"the slope {case.theory:.3f}", gap, "from it", at_most=MARGIN, detail=detail)


if __name__ == "__main__":
    missed = 0
    for result in run():
        missed += not result.met
        print(
            f"{result.case}: {result.detail}, against {result.peer}{'' if result.met else ' (missed)'}",
            flush=True,
        )
    raise SystemExit(bool(missed))
