"""The layer under torch's machinery."""

import copy
import io

import pytest
import torch
from torch import nn

from tests import reference
from torchkreg import ExtrinsicSmoother, Kernel
from torchkreg.core.kernels import KERNELS

LOOPS = pytest.mark.parametrize("loop", [None, "numba"])
DEGREES = pytest.mark.parametrize("degree", [0, 1])


def make(loop=None, dtype=torch.float32, m=6, n=9, **options):
    model = ExtrinsicSmoother(nn.Linear(3, 2).to(dtype), bandwidth=0.7, **options)
    model.loop = loop
    return model, *(torch.randn(shape, dtype=dtype) for shape in ((m, 3), (n, 3), (n, 2)))


def as_function(model):
    """The model as a function of the query, x, y, the log bandwidth and the embedding's weight."""

    def function(query, x, y, log_bandwidth, weight):
        weights = {"log_bandwidth": log_bandwidth, "embedding.weight": weight}
        return torch.func.functional_call(model, weights, (query, x, y))

    return function


@pytest.mark.parametrize(
    ("loop", "kernel", "degree"),
    [*((None, kernel, 0) for kernel in KERNELS), ("numba", "gaussian", 0), (None, "gaussian", 1)],
)
def test_first_and_second_derivatives(loop, kernel, degree):
    model, *data = make(loop, torch.float64, 3, 5, kernel=kernel, degree=degree)
    model.bandwidth = 3 if KERNELS[kernel].compact else 0.7
    inputs = [t.detach().requires_grad_() for t in (*data, model.log_bandwidth, model.embedding.weight)]
    assert torch.autograd.gradcheck(
        as_function(model), inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(as_function(model), inputs, fast_mode=True)


@LOOPS
def test_a_stored_support_passes_gradients_like_a_passed_one(loop):
    model, query, x, y = make(loop)
    passed = torch.autograd.grad(model(query, x, y).square().sum(), list(model.parameters()))
    model.fit(x, y).predict(query)
    torch.testing.assert_close(
        torch.autograd.grad(model(query).square().sum(), list(model.parameters())), passed
    )


@LOOPS
@DEGREES
@pytest.mark.parametrize("stored", [False, True])
def test_compile_without_a_graph_break(loop, degree, stored):
    torch.compiler.reset()
    model, query, x, y = make(loop, degree=degree)
    arguments = (query.requires_grad_(),) if stored and model.fit(x, y) else (query.requires_grad_(), x, y)
    results = [f(*arguments) for f in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)]
    torch.testing.assert_close(*results)
    leaves = [query, model.log_bandwidth, model.embedding.weight]
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), leaves) for r in results), atol=1e-4, rtol=1e-4)


@LOOPS
def test_the_operators_are_registered_correctly(loop):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 3), (2, 5, 3), (2, 5, 2))]
    bandwidth = torch.ones(2, dtype=torch.float64, requires_grad=True)
    report = torch.library.opcheck(
        torch.ops.torchkreg.average, (*inputs, bandwidth, None, None, None, "gaussian", loop)
    )
    assert set(report.values()) == {"SUCCESS"}


@DEGREES
def test_export_with_any_number_of_queries(degree):
    model, query, x, y = make(degree=degree)
    program = torch.export.export(model.fit(x, y), (query,), dynamic_shapes=[{0: torch.export.Dim("m")}])
    torch.export.save(program, file := io.BytesIO())
    other = torch.randn(17, 3)
    torch.testing.assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(other), model(other))


@LOOPS
@DEGREES
def test_vmap_and_batches_agree_with_a_loop(loop, degree):
    model = make(loop, degree=degree)[0]
    query, x, y = torch.randn(4, 6, 3), torch.randn(4, 9, 3), torch.randn(4, 9)
    expected = torch.stack([model(*episode) for episode in zip(query, x, y, strict=True)])
    torch.testing.assert_close(torch.vmap(model)(query, x, y), expected)
    torch.testing.assert_close(model(query, x, y), expected)
    model.fit(x[0], y[0])
    torch.testing.assert_close(torch.vmap(model)(query), model(query))


