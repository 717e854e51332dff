"""Tables of mixed columns: their schema, their features, and their life in the layers."""

import datetime
import io
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchkreg as tk
from tests.tables import sales
from torchkreg.embeddings import Angles, InvalidInputError, LonLat, Scale, Table, describe, rebuild
from torchkreg.embeddings.columns import Columns

NAN = math.nan
LAYERS = [tk.KernelRidge, tk.ExtrinsicSmoother]


def learned(data, weights=None, **options):
    columns = Columns(**options)
    columns.learn(data, weights)
    return columns


def features(columns, data):
    return columns(columns.encode(data))[1]


def same(found, expected):
    assert_close(found, torch.as_tensor(expected, dtype=torch.float64), equal_nan=True)


# ---- Cells

DAYS = pd.to_datetime(["1970-01-02", None, "1970-01-04"])
ONE_GAP_THREE = {
    "floats": [1.0, NAN, 3.0],
    "none": [1, None, 3],
    "nullable": pd.array([1, pd.NA, 3], "Int64"),
    "objects": np.array([1, pd.NA, 3.0], object),
    "masked": np.ma.array([1, 7, 3], mask=[0, 1, 0]),
    "tensor": torch.tensor([1, NAN, 3]).double(),
    **{f"datetime64[{unit}]": DAYS.to_numpy().astype(f"M8[{unit}]") for unit in ("D", "s", "ns")},
    "masked dates": np.ma.array(np.array([1, 7, 3], "M8[D]").astype("M8[ns]"), mask=[0, 1, 0]),
    "zoned": pd.Series(DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
    "date objects": [datetime.date(1970, 1, 2), pd.NaT, datetime.datetime(1970, 1, 4)],
    "iso": ["1970-01-02", "", "1970-01-04T09:00+09:00"],
    "durations": pd.to_timedelta([24, None, 72], unit="h"),
    "duration objects": [datetime.timedelta(1), None, np.timedelta64(72, "h")],
}


@pytest.mark.parametrize("column", ONE_GAP_THREE.values(), ids=ONE_GAP_THREE)
def test_numbers_and_times_with_a_gap(column):
    columns = learned({"a": column})
    same(columns.encode({"a": column}), [[1], [NAN], [3]])
    numbers, indicator = columns(columns.encode({"a": column}))
    same(numbers, [[1], [1], [3]])
    same(indicator - indicator[0], [[0], [1], [0]])


@pytest.mark.parametrize("form", ["frame", "dict", "objects", "lists"])
def test_every_container_gives_the_same_rows(form):
    x, _ = sales(40)
    data = {"frame": x, "dict": x.to_dict("list"), "objects": x.to_numpy(), "lists": x.to_numpy().tolist()}
    same(learned(data[form]).encode(data[form]), learned(x).encode(x))


def test_columns_are_matched_by_name():
    x, _ = sales(40)
    columns, shuffled = learned(x), x[x.columns[::-1]].assign(extra=[[0]] * 40)
    same(columns.encode(shuffled), columns.encode(x))
    for row in (shuffled.iloc[3], shuffled.iloc[3].to_dict(), x.iloc[3].tolist()):
        same(columns.encode(row), columns.encode(x)[3])
    with pytest.raises(ValueError, match=r"lacks the columns \['shop'\]"):
        columns.encode(x.drop(columns="shop"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"a": [1, 2, math.inf]}, {}, "inf in column 'a', row 2.*infinite"),
        (torch.tensor([[1, 2], [3, -math.inf]]), {}, "-inf in column '1', row 1"),
        ({"a": [1, "?", 3]}, {}, r"'\?' in column 'a', row 1, but that column holds numbers"),
        ({"a": ["2024-01-01", "2024-02-30", "2024-03-01"]}, {}, "row 1, but that column holds dates"),
        ({"a": [1, 2, {}]}, {}, "row 2. Each cell"),
        ({"a": [1, 2], "b": [1]}, {}, "columns of one length"),
        ({"a": []}, {}, "x is empty"),
        ({"a": [1, 1], "id": ["x", "y"]}, {}, "no column of x tells its rows apart"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "several columns named 'a'"),
        ({"a": [1, 2]}, {"categories": "b"}, "no column 'b'. It has 'a'"),
        ({"a": ["x", "x"]}, {"manifolds": {"a": Angles()}}, "'a' holds text"),
        ({"a": [1, 2]}, {"manifolds": {"a": "Angles"}}, "must map columns to embeddings"),
    ],
)
def test_faults_are_named(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        learned(data, **options)


def test_measurements_as_text_get_a_warning():
    with pytest.warns(UserWarning, match="'a' holds numbers as text"):
        learned({"a": [f"{k}.5" for k in range(30)] + ["?"], "b": range(31)})


def test_tables_do_not_load_pandas():
    code = "import sys, torchkreg; torchkreg.embeddings.Table()([['a', 1], ['a', 2]]); "
    code += "sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# ---- Features


@pytest.mark.parametrize(
    ("column", "unseen", "options"),
    [
        (list("aabbcc"), "z", {}),
        (pd.Series([5, 5, -1, -1, 9, 9], dtype="category"), 0, {}),
        ([5, 5, -1, -1, 9, 9], 10, {"categories": ["a"]}),
    ],
)
def test_levels_are_equally_far_apart_and_an_unseen_one_is_their_mean(column, unseen, options):
    columns = learned({"a": column}, **options)
    points = features(columns, {"a": column})
    same(torch.pdist(points[::2]), [math.sqrt(2)] * 3)
    same(features(columns, {"a": [unseen, None]}), points.mean(0).expand(2, 3))


def test_a_tensor_holds_numeric_categories_as_they_are():
    x = torch.tensor([[10.0], [30], [10], [30]], requires_grad=True)
    columns = learned(x, categories=0)
    assert columns.encode(x) is x
    assert_close(features(columns, x).double(), features(columns, x.tolist()))


def test_many_levels_stay_apart_in_few_features():
    data = {"a": [f"level {k // 2}" for k in range(100_000)]}
    points = features(learned(data), data)
    assert points.shape == (100_000, 80)
    assert points[::2].equal(points[1::2])
    distances = torch.pdist(points[::100])
    assert 1.3 < distances.median() < 1.5
    assert distances.min() > 0.2


def test_columns_without_information_change_nothing():
    x, _ = sales(40)
    more = x.assign(constant=5, word="w", empty=None, id=[f"n{k}" for k in range(40)])
    table = Table()
    same(table(more), Table()(x))
    same(table(more.assign(constant=1e6, word="v", empty="text", id="n1")), table(more))


@pytest.mark.parametrize(
    ("step", "count", "periods"),
    [("D", 800, [365.2425, 7]), ("h", 100, [1]), ("MS", 30, [365.2425]), ("YS", 9, []), ("D", 5, [])],
)
def test_dates_get_the_cycles_that_they_can_show(step, count, periods):
    columns = learned({"t": pd.date_range("2020-01-01", periods=count, freq=step, tz="Europe/Oslo")})
    assert [group.argument for group in columns.groups] == periods
    assert columns.number_columns.tolist() == [0]


def test_manifold_columns_share_one_factor():
    data = {"n": [1, 2, 3, 4], "lat": [0, 1, NAN, 2], "lon": [179, -179, 0, 180]}
    columns = learned(data, manifolds={("lon", "lat"): LonLat()})
    assert columns.feature_groups.tolist() == [0, 0, 0, 1]
    assert (columns.number_columns.tolist(), columns.feature_columns.tolist()) == ([0], [2] * 4)
    points, plain = features(columns, data)[:, :3], LonLat()(torch.tensor([[179, 0], [-179, 1], [180, 2]]))
    same(points[[0, 1, 3]], (plain - plain.mean(0)) / plain.var(0, correction=0).sum().sqrt())
    same(points[2], [0, 0, 0])
    with pytest.raises(InvalidInputError, match="row 3"):
        learned(data | {"lat": [0, 1, NAN, 91]}, [0, 1, 1, 1], manifolds={(2, 1): LonLat()})


def test_gradients_and_tracing_with_gaps():
    x, _ = sales(30)
    table = Table({"price": Angles(period=9)})
    points, rows = table(x), table.encode(x).requires_grad_()
    table(rows).square().sum().backward()
    assert rows.grad.isfinite().all()
    assert table.log_scale.grad.ne(0).all()
    same(torch.vmap(table)(rows.detach()), points)
    same(torch.compile(table, backend="eager", fullgraph=True)(rows.detach()), points)


# ---- In the layers


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: nn.Sequential(t, Scale())], ids=["alone", "first"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_takes_raw_frames_everywhere(layer, wrap):
    (x, y), (new, truth) = sales(80), sales(30, seed=1)
    new.loc[0, "shop"] = "unheard of"
    model = layer(wrap(Table())).fit(x, y)
    predictions = model.predict(new)
    assert (predictions.numpy() - truth).std() < 0.7 * truth.std()
    same(model(new), predictions)
    same(model(new, x, y), predictions)
    same(model.predict(new.iloc[2]), predictions[2])
    assert model.leave_one_out().isfinite().all()
    for validation in (None, (new, truth)):
        same(tk.Conformal(model, validation).interval(new).prediction, predictions)
    assert tk.diagnostics.effective_sample_size(model, new).isfinite().all()
    assert tk.diagnostics.heaviest(model, new).rows.shape == (30, 5)
    same(pickle.loads(pickle.dumps(model)).predict(new), predictions)
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh = layer(wrap(Table()))
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert fresh.predict(new).equal(predictions)


def test_a_passed_support_teaches_a_fresh_table():
    (x, y), (new, _) = sales(40), sales(5, seed=1)
    expected = tk.ExtrinsicSmoother(Table(), bandwidth=1).fit(x, y).predict(new)
    same(tk.ExtrinsicSmoother(Table(), bandwidth=1)(new, x, y), expected)


def test_a_table_later_in_a_sequence_learns_from_all_rows():
    x = torch.randn(100, 2, dtype=torch.float64)
    model = tk.ExtrinsicSmoother(nn.Sequential(nn.Tanh(), Table()), bandwidth=1).fit(x, x[:, 0])
    same(model.embed(x), Table()(x.tanh()))


def test_selection_and_descriptions():
    x, y = sales(60)
    table = Table({"price": Angles(period=0.01)}, categories=["open"])
    winner, scores = tk.select_embedding(
        tk.KernelRidge(), {"wrong": table, "plain": Table()}, x, y, sales(30, 1)
    )
    assert [score.name for score in scores] == ["plain", "wrong"]
    assert winner.predict(x).shape == (60,)
    copy = rebuild(json.loads(json.dumps(describe(table))))
    copy.load_state_dict(table.state_dict())
    same(copy(x), table(x))


def test_a_later_fit_keeps_the_schema_of_the_same_columns():
    x, y = sales(40)
    model = tk.ExtrinsicSmoother(table := Table(), bandwidth=1).fit(x, y)
    for parameter in table.parameters():
        parameter.data += 0.1
    before = table(x)
    model.fit(x[x.columns[::-1]][:20], y[:20])
    same(table(x), before)
    model.fit(x[["price"]], y)
    assert table.columns.names == ["price"]
    assert model.predict(x).shape == (40,)


def test_a_failed_fit_leaves_the_table_as_it_was():
    x, y = sales(40)
    model = tk.KernelRidge(table := Table())
    with pytest.raises(ValueError, match="same rows"):
        model.fit(x, y[:9])
    assert not table.is_learned
    before = model.fit(x, y).predict(x)
    with pytest.raises(ValueError, match="same rows"):
        model.fit(x[["price"]], y[:9])
    same(model.predict(x), before)


@pytest.mark.parametrize("layer", LAYERS)
def test_rows_of_weight_zero_are_absent(layer):
    x, y = sales(40)
    junk = pd.DataFrame({"price": [math.inf, "?", 1e9], "shop": "new", "day": None, "open": None})
    weights = np.r_[np.ones(40), 0, 0, 0]
    model = layer(Table()).fit(pd.concat([x, junk]), np.r_[y, 0, 0, 0], sample_weight=weights)
    plain = layer(Table()).fit(x, y)
    assert model.embedding.columns.get_extra_state().equal(plain.embedding.columns.get_extra_state())
    assert_close(model.predict(x), plain.predict(x), rtol=1e-3, atol=1e-3)
    assert model.leave_one_out()[40:].isnan().tolist() == [True, True, False]


def test_float32_arrays_keep_their_precision_and_take_gaps_but_no_infinities():
    x = torch.randn(30, 2)
    model = tk.KernelRidge(Table()).fit(x.numpy(), x[:, 0])
    assert model.predict(torch.tensor([[NAN, 0]])).dtype == torch.float32
    with pytest.raises(ValueError, match="query has an infinite value in column 1, row 0"):
        model.predict(torch.tensor([[NAN, math.inf]]))
