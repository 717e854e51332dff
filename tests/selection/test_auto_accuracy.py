import numpy as np
import pandas as pd
import pytest
import torch

import torchkreg as tk
from tests.shared_data import held_out_predictions, load
from torchkreg.embeddings import LonLat, Scale, Table
from torchkreg.embeddings.warp import Warp
from torchkreg.uncertainty import conformal


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


class Learning(tk.KernelRidge):
    def fit(self, x, y):
        return tk.learn_embedding(super().fit(x, y))


class Automatic:
    fit = staticmethod(tk.auto_fit)


@pytest.mark.parametrize("make", [lambda: Learning(Scale(3)), Automatic])
def test_meuse(make):
    data = load("meuse.csv")
    x, y = np.c_[data.x, data.y, np.sqrt(data.dist)], np.log(data.zinc.to_numpy())
    assert rmse(held_out_predictions(make, x, y), y) < 0.385


def test_a_noisy_target_in_large_units_does_not_spoil_another():
    random = np.random.default_rng(0)
    x, query = random.random(500), np.linspace(0, 1, 200)
    y = np.c_[np.sin(3 * x) + random.normal(0, 0.05, 500), 100 * x + random.normal(0, 200, 500)]
    assert rmse(tk.auto_fit(x, y).predict(query)[:, 0], np.sin(3 * query)) < 0.015


def test_a_hundred_rows_of_noise_are_not_fitted():
    random, sizes = np.random.default_rng(0), []
    for _ in range(4):
        model = tk.auto_fit(random.normal(size=(100, 10)), random.normal(size=100))
        sizes.append(model.predict(random.normal(size=(300, 10))).square().mean())
    assert np.mean(sizes) < 0.1


def test_units_skew_and_outliers_cost_little():
    random = np.random.default_rng(0)
    x = random.normal(size=(700, 3))
    truth = np.sin(2 * x[:, 0]) + x[:, 1]
    y, odd = truth + random.normal(0, 0.1, 700), np.c_[np.exp(2 * x[:, 0]), 1e-9 * x[:, 1] + 1, x[:, 2]]
    odd[:3, 2] = 1e12
    assert rmse(tk.auto_fit(odd[:400], y[:400]).predict(odd[400:]), truth[400:]) < 0.15


def test_two_columns_are_found_among_hundreds():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 300))
    truth = 2 * x[:, 0] + np.sin(2 * x[:, 1])
    model = tk.auto_fit(x[:300], truth[:300] + random.normal(0, 0.2, 300))
    assert rmse(model.predict(x[300:]), truth[300:]) < 0.3


def test_groups_are_not_memorised():
    random, groups = np.random.default_rng(0), np.arange(300) // 6
    x = random.normal(size=(50, 4))[groups] + random.normal(0, 0.02, (300, 4))
    y, query = (
        x[:, 0] + random.normal(size=50)[groups] + random.normal(0, 0.02, 300),
        random.normal(size=(500, 4)),
    )
    assert rmse(tk.auto_fit(x, y, groups=groups).predict(query), query[:, 0]) < 0.6


def test_the_columns_that_matter_are_named():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.uniform(-80, 80, (300, 4)), columns=["lon", "lat", "size", "junk"])
    x["shop"] = random.choice(["a", "b"], 300)
    y = x.lat / 20 + x["size"] / 50 + (x.shop == "a") + random.normal(0, 0.1, 300)
    shares = tk.diagnostics.importance(tk.auto_fit(x, y, embedding={("lon", "lat"): LonLat()}))
    assert [*shares] == ["lon, lat", "size", "shop", "junk"]
    assert [*shares.values()] == pytest.approx([0.83, 0.13, 0.04, 0], abs=0.04)


def test_intervals_are_not_flattered_by_learning(monkeypatch):
    random, calls, relearned = np.random.default_rng(0), [], conformal.relearned
    monkeypatch.setattr(conformal, "relearned", lambda model: calls.append(0) or relearned(model))
    x = random.normal(size=(2200, 15))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + random.normal(0, 0.5, 2200)
    model = tk.auto_fit(x[:200], y[:200])
    before, bands = model.predict(x), tk.Conformal(model)
    _, lower, upper = bands.interval(x[200:])
    assert 0.86 < np.mean((lower.numpy() <= y[200:]) & (y[200:] <= upper.numpy())) < 0.97
    bands.ball(x[:3])
    assert len(calls) == 1
    assert model.predict(x).equal(before)


def test_class_sets_after_learning():
    x, y, _ = tk.datasets.two_class_mixture(1150)
    rows = torch.randperm(1150)
    sets = tk.Conformal(tk.auto_fit(x[rows[:150]], y[rows[:150]], classify=True)).classes(x[rows[150:]])
    assert sets.gather(1, y[rows[150:], None].long()).double().mean() > 0.85


@torch.inference_mode()
def test_a_few_separable_rows():
    assert tk.auto_fit(np.arange(8.0), ["no"] * 4 + ["yes"] * 4).predict([1, 6]).tolist() == ["no", "yes"]


def test_an_untrained_table_learns_its_columns_at_each_fit():
    x, model = np.random.default_rng(0).normal(size=(50, 2)), tk.KernelRidge(Table(), bandwidth=1, penalty=1)
    expected = model.fit(x, x[:, 0]).predict(x)
    torch.testing.assert_close(model.fit(1e6 * x, x[:, 0]).predict(1e6 * x), expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_warp_rises_everywhere_and_has_the_right_gradient(seed):
    torch.manual_seed(seed)
    x = torch.randn(200, 4, dtype=torch.float64)
    x[:, 1], x[:, 2], x[:, 3] = x[:, 1].exp(), (x[:, 2] > 1).double(), x[:, 3].round()
    warp = Warp().double()
    warp.resize(4)
    warp.measure(x, torch.full((200,), 1 / 200).double())
    for parameter in warp.parameters():
        parameter.data.normal_()
    grid = torch.linspace(-30, 30, 5000).double()[:, None].expand(-1, 4)
    assert (warp(grid).diff(dim=0) > 0).all()
    assert (warp(x).std(0) > 0.5).all()
    assert (warp(x).std(0) < 2).all()
    assert torch.autograd.gradcheck(warp, (3 * torch.randn(9, 4).double()).requires_grad_())
