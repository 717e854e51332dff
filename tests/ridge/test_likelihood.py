import math

import numpy as np
import pytest
import torch

import torchkreg as tk
from tests.ridge.dense import close, sample
from torchkreg import KernelRidge, KernelRidgeDiscriminant
from torchkreg.core.kernels import Kernel
from torchkreg.embeddings import Scale
from torchkreg.layers import ridge as ridge_layer
from torchkreg.reduction.dense import squared_distances
from torchkreg.solvers import choice
from torchkreg.tuning import ridge as ridge_tuning
from torchkreg.tuning.likelihood import Likelihood
from torchkreg.tuning.patches import partition, patches

PROFILES = {
    "gaussian": lambda r: (-r * r / 2).exp(),
    "laplace": lambda r: (-r).exp(),
    "matern32": lambda r: (1 + 3**0.5 * r) * (-(3**0.5) * r).exp(),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r * r / 3) * (-(5**0.5) * r).exp(),
    "cauchy": lambda r: 1 / (1 + r * r),
}
CAUCHY = Kernel("cauchy", lambda s: -torch.log1p(s), positive_definite=True)
SUM = "matern52+laplace"


def gram(name, a, b):
    names = name.split("+")
    parts = zip(names, a.chunk(len(names), 1), b.chunk(len(names), 1), strict=True)
    squares = [(term, (p[:, None] - q).square().sum(2)) for term, p, q in parts]
    return sum(PROFILES[term]((s + 1e-300).sqrt()) for term, s in squares) / len(names)


def dense_likelihood(covariance, y, intercept):
    """The normal density of orthonormal contrasts, which the intercept does not move."""
    n = len(y)
    basis = torch.linalg.svd(torch.ones(n, 1).double())[0][:, 1:] if intercept else torch.eye(n).double()
    covariance, total = basis.T @ covariance @ basis, 0
    for column in (basis.T @ y).T:
        variance = column @ torch.linalg.solve(covariance, column) / len(column)
        normal = torch.distributions.MultivariateNormal(
            0 * column.detach(), variance * covariance, validate_args=False
        )
        total = total + normal.log_prob(column) - intercept * math.log(n) / 2
    return total


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", [*PROFILES, SUM])
def test_the_likelihood_and_its_gradient_are_the_dense_ones(name, intercept):
    (x, y), weights = sample(60, 4, 2, noise=0.3), torch.rand(60).double() + 0.5
    x[1] = x[0]
    kernel = CAUCHY if name == "cauchy" else name
    model = KernelRidge(Scale(4).double(), bandwidth=1.3, penalty=0.2, kernel=kernel, intercept=intercept)
    found = model.fit(x, y, sample_weight=weights).log_marginal_likelihood()
    points = model.embedding(x) / model.log_bandwidth.exp()
    covariance = gram(name, points, points) + (model.log_penalty.exp() / weights).diag()
    expected = dense_likelihood(covariance, y, intercept)
    close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, [*model.parameters()]) for v in (found, expected)))


def test_a_group_shares_an_offset():
    (x, y), groups, ones = sample(40, 2, 1, noise=0.3), torch.arange(40) // 4, torch.ones(40).double()
    likelihood = Likelihood(y[None], ones[None], groups[None], True, False)
    covariance = gram("gaussian", x, x) + 0.1 * ones.diag() + 0.7 * (groups[:, None] == groups).double()
    found = likelihood(x[None], KernelRidge().kernel, ones[0] / 10, 0.7 * ones[0])
    close(found, dense_likelihood(covariance, y, True))


def test_many_rows_are_taken_in_patches(monkeypatch):
    monkeypatch.setattr(ridge_layer, "LIKELIHOOD_ROWS", 400)
    x = torch.rand(1000, 1, dtype=torch.float64)
    y = (200 * x).sin() + 0.1 * torch.randn(1000, 1)
    found = KernelRidge(bandwidth=0.01, penalty=0.01).fit(x, y).log_marginal_likelihood()
    exact = dense_likelihood(gram("gaussian", 100 * x, 100 * x) + 0.01 * torch.eye(1000), y, True)
    assert 0.01 < exact - found < 0.1 * 1000


def test_constant_targets_have_no_likelihood():
    with pytest.raises(ValueError, match="constant"):
        KernelRidge(bandwidth=1, penalty=1).fit([0, 1, 2], [3, 3, 3]).log_marginal_likelihood()


@pytest.mark.parametrize("n", [65, 1000, 20_000])
def test_patches_hold_neighbours_at_every_density(n):
    x = torch.rand(n, 1, dtype=torch.float64)
    rows, whole = patches(x, 64, 2048), partition(x, 64)
    widths = x[rows, 0].amax(1) - x[rows, 0].amin(1)
    assert all(len(patch.unique()) == len(patch) <= 64 for patch in rows)
    assert widths.min() < 1.5 * 64 / n
    assert widths.max() > 0.8
    assert rows.numel() < 3 * 2048
    assert n - len(whole) < len(whole.unique()) == whole.numel()


def test_close_pairs_keep_their_digits():
    points = torch.randn(2, 200, 9, dtype=torch.float64)
    points[:, 1] = points[:, 0] + 1e-9
    expected = (points[:, :, None] - points[:, None]).square().sum(3)
    torch.testing.assert_close(squared_distances(points, points), expected, rtol=1e-11, atol=0)


# ---- Sums of kernels


