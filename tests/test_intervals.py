import pickle

import geoopt
import numpy as np
import pytest
import torch
from torch import nn

import torchkreg as tk
from tests import shared_data
from torchkreg.uncertainty import Conformal, Interval, conformal
from torchkreg.uncertainty.quantile import RankedScores

REGRESSORS = {
    "smoother": tk.ExtrinsicSmoother,
    "local linear": lambda *args, **options: tk.ExtrinsicSmoother(*args, degree=1, **options),
    "ridge": tk.KernelRidge,
}
each_regressor = pytest.mark.parametrize("make", REGRESSORS.values(), ids=REGRESSORS)


def wave(n, noise=lambda x: 0.3):
    x = 6 * torch.rand(n, dtype=torch.float64) - 3
    return x, (2 * x).sin() + noise(x) * torch.randn_like(x)


def covered(interval, y):
    return ((interval.lower <= y) & (y <= interval.upper)).double()


def width(model, query, **options):
    _, lower, upper = Conformal(model).interval(query, **options)
    return upper - lower


@each_regressor
def test_temperature_is_covered_both_in_and_outside_the_usa(make):
    data = shared_data.load("world_winter_temp.csv")
    x, y = torch.tensor(data[["lon", "lat"]].to_numpy()), torch.tensor(data["temp_9397"].to_numpy())
    hits = torch.zeros_like(y)
    for fold in range(5):
        out = torch.arange(len(y)) % 5 == fold
        model = make(tk.embeddings.LonLat()).fit(x[~out], y[~out])
        hits[out] = covered(Conformal(model).interval(x[out]), y[out])
    usa = torch.tensor(data["station"].astype(str).str.startswith("425").to_numpy())
    assert 0.86 <= hits[usa].mean() <= 0.94
    assert 0.86 <= hits[~usa].mean() <= 0.94


@each_regressor
def test_bands_follow_the_noise(make):
    def noise(x):
        return 0.1 + 0.5 * (x > 0)

    x, y = wave(4000, noise)
    bands = [Conformal(make().fit(*wave(600, noise))).interval(x) for _ in range(4)]
    band = Interval(*(torch.stack(part, 1) for part in zip(*bands, strict=True)))
    for side, deviation in ((x < -0.5, 0.1), (x > 0.5, 0.6)):
        assert covered(band, y[:, None])[side].mean() == pytest.approx(0.9, abs=0.04)
        assert (band.upper - band.lower)[side].mean() == pytest.approx(2 * 1.645 * deviation, rel=0.2)


@each_regressor
def test_bands_widen_in_a_gap_and_stay_finite_far_away(make):
    x, y = wave(500, lambda x: 0.1)
    near, gap, far, further = width(make().fit(x[x.abs() > 1], y[x.abs() > 1]), [2.0, 0.0, 30.0, 1e6])
    assert 1.3 * near < gap < far
    assert 2 < far <= further < 6  # The wave spans 2.


@pytest.mark.parametrize("n", [18, 40])
def test_small_samples_are_covered_on_average(n):
    shares = []
    for _ in range(60):
        model, (x, y) = tk.ExtrinsicSmoother().fit(*wave(n)), wave(200)
        shares.append(covered(Conformal(model).interval(x), y).mean())
    assert 0.88 <= np.mean(shares) <= 0.96


def test_too_few_rows_for_the_coverage_are_refused():
    bands = Conformal(tk.ExtrinsicSmoother().fit(*wave(30), sample_weight=torch.arange(30) < 17))
    with pytest.raises(ValueError, match=r"needs at least 18 distinct rows .* but there are 17"):
        bands.interval([0.0])
    assert bands.interval([0.0], 0.8).upper.isfinite().all()


@pytest.mark.parametrize(
    ("n", "coverage", "rank"), [(18, 0.9, 18), (98, 0.9, 90), (99, 0.9, 91), (8, 0.5, 5)]
)
def test_the_quantile_is_an_order_statistic(n, coverage, rank):
    scores = torch.randperm(n).double()[:, None] + 1
    assert RankedScores(scores, torch.ones(n).double(), torch.arange(n), tuned=True).limit(coverage) == rank


def test_copies_in_a_group_count_as_one_row():
    scores, ones = torch.randperm(41).double()[:, None], torch.ones(410).double()
    once = RankedScores(scores, ones[:41], torch.arange(41), tuned=True).limit(0.8)
    assert (
        RankedScores(scores.repeat(10, 1), ones, torch.arange(41).repeat(10), tuned=True).limit(0.8) == once
    )
    assert RankedScores(scores.repeat(10, 1), ones, torch.arange(410), tuned=True).limit(0.8) < once


