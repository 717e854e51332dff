"""Copies of a row are one piece of evidence, and rows that are equal by chance are several."""

import numpy as np
import pytest
import torch

import torchkreg as tk
from tests import reference, shared_data
from torchkreg.core.copies import first_copies

MODELS = {
    "smoother": tk.ExtrinsicSmoother,
    "local linear": lambda: tk.ExtrinsicSmoother(degree=1),
    "rule": lambda: tk.ExtrinsicSmoother(bandwidth=tk.RateRule()),
    "ridge": tk.KernelRidge,
    "gcv": lambda: tk.KernelRidge(penalty="gcv"),
}


def wave(n):
    x = torch.rand(n, dtype=torch.float64)
    return x, (6 * x).sin() + 0.3 * torch.randn_like(x)


def levels(count, rows):
    return torch.arange(count).repeat_interleave(rows).double()


def coin(chance):
    return (torch.rand_like(chance) < chance).double()


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("groups", [None, torch.arange(300)])
def test_each_row_twice_is_as_each_row_once(make, groups):
    (x, y), query = wave(150), torch.rand(50, dtype=torch.float64)
    once, twice = make().fit(x, y), make().fit(x.repeat(2), y.repeat(2), groups=groups)
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(*(tk.Conformal(m).interval(query) for m in (twice, once)), **close)
    torch.testing.assert_close(twice.leave_one_out(), once.leave_one_out().repeat(2), **close)
    torch.testing.assert_close(
        *(tk.diagnostics.effective_sample_size(m, query) for m in (twice, once)), **close
    )


@pytest.mark.parametrize("layer", [tk.ExtrinsicSmoother, tk.KernelRidge])
def test_a_resample_is_its_distinct_rows_with_weights(layer):
    (x, y), drawn = wave(200), torch.randint(200, (300,))
    rows, counts = drawn.unique(return_counts=True)
    resampled, weighted = layer().fit(x[drawn], y[drawn]), layer().fit(x[rows], y[rows], sample_weight=counts)
    torch.testing.assert_close(resampled.predict(x), weighted.predict(x), rtol=0, atol=1e-3)


def test_copies_of_labelled_rows():
    x, y, _ = tk.datasets.two_class_mixture(150)
    once, thrice = (tk.KernelRidgeDiscriminant().fit(x.repeat(k, 1), y.repeat(k)) for k in (1, 3))
    torch.testing.assert_close(thrice.predict_proba(x), once.predict_proba(x), rtol=0, atol=1e-4)


def test_copies_do_not_teach_an_embedding_or_its_selection_to_memorise():
    x, noise = torch.randn(100, 3).repeat(3, 1), torch.randn(100).repeat(3)
    model = tk.learn_embedding(tk.ExtrinsicSmoother(tk.embeddings.Scale()).fit(x, noise))
    assert model.predict(torch.randn(200, 3)).square().mean() < 0.2
    assert tk.select_embedding(tk.ExtrinsicSmoother(), [None], x, noise)[1][0].loss > 0.8 * noise.var()


def test_validation_rows_that_repeat_the_support_or_each_other():
    (x, y), (new_x, new_y) = wave(100), wave(30)
    model = tk.ExtrinsicSmoother().fit(x, y)
    padded = torch.cat([x, new_x, new_x]), torch.cat([y, new_y, new_y])
    torch.testing.assert_close(*(tk.Conformal(model, v).interval(x) for v in (padded, (new_x, new_y))))
    with pytest.raises(ValueError, match="there are 30 in effect"):
        tk.Conformal(model, padded).interval(x, 0.98)
    with pytest.raises(ValueError, match="every validation row is a copy"):
        tk.Conformal(model, (x, y))


BY_CHANCE = {
    "doses": lambda: (x := levels(5, 40), coin((x - 2).sigmoid())),
    "rare events": lambda: (x := levels(8, 40), coin(0.02 + 0 * x)),
    "a steep threshold": lambda: (x := levels(20, 10), coin((x - 10).sigmoid())),
    "certain outcomes": lambda: (x := levels(5, 40), x % 2),
    "exclusive or": lambda: (x := torch.randint(2, (200, 2)), x.sum(1) % 2),
    "counts": lambda: (x := levels(8, 40), torch.poisson(20 + 40 * x)),
    "whole numbers": lambda: (x := levels(100, 20), (x + torch.randn_like(x)).round()),
    "rounded": lambda: [part.round(decimals=k) for part, k in zip(wave(1000), (2, 1), strict=True)],
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("make", BY_CHANCE.values(), ids=BY_CHANCE)
def test_rows_that_are_equal_by_chance_all_count(make, seed):
    torch.manual_seed(seed)
    assert first_copies(*make()) is None


def test_leave_one_out_on_a_few_levels_leaves_out_one_row():
    (x, y), ids = BY_CHANCE["doses"](), torch.arange(200)
    model = tk.ExtrinsicSmoother().fit(x, y)
    expected = reference.kernel_average(
        x[:, None], x[:, None], y[:, None], model.bandwidth, query_groups=ids, point_groups=ids
    )
    torch.testing.assert_close(model.leave_one_out(), expected[0][:, 0])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "make",
    [
        lambda: wave(12),
        lambda: (x := torch.linspace(0, 1, 100), coin(x)),
        lambda: (x := levels(8, 20), 5 * x + torch.randn_like(x)),
        lambda: (torch.randn(40, 3, 4, 4), torch.randint(3, (40,))),
        BY_CHANCE["rounded"],
        BY_CHANCE["whole numbers"],
    ],
)
def test_data_that_are_there_twice_have_half_as_many_distinct_rows(make, seed):
    torch.manual_seed(seed)
    x, y = make()
    order = torch.randperm(2 * len(x)) % len(x)
    first = first_copies(x[order], y[order])
    assert len(first.unique()) == len(x)
    assert x[order][first].equal(x[order])
    assert y[order][first].equal(y[order])


def test_real_rounded_data():
    x, y = torch.tensor(shared_data.load("mcycle.csv").to_numpy()).T
    assert first_copies(x, y) is None
    once, twice = tk.KernelRidge().fit(x, y), tk.KernelRidge().fit(x.repeat(2), y.repeat(2))
    assert (once.predict(x) - twice.predict(x)).abs().max() < 0.01 * y.std()


def test_signs_and_zeros_are_told_as_numbers():
    x = torch.tensor([[0.0, 1], [-0.0, 1], [3, 4], [-3, -4], *np.random.default_rng(0).random((40, 2))])
    assert first_copies(x, x.square().sum(1))[:4].tolist() == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"groups": torch.arange(600) % 3}, "198 groups .* there are 3 in effect"),
        ({"groups": torch.arange(600).clamp_min(400) - 400}, "198 groups"),
        ({"sample_weight": 1 + 1e4 * (torch.arange(600) < 20)}, "198 distinct rows .* there are 20"),
    ],
)
def test_a_coverage_that_the_independent_units_cannot_support(data, message):
    bands = tk.Conformal(tk.ExtrinsicSmoother().fit(*wave(600), **data))
    with pytest.raises(ValueError, match=message):
        bands.interval([0.5], 0.99)
    assert bands.interval([0.5], 0.5).upper.isfinite().all()
