"""Seeded data whose true regression function is known.

Everything is float64 on the CPU, and the global random state is left alone. A `seed` chooses the sample,
never the function, so another seed gives test data for the same problem.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkreg import manifolds
from torchkreg.core import checks
from torchkreg.core.checks import count
from torchkreg.embeddings import Angles, Directions, LonLat
from torchkreg.manifolds.linalg import matrix_exp, unpack_symmetric

__all__ = [
    "DIMENSIONS",
    "Mixture",
    "Sample",
    "hidden_sphere",
    "holder_function",
    "holder_regression",
    "moving_rectangle",
    "sphere_field",
    "sphere_regression",
    "two_class_mixture",
]

DIMENSIONS = {"circle": 1, "sphere": 2, "torus": 2}
_OCTAVES = 20  # The finest wave of a Hölder function is far shorter than any sample's spacing.


class Sample(NamedTuple):
    """Inputs `x` (n, ...), noisy targets `y` (n, ...), and the `truth` (n, ...) beneath the noise."""

    x: Tensor
    y: Tensor
    truth: Tensor


class _Random:
    """Draws for one `purpose`, independent of those for any other purpose with the same seed."""

    def __init__(self, purpose: str, seed: int = 0) -> None:
        self.generator = np.random.default_rng([seed, *purpose.encode()])

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.generator.standard_normal(shape))

    def uniform(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.generator.random(shape))

    def directions(self, *shape: int) -> Tensor:
        return Directions()(self.normal(*shape))


def _sampler(n: int, seed: int) -> _Random:
    count(n, "n")
    return _Random("sample", count(seed, "seed", 0))


def holder_function(points: Any, smoothness: float, outputs: int = 1) -> Tensor:
    """Values (..., outputs) of a fixed function of points (..., k) that is equally rough everywhere.

    It is Weierstrass's sum of plane waves, two to the octave, with amplitude frequency^(−`smoothness`).
    Its Hölder exponent is `smoothness` and no higher. At a whole number that holds in Zygmund's sense:
    second differences are of the order of the step, and first differences gain a logarithm.
    """
    checks.positive_number(smoothness, "smoothness")
    points = checks.as_tensor(points, "points").double()  # The finest waves need all the digits.
    random, total = _Random("waves"), points.new_zeros(*points.shape[:-1], outputs)
    for frequency in (2 ** (k / 2) for k in range(2 * _OCTAVES)):
        directions = random.normal(outputs, points.shape[-1])
        directions, phases = directions / directions.norm(dim=1, keepdim=True), random.uniform(outputs)
        waves = torch.cos(frequency * points @ directions.to(points).T + math.tau * phases.to(points))
        total = total + frequency**-smoothness * waves
    return total * math.sqrt(1 - 2**-smoothness)  # The squared amplitudes sum to 1.


def holder_regression(
    n: int,
    manifold: str = "sphere",
    *,
    smoothness: float = 1.0,
    ambient: int | None = None,
    output: str | None = None,
    noise: float = 0.3,
    seed: int = 0,
) -> Sample:
    """Uniform points (n, D) on a manifold, with targets from `holder_function`.

    Args:
        manifold: "circle" (D = 2), "sphere" (D = 3) or the flat "torus" (D = 4).
        ambient: A larger D, into which the points are rotated. Their distances and targets stay the same.
        output: None for numbers (n,), "sphere" for unit vectors (n, 3), or "spd" for matrices (n, 3, 3).
        noise: The standard deviation of the noise, in each tangent direction if there is an `output`.
    """
    if manifold not in DIMENSIONS:
        raise ValueError(f"manifold must be one of {', '.join(DIMENSIONS)}; got {manifold!r}")
    random = _sampler(n, seed)
    if manifold == "sphere":
        points = random.directions(n, 3)
    else:
        points = Angles(period=1)(random.uniform(n, DIMENSIONS[manifold]))
    y, truth = _holder_targets(points, smoothness, output, noise, random)
    if ambient is not None:
        if ambient < points.shape[1]:
            raise ValueError(f"ambient must be at least {points.shape[1]} for the {manifold}; got {ambient}")
        points = points @ torch.linalg.qr(_Random("frame").normal(ambient, points.shape[1]))[0].T
    return Sample(points, y, truth)


def _holder_targets(
    points: Tensor, smoothness: float, output: str | None, noise: float, random: _Random
) -> tuple[Tensor, Tensor]:
    """Noisy and true targets. The noise is symmetric, so either kind of mean recovers the truth."""
    n = len(points)
    if output is None:
        truth = holder_function(points, smoothness)[:, 0]
        return truth + noise * random.normal(n), truth
    if output == "sphere":
        sphere, pole = manifolds.Sphere(), points.new_tensor([0, 0, 1])
        truth = sphere.expmap(pole, sphere.proju(pole, holder_function(points, smoothness, 3)))
        return sphere.expmap(truth, sphere.proju(truth, noise * random.normal(n, 3))), truth
    if output == "spd":
        logs = holder_function(points, smoothness, 6)
        noisy, truth = matrix_exp(
            unpack_symmetric(torch.stack([logs + noise * random.normal(n, 6), logs]), 3)
        )
        return noisy, truth
    raise ValueError(f"output must be None, 'sphere' or 'spd'; got {output!r}")


def moving_rectangle(
    n: int, *, side: int = 32, blur: float = 0.0, smoothness: float = 1.0, noise: float = 0.3, seed: int = 0
) -> Sample:
    """Images (n, side, side) of a rectangle at a uniform position, and a `holder_function` (n,) of that.

    However many pixels they have, the images lie on a manifold of dimension 2. A pixel holds the share of
    it that is covered, or with `blur` the rectangle under a Gaussian of that fraction of the side.
    """
    random, blur = _sampler(n, seed), blur and checks.positive_number(blur, "blur")
    position = 2 * random.uniform(n, 2) - 1
    centres = (torch.arange(count(side, "side"), dtype=torch.float64, device="cpu") + 0.5) / side
    offsets = centres - (0.5 + 0.25 * position[..., None])
    half = position.new_tensor([[0.2], [0.25]])

    def past(edge: Tensor) -> Tensor:
        return torch.special.ndtr(edge / blur) if blur else (edge * side + 0.5).clamp(0, 1)

    rows, columns = (past(offsets + half) - past(offsets - half)).unbind(1)
    images = rows[:, :, None] * columns[:, None, :]
    return Sample(images, *_holder_targets(2 * position, smoothness, None, noise, random))


def sphere_field(points: Tensor) -> Tensor:
    """The smooth field sin(5x₁)·x₂ + cos(3x₃) (...) at unit vectors (..., 3)."""
    return torch.sin(5 * points[..., 0]) * points[..., 1] + torch.cos(3 * points[..., 2])


def sphere_regression(n: int, *, noise: float = 0.3, seed: int = 0) -> Sample:
    """Longitudes and latitudes (n, 2) in degrees, uniform on the sphere, and `sphere_field` (n,) there."""
    random = _sampler(n, seed)
    east, height = (2 * random.uniform(n, 2) - 1).unbind(1)
    x = torch.stack([180 * east, height.asin().rad2deg()], 1)
    truth = sphere_field(LonLat()(x))
    return Sample(x, truth + noise * random.normal(n), truth)


def hidden_sphere(n: int, *, noise_columns: int = 7, noise: float = 0.3, seed: int = 0) -> Sample:
    """Inputs (n, 3 + noise_columns): unit vectors, then useless columns of the same variance.

    The targets (n,) are `sphere_field` of the unit vectors.
    """
    x, y, truth = sphere_regression(n, noise=noise, seed=seed)
    useless = _Random("columns", seed).normal(n, count(noise_columns, "noise_columns", 0)) / math.sqrt(3)
    return Sample(torch.cat([LonLat()(x), useless], 1), y, truth)


@dataclass(frozen=True, eq=False)
class Mixture:
    """Two equally likely classes, 0 and 1, in the plane. Each is an even mixture of round Gaussians.

    Attributes:
        means: The centres (2, k, 2) of each class's k components.
        variance: That of each component along each axis.
    """

    means: Tensor
    variance: float = 0.2

    def sample(self, n: int, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Points (n, 2) and int64 labels (n,), half of each class, in random order."""
        random = _sampler(n, seed)
        labels = random.uniform(n).argsort() % 2
        components = (random.uniform(n) * self.means.shape[1]).long()
        return self.means[labels, components] + math.sqrt(self.variance) * random.normal(n, 2), labels

    def _log_densities(self, x: Any) -> Tensor:
        """The log of the joint density (..., 2) of points (..., 2) and each class."""
        x = checks.as_tensor(x, "x").double()
        checks.require_shape(x, "x", (*x.shape[:-1], 2), "a mixture in the plane")
        squared = (x[..., None, None, :] - self.means.to(x.device)).square().sum(-1)
        total = 2 * self.means.shape[1] * math.tau * self.variance
        return (-squared / (2 * self.variance)).logsumexp(-1) - math.log(total)

    def probability(self, x: Any) -> Tensor:
        """The probability (...) of class 1 at points (..., 2)."""
        return self._log_densities(x).softmax(-1)[..., 1]

    def bayes_rule(self, x: Any) -> Tensor:
        """The likelier label (...) at points (..., 2)."""
        return self._log_densities(x).argmax(-1)

    def error(self, rule: Callable[[Tensor], Any]) -> float:
        """The true error rate of a `rule` from points (m, 2) to labels (m,), integrated on a fine grid."""
        reach, centres = 5 * math.sqrt(self.variance), self.means.flatten(0, 1)
        ends = zip((centres.amin(0) - reach).tolist(), (centres.amax(0) + reach).tolist(), strict=True)
        grid = torch.cartesian_prod(*(torch.from_numpy(np.linspace(low, high, 256)) for low, high in ends))
        labels = checks.as_tensor(rule(grid), "the rule's labels").cpu()
        if labels.shape != grid.shape[:1] or ((labels != 0) & (labels != 1)).any():
            raise ValueError("the rule must return one label, 0 or 1, for each point")
        mass = self._log_densities(grid).exp()
        return (torch.where(labels == 1, mass[:, 0], mass[:, 1]).sum() / mass.sum()).item()

    @cached_property
    def bayes_error(self) -> float:
        """The least error rate that any rule has."""
        return self.error(self.bayes_rule)


def two_class_mixture(n: int = 200, *, means: Any = None, seed: int = 0) -> tuple[Tensor, Tensor, Mixture]:
    """Points (n, 2), labels (n,) of 0 and 1, and the `Mixture` that they came from.

    The recipe is from Hastie, Tibshirani and Friedman's The Elements of Statistical Learning: ten
    components for each class, with means drawn from unit Gaussians about (1, 0) and (0, 1).

    Args:
        means: Other means, (2, k, 2), or (2k, 2) with those of class 0 first.
    """
    if means is None:
        means = _Random("means").normal(2, 10, 2) + torch.eye(2, device="cpu")[:, None]
    means = checks.as_tensor(means, "means").to("cpu", torch.float64, copy=True)
    checks.require_rows(means, "means")
    checks.require_finite(means, "means")
    if means.shape not in [(2, means.numel() / 4, 2), (2 * (means.numel() // 4), 2)]:
        raise ValueError(f"means must have shape (2, k, 2) or (2k, 2); got {tuple(means.shape)}")
    mixture = Mixture(means.reshape(2, -1, 2))
    return *mixture.sample(n, seed), mixture
