import copy
from functools import partial

import geoopt
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch
from torch import nn

import torchkreg as tk
from tests import shared_data
from torchkreg import KernelRidge, KernelRidgeDiscriminant, learn_embedding
from torchkreg.embeddings import LonLat, LowRank, Scale
from torchkreg.learning import by_likelihood, learn, optimisers
from torchkreg.learning.subsets import Rows

X, Y, _ = tk.datasets.hidden_sphere(400, noise_columns=3)
QUERY, _, TRUTH = tk.datasets.hidden_sphere(500, noise_columns=3, seed=1)


def error(model, query=QUERY):
    return (model.predict(query) - TRUTH).square().mean().item()


# The error of a smoother that is told which columns matter.
ORACLE = 0.04


def network(*extra):
    return nn.Sequential(nn.Linear(6, 32), *extra, nn.SiLU(), nn.Linear(32, 3))


def same_state(model, state):
    return all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())


@pytest.fixture
def route(monkeypatch):
    """The optimisers that ran."""
    ran = []

    def spy(optimiser, *arguments):
        ran.append(optimiser.__name__)
        optimiser(*arguments)

    for optimiser in optimisers.quasi_newton, optimisers.bag, optimisers.adam:
        monkeypatch.setattr(optimisers, optimiser.__name__, partial(spy, optimiser))
    return ran


def test_a_few_parameters_reach_the_minimum_of_the_dense_loss(route):
    x = X[:, :3]
    squares = (x[:, None] - x).square()

    def dense_loss(log_scale):
        logits = -0.5 * squares @ torch.as_tensor(log_scale).exp().square()
        return (logits.fill_diagonal_(-torch.inf).softmax(1) @ Y - Y).square().mean().item()

    model = tk.ExtrinsicSmoother(Scale(3)).fit(x, Y)
    assert learn_embedding(model) is model
    found = dense_loss((model.embedding.log_scale.double() - model.log_bandwidth).detach())
    assert found == pytest.approx(scipy.optimize.minimize(dense_loss, [2.0] * 3, tol=1e-4).fun, rel=2e-3)
    assert route == ["quasi_newton"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tk.ExtrinsicSmoother(Scale(6)),
        lambda: tk.ExtrinsicSmoother(Scale(6), degree=1),
        lambda: tk.ExtrinsicSmoother(Scale(6), kernel="matern52"),
        lambda: tk.ExtrinsicSmoother(Scale(6), bandwidth=tk.RateRule(dimension=2, constant=1)),
        lambda: KernelRidge(Scale(6)),
        lambda: KernelRidge(Scale(6), penalty="gcv"),
    ],
)
def test_useless_columns_are_dropped(make):
    model = make().fit(X, Y)
    assert error(model) > 3 * ORACLE
    assert error(learn_embedding(model)) < 1.2 * ORACLE
    assert model.embedding.scale[3:].max() < 0.5 * model.embedding.scale[:3].min()


def test_a_discriminant_keeps_its_labels_and_columns():
    frame, query = (
        pd.DataFrame(X.numpy(), columns=[*"abcdef"]),
        pd.DataFrame(QUERY.numpy(), columns=[*"abcdef"]),
    )
    model = KernelRidgeDiscriminant(Scale(6)).fit(frame, np.where(Y > 0, "warm", "cold"))
    expected = np.where(TRUTH > 0, "warm", "cold")
    before = (model.predict(query) != expected).mean()
    assert (learn_embedding(model).predict(query.iloc[:, ::-1]) != expected).mean() < 0.7 * before


@pytest.mark.parametrize("mean", ["extrinsic", "frechet"])
def test_outputs_on_a_manifold(mean):
    y = LonLat()(30 * torch.stack([X[:120, 0] + 0.1 * torch.randn(120), X[:120, 1]], 1))
    model = tk.ExtrinsicSmoother(Scale(4), output=geoopt.Sphere(), mean=mean).fit(X[:120, [0, 1, 4, 5]], y)
    before = model.leave_one_out_loss()
    assert learn_embedding(model).leave_one_out_loss() < 0.5 * before


