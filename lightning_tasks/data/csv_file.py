"""The header and the rows of a CSV file, as programs and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path

from lightning_tasks.data import numbers

DELIMITERS = ",;\t|"
HEADER_ROWS = 100  # How far down the header may be.


@dataclass(frozen=True)
class Dialect:
    """What a file cannot say about itself. `decimal` is ".", "," or None to tell from the cells."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.', ',' or None; got {self.decimal!r}")


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().lstrip("\ufeff"))


def _folded(name: str) -> str:
    return " ".join(tidy(name).casefold().split())


class CsvFile:
    """A file whose header is the first row that has all the `wanted` names, and at least `width` in all.

    Messages number rows as a spreadsheet does, from 1 at the top of the file.

    Attributes:
        names: The header's cells, up to the last that is not empty.
        header_lines: How many lines come before the data.
    """

    def __init__(self, path: Path, wanted: Sequence[str], width: int, dialect: Dialect) -> None:
        self.path, self.dialect = path, dialect
        folded, candidates = set(map(_folded, wanted)), []
        for delimiter in DELIMITERS:
            for row, lines, cells in islice(self._records(delimiter, strict=False), HEADER_ROWS):
                filled = [_folded(cell) for cell in cells if tidy(cell)]
                found = len(folded.intersection(filled))
                # If no row has any of the names, the first of the widest is the header to report.
                fit = found, min(len(filled), max(2, width)) if found else len(filled)
                candidates.append((fit, row, lines, delimiter, cells))
        if not any(fit[1] for fit, *_ in candidates):
            raise ValueError(f"{path} is empty")
        best = max(sorted(candidates, key=itemgetter(1)), key=itemgetter(0))
        _, self.header_row, self.header_lines, self.delimiter, cells = best
        self.names = [tidy(cell) for cell in cells]
        while not self.names[-1]:
            self.names.pop()
        if len(cells) == 1 and dialect.decimal == ",":
            self.delimiter = ";"

    def _records(self, delimiter: str, strict: bool) -> Iterator[tuple[int, int, list[str]]]:
        """Each row's number, the number of its last line, and its cells."""
        # The csv module skips spaces before an opening quote, but not after a closing one.
        row, padded = 0, re.compile(rf'" +(?=[{delimiter}\r\n]|$)')
        try:
            with self.path.open(encoding=self.dialect.encoding, newline="") as file:
                lines = (padded.sub('"', line) if '" ' in line else line for line in file)
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
                for row, cells in enumerate(reader, 1):
                    yield row, reader.line_num, cells
        except csv.Error as error:
            if strict:
                raise ValueError(f"{self.path}, row {row + 1}: {error}; check its quotes") from None
        except (UnicodeError, LookupError):
            raise ValueError(
                f"{self.path} is not {self.dialect.encoding.removesuffix('-sig')} text. Save it as "
                "'CSV UTF-8', or name its encoding, such as encoding='cp1252' or 'utf-16'"
            ) from None

    def place(self, name: str) -> int:
        """Which column has this `name`, if need be but for case and spaces."""
        places = [place for place, cell in enumerate(self.names) if cell == tidy(name)]
        places = places or [place for place, cell in enumerate(self.names) if _folded(cell) == _folded(name)]
        if len(places) == 1:
            return places[0]
        problem = f"has {len(places)} columns named {name!r}" if places else f"has no column {name!r}"
        names = ", ".join(repr(cell[:40]) for cell in self.names[:50])
        advice = f". For several columns, write [{name}]" if "," in name and not places else ""
        raise ValueError(f"{self.path} {problem}. Its header, row {self.header_row}, has {names}{advice}")

    def others(self, names: Sequence[str], weight: str | None) -> list[str]:
        """The names of all columns but these."""
        taken = {self.place(name) for name in names}
        for place in (place for place, name in enumerate(self.names) if not name):
            rows = self.rows(weight=None if weight is None else self.place(weight))
            if row := next((row for row, cells in rows if cells[place].strip()), None):
                raise ValueError(
                    f"{self.path}, row {row}: column {place + 1} has a value, but no name in the header. "
                    "Name it, or list the input columns"
                )
        return [name for place, name in enumerate(self.names) if name and place not in taken]

    def decimal_mark(self, numeric: Sequence[int], weight: int | None, rows: int | None = None) -> str | None:
        """That of the first number that leaves no doubt. Commas between cells suggest points within them."""
        cells = (cells[place] for _, cells in islice(self.rows(numeric, weight), rows) for place in numeric)
        seen = (marks[0] for cell in cells if not cell.isdigit() and len(marks := numbers.marks(cell)) == 1)
        return self.dialect.decimal or next(seen, "." if self.delimiter == "," else None)

    def rows(self, numeric: Sequence[int] = (), weight: int | None = None) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each data row. A row whose `weight` is 0 comes as zeros."""
        width, blank, previous = len(self.names), None, 0
        zeros = ["0" if name else "" for name in self.names]
        for row, line, cells in self._records(self.delimiter, strict=True):
            if line > previous + 1 and self._swallows_rows(cells, numeric):
                raise ValueError(f"{self.path}, row {row}: a cell takes in the rows below; check its quotes")
            previous = line
            if row <= self.header_row:
                continue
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
            yield row, zeros if weight is not None and numbers.is_zero(cells[weight]) else cells

    def _swallows_rows(self, cells: list[str], numeric: Sequence[int]) -> bool:
        """Two stray quotes make a valid cell. Unlike a note's, its lines would pass for rows."""
        width = len(self.names)
        for place, cell in enumerate(cells if numeric else ()):
            text = self.delimiter.join([""] * place + [cell] + [""] * (width - 1 - place))
            rows = [row for line in text.splitlines() if len(row := line.split(self.delimiter)) >= width]
            if sum(all(numbers.marks(row[k].strip() or "0") for k in numeric) for row in rows) > 1:
                return True
        return False