@LOOPS
def test_function_transforms_agree_with_autograd(loop):
    model, query, x, y = make(loop, torch.float64)
    model.fit(x, y)
    jacobian = torch.autograd.functional.jacobian(model, query)
    torch.testing.assert_close(torch.func.jacrev(model)(query), jacobian)
    torch.testing.assert_close(torch.func.jacfwd(model)(query), jacobian)
    by_row = torch.vmap(torch.func.grad(lambda row: model(row).sum()))(query)
    torch.testing.assert_close(by_row, jacobian.sum((0, 1)))
    hessian = torch.autograd.functional.hessian(lambda row: model(row).sum(), query[0])
    torch.testing.assert_close(torch.func.hessian(lambda row: model(row).sum())(query[0]), hessian)


@LOOPS
@DEGREES
def test_autocast_leaves_the_sums_accurate(loop, degree):
    query, x, y = reference.sphere(40, 3), reference.sphere(300, 3), torch.randn(300)
    model = ExtrinsicSmoother(bandwidth=0.1, degree=degree)
    model.loop = loop
    with torch.autocast("cpu", torch.bfloat16):
        lowered = model(query, x, y)
    assert lowered.equal(model(query, x, y))


@LOOPS
@DEGREES
def test_inference_mode_leaves_nothing_that_breaks_training(loop, degree):
    model, query, x, y = make(loop, n=600, degree=degree)
    model.eval().embedding.requires_grad_(False)
    with torch.inference_mode():
        inferred = model.fit(x, y)(query)
    trained = model(query.requires_grad_())
    trained.sum().backward()
    torch.testing.assert_close(trained, inferred.clone())
    assert query.grad.abs().sum() > 0


def test_copies_and_conversions():
    model, query, x, y = make(n=600)
    before = model.fit(x, y).predict(query)
    twin = copy.deepcopy(model)
    model.to(torch.float64)
    assert twin.predict(query).equal(before)
    assert model.predict(query).dtype == torch.float64
    torch.testing.assert_close(model.predict(query).float(), before)
    assert {t.device.type for t in twin.to("meta").buffers()} == {"meta"}


def test_a_kernel_of_ones_own():
    query, x, y = torch.randn(900, 2, requires_grad=True), torch.randn(900, 2), torch.randn(900)
    weights = 1 / (1 + (query[:, None] - x).square().sum(-1) / 0.25)
    expected = weights @ y / weights.sum(1)
    result = ExtrinsicSmoother(bandwidth=0.5, kernel=Kernel("cauchy", lambda s: -s.log1p()))(query, x, y)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), query) for r in (result, expected)))


def test_a_kernel_of_ones_own_compiles():
    model, *data = make(kernel=lambda s: -s.log1p())
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*data), model(*data))


def test_a_model_made_in_inference_mode_can_be_fitted():
    with torch.inference_mode():
        assert ExtrinsicSmoother().fit([0, 1, 2], [2, 2, 2]).predict([1]).item() == pytest.approx(2)


@DEGREES
def test_without_validation_no_value_is_read(degree):
    """Tensors on the meta device have none to read, so this is what spares a GPU from waiting."""
    model, *data = make(degree=degree)
    model.to("meta").validate = False
    model(*(tensor.to("meta") for tensor in data)).sum().backward()
    assert model.embedding.weight.grad.shape == (2, 3)


@pytest.mark.gpu
@DEGREES
def test_on_a_gpu_with_the_default_compiler(degree):
    model, query, x, y = make(m=3000, n=5000, degree=degree)
    expected = model.fit(x, y).predict(query)
    for function in model.cuda().predict, torch.compile(model, fullgraph=True):
        torch.testing.assert_close(function(query.cuda()).cpu(), expected, atol=1e-4, rtol=0)
    tuned = (ExtrinsicSmoother(degree=degree).fit(points, x.sin() + y[:, :1]) for points in (x, x.cuda()))
    assert next(tuned).bandwidth.item() == pytest.approx(next(tuned).bandwidth.item(), rel=0.02)
