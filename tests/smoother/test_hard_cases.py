"""Inputs on which kernel smoothers are known to go wrong, through the layer, on each CPU loop."""

import math

import pytest
import torch
from torch import nn

from tests import reference
from torchkreg import ExtrinsicSmoother
from torchkreg.functional import kernel_average, kernel_matrix
from torchkreg.layers import base as layer


@pytest.fixture(params=[None, "torch", "numba"])
def smoother(request):
    def make(*arguments, **options):
        model = ExtrinsicSmoother(*arguments, **options)
        model.loop = request.param
        return model

    return make


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("bandwidth", "query", "answer"), [(0.5, 1, 2.31952), (0.1, 10, 6), (0.01, 0.5, 1.5)]
)
def test_three_points(smoother, bandwidth, query, answer, dtype):
    model = smoother(bandwidth=bandwidth).fit(
        torch.arange(3, dtype=dtype), torch.tensor([1, 2, 6], dtype=dtype)
    )
    prediction = model.predict([query])
    assert (prediction.shape, prediction.dtype) == ((1,), dtype)
    assert prediction.item() == pytest.approx(answer, abs=1e-5)


def test_a_distant_query_does_not_move_its_neighbour(smoother):
    model = smoother(bandwidth=0.5).fit(torch.arange(3.0), torch.tensor([1.0, 2, 6]))
    assert model.predict([1, 1e5]).tolist() == [model.predict([1]).item(), 6]


def test_timestamps(smoother):
    model = smoother(bandwidth=math.sqrt(0.5)).fit([1.7e9, 1.7e9 + 1], [0, 1])
    share = model.predict([1.7e9]).item()
    assert share / (1 - share) == pytest.approx(math.exp(-1), abs=1e-10)


def test_float32_offsets_in_more_than_25_rows(smoother):
    x = torch.tensor([10000.0, 10001.0]).repeat(13)
    share = smoother(bandwidth=1).fit(x, x - 10000).predict(x)[0].item()
    assert share / (1 - share) == pytest.approx(math.exp(-0.5), abs=1e-5)


def test_tiny_covariances_tune_and_predict_as_after_rescaling(smoother):
    factors = torch.randn(80, 2, 4)
    x = factors @ factors.mT
    y = x[:, 0, 0].log() + 0.1 * torch.randn(80)
    plain, tiny = smoother().fit(x, y), smoother().fit(x * 1e-25, y)
    assert tiny.bandwidth / plain.bandwidth == pytest.approx(1e-25, rel=1e-3, abs=0)
    torch.testing.assert_close(tiny.predict(x * 1e-25), plain.predict(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("x", "groups"), [([1.0], None), ([1.0, 2.0, 3.0], ["a"] * 3)])
def test_leaving_out_everything_is_an_error(smoother, x, groups):
    with pytest.raises(ValueError, match="at least two rows, in different groups"):
        smoother(bandwidth=1).fit(x, x, groups=groups).leave_one_out()
    with pytest.raises(ValueError, match="at least two rows, in different groups"):
        smoother().fit(x, x, groups=groups)


def test_copies_in_one_group_leave_the_bandwidth_alone(smoother):
    x = torch.rand(120, dtype=torch.float64)
    y = (6 * x).sin() + 0.3 * torch.randn(120)
    doubled = smoother().fit(x.repeat(2), y.repeat(2), groups=torch.arange(120).repeat(2))
    assert doubled.bandwidth == pytest.approx(smoother().fit(x, y).bandwidth.item(), rel=1e-3)


def test_the_laplace_gradient_on_a_support_point(smoother):
    x = torch.tensor([[0.0], [1.0], [2.0]], requires_grad=True)
    model = smoother(bandwidth=0.5, kernel="laplace")
    model(x, x, torch.tensor([1.0, 2, 6])).sum().backward()
    assert x.grad.isfinite().all()
    assert model.log_bandwidth.grad.isfinite()


@pytest.mark.parametrize("loop", [None, "numba"])
def test_the_hessian_of_a_squared_distance(loop):
    point = torch.randn(1, 3, dtype=torch.float64)

    def squared_distance(query):
        return -2 * kernel_average(query[None], point, point, 1.0, loop=loop).log_mass.sum()

    for query in point[0], point[0] + 1:
        hessian = torch.autograd.functional.hessian(squared_distance, query)
        torch.testing.assert_close(hessian, 2 * torch.eye(3, dtype=torch.float64))


def test_a_million_queries_never_make_a_large_tensor(monkeypatch):
    class Largest(torch.overrides.TorchFunctionMode):
        elements = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(layer, "CHUNK_ELEMENTS", 2**22)
    x, y, query = torch.rand(300, 2), torch.randn(300), torch.rand(10**6, 2)
    model = ExtrinsicSmoother(bandwidth=0.1).fit(x, y)
    with Largest() as largest:
        predictions = model.predict(query)
    assert largest.elements <= query.numel()
    expected = reference.kernel_average(query[::9973], x, y[:, None], 0.1)[0][:, 0]
    torch.testing.assert_close(predictions[::9973], expected.float())


@pytest.mark.parametrize("change", ["load", "data", "step", "replace"])
def test_new_embedding_weights_are_never_missed(smoother, change):
    x, y, other = torch.randn(600, 3), torch.randn(600), nn.Linear(3, 2)
    model = smoother(nn.Linear(3, 2), bandwidth=0.3).fit(x, y)
    before = model.predict(x)
    if change == "load":
        model.embedding.load_state_dict(other.state_dict())
    elif change == "data":
        model.embedding.weight.data.copy_(other.weight)
    elif change == "step":
        model(x[:50]).sum().backward()
        torch.optim.SGD(model.embedding.parameters(), 0.1).step()
    else:
        model.embedding = other
    assert model.predict(x).equal(smoother(model.embedding, bandwidth=0.3).fit(x, y).predict(x))
    assert not model.predict(x).allclose(before)


@pytest.mark.parametrize("kernel", ["epanechnikov", "tricube"])
def test_beyond_a_compact_kernels_reach_the_nearest_points_answer(smoother, kernel):
    model = smoother(bandwidth=0.25, kernel=kernel).fit([0, 1, 2], [1, 2, 6])
    assert model.predict([-7, 0.5, 1.6]).tolist() == pytest.approx([1, 1.5, 6])
    assert kernel_matrix(torch.zeros(1, 1), torch.ones(1, 1), 0.999, kernel=kernel).item() == 0


def test_targets_with_a_large_offset(smoother):
    x, y = torch.rand(500, 2, dtype=torch.float64), torch.randn(500, 1, dtype=torch.float64)
    predictions = smoother(bandwidth=0.1).fit(x, y + 1e4).predict(x) - 1e4
    assert (predictions - reference.kernel_average(x, x, y, 0.1)[0]).abs().max() < 1e-10
