import pytest
import torch

from tests.ridge import dense
from tests.ridge.dense import close, problem_of, sample
from torchkreg import KernelRidge
from torchkreg.core.errors import ConvergenceError
from torchkreg.solvers import KernelOperator, Problem, choice, cholesky, memory, preconditioner
from torchkreg.solvers.averaged import parts_of
from torchkreg.solvers.conjugate_gradients import folds
from torchkreg.solvers.exact import Exact
from torchkreg.solvers.patches import patches_with_neighbours
from torchkreg.solvers.pivoting import pivoted_cholesky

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


@pytest.fixture
def patched(monkeypatch):
    """How many systems each sparse factor was made for."""
    calls, original = [], preconditioner.Vecchia

    def spy(operator, factor, roots, size):
        calls.append(len(roots))
        return original(operator, factor, roots, size)

    monkeypatch.setattr(preconditioner, "Vecchia", spy)
    return calls


def operator_of(x, bandwidth, kernel="gaussian"):
    return KernelOperator(x, x.new_tensor(bandwidth), KernelRidge(bandwidth=1, kernel=kernel).kernel)


@pytest.mark.parametrize("n", [1, 7, 8, 203])
def test_patches_cover_the_rows_and_their_neighbours_are_the_nearest_earlier_rows(n):
    x = torch.randn(n, 3, dtype=torch.float64) + 1e6
    columns = patches_with_neighbours(x, 8, 20)
    near, own = ([row[row < n] for row in part] for part in columns.split([20, 8], 1))
    assert torch.cat(own).sort().values.equal(torch.arange(n))
    assert len(near[0]) == 0
    for k in range(1, len(own)):
        earlier = torch.cat(own[:k])
        gaps = (x[earlier, None] - x[own[k]]).norm(dim=2).amin(1)
        assert set(near[k].tolist()) == set(earlier[gaps.argsort()[:20]].tolist())


def test_the_preconditioner_is_the_inverse_when_all_earlier_rows_are_neighbours():
    x, roots = sample(75, 3)[0], torch.stack([some_weights(75), some_weights(75).flip(0)])
    operator, vectors = operator_of(x, 2, "laplace"), torch.randn(2, 75, 3, dtype=torch.float64)
    factor = pivoted_cholesky(operator, torch.ones_like(roots[0]), 0, 9)
    got = preconditioner.Preconditioner(operator, factor, roots, roots.new_ones(1), 20)(vectors)
    systems = torch.eye(75) + roots[..., None] * dense.gram(x, x, 2, "laplace") * roots[:, None]
    close(got, torch.linalg.solve(systems, vectors), 1e-5)


def test_a_factor_goes_on_from_one_that_is_begun():
    x = sample(200, 5)[0]
    operator, weights = operator_of(x, 2), torch.ones_like(x[:, 0])
    begun = pivoted_cholesky(operator, weights, 0, 20)
    factor = pivoted_cholesky(operator, weights, 0, 50, begun=begun)
    assert factor.rows[:20].equal(begun.rows)
    assert len(factor.pivots.unique()) == 50
    remainder = dense.gram(x, x, 2) - factor.rows.mT @ factor.rows
    close(remainder.diagonal(), factor.remainder)
    close(remainder[factor.pivots], torch.zeros(50, 200))


@pytest.mark.parametrize(
    ("kernel", "width", "penalty", "most"),
    [("laplace", 2, 1e-3, 20), ("matern32", 2, 1e-7, 25), ("matern52", 8, 1e-4, 50)],
)
def test_patches_make_full_rank_converge_in_few_passes(patched, kernel, width, penalty, most):
    (x, y), weights = sample(1500, width), some_weights(1500)
    model = KernelRidge(bandwidth=2, penalty=penalty, kernel=kernel, solver="cg")
    model.fit(x, y, sample_weight=weights)
    assert patched == [1]
    assert model.report.iterations <= most
    close(model.predict(x[:99]), dense.predict(x[:99], x, y, 2, penalty, weights, kernel=kernel), 1e-4)


def test_patches_serve_the_folds_and_the_path(patched):
    (x, y), weights = sample(500, 3), torch.rand(500, dtype=torch.float64) + 0.1
    model = KernelRidge(bandwidth=2, penalty=1e-3, kernel="laplace", solver="cg")
    problem = problem_of(model.fit(x, y, sample_weight=weights))
    expected = dense.refitted(x, y, 2, 1e-3, weights, folds(problem, 10), kernel="laplace")
    close(model.leave_one_out(), expected, 1e-4)
    path, held = model.path([1e-3, 1e-2]), folds(problem, 5) == 0
    assert patched == [1, 10, 1]
    for loss, penalty in zip(path.leave_one_out, [1e-3, 1e-2], strict=True):
        fitted = dense.predict(x[held], x[~held], y[~held], 2, penalty, weights[~held], kernel="laplace")
        close(loss, weights[held] @ (fitted - y[held]).square().sum(1) / weights[held].sum(), 1e-5)


