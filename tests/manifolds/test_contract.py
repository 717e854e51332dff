"""What every output space must do."""

import copy
import io
import pickle

import geoopt
import pytest
import torch
from torch.autograd import gradcheck

from torchkreg.manifolds import OutputSpace, describe, frechet_mean, rebuild

from .spaces import CASES, every_space, normal, tensor

pytestmark = pytest.mark.filterwarnings("error::torchkreg.manifolds.NotUniqueWarning")

WEIGHTS = tensor([[0.1, 0.2, 0.3, 0.4], [0.7, 0.5, -0.3, 0.1]])
both_means = pytest.mark.parametrize("kind", ["extrinsic", "frechet"])
with_geodesics = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.geodesic])


def mean(kind, case, points, weights):
    if kind == "frechet":
        return frechet_mean(case.space, points, weights)
    return case.average(case.output.check(points, "y"), weights)


@every_space
def test_projection_undoes_the_embedding(case):
    points = case.points(2, 3)
    back = case.output.project(case.output.embed(points), case.shape)
    assert back.shape == points.shape
    assert case.output.point_ndim == len(case.shape)
    assert case.distance(back, points) < 1e-12


@every_space
@both_means
def test_means_are_plain_points_and_float32_is_close(case, kind):
    points = case.points(4)
    exact, single = mean(kind, case, points, WEIGHTS), mean(kind, case, points.float(), WEIGHTS.float())
    for result, dtype in ((exact, torch.float64), (single, torch.float32)):
        assert (type(result), result.dtype) == (torch.Tensor, dtype)
        case.space.assert_check_point_on_manifold(result)
        case.make().to(dtype).assert_check_point_on_manifold(result)
    torch.testing.assert_close(single.double(), exact, atol=2e-5, rtol=0)


@every_space
@both_means
def test_means_are_equivariant(case, kind):
    points = case.points(4)
    moved = mean(kind, case, case.isometry(points), WEIGHTS)
    assert case.distance(moved, case.isometry(mean(kind, case, points, WEIGHTS))) < 1e-8


@every_space
@both_means
@pytest.mark.parametrize("coincident", [False, True])
def test_gradients_of_means(case, kind, coincident):
    points = case.points(1).repeat_interleave(4, 0) if coincident else case.points(4)
    inputs = points.requires_grad_(), WEIGHTS.clone().requires_grad_()

    def function(points, weights):
        return mean(kind, case, points, weights / weights.sum(-1, keepdim=True))

    cotangent, directions = normal(2, *case.shape), [normal(*value.shape) for value in inputs]
    gradients = torch.autograd.grad(function(*inputs), inputs, cotangent)
    with torch.no_grad():
        ahead, behind = (
            function(*(value + step * way for value, way in zip(inputs, directions, strict=True)))
            for step in (2e-5, -2e-5)
        )
    slope = sum((gradient * way).sum() for gradient, way in zip(gradients, directions, strict=True))
    assert float(slope) == pytest.approx(
        float(((ahead - behind) * cotangent).sum() / 4e-5), abs=5e-5, rel=1e-4
    )


@every_space
def test_frechet_mean_is_a_minimum(case):
    points = case.points(4, spread=0.5)
    best = frechet_mean(case.space, points, WEIGHTS).requires_grad_()

    def energy(x):
        return (WEIGHTS * case.output.squared_distance(x[:, None], points)).sum(-1)

    (gradient,) = torch.autograd.grad(energy(best).sum(), best)
    assert case.space.egrad2rgrad(best, gradient).abs().max() < 1e-7
    assert (energy(best) <= energy(case.average(points, WEIGHTS)) + 1e-12).all()


@every_space
def test_squared_distance_and_its_gradient(case):
    a, b = case.points(2, 1), case.points(3)
    squared = case.output.squared_distance
    assert squared(a, b).shape == (2, 3)
    torch.testing.assert_close(squared(a, b), squared(b, a))
    torch.testing.assert_close(squared(a, b), squared(case.isometry(a), case.isometry(b)))
    torch.testing.assert_close(squared(a.float(), b.float()), squared(a, b).float(), atol=1e-6, rtol=1e-5)
    assert gradcheck(squared, (a.requires_grad_(), b.requires_grad_()), fast_mode=True)
    for same in (b.detach().requires_grad_(), b.detach().float().requires_grad_()):
        distance = squared(same, same.detach())
        assert distance.max() < 1e-11
        assert torch.autograd.grad(distance.sum(), same)[0].abs().max() < 1e-5


