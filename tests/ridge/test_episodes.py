import pytest
import torch

from tests.ridge import dense
from tests.ridge.dense import close, sample
from torchkreg import KernelRidge, KernelRidgeDiscriminant
from torchkreg.solvers import choice

each_intercept = pytest.mark.parametrize("intercept", [True, False])


def episodes(batch=3, n=12, m=5):
    return [torch.randn(batch, *shape, dtype=torch.float64) for shape in ((m, 4), (n, 4), (n, 2))]


def without_own_group(query, x, y, weights, groups, query_groups, intercept=True):
    parts = [
        dense.predict(
            row[None], x[groups != own], y[groups != own], 2, 0.1, weights[groups != own], intercept
        )
        for row, own in zip(query, query_groups, strict=True)
    ]
    return torch.cat(parts)


@each_intercept
def test_a_batch_of_episodes(intercept):
    (query, x, y), weights = episodes(), torch.rand(3, 12, dtype=torch.float64)
    weights[:, 2], y[:, 2] = 0, 1e6
    model = KernelRidge(bandwidth=2, penalty=0.1, intercept=intercept)
    expected = [dense.predict(query[k], x[k], y[k], 2, 0.1, weights[k], intercept) for k in range(3)]
    close(model(query, x, y, sample_weight=weights), torch.stack(expected))
    assert not model.is_fitted


@each_intercept
@pytest.mark.parametrize("validate", [True, False])
def test_no_query_sees_its_own_group(intercept, validate):
    (query, x, y), weights = episodes(), torch.rand(3, 12, dtype=torch.float64)
    weights[:, 2] = 0
    groups, query_groups = torch.randint(4, (3, 12)), torch.randint(6, (3, 5))
    model = KernelRidge(bandwidth=2, penalty=0.1, intercept=intercept)
    model.validate = validate
    got = model(query, x, y, sample_weight=weights, groups=groups, query_groups=query_groups)
    for k in range(3):
        close(
            got[k], without_own_group(query[k], x[k], y[k], weights[k], groups[k], query_groups[k], intercept)
        )


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "matern32"])
@pytest.mark.parametrize("gap", [0, 1e6])
def test_far_apart_clusters_and_queries_shared_by_the_episodes(kernel, gap):
    query, x, y = episodes()
    query, x[:, 6:] = query[0] + gap, x[:, 6:] + gap
    expected = [dense.predict(query, x[k], y[k], 2, 0.1, kernel=kernel) for k in range(3)]
    close(KernelRidge(bandwidth=2, penalty=0.1, kernel=kernel)(query, x, y), torch.stack(expected))


def test_a_query_whose_group_is_the_whole_support():
    query, x, y = (t[0] for t in episodes(m=2))
    model, groups = KernelRidge(bandwidth=2, penalty=0.1), {"groups": [7] * 12, "query_groups": [1, 7]}
    with pytest.raises(ValueError, match="row 1 has no support left"):
        model(query, x, y, **groups)
    model.validate = False
    got = model(query, x, y, **groups)
    close(got[:1], dense.predict(query[:1], x, y, 2, 0.1))
    assert got[1].isnan().all()


def test_stored_rows_are_left_out_by_their_index():
    x, y = sample(30)
    model = KernelRidge(bandwidth=2, penalty=0.1).fit(x, y)
    close(model(x[5:9], query_groups=torch.arange(5, 9)), model.leave_one_out()[5:9])


def test_a_passed_support_too_large_to_invert(monkeypatch):
    monkeypatch.setitem(choice.SIZES, "cpu", choice.Sizes(2, 4, 6, 100))
    query, x, y = (t[0].requires_grad_() for t in episodes())
    model, groups, own = KernelRidge(bandwidth=2, penalty=0.1), torch.arange(12) % 3, torch.arange(5)
    got = model(query, x, y, groups=groups, query_groups=own)
    expected = without_own_group(query, x, y, torch.ones(12), groups, own)
    close(got, expected, 1e-4)
    close(*(torch.autograd.grad(f.square().sum(), x)[0] for f in (got, expected)), 1e-3)
    close(model(query, x, y), dense.predict(query, x, y, 2, 0.1), 1e-4)


@pytest.mark.parametrize("grouped", [False, True])
def test_derivatives_in_everything(grouped):
    model = KernelRidge(bandwidth=2, penalty=0.1)
    groups = {"groups": torch.arange(5).expand(2, 5) // 2, "query_groups": torch.tensor([[0, 9], [1, 2]])}

    def call(query, x, y, weights, log_bandwidth, log_penalty):
        parameters = {"log_bandwidth": log_bandwidth, "log_penalty": log_penalty}
        options = {"sample_weight": weights, **(groups if grouped else {})}
        return torch.func.functional_call(model, parameters, (query, x, y), options)

    rest = 0.5 + torch.rand(2, 5), torch.tensor(0.5), torch.tensor(-1.0)
    inputs = [t.double().requires_grad_() for t in (*episodes(2, 5, 2), *rest)]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_vmap_and_compile():
    model, (query, x, y) = KernelRidge(bandwidth=2, penalty=0.1), episodes()
    expected = model(query, x.requires_grad_(), y)
    close(torch.func.vmap(model)(query, x, y), expected)
    got = torch.compile(model, backend="aot_eager", fullgraph=True)(query, x, y)
    close(got, expected)
    close(*(torch.autograd.grad(f.square().sum(), x)[0] for f in (got, expected)))


def unvalidated_step(device):
    model = KernelRidgeDiscriminant(bandwidth=2, penalty=0.1, classes=[0, 1, 2], class_weight="balanced")
    model.to(device).validate = False
    x, ids = torch.randn(300, 32, device=device, requires_grad=True), torch.arange(300, device=device)
    return lambda: model(x[:64], x, ids % 3, groups=ids // 2, query_groups=ids[:64] // 2).sum().backward()


def test_an_unvalidated_step_reads_no_value(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    # A meta tensor has no values, so reading one, which would make a GPU wait, is an error.
    assert unvalidated_step("meta")() is None


@pytest.mark.gpu
def test_an_unvalidated_step_never_waits_for_the_gpu():
    step = unvalidated_step("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert step() is None
    finally:
        torch.cuda.set_sync_debug_mode("default")
