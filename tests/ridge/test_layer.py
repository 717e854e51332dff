import copy
import io
import pickle

import geoopt
import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge as ScikitRidge
from torch import nn

from tests.ridge import dense
from tests.ridge.dense import close, sample
from torchkreg import ConvergenceError, Kernel, KernelRidge
from torchkreg.embeddings import Scale
from torchkreg.estimators.ridge import Fit
from torchkreg.solvers import SOLVERS

each_solver = pytest.mark.parametrize("solver", SOLVERS)


def fitted(n=40, embedding=None, **options):
    x, y = sample(n)
    return KernelRidge(embedding, **{"bandwidth": 1.0, "penalty": 0.1, **options}).fit(x, y), x, y


@pytest.fixture
def solves(monkeypatch):
    """The name of each solver that has made coefficients."""
    names, solved = [], Fit._solved
    monkeypatch.setattr(Fit, "_solved", lambda fit, solver: names.append(solver.name) or solved(fit, solver))
    return names


def test_a_constant_is_predicted_everywhere():
    model = KernelRidge(beta=1, penalty=1).fit([0, 1, 2], [100, 100, 100])
    close(model.predict([1, 50]), torch.tensor([100, 100]), 1e-12)
    model = KernelRidge(beta=1, penalty=1, intercept=False).fit([0, 1, 2], [100, 100, 100])
    close(model.predict([1, 50]), torch.tensor([65.9, 0]), 0.05)


def test_coincident_float32_points_with_a_tiny_penalty():
    model = KernelRidge(beta=1, penalty=1e-8, intercept=False).fit(torch.zeros(2), torch.tensor([1.0, 3.0]))
    prediction = model.predict(torch.zeros(1))
    assert prediction.dtype == torch.float32
    close(prediction, torch.tensor([2.0]), 1e-6)


def test_a_penalty_lost_in_rounding_is_an_error():
    with pytest.raises(torch.linalg.LinAlgError, match="Raise the penalty"):
        KernelRidge(beta=1, penalty=1e-20).fit([0, 0, 0], [1, 2, 3])


@pytest.mark.parametrize("kernel", ["epanechnikov", "tricube", lambda s: -((2 * (s.sqrt() / 2).asin()) ** 2)])
def test_kernels_not_known_to_be_positive_definite_are_refused(kernel):
    with pytest.raises(ValueError, match="needs a positive definite kernel"):
        KernelRidge(kernel=kernel)


@each_solver
def test_a_declared_kernel_of_ones_own(solver):
    kernel = Kernel("scaled", lambda s: 1 - s / 2, positive_definite=True)
    model, x, y = fitted(kernel=kernel, solver=solver)
    close(model.predict(x), dense.predict(x, x, y, 1, 0.1 / np.e), 1e-3)


