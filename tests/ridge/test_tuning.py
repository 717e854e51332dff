import geoopt
import numpy as np
import pytest
import torch

from tests.ridge import dense
from tests.ridge.dense import problem_of, sample
from tests.shared_data import held_out_predictions, load
from torchkreg import KernelRidge, KernelRidgeDiscriminant, RateRule, embeddings, manifolds
from torchkreg.datasets import hidden_sphere, holder_regression, two_class_mixture
from torchkreg.solvers import choice
from torchkreg.solvers.single_penalties import SinglePenalties
from torchkreg.tuning import ridge as ridge_tuning
from torchkreg.tuning.path import errors_of, measure


def least_loss(x, y, bandwidths, penalties, column="leave_one_out", **data):
    paths = (KernelRidge(bandwidth=h, penalty=1).fit(x, y, **data).path(penalties) for h in bandwidths)
    return min(getattr(path, column).min() for path in paths)


@pytest.mark.parametrize("rule", [None, "gcv"])
@pytest.mark.parametrize("grouped", [False, True])
def test_the_search_is_as_good_as_a_fine_grid(rule, grouped):
    x, y = sample(100, noise=0.3)
    data = {"groups": torch.arange(100) // 3, "sample_weight": torch.rand(100)} if grouped else {}
    model, column = KernelRidge(penalty=rule).fit(x, y, **data), rule or "leave_one_out"
    grid = least_loss(x, y, np.geomspace(0.2, 10, 25), np.geomspace(1e-7, 100, 60), column, **data)
    assert getattr(model.path(model.penalty), column) <= 1.001 * grid


def test_what_was_given_is_kept_and_the_rest_is_chosen_for_it():
    x, y = sample(100, noise=0.3)
    model = KernelRidge(penalty=3).fit(x, y)
    assert model.penalty == pytest.approx(3)
    assert model.leave_one_out_loss() <= 1.001 * least_loss(x, y, np.geomspace(0.2, 10, 25), [3])
    for bandwidth in (0.4, RateRule(constant=0.4 * 100**0.25)):
        model = KernelRidge(bandwidth=bandwidth).fit(x, y)
        assert model.bandwidth == pytest.approx(0.4)
        assert model.leave_one_out_loss() <= 1.001 * least_loss(x, y, [0.4], np.geomspace(1e-7, 100, 60))


def test_the_choice_follows_the_units_of_inputs_targets_and_weights():
    x, y = sample(80, noise=0.3)
    plain = KernelRidge().fit(x, y)
    scaled = KernelRidge().fit(1e-20 * x, 1e8 + 1e3 * y, sample_weight=torch.full((80,), 1e6))
    assert (1e20 * scaled.bandwidth / plain.bandwidth).item() == pytest.approx(1, rel=1e-3)
    assert (1e-6 * scaled.penalty / plain.penalty).item() == pytest.approx(1, rel=1e-3)


def test_copies_in_one_group_give_the_fit_of_the_undoubled_data():
    x, y = sample(80, noise=0.3)
    twice = KernelRidge().fit(x.repeat(2, 1), y.repeat(2, 1), groups=torch.arange(160) % 80)
    dense.close(twice.predict(x), KernelRidge().fit(x, y).predict(x), 1e-2)


def test_constant_targets_and_two_rows():
    x, y = sample(40)
    dense.close(KernelRidge().fit(x, torch.ones(40)).predict(x), torch.ones(40))
    assert KernelRidge().fit(x[:2], y[:2]).predict(x).isfinite().all()


def test_detail_that_a_small_sample_cannot_show_is_found():
    x = torch.rand(1200, dtype=torch.float64)
    query, truth = torch.linspace(0, 1, 500).double(), lambda t: (900 * t).sin() + 2 * t
    model = KernelRidge().fit(x, truth(x) + 0.3 * torch.randn(1200))
    assert (model.predict(query) - truth(query)).square().mean() < 0.1


@pytest.mark.parametrize(("rows", "solver"), [(700, "cg"), (1100, "averaged")])
@pytest.mark.parametrize("penalty", [None, "gcv", 0.03])
def test_selection_beyond_the_exact_solver(monkeypatch, rows, solver, penalty):
    (x, y), options = sample(rows + 500, 6, 1, noise=0.2), {"penalty": penalty, "max_rank": 150}
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 500, 600, 800))
    monkeypatch.setattr(ridge_tuning, "DENSE_ROWS", 250)
    model = KernelRidge(**options).fit(x[:rows], y[:rows])
    errors = [
        (dense.predict(x[rows:], x[:rows], y[:rows], h, 0.03) - y[rows:]).square().mean() for h in (2, 3, 4)
    ]
    assert model.report.solver == solver
    assert (model.predict(x[rows:]) - y[rows:]).square().mean() < 1.2 * min(errors)


def test_wild_candidates_on_a_manifold_are_passed_over():
    x, y, truth = holder_regression(300, "circle", output="spd")
    model = KernelRidge(output=geoopt.SymmetricPositiveDefinite()).fit(x, y)
    assert model.errors(model.predict(x), truth).mean() < model.errors(y, truth).mean() / 2


