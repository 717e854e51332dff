"""No column's offset or size affects another column, in values or gradients."""

import pytest
import torch

from tests import reference
from tests.reduction.contract import DTYPES, TOLERANCE
from torchkreg import ExtrinsicSmoother
from torchkreg.estimators.local_linear import estimate, moments, weights
from torchkreg.functional import kernel_average
from torchkreg.reduction import fused, numba_loop

LARGEST = {torch.float32: 1e30, torch.float64: 1e200}
ROUTES = {"torch": (3, 0.3), "numba": (3, 0.3), "plan": (3, 0.1), "expansion": (16, 2.0)}  # width, bandwidth


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """The loop, width and bandwidth of one route. The first pass must take it, in the data's own dtype."""
    name, passes, average = request.param, [], numba_loop.average
    monkeypatch.setattr(numba_loop, "average", lambda visit: passes.append(visit) or average(visit))
    monkeypatch.setitem(fused.PLAN_SIZE, "cpu", (0, 0))
    monkeypatch.setattr(fused.plan, "pays", lambda *_: name == "plan")
    yield "torch" if name == "torch" else "numba", *ROUTES[name], passes
    assert bool(passes) == (name != "torch")
    if passes:
        assert (passes[0].tree is not None) == (name == "plan")


def data(width, dtype):
    return (torch.rand(shape, dtype=dtype) for shape in ((70, width), (1100, width), (1100, 2)))


def shifted(tensor, offset):
    return torch.cat([tensor[:, :1] + offset, tensor[:, 1:]], 1)


def results(function, *inputs, cotangent=1.0):
    leaves = [
        torch.as_tensor(t, dtype=getattr(t, "dtype", torch.float64)).clone().requires_grad_() for t in inputs
    ]
    mean = function(*leaves)
    # With signs alone, the bandwidth's gradient could cancel to nearly nothing.
    signs = torch.arange(mean.numel()).view(mean.shape).double().cos() / 10 + (mean - mean[0]).detach()
    return mean.detach(), *torch.autograd.grad((mean * signs * cotangent).sum(), leaves)


def assert_alike(got, wanted, tolerance):
    assert (got[0] - wanted[0]).abs().max() <= tolerance
    for ours, theirs in zip(got[1:], wanted[1:], strict=True):
        assert (ours - theirs).abs().max() <= 30 * tolerance * theirs.abs().max()


@DTYPES
@pytest.mark.parametrize("kernel", ["gaussian", "matern32"])
@pytest.mark.parametrize("offset", [101325.1, -1.1e20, None])
def test_a_constant_input_column(route, offset, kernel, dtype):
    (loop, width, bandwidth, passes), offset = route, offset or LARGEST[dtype]
    query, points, values = data(width, dtype)
    query[:, 0] = points[:, 0] = 0
    inputs = shifted(query, offset), shifted(points, offset), values, bandwidth
    got = results(lambda *t: kernel_average(*t, kernel=kernel, loop=loop)[0], *inputs)
    wanted = results(
        lambda *t: reference.kernel_average(*t, kernel=kernel)[0], query, points, values, bandwidth
    )
    assert_alike(got, wanted, TOLERANCE[dtype])
    # Nor may the column cost the quick methods.
    assert all(visit.scale.dtype == dtype and (width < 12 or visit.expand) for visit in passes)


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
@pytest.mark.parametrize("size", [1e6, 1e17, 3e18, 1e19, 1e30])
def test_an_input_column_of_two_distant_levels(route, size, kernel):
    loop, width, bandwidth, _ = route
    query, points, values = data(width, torch.float32)
    query[:20] = points[:20] + 1e-4 * query[:20]
    query[:, 0], points[:, 0] = (size * (torch.arange(len(t)) % 2) for t in (query, points))
    inputs = query, points, values, bandwidth
    got = results(lambda *t: kernel_average(*t, kernel=kernel, loop=loop)[0], *inputs)
    assert_alike(got, results(lambda *t: reference.kernel_average(*t, kernel=kernel)[0], *inputs), 1e-5)


