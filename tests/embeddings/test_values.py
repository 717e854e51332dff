"""Known values, degenerate points and refusals."""

import json
import math

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation
from torch import nn
from torch.testing import assert_close

import torchkreg as tk
from tests import shared_data
from tests.embeddings.test_contract import ball, mirrored, normal, positive_definite
from torchkreg import embeddings as e


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def test_longitude_and_latitude():
    points = e.LonLat()([[0, 0], [90, 0], [-180, 0], [12, 90], [-77, 90]])
    assert_close(points, tensor([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, 0, 1], [0, 0, 1]]))


def test_quaternions_are_the_rotations_of_scipy():
    q = normal(5, 4)
    matrices = torch.from_numpy(Rotation.from_quat(q.roll(-1, 1).numpy()).as_matrix())
    assert_close(e.Quaternions()(q), e.Rotations()(matrices))


def test_matrix_distances_are_those_of_logarithms_and_factors():
    a, b = matrices = positive_definite(2)
    for embedding, function in (e.LogEuclidean(), scipy.linalg.logm), (e.Cholesky(), np.linalg.cholesky):
        expected = np.linalg.norm(function(a.numpy()) - function(b.numpy()))
        assert torch.pdist(embedding(matrices)).item() == pytest.approx(expected)


def test_planar_shapes_are_the_veronese_whitney_map():
    x = normal(2, 6, 2)
    z = torch.view_as_complex(x - x.mean(1, keepdim=True))
    a, b = z / z.norm(dim=1, keepdim=True)
    assert_close(torch.pdist(e.Shapes()(x))[0], (a.outer(a.conj()) - b.outer(b.conj())).norm())


@pytest.mark.parametrize("dim", [2, 3])
def test_shapes_tell_mirror_images_apart_and_sizes_if_asked(dim):
    x, plain, sized = normal(6, dim), e.Shapes(dim=dim), e.Shapes(dim=dim, size=True)
    assert (plain(x) - plain(mirrored(x))).norm() > 0.05
    assert_close(sized(x)[-1], (x - x.mean(0)).norm().log())


def test_hyperbolic_points_keep_their_distance_from_the_origin_in_either_model():
    x, c = ball(9), 0.5
    radius = 2 * (x.norm(dim=1) * c**0.5).atanh() / c**0.5
    squared = c * x.square().sum(1, keepdim=True)
    lifted = torch.cat([(1 + squared) / c**0.5, 2 * x], 1) / (1 - squared)
    assert_close(e.Hyperbolic(c=c)(x).norm(dim=1), radius)
    assert_close(e.Hyperbolic(c=c, lorentz=True)(lifted), e.Hyperbolic(c=c)(x))


def test_a_product_appends_the_columns_that_no_part_names():
    points = e.Product((e.Angles(period=4), 2), (nn.Identity(), [3, 0]))(tensor([[5, 6, 1, 7, 8]]))
    assert_close(points, tensor([[0, 1, 7, 5, 6, 8]]))


def linear_identity(n):
    layer = nn.Linear(n, n, bias=False)
    nn.init.eye_(layer.weight)
    return layer


@pytest.mark.parametrize(
    "embedding",
    [
        e.Product((e.Angles(period=60), 0)),
        e.Product((e.Angles(period=60), 0), (linear_identity(1), 1)),
        nn.Sequential(e.Angles(period=60), linear_identity(4)),
        e.Product((nn.Sequential(e.Angles(period=60), linear_identity(2)), 0)),
    ],
)
def test_timestamps_keep_their_digits_beside_float32_layers(embedding):
    seconds = torch.arange(60.0).double()
    x = torch.stack([1.7e9 + seconds, 0 * seconds], 1)
    assert_close(tk.ExtrinsicSmoother(embedding, bandwidth=0.01).fit(x, seconds).predict(x), seconds)


@pytest.mark.parametrize(
    ("embedding", "x"),
    [
        (e.LogEuclidean(), torch.eye(3)),
        (e.LogEuclidean(), torch.diag(tensor([3, 1, 1]))),
        (e.Subspaces(), torch.eye(4)[:, :2]),
        (e.Hyperbolic(), torch.zeros(2)),
        (e.Hyperbolic(lorentz=True), tensor([1, 0, 0])),
        (e.Shapes(), tensor([[0, 0], [1, 0], [2, 0]])),
        (e.Shapes(dim=3), tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])),
    ],
)
def test_gradients_are_right_at_degenerate_points(embedding, x):
    assert torch.autograd.gradcheck(embedding, x.double().requires_grad_())