@pytest.mark.parametrize("solver", ["exact", "low_rank", "cg"])
@pytest.mark.parametrize("loop", [None, "numba"])
def test_a_sum_of_kernels_is_the_dense_one(solver, loop):
    (x, y), query = sample(300, 10, 2, noise=0.3), torch.randn(20, 10, dtype=torch.float64).requires_grad_()
    options = {"solver": solver, "tolerance": 1e-9, "max_rank": 300, "intercept": False}
    model = KernelRidge(bandwidth=2, penalty=0.1, kernel=SUM, **options)
    model.loop = loop
    model.fit(x, y)
    h, penalty = model.log_bandwidth.exp(), model.log_penalty.exp()
    expected = gram(SUM, query / h, x / h) @ torch.linalg.solve(
        gram(SUM, x / h, x / h) + penalty * torch.eye(300), y
    )
    inputs = [query, *model.parameters()]
    slopes = torch.autograd.grad(expected.square().sum(), inputs)
    assert model.report.solver == solver
    for found in model(query), model(query, x, y):
        close(found, expected, 1e-6)
        torch.testing.assert_close(
            torch.autograd.grad(found.square().sum(), inputs), slopes, rtol=1e-5, atol=1e-5
        )
    loaded = KernelRidge()
    loaded.load_state_dict(model.state_dict())
    close(loaded.predict(query), expected, 1e-6)


def test_mistakes_with_sums_are_named():
    with pytest.raises(ValueError, match="only a ridge"):
        tk.ExtrinsicSmoother(kernel=SUM)
    with pytest.raises(ValueError, match="positive definite"):
        KernelRidge(kernel="gaussian+tricube")
    with pytest.raises(ValueError, match="equal share"):
        KernelRidge(kernel=SUM).fit(*sample(20, 3))


# ---- What the default fit chooses


def rough():
    x = torch.rand(300, dtype=torch.float64).sort().values
    return x, (x.diff(prepend=x[:1]).sqrt() * torch.randn(300)).cumsum(0)


def test_the_kernel_follows_the_smoothness_of_the_data():
    (x, y), model = rough(), KernelRidge()
    assert model.fit(x, y).kernel.name == "laplace"
    loaded = KernelRidge(kernel="gaussian")
    loaded.load_state_dict(model.state_dict())
    assert loaded.predict(x).equal(model.predict(x))
    assert model.fit(x, (6 * x).sin() + 0.1 * torch.randn(300)).kernel.name == "gaussian"


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 0.1},
        {"bandwidth": tk.RateRule()},
        {"beta": 50},
        {"penalty": "hori"},
        {"kernel": "gaussian"},
    ],
)
def test_what_is_given_means_the_gaussian(options):
    assert KernelRidge(**options).fit(*rough()).kernel.name == "gaussian"


def test_a_bandwidth_that_is_set_later_is_for_the_chosen_kernel():
    model = KernelRidge().fit(*rough())
    model.bandwidth = 2 * model.bandwidth
    assert model.retune().kernel.name == "laplace"


@pytest.mark.parametrize(
    ("fit", "most"), [(lambda x, y: KernelRidge().fit(x, y), 0.0045), (tk.auto_fit, 0.011)]
)
def test_a_weekly_cycle_in_three_years_of_days(fit, most):
    t = torch.arange(1095, dtype=torch.float64)
    truth = 10 * (math.tau * t / 365).sin() + (math.tau * t / 7).sin()
    assert (fit(t, truth + 0.1 * torch.randn(1095)).predict(t) - truth).square().mean() < most


@pytest.mark.parametrize("seed", range(2))
def test_a_fast_wave_in_a_tenth_of_the_range(seed):
    def truth(x):
        return np.sin(12 * x) + np.sin(1000 * x) * (x > 0.9)

    random = np.random.default_rng(seed)
    x, query = random.random(3000), random.random(3000)
    model = KernelRidge().fit(x, truth(x) + random.normal(0, 0.1, 3000))
    assert np.mean((model.predict(query).numpy() - truth(query)) ** 2) < 0.0035


def test_many_rows_of_full_rank_are_tuned_on_patches_alone(monkeypatch):
    monkeypatch.setattr(ridge_tuning, "DENSE_ROWS", 300)
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 2000, 2000, 4000))
    monkeypatch.setattr(ridge_tuning.Tuner, "_scores", None)
    x = torch.randn(1500, 12, dtype=torch.float64)
    labels = (x[:, 0] * x[:, 1] > 0).long() + (x[:, 2] > 0)
    model = KernelRidgeDiscriminant().fit(x[:900], labels[:900])
    fixed = (KernelRidgeDiscriminant(bandwidth=h, penalty=0.3).fit(x[:900], labels[:900]) for h in (2, 3, 5))
    errors = [m.errors(m(x[900:]), m.encode(labels[900:])).mean() for m in (model, *fixed)]
    assert errors[0] < 1.03 * min(errors[1:])


def test_targets_without_noise_get_a_penalty_that_conjugate_gradients_can_reach(monkeypatch):
    monkeypatch.setattr(ridge_tuning, "DENSE_ROWS", 300)
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 200, 2000, 4000))
    x = torch.rand(1700, 5, dtype=torch.float64)
    y = (4 * x).sin().prod(1)
    model = KernelRidge(max_rank=200, max_iterations=300).fit(x[:1500], y[:1500])
    assert model.report.solver == "cg"
    assert (model.predict(x[1500:]) - y[1500:]).square().mean() < 0.02 * y.var()


@pytest.mark.gpu
def test_on_cuda():
    x, y = sample(6000, 6, 1, noise=0.2)
    here, there = (tk.auto_fit(x[:5000].to(d), y[:5000].to(d)) for d in ("cpu", "cuda"))
    errors = [(m.predict(x[5000:]).cpu() - y[5000:]).square().mean().item() for m in (here, there)]
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
    assert KernelRidge().fit(x.cuda(), y.cuda()).log_marginal_likelihood().is_cuda
