"""Read rows from tensors, datasets, named arrays and files."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_tasks.data import examples
from lightning_tasks.data.csv_file import CsvFile, Dialect
from lightning_tasks.data.rows import Rows, labels, numbers
from torchkreg.core import checks


@dataclass(frozen=True)
class Columns:
    """What to take from a source with names. With `inputs` None, every other column is one."""

    inputs: list[str] | None
    targets: list[str]
    group: str | None
    weight: str | None
    classify: bool

    def __post_init__(self) -> None:
        for name in set(self.inputs or ()) & set(self.targets):
            raise ValueError(f"the column {name!r} cannot be both an input and a target")
        if self.classify and len(self.targets) > 1:
            raise ValueError(f"classes come from one target column; got {self.targets}")

    @property
    def besides_inputs(self) -> list[str]:
        return [*self.targets, *filter(None, (self.group, self.weight))]


def is_file(source: Any) -> bool:
    return isinstance(source, str | PathLike) and not str(source).startswith(examples.PREFIX)


def read(source: Any, role: str, columns: Columns, dialect: Dialect, workers: int) -> Rows:
    """The rows of the `source` for a `role`: "train", "val", "test" or "predict"."""
    name = title(source, role)
    if isinstance(source, str | PathLike | Mapping) or hasattr(source, "columns"):
        if role != "predict" and not columns.targets:
            raise ValueError(f"name the column of {name} to predict, with targets=[...]")
        if role == "predict" and columns.inputs is None:
            raise ValueError(
                f"name the input columns of {name}, with inputs=[...]: the model does not know them"
            )
        return _from_columns(*_named(source, role, columns, dialect), name)
    if isinstance(source, TensorDataset):
        source = source.tensors
    if isinstance(source, Dataset):
        rows = _from_parts(_stacked(source, workers, name), role, columns.classify, name)
        return rows if isinstance(source, IterableDataset) else replace(rows, dataset=source)
    if isinstance(source, DataLoader):
        raise TypeError(f"{role} takes a dataset, not a DataLoader: pass its `dataset`")
    is_parts = isinstance(source, tuple) or (isinstance(source, list) and role != "predict")
    return _from_parts(list(source) if is_parts else [source], role, columns.classify, name)


def text_columns(source: Any, names: list[str], inputs: list[str], dialect: Dialect) -> list[list[str]]:
    """The columns `names` of a source for prediction, as the text that it holds."""
    table: Mapping[str, Any]
    if is_file(source) and Path(source).suffix.lower() != ".npz":
        table = CsvFile(Path(source), [*names, *inputs], 1, dialect).read([], names, verbatim=True)
    else:
        table = _named(source, "predict", Columns(names, [], None, None, False), dialect)[0]
    return [[str(cell) for cell in np.asarray(table[name]).tolist()] for name in names]


def title(source: Any, role: str) -> str:
    """What messages call a source."""
    return str(source) if isinstance(source, str | PathLike) else f"the {role} data"


def _named(source: Any, role: str, columns: Columns, dialect: Dialect) -> tuple[Mapping[str, Any], Columns]:
    """The wanted columns by name, and `columns` with its inputs listed."""
    name, others = title(source, role), columns.besides_inputs
    if not is_file(source):
        table = examples.load(source, role) if isinstance(source, str) else source
        return _select({str(key): table[key] for key in table}, columns, name)
    path = Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"the {role} file {path} does not exist")
    if path.suffix.lower() == ".npz":
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not an npz file, as numpy.savez writes them")
        with np.load(path, allow_pickle=False) as arrays:
            return _select(arrays, columns, name)
    file = CsvFile(path, [*others, *(columns.inputs or ())], len(others) + 1, dialect)
    inputs = file.others(others) if columns.inputs is None else columns.inputs
    numeric = [*inputs, *([] if columns.classify else columns.targets), *filter(None, [columns.weight])]
    advice = dict.fromkeys(inputs, ". If the column is no input, list those that are, with inputs=[...]")
    advice |= dict.fromkeys(columns.targets, ". For classes, use DiscriminantTask or SmootherClassifierTask")
    table = file.read(numeric, [column for column in others if column not in numeric], advice=advice)
    return table, replace(columns, inputs=inputs)


def _select(table: Mapping[str, Any], columns: Columns, name: str) -> tuple[Mapping[str, Any], Columns]:
    others, chosen = columns.besides_inputs, {}
    inputs = [key for key in table if key not in others] if columns.inputs is None else columns.inputs
    for column in (*inputs, *others):
        if column not in table:
            raise ValueError(f"{name} has no column {column!r}. It has {', '.join(map(repr, table))}")
        try:
            chosen[column] = table[column]
        except ValueError as error:
            raise ValueError(f"{name}, column {column!r}, cannot be read: {error}") from None
    return chosen, replace(columns, inputs=inputs)


def _from_columns(table: Mapping[str, Any], columns: Columns, name: str) -> Rows:
    if not columns.inputs:
        raise ValueError(f"{name} has no input column beside {', '.join(map(repr, table))}")
    titles = {column: f"{name}, column {column!r}," for column in table}

    def joined(names: list[str]) -> Tensor:
        parts = [numbers(table[column], titles[column]) for column in names]
        _require_same_rows(dict(zip(names, parts, strict=True)), name)
        if len(parts) == 1:
            return parts[0]
        dtype = torch.float64 if not all(part.is_floating_point() for part in parts) else None
        return torch.cat([part.reshape(len(part), -1).to(dtype or part.dtype) for part in parts], 1)

    y: Any = None
    if columns.targets:
        first = columns.targets[0]
        y = labels(table[first], titles[first]) if columns.classify else joined(columns.targets)
    groups, weights = ((table[c], titles[c]) if c else (None, "") for c in (columns.group, columns.weight))
    rows = _rows(joined(columns.inputs), y, groups, weights, name)
    return replace(rows, inputs=columns.inputs, targets=columns.targets)


def _from_parts(parts: list[Any], role: str, classify: bool, name: str) -> Rows:
    if role == "predict":
        parts = parts[:1]
    elif not 2 <= len(parts) <= 4 or parts[1] is None:
        raise ValueError(f"{name} must be (x, y), (x, y, groups) or (x, y, groups, weights)")
    x, y, groups, weights = [*parts, None, None, None][:4]
    y = None if y is None else (labels if classify else numbers)(y, f"y of {name}")
    x = numbers(x, f"x of {name}")
    return _rows(x, y, (groups, f"groups of {name}"), (weights, f"weights of {name}"), name)


def _rows(x: Tensor, y: Any, groups: tuple[Any, str], weights: tuple[Any, str], name: str) -> Rows:
    """`groups` and `weights` each come with what to call them."""
    ids = None if groups[0] is None else checks.as_groups(labels(*groups), groups[1])
    masses = None if weights[0] is None else numbers(*weights).double()
    _require_same_rows({"x": x, "y": y, "groups": ids, "weights": masses}, name)
    if masses is not None:
        checks.require_shape(masses, weights[1], (len(x),), "one weight for each row")
        checks.require_weights(masses, weights[1])
    return Rows(x.unsqueeze(-1) if x.ndim == 1 else x, y, ids, masses)


def _require_same_rows(parts: dict[str, Any], name: str) -> None:
    lengths = {key: len(part) for key, part in parts.items() if part is not None}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parts of {name} differ in their number of rows: {lengths}")


def _stacked(dataset: Dataset, workers: int, name: str) -> list[Any]:
    """Each place of the dataset's items, over all rows."""
    loader = DataLoader(dataset, 1024, num_workers=workers, generator=torch.Generator())
    batches = [batch if isinstance(batch, list | tuple) else [batch] for batch in loader]
    if not batches or not isinstance(batches[0][0], Tensor):
        raise ValueError(f"{name} must have items (x, y), where x is a tensor or an array")
    return [
        torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)
        for parts in zip(*batches, strict=True)
    ]
