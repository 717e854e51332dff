import pytest
import torch

from tests.ridge import dense
from tests.ridge.dense import close, problem_of, sample
from torchkreg import KernelRidge
from torchkreg.core.errors import ConvergenceError
from torchkreg.solvers import KernelOperator, choice, cholesky, memory
from torchkreg.solvers.conjugate_gradients import folds

ACCURACY = {"exact": 1e-10, "low_rank": 1e-7, "cg": 2e-5, "nystrom": 1e-3}
each_solver = pytest.mark.parametrize("solver", ACCURACY)
each_intercept = pytest.mark.parametrize("intercept", [True, False])


def some_weights(n):
    weights = torch.rand(n, dtype=torch.float64) * 3
    weights[::7] = 0
    return weights


@each_solver
@each_intercept
@pytest.mark.parametrize("weighted", [True, False])
def test_predictions_match_the_definition(solver, intercept, weighted):
    (x, y), query = sample(300), torch.randn(20, 2, dtype=torch.float64) / 2
    weights = some_weights(300) if weighted else None
    model = KernelRidge(bandwidth=1.5, penalty=0.03, intercept=intercept, solver=solver)
    model.fit(x, y, sample_weight=weights)
    hat = dense.hat(query, x, 1.5, 0.03, weights, intercept)
    close(model.predict(query), hat @ y, ACCURACY[solver])
    close(model.equivalent_weights(query), hat[:, model.present().places()], ACCURACY[solver])
    assert (model.report.solver, model.report.exact) == (solver, solver == "exact")


@each_solver
@pytest.mark.parametrize("kernel", ["laplace", "matern32", "matern52"])
def test_other_kernels(solver, kernel):
    (x, y), query = sample(150, 3), torch.randn(9, 3, dtype=torch.float64)
    model = KernelRidge(bandwidth=2, penalty=0.1, kernel=kernel, solver=solver).fit(x, y)
    close(model.predict(query), dense.predict(query, x, y, 2, 0.1, kernel=kernel), ACCURACY[solver])


@each_solver
@each_intercept
@pytest.mark.parametrize("grouping", ["rows", "uneven", "large"])
def test_leave_one_out_equals_refitting(solver, intercept, grouping):
    (x, y), weights = sample(70, 1), some_weights(70)
    groups = {"rows": None, "uneven": torch.randint(25, (70,)), "large": torch.arange(70) % 2}[grouping]
    model = KernelRidge(bandwidth=1.5, penalty=0.05, intercept=intercept, solver=solver)
    model.fit(x, y, sample_weight=weights, groups=groups)
    present = weights > 0
    expected = dense.refitted(x, y, 1.5, 0.05, weights, groups, intercept=intercept)
    if solver == "cg":
        fold, groups = folds(problem_of(model), 10), None if groups is None else groups[present]
        assert groups is None or all(len(fold[groups == group].unique()) == 1 for group in groups)
        assert model.report.leave_one_out == "10-fold"
        expected[present] = dense.refitted(
            x[present], y[present], 1.5, 0.05, weights[present], fold, intercept=intercept
        )
    close(model.leave_one_out(), expected, 10 * ACCURACY[solver])
    with torch.no_grad():
        close(model.leave_one_out(), expected, 10 * ACCURACY[solver])


@pytest.mark.parametrize("solver", ["exact", "low_rank", "nystrom"])
@each_intercept
@pytest.mark.parametrize("grouping", ["rows", "uneven", "large"])
def test_path_equals_refitting(solver, intercept, grouping):
    (x, y), weights, penalties = sample(70, 1), some_weights(70), [0.3, 0.01, 2.0]
    groups = {"rows": None, "uneven": torch.randint(25, (70,)), "large": torch.arange(70) % 2}[grouping]
    model = KernelRidge(bandwidth=1.5, penalty=1, intercept=intercept, solver=solver)
    path = model.fit(x, y, sample_weight=weights, groups=groups).path(penalties)
    assert (path.solver, path.exact) == (solver, solver == "exact")
    share = weights / weights.sum()
    for k, (penalty, following) in enumerate(zip(penalties, [2.0, 0.3, 3.7], strict=True)):
        hat, after = (dense.hat(x, x, 1.5, value, weights, intercept) for value in (penalty, following))
        left_out = dense.refitted(x, y, 1.5, penalty, weights, groups, intercept=intercept)
        expected = [
            share @ (left_out - y).square().sum(1),
            share @ (hat @ y - y).square().sum(1) / (1 - hat.trace() / (weights > 0).sum()) ** 2,
            hat.trace(),
            share @ ((after - hat) @ y).abs().mean(1) / (following - penalty),
        ]
        got = [path.leave_one_out[k], path.gcv[k], path.degrees_of_freedom[k], path.rate[k]]
        close(torch.stack(got), torch.stack(expected), 10 * ACCURACY[solver])


