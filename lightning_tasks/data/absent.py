"""Rows of weight 0 are absent, whatever they hold."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_tasks.data.rows import numbers
from torchkreg.core import checks


def present_rows(weights: Any, name: str) -> NDArray | None:
    """The indices of the rows that have weight, or None if all do."""
    masses = numbers(weights, name)
    checks.require_shape(masses, name, (len(masses),), "one weight for each row")
    checks.require_weights(masses, name)
    return None if masses.all() else masses.nonzero()[:, 0].numpy()


def take(data: Any, rows: NDArray) -> Any:
    """Some `rows` of unchecked data, which the others must not have turned into text or floats."""
    if isinstance(data, list | tuple):
        return [data[row] for row in rows.tolist()]
    if hasattr(data, "iloc"):  # A categorical column stays one.
        return data.iloc[rows]
    return (data if isinstance(data, Tensor) else np.asanyarray(data))[rows]


@contextmanager
def original_numbers(rows: NDArray | None) -> Iterator[None]:
    """Let a check of these `rows` alone number them as their source does."""
    try:
        yield
    except ValueError as error:
        if rows is None or not (found := re.fullmatch(r"(.* row )(\d+)(.*)", str(error), re.DOTALL)):
            raise
        raise ValueError(f"{found[1]}{rows[int(found[2])]}{found[3]}") from None
