import math

import geoopt
import numpy as np
import pytest
import scipy.linalg
import torch

from torchkreg import manifolds
from torchkreg.manifolds import ConvergenceError, NotUniqueWarning, frechet_mean
from torchkreg.manifolds.frechet import compiled_fields, descent, implicit
from torchkreg.manifolds.linalg import matrix_exp

from .spaces import CASES, normal, rotation, tensor

close = torch.testing.assert_close


def reference_residual(name, x, points, weights):
    """‖Σ w log‖ from the textbook formulas."""
    x, points, weights = x.numpy(), points.numpy(), (weights / weights.sum()).numpy()
    if name == "spd":
        spectra = [scipy.linalg.eigh(point, x) for point in points]
        inverse_factor = np.linalg.cholesky(x).T
        logs = [inverse_factor @ (v * np.log(values)) @ v.T @ inverse_factor.T for values, v in spectra]
        return np.linalg.norm(np.tensordot(weights, logs, 1))
    if name == "ball":
        ball = geoopt.PoincareBall(tensor(0.7))
        return ball.norm(tensor(x), tensor(weights) @ ball.logmap(tensor(x), tensor(points))).item()
    if name == "quaternions":
        points = points * np.sign(points @ x)[:, None]
    tangents = points - (points @ x)[:, None] * x
    sines = np.linalg.norm(tangents, axis=1)
    return np.linalg.norm(weights * np.arctan2(sines, points @ x) / sines @ tangents)


@pytest.fixture(params=["torch", "compiled"])
def path(request, monkeypatch):
    """Forces one kind of field, and checks that it ran."""
    least = 0 if request.param == "compiled" else math.inf
    monkeypatch.setattr(compiled_fields, "LEAST_SPHERE_PAIRS", least)
    monkeypatch.setattr(compiled_fields, "LEAST_SPD_PAIRS", least)
    name, calls = f"{request.param}_field", []
    make = getattr(implicit, name)
    monkeypatch.setattr(implicit, name, lambda *args: calls.append(name) or make(*args))
    yield
    assert calls


@pytest.mark.parametrize("name", ["sphere", "quaternions", "ball", "spd"])
@pytest.mark.parametrize("sharpness", [0.5, 40])
def test_against_textbook_formulas(name, sharpness, path):
    points = CASES[name].points(301, spread=0.8)
    if name == "quaternions":
        points[::2] *= -1
    weights = 7 * (sharpness * normal(3, 301)).softmax(-1)
    weights[:, :2] += tensor([-1, 2])
    means = frechet_mean(CASES[name].space, points, weights)
    assert (
        max(reference_residual(name, x, points, row) for x, row in zip(means, weights, strict=True)) < 2e-10
    )


@pytest.mark.parametrize(
    "values", [[1, 1, 1], [1, 1 + 1e-8, 1 + 3e-6], [5, 1, 1], [5, 5, 1], [1e6, 1, 1 + 1e-7], [1e-5, 1, 1e2]]
)
def test_spd_geodesics_at_hard_spectra(values, path):
    space, basis = CASES["spd"].space, rotation(3)
    points = 1e-20 * torch.stack([torch.eye(3).double(), basis * tensor(values) @ basis.mT])
    times = tensor([[0], [0.3], [1]])
    expected = 1e-20 * (basis * (tensor(values) ** times)[:, None]) @ basis.mT
    assert space.dist(frechet_mean(space, points, torch.cat([1 - times, times], 1)), expected).max() < 1e-8


@pytest.mark.parametrize(("start", "length"), [(0, 1e-7), (0, 0.06), (-3, 9), (9, 1)])
def test_hyperbolic_geodesics_near_and_far(start, length, path):
    times = tensor([[0], [0.3], [1], [1.2]])

    def along(times):
        return ((start + length * times) / 2).tanh() * tensor([0.6, 0.8])

    space = manifolds.PoincareBall()
    means = frechet_mean(space, along(tensor([[0], [1]])), torch.cat([1 - times, times], 1))
    assert space.dist(means, along(times)).max() < 1e-9


