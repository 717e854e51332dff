"""What the layer accepts, refuses, stores and loads."""

import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from tests import reference
from torchkreg import ExtrinsicSmoother, KernelRidge, embeddings, functional, manifolds

X, Y = np.arange(10.0).reshape(5, 2), np.arange(5.0)


def spoiled(array, row, value=np.nan):
    array = array.copy()
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": spoiled(X, 3)}, "x has a NaN or infinite value in row 3"),
        ({"y": spoiled(Y, 1, np.inf)}, "y has a NaN or infinite value in row 1"),
        ({"x": X[:0], "y": Y[:0]}, "x is empty: it has shape (0, 2)"),
        ({"y": Y[:4]}, "got shapes (5, 2) and (4,)"),
        ({"x": [[1, 2], [3]]}, "x must be a rectangular array of numbers"),
        ({"y": list("abcde")}, "y must be a rectangular array of numbers"),
        ({"sample_weight": spoiled(Y, 2, -1)}, "sample_weight is negative in row 2"),
        ({"sample_weight": 0 * Y}, "sample_weight is zero in every row"),
        ({"sample_weight": Y[:2]}, "sample_weight has shape (2,)"),
        ({"groups": [1, 2]}, "groups has shape (2,)"),
        ({"groups": ["a", "b", None, "a", "b"]}, "groups has a missing value in row 2"),
        ({"groups": [7] * 5}, "in different groups"),
    ],
)
def test_a_failed_fit_names_the_cause_and_changes_nothing(arguments, message):
    model = ExtrinsicSmoother().fit(np.random.default_rng(0).random((9, 2)), np.arange(9))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        model.fit(**{"x": X, "y": Y, **arguments})
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("bandwidth", [0, -1, np.nan, np.inf, "wide"])
def test_bad_bandwidths(bandwidth):
    with pytest.raises(ValueError, match="bandwidth must be"):
        ExtrinsicSmoother(bandwidth=bandwidth)


