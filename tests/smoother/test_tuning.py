import math

import geoopt
import numpy as np
import pytest
import torch

from tests import reference
from tests.shared_data import held_out_predictions, load
from torchkreg import ExtrinsicSmoother, RateRule, embeddings, manifolds
from torchkreg.reduction import Support
from torchkreg.tuning import search
from torchkreg.tuning import smoother as tuning


def dense_loss(x, y, bandwidth, weights=None, **options):
    ids = torch.arange(len(x))
    options = {"query_groups": ids, "point_groups": ids, "weights": weights, **options}
    errors = (reference.kernel_average(x, x, y, bandwidth, **options)[0] - y).square().sum(1)
    return errors.mean() if weights is None else errors @ weights / weights.sum()


@pytest.mark.parametrize("seed", range(12))
def test_the_search_finds_the_global_minimum(seed):
    """Two scales of signal give the curve more than one dip."""
    torch.manual_seed(seed)
    x = torch.rand(150, 1 + seed % 2, dtype=torch.float64)
    y = (3 * x[:, :1]).sin() + 0.4 * (120 * x[:, :1]).sin() + 0.3 * torch.randn(150, 1)
    x, kernel = x * 10.0 ** (3 * seed - 12), ["gaussian", "laplace", "tricube"][seed % 3]
    weights = torch.rand(150, dtype=torch.float64) if seed % 4 == 0 else None
    model = ExtrinsicSmoother(kernel=kernel).fit(x, y, sample_weight=weights)
    scan = min(dense_loss(x, y, h * x.std(), weights, kernel=kernel) for h in np.geomspace(1e-3, 30, 150))
    loss = dense_loss(x, y, model.bandwidth, weights, kernel=kernel)
    assert loss <= scan * 1.002
    assert model.leave_one_out_loss().item() == pytest.approx(loss.item())


