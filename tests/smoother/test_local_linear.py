import geoopt
import pytest
import torch

from tests import reference
from tests.reduction.contract import DTYPES, TOLERANCE, clustered
from torchkreg import ExtrinsicSmoother, frechet_mean
from torchkreg.estimators.local_linear import estimate, moments, weights


@pytest.fixture
def paths(monkeypatch):
    """The path of each local solve, with the number of regressors that it had."""
    ran, intercept, tilted = [], moments.intercept, weights.tilted
    monkeypatch.setattr(
        moments, "intercept", lambda *a: ran.append(("moments", a[1].shape[-1])) or intercept(*a)
    )
    monkeypatch.setattr(weights, "tilted", lambda *a: ran.append(("weights", a[1].shape[-1])) or tilted(*a))
    return ran


def check(query, x, bandwidth, kernel="gaussian", sample_weight=None):
    y = torch.randn(len(x), 2, dtype=x.dtype)
    model = ExtrinsicSmoother(bandwidth=bandwidth, degree=1, kernel=kernel).fit(
        x, y, sample_weight=sample_weight
    )
    expected = (
        reference.local_linear_weights(query, x, bandwidth, kernel=kernel, weights=sample_weight) @ y.double()
    )
    assert (model.predict(query) - expected).abs().max() <= TOLERANCE[x.dtype] * (y.max() - y.min())


@DTYPES
@pytest.mark.parametrize("kernel", ["gaussian", "tricube"])
def test_narrow_inputs_take_moments(paths, kernel, dtype):
    query, x = reference.sphere(900, 3, dtype=dtype) + 100, reference.sphere(700, 3, dtype=dtype) + 100
    check(query, x, 0.3, kernel, torch.rand(700, dtype=dtype))
    assert paths == [("moments", 3)]


@DTYPES
def test_a_subspace_of_a_wide_space_takes_moments_too(paths, dtype):
    basis = torch.linalg.qr(torch.randn(120, 3, dtype=torch.float64)).Q.T
    query, x = ((reference.sphere(n, 3, dtype=torch.float64) @ basis).to(dtype) for n in (20, 200))
    check(query, x, 0.3)
    assert paths == [("moments", 3)]


@DTYPES
def test_a_curved_manifold_in_a_wide_space_takes_conjugate_gradients(paths, dtype):
    mixing = 3 * torch.randn(2, 100, dtype=dtype)
    query, x = (
        (torch.rand(n, 2, dtype=dtype) @ mixing).sin() + 0.01 * torch.randn(n, 100) for n in (20, 200)
    )
    check(query, x, 1.0)
    assert paths == [("weights", 100)]


@DTYPES
def test_tiny_bandwidths_take_moments_about_each_cluster(paths, dtype):
    check(clustered(50, 2, dtype, 1e-5), clustered(400, 2, dtype, 1e-5), 2e-5)
    assert len(paths) == 8


def test_both_paths_have_the_reference_gradients(paths, monkeypatch):
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (12, 3), (12,))
    ]
    model = ExtrinsicSmoother(bandwidth=0.8, degree=1)
    expected = reference.local_linear_weights(*leaves[:2], model.log_bandwidth.exp()) @ leaves[2]
    wanted = torch.autograd.grad(expected.square().sum(), [*leaves, model.log_bandwidth])
    for width in 48, 0:
        monkeypatch.setattr(estimate, "MOMENT_WIDTH", width)
        got = torch.autograd.grad(model(*leaves).square().sum(), [*leaves, model.log_bandwidth])
        torch.testing.assert_close(got, wanted)
    assert [path for path, _ in paths] == ["moments", "weights"]
    assert torch.autograd.gradgradcheck(model, leaves, fast_mode=True)
    torch.testing.assert_close(torch.vmap(model, (0, None, None))(*leaves), expected)


def test_leave_one_out_equals_refitting():
    x, y, groups = torch.randn(30, 2, dtype=torch.float64), torch.randn(30), torch.arange(30) % 3
    model = ExtrinsicSmoother(bandwidth=0.6, degree=1)
    left_out = model.fit(x, y, groups=groups).leave_one_out()
    torch.testing.assert_close(
        left_out[groups == 1], model.fit(x[groups != 1], y[groups != 1])(x[groups == 1])
    )


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("name", ["sphere", "spd"])
def test_the_frechet_estimate_balances_the_reference_weights(name, degree):
    query, x = torch.rand(9, 2, dtype=torch.float64), torch.rand(60, 2, dtype=torch.float64)
    noise = 0.3 * torch.randn(60, 3, 3, dtype=torch.float64) + x[:, :1, None]
    manifold, y = {
        "sphere": (geoopt.Sphere(), torch.nn.functional.normalize(noise[:, 0] + torch.eye(3)[0], dim=1)),
        "spd": (geoopt.SymmetricPositiveDefinite(), torch.linalg.matrix_exp((noise + noise.mT) / 2)),
    }[name]
    model = ExtrinsicSmoother(bandwidth=0.3, degree=degree, output=manifold, mean="frechet")
    shares = (
        reference.local_linear_weights(query, x, 0.3)
        if degree
        else reference.log_weights(query, x, 0.3).softmax(1)
    )
    predictions = model.fit(x, y).predict(query)
    assert manifold.check_point_on_manifold(predictions)
    cotangents = manifold.logmap(predictions[:, None].expand(9, *y.shape), y.expand(9, *y.shape)).flatten(2)
    assert (shares[:, None] @ cotangents).abs().max() < 1e-6
    torch.testing.assert_close(predictions, frechet_mean(manifold, y, shares))
    episodes = model(torch.stack([query, query]), torch.stack([x, x]), torch.stack([y, y]))
    torch.testing.assert_close(episodes[1], predictions)
    assert torch.autograd.gradcheck(
        lambda q, x: model(q, x, y), (query[:2].requires_grad_(), x.requires_grad_()), fast_mode=True
    )