@pytest.mark.parametrize("embedding", [lambda: Scale(6), lambda: LowRank(6, 3)])
def test_columns_in_small_units_are_found(embedding):
    units = 10 ** torch.linspace(-4, 4, 6).double()
    model = learn_embedding(tk.ExtrinsicSmoother(embedding()).fit(X * units, 1e-9 * Y))
    assert (1e9 * model.predict(QUERY * units) - TRUTH).square().mean() < 1.5 * ORACLE


@pytest.mark.parametrize("bandwidth", [1e-3, 50])
@pytest.mark.parametrize("embedding", [lambda: Scale(6), network])
def test_the_embedding_grows_to_suit_a_given_bandwidth(embedding, bandwidth):
    model = learn_embedding(tk.ExtrinsicSmoother(embedding(), bandwidth=bandwidth).fit(X, Y))
    assert error(model) < 4 * ORACLE
    assert model.retune().bandwidth == pytest.approx(bandwidth)


def test_numbers_that_were_given_stay():
    model = learn_embedding(KernelRidge(Scale(6), bandwidth=0.8, penalty=0.3).fit(X, Y))
    assert (model.bandwidth, model.penalty) == pytest.approx((0.8, 0.3))
    assert error(model) < ORACLE


@pytest.mark.parametrize("layer", [tk.ExtrinsicSmoother, KernelRidge])
def test_more_rows_than_a_search_takes(layer, monkeypatch):
    monkeypatch.setattr(learn, "SCORED_ROWS", 250)
    monkeypatch.setattr(learn, "FIRST_ROWS", 150)
    monkeypatch.setattr(learn, "LAST_ROWS", 350)
    monkeypatch.setattr(by_likelihood, "WHOLE_ROWS", 100)
    monkeypatch.setattr(by_likelihood, "PATCH_ROWS", 100)
    monkeypatch.setattr(by_likelihood, "LEVEL_ROWS", 300)
    model = learn_embedding(layer(Scale(6)).fit(X, Y))
    assert len(model.support_inputs) == 400
    assert error(model) < 1.3 * ORACLE


@pytest.mark.parametrize(
    "make",
    [
        lambda: tk.ExtrinsicSmoother(network()),
        lambda: tk.ExtrinsicSmoother(network(nn.BatchNorm1d(32), nn.Dropout(0.05))),
        lambda: KernelRidge(network()),
    ],
)
def test_a_network_learns_in_batches(make, route):
    model = make().fit(X, Y)
    before = error(model)
    assert error(learn_embedding(model, batch_size=160, steps=150)) < 0.4 * before
    assert route == ["adam"]


def test_a_network_does_not_learn_noise():
    noise = torch.randn(200).double()
    model = learn_embedding(tk.ExtrinsicSmoother(network()).fit(X[:200], noise))
    assert model.predict(QUERY).square().mean() < 0.05
    assert model.leave_one_out_loss() > 0.9 * noise.var()


def test_copies_in_one_group_do_not_teach_it_to_memorise():
    noise, groups = torch.randn(100).double(), torch.arange(100).repeat(3)
    model = tk.ExtrinsicSmoother(network()).fit(X[groups], noise[groups], groups=groups)
    assert learn_embedding(model).predict(QUERY).square().mean() < 0.1


@pytest.mark.parametrize("embedding", [lambda: Scale(6), network])
def test_rows_without_weight_have_no_say(embedding):
    x, y, weights = torch.cat([X, QUERY]), torch.cat([Y, 50 * QUERY[:, 5]]), torch.arange(900) < 400
    model = tk.ExtrinsicSmoother(embedding()).fit(x, y, sample_weight=weights)
    assert error(learn_embedding(model)) < 4 * ORACLE


@pytest.mark.parametrize("sizes", [[1] * 50, [3, 4, 5], [900, 1, 1, 1], [7] * 30])
def test_held_out_groups_are_whole_and_every_batch_can_leave_one_out(sizes):
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = Rows(tk.ExtrinsicSmoother(bandwidth=1).fit(groups, groups, groups=groups).stored)
    training, held = rows.split(2000)
    assert 0 < len(held) < len(training) == len(groups) - len(held)
    assert not torch.isin(groups[held], groups[training]).any()
    assert all(len(groups[rows.draw(training, 4)].unique()) > 1 for _ in range(20))


