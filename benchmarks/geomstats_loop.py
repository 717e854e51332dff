"""Times geomstats' weighted mean, one row of weights at a time. It runs in an environment of its own.

Usage: python geomstats_loop.py SPACE PROBLEM.npz RESULT.npz
"""

import sys
import time

import numpy as np
from geomstats.geometry.hyperboloid import Hyperboloid
from geomstats.geometry.hypersphere import Hypersphere
from geomstats.geometry.pre_shape import PreShapeSpace
from geomstats.geometry.spd_matrices import SPDMatrices
from geomstats.geometry.special_orthogonal import SpecialOrthogonal
from geomstats.learning.frechet_mean import GradientDescent


def shapes(landmarks: int, dim: int) -> object:
    space = PreShapeSpace(landmarks, dim)
    space.equip_with_group_action("rotations")
    return space.equip_with_quotient()


SPACES = {
    "sphere": lambda shape: Hypersphere(shape[0] - 1),
    "spd": lambda shape: SPDMatrices(shape[0]),
    "rotations": lambda shape: SpecialOrthogonal(3, point_type="vector"),
    "hyperboloid": lambda shape: Hyperboloid(shape[0] - 1),
    "shapes": lambda shape: shapes(*shape),
}


def main(name: str, source: str, target: str) -> None:
    problem = dict(np.load(source))
    space = SPACES[name](problem["points"].shape[1:])
    epsilon = problem["tolerance"] ** 2 / space.dim  # It stops when the squared residual is epsilon * dim.
    means, start = [], time.perf_counter()
    for weights, guess in zip(problem["weights"], problem["starts"], strict=True):
        descent = GradientDescent(max_iter=50, epsilon=epsilon, init_point=guess)
        means.append(descent.minimize(space, problem["points"], weights))
    np.savez(target, seconds=time.perf_counter() - start, means=np.stack(means))


if __name__ == "__main__":
    main(*sys.argv[1:])