def test_the_path_of_conjugate_gradients_is_held_out_and_says_so():
    x, y = sample(400, 4, 1)
    model = KernelRidge(bandwidth=2, penalty=1, solver="cg").fit(x, y)
    path, held = model.path([0.01, 1.0]), folds(problem_of(model), 5) == 0
    assert (path.solver, path.exact) == ("cg", False)
    for k, penalty in enumerate([0.01, 1.0]):
        error = dense.predict(x[held], x[~held], y[~held], 2, penalty) - y[held]
        close(path.leave_one_out[k], error.square().mean(), 1e-5)
        assert path.degrees_of_freedom[k] == pytest.approx(dense.hat(x, x, 2, penalty).trace(), rel=0.5)


@each_solver
@each_intercept
@pytest.mark.parametrize("job", ["predict", "leave_one_out", "leave_half_out"])
def test_gradients_match_those_of_the_definition(solver, intercept, job):
    (x, y), weights, query = sample(40), some_weights(40), torch.randn(5, 2, dtype=torch.float64) / 2
    embedding = torch.nn.Linear(2, 1 if job == "leave_half_out" else 2, bias=False).double()
    model = KernelRidge(embedding, bandwidth=1.0, penalty=0.05, intercept=intercept, solver=solver)
    groups = torch.arange(40) % 2 if job == "leave_half_out" else None
    model.fit(x, y, sample_weight=weights, groups=groups).eval()
    y = model.support_targets.requires_grad_()
    leaves = [embedding.weight, model.log_bandwidth, model.log_penalty, y]
    settings = model.log_bandwidth.exp(), model.log_penalty.exp(), weights
    if job == "predict":
        got, expected = model(query), dense.predict(embedding(query), embedding(x), y, *settings, intercept)
    else:
        rows = weights > 0
        groups = folds(problem_of(model), 10) if solver == "cg" else None if groups is None else groups[rows]
        got = model.leave_one_out()[rows]
        expected = dense.refitted(
            embedding(x)[rows], y[rows], *settings[:2], weights[rows], groups, intercept=intercept
        )
    direction = torch.randn_like(got)
    for a, b in zip(*(torch.autograd.grad(f, leaves, direction) for f in (got, expected)), strict=True):
        close(a, b, 300 * ACCURACY[solver])


@pytest.mark.parametrize(
    ("penalty", "columns", "condition", "dtype"),
    [
        (0.1, 2, 2e5, torch.float32),
        (0.1, 20, 2e5, torch.float64),
        (1e-5, 2, 2e5, torch.float64),
        (1e-6, 2, 1e99, torch.float64),
    ],
)
def test_a_float32_factor_is_used_only_where_refinement_makes_it_exact(
    monkeypatch, penalty, columns, condition, dtype
):
    monkeypatch.setattr(cholesky, "ROUGH_ROWS", 1)
    monkeypatch.setattr(cholesky, "ROUGH_CONDITION", condition)
    x, y = sample(600, 3, columns)
    y[:, 0] = 0
    operator = KernelOperator(x, x.new_tensor(2), KernelRidge().kernel)
    inverse = cholesky.Cholesky(operator, x.new_full((600,), penalty))
    alpha = inverse(y)
    assert inverse.factor(inverse.rough)[0].dtype == dtype
    close(dense.gram(x, x, 2) @ alpha + penalty * alpha, y, 1e-12 / penalty)


def test_conjugate_gradients_report_the_true_residual():
    x, y = sample(900, 8, 1)
    model = KernelRidge(bandwidth=3, penalty=1e-3, solver="cg", max_rank=100, tolerance=1e-9).fit(x, y)
    alpha, offset = model.coefficients[:-1], model.coefficients[-1]
    residual = (y - offset - dense.gram(x, x, 3) @ alpha - 1e-3 * alpha).norm() / (y - y.mean()).norm()
    assert residual < 2e-9
    assert model.report.residual == pytest.approx(residual.item(), rel=0.05)
    assert model.report.rank == 100


