"""Inputs on which clamped formulas, unit steps or plain autograd give wrong answers."""

import math
import pickle

import geoopt
import pytest
import torch

from torchkreg import manifolds
from torchkreg.manifolds import NotUniqueWarning, OutputSpace, corrected, frechet_mean, quaternion_to_matrix
from torchkreg.manifolds.linalg import matrix_exp, matrix_log

from .spaces import normal, rotation, tensor

close = torch.testing.assert_close
SPD = geoopt.SymmetricPositiveDefinite


def extrinsic_mean(manifold, points, weights):
    output = OutputSpace(manifold)
    flat = torch.as_tensor(weights, dtype=points.dtype) @ output.embed(output.check(points, "y"))
    return output.project(flat, points.shape[1:])


both_means = pytest.mark.parametrize("mean", [extrinsic_mean, frechet_mean])


def on_circle(angles):
    return torch.stack([angles.cos(), angles.sin(), 0 * angles], -1)


def test_sphere_distances_in_float32():
    sphere, x = corrected(geoopt.Sphere()), torch.nn.functional.normalize(torch.randn(50, 3))
    assert (sphere.dist(x, x) == 0).all()
    close(sphere.dist(x, -x), torch.full((50,), math.pi))
    assert sphere.dist(*on_circle(torch.tensor([0, 1e-5]))) == pytest.approx(1e-5, rel=1e-6)


@both_means
def test_mean_of_near_points_on_the_sphere(mean):
    result = mean(geoopt.Sphere(), on_circle(torch.tensor([0, 0.01])), [0.75, 0.25])
    assert torch.atan2(result[1], result[0]) == pytest.approx(0.0025, abs=1e-7)


def test_sphere_derivatives_at_zero():
    sphere, x = corrected(geoopt.Sphere()), tensor([0, 0, 1])
    close(torch.func.jacrev(lambda u: sphere.expmap(x, u))(0 * x), torch.eye(3).double())
    close(torch.func.hessian(lambda y: sphere.dist2(x, y))(x), 2 * torch.eye(3).double())


@both_means
def test_mean_of_antipodes(mean):
    with pytest.warns(NotUniqueWarning, match="not unique"):
        result = mean(geoopt.Sphere(), tensor([[1, 0, 0], [-1, 0, 0]]), [0.5, 0.5])
    assert result.norm() == pytest.approx(1)
    if mean is frechet_mean:
        assert result[0] == pytest.approx(0, abs=1e-9)


def test_unequal_antipodes_do_not_trap_the_search():
    result = frechet_mean(geoopt.Sphere(), tensor([[1, 0, 0], [-1, 0, 0]]), [0.7, 0.3])
    assert result[0].acos() == pytest.approx(0.3 * math.pi)


def test_circle_mean_is_the_global_minimum():
    angles, weights, expected = tensor([0, 2, 4]), [0.4, 0.3, 0.3], 1.8 - 0.3 * math.tau
    assert frechet_mean(manifolds.Torus(), angles, weights) == pytest.approx(expected)
    close(frechet_mean(geoopt.Sphere(), on_circle(angles)[:, :2], weights), on_circle(tensor(expected))[:2])


