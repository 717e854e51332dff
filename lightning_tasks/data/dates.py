"""Dates as spreadsheets write them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

_DATE = re.compile(
    r"(\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?日?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    r"|\d\d?[-. ]+[a-z]{3,9}[-., ]+(?:\d\d){1,2}|[a-z]{3,9}[-. ]+\d\d?[-, ]+\d{4}|\d{4}-\d\d)"
    r"(?:[T, ]+(\d\d?:.+))?",
    re.I,
)
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"
_DAYS = ("%Y %m %d", _DAY_FIRST, _MONTH_FIRST, "%Y %m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")


def looks_like(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def _parses(text: str, forms: Iterable[str]) -> dict[str, datetime]:
    found = {}
    for form in forms:
        with suppress(ValueError):
            found[form] = datetime.strptime(text, form)
    return found


def _readings(cell: str) -> dict[str, datetime]:
    """What `cell` may mean, by the order of its day, month and year."""
    if not (match := _DATE.fullmatch(cell)):
        return {}
    with suppress(ValueError):
        return {"ISO": datetime.fromisoformat(cell)}
    days = _parses(re.sub(r"[-/., 年月日]+", " ", match[1]).strip(), _DAYS)
    times = _parses(match[2] or "0:00", _TIMES).values()
    return {order: datetime.combine(day, time.time()) for order, day in days.items() for time in times}


def order_of(cells: Iterable[str]) -> str | None:
    """Whether the day or the month comes first, going by the first cell that leaves no doubt."""
    orders = ([*_readings(cell)] for cell in cells)
    return next((found[0] for found in orders if found in ([_DAY_FIRST], [_MONTH_FIRST])), None)


def parse(order: str | None, cell: str) -> str:
    """The date in `cell` in ISO 8601, where its column has this `order`."""
    readings, advice = _readings(cell), "write dates as YYYY-MM-DD"
    if order and readings.keys() & {_DAY_FIRST, _MONTH_FIRST}:
        if order not in readings:
            raise ValueError(f"{cell!r} has its day and month in another order than other cells; {advice}")
        return readings[order].isoformat()
    if len(meanings := {*readings.values()}) > 1:
        raise ValueError(f"{cell!r} could have the day or the month first; {advice}")
    if not meanings:
        raise ValueError(f"{cell!r} is not a valid date with its whole year; {advice}")
    return meanings.pop().isoformat()