def test_groups_give_coverage_for_a_new_group():
    def subjects(count):
        x, y = (t.repeat_interleave(5) for t in wave(count))
        return x + 1e-3 * torch.randn_like(x), y + 0.01 * torch.randn_like(y)

    (x, y), (new_x, new_y) = subjects(200), subjects(1000)
    model = tk.ExtrinsicSmoother().fit(x, y, groups=torch.arange(1000) // 5)
    assert covered(Conformal(model).interval(new_x), new_y).mean() == pytest.approx(0.9, abs=0.05)


def test_weights_set_whose_coverage_it_is():
    loud = torch.arange(1000) % 2 == 0
    x, y = wave(1000, lambda x: 0.1 + 0.9 * loud)
    for weights, deviation in ((loud + 1e-3, 1.0), (~loud + 1e-3, 0.1)):
        model = tk.ExtrinsicSmoother().fit(x, y, sample_weight=weights)
        assert width(model, x).median() == pytest.approx(2 * 1.645 * deviation, rel=0.2)


def test_rows_of_no_weight_are_absent_and_the_unit_of_weight_is_free():
    (x, y), query = wave(200, lambda x: 0.1 + x.abs()), torch.linspace(-4, 4, 9)
    weights = torch.rand_like(x) * (x < 2)
    kept = weights > 0
    padded = tk.ExtrinsicSmoother(bandwidth=0.2).fit(x, y + 1e3 * ~kept, sample_weight=1e-9 * weights)
    plain = tk.ExtrinsicSmoother(bandwidth=0.2).fit(x[kept], y[kept], sample_weight=weights[kept])
    torch.testing.assert_close(width(padded, query), width(plain, query))


def test_each_column_has_its_own_scale():
    x, y = wave(300, lambda x: 0.1 + x.abs())
    widths = width(tk.ExtrinsicSmoother(bandwidth=0.2).fit(x, torch.stack([y, 1e6 * y + 5], 1)), x)
    torch.testing.assert_close(widths[:, 1], 1e6 * widths[:, 0])


def test_the_unit_of_the_inputs_is_free():
    x, y = wave(300, lambda x: 0.1 + x.abs())
    a, b = (width(tk.ExtrinsicSmoother(bandwidth=0.2 * u).fit(u * x, y), u * x) for u in (1, 1e-20))
    torch.testing.assert_close(a, b)


def test_one_wild_target_leaves_distant_bands_alone():
    x, y = wave(500)
    clean = width(tk.ExtrinsicSmoother(bandwidth=0.05).fit(x, y), [0.0, 2.0])
    y[x.argmin()] = 1e6
    torch.testing.assert_close(
        width(tk.ExtrinsicSmoother(bandwidth=0.05).fit(x, y), [0.0, 2.0]), clean, rtol=0.5, atol=0
    )


def test_degenerate_data():
    x, y = wave(50)
    assert width(tk.ExtrinsicSmoother().fit(x, torch.full_like(y, 7)), [0.0, 9.0]).max() < 1e-12
    assert 1 < width(tk.ExtrinsicSmoother().fit(torch.zeros_like(x), y), [0.0]) < 4


@each_regressor
@pytest.mark.parametrize("output", ["sphere", "spd"])
def test_geodesic_balls(make, output):
    manifold = geoopt.Sphere() if output == "sphere" else geoopt.SymmetricPositiveDefinite()
    train, test = (tk.datasets.holder_regression(600, "circle", output=output, seed=s) for s in (0, 1))
    model = make(output=manifold).fit(train.x, train.y)
    centre, radius = Conformal(model).ball(test.x, 0.8)
    assert (manifold.dist(centre, test.y) <= radius).double().mean() == pytest.approx(0.8, abs=0.06)
    with pytest.raises(ValueError, match="use ball"):
        Conformal(model).interval(test.x)


@pytest.mark.parametrize("kind", ["smoother", "discriminant"])
def test_class_sets(kind):
    x, labels, mixture = tk.datasets.two_class_mixture(600)
    new_x, new_labels = mixture.sample(3000, seed=1)
    if kind == "smoother":
        model = tk.ExtrinsicSmoother().fit(x, nn.functional.one_hot(labels))
    else:
        model = tk.KernelRidgeDiscriminant().fit(x, np.array(["a", "b"])[labels])
        with pytest.raises(ValueError, match="use classes"):
            Conformal(model).interval(x)
    sets = Conformal(model).classes(new_x, 0.95)
    assert sets[torch.arange(3000), new_labels].double().mean() == pytest.approx(0.95, abs=0.025)
    sizes, doubt = sets.sum(1).double(), (mixture.probability(new_x) - 0.5).abs()
    assert sizes[doubt < 0.1].mean() > 1.8
    assert sizes[doubt > 0.45].mean() < 1.2
    assert Conformal(model).classes(new_x, 0.1).any(1).all()
    assert Conformal(model).classes([50.0, 50.0]).tolist() == [True, True]


def test_validation_data_calibrate_an_embedding_that_has_seen_the_targets():
    x, y = wave(300)
    leaky = tk.ExtrinsicSmoother().fit(torch.stack([x, 10 * y], 1), y)
    new_x, new_y = wave(2000)
    new_x = torch.stack([new_x, 10 * (2 * new_x).sin()], 1)
    assert covered(Conformal(leaky).interval(new_x), new_y).mean() < 0.5
    given = new_y[:499].clone()
    bands = Conformal(leaky, (new_x[:499], given))
    given.zero_()
    assert covered(bands.interval(new_x[499:]), new_y[499:]).mean() == pytest.approx(0.9, abs=0.03)
    _, lower, upper = bands.interval(new_x[:499])
    assert ((lower - 1e-12 <= new_y[:499]) & (new_y[:499] <= upper + 1e-12)).sum() == 450


def test_class_sets_from_validation_labels():
    x, labels, mixture = tk.datasets.two_class_mixture(100)
    names, (new_x, new_labels) = np.array(["a", "b"]), mixture.sample(999, seed=1)
    model = tk.KernelRidgeDiscriminant(beta=1, penalty=1).fit(x, names[labels])
    sets = Conformal(model, (new_x, names[new_labels])).classes(new_x, 0.95)
    assert 950 <= sets[torch.arange(999), new_labels].sum() <= 960
    with pytest.raises(ValueError, match="not among the classes"):
        Conformal(model, (x[:1], ["c"]))


CHANGES = {
    "refit": lambda m: m.fit(m.support_inputs, 3 * m.support_targets),
    "bandwidth": lambda m: setattr(m, "bandwidth", 1.0),
    "kernel": lambda m: setattr(m, "kernel_name", "laplace"),
    "embedding": lambda m: m.embedding.log_scale.data.add_(1),
    "other embedding": lambda m: setattr(m, "embedding", nn.Tanh()),
    "one target": lambda m: m.support_targets[-1].add_(5),
    "load": lambda m: m.load_state_dict(type(m)(tk.embeddings.Scale(1)).fit(*wave(70)).state_dict()),
}


@each_regressor
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_calibration_is_kept_until_the_model_changes(make, change, monkeypatch):
    built, original = [], conformal.ErrorScale
    monkeypatch.setattr(conformal, "ErrorScale", lambda *args: built.append(1) or original(*args))
    model, query = make(tk.embeddings.Scale(1)).fit(*wave(60)), [0.0, 1.0]
    bands = Conformal(model)
    bands.interval(query), bands.interval(query, 0.5)
    assert len(built) == 1
    change(model)
    after = bands.interval(query)
    assert len(built) == 2
    torch.testing.assert_close(after, Conformal(model).interval(query))


def test_a_network_is_evaluated_without_dropout_and_left_as_it_was():
    model = tk.ExtrinsicSmoother(nn.Sequential(nn.Linear(1, 4), nn.Dropout())).fit(*wave(100))
    state = torch.get_rng_state()
    with torch.inference_mode():
        training = width(model, [0.0, 1.0])
    assert model.embedding[1].training
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(training, width(model.eval(), [0.0, 1.0]))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3)])
def test_shapes_and_precision(shape):
    bands = Conformal(tk.ExtrinsicSmoother().fit(torch.randn(50, 2), torch.randn(50, 3, 4)))
    query = torch.randn(*shape, 2)
    assert {(t.shape, t.dtype) for t in bands.interval(query)} == {((*shape, 3, 4), torch.float32)}
    assert bands.ball(query).radius.shape == shape
    torch.testing.assert_close(pickle.loads(pickle.dumps(bands)).ball(query), bands.ball(query))


