"""Columns of numbers and labels from a CSV file."""

import unicodedata
import warnings
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tasks.data import kinds, numbers
from lightning_tasks.data.csv_file import CsvFile, tidy
from lightning_tasks.data.summaries import first_summary
from torchkreg.embeddings.cells import NUMBER, TEXT

SAMPLE_ROWS = 100  # Where the decimal mark is sought before Arrow parses the file.
SPREADSHEET_ERRORS = frozenset(("#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"))


def read(
    file: CsvFile,
    numeric: list[str],
    labels: list[str],
    weight: str | None,
    advice: dict[str, str],
    mixed: dict[str, str | None],
) -> dict[str, NDArray]:
    """The columns `numeric` as float64, and `labels` as text. A row whose `weight` is 0 may hold anything.

    The `mixed` columns may have gaps, and each has a kind, or None to tell it from the cells.
    A column's `advice` ends the message if even its first cell is text.
    """
    floats, texts = ([file.place(name) for name in names] for names in (numeric, labels))
    weights = None if weight is None else file.place(weight)
    hints = {file.place(name): text for name, text in advice.items()}
    tallies = kinds.tally(file, [*mixed], weight) if mixed else {}
    found = {name: kind or kinds.kind_of(tallies[name]) for name, kind in mixed.items()}
    floats += [file.place(name) for name in mixed if found[name] == NUMBER]
    columns = None if mixed else _by_arrow(file, floats, texts, weights)
    if columns is None:
        number = partial(numbers.parse, file.decimal_mark(floats, weights), file.dialect.decimal is not None)
        parsers: dict[int, Any] = dict.fromkeys(texts, cache(_label)) | dict.fromkeys(floats, number)
        parsers |= {file.place(name): kinds.parser(found[name], tallies[name], number) for name in mixed}
        columns = _by_rows(file, floats, parsers, weights, hints)
    for name in (*labels, *(name for name in mixed if found[name] == TEXT)):
        _warn_of_spellings(columns[file.place(name)], f"{file.path}, column {name!r}")
    return {name: columns[file.place(name)] for name in (*mixed, *numeric, *labels)}


def _by_arrow(
    file: CsvFile, numeric: list[int], labels: list[int], weight: int | None
) -> list[NDArray] | None:
    """All columns, or None if any cell is in doubt: Arrow knows neither row numbers nor grouped thousands."""
    from pyarrow import csv

    types = {str(place): "float64" if place in numeric else "string" for place in range(len(file.names))}
    encoding = file.dialect.encoding.removesuffix("-sig")  # Arrow reads plain UTF-8 without recoding it.
    mark = file.decimal_mark(numeric, weight, SAMPLE_ROWS) or "\n"  # Without one, only whole numbers pass.
    lines = csv.ReadOptions(skip_rows=file.header_lines, column_names=list(types), encoding=encoding)
    cells = csv.ParseOptions(delimiter=file.delimiter, ignore_empty_lines=len(types) > 1)
    cells.newlines_in_values = True  # Otherwise an unclosed quote silently drops the rest of a block.
    values = csv.ConvertOptions(column_types=types, null_values=[], decimal_point=mark)
    with suppress(ValueError):
        table = csv.read_csv(file.path, lines, cells, values)
        # Arrow's own `to_numpy` would import pandas, which takes longer than most files.
        columns = [
            np.concatenate([*map(np.from_dlpack, column.chunks)])
            if place in numeric
            else np.array(column.to_pylist(), object)
            for place, column in enumerate(table.columns)
        ]
        for place in labels:
            columns[place] = np.array(list(map(cache(_label), columns[place])), object)
        if len(table) and all(map(_is_plain, columns)) and first_summary(columns) is None:
            return columns
    return None


def _is_plain(column: NDArray) -> bool:
    """Arrow takes "inf" for a number, and lets a stray quote swallow the rows below it."""
    if column.dtype != object:
        return bool(np.isfinite(column).all())
    text = "".join(column.tolist())
    return not any(sign in text for sign in '"\r\n')


def _by_rows(
    file: CsvFile, numeric: list[int], known: dict[int, Callable], weight: int | None, advice: dict[int, str]
) -> list[NDArray]:
    parsers = [known.get(place, str) for place in range(len(file.names))]
    rows, cells = array("q"), list[Any](array("d") if k in numeric else [] for k in range(len(parsers)))
    for row, texts in file.rows(numeric, weight):
        absent = weight is not None and numbers.is_zero(texts[weight])  # Its zeros are no dates.
        try:
            for place, parser in enumerate(parsers):
                cells[place].append(texts[place] if absent and place not in numeric else parser(texts[place]))
        except ValueError as error:
            hint = advice.get(place, "") if not rows and str(error).endswith(numbers.NOT_A_NUMBER) else ""
            raise ValueError(f"{file.path}, column {file.names[place]!r}, row {row}: {error}{hint}") from None
        rows.append(row)
    if not rows:
        raise ValueError(f"{file.path} has no rows below its header, row {file.header_row}")
    columns = [np.array(column, object if isinstance(column, list) else float) for column in cells]
    if (index := first_summary(columns)) is not None:
        raise ValueError(
            f"{file.path}, row {rows[index]}: this looks like a row of totals or another summary; remove it. "
            "If it is data, move it elsewhere"
        )
    return columns


def _label(cell: str) -> str:
    if (label := tidy(cell).replace("\u00a0", " ")) and label not in SPREADSHEET_ERRORS:
        return label
    raise ValueError(f"{label} is a spreadsheet's error, not a label" if label else "the cell is empty")


def _warn_of_spellings(labels: NDArray, name: str) -> None:
    """They are not merged, since "A" and "a" may well be two classes."""
    seen: dict[str, str] = {}
    for label in dict.fromkeys(labels.tolist()):
        key = "".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".0").rstrip(".")
        if (other := seen.setdefault(key, label)) != label:
            problem = f"{other!r} and {label!r} count as two labels; if they are one, spell them alike"
            warnings.warn(f"{name}: {problem}", stacklevel=2)
            return
