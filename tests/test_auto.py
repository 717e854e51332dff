"""`auto_fit`: which layer and embedding its arguments lead to."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchkreg as tk
from tests.tables import sales
from torchkreg.embeddings import LonLat, Scale, Table

LABELS = {
    "text": lambda high: np.where(high, "high", "low").tolist(),
    "booleans": lambda high: high,
    "tensor": torch.from_numpy,
    "nullable": lambda high: pd.Series(high, dtype="boolean"),
    "categorical": lambda high: pd.Series(3 * high, dtype="category"),
    "frame": lambda high: pd.DataFrame({"y": pd.Categorical(3 * high)}),
}


def test_a_frame_gives_an_ordinary_layer():
    (x, y), (new, truth) = sales(150), sales(50, seed=1)
    model = tk.auto_fit(x, y)
    assert (type(model), type(model.embedding)) == (tk.KernelRidge, Table)
    assert np.median(abs(model.predict(new).numpy() - truth)) < 0.2
    fresh = tk.KernelRidge(Table())
    fresh.load_state_dict(model.state_dict())
    assert fresh.predict(new).equal(model.predict(new))
    _, lower, upper = tk.Conformal(model).interval(new)
    assert ((lower.numpy() < truth) & (truth < upper.numpy())).mean() > 0.75


@pytest.mark.parametrize("form", LABELS.values(), ids=LABELS)
def test_text_booleans_and_categoricals_are_labels(form):
    x, y = sales(40)
    model = tk.auto_fit(x, labels := form(y > 5))
    assert type(model) is tk.KernelRidgeDiscriminant
    assert (np.asarray(model.predict(x)) == np.asarray(labels).ravel()).mean() > 0.8


def test_classify_overrides_the_kind_of_the_targets():
    x, y = sales(40)
    assert type(tk.auto_fit(x, 1 * (y > 5))) is tk.KernelRidge
    assert type(tk.auto_fit(x, 1 * (y > 5), classify=True)) is tk.KernelRidgeDiscriminant
    assert type(tk.auto_fit(x, y > 5, classify=False)) is tk.KernelRidge


def test_embeddings_and_outputs():
    x, y, _ = tk.datasets.sphere_regression(60)
    model = tk.auto_fit(x, LonLat()(x), embedding={(0, 1): LonLat()}, output=tk.manifolds.Sphere())
    assert [group.kind for group in model.embedding.columns.groups] == ["manifold"]
    torch.testing.assert_close(model.predict(x).norm(dim=1), torch.ones_like(y))
    for module in (LonLat(), nn.Sequential(LonLat(), Scale(3))):
        assert tk.auto_fit(x, y, embedding=module).embedding is module


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (lambda y: y, {"classify": "yes"}, "classify must be one of"),
        (lambda y: y, {"embedding": "Table"}, "embedding must be an nn.Module"),
        (lambda y: y, {"embedding": {"place": LonLat()}}, "no column 'place'"),
        (lambda y: y > 5, {"output": tk.manifolds.Sphere()}, "lie on no output manifold"),
        (lambda y: y.astype(str), {}, "too many to be classes"),
        (lambda y: ["?", *y[1:]], {}, r"array of numbers.*'\?'"),
        (lambda y: [None, *y[1:]], {}, "y has a NaN or infinite value in row 0"),
        (lambda y: "price", {}, "y must be"),
        (lambda y: y[:9], {}, "same rows"),
    ],
)
def test_faults_are_named(targets, options, message):
    x, y = sales(40)
    with pytest.raises((ValueError, TypeError), match=message):
        tk.auto_fit(x, targets(y), **options)
