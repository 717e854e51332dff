"""Every way into a layer takes the same data, and refuses the same."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchkreg as tk
from torchkreg.embeddings import InvalidInputError, LonLat
from torchkreg.tuning.ridge import Tuner

each_layer = pytest.mark.parametrize("layer", [tk.ExtrinsicSmoother, tk.KernelRidge])


def given(layer, *arguments, **options):
    return layer(
        *arguments, bandwidth=0.5, **options, **({} if layer is tk.ExtrinsicSmoother else {"penalty": 0.1})
    )


@each_layer
def test_columns_are_matched_by_name_in_frames_and_their_rows(layer):
    frame = pd.DataFrame(np.random.default_rng(0).random((30, 2)), columns=["a", "b"])
    model, swapped = given(layer).fit(frame, frame.a), frame[["b", "a"]]
    expected = model.predict(frame)
    torch.testing.assert_close(model.predict(swapped.iloc[3]), expected[3])
    torch.testing.assert_close(model.predict(swapped.assign(note="text").iloc[3]), expected[3])
    torch.testing.assert_close(model(swapped, frame, frame.a), expected)
    torch.testing.assert_close(
        *(tk.diagnostics.distance_to_support(model, q + 1) for q in (swapped.iloc[3], frame.iloc[3]))
    )
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.predict(pd.Series({"a": 1.0, "c": 2.0}))


def test_a_series_is_many_queries_for_a_model_of_one_column():
    frame = pd.DataFrame({"a": [0.0, 1, 2]}, index=["a", "b", "c"])
    model = given(tk.ExtrinsicSmoother).fit(frame, frame.a)
    assert model.predict(frame.a).equal(model.predict(frame))


@each_layer
def test_the_caller_can_say_which_dimensions_are_batches(layer):
    model, (query, x, y) = given(layer), torch.randn(3, 30, 8, 2).double()
    episodes = torch.stack([model(*episode) for episode in zip(query, x, y, strict=True)])
    torch.testing.assert_close(model(query, x, y), episodes)
    torch.testing.assert_close(model(query, x, y, batch_dims=1), episodes)
    torch.testing.assert_close(model(query, x, y, batch_dims=0), given(layer).fit(x, y).predict(query))
    scalars = model(query[..., :1], x[..., 0], y[..., 0], batch_dims=1)
    torch.testing.assert_close(scalars, model(query[..., :1], x[..., :1], y[..., 0]))
    with pytest.raises(ValueError, match="same rows"):
        model(query, x, y[:, :5], batch_dims=1)


@pytest.mark.parametrize("n", [20, 100])
@pytest.mark.parametrize("degree", [0, 1])
def test_constant_targets(n, degree):
    for _ in range(60):
        x, constant = torch.rand(n, dtype=torch.float64), 10 * torch.randn(()).item()
        model = tk.ExtrinsicSmoother(degree=degree).fit(x, torch.full_like(x, constant) + 0.1)
        torch.testing.assert_close(model.predict(x), torch.full_like(x, constant) + 0.1)


@pytest.mark.parametrize(
    ("classes", "width", "noise"), [(2, 2, 0.5), (20, 2, 0.15), (10, 10, 1), (30, 64, 1.5)]
)
@pytest.mark.parametrize("options", [{}, {"bandwidth": 8.0, "penalty": 1e-3}])
def test_one_row_in_each_class(classes, width, noise, options):
    x, truth = torch.randn(classes, width), torch.randint(classes, (2000,))
    query = x[truth] + noise * torch.randn(2000, width)
    model = tk.KernelRidgeDiscriminant(**options).fit(x, torch.arange(classes))
    labels, probabilities = model.predict(query), model.predict_proba(query)
    assert probabilities.argmax(1).equal(labels)
    assert probabilities.amax(1).mean() > 1.2 / classes
    if not options:
        assert (labels == truth).sum() > 0.93 * (torch.cdist(query, x).argmin(1) == truth).sum()


def test_classes_of_one_row_do_not_spoil_the_tuning_of_the_others():
    x, y, _ = tk.datasets.two_class_mixture(60)
    rare = 8 + torch.arange(40.0).double()[:, None].expand(40, 2)
    model = tk.KernelRidgeDiscriminant().fit(torch.cat([x, rare]), torch.cat([y, 2 + torch.arange(40)]))
    assert (model.predict(x) == y).double().mean() > 0.75


def test_the_likeliest_class_is_the_predicted_one_when_the_surface_says_nearly_nothing():
    x, y = torch.randn(90, 2), torch.arange(90) % 3
    model = tk.KernelRidgeDiscriminant(bandwidth=1, penalty=1e5).fit(x, y)
    assert model.predict_proba(x).argmax(1).equal(model.predict(x))


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "exact"},
        {"solver": "low_rank", "max_rank": 10**5},
        {"solver": "nystrom", "max_rank": 10**5},
    ],
)
def test_what_cannot_fit_is_refused_before_any_tuning(options, monkeypatch):
    monkeypatch.setattr(Tuner, "run", lambda *_: pytest.fail("it tuned"))
    with pytest.raises(MemoryError, match="GB"):
        tk.KernelRidge(**options).fit(torch.randn(400_000, 2), torch.randn(400_000))


@each_layer
def test_errors_number_rows_as_the_user_does_beside_absent_ones(layer):
    x, y, weights = 50 * torch.rand(20, 2), torch.randn(20), torch.arange(20) > 4
    x[:2], x[9, 1] = torch.nan, 135
    with pytest.raises(InvalidInputError, match="row 9"):
        layer(LonLat()).fit(x, y, sample_weight=weights)
    y[5] = torch.inf
    with pytest.raises(ValueError, match="y has a NaN or infinite value in row 5"):
        layer().fit(x, y, sample_weight=weights)


@each_layer
def test_an_absent_row_is_predicted_if_it_can_be_embedded(layer):
    x, y, weights = 50 * torch.rand(20, 2).double(), torch.randn(20), torch.arange(20) > 2
    x[0], x[1, 1], y[:3] = torch.nan, 135, torch.nan
    model = given(layer, LonLat()).fit(x, y, sample_weight=weights)
    left_out = model.leave_one_out()
    assert left_out[:2].isnan().all()
    torch.testing.assert_close(left_out[2], model.predict(x[2]))
    assert (tk.diagnostics.heaviest(model, x[7], 1).rows, len(left_out)) == (
        tk.diagnostics.heaviest(given(layer, LonLat()).fit(x[3:], y[3:]), x[7], 1).rows + 3,
        20,
    )


@pytest.mark.parametrize("junk", [None, "other", float("nan")])
def test_the_label_of_an_absent_row_makes_no_class(junk):
    x, y = torch.randn(21, 2), ["a", "b"] * 10
    model = tk.KernelRidgeDiscriminant(class_weight="balanced").fit(
        x, [junk, *y], sample_weight=[0] + [1] * 20
    )
    assert model.classes.tolist() == ["a", "b"]
    torch.testing.assert_close(
        model.predict_proba(x),
        tk.KernelRidgeDiscriminant(class_weight="balanced").fit(x[1:], y).predict_proba(x),
    )


def test_an_absent_row_stays_out_of_batch_statistics():
    model, x, y = given(tk.ExtrinsicSmoother, nn.BatchNorm1d(2)), torch.randn(20, 2), torch.randn(20)
    x[0] = 1e20
    assert model(x[1:], x, y, sample_weight=torch.arange(20) > 0).allclose(
        model(x[1:], x[1:], y[1:]), atol=1e-6
    )


def test_masked_groups_and_mismatched_errors_are_refused():
    x, model = np.arange(6.0), tk.ExtrinsicSmoother()
    with pytest.raises(ValueError, match="groups has a missing value in row 2"):
        model.fit(x, x, groups=np.ma.masked_equal([0, 1, -9, 0, 1, 2], -9))
    with pytest.raises(ValueError, match=r"predictions has shape \(6, 1\)"):
        model.errors(x[:, None], x)


@pytest.mark.parametrize(
    ("space", "point"),
    [(tk.manifolds.PoincareBall(), [0.9999, 0]), (tk.manifolds.Lorentz(), [1e4, 6e3, 8e3])],
)
def test_float32_targets_far_out_in_hyperbolic_space(space, point):
    x, y = torch.arange(5.0), torch.tensor(point).expand(5, -1)
    model = tk.ExtrinsicSmoother(bandwidth=1, output=space).fit(x, y)
    assert model.errors(model.predict(x), y).max() < 1e-8
