"""Find rows that summarise a table, such as its totals, and so are no data."""

import re

import numpy as np
from numpy.typing import NDArray

_TOTAL = r"(.+ |sub-?)?totals?|sum"
_NAME = re.compile(rf"({_TOTAL}|mean|average|avg|median|count|std\.? ?(dev)?|(min|max)(imum)?)[.:]?", re.I)


def first_summary(columns: list[NDArray]) -> int | None:
    """The index of the first summary among the rows of these columns of numbers and of text."""
    numeric = [np.nan_to_num(column) for column in columns if column.dtype != object]
    rows = [row for column in columns if column.dtype == object for row in _named(column, numeric)]
    # A total, under any name or none, is the largest number of some column.
    for row in {int(abs(column).argmax()) for column in numeric} if len(numeric) > 1 else ():
        for run in (slice(row + 1), slice(None, row - 1 if row else None, -1)):
            part = [column[run] for column in numeric]
            # In a series that doubles, the row before is near the sum of its predecessors too.
            if len(part[0]) > 4 and _is_sum(part, -1) and not _is_sum(part, -2, tolerance=0.1):
                rows.append(row)
    return min(rows, default=None)


def _named(cells: NDArray, numeric: list[NDArray]) -> list[int]:
    """The first of any closing rows that are named for a statistic. A lone Max is a person."""
    start = len(cells)
    while start and _NAME.fullmatch(str(cells[start - 1]).strip()):
        if len(same := (cells == cells[start - 1]).nonzero()[0]) > 1:
            # A name that recurs is a label, unless its rows are subtotals.
            run = [column[same[-2] + 1 : same[-1] + 1] for column in numeric]
            start = same[0] if len(run[0]) > 2 and _is_sum(run, -1) and any(c.any() for c in run) else start
            break
        start -= 1
    is_person = start == len(cells) - 1 and str(cells[-1]).strip() in ("Max", "Min")
    return [] if is_person or start == len(cells) else [int(start)]


def _is_sum(columns: list[NDArray], row: int, tolerance: float = 1e-3) -> bool:
    return all(abs(column[row] - column[:row].sum()) <= tolerance * abs(column[row]) for column in columns)
