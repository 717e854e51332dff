"""The cells of a table as numbers, whichever library holds them."""

import datetime
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache, cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.labels import MANY_CLASSES

UNSEEN = -1  # The code of text that is not among a column's levels.
KINDS = MISSING, NUMBER, BOOLEAN, DATE, DURATION, TEXT, OTHER = (
    *("missing", "number", "boolean", "date", "duration", "text", "other"),
)

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ].+)?)?")
_FRACTION = re.compile(r"\s*[-+]?\d*\.\d+\s*")
_EPOCH, _DAY = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), datetime.timedelta(1)


def names_of(data: Any) -> list[str] | None:
    """The names of the columns of a data frame or a dict."""
    return [*map(str, data)] if isinstance(data, Mapping) else checks.column_names(data)


def is_numeric(data: Any) -> bool:
    """Whether `data` is a tensor or an array of numbers, and so needs no encoding."""
    return isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind in "iufc")


def split(data: Any, name: str, names: list[str] | None, width: int | None) -> tuple[list[Any], list[int]]:
    """The columns of `data`, and the shape of its rows: none for a single row.

    Only those with these `names` are taken. A flat list is a row if the table's `width` is above 1.
    """
    if isinstance(data, Mapping):
        data = {str(key): column for key, column in data.items()}
        columns = checks.pick(data, names or [*data], name)
        shapes = {key: _array(data[key]).shape for key in names or data}
        if len({*shapes.values()}) != 1 or len(shape := max(shapes.values())) > 1:
            raise ValueError(f"{name} needs flat columns of one length; got the shapes {shapes}")
        return columns, [*shape]
    data = checks.by_name(data, names, name)
    if hasattr(data, "columns"):
        if repeated := [key for key, count in Counter(map(str, data.columns)).items() if count > 1]:
            raise ValueError(f"{name} has several columns named {repeated[0]!r}")
        return [data[key] for key in data.columns], [len(data)]
    array = _array(data)
    if array.ndim == 0 and width != 1:
        raise TypeError(f"{name} must be a data frame, a dict of columns or a dense array; got {data!r:.80}")
    if array.ndim <= 1 and (width or 1) == 1:
        return [data], [*array.shape]
    return [array[..., k] for k in range(array.shape[-1])], [*array.shape[:-1]]


def _array(data: Any) -> NDArray:
    if isinstance(data, Tensor):
        return checks.cast(data, checks.precision(data)).numpy(force=True)
    # NumPy would turn the numbers and gaps in a list with strings into strings.
    return (
        np.array(checks.unmasked(data, object), object)
        if isinstance(data, list | tuple)
        else np.asanyarray(data)
    )


def _parsed(cell: Any) -> tuple[str, float]:
    """A cell's kind, and its number: days for a duration, and days since 1970 in UTC for a date."""
    if isinstance(cell, str):
        text = cell.strip()
        if _ISO_DATE.fullmatch(text):
            with suppress(ValueError):
                return _parsed(datetime.datetime.fromisoformat(text if len(text) > 7 else f"{text}-01"))
        return TEXT if text else MISSING, math.nan
    if cell is None or cell is np.ma.masked or type(cell).__name__ in ("NAType", "NaTType"):
        return MISSING, math.nan
    if isinstance(cell, np.datetime64 | np.timedelta64 | Tensor) and not cell.ndim:
        kind, value = _typed(_array(cell))
    elif isinstance(cell, Real | Decimal | np.bool_):
        kind, value = BOOLEAN if isinstance(cell, bool | np.bool_) else NUMBER, cell
    elif isinstance(cell, datetime.datetime):
        kind, value = DATE, ((cell if cell.tzinfo else cell.replace(tzinfo=datetime.UTC)) - _EPOCH) / _DAY
    elif isinstance(cell, datetime.date):
        kind, value = DATE, (cell - _EPOCH.date()).days
    elif isinstance(cell, datetime.timedelta):
        kind, value = DURATION, cell / _DAY
    else:
        return OTHER, math.nan
    return MISSING if math.isnan(value) else kind, float(value)


def _typed(array: NDArray) -> tuple[str, Any]:
    """`_parsed`, for a whole array of numbers, booleans, dates or durations."""
    if array.dtype.kind == "M":
        return DATE, _typed(array.astype("datetime64[us]") - np.datetime64(0, "us"))[1]
    if array.dtype.kind == "m":
        return DURATION, array.astype("timedelta64[us]") / np.timedelta64(1, "D")
    return BOOLEAN if array.dtype.kind == "b" else NUMBER, array.astype(float)


