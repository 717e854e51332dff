"""What the columns of a CSV file hold, where they may be other than numbers and may have gaps."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from lightning_tasks.data import dates, numbers
from lightning_tasks.data.csv_file import CsvFile, tidy
from torchkreg.embeddings.cells import BOOLEAN, DATE, NUMBER, TEXT

# Among text these are levels like any other: NA is also Namibia.
GAPS = frozenset(("", "na", "n/a", "#n/a", "nan", "nat", "null"))
# An amount such as $5 or 5% must be refused as a number, since as text it would silently lose its order.
_AMOUNT = re.compile(r"[-+(]?[$€£¥]?\s*[-+]?\d[\d.,' ]*\s*[%$€£¥)]?")
_TRUTHS = {"true": True, "false": False}


def tally(file: CsvFile, names: list[str], weight: str | None) -> dict[str, Counter[str]]:
    """How often each cell occurs in each of these columns, without gaps and rows of weight 0."""
    places, counts = [file.place(name) for name in names], [Counter[str]() for _ in names]
    weights = None if weight is None else file.place(weight)
    for _, cells in file.rows():
        if weights is None or not numbers.is_zero(cells[weights]):
            for place, count in zip(places, counts, strict=True):
                if (cell := tidy(cells[place])).casefold() not in GAPS:
                    count[cell] += 1
    return dict(zip(names, counts, strict=True))


def _kind(cell: str) -> str:
    if dates.looks_like(cell):
        return DATE
    if numbers.marks(cell) or _AMOUNT.fullmatch(cell):
        return NUMBER
    return BOOLEAN if cell.casefold() in _TRUTHS else TEXT


def kind_of(cells: Counter[str]) -> str:
    """That of most `cells`, so that a stray one is a fault and does not turn its column into text."""
    votes = Counter({TEXT: 0})
    for cell, count in cells.items():
        votes[_kind(cell)] += count
    return votes.most_common(1)[0][0]


def _boolean(cell: str) -> bool:
    if cell.casefold() not in _TRUTHS:
        raise ValueError(f"{cell!r} is neither true nor false")
    return _TRUTHS[cell.casefold()]


def parser(kind: str, cells: Counter[str], number: Callable[[str], float]) -> Callable[[str], Any]:
    """What reads one of a column's `cells`, as a `Table` takes it."""
    if kind not in (NUMBER, BOOLEAN, DATE):
        return cache(lambda cell: tidy(cell).replace("\u00a0", " "))
    parse: Any = partial(dates.parse, dates.order_of(cells)) if kind == DATE else _boolean

    def read(cell: str) -> Any:
        if (cell := tidy(cell)).casefold() in GAPS:
            return math.nan if kind == NUMBER else ""
        return number(cell) if kind == NUMBER else parse(cell)

    return read if kind == NUMBER else cache(read)