def test_conjugate_gradients_leave_float32_when_it_cannot_keep_up():
    x, y = sample(900, 2, 1)
    model = KernelRidge(bandwidth=1, penalty=1e-7, solver="cg", max_rank=120).fit(x, y)
    close(model.predict(x[:50]), dense.predict(x[:50], x, y, 1, 1e-7), 1e-4)


def test_failing_to_converge_is_an_error_with_the_residual_and_loses_nothing():
    x, y = sample(300, 8, 1)
    model = KernelRidge(bandwidth=3, penalty=1e-4, solver="cg", max_rank=5, max_iterations=6).fit(
        x[:5], y[:5]
    )
    before = model.predict(x)
    with pytest.raises(ConvergenceError, match=r"relative residual of \d"):
        model.fit(x, y)
    assert model.predict(x).equal(before)
    with pytest.raises(ConvergenceError, match="at rank 20 the kernel's error is still"):
        KernelRidge(bandwidth=1, penalty=1, solver="low_rank", max_rank=20).fit(x, y)


@pytest.mark.parametrize("solver", ["low_rank", "nystrom"])
def test_the_reported_kernel_error_bounds_the_true_one(solver):
    x, y = sample(500, 2, 1)
    options = {"tolerance": 1e-2} if solver == "low_rank" else {"max_rank": 60}
    model = KernelRidge(bandwidth=1, penalty=0.5, solver=solver, **options).fit(x, y)
    exact = dense.predict(x, x, y, 1, 0.5)
    assert model.report.rank < 150
    assert 0 < (model.predict(x) - exact).norm() <= model.report.kernel_error * (y - exact).norm()


@pytest.mark.parametrize(
    ("solver", "options", "size"), [("exact", {}, "8,000.0"), ("low_rank", {"max_rank": 10**6}, "8,000.0")]
)
def test_a_solver_too_large_for_memory_is_refused_with_its_size(solver, options, size):
    x = torch.rand(10**6)
    with pytest.raises(MemoryError, match=f"needs {size} GB"):
        KernelRidge(bandwidth=1, penalty=1, solver=solver, **options).fit(x, x)


@pytest.mark.parametrize(
    ("n", "width", "expected"),
    [
        (50, 1, "exact"),
        (200, 1, "low_rank"),
        (200, 9, "exact"),
        (400, 9, "cg"),
        (600, 1, "nystrom"),
        (600, 9, "cg"),
        (900, 9, "nystrom"),
    ],
)
def test_the_choice_follows_size_and_measured_rank(monkeypatch, n, width, expected):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 300, 500, 800))
    model = KernelRidge(bandwidth=1, penalty=0.1, max_rank=100).fit(*sample(n, width))
    assert model.report.solver == expected


def test_the_choice_avoids_a_matrix_that_would_not_fit(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 10**7)
    assert KernelRidge(bandwidth=3, penalty=1).fit(*sample(1500, 9)).report.solver == "cg"


@each_solver
def test_duplicate_rows_act_as_weights(solver):
    x, y = sample(60)
    twice = KernelRidge(bandwidth=1, penalty=0.01, solver=solver).fit(x.repeat(2, 1), y.repeat(2, 1))
    close(twice.predict(x), dense.predict(x, x, y, 1, 0.005), ACCURACY[solver])


@each_solver
def test_constant_targets_and_coincident_points(solver):
    model = KernelRidge(bandwidth=1, penalty=1, solver=solver)
    close(model.fit(torch.randn(30), torch.full((30,), 1e9)).predict([0.0, 99]), torch.full((2,), 1e9))
    close(model.fit(torch.zeros(30), torch.arange(30.0)).predict([0.0, 99]), torch.full((2,), 14.5), 1e-5)


@pytest.mark.gpu
@each_solver
def test_cuda_agrees_with_the_cpu(solver):
    x, y = sample(2000)
    cpu, gpu = (KernelRidge(solver=solver).fit(x.to(device), y.to(device)) for device in ("cpu", "cuda"))
    close(gpu.predict(x[:99].cuda()).cpu(), cpu.predict(x[:99]), 1e-2)
    assert gpu.path([0.1]).gcv.is_cuda
    gpu.leave_one_out_loss().backward()
    assert gpu.log_penalty.grad.isfinite()