def test_parameters_on_a_manifold_stay_on_it():
    layer = nn.Linear(6, 3, bias=False)
    layer.weight = geoopt.ManifoldParameter(geoopt.Sphere().random(3, 6))
    model = tk.ExtrinsicSmoother(layer).fit(X, Y)
    before = error(model)
    assert error(learn_embedding(model, steps=60, learning_rate=0.1)) < 0.7 * before
    torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones(3))


def test_it_is_repeatable_and_touches_nothing_else():
    frozen = nn.Linear(6, 6).requires_grad_(False)
    model = tk.ExtrinsicSmoother(nn.Sequential(frozen, network().eval())).fit(X, Y)
    twin, weight, random_state = copy.deepcopy(model), frozen.weight.clone(), torch.get_rng_state()
    before, modes = error(model), [module.training for module in model.modules()]
    with torch.inference_mode():
        learn_embedding(model, steps=30)
    assert error(model) < before
    assert same_state(learn_embedding(twin, steps=30), model.state_dict())
    assert frozen.weight.equal(weight)
    assert torch.get_rng_state().equal(random_state)
    assert modes == [module.training for module in model.modules()]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("layer", [tk.ExtrinsicSmoother, KernelRidge])
@pytest.mark.parametrize(
    "embedding", [lambda: Scale(6), lambda: LowRank(6, 2), lambda: network(nn.BatchNorm1d(32))]
)
def test_a_failure_leaves_the_model_as_it_was(embedding, layer, failure):
    model = layer(embedding()).fit(X[:130], Y[:130])
    state, before, steps = copy.deepcopy(model.state_dict()), model.predict(QUERY), []

    def fail_at_the_third_step(module, inputs, points):
        steps.extend([0] * points.requires_grad)
        if len(steps) == 3:
            raise failure

    with model.embedding.register_forward_hook(fail_at_the_third_step), pytest.raises(failure):
        learn_embedding(model)
    assert same_state(model, state)
    assert model.predict(QUERY).equal(before)


@pytest.mark.parametrize("embedding", [lambda: Scale(6), network])
def test_a_broken_gradient_is_an_error(embedding):
    model = tk.ExtrinsicSmoother(embedding()).fit(X, Y)
    next(model.embedding.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(ValueError, match="NaN or infinite gradient"):
        learn_embedding(model)


@pytest.mark.parametrize("embedding", [lambda: Scale(6), network])
def test_constant_targets_leave_nothing_to_learn(embedding):
    model = learn_embedding(tk.ExtrinsicSmoother(embedding()).fit(X[:130], torch.zeros(130)))
    assert not model.predict(QUERY).any()


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match=r"call model\.fit"):
        learn_embedding(tk.ExtrinsicSmoother(Scale(6)))
    with pytest.raises(TypeError, match="got a Scale"):
        learn_embedding(Scale(6))
    with pytest.raises(ValueError, match="no parameter to train"):
        learn_embedding(tk.ExtrinsicSmoother().fit(X, Y))
    with pytest.raises(ValueError, match="at least three rows"):
        learn_embedding(tk.ExtrinsicSmoother(network()).fit(X, Y, groups=Y > 0))
    with pytest.raises(ValueError, match="batch_size must be an integer of at least 2"):
        learn_embedding(tk.ExtrinsicSmoother(network()).fit(X, Y), batch_size=1)


def test_winter_temperatures(route):
    class Learning(tk.ExtrinsicSmoother):
        def fit(self, x, y):
            return learn_embedding(super().fit(x, y))

    table = shared_data.load("world_winter_temp.csv")
    predictions = shared_data.held_out_predictions(
        lambda: Learning(nn.Sequential(LonLat(), Scale(3))), table[["lon", "lat"]], table["temp_9397"]
    )
    assert np.sqrt(np.mean((predictions - table["temp_9397"]) ** 2)) <= 1.92
    assert route == ["quasi_newton", "bag"] * 5


@pytest.mark.gpu
@pytest.mark.parametrize("embedding", [lambda: Scale(6), lambda: LowRank(6, 3), network])
def test_on_cuda(embedding):
    model = tk.ExtrinsicSmoother(embedding()).fit(X.cuda(), Y.cuda())
    assert (learn_embedding(model).predict(QUERY).cpu() - TRUTH).square().mean() < 4 * ORACLE
