"""Several embeddings side by side."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.tracing import is_concrete
from torchkreg.embeddings.base import Embedding, declared, embed


class Product(Embedding):
    """Embeds some columns of (..., columns) by each part, and appends the other columns as they are.

    Args:
        parts: Pairs of an embedding and the index, or indices, of its columns.

    Example:
        >>> from torchkreg.embeddings import Angles, LonLat
        >>> Product((LonLat(), [0, 1]), (Angles(period=24), 2))(torch.zeros(10, 4)).shape
        torch.Size([10, 6])
    """

    def __init__(self, *parts: tuple[nn.Module, int | Iterable[int]]) -> None:
        super().__init__()
        if not parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
            raise ValueError("Product takes pairs (embedding, columns), such as (LonLat(), [0, 1])")
        self.parts = nn.ModuleList(part for part, _ in parts)
        self.columns = [_indices(columns) for _, columns in parts]
        for part in self.parts:
            if not isinstance(part, nn.Module):
                raise TypeError("a part must be an nn.Module; columns that no part names stay as they are")
            if (declared(part, "input_ndim") or 1) > 1:
                raise ValueError(f"{part!r} takes matrices; give it its sizes and flat=True to take columns")

    def forward(self, x: Any) -> Tensor:
        """Points (..., D) from inputs (..., columns)."""
        x = checks.as_tensor(x, "the input")
        named = [column for columns in self.columns for column in columns]
        if x.ndim == 0 or x.shape[-1] <= max(named):
            raise ValueError(f"Product reads column {max(named)}, but its input has shape {tuple(x.shape)}")
        pairs = zip(self.parts, self.columns, strict=True)
        points = [embed(part, _take(x, columns)) for part, columns in pairs]
        plain = [column for column in range(x.shape[-1]) if column not in named]
        if is_concrete():
            known = [declared(part, "intrinsic_dimension") for part in self.parts]
            self.intrinsic_dimension = len(plain) + sum(
                dimension or min(len(columns), embedded.shape[-1])
                for dimension, columns, embedded in zip(known, self.columns, points, strict=True)
            )
        points += [_take(x, plain)] if plain else []
        dtype = x.dtype if x.is_floating_point() else checks.precision(x)
        return torch.cat([checks.cast(part, dtype) for part in points], -1)

    def arguments(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def extra_repr(self) -> str:
        return f"columns={self.columns}"


def _indices(columns: Any) -> list[int]:
    try:
        indices = [operator.index(c) for c in (columns if isinstance(columns, Iterable) else [columns])]
    except TypeError:
        indices = []
    if not indices or min(indices) < 0:
        raise ValueError(f"a part's columns must be one or more indices, counted from 0; got {columns!r}")
    return indices


def _take(x: Tensor, columns: list[int]) -> Tensor:
    """Slices, since indexing by a list would copy it to the GPU and wait."""
    starts = [k for k, column in enumerate(columns) if k == 0 or column != columns[k - 1] + 1]
    runs = zip(starts, [*starts[1:], len(columns)], strict=True)
    return torch.cat([x[..., columns[start] : columns[stop - 1] + 1] for start, stop in runs], -1)
