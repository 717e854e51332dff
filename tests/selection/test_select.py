import math

import geoopt
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchkreg as tk
from torchkreg import KernelRidge, KernelRidgeDiscriminant, select_embedding
from torchkreg.embeddings import Angles, InvalidInputError, LonLat, Scale

X, Y, _ = tk.datasets.sphere_regression(200)
HELD = tk.datasets.sphere_regression(150, seed=1)[:2]


def dense_errors(points, bandwidth, weights=None, groups=None):
    groups = torch.arange(len(points)) if groups is None else groups
    kernel = (-0.5 * (torch.cdist(points, points) / bandwidth).square()).exp() * (groups[:, None] != groups)
    kernel = kernel if weights is None else kernel * weights
    return (kernel @ Y / kernel.sum(1) - Y).square()


def standard_error(values):
    return values.std().item() / math.sqrt(len(values))


def test_scores_are_each_candidates_own_leave_one_out_errors():
    winner, (first, second) = select_embedding(tk.ExtrinsicSmoother(), [None, LonLat()], X, Y)
    assert (first.name, second.name) == ("LonLat()", "None")
    alone = tk.ExtrinsicSmoother(LonLat()).fit(X, Y)
    assert winner.predict(HELD[0]).equal(alone.predict(HELD[0]))
    assert second.bandwidth == tk.ExtrinsicSmoother().fit(X, Y).bandwidth
    best, other = dense_errors(LonLat()(X), first.bandwidth), dense_errors(X, second.bandwidth)
    assert first[2:] == pytest.approx((best.mean().item(), standard_error(best), 0, 0))
    assert second[2:] == pytest.approx(
        (
            other.mean().item(),
            standard_error(other),
            (other - best).mean().item(),
            standard_error(other - best),
        )
    )


def test_weights_and_groups_enter_the_score_and_its_error():
    weights, groups = torch.tensor([1.0, 3.0, 0.0, 4.0]).double().repeat(50), torch.arange(200) // 8
    model = tk.ExtrinsicSmoother(bandwidth=0.3)
    (score,) = select_embedding(model, [LonLat()], X, Y, sample_weight=weights, groups=groups)[1]
    by_group = (dense_errors(LonLat()(X), 0.3, weights, groups) * weights / 2).view(25, 8).mean(1)
    assert score[1:4] == pytest.approx((0.3, by_group.mean().item(), standard_error(by_group)))


@pytest.mark.parametrize("layer", [tk.ExtrinsicSmoother, KernelRidge])
def test_held_out_rows_decide_and_are_not_fitted(layer):
    winner, table = select_embedding(layer(), {"wrong": Angles(), "sphere": LonLat()}, X, Y, HELD)
    assert (type(winner), len(winner.support_inputs), table[0].name) == (layer, 200, "sphere")
    assert table[0].loss == pytest.approx((winner.predict(HELD[0]) - HELD[1]).square().mean())
    plain = layer().fit(X, Y).predict(HELD[0])
    assert select_embedding(layer(), [LonLat(), None], X, Y, (HELD[0], plain))[0].embedding is None


def test_a_discriminant_takes_its_own_labels():
    labels, held = (np.where(y > 0, "warm", "cold") for y in (Y, HELD[1]))
    winner, table = select_embedding(KernelRidgeDiscriminant(), [None, LonLat()], X, labels, (HELD[0], held))
    assert table[0].loss == pytest.approx((winner(HELD[0]).detach() - HELD[1].sign()).square().mean())
    assert (winner.predict(HELD[0]) == held).mean() > 0.8


def test_outputs_are_scored_on_their_manifold():
    x, y, _ = tk.datasets.holder_regression(150, "circle", output="sphere")
    winner, table = select_embedding(
        tk.ExtrinsicSmoother(output=geoopt.Sphere()), [None], x[50:], y[50:], (x[:50], y[:50])
    )
    assert table[0].loss == pytest.approx((winner.predict(x[:50]) * y[:50]).sum(1).acos().square().mean())


def test_held_out_frames_are_matched_by_column_name():
    frame, held = (pd.DataFrame(x.numpy(), columns=["lon", "lat"]) for x in (X, HELD[0]))
    tables = [
        select_embedding(tk.ExtrinsicSmoother(), [LonLat()], frame, Y, (held[order], HELD[1]))[1]
        for order in (["lon", "lat"], ["lat", "lon"])
    ]
    assert tables[0] == tables[1]


def test_the_template_and_the_candidates_stay_as_they_were():
    model = tk.ExtrinsicSmoother(Scale(2), kernel="laplace").fit(*HELD)
    before, network = model.predict(X), nn.Sequential(LonLat(), nn.BatchNorm1d(3), nn.Dropout())
    winner, _ = select_embedding(model, [network], X, Y)
    assert_close(model.predict(X), before, atol=0, rtol=0)
    assert (winner.kernel.name, network.training, network[1].num_batches_tracked) == ("laplace", True, 0)


def test_the_table_prints_and_converts():
    candidates = (
        embedding for embedding in [LonLat(), nn.Sequential(Angles(degrees=True), Scale(4)), LonLat()]
    )
    table = select_embedding(tk.ExtrinsicSmoother(), candidates, X, Y)[1]
    names = ["LonLat() [0]", "LonLat() [2]", "Angles(degrees=True) → Scale(features=4)"]
    header, *lines = str(table).splitlines()
    assert "std. error" in header
    assert all(
        line.startswith(name) and len(line) == len(header) for line, name in zip(lines, names, strict=True)
    )
    assert pd.DataFrame(table)["name"].tolist() == names


@pytest.mark.parametrize(
    ("candidates", "validation", "error", "message"),
    [
        ([], None, ValueError, "empty"),
        (LonLat(), None, TypeError, "list or dict"),
        (nn.Sequential(LonLat(), Scale(3)), None, TypeError, "list or dict"),
        ([LonLat], None, TypeError, "nn.Module or None"),
        ([None], 0.2, TypeError, "pair"),
        ([None], (HELD[0], HELD[1][:, None]), ValueError, "validation target has shape"),
        ([None], (HELD[0], HELD[1] * math.nan), ValueError, "NaN"),
        ({"mine": LonLat(radians=True)}, None, InvalidInputError, "trying the embedding mine"),
    ],
)
def test_mistakes_are_named(candidates, validation, error, message):
    with pytest.raises(error, match=message):
        select_embedding(tk.ExtrinsicSmoother(), candidates, X, Y, validation)
