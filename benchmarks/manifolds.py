"""Outputs on manifolds, through the smoother's `predict`: 2000 queries on 10,000 points, in float64."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import geoopt
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from benchmarks.harness import Result, best_times, seconds, speedup, timed
from torchkreg import ExtrinsicSmoother, datasets, manifolds

QUERIES, POINTS, BANDWIDTH = 2000, 10_000, 0.11  # The bandwidth is about what `fit` chooses.
TOLERANCE = 1e-10  # The default for float64.
ENVIRONMENT = Path(__file__).resolve().parents[1] / ".venv-geomstats"

#: Seconds and means, from the points, a row of weights for each mean, and where to start.
Loop = Callable[[Tensor, Tensor, Tensor], tuple[float, Tensor]]


def geomstats_python() -> Path:
    """geomstats 2.8.0 does not import on NumPy 2.4."""
    python = ENVIRONMENT / "bin" / "python"
    if not list(ENVIRONMENT.glob("lib/*/site-packages/geomstats")):
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run(
            [python, "-I", "-m", "pip", "install", "-q", "geomstats==2.8.0", "numpy<2.3"], check=True
        )
    return python


def geomstats(space: str, points: Tensor, weights: Tensor, starts: Tensor) -> tuple[float, Tensor]:
    if space == "rotations":  # It is far faster on rotation vectors than on matrices.
        points, starts = (
            torch.from_numpy(Rotation.from_matrix(m.numpy()).as_rotvec()) for m in (points, starts)
        )
    with tempfile.TemporaryDirectory() as folder:
        problem, result = Path(folder, "problem.npz"), Path(folder, "result.npz")
        np.savez(problem, points=points, weights=weights, starts=starts, tolerance=TOLERANCE)
        script = Path(__file__).with_name("geomstats_loop.py")
        subprocess.run([geomstats_python(), "-I", script, space, problem, result], check=True)
        with np.load(result) as found:
            took, means = float(found["seconds"]), found["means"]
    return took, torch.from_numpy(Rotation.from_rotvec(means).as_matrix() if space == "rotations" else means)


def pyriemann(function: str, points: Tensor, weights: Tensor, starts: Tensor) -> tuple[float, Tensor]:
    from pyriemann.geometry import mean

    solve = partial(getattr(mean, function), points.numpy(), tol=TOLERANCE, maxiter=100)
    pairs = zip(weights.numpy(), starts.numpy(), strict=True)
    took, means = timed(lambda: [solve(sample_weight=row, init=start) for row, start in pairs])
    return took, torch.from_numpy(np.stack(means))


def targets(x: Tensor, manifold: geoopt.Manifold, shape: tuple[int, ...]) -> Tensor:
    """A smooth function from the sphere into `manifold`, with noise."""
    output, generator = manifolds.OutputSpace(manifold), torch.Generator().manual_seed(0)
    guess = torch.eye(*shape).double() if len(shape) == 2 else torch.full(shape, 0.3).double()
    centre = output.embed(output.manifold.projx(guess))
    noise = torch.randn(len(x), len(centre), generator=generator, dtype=torch.float64)
    offsets = datasets.holder_function(x, 2, len(centre)) + 0.3 * noise
    return output.project(centre + 0.4 * offsets / len(centre) ** 0.5, shape, warn=False)


class Problem:
    def __init__(self, name: str, manifold: geoopt.Manifold, shape: tuple[int, ...]) -> None:
        self.name, self.manifold = name, manifold
        self.x, self.query = (
            datasets.holder_regression(POINTS).x,
            datasets.holder_regression(QUERIES, seed=1).x,
        )
        self.y = targets(self.x, manifold, shape)
        self.extrinsic = self.fitted("extrinsic")

    def fitted(self, mean: str) -> ExtrinsicSmoother:
        return ExtrinsicSmoother(bandwidth=BANDWIDTH, output=self.manifold, mean=mean).fit(self.x, self.y)

    def against_vectors(self, at_most: float | None = None) -> Result:
        plain = ExtrinsicSmoother(bandwidth=BANDWIDTH).fit(self.x, self.y)
        ours, theirs = best_times(
            *(partial(m.predict, self.query) for m in (self.extrinsic, plain)), budget=0.15
        )
        case, detail = f"extrinsic outputs, {self.name}", f"{seconds(ours)} against {seconds(theirs)}"
        return Result(
            case, "plain vector outputs", ours / theirs, "× the time", at_most=at_most, detail=detail
        )

    def against_loop(
        self, peer: str, loop: Loop, rows: int, queries: int = QUERIES, at_least: float | None = None
    ) -> Result:
        """The peer is timed on `rows` queries. Its weights, and our start, cost it nothing."""
        model, some = self.fitted("frechet"), self.query[:rows]
        (ours,) = best_times(partial(model.predict, self.query[:queries]), budget=0.3)
        weights = (-0.5 * (torch.cdist(some, self.x) / BANDWIDTH).square()).softmax(1)
        theirs, their_means = loop(self.y, weights, self.extrinsic.predict(some))
        gap = model.errors(model.predict(some), their_means).max().sqrt()
        note = f"{queries} queries, the peer timed on {rows}; the means differ by {gap:.0e}"
        return speedup(f"Fréchet outputs, {self.name}", peer, ours, theirs * queries / rows, at_least, note)


def targeted() -> Iterator[Result]:
    sphere = Problem("sphere", geoopt.Sphere(), (3,))
    spd = Problem("3 × 3 SPD", geoopt.SymmetricPositiveDefinite(), (3, 3))
    yield sphere.against_vectors(at_most=1.3)
    yield spd.against_vectors()
    yield sphere.against_loop("geomstats", partial(geomstats, "sphere"), 100, at_least=20)
    yield spd.against_loop("pyRiemann", partial(pyriemann, "mean_riemann"), 10, at_least=20)
    yield spd.against_loop("geomstats", partial(geomstats, "spd"), 5, at_least=20)


# The name, our manifold, the shape of a point, the peer's name for it, and how many queries we are timed on.
OTHERS = [
    ("3-D rotations", manifolds.Rotations(3), (3, 3), "rotations", QUERIES),
    ("Poincaré disc", manifolds.PoincareBall(), (2,), None, 0),
    ("hyperboloid", manifolds.Lorentz(), (3,), "hyperboloid", QUERIES),
    ("sphere in 50 dimensions", manifolds.Sphere(), (50,), "sphere", 200),
    ("planes in 5 dimensions", manifolds.Grassmann(), (5, 2), None, 0),
    ("8 landmarks in the plane", manifolds.KendallShapes(), (8, 2), "shapes", 200),
    ("8 landmarks in space", manifolds.KendallShapes(), (8, 3), "shapes", 30),
    ("8 × 8 SPD", manifolds.SymmetricPositiveDefinite(), (8, 8), "mean_riemann", 20),
    ("3 × 3 SPD, Stein's divergence", manifolds.SymmetricPositiveDefinite("SM"), (3, 3), "mean_logdet", 100),
    ("torus", manifolds.Torus(), (2,), None, 0),
    ("simplex", manifolds.Simplex(), (4,), None, 0),
    ("4 × 2 Stiefel", manifolds.Stiefel(), (4, 2), None, 0),
]


def others() -> Iterator[Result]:
    for name, manifold, shape, known_as, queries in OTHERS:
        problem = Problem(name, manifold, shape)
        yield problem.against_vectors()
        if known_as is not None:
            peer, loop = (
                ("pyRiemann", pyriemann) if known_as.startswith("mean_") else ("geomstats", geomstats)
            )
            yield problem.against_loop(peer, partial(loop, known_as), 3, queries)


def run() -> Iterator[Result]:
    yield from targeted()
    yield from others()