@pytest.mark.parametrize("degree", [0, 1])
def test_shared_distances_give_the_curve_of_the_plain_loop(degree, monkeypatch):
    x, y, weights = torch.randn(90, 2), torch.randn(90, 2), torch.rand(90) * (torch.rand(90) > 0.2)
    options = {"sample_weight": weights, "groups": torch.arange(90) // 2}
    plain = ExtrinsicSmoother(degree=degree)
    plain.loop = "torch"
    plain.fit(x, x.sin() + 0.3 * y, **options)
    monkeypatch.setattr(Support, "average", None)
    monkeypatch.setattr("torchkreg.reduction.support.LogKernel", None)
    shared = ExtrinsicSmoother(degree=degree).fit(x, x.sin() + 0.3 * y, **options)
    ours, theirs = dict(shared.curve), dict(plain.curve)
    grid = ours.keys() & theirs.keys()
    assert len(grid) > 10
    assert [ours[h] for h in grid] == pytest.approx([theirs[h] for h in grid], rel=1e-5)


def test_racing_and_sampling_choose_as_the_full_search_does(monkeypatch):
    x = reference.sphere(6000, 3)
    y = (4 * x[:, 0]).sin() + 0.3 * torch.randn(6000)
    raced = ExtrinsicSmoother().fit(x, y)
    monkeypatch.setattr(tuning, "TUNING_ROWS", 3000)
    sampled = ExtrinsicSmoother().fit(x, y)
    monkeypatch.undo()
    monkeypatch.setattr(tuning, "RACE_ROWS", 10**6)
    full = ExtrinsicSmoother().fit(x, y)
    assert len(raced.curve) < len(full.curve) / 2
    assert raced.leave_one_out_loss() <= full.leave_one_out_loss() * (1 + 1e-4)
    assert sampled.leave_one_out_loss() <= full.leave_one_out_loss() * (1 + 5e-3)


@pytest.mark.parametrize("seed", range(4))
def test_racing_does_not_miss_a_narrow_feature(seed):
    torch.manual_seed(seed)
    x = torch.rand(30_000, dtype=torch.float64)
    y = 3 * (60 * x).sin() + torch.randn(30_000) + 30 * (20000 * x).sin() * ((x - 0.5).abs() < 0.0005)
    assert ExtrinsicSmoother().fit(x, y).bandwidth < 1e-3


@pytest.mark.parametrize("n", [300, 3000])
def test_a_distant_outlier_does_not_hide_the_scale_of_the_rest(n):
    x = torch.rand(n, 2)
    y = (8 * x).sin().sum(1) + 0.3 * torch.randn(n)
    expected = ExtrinsicSmoother().fit(x, y).bandwidth.item()
    x[0] = 1e12
    assert ExtrinsicSmoother().fit(x, y).bandwidth.item() == pytest.approx(expected, rel=0.1)


def test_boolean_targets_tune_as_zeros_and_ones():
    x = torch.rand(80)
    y = torch.rand(80) < x
    assert ExtrinsicSmoother().fit(x, y).predict(x).equal(ExtrinsicSmoother().fit(x, y.float()).predict(x))


@pytest.mark.parametrize("best", [-17.3, 0.4, 25.1])
def test_the_range_widens_when_the_best_lies_at_its_edge(best):
    for basins in (0, 3):
        found = search.minimise(
            lambda x: 10 + (np.array(x) - best) ** 2, [1, 0, -1], 1, (-30, 30), basins=basins
        )
        assert found.x == pytest.approx(best, abs=1e-2)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize(("x", "y"), [([1, 1, 1], [1, 2, 3]), ([1, 2, 3], [2, 2, 2]), ([0, 4], [2, 2])])
def test_degenerate_data_tune_to_the_mean(x, y, degree):
    assert ExtrinsicSmoother(degree=degree).fit(x, y).predict([1]).item() == pytest.approx(2)


def test_the_rate_rule_uses_the_intrinsic_dimension():
    x = torch.rand(256, 2) * 90
    model = ExtrinsicSmoother(embeddings.LonLat(), bandwidth=RateRule(smoothness=1, constant=2)).fit(
        x, x[:, 0]
    )
    assert model.bandwidth == pytest.approx(2 * 256 ** (-1 / 4))


def test_a_second_fit_tunes_again():
    x, y = torch.rand(100), torch.randn(100)
    model = ExtrinsicSmoother().fit(x, y + 9 * x)
    assert model.bandwidth * 1000 == pytest.approx(model.fit(1000 * x, y + 9 * x).bandwidth.item(), rel=1e-2)


def temperature_error(loop=None, **options):
    def make():
        model = ExtrinsicSmoother(embeddings.LonLat(), **options)
        model.loop = loop
        return model

    data = load("world_winter_temp.csv")
    return math.sqrt(
        ((held_out_predictions(make, data[["lon", "lat"]], data.temp_9397) - data.temp_9397) ** 2).mean()
    )


@pytest.mark.parametrize("loop", [None, "numba"])
def test_winter_temperatures(loop):
    assert temperature_error(loop) <= 2.17
    assert temperature_error(loop, bandwidth=0.015) == pytest.approx(2.139346, abs=1e-6)
    assert temperature_error(loop, degree=1) <= 2.00


@pytest.mark.parametrize("mean", ["extrinsic", "frechet"])
def test_the_magnetic_field(mean):
    x, y = np.hsplit(load("magsat.csv").to_numpy(), 2)
    predictions = held_out_predictions(
        lambda: ExtrinsicSmoother(degree=1, output=geoopt.Sphere(), mean=mean), x, y
    )
    assert np.sqrt(np.mean(np.degrees(np.arccos((predictions * y).sum(1).clip(-1, 1))) ** 2)) <= 4.5


@pytest.mark.parametrize("degree", [0, 1])
def test_growing_rats(degree):
    data, space = load("rat_calvaria.csv"), manifolds.KendallShapes(8)
    shapes = manifolds.preshape(torch.tensor(data.to_numpy(float)[:, 2:]).reshape(-1, 8, 2))
    folds = np.unique(data.rat, return_inverse=True)[1] % 5
    predictions = held_out_predictions(
        lambda: ExtrinsicSmoother(degree=degree, output=space), np.log(data.age_days), shapes, folds
    )
    assert space.dist2(torch.tensor(predictions), shapes).mean().sqrt() <= 0.0276
