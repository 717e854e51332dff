import math
from functools import partial

import geoopt
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests import shared_data
from torchkreg import datasets, manifolds
from torchkreg.embeddings import LogEuclidean, LonLat

GENERATORS = {
    "circle": (partial(datasets.holder_regression, manifold="circle"), (2,), ()),
    "torus": (partial(datasets.holder_regression, manifold="torus", ambient=9), (9,), ()),
    "to sphere": (partial(datasets.holder_regression, output="sphere"), (3,), (3,)),
    "to spd": (partial(datasets.holder_regression, output="spd"), (3,), (3, 3)),
    "rectangle": (partial(datasets.moving_rectangle, side=8), (8, 8), ()),
    "lonlat": (datasets.sphere_regression, (2,), ()),
    "hidden": (datasets.hidden_sphere, (10,), ()),
}


@pytest.mark.parametrize(("generate", "input_shape", "target_shape"), GENERATORS.values(), ids=GENERATORS)
def test_samples_are_seeded_and_leave_the_global_state_alone(generate, input_shape, target_shape):
    state = torch.get_rng_state()
    sample = generate(7)
    assert torch.get_rng_state().equal(state)
    assert [part.shape[1:] for part in sample] == [input_shape, target_shape, target_shape]
    assert all(part.dtype == torch.float64 and len(part) == 7 for part in sample)
    assert all(map(torch.equal, sample, generate(7)))
    assert not sample.x.equal(generate(7, seed=1).x)
    assert_close(generate(7, noise=0).y, sample.truth)


def test_every_seed_samples_one_function():
    x, _, truth = datasets.holder_regression(20, smoothness=0.5, seed=3)
    assert_close(datasets.holder_function(x.numpy(), 0.5)[:, 0], truth)
    x, _, truth = datasets.sphere_regression(20, seed=3)
    a, b, c = LonLat()(x).T
    assert_close((5 * a).sin() * b + (3 * c).cos(), truth)
    x, _, truth = datasets.hidden_sphere(20, seed=3)
    assert_close(datasets.sphere_field(x[:, :3]), truth)


@pytest.mark.parametrize("smoothness", [0.3, 0.5, 1, 1.5])
def test_the_holder_exponent_is_the_one_asked_for(smoothness):
    x, steps = 10 * torch.rand(2000, 2).double(), np.logspace(-4, -1, 7)
    directions = torch.nn.functional.normalize(torch.randn_like(x))

    def second_difference(step):
        left, middle, right = (
            datasets.holder_function(x + k * step * directions, smoothness) for k in (-1, 0, 1)
        )
        return (left - 2 * middle + right).std().item()

    slope = np.polyfit(np.log(steps), np.log([second_difference(step) for step in steps]), 1)[0]
    assert slope == pytest.approx(smoothness, abs=0.05)


@pytest.mark.parametrize(("manifold", "variance"), [("circle", 1 / 2), ("sphere", 1 / 3), ("torus", 1 / 2)])
def test_points_are_uniform_and_a_wider_space_keeps_their_distances(manifold, variance):
    x, y, truth = datasets.holder_regression(4000, manifold)
    assert_close(x.T @ x / len(x), variance * torch.eye(x.shape[1]).double(), atol=0.025, rtol=0)
    assert (y - truth).std() == pytest.approx(0.3, rel=0.04)
    wide = datasets.holder_regression(4000, manifold, ambient=50)
    assert_close(torch.pdist(wide.x[:50]), torch.pdist(x[:50]))
    assert wide.y.equal(y)


def test_longitudes_and_latitudes_are_uniform_by_area():
    points = LonLat()(datasets.sphere_regression(4000).x)
    assert_close(points.T @ points / 4000, torch.eye(3).double() / 3, atol=0.025, rtol=0)


def test_noise_on_a_manifold_has_its_size_in_each_direction():
    _, y, truth = datasets.holder_regression(3000, output="sphere", noise=0.2)
    assert geoopt.Sphere().check_point_on_manifold(y)
    assert manifolds.Sphere().dist2(y, truth).mean() == pytest.approx(2 * 0.04, rel=0.06)
    _, y, truth = datasets.holder_regression(3000, output="spd", noise=0.2)
    assert (LogEuclidean()(y) - LogEuclidean()(truth)).std(0).tolist() == pytest.approx([0.2] * 6, rel=0.06)


@pytest.mark.parametrize("blur", [0, 0.01])
def test_the_target_is_a_function_of_where_the_rectangle_is(blur):
    images, _, truth = datasets.moving_rectangle(30, side=64, blur=blur, smoothness=2)
    assert_close(images.mean((1, 2)), torch.full((30,), 0.4 * 0.5).double(), atol=2e-3, rtol=0)
    pixels = (torch.arange(64).double() + 0.5) / 64
    centres = torch.stack([images.sum(2) @ pixels, images.sum(1) @ pixels], 1) / images.sum((1, 2))[:, None]
    assert_close(datasets.holder_function(8 * (centres - 0.5), 2)[:, 0], truth, atol=0.02, rtol=0)


def test_the_bayes_error_of_two_gaussians():
    mixture = datasets.two_class_mixture(means=[[0, 0], [0.6, 0.8]])[2]
    assert mixture.bayes_error == pytest.approx(math.erfc(0.5 / math.sqrt(0.4)) / 2, abs=2e-4)
    assert mixture.probability([0.3, 0.4]) == pytest.approx(0.5)
    assert mixture.error(lambda x: torch.ones(len(x))) == pytest.approx(0.5)


def test_samples_of_the_mixture_follow_its_probabilities():
    x, labels, mixture = datasets.two_class_mixture(20_000)
    assert labels.sum() == 10_000
    assert (mixture.bayes_rule(x) != labels).double().mean() == pytest.approx(mixture.bayes_error, abs=0.01)
    assert datasets.two_class_mixture(seed=1)[2].means.equal(mixture.means)


def test_the_mixture_of_the_book():
    means, grid = (shared_data.load(f"esl_mixture_{name}.csv") for name in ("means", "grid"))
    mixture = datasets.two_class_mixture(means=means.sort_values("y")[["x1", "x2"]])[2]
    assert_close(mixture.probability(grid[["x1", "x2"]]), torch.tensor(grid["prob"].to_numpy()))
    assert mixture.bayes_error == pytest.approx(0.21, abs=0.005)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: datasets.sphere_regression(0), "n must be"),
        (lambda: datasets.sphere_regression(1e3), "n must be an integer"),
        (lambda: datasets.sphere_regression(5, seed=None), "seed must be"),
        (lambda: datasets.holder_regression(5, "cube"), "circle, sphere, torus"),
        (lambda: datasets.holder_regression(5, ambient=2), "at least 3"),
        (lambda: datasets.holder_regression(5, output="torus"), "output must be"),
        (lambda: datasets.holder_regression(5, smoothness=0), "smoothness"),
        (lambda: datasets.moving_rectangle(5, side=0), "side"),
        (lambda: datasets.moving_rectangle(5, blur=-1), "blur"),
        (lambda: datasets.two_class_mixture(means=torch.ones(3, 2)), "means must have shape"),
        (lambda: datasets.two_class_mixture()[2].error(lambda x: x[:, 0].sign()), "0 or 1"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