@pytest.mark.parametrize(("width", "penalty"), [(2, 30), (24, 0.1)])
def test_no_patches_are_made_for_a_remainder_that_is_weak_or_not_local(patched, width, penalty):
    KernelRidge(bandwidth=width**0.5, penalty=penalty, solver="cg").fit(*sample(2000, width))
    assert not patched


def averaged_alpha(x, y, weights, parts, penalty):
    """Without an intercept, for rows that may have no weight."""
    alpha, copies = torch.zeros_like(y), parts.flatten().bincount()
    for rows in parts:
        share = (weights / copies)[rows, None]
        system = (
            share * dense.gram(x[rows], x[rows], 2) + penalty / len(parts) * torch.eye(len(rows)).double()
        )
        alpha[rows] += torch.linalg.solve(system, share * y[rows]) / len(parts)
    return alpha


def test_the_averaged_solver_is_the_mean_of_fits_to_parts(monkeypatch):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(10, 20, 30, 100))
    (x, y), weights = sample(250, 5), torch.rand(250, dtype=torch.float64) + 0.1
    model = KernelRidge(bandwidth=2, penalty=0.01, intercept=False, max_rank=20)
    problem = problem_of(model.fit(x, y, sample_weight=weights))
    parts, fold, kernel = parts_of(problem), folds(problem, 10), dense.gram(x, x, 2)
    assert (model.report.solver, model.report.rank, parts.shape) == ("averaged", 100, (3, 100))
    assert parts.unique().equal(torch.arange(250))
    close(model.predict(x), kernel @ averaged_alpha(x, y, weights, parts, 0.01), 1e-4)
    close(model.equivalent_weights(x[:5]) @ y, model.predict(x[:5]), 1e-4)
    left_out = model.leave_one_out()
    for k in range(10):
        alpha = averaged_alpha(x, y, weights * (fold != k), parts, 0.01)
        close(left_out[fold == k], kernel[fold == k] @ alpha, 1e-4)
    assert model.path([0.01, 0.1]).leave_one_out.isfinite().all()


def test_one_row_past_conjugate_gradients_changes_little(monkeypatch):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(10, 20, 30, 400))
    (x, y), query = sample(401, 5), torch.randn(200, 5, dtype=torch.float64)
    model = KernelRidge(bandwidth=2, penalty=0.1, max_rank=30).fit(x, y)
    assert model.report.solver == "averaged"
    assert (model.predict(query) - dense.predict(query, x, y, 2, 0.1)).abs().mean() < 0.01


def test_leave_one_out_after_an_exact_solve_reuses_its_factor(monkeypatch):
    (x, y), made, original = sample(250, 5, 12), [], cholesky._upper_factor
    monkeypatch.setattr(cholesky, "_upper_factor", lambda *args: made.append(1) or original(*args))
    solver = Exact(Problem(operator_of(x, 2), y, torch.ones_like(x[:, 0])), 0.1)
    first = solver.solve().coefficients
    close(solver.left_out(x.new_tensor(0.1)), dense.refitted(x, y, 2, 0.1))
    assert solver.solve().coefficients.equal(first)
    assert len(made) == 1
    close(solver.left_out(x.new_tensor(0.5)), dense.refitted(x, y, 2, 0.5))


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
        (900, 1, "nystrom"),
        (900, 9, "averaged"),
    ],
)
def test_the_choice_follows_size_and_measured_rank(monkeypatch, n, width, expected):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 300, 500, 800))
    model = KernelRidge(bandwidth=1, penalty=0.1, max_rank=100).fit(*sample(n, width))
    assert model.report.solver == expected


@pytest.mark.parametrize(
    ("width", "targets", "matrices", "expected"),
    [(9, 1, 99, "cg"), (200, 1, 5, "exact"), (9, 200, 5, "exact"), (200, 200, 3, "cg")],
)
def test_many_columns_favour_the_exact_solver_while_it_fits(monkeypatch, width, targets, matrices, expected):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(100, 300, 500, 800))
    monkeypatch.setattr(memory, "capacity", lambda device: matrices * 8 * 400**2)
    model = KernelRidge(bandwidth=width**0.5 / 2, penalty=0.1).fit(*sample(400, width, targets))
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
def test_patches_on_cuda(patched):
    x, y = sample(1500, 3)
    model = KernelRidge(bandwidth=2, penalty=1e-3, kernel="laplace", solver="cg").fit(x.cuda(), y.cuda())
    close(model.predict(x[:99].cuda()).cpu(), dense.predict(x[:99], x, y, 2, 1e-3, kernel="laplace"), 1e-4)
    assert model.leave_one_out().isfinite().all()
    assert patched == [1, 10]


@pytest.mark.gpu
@each_solver
def test_cuda_agrees_with_the_cpu(solver):
    x, y = sample(2000)
    cpu, gpu = (KernelRidge(solver=solver).fit(x.to(device), y.to(device)) for device in ("cpu", "cuda"))
    close(gpu.predict(x[:99].cuda()).cpu(), cpu.predict(x[:99]), 1e-2)
    assert gpu.path([0.1]).gcv.is_cuda
    gpu.leave_one_out_loss().backward()
    assert gpu.log_penalty.grad.isfinite()