@both_means
@pytest.mark.parametrize("scale", [1, 1e-25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_spd_geometric_mean(mean, scale, dtype):
    points = torch.diag_embed(scale * tensor([[1, 1], [9, 1]])).to(dtype)
    close(mean(SPD(), points, [0.5, 0.5]) / scale, tensor([3, 1]).diag().to(dtype))


@pytest.mark.parametrize("values", [[3, 1, 1], [1, 1, 1], [4, 2, 1]])
@pytest.mark.parametrize("metric", ["AIM", "LEM"])
def test_spd_distance_gradient_at_the_identity(values, metric):
    x, basis = torch.eye(3).double().requires_grad_(), rotation(3)
    manifolds.SymmetricPositiveDefinite(metric).dist2(x, basis * tensor(values) @ basis.mT).backward()
    close(x.grad, -2 * basis * tensor(values).log() @ basis.mT)


@both_means
def test_spd_mean_gradient_at_repeated_eigenvalues(mean):
    points = torch.diag_embed(tensor([[1, 1, 1], [3, 1, 1], [2, 2, 2]])).requires_grad_()
    assert torch.autograd.gradcheck(lambda p: mean(SPD(), p, [0.2, 0.5, 0.3]), points, eps=1e-4)


@pytest.mark.parametrize("distance", [4.4, 10])
def test_widely_spread_spd_points_converge(distance):
    logs = normal(10, 3, 3)
    logs = logs + logs.mT
    logs = distance * logs / logs.norm(dim=(1, 2), keepdim=True)
    space, points = corrected(SPD()), matrix_exp(torch.cat([logs, -logs]))
    # The points come in opposite pairs about I, and a congruence moves their mean along.
    factor = normal(3, 3) + 2 * torch.eye(3)
    result = frechet_mean(space, factor @ points @ factor.mT, max_iterations=60)
    assert space.dist(result, factor @ factor.mT) < 1e-6


@pytest.mark.parametrize("metric", ["AIM", "LEM", "SM"])
def test_singular_and_overflowed_matrices_are_infinitely_far(metric):
    wild = torch.diag_embed(tensor([[1, 1], [1, 0], [math.inf, 1]]))
    assert manifolds.SymmetricPositiveDefinite(metric).dist2(wild, wild[0]).tolist() == [
        0,
        math.inf,
        math.inf,
    ]


def test_spd_projection_clips():
    projected = corrected(SPD()).projx(tensor([2, -3]).diag())
    close(projected, tensor([2, 0]).diag())
    assert projected[1, 1] > 0


def test_log_euclidean_metric_has_its_own_maps():
    with pytest.warns(UserWarning, match="not fully implemented"):
        space = corrected(SPD("LEM"))
    a, b = matrix_exp(normal(2, 3, 3))
    middle = matrix_exp((matrix_log(a) + matrix_log(b)) / 2)
    close(space.expmap(a, space.logmap(a, b) / 2), middle)
    close(frechet_mean(space, torch.stack([a, b])), middle)


@both_means
def test_lorentz_midpoint(mean):
    positions = tensor([0, 4])
    result = mean(geoopt.Lorentz(), torch.stack([positions.cosh(), positions.sinh()], -1), [0.5, 0.5])
    assert result[1].asinh() == pytest.approx(2)


@pytest.mark.filterwarnings("error")
def test_hyperbolic_extrapolation_past_the_light_cone():
    positions = tensor([0, 2])
    points = torch.stack([positions.cosh(), positions.sinh()], -1)
    assert frechet_mean(geoopt.Lorentz(), points, [-1, 2])[1].asinh() == pytest.approx(4)
    with pytest.warns(NotUniqueWarning):
        assert 2 < extrinsic_mean(geoopt.Lorentz(), points, [-1, 2])[1].asinh() < 4


def test_mean_of_half_turns_is_a_rotation():
    turns = torch.diag_embed(2 * torch.eye(3).double() - 1)
    close(extrinsic_mean(manifolds.Rotations(3), turns, [0.4, 0.35, 0.25]), turns[0])
    assert frechet_mean(manifolds.Rotations(3), turns, [0.4, 0.35, 0.25]).det() == pytest.approx(1)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_logarithm_of_a_half_turn(size):
    space, eye = manifolds.Rotations(size), torch.eye(size).double()
    turn = tensor([-1, -1] + [1] * (size - 2)).diag()
    close(space.expmap(eye, space.logmap(eye, turn)), turn)
    assert space.dist(eye, turn) == pytest.approx(math.pi)


@both_means
def test_opposite_quaternions_are_one_rotation(mean):
    quaternions = torch.nn.functional.normalize(tensor([1, 2, 0, 1]) + 0.5 * normal(3, 4))
    flipped, weights = quaternions * tensor([[1], [-1], [1]]), [0.2, 0.5, 0.3]
    close(quaternion_to_matrix(flipped), quaternion_to_matrix(quaternions))
    assert (manifolds.Quaternions().dist(flipped, quaternions) == 0).all()
    close(
        quaternion_to_matrix(mean(manifolds.Quaternions(), flipped, weights)),
        mean(manifolds.Rotations(3), quaternion_to_matrix(quaternions), weights),
    )


@both_means
def test_a_shape_is_not_its_mirror_image(mean):
    space = manifolds.KendallShapes()
    for dim in (2, 3):
        shape = normal(6, dim)
        mirrored = shape * tensor([-1] + [1] * (dim - 1))
        assert space.dist(shape, mirrored) > 0.1
        for one in (shape, mirrored):
            assert (
                space.dist(mean(space, torch.stack([one, 5 * one @ rotation(dim) + 9]), [0.5, 0.5]), one)
                < 1e-9
            )


@both_means
def test_results_keep_their_graph(mean):
    points = geoopt.ManifoldParameter(on_circle(tensor([0, 1])), manifold=geoopt.Sphere())
    result = mean(geoopt.Sphere(), points, [0.5, 0.5])
    assert type(result) is torch.Tensor
    result[1].backward()
    assert points.grad.abs().sum() > 0


def test_curvature_is_copied_and_fixed():
    curvature = torch.tensor(2.0)
    ball = manifolds.PoincareBall(curvature)
    assert (curvature, ball.c, list(ball.parameters())) == (2, 2, [])
    theirs = geoopt.PoincareBall(2.0, learnable=True)
    output = OutputSpace(theirs).double()
    assert (output.manifold.c, list(output.parameters())) == (2, [])
    assert (theirs.isp_c.dtype, theirs.isp_c.requires_grad) == (torch.float32, True)


def test_one_number_for_each_point():
    x = 0.1 * torch.randn(5, 3)
    assert corrected(geoopt.PoincareBall()).inner(x, x).shape == (5,)
    close(OutputSpace(geoopt.Euclidean()).squared_distance(x, 0 * x), x.square().sum(-1))


def test_lists_and_integers_are_float64():
    close(frechet_mean(SPD(), [[[1, 0], [0, 1]], [[9, 0], [0, 1]]]), tensor([3, 1]).diag())
    close(manifolds.preshape(torch.tensor([[1, 5], [3, 5]])), tensor([[-1, 0], [1, 0]]) / math.sqrt(2))


def test_scaled_pickles():
    space = pickle.loads(pickle.dumps(corrected(geoopt.Scaled(geoopt.Sphere(), 3.0))))
    assert space.dist(*on_circle(tensor([0, 1]))) == pytest.approx(3)
