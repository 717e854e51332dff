"""Reading rows, and dealing them into batches."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset

from lightning_tasks import KernelDataModule, SmootherClassifierTask, SmootherTask
from lightning_tasks.data import Batches, Rows, csv_columns

CLEAN = "site,a,b,y\nZürich,1.5,-2,0.25\nOslo,2500.5,3,1\nZürich,0,4,-1.125\n"


def read(text, task=None, **options):
    Path("data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    options = {"targets": "y", "group": "site"} | options
    return KernelDataModule("data.csv", **options).rows("train", task or SmootherTask())


@pytest.fixture
def quick(monkeypatch):
    """What Arrow gave for each file, which is None where it was read row by row."""
    results, by_arrow = [], csv_columns._by_arrow
    monkeypatch.setattr(csv_columns, "_by_arrow", lambda *a: results.append(by_arrow(*a)) or results[-1])
    return results


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
        '"A title\non two lines"\n\n' + CLEAN.replace("\nOslo", "\n  \nOslo"),
        CLEAN.replace(",", "|").replace("5\n", "5|\n"),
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


@pytest.mark.parametrize(
    ("one", "other"), [("Oslo", "OSLO"), ("Oslo", "Oslo."), ("A1", "Ａ 1"), ("7", "7.0")]
)
def test_labels_that_may_be_one_are_named(one, other):
    with pytest.warns(
        UserWarning, match=re.escape(f"column 'site': {one!r} and {other!r} count as two labels")
    ):
        assert read(f"site,a,y\n{one},1,2\n{other},3,4\n").groups.tolist() == [0, 1]


def test_a_no_break_space_makes_no_new_label():
    assert read("site,a,y\nLa Paz,1,2\nLa\u00a0Paz,3,4\n").groups.tolist() == [0, 0]


def test_a_long_file_reads_alike_by_the_quick_parser_and_the_careful_one(quick):
    values = np.random.default_rng(0).standard_normal((2000, 2)) * 1e9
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


@pytest.mark.parametrize(
    ("delimiter", "mark", "end"), [(",", ".", "\r\n"), (";", ",", "\n"), ("\t", ".", "\r")]
)
def test_arrow_parses_regular_files_to_the_last_bit(delimiter, mark, end, quick):
    values = np.random.default_rng(0).standard_normal((500, 2)) * np.logspace(-300, 300, 500)[:, None]
    np.random.default_rng(0).shuffle(values)
    lines = [f'"Zürich"{delimiter}{a!r}{delimiter} {y!r}'.replace(".", mark) for a, y in values.tolist()]
    text = end.join(["Title", "", delimiter.join(["site", "a", "y"]), *lines, "", ""])
    for encoding in ("utf-8-sig", "utf-16"):
        rows = read(text.encode(encoding), encoding=encoding)
        assert np.array_equal(torch.column_stack([rows.x, rows.y]), values)
    assert None not in quick


def test_a_decimal_mark_far_down_a_file_is_not_guessed():
    text = "a;y\n" + "1;2\n" * 300 + "1.500;2\n"
    with pytest.raises(ValueError, match=re.escape("row 302: '1.500' could be a fraction or thousands")):
        read(text, group=None)
    assert read(text + "1;2.25\n", group=None).x[300].item() == 1.5


def test_arrow_is_imported_only_for_a_csv_file():
    code = "import sys, lightning_tasks.cli; print('pyarrow' in sys.modules)"
    root = Path(csv_columns.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).strip() == "False"


def with_notes(notes, place):
    rows = [["a", "y"], *([str(k), f"{k % 3}.5"] for k in range(len(notes) - 1))]
    return "".join(
        ",".join([*r[:place], note, *r[place:]]) + "\n" for r, note in zip(rows, notes, strict=True)
    )


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(("opens", "closes"), [('"big', 'pipe 5"'), ('"', '"'), ('"big', '"small')])
@pytest.mark.parametrize(("first", "last"), [(0, 1), (1, 2), (1, 3), (2, 4), (150, 151)])
def test_stray_quotes_swallow_no_row(place, opens, closes, first, last):
    notes = ["note"] + ["fine"] * max(4, last)
    notes[first], notes[last] = opens, closes
    # In the header, they may hide the names themselves.
    with pytest.raises(
        ValueError, match=f"row {first + 1}: .*check its quotes" if first else "quotes|no column"
    ):
        read(with_notes(notes, place), inputs="a", group=None)


def test_an_unclosed_quote_is_found_where_arrow_splits_a_file():
    line = "1,2," + "x" * 1019 + "\n"  # Arrow's blocks hold 1024 of these.
    for row in range(1020, 1026):
        with pytest.raises(ValueError, match=f"row {row + 2}: .*check its quotes"):
            read("a,y,note\n" + line * row + line.replace("x", '"', 1) + line * 20, inputs="a", group=None)


@pytest.mark.parametrize("place", range(3))
def test_notes_may_hold_quotes_and_line_breaks(place):
    notes = [
        "note",
        'a 5" pipe',
        'a 6" pipe',
        '"two\nlines"',
        '"Flat 4, 12 High St, Leith\nEdinburgh, UK, 6"',
    ]
    assert read(with_notes(notes, place), inputs="a", group=None).x.flatten().tolist() == [0, 1, 2, 3]


TABLE = "A,1,20\nB,4,10\nC,2,70\nD,8,30\nE,5,20\n"


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (TABLE + "Total,20,150\nCount,5,5\n", 7),
        (TABLE + "\nCount,5,5\nMean,4,30\nStd dev,2.7,23\nMin,1,10\nMax,8,70\n", 8),
        (TABLE + "Average:,4,30\n", 7),
        (TABLE + "Minimum,1,10\n", 7),
        (TABLE + "North total,7,100\nGRAND TOTAL,9,9\n", 7),
        (TABLE + "Summe,20,150\nAnzahl,5,5\n", 7),
        (TABLE + "Sum,20,150\nF,1,1\n", 7),
        (TABLE + "Total,20,150\nF,90,1\nG,2,900\nTotal,92,901\n", 7),
        ("All,20,150\n" + TABLE, 2),
    ],
)
@pytest.mark.parametrize("name_last", [False, True])
def test_summary_rows_are_refused(text, row, name_last):
    text = "site,a,y\n" + text
    with pytest.raises(ValueError, match=f"row {row}: this looks like a row of totals"):
        read(re.sub(r"(?m)^(.+?),(.+)", r"\2,\1", text) if name_last else text, inputs="a", group=None)


@pytest.mark.parametrize(
    "text",
    [
        *("".join(f"s,{2**i},{3 * 2**i}\n" for i in range(n)) for n in (12, 70)),
        "".join(f"s,{2.0**-i},{3 * 2.0**-i}\n" for i in range(30)),
        "".join(f"s,{x},{x}\n" for x in (1, 1, 2, 4, 8, 16)),
        "s,0,0\n" * 6,
        "s,1,0\ns,0,1\n" + "s,0,0\n" * 3 + "s,1,1\n",
        TABLE + "Max,3,40\n",
        TABLE + "Total Energies,3,40\n",
        "average,3,3\n" + TABLE + "average,4,40\n",
        "total,3,3\n" + TABLE,
    ],
)
def test_honest_rows_are_not_taken_for_summaries(text):
    assert len(read("site,a,y\n" + text)) == text.count("\n")


class Items(Dataset):
    def __init__(self, *parts):
        self.parts = parts

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, row):
        return tuple(part[row] for part in self.parts)


def from_source(kind, task, x, y, g, w):
    table = {"x": x, "y": y, "g": g, "w": w}
    if kind == "csv":
        pd.DataFrame(table, dtype=object).to_csv("data.csv", index=False)
    if kind == "npz":
        np.savez("data.npz", **table)
    sources = {"csv": "data.csv", "npz": "data.npz", "dict": table, "tuple": (x, y, g, w)}
    source = pd.DataFrame(table) if kind == "frame" else sources.get(kind, Items(x, y, g, w))
    return KernelDataModule(source, targets="y", group="g", weight="w").rows("train", task)


KINDS = ["csv", "npz", "frame", "dict", "tuple", "dataset"]


@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.parametrize(
    ("kind", "junk"),
    [
        (kind, junk)
        for kind in KINDS
        for junk in (np.nan, 1e20, None, "n/a")
        if kind != "npz" or isinstance(junk, float)
    ],
)
def test_a_row_of_weight_zero_is_absent_whatever_it_holds(kind, junk, classify):
    task, y = (SmootherClassifierTask(), "pqp") if classify else (SmootherTask(), [4.5, 5.0, 6.0])
    clean = [1.5, 2.0, 3.0], list(y), ["u", "v", "u"]
    dirty = ([junk, part[0], junk, *part[1:]] for part in clean)
    rows = from_source(kind, task, *dirty, [0.0, 1.0, 0.0, 2.0, 3.0])
    assert (rows.x.tolist(), rows.y.tolist()) == ([[1.5], [2], [3]], list(y))
    assert (rows.groups.tolist(), rows.weights.tolist()) == ([0, 1, 0], [1, 2, 3])
    if kind == "dataset":
        (batch,) = Batches(Rows(rows.x, dataset=rows.dataset), 3, seed=0)
        assert sorted(batch.x.flatten().tolist()) == [1.5, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", range(4))
def test_other_rows_keep_their_numbers_in_messages(kind, place):
    parts = [[np.nan, 1.0, np.nan, 2.0, 3.0] for _ in range(3)] + [[0.0, 1.0, 0.0, 1.0, 1.0]]
    parts[place][3] = np.nan
    with pytest.raises(ValueError, match="row 5" if kind == "csv" else "in row 3"):
        from_source(kind, SmootherTask(), *parts)


@pytest.mark.parametrize("kind", KINDS)
def test_some_row_needs_weight(kind):
    with pytest.raises(ValueError, match="is zero in every row"):
        from_source(kind, SmootherTask(), [1, 2], [1, 2], [1, 2], [0, 0])


@pytest.mark.parametrize("task", [SmootherTask, SmootherClassifierTask])
@pytest.mark.parametrize("kind", ["dict", "tuple", "dataset"])
@pytest.mark.parametrize("place", range(4))
def test_masked_cells_are_refused_unless_their_row_is_absent(task, kind, place):
    parts = [np.array([1, 2, 3, 4]) for _ in range(3)] + [np.array([0, 1, 1, 1])]
    parts[place] = np.ma.masked_array(parts[place], [False, False, True, False])
    with pytest.raises(ValueError, match=r"(NaN or infinite|missing|masked) value in row 2"):
        from_source(kind, task(), *parts)
    parts[3] = np.array([0, 1, 0, 1])
    assert from_source(kind, task(), *parts).x.flatten().tolist() == [2, 4]


def test_a_gap_in_a_list_of_strings_is_no_label():
    with pytest.raises(ValueError, match="y of the train data has a missing value in row 1"):
        KernelDataModule(([1, 2, 3], ["a", np.nan, "b"])).rows("train", SmootherClassifierTask())


def test_npz_files_and_data_frames_have_named_columns():
    images, angles = np.random.default_rng(0).random((2, 5, 2, 2), np.float32)
    np.savez("data.npz", image=images, y=angles, who=np.array(list("aabbc")), w=np.arange(1, 6))
    rows = KernelDataModule("data.npz", targets="y", group="who", weight="w").rows("train", SmootherTask())
    assert np.array_equal(rows.x, images)
    assert (rows.y.shape, rows.groups.tolist(), rows.weights.tolist()) == (
        (5, 2, 2),
        [0, 0, 1, 1, 2],
        [1, 2, 3, 4, 5],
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


def test_a_target_off_the_manifold_keeps_its_number_below_absent_rows():
    y = torch.eye(3).repeat(3, 1)
    y[[0, 7]] *= 2
    with pytest.raises(ValueError, match="row 7 is not on the Sphere"):
        KernelDataModule((y, y, None, torch.arange(9))).rows("train", SmootherTask(output="Sphere"))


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
