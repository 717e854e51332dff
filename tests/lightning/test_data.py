"""Reading rows, and dealing them into batches."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_tasks import KernelDataModule, SmootherClassifierTask, SmootherTask
from lightning_tasks.data import Batches, Rows
from lightning_tasks.data.csv_file import CsvFile

CLEAN = "site,a,b,y\nZürich,1.5,-2,0.25\nOslo,2500.5,3,1\nZürich,0,4,-1.125\n"


def read(text, task=None, **options):
    Path("data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    options = {"targets": "y", "group": "site"} | options
    return KernelDataModule("data.csv", **options).rows("train", task or SmootherTask())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("2500", "2.500"),
        re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
        CLEAN.replace("2500.5", '"2,500.5"').replace("-", "−"),
        CLEAN.replace("2500.5", "2\u00a0500.5").replace("0.25", "２.５E-1"),
        "Readings of y,,,\n,,,\n" + CLEAN.replace("\nOslo", "\n,,,\n\nOslo") + ",,,\n",
        "".join(f",{line},,\n" for line in CLEAN.splitlines()),
        CLEAN.replace(",", " , ").replace("site", "Site").replace("Zü", "Zu\u0308", 1),
    ],
)
def test_files_as_spreadsheets_save_them_read_as_clean_ones(text):
    rows = read(text)
    assert rows.inputs == ["a", "b"]
    assert rows.x.tolist() == [[1.5, -2], [2500.5, 3], [0, 4]]
    assert (rows.y.tolist(), rows.groups.tolist()) == ([0.25, 1, -1.125], [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace(",y", ",z"),
            "data.csv has no column 'y'. Its header, row 1, has 'site', 'a', 'b', 'z'",
        ),
        (CLEAN.replace(",3,", ",three,"), "data.csv, column 'b', row 3: 'three' is not a number"),
        ("Title\n\n" + CLEAN.replace(",3,", ",,"), "data.csv, column 'b', row 5: the cell is empty"),
        (CLEAN.replace(",3,", ",nan,"), "row 3: 'nan' is not a number"),
        (CLEAN.replace(",3,", ",2024_01,"), "row 3: '2024_01' is not a number"),
        (CLEAN.replace("0.25", "low"), "For classes, use"),
        (CLEAN.replace("Oslo", " "), "column 'site', row 3: the cell is empty"),
        (CLEAN.replace("Oslo", "#N/A"), "column 'site', row 3: #N/A is a spreadsheet's error"),
        (CLEAN.replace(",3,", ',"3,000",'), "row 3: '3,000' could be a fraction or thousands"),
        ("site;a;y\nA;1.500;2\n", "row 2: '1.500' could be a fraction or thousands"),
        (CLEAN.replace(",3,", ',"3,5",'), "row 3: '3,5' does not have the decimal mark"),
        (CLEAN.replace("2500.5", "2500,5"), "row 3: it has 5 cells where the header has 4"),
        (CLEAN.replace(",3,1", ",3"), "row 3: it has 3 cells where the header has 4"),
        (CLEAN.replace("Oslo", '"Oslo'), "row 3: unexpected end of data; check its quotes"),
        (CLEAN + "Total,2502,5,0.125\n", "row 5: this looks like a row of totals"),
        (CLEAN + "Oslo,1,1,1\nSumme,2503,6,1.125\n", "row 6: this looks like a row of totals"),
        (CLEAN.replace("a,b", "a,a"), "has 2 columns named 'a'"),
        (CLEAN.replace("a,b", ",b"), "row 2: column 2 has a value, but no name"),
        (CLEAN.encode("cp1252"), "is not utf-8 text"),
        (CLEAN.encode("utf-16"), "is not utf-8 text"),
        (CLEAN[:11], "has no rows below its header"),
        ("", "data.csv is empty"),
    ],
)
def test_faults_name_the_file_column_and_row(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(text)


def test_options_settle_what_a_file_cannot_say():
    assert read("site;a;y\nA;1.500;2\n", decimal=",").x.item() == 1500
    assert read("site;a;y\nA;1.500;2\n", decimal=".").x.item() == 1.5
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").groups.tolist() == [0, 1, 0]


def test_labels_stay_text_and_a_gap_in_a_single_column_is_an_empty_cell():
    assert read("a,y\n1,007\n2,NA\n", SmootherClassifierTask(), group=None).y.tolist() == ["007", "NA"]
    Path("one.csv").write_text("a\n1\n\n2\n")
    with pytest.raises(ValueError, match="column 'a', row 3: the cell is empty"):
        KernelDataModule(predict="one.csv", inputs="a").rows("predict", SmootherTask())


def test_a_long_file_reads_alike_by_the_quick_parser_and_the_careful_one(monkeypatch):
    values = np.random.default_rng(0).standard_normal((2000, 2)) * 1e9
    quick, read_plain = [], CsvFile._read_plain
    monkeypatch.setattr(CsvFile, "_read_plain", lambda *a: quick.append(read_plain(*a)) or quick[-1])
    text = "site,a,y\n" + "".join(f"s{k % 3} ,{a!r},{y!r}\n" for k, (a, y) in enumerate(values.tolist()))
    for variant in (text, text.replace("s0 ", '"s0"'), text.replace("s0 ", ' "s0"', 1)):
        rows = read(variant)
        assert np.array_equal(torch.column_stack([rows.x, rows.y]), values)
        assert rows.groups.equal(torch.arange(2000) % 3)
    assert [result is not None for result in quick] == [True, True, False]
    for last in ("s,1,x", "s,1,inf", "s,1,2,3", ",1,2", '"s,1,2', "Total,1,2"):
        with pytest.raises(ValueError, match="row 2002"):
            read(text + last)


def test_the_quick_parser_keeps_labels_and_loses_no_row_to_a_stray_quote():
    text = "a;y\n" + "0.5;1.2,x\n1.5;#b\n" * 600
    assert set(read(text, SmootherClassifierTask(), group=None).y) == {"1.2,x", "#b"}
    with pytest.raises(ValueError, match="row 1202: unexpected end of data"):
        read(text + '1;"c\n2;d\n', SmootherClassifierTask(), group=None)


def test_npz_files_and_data_frames_have_named_columns():
    images, angles = np.random.default_rng(0).random((2, 5, 2, 2), np.float32)
    np.savez("data.npz", image=images, y=angles, who=np.array(list("aabbc")), w=np.arange(5))
    rows = KernelDataModule("data.npz", targets="y", group="who", weight="w").rows("train", SmootherTask())
    assert np.array_equal(rows.x, images)
    assert (rows.y.shape, rows.groups.tolist(), rows.weights.tolist()) == (
        (5, 2, 2),
        [0, 0, 1, 1, 2],
        [0, 1, 2, 3, 4],
    )
    frame = pd.DataFrame({"b": [1, 2], **{f"y{k}": [k, -k] for k in range(4)}, "a": [3.5, 4]})
    data = KernelDataModule(frame, inputs=["a", "b"], targets=list(frame)[1:5], target_shape=(2, 2))
    rows = data.rows("train", SmootherTask())
    assert (rows.x.tolist(), rows.y[0].tolist()) == ([[3.5, 1], [4, 2]], [[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [1, 2]}, "data.npz has no column 'y'. It has 'x'"),
        ({"x": [1, np.nan], "y": [1, 2]}, "data.npz, column 'x', has a NaN or infinite value in row 1"),
        ({"x": ["a", "b"], "y": [1, 2]}, "data.npz, column 'x', has the text 'a' in row 0"),
        ({"x": np.array([{}, {}]), "y": [1, 2]}, "data.npz, column 'x', cannot be read"),
        ({"x": [1, 2, 3], "y": [1, 2]}, "differ in their number of rows"),
    ],
)
def test_faults_in_npz_files(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(ValueError, match=re.escape(message)):
        KernelDataModule("data.npz", targets="y").rows("train", SmootherTask())


def test_a_target_off_the_manifold_is_found_before_rows_are_held_out():
    y = torch.eye(3).repeat(3, 1)
    y[7] *= 2
    with pytest.raises(ValueError, match="row 7 is not on the Sphere"):
        KernelDataModule((y, y), val=0.5).rows("train", SmootherTask(output="Sphere"))


def test_held_out_rows_share_no_group_with_the_rest():
    x = torch.arange(100)
    data = KernelDataModule((x, x, x % 20), val=0.2)
    train, held = (data.rows(role, SmootherTask()) for role in ("train", "val"))
    assert len(held) == 20
    assert torch.cat([train.y, held.y]).sort().values.equal(x)
    assert not torch.isin(held.groups, train.groups).any()


@pytest.mark.parametrize(("n", "size", "ranks"), [(5, 1, 2), (1, 4, 3), (101, 10, 1), (23, 4, 3)])
def test_an_epoch_has_every_row_once_on_any_number_of_ranks(n, size, ranks):
    loaders = [Batches(Rows(torch.arange(n)[:, None]), size, 0, rank, ranks) for rank in range(ranks)]
    epochs = []
    for _ in range(2):
        steps = list(zip(*loaders, strict=True))
        assert all(len(part.x) == len(step[0].x) <= size for step in steps for part in step)
        assert all(sum(part.weights.sum() for part in step) == step[0].total for step in steps)
        epochs.append([row for step in steps for part in step for row in part.groups[: part.rows].tolist()])
        assert sorted(epochs[-1]) == list(range(n))
    assert n == 1 or epochs[0] != epochs[1]
