"""Named columns from a CSV file, as programs and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tasks.data.numbers import NOT_A_NUMBER, BadCellError, Numbers

DELIMITERS = ",;\t|"
HEADER_ROWS = 100  # How far down the header may be.
CHUNK_CELLS = 2**10  # Larger chunks would outlive the garbage collector's young generations, and be slower.
SPREADSHEET_ERRORS = frozenset(("#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"))
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """What a file cannot say about itself. `decimal` is ".", "," or None to tell from the cells."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.', ',' or None; got {self.decimal!r}")


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().lstrip("\ufeff"))


def _folded(name: str) -> str:
    return " ".join(_tidy(name).casefold().split())


class CsvFile:
    """A file whose header is the first row that has all the `wanted` names, and at least `width` in all.

    Messages number rows as a spreadsheet does, from 1 at the top of the file.

    Attributes:
        names: The header's cells, up to the last that is not empty.
    """

    def __init__(self, path: Path, wanted: Sequence[str], width: int, dialect: Dialect) -> None:
        self.path, self.dialect = path, dialect
        folded = {_folded(name) for name in wanted}
        candidates = []
        for delimiter in DELIMITERS:
            with closing(self._records(delimiter, strict=False)) as records:
                for row, cells in islice(records, HEADER_ROWS):
                    filled = [_folded(cell) for cell in cells if cell.strip()]
                    found = len(folded.intersection(filled))
                    # If no row has any of the names, the first of the widest is the header to report.
                    fit = found, min(len(filled), max(2, width)) if found else len(filled)
                    candidates.append((fit, -row, delimiter, cells))
        if not any(fit[1] for fit, *_ in candidates):
            raise ValueError(f"{path} is empty")
        _, row, self.delimiter, cells = max(candidates, key=itemgetter(0, 1))
        self.header_row, self.names = -row, [_tidy(cell) for cell in cells]
        while not self.names[-1]:
            self.names.pop()
        if len(cells) == 1 and dialect.decimal == ",":
            self.delimiter = ";"

    def _records(self, delimiter: str, strict: bool) -> Any:
        row = 0
        with self.path.open(encoding=self.dialect.encoding, newline="") as file:
            try:
                reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
                for row, cells in enumerate(reader, 1):
                    yield row, cells
            except csv.Error as error:
                if strict:
                    raise ValueError(f"{self.path}, row {row + 1}: {error}; check its quotes") from None
            except UnicodeError:
                raise ValueError(
                    f"{self.path} is not {self.dialect.encoding.removesuffix('-sig')} text. Save it as "
                    "'CSV UTF-8', or name its encoding, such as encoding='cp1252' or 'utf-16'"
                ) from None

    def place(self, name: str) -> int:
        """Which column has this `name`, if need be but for case and spaces."""
        places = [place for place, cell in enumerate(self.names) if cell == _tidy(name)]
        places = places or [place for place, cell in enumerate(self.names) if _folded(cell) == _folded(name)]
        if len(places) == 1:
            return places[0]
        problem = f"has {len(places)} columns named {name!r}" if places else f"has no column {name!r}"
        names = ", ".join(repr(cell[:40]) for cell in self.names[:50])
        advice = f". For several columns, write [{name}]" if "," in name and not places else ""
        raise ValueError(f"{self.path} {problem}. Its header, row {self.header_row}, has {names}{advice}")

    def others(self, names: Sequence[str]) -> list[str]:
        """The names of all columns but these."""
        taken = {self.place(name) for name in names}
        for place in (place for place, name in enumerate(self.names) if not name):
            if row := next((row for row, cells in self._rows() if cells[place].strip()), None):
                raise ValueError(
                    f"{self.path}, row {row}: column {place + 1} has a value, but no name in the header. "
                    "Name it, or list the input columns"
                )
        return [name for place, name in enumerate(self.names) if name and place not in taken]

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, blank = len(self.names), None
        for row, cells in islice(self._records(self.delimiter, strict=True), self.header_row, None):
            if len(cells) != width or not cells[0].strip():
                if not "".join(cells).strip():
                    blank = blank or row
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    lost = f", and none for column {self.names[-1]!r}" if len(cells) < width else ""
                    raise ValueError(
                        f"{self.path}, row {row}: it has {len(cells)} cells where the header has "
                        f"{width}{lost}. It starts with {cells[0][:40]!r}"
                    )
            if blank and width == 1:  # In a single column, an empty row is an empty cell.
                yield blank, [""]
            yield row, cells

    def read(
        self,
        numbers: Sequence[str],
        labels: Sequence[str],
        verbatim: bool = False,
        advice: dict[str, str] | None = None,
    ) -> dict[str, NDArray]:
        """The columns `numbers` as float64, and `labels` as text, which may be empty only if `verbatim`.

        A column's `advice` ends the message if even its first cell is text.
        """
        places = {name: self.place(name) for name in (*numbers, *labels)}
        reader = Numbers(self.dialect.decimal, "." if self.delimiter == "," else None)
        parts: dict[str, list[NDArray]] = {name: [] for name in places}
        as_text: Any = partial(np.array, dtype=object) if verbatim else _labels
        records, step = self._rows(), max(16, CHUNK_CELLS // len(self.names))
        while chunk := list(islice(records, step)):
            rows, table = zip(*chunk, strict=True)
            columns = list(zip(*table, strict=False))
            reader.learn(columns[places[name]] for name in numbers)
            for name, place in places.items():
                try:
                    parts[name].append((reader.read if name in numbers else as_text)(columns[place]))
                except BadCellError as error:
                    index, problem = error.args
                    if problem.endswith(NOT_A_NUMBER) and not index:
                        problem += (advice or {}).get(name, "")
                    raise ValueError(f"{self.path}, column {name!r}, row {rows[index]}: {problem}") from None
            starts_long_file = len(rows) == step and all(len(chunks) == 1 for chunks in parts.values())
            may_be_plain = starts_long_file and not verbatim and (reader.mark or reader.likely) == "."
            if may_be_plain and (whole := self._read_plain(places, numbers)) is not None:
                return whole
        if not all(parts.values()):
            raise ValueError(f"{self.path} has no rows below its header, row {self.header_row}")
        result = {name: np.concatenate(chunks) for name, chunks in parts.items()}
        if _ends_in_totals(columns[0], [result[name] for name in numbers]):
            raise ValueError(f"{self.path}, row {rows[-1]}: this looks like a row of totals; remove it")
        return result

    def _read_plain(self, places: dict[str, int], numbers: Sequence[str]) -> dict[str, NDArray] | None:
        """The same columns by NumPy's much quicker parser, or None if any row needs more care."""
        numeric = {places[name] for name in numbers}
        dtype = np.dtype([("", float if place in numeric else object) for place in range(len(self.names))])
        layout: dict[str, Any] = {"delimiter": self.delimiter, "quotechar": '"', "skiprows": self.header_row}
        try:
            with self.path.open(encoding=self.dialect.encoding) as file:
                table = np.loadtxt(file, dtype, comments=None, ndmin=1, **layout)
            columns = [table[field] for field in dtype.names or ()]
            if len(columns) == 1 or not all(map(_is_plain, columns)):
                return None
            result = {
                name: columns[place] if place in numeric else _labels(columns[place].tolist())
                for name, place in places.items()
            }
        except ValueError:
            return None
        first_cells = columns[0].tolist() if columns[0].dtype == object else [""]
        return None if _ends_in_totals(first_cells, [result[name] for name in numbers]) else result


def _is_plain(column: NDArray) -> bool:
    """NumPy takes "inf" for a number, and lets a stray quote swallow the rows below it."""
    if column.dtype != object:
        return bool(np.isfinite(column).all())
    text = "".join(column.tolist())
    return '"' not in text and "\n" not in text


def _ends_in_totals(first_cells: Sequence[str], columns: list[NDArray]) -> bool:
    if _TOTAL.fullmatch(first_cells[-1].strip()) and first_cells.count(first_cells[-1]) == 1:
        return True
    if len(columns) < 2 or len(columns[0]) < 5 or all(abs(c[-1]) <= abs(c[:-1]).max() for c in columns):
        return False
    return all(abs(column[-1] - column[:-1].sum()) <= 1e-3 * abs(column[-1]) for column in columns)


def _labels(cells: Sequence[str]) -> NDArray:
    tidied = {cell: _tidy(cell) for cell in dict.fromkeys(cells)}
    for cell, label in tidied.items():
        if not label or label in SPREADSHEET_ERRORS:
            problem = f"{label} is a spreadsheet's error, not a label" if label else "the cell is empty"
            raise BadCellError(cells.index(cell), problem)
    return np.array([tidied[cell] for cell in cells], object)