@DTYPES
@pytest.mark.parametrize("cotangent", [[1e-12, 1e6], [0, 1e6]])
def test_target_columns_of_different_sizes(route, cotangent, dtype):
    (loop, width, bandwidth, _), sizes = route, torch.tensor([1e12, 1e-6], dtype=dtype)
    inputs = *data(width, dtype), bandwidth
    cotangent = torch.tensor(cotangent, dtype=torch.float64) * sizes
    got, wanted = (
        results(lambda q, x, y, h, f=f: f(q, x, y * sizes, h)[0] / sizes, *inputs, cotangent=cotangent)
        for f in (lambda *t: kernel_average(*t, loop=loop), reference.kernel_average)
    )
    assert_alike(got, wanted, TOLERANCE[dtype])


@DTYPES
@pytest.mark.parametrize("offset", [1.1e12, 1e30])
def test_a_constant_target_column(route, offset, dtype):
    loop, width, bandwidth, _ = route
    query, points, values = data(width, dtype)
    values[:, 0] = 0
    got = results(
        lambda *t: kernel_average(*t, loop=loop)[0], query, points, shifted(values, offset), bandwidth
    )
    wanted = results(lambda *t: reference.kernel_average(*t)[0], query, points, values, bandwidth)
    assert_alike((shifted(got[0], -offset), *got[1:]), wanted, TOLERANCE[dtype])


@pytest.fixture(params=["moments", "weights"])
def local_linear(request, monkeypatch):
    """Degree 1 on one of its paths, as a function of the query, points and values."""
    module, name = (moments, "intercept") if request.param == "moments" else (weights, "tilted")
    ran, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: ran.append(name) or function(*args))
    monkeypatch.setattr(estimate, "MOMENT_WIDTH", 48 if request.param == "moments" else 0)
    yield ExtrinsicSmoother(bandwidth=0.5, degree=1)
    assert ran


def dense_local_linear(query, points, values):
    return reference.local_linear_weights(query, points, 0.5) @ values.double()


@DTYPES
@pytest.mark.parametrize("loop", ["torch", "numba"])
@pytest.mark.parametrize("width", [3, 9, 30])
@pytest.mark.parametrize("offset", [101325.1, -1.1e20, 1.1e30])
def test_degree_1_beside_a_constant_column(local_linear, offset, width, loop, dtype):
    query, points, values = data(width, dtype)
    query[:, 0] = points[:, 0] = 0
    inputs, local_linear.loop = (shifted(query, offset), shifted(points, offset), values), loop
    wanted = results(dense_local_linear, query, points, values)
    assert_alike(results(local_linear, *inputs), wanted, TOLERANCE[dtype])
    # Without a gradient, the slope is fitted in the points' own span.
    assert_alike([local_linear.fit(*inputs[1:]).predict(inputs[0])], wanted[:1], TOLERANCE[dtype])


@pytest.mark.parametrize(("offset", "size"), [(101325, 0.1), (1e6, 1), (0, 1e3), (0, 1e-12)])
def test_degree_1_keeps_every_column_that_varies(local_linear, offset, size):
    query, points, values = data(9, torch.float32)
    for tensor in query, points:
        tensor[:, 0], tensor[:, 1], tensor[:, 2] = offset + size * tensor[:, 0], 0, 0.01 * tensor[:, 2]
    got = local_linear.fit(points, values).predict(query)
    assert_alike([got], [dense_local_linear(query, points, values)], 1e-5)


@DTYPES
def test_degree_1_with_target_columns_of_different_sizes(local_linear, dtype):
    inputs, sizes = list(data(3, dtype)), torch.tensor([1e12, 1e-6], dtype=dtype)
    got = results(lambda q, x, y: local_linear(q, x, y * sizes) / sizes, *inputs)
    assert_alike(got, results(dense_local_linear, *inputs), TOLERANCE[dtype])