def test_bad_input():
    with pytest.raises(RuntimeError, match="call fit"):
        Conformal(tk.ExtrinsicSmoother())
    with pytest.raises(TypeError, match="got a Linear"):
        Conformal(nn.Linear(1, 1))
    bands = Conformal(tk.ExtrinsicSmoother().fit(*wave(50)))
    for coverage in (0, 1, 90, float("nan")):
        with pytest.raises(ValueError, match="coverage must lie between 0 and 1"):
            bands.interval([0.0], coverage)
    with pytest.raises(ValueError, match="NaN or infinite value in row 1"):
        bands.interval([0.0, float("nan")])
    with pytest.raises(ValueError, match="one-hot"):
        bands.classes([0.0])


@pytest.mark.gpu
@each_regressor
def test_cuda_agrees_with_the_cpu(make):
    x, y = wave(500, lambda x: 0.1 + x.abs())
    model = make().fit(x, y)
    expected = width(model, x)
    torch.testing.assert_close(width(model.cuda(), x).cpu(), expected, rtol=1e-4, atol=0)


def test_a_network_that_may_have_seen_the_support_needs_validation():
    x, y = torch.randn(200, 10), torch.randn(200)
    model = tk.ExtrinsicSmoother(torch.nn.Linear(10, 8)).fit(x[:100], y[:100])
    with pytest.raises(ValueError, match="88 trainable parameters"):
        tk.Conformal(model)
    assert tk.Conformal(model, validation=(x[100:], y[100:])).interval(x).lower.shape == (200,)
    model.embedding.requires_grad_(False)
    assert tk.Conformal(model).interval(x).lower.shape == (200,)
