"""What must not change a prediction, on every layer and route."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchkreg as tk
from tests.properties.cases import QUICK, SEEDS, cases, close

JUNK = st.sampled_from([float("nan"), float("inf"), 1e20, -1e200, 0.0])


def with_absent_rows(x, y, junk):
    """Five rows of `junk` at random places, and the weights that make them absent."""
    weights = torch.cat([1 + x[:, 0], x.new_zeros(5)])
    extra = torch.full_like(y[:5], junk if y.is_floating_point() else 99)
    order = torch.randperm(len(weights))
    order[order < len(x)] = torch.arange(len(x))
    return torch.cat([x, torch.full_like(x[:5], junk)])[order], torch.cat([y, extra])[order], weights[order]


@settings(QUICK, max_examples=60)
@given(cases(), SEEDS, JUNK, st.booleans(), st.booleans())
def test_rows_of_weight_0_are_absent_from_a_fit(case, seed, junk, tuned, grouped):
    x, y = case.data(seed)
    more_x, more_y, weights = with_absent_rows(x, y, junk)
    groups, present = torch.arange(35) // 2 if grouped else None, weights > 0
    padded = case.make(tuned).fit(more_x, more_y, sample_weight=weights, groups=groups)
    plain = case.make(tuned).fit(
        x, y, sample_weight=weights[present], groups=groups[present] if grouped else None
    )
    region = "classes" if case.targets == "labels" else "ball"
    for answer in (
        lambda model: model(x + 0.1),
        lambda model: model.leave_one_out_loss(),
        lambda model: getattr(tk.Conformal(model), region)(x, 0.7),
        lambda model: tk.diagnostics.effective_sample_size(model, x),
        lambda model: tk.diagnostics.distance_to_support(model, x + 0.1),
    ):
        close(answer(padded), answer(plain), 1e-9)


@settings(QUICK, max_examples=60)
@given(cases(), SEEDS, JUNK, st.booleans(), st.booleans())
def test_rows_of_weight_0_are_absent_from_a_call_and_its_gradient(case, seed, junk, batched, validate):
    x, y = case.data(seed)
    more_x, more_y, weights = with_absent_rows(x, y, junk)
    model, results = case.make(embedding=tk.embeddings.Scale(2).double()), []
    model.validate = validate
    for support in (more_x, more_y, weights), (x, y, weights[weights > 0]):
        inputs, targets, masses = (part.expand(2, *part.shape) if batched else part for part in support)
        outputs = model(x + 0.1, inputs, targets, sample_weight=masses)
        results.append((outputs, torch.autograd.grad(outputs.sin().sum(), list(model.parameters()))))
    close(*results)


@settings(QUICK, max_examples=20)
@given(SEEDS, JUNK, st.sampled_from([None, "torch", "numba"]), st.booleans())
def test_rows_of_weight_0_are_absent_from_the_reduction(seed, junk, loop, validate):
    torch.manual_seed(seed)
    x, y = torch.randn(2, 30, 2, dtype=torch.float64)
    more_x, more_y, weights = with_absent_rows(x.abs(), y, junk)
    got = tk.functional.kernel_average(x, more_x, more_y, weights=weights, loop=loop, validate=validate)
    close(got, tk.functional.kernel_average(x, x.abs(), y, weights=weights[weights > 0]), 1e-10)


@settings(QUICK, max_examples=40)
@given(cases(), SEEDS, st.integers(2, 3))
def test_copies_are_no_evidence(case, seed, times):
    x, y = case.data(seed)
    rows = torch.arange(30).repeat(times)
    copied = case.make(tuned=True).fit(x[rows], y[rows])
    weighted = case.make(tuned=True).fit(x, y, sample_weight=torch.full((30,), times))
    close(copied.bandwidth, weighted.bandwidth, 1e-9)
    close(copied.leave_one_out(), weighted.leave_one_out()[rows])


@settings(QUICK, max_examples=60)
@given(
    cases(),
    SEEDS,
    st.sampled_from([101325.0, -3e11, 1e30]),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([2, 9]),
)
def test_a_constant_input_column_changes_nothing(case, seed, offset, dtype, width):
    x, y = case.data(seed, width=width)
    x, y = x.to(dtype), y.to(dtype) if y.is_floating_point() else y
    results = []
    for value in (0.0, offset):
        inputs, query = (torch.nn.functional.pad(part, (1, 0), value=value) for part in (x, x + 0.1))
        results.append((case.make(tuned=True).fit(inputs, y)(query), case.make()(query, inputs, y)))
    close(*results, 1e-3 if dtype == torch.float32 else 1e-5)


@settings(QUICK, max_examples=40)
@given(cases("vectors"), SEEDS, st.sampled_from([0, 1e9, 1e30]), st.sampled_from([0, 1e-12, 1e12]))
def test_one_target_column_does_not_affect_another(case, seed, offset, size):
    x, y = case.data(seed)
    changed = torch.stack([y[:, 0], offset + size * y[:, 1]], 1)
    results = []
    for targets in (y, changed):
        model, query = case.make().fit(x, targets), (x + 0.1).requires_grad_()
        first = model(query)[:, 0]
        results.append((first, torch.autograd.grad(first.sum(), query), model.leave_one_out()[:, 0]))
    close(*results)


@settings(QUICK, max_examples=40)
@given(cases(), SEEDS)
def test_a_passed_support_in_any_order_is_a_stored_one(case, seed):
    (x, y), order, weights = case.data(seed), torch.randperm(30), 0.1 + torch.rand(30)
    passed = case.make()(x + 0.1, x[order], y[order], sample_weight=weights[order])
    close(case.make().fit(x, y, sample_weight=weights)(x + 0.1), passed, 1e-4)
