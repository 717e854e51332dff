"""The items of a torch dataset, stacked over all its rows."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_tasks.data import absent


def stacked(
    dataset: Dataset, places: int | None, workers: int, name: str
) -> tuple[list[Any], NDArray | None]:
    """The first `places` of the items that have weight, and the indices of those items unless all do."""
    collate = partial(_collate, places)
    loader = DataLoader(dataset, 1024, num_workers=workers, collate_fn=collate, generator=torch.Generator())
    weights, masked, batches = [], [], []
    for batch_weights, batch_masked, batch in loader:
        weights += batch_weights
        masked += batch_masked
        batches += [batch] if batch else []
    if any(masked):
        raise ValueError(f"{name} has a masked value in row {masked.index(True)}")
    present = absent.present_rows(weights, f"weights of {name}") if weights else None
    if not batches or not isinstance(batches[0][0], Tensor):
        raise ValueError(f"{name} must have items (x, y), where x is a tensor or an array")
    return [
        torch.cat(parts) if isinstance(parts[0], Tensor) else [label for part in parts for label in part]
        for parts in zip(*batches, strict=True)
    ], present


def _collate(places: int | None, items: list[Any]) -> tuple[list[Any], list[bool], list[Any]]:
    """Each item's weight, whether it is masked, and the batch of those that count.

    Torch would drop the masks, and could not stack whatever the absent items hold.
    """
    rows = [list(item[:places]) if isinstance(item, list | tuple) else [item] for item in items]
    weights = [np.ma.asarray(row[3]).tolist() if len(row) == 4 else 1 for row in rows]
    masked = [
        weight != 0 and any(map(np.ma.is_masked, row)) for row, weight in zip(rows, weights, strict=True)
    ]
    present = [row for row, weight in zip(rows, weights, strict=True) if weight != 0]
    return weights, masked, default_collate(present) if present and not any(masked) else []