def test_antipode_of_the_start(path):
    result = frechet_mean(geoopt.Sphere(), tensor([[0, 0, 1], [0, 0, -1]]), [[0.8, 0.2], [1, 0]])
    close(result[:, 2], tensor([math.cos(0.2 * math.pi), 1]))


def test_small_inputs_stay_in_torch():
    assert not compiled_fields.is_worth_compiling(CASES["sphere"].space, (3,), 100 * 100)
    assert compiled_fields.is_worth_compiling(CASES["spd"].space, (3, 3), 100 * 10_000)


@pytest.mark.parametrize("name", ["sphere", "spd", "torus", "product", "simplex"])
@pytest.mark.parametrize(("of_points", "of_weights"), [((2, 1), (2, 3)), ((3,), (2, 1)), ((2, 3), ())])
def test_broadcasting_in_small_blocks(name, of_points, of_weights, monkeypatch):
    case = CASES[name]
    inputs = case.points(*of_points, 5).requires_grad_(), torch.rand(*of_weights, 5).double().requires_grad_()
    cotangent = normal(2, 3, *case.shape)
    whole = frechet_mean(case.space, inputs[0].expand(2, 3, 5, *case.shape), inputs[1].expand(2, 3, 5))
    gradients = torch.autograd.grad(whole, inputs, cotangent)
    monkeypatch.setattr(implicit, "BLOCK_ENTRIES", 100)
    monkeypatch.setattr("torchkreg.manifolds.frechet.batch._WORTH_SHARING", 10)
    blocked = frechet_mean(case.space, *inputs)
    close(blocked, whole)
    close(torch.autograd.grad(blocked, inputs, cotangent), gradients)
    last = inputs[0].flatten(0, len(of_points) - 1)[-1], inputs[1].view(-1, 5)[-1]
    close(blocked[1, 2], frechet_mean(case.space, *last))


def test_skipped_weights_still_get_their_gradient():
    space, points = CASES["sphere"].space, CASES["sphere"].points(9)
    weights = torch.eye(9).double()[0]
    gradient = torch.func.grad(lambda w: frechet_mean(space, points, w)[1])(weights)
    close(gradient, space.logmap(points[0], points)[:, 1])


@pytest.mark.parametrize("offset", [0, 0.3])
def test_circle_against_a_grid(offset):
    angles, weights = 10 * normal(7), torch.rand(200, 7).double() - offset
    weights = weights[weights.sum(-1) > 0.1]

    def energies(x):
        return weights @ torch.angle(torch.exp(1j * (angles[:, None] - x))).square()

    found = energies(frechet_mean(manifolds.Torus(), angles, weights)).diagonal()
    assert (found <= energies(torch.linspace(-math.pi, math.pi, 5000)).amin(-1) + 1e-12).all()


def test_circle_tie():
    with pytest.warns(NotUniqueWarning):
        assert frechet_mean(manifolds.Torus(degrees=True), [0, 180]).abs() == 90


@pytest.mark.parametrize("name", ["sphere", "quaternions", "grassmann", "shapes-2"])
def test_negative_weights_on_scattered_points(name):
    """Such minima often lie on a crease, where no gradient vanishes."""
    case = CASES[name]
    points = case.space.projx(normal(8, *case.shape))
    weights = torch.rand(12, 8).double() * tensor([2, 1, 1, 1, 1, 1, -0.7, -0.5])
    best = frechet_mean(case.space, points, weights)

    def energy(x):
        return (weights * case.space.dist2(x.unsqueeze(-len(case.shape) - 1), points)).sum(-1)

    nearby = case.space.projx(best + 1e-3 * normal(30, *best.shape))
    assert (energy(nearby) >= energy(best) - 1e-5).all()


