"""`fit --auto`, and CSV files with text, dates and gaps."""

import numpy as np
import pandas as pd
import pytest

import torchkreg as tk
from lightning_tasks import KernelDataModule, RidgeTask
from tests.lightning.test_cli import FIT, PREDICT, predictions, run, write
from tests.tables import sales


@pytest.fixture
def frame():
    x, y = sales(60)
    x.assign(y=y).to_csv("train.csv", index=False)
    return x, y


def read(cells, embedding="Table"):
    write("train.csv", [["a", "y"], *([cell, row % 2] for row, cell in enumerate(cells))])
    return KernelDataModule("train.csv", targets="y").rows("train", RidgeTask(embedding)).x[:, 0].tolist()


def test_it_predicts_as_auto_fit_does(frame, capsys):
    run(FIT, "--auto")
    assert "read as date: day" in capsys.readouterr().out
    # Alone in its file, 007 would pass for a number.
    new = sales(30, seed=1)[0].query("shop == '007'")
    new[new.columns[::-1]].to_csv("new.csv", index=False)
    run(PREDICT)
    found = np.array(predictions()[1:], float)[:, 0]
    np.testing.assert_allclose(found, tk.auto_fit(*frame).predict(new), rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "options"), [(["low", "high"], []), ([0, 1], ["--model=DiscriminantTask"])]
)
def test_classes_with_held_out_rows_and_weights(frame, labels, options, capsys):
    x, y = frame
    table = x.assign(y=np.array(labels)[1 * (y > 5)], w=1).astype(object)
    table.loc[60] = ["?", "?", "?", "?", "?", 0]
    table.to_csv("train.csv", index=False)
    x.to_csv("new.csv", index=False)
    run(FIT, "--auto", "--data.val=0.2", "--data.weight=w", *options)
    run("validate --ckpt_path model.ckpt --data.train train.csv")
    run("test --ckpt_path model.ckpt --data.test train.csv --data.weight w")
    assert {"val_accuracy", "test_accuracy"} <= set(capsys.readouterr().out.split())
    run(PREDICT)
    assert np.mean([row[0] for row in predictions()[1:]] == table.y[:60].astype(str)) > 0.85


def test_a_described_table_and_other_sources(capsys):
    x, y, _ = tk.datasets.sphere_regression(50)
    np.savez("train.npz", place=x, zone=np.arange(50) % 3, y=y)
    np.savez("new.npz", place=x[:2], zone=[1, 9])
    table = "{type: Table, parts: [{type: LonLat}], columns: [[place_0, place_1]], categories: [zone]}"
    run(FIT.replace(".csv", ".npz"), "--auto", f"--model.embedding={table}")
    run(PREDICT.replace(".csv", ".npz"))
    assert "LonLat" in capsys.readouterr().out
    assert len(predictions()) == 3


def test_a_table_also_trains_by_steps(frame):
    run(FIT, "--model.embedding=Table", "--trainer.max_steps=2")
    frame[0].to_csv("new.csv", index=False)
    run(PREDICT)
    assert np.corrcoef(np.array(predictions()[1:], float)[:, 0], frame[1])[0, 1] > 0.8


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.bandwidth=1", "leave out --model.bandwidth"),
        ("--model=SmootherClassifierTask", "pass --model DiscriminantTask"),
        ("--save=null", "pass --save"),
    ],
)
def test_options_that_contradict_it(frame, option, message):
    with pytest.raises(SystemExit, match=message):
        run(FIT, "--auto", option)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%dT%H:%MZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M %p", "%b %d, %Y %H:%M"]
)
def test_dates_that_leave_no_doubt(form):
    times = pd.to_datetime(["1970-01-02 18:00", "1970-01-14 06:00"])
    np.testing.assert_equal(read([*times.strftime(form), ""]), [1.75, 13.25, np.nan])


def test_gaps_booleans_and_declared_categories():
    np.testing.assert_equal(read(["1.5", "", "NA", "2"]), [1.5, np.nan, np.nan, 2])
    np.testing.assert_equal(read(["TRUE", "", "false"]), [1, np.nan, 0])
    assert read(["1", "1", "1", "3+", "3+"], {"type": "Table", "categories": ["a"]}) == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 3: '01/02/2024' could have the day or the month first"),
        (["13/01/2024", "01/13/2024"], "row 3: .* in another order"),
        (["13/01/24", "14/01/24"], "row 2: .* whole year"),
        (["2024-01-01", "soon", "2024-01-02"], "row 3: 'soon' is not a valid date"),
        (["1", "2", "about 3", "4"], "column 'a', row 4: 'about 3' is not a number"),
        (["$1", "$2"], "row 2: '.1' is not a number"),
    ],
)
def test_doubtful_cells_are_named(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)