@pytest.mark.parametrize(("n", "solver"), [(300, "exact"), (1500, "low_rank")])
def test_equals_scikit_learn_without_an_intercept(n, solver):
    (x, y), query = sample(n), 2 * np.random.default_rng(0).normal(size=(200, 2))
    model = KernelRidge(beta=0.5, penalty=0.01, intercept=False).fit(x.numpy(), y.numpy())
    peer = ScikitRidge(alpha=0.01, kernel="rbf", gamma=0.5).fit(x.numpy(), y.numpy())
    assert model.report.solver == solver
    close(model.predict(query), torch.from_numpy(peer.predict(query)), 1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": 0}, "penalty must be positive"),
        ({"penalty": "aic"}, "'gcv' or 'hori'"),
        ({"beta": 1, "bandwidth": 1}, "no other bandwidth"),
        ({"beta": 1, "kernel": "laplace"}, "Gaussian"),
        ({"solver": "lu"}, "exact, low_rank, cg, nystrom"),
        ({"tolerance": 2}, "less than 1"),
        ({"max_rank": 0}, "max_rank must be positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        KernelRidge(**options)


def test_calls_that_lack_something():
    x, y = sample(5)
    with pytest.raises(RuntimeError, match="penalty is not set"):
        KernelRidge(bandwidth=1)(x, x, y)
    with pytest.raises(RuntimeError, match="has no support"):
        KernelRidge().path([1])
    for penalties in ([], [1, -1], [[1.0]], [float("nan")]):
        with pytest.raises(ValueError, match="penalt"):
            fitted()[0].path(penalties)
    for options in ({"groups": [1] * 5}, {"sample_weight": [0, 0, 1, 0, 0]}):
        with pytest.raises(ValueError, match="at least two rows, in different groups"):
            KernelRidge().fit(x, y, **options)
    close(KernelRidge(bandwidth=1, penalty=1).fit(x[:1], y[:1]).predict(x), y[:1].expand(5, 2))


@each_solver
@pytest.mark.parametrize("name", ["bandwidth", "penalty"])
def test_a_parameter_that_training_broke_is_named(solver, name):
    model, x, _ = fitted(solver=solver)
    getattr(model, f"log_{name}").data.fill_(torch.nan)
    with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
        model.predict(x)


@pytest.mark.parametrize("solver", ["low_rank", "cg", "nystrom"])
def test_a_kernel_that_gives_nan_is_an_error(solver):
    kernel = Kernel("broken", lambda s: (1 - s).log(), positive_definite=True)
    with pytest.raises((torch.linalg.LinAlgError, ConvergenceError)):
        fitted(kernel=kernel, solver=solver)


def test_weights_too_small_to_tell_from_zero_are_refused():
    with pytest.raises(ValueError, match="scale it up"):
        KernelRidge().fit(*sample(9), sample_weight=np.full(9, 1e-70))


def test_shapes_and_precision():
    x, y = torch.randn(30, 3), torch.randn(30, 2, 4)
    model = KernelRidge().fit(x, y)
    assert model.predict(torch.randn(5, 6, 3)).shape == (5, 6, 2, 4)
    assert model.predict(x[:0]).shape == (0, 2, 4)
    assert (model(x[0]).shape, model.leave_one_out().shape) == ((2, 4), (30, 2, 4))
    assert (model(x).dtype, model(x.double()).dtype) == (torch.float32, torch.float64)


CHANGES = {
    "weights": lambda m: m.embedding.weight.data.mul_(1.5),
    "loaded weights": lambda m: m.embedding.load_state_dict(nn.Linear(2, 2).state_dict()),
    "bandwidth": lambda m: setattr(m, "bandwidth", 0.6),
    "bandwidth's data": lambda m: m.log_bandwidth.data.add_(0.3),
    "penalty": lambda m: setattr(m, "penalty", 2),
    "targets": lambda m: m.support_targets.mul_(2),
    "subset": lambda m: [setattr(m, k, getattr(m, k)[:20]) for k in ("support_inputs", "support_targets")],
    "intercept": lambda m: setattr(m, "intercept", False),
    "cast": lambda m: m.float().double(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("saved_stale", [False, True])
def test_predictions_are_never_stale(change, saved_stale):
    model, x, _ = fitted(embedding=nn.Linear(2, 2).double().eval(), penalty=1e-3)
    model.predict(x)
    CHANGES[change](model)
    if saved_stale:
        state, model = model.state_dict(), KernelRidge(nn.Linear(2, 2).double())
        model.load_state_dict(state)
    points = model.embedding(x), model.embedding(model.support_inputs)
    settings = model.support_targets, model.bandwidth, model.penalty, None, model.intercept
    close(model.predict(x), dense.predict(*points, *settings))
    close(model(x), dense.predict(*points, *settings))


def test_casting_does_not_round_the_coefficients():
    x, y = (t.float() for t in sample(60))
    model = KernelRidge(bandwidth=1, penalty=1e-8).fit(x, y).float()
    close(model.predict(x), dense.predict(x, x, y, model.bandwidth, model.log_penalty.double().exp()), 1e-5)


@each_solver
def test_a_saved_model_predicts_the_same_without_solving(solver, solves):
    x, y = sample(80)
    model, file = KernelRidge(Scale(2), solver=solver).fit(x, y), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = KernelRidge(Scale(2))
    loaded.load_state_dict(torch.load(file, weights_only=True))
    model(x).sum().backward()
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.predict(x).equal(model.predict(x))
        close(other(x), model.predict(x))
        assert other.report == model.report
    assert solves == [solver]


@each_solver
def test_first_and_second_derivatives_on_the_stored_support(solver):
    model, x, _ = fitted(6, Scale(2).double(), solver=solver, tolerance=1e-12)
    names, values = zip(*model.named_parameters(), strict=True)

    def call(query, *parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), query)

    inputs = [t.detach().clone().requires_grad_() for t in (x[:2] + 0.1, *values)]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("groups", [None, [0, 0, 1, 2, 2, 3]])
def test_second_derivatives_of_leave_one_out(groups):
    x, y = sample(6)
    model = KernelRidge(bandwidth=1, penalty=0.1).fit(x, y, groups=groups)

    def loss(points):
        model.support_inputs = points
        return model.leave_one_out_loss()

    assert torch.autograd.gradgradcheck(loss, x.requires_grad_(), fast_mode=True)


@each_solver
def test_autocast_and_inference_mode(solver):
    x, y = (t.float() for t in sample(50))
    plain, model = KernelRidge(solver=solver).fit(x, y), KernelRidge(solver=solver)
    with torch.autocast("cpu"), torch.inference_mode():
        model.fit(x, y)
        assert model(x).equal(plain.predict(x))
        model.penalty = plain.penalty = 0.5
        assert model(x).equal(plain.predict(x))
        assert model.leave_one_out().isfinite().all()
    with torch.autocast("cpu"):
        model(x).square().sum().backward()
    plain(x).square().sum().backward()
    close(model.log_bandwidth.grad, plain.log_bandwidth.grad)


def test_transforms_of_the_query_use_the_stored_coefficients(solves):
    model, x, y = fitted(solver="low_rank")
    jacobians = torch.func.vmap(torch.func.jacrev(model))(x[:3])
    expected = torch.autograd.functional.jacobian(lambda q: dense.predict(q, x, y, 1, 0.1).sum(0), x[:3] + 0)
    close(jacobians, expected.transpose(0, 1), 1e-7)
    close(torch.func.jacfwd(model)(x[0]), jacobians[0])
    assert solves == ["low_rank"]


def test_transforms_of_the_parameters():
    model, x, y = fitted()
    logs = torch.tensor([-1.0, 0.5], dtype=torch.float64)
    both = torch.func.vmap(lambda log: torch.func.functional_call(model, {"log_penalty": log}, x))(logs)
    close(both, torch.stack([dense.predict(x, x, y, 1, log.exp()) for log in logs]))


@pytest.mark.parametrize("n", [30, 1100])
def test_a_compiled_model_is_never_stale(n):
    model, x, _ = fitted(n)
    compiled = torch.compile(model, backend="eager", fullgraph=n == 30)
    close(compiled(x[:4]), model.predict(x[:4]))
    model.penalty = 3
    close(compiled(x[:4]), model.predict(x[:4]))


def test_export():
    model, x, _ = fitted()
    close(torch.export.export(model, (x[:3],)).module()(x[3:6]), model.predict(x[3:6]))


def test_outputs_lie_on_the_manifold_and_are_tuned_by_its_error():
    x = torch.rand(80, 1, dtype=torch.float64) * 3
    y = torch.cat([x.cos(), x.sin(), x], 1) + 0.1 * torch.randn(80, 3)
    y = y / y.norm(dim=1, keepdim=True)
    model = KernelRidge(output=geoopt.Sphere()).fit(x, y)
    close(model.predict(x).norm(dim=1), torch.ones(80))
    left_out = dense.refitted(x, y, model.bandwidth, model.penalty)
    loss = torch.cosine_similarity(left_out, y).acos().square().mean()
    path = model.path(model.penalty * torch.tensor([0.5, 1, 2]))
    close(path.leave_one_out[1], loss, 1e-7)
    close(model.leave_one_out_loss(), loss, 1e-7)
    assert path.leave_one_out.argmin() == 1