@pytest.mark.parametrize("option", [{"kernel": "box"}, {"degree": 2}, {"mean": "median"}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        ExtrinsicSmoother(**option)


def test_bad_calls():
    with pytest.raises(RuntimeError, match=r"call fit\(x, y\)"):
        ExtrinsicSmoother(bandwidth=1).predict(X)
    with pytest.raises(RuntimeError, match="bandwidth is not set"):
        ExtrinsicSmoother()(X, X, Y)
    model = ExtrinsicSmoother(bandwidth=1).fit(X, Y)
    with pytest.raises(ValueError, match="query has a NaN or infinite value in row 4"):
        model.predict(spoiled(X, 4))
    with pytest.raises(ValueError, match=r"query has shape \(2, 5\), but each row of x has shape \(2,\)"):
        model.predict(X.T)
    with pytest.raises(ValueError, match="needs both x and y"):
        model(X, X)
    with pytest.raises(ValueError, match=r"y has a NaN or infinite value in row 2 of batch \(1,\)"):
        model(X, np.stack([X, X]), np.stack([Y, spoiled(Y, 2)]))


def test_every_container_gives_the_same_result():
    expected = ExtrinsicSmoother(bandwidth=2).fit(torch.tensor(X), torch.tensor(Y)).predict(torch.tensor(X))
    frame = pd.DataFrame(X, columns=["a", "b"], index=[9, 3, 5, 1, 0])
    for x, y in (X, Y), (X.tolist(), Y.tolist()), (X.astype(int), Y.astype(int)), (frame, pd.Series(Y)):
        assert ExtrinsicSmoother(bandwidth=2).fit(x, y).predict(x).equal(expected)
    model = ExtrinsicSmoother(bandwidth=2).fit(frame, Y)
    assert model.predict(frame[["b", "a"]].assign(note="text")).equal(expected)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.predict(frame[["a"]])


@pytest.mark.parametrize("degree", [0, 1])
def test_shapes(degree):
    model = ExtrinsicSmoother(bandwidth=2, degree=degree).fit(torch.randn(8, 2, 3), torch.randn(8, 4, 5))
    for leading in (), (0,), (7,), (2, 7):
        assert model.predict(torch.randn(*leading, 2, 3)).shape == (*leading, 4, 5)


@pytest.mark.parametrize("kind", ["extrinsic", "frechet", "ridge"])
def test_one_angle_for_each_row_needs_no_column(kind):
    def make():
        output = manifolds.Torus(degrees=True)
        if kind == "ridge":
            return KernelRidge(output=output)
        return ExtrinsicSmoother(output=output, mean=kind)

    x = torch.rand(40, 1)
    y = (300 + 120 * x[:, 0] + 5 * torch.randn(40)) % 360
    flat, column = make().fit(x, y), make().fit(x, y[:, None])
    torch.testing.assert_close(flat.predict(x), column.predict(x)[:, 0])
    torch.testing.assert_close(flat(x[None], x[None], y[None]), flat(x, x, y)[None])


def test_tensors_on_different_devices_are_refused():
    x = torch.randn(4, 2)
    with pytest.raises(ValueError, match="values is on meta, but points is on cpu"):
        functional.kernel_average(x, x, x.to("meta"))


def test_fit_keeps_its_own_copy_and_a_given_bandwidth():
    x, y = torch.tensor(X), torch.tensor(Y)
    model = ExtrinsicSmoother(bandwidth=2).fit(x, y)
    before = model.predict(X)
    x.zero_(), y.zero_()
    assert model.predict(X).equal(before)
    assert model.bandwidth == pytest.approx(2)


def test_fit_and_predict_leave_the_embedding_untouched():
    embedding = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout())
    before = {name: tensor.clone() for name, tensor in embedding.state_dict().items()}
    model = ExtrinsicSmoother(embedding).fit(X, Y)
    assert model.predict(X).equal(model.predict(X))
    torch.testing.assert_close(dict(embedding.state_dict()), before, rtol=0, atol=0)
    assert all(module.training for module in embedding.modules())


def test_weights_and_groups_reach_the_estimate():
    x, y, weights, groups = torch.randn(40, 2), torch.randn(40, 1), torch.rand(40), torch.arange(40) % 7
    model = ExtrinsicSmoother(bandwidth=0.5).fit(
        x, y, sample_weight=weights, groups=[f"g{g}" for g in groups]
    )
    expected = reference.kernel_average(
        x, x, y, 0.5, weights=weights, query_groups=groups, point_groups=groups
    )
    torch.testing.assert_close(model.leave_one_out(), expected[0].float())
    passed = model(x, x, y, sample_weight=weights, groups=groups, query_groups=groups)
    torch.testing.assert_close(passed, expected[0].float())


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_state_dict_loads_into_an_unfitted_or_a_fitted_model(dtype):
    x, y = torch.randn(50, 2, dtype=dtype), torch.randn(50, dtype=dtype)
    model = ExtrinsicSmoother(embeddings.Scale(2), kernel="matern32", degree=1)
    state = reloaded(model.fit(x, y, sample_weight=y.abs(), groups=torch.arange(50) // 2).state_dict())
    assert state["format_version"] == 2
    for other in ExtrinsicSmoother(embeddings.Scale(2)), ExtrinsicSmoother(embeddings.Scale(2)).fit(X, Y):
        other.load_state_dict(state)
        assert other.predict(x).equal(model.predict(x))
        assert other.leave_one_out().equal(model.leave_one_out())


def test_a_state_dict_loads_inside_another_module():
    saved, fresh = (nn.Sequential(nn.Linear(3, 2), ExtrinsicSmoother()) for _ in range(2))
    saved[1].fit(X.astype("float32"), Y)
    fresh.load_state_dict(reloaded(saved.state_dict()))
    assert fresh(query := torch.randn(4, 3)).equal(saved(query))


def test_a_state_dict_that_cannot_be_honoured_is_refused():
    state = ExtrinsicSmoother(kernel=lambda s: -s).fit(X, Y).state_dict()
    with pytest.raises(ValueError, match="with the kernel 'custom'"):
        ExtrinsicSmoother().load_state_dict(state)
    with pytest.raises(ValueError, match="has format 99"):
        ExtrinsicSmoother().load_state_dict({**state, "format_version": torch.tensor(99)})
