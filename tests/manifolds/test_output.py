"""Checks on targets, real data sets, and descriptions."""

import geoopt
import pytest
import torch

from tests import shared_data
from torchkreg import manifolds
from torchkreg.manifolds import OutputSpace, describe, frechet_mean, rebuild

from .spaces import CASES, Hyperbolic, normal, tensor


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("sphere", [0, 1.1, 0], "distance of 0.1 "),
        ("sphere", [0, 0, 0], "distance of 1 "),
        ("sphere", [0, torch.nan, 0], "NaN"),
        ("quaternions", [0, 2, 0, 0], "distance of 1 "),
        ("rotations-2", [[1, 0], [0, -1]], "distance of 2 .*determinant 1"),
        ("spd", [[2, 0, 0], [0, 1, 0], [0, 0, -3]], "distance of 3 "),
        ("spd", [[1, 1, 0], [1, 1, 0], [0, 0, 1]], "eigenvalue positive"),
        ("spd", [[1e-25, 1e-25, 0], [0, 1e-25, 0], [0, 0, 1e-25]], "symmetric"),
        ("ball", [2, 0], "distance of 0.805"),
        ("lorentz", [-(2**0.5), 0, 0], "distance of 2.83"),
        ("simplex", [10, 20, 30, 40], "distance of 99 .*total=100"),
        ("simplex", [0, 0.2, 0.3, 0.5], "a zero has no log-ratio"),
        ("shapes-2", [[3, 4]] * 5, "coincide"),
        ("grassmann", [[1, 1]] * 5, "orthonormal"),
        ("product", [1, 0, 0, 0, 3, 0, 7, 1, 0, 0, 1], "distance of 2 "),
        ("foreign", [3, 0], "distance of 2 "),
    ],
)
def test_points_off_the_manifold(name, bad, message):
    points = CASES[name].points(5)
    points[3] = tensor(bad)
    with pytest.raises(ValueError, match=f"targets(: row 3 .*{message}| has a {message} .* row 3)"):
        CASES[name].output.check(points, "targets")


@pytest.mark.parametrize(
    ("manifold", "shape", "message"),
    [
        (manifolds.Rotations(3), (9, 4), "Quaternions"),
        (manifolds.Torus(2), (9, 3), r"shape \(2\)"),
        (manifolds.KendallShapes(), (9, 16), "landmarks > dim"),
        (geoopt.SymmetricPositiveDefinite(), (9, 2, 3), "square"),
        (geoopt.Stiefel(), (9,), "2 dimensions"),
    ],
)
def test_wrong_shapes(manifold, shape, message):
    with pytest.raises(ValueError, match=f"y has shape .*{message}"):
        OutputSpace(manifold).check(torch.ones(shape), "y")


def test_a_class_is_not_a_manifold():
    with pytest.raises(TypeError, match="instance"):
        OutputSpace(geoopt.Sphere)


def columns(name, selection):
    return tensor(shared_data.load(name).iloc[:, selection].to_numpy())


REAL = {
    "magsat": lambda: (geoopt.Sphere(), columns("magsat.csv", slice(3, 6))),
    "rats": lambda: (manifolds.KendallShapes(), columns("rat_calvaria.csv", slice(2, None)).view(-1, 8, 2)),
    "drill": lambda: (manifolds.Quaternions(), columns("drill_rotations.csv", slice(4, None))),
    "lake": lambda: (manifolds.Simplex(total=100), columns("arctic_lake.csv", slice(3))),
    "blogs": lambda: (geoopt.PoincareBall(), columns("polblogs_poincare.csv", slice(2))),
    "erp": lambda: (
        geoopt.SymmetricPositiveDefinite(),
        tensor(shared_data.load("erp_covariances.npz")["cov"][:30]),
    ),
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_real_data(name, dtype):
    manifold, raw = REAL[name]()
    output, shape = OutputSpace(manifold), raw.shape[1:]
    points = output.check(raw.to(dtype), "y")
    weights = (4 * normal(6, len(raw))).softmax(-1).to(dtype)
    for result in (
        output.project(weights @ output.embed(points), shape),
        frechet_mean(manifold, points, weights),
    ):
        manifold.assert_check_point_on_manifold(result)
    if dtype == torch.float64:
        assert output.squared_distance(output.project(output.embed(points), shape), points).max() < 1e-11


def test_sphere_within_a_subspace():
    manifold = geoopt.Sphere(complement=tensor([[1], [0], [0], [0]]))
    output = OutputSpace(rebuild(describe(manifold)))
    result = output.project(tensor([[5, 0, 3, 4], [1, 0, 0, 0]]), (4,), warn=False)
    torch.testing.assert_close(result, tensor([[0, 0, 0.6, 0.8], [0, 1, 0, 0]]))


def test_manifold_without_distance_or_logarithm():
    manifold = rebuild(describe(geoopt.BirkhoffPolytope(max_iter=50)))
    points = manifold.projx(torch.rand(4, 3, 3).double())
    torch.testing.assert_close(frechet_mean(manifold, points), points.mean(0), atol=1e-4, rtol=0)
    assert manifold.max_iter == 50


def test_descriptions():
    assert describe(geoopt.Scaled(geoopt.PoincareBall(0.3), 1.1)) == {
        "name": "Scaled",
        "manifold": {"name": "PoincareBall", "c": 0.3},
        "scale": 1.1,
    }
    with pytest.raises(TypeError, match="Hyperbolic cannot be described"):
        describe(geoopt.ProductManifold((Hyperbolic(), 2)))
    with pytest.raises(ValueError, match="'Klein' is none of"):
        rebuild({"name": "Klein"})