@with_geodesics
def test_maps_agree_with_the_distance(name):
    space, (x, y) = CASES[name].space, CASES[name].points(2, 5)
    log = space.logmap(x, y)
    assert CASES[name].distance(space.expmap(x, log), y) < 1e-7
    torch.testing.assert_close(space.proju(x, log), log)
    torch.testing.assert_close(space.norm(x, log), space.dist(x, y))
    torch.testing.assert_close(space.dist(x, space.expmap(x, log / 4)), space.dist(x, y) / 4)


@with_geodesics
@pytest.mark.parametrize("optimiser", [geoopt.optim.RiemannianSGD, geoopt.optim.RiemannianAdam])
def test_geoopt_optimisers_descend(name, optimiser):
    space, (start, target) = CASES[name].space, CASES[name].points(2)
    x = geoopt.ManifoldParameter(start.clone(), manifold=space)
    stepper = optimiser([x], lr=0.03, stabilize=5)
    for _ in range(6):
        stepper.zero_grad()
        space.dist2(x, target).backward()
        stepper.step()
    space.assert_check_point_on_manifold(x.detach())
    assert space.dist2(x, target) < 0.9 * space.dist2(start, target)


@every_space
def test_rounded_points_are_snapped(case):
    points = case.points(20)
    snapped = case.output.check(points.round(decimals=3), "y")
    case.space.assert_check_point_on_manifold(snapped, atol=1e-10, rtol=1e-10)
    assert case.distance(snapped, points) < 0.05


@every_space
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_coordinates_project_to_a_valid_point(case, dtype):
    width = case.output.embed(case.points(1)).shape[-1]
    points = case.output.embed(case.points(2)).to(dtype)
    flat = torch.cat([torch.zeros(1, width, dtype=dtype), -points, 4 * points[:1] - 3 * points[1:]])
    result = case.output.project(flat.requires_grad_(), case.shape, warn=False)
    case.space.assert_check_point_on_manifold(result.detach())
    assert torch.autograd.grad(result, flat, torch.randn_like(result))[0].isfinite().all()


@every_space
def test_nan_stays_in_its_row(case):
    flat = case.output.embed(case.points(3)).clone()
    flat[1, 0] = torch.nan
    assert case.output.project(flat, case.shape).isnan().flatten(1).any(1).tolist() == [False, True, False]


@every_space
def test_no_rows(case):
    assert case.average(case.points(4), WEIGHTS[:0]).shape == (0, *case.shape)
    assert frechet_mean(case.space, case.points(4), WEIGHTS[:0]).shape == (0, *case.shape)


@every_space
def test_vmap_and_forward_mode(case):
    points = case.points(3, 4)

    def function(points):
        return mean("extrinsic", case, points, WEIGHTS)

    torch.testing.assert_close(torch.vmap(function)(points), function(points))
    direction, cotangent = normal(*points.shape), normal(3, 2, *case.shape)
    forward = torch.func.jvp(function, (points,), (direction,))[1]
    (backward,) = torch.func.vjp(function, points)[1](cotangent)
    torch.testing.assert_close((forward * cotangent).sum(), (backward * direction).sum())


@pytest.mark.parametrize("name", ["sphere", "rotations-3", "quaternions", "product"])
def test_one_compiled_graph(name):
    case = CASES[name]
    points, cotangent = case.points(4).requires_grad_(), normal(2, *case.shape)

    def function(points):
        return mean("extrinsic", case, points, WEIGHTS)

    torch.compiler.reset()
    results = function(points), torch.compile(function, backend="eager", fullgraph=True)(points)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result, points, cotangent) for result in results))


@every_space
def test_copies_are_faithful(case):
    a, b = case.points(2)
    copies = [pickle.loads(pickle.dumps(case.output)), copy.deepcopy(case.output)]
    if case is not CASES["foreign"]:
        file = io.BytesIO()
        torch.save(describe(case.make()), file)
        file.seek(0)
        copies.append(OutputSpace(rebuild(torch.load(file, weights_only=True))))
        assert describe(copies[-1].manifold) == describe(case.make())
    for other in copies:
        assert other.squared_distance(a, b) == case.output.squared_distance(a, b)
        assert not any(parameter.requires_grad for parameter in other.parameters())


@pytest.mark.gpu
@every_space
@both_means
def test_cuda_agrees(case, kind):
    points, on_device = case.points(4), copy.deepcopy(case)
    on_device.output.cuda()
    result = mean(kind, on_device, points.cuda(), WEIGHTS.cuda())
    torch.testing.assert_close(result.cpu(), mean(kind, case, points, WEIGHTS))