def test_the_low_rank_path_is_within_its_tolerance_of_the_exact_one():
    (x, y, _), penalties = two_class_mixture(1200), torch.arange(1, 101) / 1000
    fast, exact = (
        KernelRidgeDiscriminant(beta=1, penalty=1, solver=name).fit(x, y).path(penalties)
        for name in (None, "exact")
    )
    assert (fast.solver, exact.solver) == ("low_rank", "exact")
    for column in ("leave_one_out", "gcv", "degrees_of_freedom", "rate"):
        torch.testing.assert_close(getattr(fast, column), getattr(exact, column), rtol=1e-6, atol=0)


def mixture_errors(**options):
    train, grid = load("esl_mixture_train.csv"), load("esl_mixture_grid.csv")
    model = KernelRidgeDiscriminant(**options).fit(train[["x1", "x2"]], train.y)
    wrong = np.where(model.predict(grid) == 1, 1 - grid.prob, grid.prob)
    return model.penalty.item(), (model.predict(train).numpy() != train.y).mean(), grid.marginal @ wrong


@pytest.mark.parametrize(
    ("beta", "expected"), [(0.72, (0.062, 0.145, 0.2265)), (1.125, (0.065, 0.125, 0.2356))]
)
def test_horis_rule_on_the_mixture(beta, expected):
    assert mixture_errors(beta=beta, intercept=False, penalty="hori") == pytest.approx(expected, abs=5e-5)


def test_defaults_on_the_mixture():
    assert mixture_errors()[2] <= 0.225
    assert 0.05 < mixture_errors(penalty="hori")[0] < 0.08


def test_temperature():
    data = load("world_winter_temp.csv")
    predictions = held_out_predictions(
        lambda: KernelRidge(embeddings.LonLat()), data[["lon", "lat"]], data.temp_9397
    )
    assert np.sqrt(np.mean((predictions - data.temp_9397) ** 2)) <= 1.60


def test_magsat():
    data = load("magsat.csv").to_numpy()
    predictions = held_out_predictions(lambda: KernelRidge(output=geoopt.Sphere()), data[:, :3], data[:, 3:])
    angles = 2 * np.arcsin(np.linalg.norm(predictions - data[:, 3:], axis=1) / 2)
    assert np.degrees(np.sqrt(np.mean(angles**2))) <= 0.85


def test_growing_rats():
    data, space = load("rat_calvaria.csv"), manifolds.KendallShapes(8)
    shapes = manifolds.preshape(torch.tensor(data.to_numpy(float)[:, 2:]).reshape(-1, 8, 2))
    by_rat = np.unique(data.rat, return_inverse=True)[1] % 5
    predictions = held_out_predictions(
        lambda: KernelRidge(output=space), np.log(data.age_days), shapes, by_rat
    )
    assert space.dist2(torch.tensor(predictions), shapes).mean().sqrt() <= 0.0276


def test_erp_covariances():
    data = load("erp_covariances.npz")
    predictions = held_out_predictions(
        lambda: KernelRidgeDiscriminant(embeddings.LogEuclidean()), data["cov"], data["label"]
    )
    assert np.mean(predictions == data["label"]) >= 0.945


def test_a_low_polynomial_gives_way_once_there_are_rows_for_more():
    x, y, _ = hidden_sphere(2500, seed=4)
    query, _, truth = hidden_sphere(2000, seed=5)
    assert (KernelRidge().fit(x, y).predict(query) - truth).square().mean() < 0.17  # The best quadratic: 0.19


@pytest.mark.parametrize("guess", [1e-9, 1e5])
def test_a_walk_leaves_either_plateau(guess):
    def scores(logs):
        fitted = 1 / (1 + np.exp(logs))
        return 1 + (1 - fitted) ** 2 + fitted**2

    assert 0.5 < ridge_tuning.walk(scores, guess, 1e-12, 1e6)[0] < 2


def test_fine_detail_in_few_dimensions_outlasts_the_centres(monkeypatch):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 500, 600, 1000))
    monkeypatch.setattr(ridge_tuning, "DENSE_ROWS", 250)
    x, query = torch.rand(1200, dtype=torch.float64), torch.linspace(0, 1, 500).double()
    model = KernelRidge(max_rank=40).fit(x, (300 * x).sin() + 0.3 * torch.randn(1200))
    assert model.report.solver == "cg"
    assert (model.predict(query) - (300 * query).sin()).square().mean() < 0.03


def test_a_tiny_penalty_gets_a_larger_preconditioner():
    x, y = sample(1500, 4, 1)
    easy, hard = (KernelRidge(bandwidth=1, penalty=p, solver="cg").fit(x, y).report for p in (1, 1e-6))
    assert hard.rank > 2 * easy.rank


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_factor_for_each_penalty_gives_the_path_of_the_eigendecomposition(intercept, grouped):
    (x, y), penalties = sample(450, 5), torch.tensor([1e-6, 0.05, 3], dtype=torch.float64)
    data = {"groups": torch.randint(60, (450,)), "sample_weight": torch.rand(450)} if grouped else {}
    model = KernelRidge(bandwidth=1, penalty=1, intercept=intercept).fit(x, y, **data)
    problem, path = problem_of(model), model.path(penalties)
    for rough, tolerance in [(False, 1e-7), (True, 1e-4)]:
        found = measure(problem, SinglePenalties(problem, rough), penalties, errors_of(model.embedded()))
        expected = path.leave_one_out, path.gcv, path.degrees_of_freedom
        torch.testing.assert_close(found[:3], expected, rtol=tolerance, atol=0)
