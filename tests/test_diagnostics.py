import pytest
import torch

import torchkreg as tk
from tests import reference
from torchkreg import diagnostics

LINEAR = {
    "local linear": lambda: tk.ExtrinsicSmoother(bandwidth=0.5, degree=1),
    "custom kernel": lambda: tk.ExtrinsicSmoother(bandwidth=0.5, kernel=lambda s: -torch.log1p(s)),
    "ridge": lambda: tk.KernelRidge(bandwidth=0.8, penalty=0.1),
    "ridge without intercept": lambda: tk.KernelRidge(bandwidth=0.8, penalty=0.1, intercept=False),
}


def assert_describes(model, query, weights, tolerance=1e-7):
    """`weights` (m, n) are the reference for both diagnostics."""
    size = weights.sum(1).square() / weights.square().sum(1)
    torch.testing.assert_close(diagnostics.effective_sample_size(model, query), size, rtol=tolerance, atol=0)
    found = diagnostics.heaviest(model, query, 4)
    torch.testing.assert_close(found.weights.abs(), weights.abs().topk(4).values, rtol=0, atol=tolerance)
    torch.testing.assert_close(found.weights, weights.gather(1, found.rows), rtol=0, atol=tolerance)


@pytest.mark.parametrize("kernel", reference.LOG_KERNELS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("columns", "dtype"), [(2, torch.float32), (20, torch.float64)])
def test_the_local_mean_matches_dense_weights(kernel, weighted, columns, dtype):
    x, query = (reference.sphere(n, columns, dtype=dtype) for n in (700, 30))
    query[0] *= 20
    weights = 1e-3 * torch.rand(700).double() * (torch.arange(700) % 7 > 0) if weighted else None
    model = tk.ExtrinsicSmoother(bandwidth=0.3, kernel=kernel).fit(x, x[:, 0], sample_weight=weights)
    expected = reference.log_weights(query, x, 0.3, kernel, weights).softmax(1)
    assert_describes(model, query, expected, 1e-5 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("make", LINEAR.values(), ids=LINEAR)
@pytest.mark.parametrize("weighted", [False, True])
def test_other_estimates_match_their_response_to_each_target(make, weighted):
    x, query, weights = (
        torch.randn(60, 2).double(),
        torch.randn(9, 2).double(),
        torch.rand(60) if weighted else None,
    )
    responses = make().fit(x, torch.eye(60).double(), sample_weight=weights).predict(query)
    assert_describes(make().fit(x, x[:, 0], sample_weight=weights), query, responses, 1e-6)


def test_the_default_smoother_never_forms_its_weights(monkeypatch):
    x, query = reference.sphere(20_000, 3), reference.sphere(200, 3)
    query[:3] *= torch.tensor([[1.1], [1.3], [5]])
    model = tk.ExtrinsicSmoother(bandwidth=0.03).fit(x, x[:, 0])
    model.loop = "numba"
    monkeypatch.delattr(tk.ExtrinsicSmoother, "equivalent_weights")
    assert_describes(model, query, reference.log_weights(query, x, 0.03).softmax(1), 1e-5)


def test_other_weights_come_a_tile_at_a_time(monkeypatch):
    x, query = reference.sphere(20_000, 3), reference.sphere(400, 3)
    model, tiles = tk.ExtrinsicSmoother(bandwidth=0.1, kernel="matern32").fit(x, x[:, 0]), []
    original = model.equivalent_weights
    monkeypatch.setattr(model, "equivalent_weights", lambda rows: tiles.append(len(rows)) or original(rows))
    diagnostics.effective_sample_size(model, query)
    assert sum(tiles) == 400
    assert max(tiles) * len(x) <= 2**22


@pytest.mark.parametrize(("n", "columns", "loop"), [(50, 1, None), (3000, 3, "numba"), (500, 64, None)])
def test_distance_to_support(n, columns, loop):
    x, query = torch.randn(n, columns), torch.randn(100, columns) * torch.logspace(-1, 3, 100)[:, None]
    model = tk.ExtrinsicSmoother(bandwidth=1).fit(x, x[:, 0], sample_weight=torch.arange(n) % 2)
    model.loop = loop
    exact = torch.cdist(query.double(), x[1::2].double()).amin(1)
    neighbours = torch.cdist(x[1::2], x[1::2]).kthvalue(2).values.median().item()
    torch.testing.assert_close(
        diagnostics.distance_to_support(model, query), exact, rtol=1e-5, atol=neighbours / 10
    )


@pytest.mark.parametrize("make", [tk.ExtrinsicSmoother, tk.KernelRidge])
def test_the_unseen_hemisphere_is_far(make):
    (x, y, _), new = tk.datasets.sphere_regression(1000), tk.datasets.sphere_regression(2000, seed=1).x
    model = make(tk.embeddings.LonLat()).fit(x[x[:, 1] > 0], y[x[:, 1] > 0])
    far = diagnostics.is_far(model, new)
    assert far[new[:, 1] > 0].double().mean() < 0.03
    assert far[new[:, 1] < -15].all()


def test_nothing_inside_a_grid_or_a_dense_sample_is_far():
    for x, bandwidth in ((torch.arange(100.0), 0.01), (99 * torch.rand(5000), 1.0)):
        model = tk.ExtrinsicSmoother(bandwidth=bandwidth).fit(x, x)
        assert not diagnostics.is_far(model, torch.linspace(0, 99, 1000)).any()
        assert diagnostics.is_far(model, [-2.0, 101.0]).all()


def test_replicates_in_a_group_do_not_make_new_places_far():
    x = torch.randn(100, 3).repeat_interleave(5, 0) + 1e-4 * torch.randn(500, 3)
    model = tk.ExtrinsicSmoother(bandwidth=0.1).fit(x, x[:, 0], groups=torch.arange(500) // 5)
    assert diagnostics.is_far(model, torch.randn(500, 3)).double().mean() < 0.08


def test_diagnostics_follow_the_embedding():
    x = torch.rand(2000, 2)
    model = tk.ExtrinsicSmoother(tk.embeddings.Scale(2), bandwidth=0.05).fit(x, x[:, 0])
    query = torch.tensor([[0.5, 3.0]])
    assert diagnostics.is_far(model, query)
    assert x[diagnostics.heaviest(model, query).rows, 1].min() > 0.9
    model.embedding.log_scale.data[1] = -20
    assert not diagnostics.is_far(model, query)
    assert diagnostics.heaviest(model, query, 1).rows == (x[:, 0] - 0.5).abs().argmin()


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("degree", [0, 1])
def test_shapes(shape, degree):
    model = tk.ExtrinsicSmoother(bandwidth=1, degree=degree).fit(torch.randn(3, 2), torch.randn(3))
    query = torch.randn(*shape, 2)
    for function in (diagnostics.effective_sample_size, diagnostics.is_far, diagnostics.distance_to_support):
        assert function(model, query).shape == shape
    assert {t.shape for t in diagnostics.heaviest(model, query)} == {(*shape, 3)}
    with pytest.raises(ValueError, match="k must be an integer of at least 1"):
        diagnostics.heaviest(model, query, 0)


@pytest.mark.gpu
def test_cuda_matches_dense_weights():
    x, query = reference.sphere(5000, 3).cuda(), reference.sphere(100, 3).cuda()
    model = tk.ExtrinsicSmoother(bandwidth=0.1).fit(x, x[:, 0])
    assert_describes(model, query, reference.log_weights(query, x, 0.1).softmax(1), 1e-5)
    assert diagnostics.is_far(model, 2 * query).all()