def _level(cell: Any) -> str:
    """A reader of files may take "7" for text in one file, and for 7 or 7.0 in the next."""
    return str(int(cell) if isinstance(cell, float | np.floating) and cell.is_integer() else cell)


def _each(function: Callable[[Any], Any], cells: NDArray) -> list[Any]:
    of_text = cache(function)
    return [of_text(cell) if isinstance(cell, str) else function(cell) for cell in cells]


class Cells:
    """One column's cells (n,) as they were `given`, with the `kinds` and the float64 `values` of each."""

    def __init__(self, column: Any) -> None:
        array = _array(column).reshape(-1)
        self.given = np.asarray(array)
        self.is_categorical = str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum"))
        if self.given.dtype.kind in "biufMm":
            kind, self.values = _typed(self.given)
            self.kinds = np.where(np.isnan(self.values), KINDS.index(MISSING), KINDS.index(kind))
        else:
            parsed = _each(_parsed, self.given)
            self.kinds = np.array([KINDS.index(kind) for kind, _ in parsed], int)
            self.values = np.array([value for _, value in parsed], float)
        masked = np.ma.getmaskarray(array)
        self.kinds[masked], self.values[masked] = KINDS.index(MISSING), np.nan

    def are(self, *kinds: str) -> NDArray:
        return np.isin(self.kinds, [KINDS.index(kind) for kind in kinds])


@dataclass(frozen=True)
class Column:
    """What one column holds.

    Attributes:
        kind: That of its cells: "missing" if it had none.
        levels: For categories, those that occurred more than once, commonest first.
    """

    name: str
    kind: str
    levels: list[Any] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, name: str, cells: Cells, present: NDArray, is_category: bool) -> Self:
        """The column that most of the `present` (n,) cells suggest."""
        filled = present & ~cells.are(MISSING)
        if not filled.any():
            return cls(name, MISSING)
        kind = KINDS[np.bincount(cells.kinds[filled]).argmax()]
        if not (is_category or cells.is_categorical):
            if kind != TEXT:
                return cls(name, kind)
            _warn_of_numbers(name, cells.given[filled])
        numeric = cells.are(NUMBER, BOOLEAN)[filled].all()
        counts = Counter(cells.values[filled].tolist() if numeric else _each(_level, cells.given[filled]))
        # A level that occurs once is as unseen to the other rows as a new one is to all of them.
        ranked = sorted((-count, level) for level, count in counts.items() if count > 1)
        return cls(name, NUMBER if numeric else TEXT, [level for _, level in ranked])

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels or ())}

    def encode(self, cells: Cells, name: str, present: NDArray | bool) -> NDArray:
        """A float64 (n,) for each cell. One of another kind is an error, or infinite if not `present`."""
        if self.kind == MISSING:
            return np.full(len(cells.values), np.nan)
        if self.kind == TEXT:
            codes = _each(lambda cell: self._codes.get(_level(cell), UNSEEN), cells.given)
            return np.where(cells.are(MISSING), np.nan, codes)
        alike = [NUMBER, BOOLEAN] if self.kind in (NUMBER, BOOLEAN) else [self.kind]
        wrong = ~cells.are(MISSING, *alike) | cells.are(OTHER) | np.isinf(cells.values)
        for row in (wrong & present).nonzero()[0][:1]:
            cell = cells.given.item(row)
            place = f"{name} has {cell!r:.60} in column {self.name!r}, row {row}"
            if cells.are(OTHER)[row]:
                raise TypeError(f"{place}. Each cell of this argument must be a string, a number or a time")
            if np.isinf(cells.values[row]):
                raise ValueError(f"{place}. Numbers cannot be infinite; a missing one is NaN")
            raise ValueError(
                f"{place}, but that column holds {self.kind}s. A missing cell is None or NaN. "
                "To fit on a column as categories, name it in Table(categories=...)"
            )
        return np.where(wrong, np.inf, cells.values)


def _warn_of_numbers(name: str, texts: NDArray) -> None:
    """One stray cell in a file makes most readers take a whole column of measurements for text."""
    distinct = set(map(str, texts))
    if sum(bool(_FRACTION.fullmatch(text)) for text in distinct) > max(MANY_CLASSES, len(distinct) / 2):
        warnings.warn(
            f"column {name!r} holds numbers as text, which count as categories. Convert it to numbers, "
            "or name it in Table(categories=...)",
            stacklevel=2,
        )
