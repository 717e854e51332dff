"""Numbers as spreadsheets write them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

NOT_A_NUMBER = "is not a number"

_FULL_WIDTH = {chr(ord(sign) + 0xFEE0): sign for sign in "0123456789+-.,"}
_PLAIN = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "’": "'", **_FULL_WIDTH})
# With one separator before exactly three digits, a number could be either a fraction or thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}


class BadCellError(ValueError):
    """Its `args` are a cell's place in its column, and what is wrong with it."""


class Numbers:
    """Reads the number cells of one file.

    Args:
        decimal: The decimal mark. With None, the first cell that leaves no doubt decides it.
        likely: The mark to assume if no cell decides.
    """

    def __init__(self, decimal: str | None, likely: str | None) -> None:
        self.mark, self.given, self.likely = decimal, decimal is not None, likely

    def learn(self, columns: Iterable[Sequence[str]]) -> None:
        """Look for the decimal mark in `columns`, unless it is known."""
        for cells in columns:
            if self.mark is not None:
                return
            if re.search("[.,]", "".join(cells)):
                self.mark = next(filter(None, map(_mark_of, cells)), None)

    def read(self, cells: Sequence[str]) -> NDArray[np.float64]:
        """The finite numbers in `cells`, or a `BadCellError`."""
        mark, joined = self.mark or self.likely, "".join(cells)
        if "_" not in joined and (mark == "." or "." not in joined):
            try:
                plain = (cell.replace(",", ".") for cell in cells) if mark == "," else cells
                values = np.fromiter(map(float, plain), np.float64, len(cells))
                if np.isfinite(values).all():
                    return values
            except ValueError:
                pass
        return np.array([self._read_one(place, cell, mark) for place, cell in enumerate(cells)])

    def _read_one(self, place: int, cell: str, mark: str | None) -> float:
        text = cell.translate(_PLAIN).strip()
        if not text:
            raise BadCellError(place, "the cell is empty")
        if _AMBIGUOUS.fullmatch(text) and not self.given and text[-4] != mark:
            raise BadCellError(
                place,
                f"{cell!r} could be a fraction or thousands; say which mark is the decimal one, "
                "with decimal='.' or decimal=','",
            )
        mark = mark or "."
        if _WRITTEN_WITH[mark].fullmatch(text) and re.match(r"[^eE]*\d", text):
            value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
            if np.isfinite(value):
                return value
        if _mark_of(text) not in (None, mark):
            raise BadCellError(place, f"{cell!r} does not have the decimal mark of the other cells, {mark!r}")
        raise BadCellError(place, f"{cell!r} {NOT_A_NUMBER}")


def _mark_of(cell: str) -> str | None:
    text = cell.translate(_PLAIN).strip()
    marks = [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None
