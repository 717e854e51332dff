"""Choosing the bandwidth where inputs repeat, or rows come in groups."""

import pytest
import torch

from torchkreg import ExtrinsicSmoother
from torchkreg.reduction import Support
from torchkreg.tuning import smoother as tuning

DOSES = torch.arange(8.0, dtype=torch.float64)


def response(dose):
    return 10 * dose / (3 + dose)


@pytest.mark.parametrize(("rows", "degree", "limit"), [(40, 0, 0.1), (400, 0, 0.14), (4000, 1, 0.07)])
def test_repeated_doses_give_a_curve_and_not_a_staircase(rows, degree, limit):
    """The least leave-one-out loss gives errors of 0.19, 0.32 and 0.16."""
    x, between, errors = DOSES.repeat(rows), torch.linspace(0, 7, 141, dtype=torch.float64), []
    for seed in range(8 if rows == 40 else 1):
        torch.manual_seed(seed)
        model = ExtrinsicSmoother(degree=degree).fit(x, response(x) + 0.3 * torch.randn_like(x))
        errors.append((model.predict(between) - response(between)).square().mean().sqrt().item())
    assert sum(errors) / len(errors) < limit


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "tricube"])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_sharply_different_levels_stay_apart(kernel, noise):
    x, levels = DOSES.repeat(40), 10 * (DOSES % 2)
    model = ExtrinsicSmoother(kernel=kernel).fit(x, levels.repeat(40) + noise * torch.randn_like(x))
    assert (model.predict(DOSES) - levels).abs().max() <= noise + 1e-9


def test_a_step_between_two_pairs_of_rows_stays_sharp():
    x, levels = DOSES.repeat(2), 10.0 * (DOSES > 3)
    model = ExtrinsicSmoother().fit(x, levels.repeat(2) + 0.01 * torch.randn_like(x))
    assert (model.predict(DOSES) - levels).abs().max() < 0.1


@pytest.mark.parametrize("noise", [0, 0.3])
def test_inputs_that_no_other_group_repeats_keep_the_least_loss(noise, monkeypatch):
    monkeypatch.setattr(tuning, "_widest_as_good", None)
    for x in torch.rand(200), torch.linspace(0, 1, 200):
        ExtrinsicSmoother().fit(x, (30 * x).sin() + noise * torch.randn(200))
    x = DOSES.repeat(40)
    ExtrinsicSmoother().fit(x, response(x) + noise * torch.randn_like(x), groups=x.long())


def test_small_groups_take_no_more_pairs_than_single_rows(monkeypatch):
    """Noise calls for wide bandwidths, at which only a mesh avoids visiting every pair."""
    pairs, direct = [], Support.direct_average

    def counted(support, query, *arguments):
        pairs[-1] += len(query) * len(support.points)
        return direct(support, query, *arguments)

    monkeypatch.setattr(Support, "direct_average", counted)
    x, y = torch.rand(12_000), torch.randn(12_000)
    for groups in None, torch.randperm(12_000) // 2:
        pairs.append(0)
        ExtrinsicSmoother().fit(x, y, groups=groups)
    assert pairs[1] < 1.5 * pairs[0]