@pytest.mark.parametrize(
    ("embedding", "good", "bad", "reason"),
    [
        (e.LonLat(), [100, 40], [40, 100], "swapped"),
        (e.LonLat(radians=True), [3, 1], [3, 40], "past a pole"),
        (e.Directions(), [1, 0], [0, 0], "no direction"),
        (e.Axes(), [1, 0], [0, 0], "no direction"),
        (e.Axes(), [1, 0], [math.inf, 0], "infinity"),
        (e.Quaternions(), [1, 0, 0, 0], [0, 0, 0, 0], "no rotation"),
        (e.Compositions(), [1, 2], [0, 2], "roots=True"),
        (e.Compositions(), [1, 2], [-1, -2], "negative"),
        (e.Compositions(roots=True), [0, 2], [0, 0], "all zero"),
        (e.Hyperbolic(), [0.99998, 0], [1.1, 0], "norm below"),
        (e.Hyperbolic(lorentz=True), [1, 0], [-1, 0], "first coordinate"),
        (e.Rotations(), [[0.71, -0.71], [0.71, 0.71]], [[1, 0], [0, -1]], "determinant"),
        (e.Rotations(2, flat=True), [1, 0, 0, 1], [2, 0, 0, 2], "determinant"),
        (e.LogEuclidean(), [[2, 1], [1, 2]], [[1, 2], [2, 1]], "positive definite"),
        (e.LogEuclidean(), [[2, 1], [1, 2]], [[1, 1], [1, 1]], "positive definite"),
        (e.Cholesky(), [[2, 1], [1, 2]], [[1, 2], [2, 1]], "positive definite"),
        (e.Cholesky(), [[2, 1], [1, 2]], [[2, 1], [0, 2]], "symmetric"),
        (e.Subspaces(), [[1, 1], [0, 1], [0, 0]], [[1, 2], [1, 2], [0, 0]], "independent"),
        (e.Subspaces(), [[1, 1], [0, 1], [0, 0]], [[1, 0], [1, 0], [0, 0]], "independent"),
        (e.Shapes(), [[0, 0], [1, 0], [0, 1]], [[1, 1], [1, 1], [1, 1]], "coincide"),
    ],
)
def test_a_point_outside_the_space_is_refused_with_its_row(embedding, good, bad, reason):
    with pytest.raises(e.InvalidInputError, match=f"row 1.*{reason}"):
        embedding([good, bad, good])


def test_the_row_is_counted_across_chunks():
    x = torch.zeros(9000, 2)
    x[8500, 1] = 91
    with pytest.raises(e.InvalidInputError, match="row 8500"):
        tk.ExtrinsicSmoother(e.LonLat(), bandwidth=1).fit(x, torch.zeros(9000))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: e.LonLat()(torch.ones(4, 3)), r"takes inputs \(..., 2\)"),
        (lambda: e.Scale(3)(torch.ones(4, 1)), r"takes inputs \(..., 3\)"),
        (lambda: e.LogEuclidean()(torch.ones(4, 9)), "flat=True"),
        (lambda: e.Shapes()(torch.ones(4, 16)), "flat=True"),
        (lambda: e.Shapes(flat=True), "needs its sizes"),
        (lambda: e.Subspaces(3, 3), "k < n"),
        (lambda: e.Angles(degrees=True, period=24), "not both"),
        (lambda: e.Angles(True), "integer"),
        (lambda: e.Scale(0), "at least 1"),
        (lambda: e.Scale(2.5), "integer"),
        (lambda: e.LowRank(2, 3), "at most features"),
        (lambda: e.Hyperbolic(c=-1), "positive"),
        (lambda: e.Product(e.LonLat(), [0, 1]), "pairs"),
        (lambda: e.Product((e.LonLat(), ["lon", "lat"])), "indices"),
        (lambda: e.Product((e.Shapes(), range(8))), "flat=True"),
        (lambda: e.Product((e.LonLat(), [0, 5]))(torch.ones(4, 3)), "column 5"),
        (lambda: e.rebuild({"type": "nn.Module"}), "describes no embedding"),
        (lambda: e.rebuild({"type": "Scale", "width": 3}), "not valid"),
    ],
)
def test_wrong_arguments_and_shapes_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_networks_are_rebuilt_from_plain_values():
    network = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 4, 3, padding="same", bias=False),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.MaxPool2d(2),
        nn.AvgPool2d(1),
        nn.AdaptiveAvgPool2d((2, 2)),
        nn.Flatten(),
        shared := nn.GELU("tanh"),
        nn.Linear(16, np.int64(5)),
        shared,
        nn.LayerNorm(5),
        nn.RMSNorm(5),
        nn.PReLU(),
        nn.Dropout(0.2),
        e.Product((e.Angles(), [0, 1])),
    ).eval()
    rebuilt = e.rebuild(json.loads(json.dumps(e.describe(network)))).eval()
    rebuilt.load_state_dict(network.state_dict())
    x = torch.randn(3, 64)
    assert rebuilt(x).equal(network(x))


def test_a_subclass_is_not_described_as_its_parent():
    with pytest.raises(TypeError, match="cannot describe a Mine"):
        e.describe(nn.Sequential(type("Mine", (e.LonLat,), {})()))


def test_real_files_embed_as_they_are():
    covariances = shared_data.load("erp_covariances.npz")["cov"][:20]
    exact = e.LogEuclidean()(covariances)
    assert_close(
        torch.pdist(e.LogEuclidean()(covariances.astype("f4"))).double(),
        torch.pdist(exact),
        rtol=1e-3,
        atol=0,
    )
    for embedding, name, columns in [
        (e.Shapes(8, flat=True), "rat_calvaria.csv", slice(2, None)),
        (e.Quaternions(), "drill_rotations.csv", slice(-4, None)),
        (e.Compositions(), "arctic_lake.csv", slice(3)),
        (e.Hyperbolic(), "polblogs_poincare.csv", slice(2)),
    ]:
        assert embedding(shared_data.load(name).iloc[:, columns]).isfinite().all()