@pytest.mark.parametrize(("name", "compiled"), [("ball", False), ("ball", True), ("spd", False)])
def test_means_far_outside_their_points(name, compiled, monkeypatch):
    monkeypatch.setattr(implicit, "is_worth_compiling", lambda *_: compiled)
    space, points, charts = CASES[name].space, CASES[name].points(6, spread=1.5), []
    monkeypatch.setattr(descent, "Chart", lambda space, make=descent.Chart: charts.append(1) or make(space))
    weights = 3 * normal(40, 6)
    weights += (1 - weights.sum(-1, keepdim=True)) / 6
    weights = weights[weights.abs().sum(-1) < 10]
    best = frechet_mean(space, points, weights)
    inside = space.dist(best, points[0]) < 10  # Beyond, a ball's margin moves the result.
    residual = torch.einsum("bn,bn...->b...", weights, space.logmap(best[:, None], points))
    assert charts or compiled  # Newton's steps need none.
    assert space.norm(best, residual)[inside].max() < 1e-5


def mean_and_gradients(space, points, weights):
    inputs = points.clone().requires_grad_(), weights.clone().requires_grad_()
    mean = frechet_mean(space, *inputs)
    return mean, *torch.autograd.grad(mean.sin().sum(), inputs)


def assert_first_point_is_absent(space, points, first):
    weights = torch.rand(3, len(points)).double()
    padded = torch.cat([first[None], points]), torch.nn.functional.pad(weights, (1, 0))
    mean, to_points, to_weights = mean_and_gradients(space, *padded)
    close((mean, to_points[1:], to_weights[:, 1:]), mean_and_gradients(space, points, weights))
    assert not to_points[0].any()
    assert to_weights.isfinite().all()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("filler", [math.nan, math.inf, 0.0, -9999.0, 1e300])
def test_a_point_of_weight_zero_may_hold_anything(name, filler):
    points = CASES[name].points(5)
    assert_first_point_is_absent(CASES[name].space, points, torch.full_like(points[0], filler))


@pytest.mark.parametrize("row", [[1, 1, 0], [1, 1, 1e-300]])
def test_an_invalid_point_is_absent_only_from_the_means_that_omit_it(row):
    points = CASES["sphere"].points(2, 3)
    points[1, 2] = math.nan
    weights = tensor([[1, 1, 1], row])
    if row[2]:
        with pytest.raises(ValueError, match=r"row 2 of batch \(1,\)"):
            frechet_mean(geoopt.Sphere(), points, weights)
    else:
        close(frechet_mean(geoopt.Sphere(), points, weights)[1], frechet_mean(geoopt.Sphere(), points[1, :2]))
        with pytest.raises(ValueError, match="row 2"):
            frechet_mean(geoopt.Sphere(), points[1], weights)


@pytest.mark.parametrize(
    ("name", "size", "wild"),
    [
        ("spd", 1e-10, tensor([1e300, 1, 1]).diag()),
        ("spd", 1, tensor([1e20, 1, 1e-20]).diag()),
        ("spd", 1e30, tensor([1e-300] * 3).diag()),
        ("lorentz", 1, tensor([1e30, 1e30, 0])),
        ("ball", 1, tensor([0.7**-0.5 * (1 - 2e-16), 0])),
    ],
)
def test_a_distant_point_of_weight_zero_changes_nothing(name, size, wild, path):
    space, points = CASES[name].space, size * CASES[name].points(5)
    weights = torch.rand(2, 6).double() * (torch.arange(6) > 0)
    mean = frechet_mean(space, torch.cat([wild[None], points]), weights)
    close(mean / size, frechet_mean(space, points, weights[:, 1:]) / size)
    if size <= 1:
        assert_first_point_is_absent(space, points, wild)


@pytest.mark.filterwarnings("error")
def test_the_warning_can_be_turned_off():
    assert frechet_mean(manifolds.Torus(degrees=True), [0, 180], warn=False).abs() == 90


def test_no_convergence_is_an_error():
    with pytest.raises(ConvergenceError, match=r"row 0: its residual is \d"):
        frechet_mean(geoopt.SymmetricPositiveDefinite(), matrix_exp(normal(5, 3, 3)), max_iterations=2)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([[1, 1, 1], [1, -2, 0]], "row 1 sums to -1"),
        ([0, 0, 0], "sums to 0"),
        ([1, math.nan, 1], "sums to nan"),
        ([1, 1], r"shape \(2,\) do not broadcast"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        frechet_mean(geoopt.Sphere(), torch.eye(3), weights)
