"""A layer is whole or unchanged: when it is loaded, reconfigured, or shared by threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import geoopt
import pytest
import torch
from torch import nn

import torchkreg as tk
from torchkreg.embeddings import Angles, LonLat, LowRank, Product, Scale
from torchkreg.manifolds import Simplex, Torus

X, Y, _ = tk.datasets.sphere_regression(60)
LAYERS = [tk.ExtrinsicSmoother, tk.KernelRidge]
each_layer = pytest.mark.parametrize("layer", LAYERS)


def snapshot(model):
    return copy.deepcopy(dict(model.state_dict()))


def assert_unchanged(model, state):
    torch.testing.assert_close(snapshot(model), state, rtol=0, atol=0)


class Square(nn.Module):
    def forward(self, x):
        return x**2


class Cube(nn.Module):
    def forward(self, x):
        return x**3


def cauchy(power):
    return tk.Kernel("mine", lambda s: -power * s.log1p(), positive_definite=True)


@each_layer
@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        ({"embedding": LonLat()}, {}, r"embedding is LonLat\(.*this model's is None"),
        ({}, {"embedding": LonLat()}, r"embedding is None.*this model's is LonLat\("),
        ({"embedding": LonLat()}, {"embedding": LonLat(radians=True)}, "radians=False.*radians=True"),
        ({"embedding": Angles(period=24)}, {"embedding": Angles()}, "period=24"),
        ({"embedding": Angles(2)}, {"embedding": Angles(3)}, "n=2.*n=3"),
        (
            {"embedding": Product((Angles(), 0))},
            {"embedding": Product((Angles(), 1))},
            r"\[\[0\]\].*\[\[1\]\]",
        ),
        (
            {"embedding": nn.Sequential(Scale(2), nn.Tanh())},
            {"embedding": nn.Sequential(Scale(2), nn.ReLU())},
            "Tanh.*ReLU",
        ),
        ({"embedding": nn.Hardtanh(-90, 90)}, {"embedding": nn.Hardtanh(-9, 9)}, "min_val=-90.*min_val=-9"),
        ({"embedding": Square()}, {"embedding": Cube()}, "Square.*Cube"),
        ({"output": Torus(degrees=True)}, {"output": Torus()}, "degrees=True.*degrees=False"),
        (
            {"output": geoopt.Scaled(Torus(), 2.0)},
            {"output": geoopt.Scaled(Torus(), 3.0)},
            "scale=2.*scale=3",
        ),
        ({"kernel": cauchy(1)}, {"kernel": cauchy(2)}, "kernel is mine.*this model's is mine"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_the_state_of_another_structure_is_refused(layer, saved, other, message, strict):
    with pytest.raises(ValueError, match=message):
        layer(**other).load_state_dict(layer(**saved).fit(X, Y).state_dict(), strict)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ({"embedding": Angles(2)}, {"embedding": Angles()}),
        ({"embedding": Scale(2)}, {"embedding": Scale()}),
        ({"embedding": LowRank(2, 1)}, {"embedding": LowRank(rank=1)}),
        ({"embedding": nn.Linear(2, 3)}, {"embedding": nn.LazyLinear(3)}),
        ({"embedding": nn.Dropout(0.1)}, {"embedding": nn.Dropout(0.5)}),
        ({"output": Torus(1)}, {"output": Torus()}),
    ],
)
def test_sizes_left_out_and_training_options_are_no_difference(saved, other):
    model, loaded = tk.ExtrinsicSmoother(**saved).fit(X, Y), tk.ExtrinsicSmoother(**other)
    loaded.load_state_dict(model.state_dict())
    assert loaded.predict(X).equal(model.predict(X))


def test_a_renamed_class_loads_as_the_message_says():
    model = tk.ExtrinsicSmoother(Square()).fit(X, Y)
    state, loaded = model.state_dict(), tk.ExtrinsicSmoother(type("Renamed", (Square,), {})())
    del state["structure"]
    assert loaded.load_state_dict(state, strict=False).missing_keys == ["structure"]
    assert loaded.predict(X).equal(model.predict(X))


DAMAGE = {
    **{
        f"no {key}": lambda state, key=key: state.pop(key)
        for key in ("support_inputs", "support_weights", "support_groups", "_extra_state", "format_version")
    },
    "short targets": lambda state: state.update(support_targets=state["support_targets"][:5]),
    "wide weights": lambda state: state.update({"embedding.1.weight": torch.ones(9)}),
    "wide bandwidth": lambda state: state.update(log_bandwidth=torch.ones(2)),
}
STRICTLY = {
    "no embedding weights": lambda state: state.pop("embedding.1.bias"),
    "a stranger": lambda state: state.update(stranger=torch.ones(1)),
}


@each_layer
@pytest.mark.parametrize(
    ("damage", "nested"), [*((name, False) for name in DAMAGE | STRICTLY), *((name, True) for name in DAMAGE)]
)
def test_a_refused_state_dict_changes_nothing(layer, damage, nested):
    def make():
        return layer(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))

    state = make().fit(X, Y, sample_weight=1 + Y.abs(), groups=torch.arange(60) // 2).state_dict()
    (DAMAGE | STRICTLY)[damage](state)
    model = make().fit(X[:30], -Y[:30])
    before, predictions = snapshot(model), model.predict(X)
    owner, state = (
        (nn.Sequential(model), {f"0.{k}": v for k, v in state.items()}) if nested else (model, state)
    )
    with pytest.raises((ValueError, RuntimeError)):
        owner.load_state_dict(state)
    assert_unchanged(model, before)
    assert model.predict(X).equal(predictions)


def test_a_format_1_state_dict_is_saved_again_as_format_2():
    from tests.saved import FOLDER, MODELS

    model, again = MODELS["ridge"](), MODELS["ridge"]()
    state = torch.load(FOLDER / "ridge-1.pt")["state"]
    model.load_state_dict(state)
    again.load_state_dict(model.state_dict())
    assert (state["format_version"], model.state_dict()["format_version"]) == (1, 2)
    assert again.predict(X / 90).equal(model.predict(X / 90))


@pytest.mark.parametrize("refit", [False, True])
def test_another_kernel_of_the_same_name(refit):
    model = tk.KernelRidge(bandwidth=30, penalty=0.1, kernel=cauchy(1)).fit(X, Y)
    model.predict(X)
    model.kernel = cauchy(3)
    fresh = tk.KernelRidge(bandwidth=30, penalty=0.1, kernel=cauchy(3)).fit(X, Y)
    assert (model.fit(X, Y) if refit else model).predict(X).equal(fresh.predict(X))


def test_another_mean_or_output_on_a_fitted_smoother():
    x, y, _ = tk.datasets.holder_regression(50, "circle", output="spd")
    model = tk.ExtrinsicSmoother(bandwidth=0.3).fit(x, y)
    options = {}
    for name, value in ("output", geoopt.SymmetricPositiveDefinite()), ("mean", "frechet"), ("degree", 1):
        model.predict(x)
        setattr(model, name, value)
        options[name] = value
        assert model.predict(x).equal(tk.ExtrinsicSmoother(bandwidth=0.3, **options).fit(x, y).predict(x))


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        *((tk.ExtrinsicSmoother, *pair) for pair in [("mean", "median"), ("degree", 2), ("kernel", "box")]),
        *((tk.KernelRidge, *pair) for pair in [("kernel", "tricube"), ("solver", "lu"), ("tolerance", 2)]),
        *((tk.KernelRidge, *pair) for pair in [("output", Simplex()), ("loop", "c"), ("penalty", "aic")]),
    ],
)
def test_assigning_a_setting_is_checked_as_passing_it_is(layer, name, value):
    model = layer().fit(X, Y)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"must|needs|does not fit"):
        setattr(model, name, value)
    assert_unchanged(model, before)


@each_layer
def test_a_bandwidth_set_to_none_is_chosen_again(layer):
    model = layer(bandwidth=1e3).fit(X, Y)
    model.bandwidth = None
    assert model.retune().bandwidth == layer().fit(X, Y).bandwidth


@pytest.mark.parametrize("layer", [*LAYERS, tk.KernelRidgeDiscriminant])
@pytest.mark.parametrize("stale", [False, True])
def test_threads_get_the_answer_of_one_and_change_nothing(layer, stale):
    embedding = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout())
    model = layer(embedding).fit(X / 90, Y > 0)
    if stale:
        model.bandwidth = 2 * model.bandwidth
    twin, before, together = copy.deepcopy(model), snapshot(model), threading.Barrier(4, timeout=60)

    def answers(model, bands):
        predict = getattr(model, "predict_proba", model.predict)
        region = bands.classes(X / 90) if hasattr(model, "classes") else bands.interval(X / 90).upper
        return predict(X / 90), region, tk.diagnostics.effective_sample_size(model, X / 90)

    def work(_):
        together.wait()
        return [answers(model, bands) for _ in range(10)]

    for each in (model, twin):
        each.embedding.requires_grad_(False)
    bands, expected = tk.Conformal(model), answers(twin, tk.Conformal(twin))
    with ThreadPoolExecutor(4) as pool:
        results = [result for results in pool.map(work, range(4)) for result in results]
    torch.testing.assert_close(results, [expected] * 40, rtol=0, atol=0)
    assert_unchanged(model, before)
    assert all(module.training for module in model.modules())


@each_layer
def test_a_model_moved_in_inference_mode_predicts_and_trains(layer):
    model = layer(Scale(2)).fit(X.float(), Y.float())
    expected = copy.deepcopy(model).double().predict(X)
    with torch.inference_mode():
        assert model.double().predict(X).equal(expected)
        assert copy.deepcopy(model).predict(X).equal(expected)
    model(X).sum().backward()
    assert model.embedding.log_scale.grad.abs().sum() > 0


@each_layer
@pytest.mark.parametrize("embedding", [Scale, lambda: LowRank(rank=1), lambda: nn.LazyLinear(2)])
def test_sizes_are_read_from_the_data_of_the_fit_that_succeeds(layer, embedding):
    model = layer(embedding())
    parameters = list(model.embedding.parameters())
    with pytest.raises(ValueError, match="different groups"):
        model.fit(torch.randn(9, 5), torch.randn(9), groups=[0] * 9)
    assert model.fit(X / 90, Y).predict(X / 90).shape == (60,)
    assert all(a is b and a.numel() for a, b in zip(parameters, model.embedding.parameters(), strict=True))
