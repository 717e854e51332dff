"""One case for every output space: how to draw points, and one of its isometries."""

from collections.abc import Callable
from dataclasses import dataclass

import geoopt
import pytest
import torch

from torchkreg import manifolds
from torchkreg.manifolds import OutputSpace


def normal(*shape, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randn(*shape, dtype=torch.float64, generator=generator)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def rotation(size):
    generator = normal(size, size, seed=size)
    return torch.matrix_exp(generator - generator.mT)


def turn(x):
    return x @ rotation(x.shape[-1])


def turn_columns(x):
    return rotation(x.shape[-2]) @ x


def conjugate(x):
    return 3 * rotation(x.shape[-1]) @ x @ rotation(x.shape[-1]).mT


def boost(x):
    generator = torch.zeros(x.shape[-1], x.shape[-1], dtype=torch.float64)
    generator[0, 1] = generator[1, 0] = 0.7
    return x @ torch.matrix_exp(generator)


def translate(k):
    shift = tensor([0.3, -0.2])
    return lambda x: geoopt.Stereographic(tensor(k)).mobius_add(shift, x)


def perturb(x):
    x = x.roll(1, -1) * torch.arange(1, x.shape[-1] + 1)
    return x / x.sum(-1, keepdim=True)


def move_factors(x):
    spheres, scalar, matrix = x.split([6, 1, 4], -1)
    parts = (
        turn(spheres.unflatten(-1, (2, 3))),
        (scalar + 1)[..., None],
        conjugate(matrix.unflatten(-1, (2, 2))),
    )
    return torch.cat([part.flatten(-2) for part in parts], -1)


class Hyperbolic(geoopt.PoincareBall):
    """A user's own class, known only through its maps."""


@dataclass
class Case:
    make: Callable
    shape: tuple
    isometry: Callable
    geodesic: bool = True

    def __post_init__(self):
        self.output = OutputSpace(self.make())
        self.space = self.output.manifold

    def points(self, *batch, spread=0.3):
        """Points scattered about one centre."""
        guess = 0.3 * normal(*self.shape, seed=1)
        flat = self.space.embed(self.space.projx(guess.abs() + self._positive_part()))
        noisy = flat + spread * normal(*batch, len(flat)) / len(flat) ** 0.5
        centre = self.output.project(flat, self.shape)
        if not self.geodesic:
            return self.output.project(noisy, self.shape)
        tangent = self.space.proju(centre, normal(*batch, *self.shape))
        length = spread * (0.5 + torch.rand(batch, dtype=torch.float64)) / self.space.norm(centre, tangent)
        return self.space.expmap(centre, tangent * self.space.unsqueezed(length))

    def _positive_part(self):
        if self.shape == (11,):
            return tensor([0] * 7 + [1, 0, 0, 1])
        return torch.eye(*self.shape) if len(self.shape) == 2 else 0

    def average(self, points, weights):
        return self.output.project(weights @ self.output.embed(points), self.shape)

    def distance(self, a, b):
        return self.output.squared_distance(a, b).sqrt().max()


def product():
    inner = geoopt.ProductManifold((geoopt.Euclidean(), ()), (geoopt.SymmetricPositiveDefinite(), (2, 2)))
    return geoopt.ProductManifold((geoopt.Scaled(geoopt.Sphere(), 2.0), (2, 3)), (inner, 5))


CASES = {
    "euclidean": Case(geoopt.Euclidean, (3,), lambda x: turn(x) + 1),
    "sphere": Case(geoopt.Sphere, (3,), turn),
    "stiefel": Case(geoopt.Stiefel, (4, 2), lambda x: turn(turn_columns(x)), geodesic=False),
    "spd": Case(geoopt.SymmetricPositiveDefinite, (3, 3), conjugate),
    "log-euclidean": Case(lambda: manifolds.SymmetricPositiveDefinite("LEM"), (3, 3), conjugate),
    "stein": Case(lambda: manifolds.SymmetricPositiveDefinite("SM"), (3, 3), conjugate, geodesic=False),
    "ball": Case(lambda: geoopt.PoincareBall(0.7), (2,), translate(-0.7)),
    "projected-sphere": Case(lambda: geoopt.Stereographic(0.5), (2,), translate(0.5)),
    "plane": Case(geoopt.Stereographic, (2,), translate(0.0)),
    "lorentz": Case(lambda: geoopt.Lorentz(2.0), (3,), boost),
    "rotations-2": Case(lambda: manifolds.Rotations(2), (2, 2), turn),
    "rotations-3": Case(lambda: manifolds.Rotations(3), (3, 3), lambda x: turn(turn_columns(x))),
    "rotations-4": Case(lambda: manifolds.Rotations(4), (4, 4), turn),
    "quaternions": Case(manifolds.Quaternions, (4,), lambda x: -turn(x)),
    "grassmann": Case(manifolds.Grassmann, (5, 2), lambda x: turn(turn_columns(x))),
    "shapes-2": Case(manifolds.KendallShapes, (5, 2), lambda x: turn(x.roll(1, -2))),
    "shapes-3": Case(manifolds.KendallShapes, (6, 3), lambda x: turn(x.roll(1, -2))),
    "torus": Case(manifolds.Torus, (2,), lambda x: x.flip(-1) + 2.9),
    "degrees": Case(lambda: manifolds.Torus(degrees=True), (1,), lambda x: 179.9 - x),
    "simplex": Case(manifolds.Simplex, (4,), perturb),
    "scaled": Case(lambda: geoopt.Scaled(geoopt.Sphere(), 2.5), (3,), turn),
    "product": Case(product, (11,), move_factors),
    "foreign": Case(Hyperbolic, (2,), turn),
}

every_space = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
