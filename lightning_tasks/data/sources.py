"""Read rows from tensors, datasets, named arrays and files."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import length_hint
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from lightning_tasks.data import absent, csv_columns, datasets, examples, kinds
from lightning_tasks.data.csv_file import CsvFile, Dialect
from lightning_tasks.data.rows import Rows, labels, numbers
from torchkreg.core import checks
from torchkreg.embeddings import Table, cells
from torchkreg.learning.auto import holds_labels


@dataclass(frozen=True)
class Columns:
    """What to take from a source with names. With `inputs` None, every other column is one.

    A `table` encodes the inputs, whose codes hold for as long as it has this `schema`.
    """

    inputs: list[str] | None
    targets: list[str]
    group: str | None
    weight: str | None
    classify: bool
    table: Table | None = None
    schema: tuple[cells.Column, ...] = ()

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
        return _from_columns(*_named(source, role, columns, dialect), name, role)
    if isinstance(source, TensorDataset):
        source = source.tensors
    if isinstance(source, Dataset):
        return _from_dataset(source, role, columns.classify, workers, name)
    if isinstance(source, DataLoader):
        raise TypeError(f"{role} takes a dataset, not a DataLoader: pass its `dataset`")
    is_parts = isinstance(source, tuple) or (isinstance(source, list) and role != "predict")
    return _from_parts(list(source) if is_parts else [source], role, columns.classify, name)


def _is_csv(source: Any) -> bool:
    return is_file(source) and Path(source).is_file() and Path(source).suffix.lower() != ".npz"


def has_labels(source: Any, columns: Columns, dialect: Dialect) -> bool:
    """Whether the one target column of a training `source` with names holds text or booleans."""
    if len(columns.targets) != 1:
        return False
    if not _is_csv(source):
        return holds_labels(_named(source, "train", columns, dialect)[0][columns.targets[0]])
    (found,) = kinds.tally(_opened(source, columns, dialect), columns.targets, columns.weight).values()
    return bool(found) and kinds.kind_of(found) in (cells.TEXT, cells.BOOLEAN)


def _opened(source: Any, columns: Columns, dialect: Dialect) -> CsvFile:
    others = columns.besides_inputs
    return CsvFile(Path(source), [*others, *(columns.inputs or ())], len(others) + 1, dialect)


def text_columns(source: Any, names: list[str], inputs: list[str], dialect: Dialect) -> list[list[str]]:
    """The columns `names` of a source for prediction, as the text that it holds."""
    if _is_csv(source):
        file = CsvFile(Path(source), [*names, *inputs], 1, dialect)
        places = [file.place(name) for name in names]
        rows = ([texts[place].strip(" ") for place in places] for _, texts in file.rows())
        return [list(column) for column in zip(*rows, strict=True)]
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
    file = _opened(path, columns, dialect)
    inputs = file.others(others, columns.weight) if columns.inputs is None else columns.inputs
    mixed = _known_kinds(columns.table, inputs) if columns.table is not None else {}
    numeric = [
        *([] if mixed else inputs),
        *([] if columns.classify else columns.targets),
        *filter(None, [columns.weight]),
    ]
    advice = dict.fromkeys(inputs, ". If the column is no input, list those that are, with inputs=[...]")
    advice |= dict.fromkeys(columns.targets, ". For classes, use DiscriminantTask or SmootherClassifierTask")
    texts = [column for column in others if column not in numeric]
    table = csv_columns.read(file, numeric, texts, columns.weight, advice, mixed)
    return table, replace(columns, inputs=inputs)


def _known_kinds(table: Table, inputs: list[str]) -> dict[str, str | None]:
    """A later file is read as the first was: a category stays text even where only 007 occurs."""
    known = {
        k if isinstance(k, str) or k >= len(inputs) else inputs[k]: cells.TEXT
        for k in table.columns.categories
    }
    known |= {column.name: column.kind for column in table.columns.schema}
    return {name: known.get(name) for name in inputs}


def _select(table: Mapping[str, Any], columns: Columns, name: str) -> tuple[Mapping[str, Any], Columns]:
    others, chosen = columns.besides_inputs, {}
    inputs = [key for key in table if key not in others] if columns.inputs is None else columns.inputs
    for column in (*inputs, *others):
        if column not in table:
            raise ValueError(f"{name} has no column {column!r}. It has {', '.join(map(repr, table))}")
        try:
            chosen[column] = table[column]
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{name}, column {column!r}, cannot be read: {error}") from None
    return chosen, replace(columns, inputs=inputs)


def _from_columns(table: Mapping[str, Any], columns: Columns, name: str, role: str) -> Rows:
    if not columns.inputs:
        raise ValueError(f"{name} has no input column beside {', '.join(map(repr, table))}")
    titles = {column: f"{name}, column {column!r}," for column in table}
    table, present = _without_absent_rows(table, columns.weight, titles, name)

    def joined(names: list[str]) -> Tensor:
        parts = [numbers(table[column], titles[column]) for column in names]
        if len(parts) == 1:
            return parts[0]
        dtype = torch.float64 if not all(part.is_floating_point() for part in parts) else None
        return torch.cat([part.reshape(len(part), -1).to(dtype or part.dtype) for part in parts], 1)

    y: Any = None
    groups, weights = ((table[c], titles[c]) if c else (None, "") for c in (columns.group, columns.weight))
    with absent.original_numbers(present):
        if columns.targets:
            first = columns.targets[0]
            y = _labels(table[first], titles[first]) if columns.classify else joined(columns.targets)
        if columns.table is None:
            x = joined(columns.inputs)
        else:
            inputs = _flat({column: table[column] for column in columns.inputs})
            if role == "train":
                columns.table.learn(inputs, weights[0])
            x = columns.table.encode(inputs, name)
        rows = _rows(x, y, groups, weights)
    return replace(rows, inputs=columns.inputs, targets=columns.targets, present=present)


def _flat(table: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays (n, ...) as columns (n,), numbered where there are several."""
    flat = {}
    for name, part in table.items():
        if np.ndim(part) == 1:
            flat[name] = part
        else:
            flat |= {f"{name}_{k}": c for k, c in enumerate(np.asanyarray(part).reshape(len(part), -1).T)}
    return flat


def _from_parts(parts: list[Any], role: str, classify: bool, name: str) -> Rows:
    if role == "predict":
        parts = parts[:1]
    elif not 2 <= len(parts) <= 4 or parts[1] is None:
        raise ValueError(f"{name} must be (x, y), (x, y, groups) or (x, y, groups, weights)")
    titles = {key: f"{key} of {name}" for key in ("x", "y", "groups", "weights")}
    given = {key: part for key, part in zip(titles, parts, strict=False) if part is not None or key == "x"}
    table, present = _without_absent_rows(given, "weights", titles, name)
    groups, weights = ((table.get(key), titles[key]) for key in ("groups", "weights"))
    with absent.original_numbers(present):
        y = (_labels if classify else numbers)(table["y"], titles["y"]) if "y" in table else None
        return replace(_rows(numbers(table["x"], titles["x"]), y, groups, weights), present=present)


def _from_dataset(dataset: Dataset, role: str, classify: bool, workers: int, name: str) -> Rows:
    parts, present = datasets.stacked(dataset, 1 if role == "predict" else None, workers, name)
    with absent.original_numbers(present):
        rows = replace(_from_parts(parts, role, classify, name), present=present)
    if isinstance(dataset, IterableDataset):
        return rows
    return replace(rows, dataset=dataset if present is None else Subset(dataset, present.tolist()))


def _without_absent_rows(
    table: Mapping[str, Any], weight: str | None, titles: dict[str, str], name: str
) -> tuple[Mapping[str, Any], NDArray | None]:
    """The rows that have weight, and their indices unless all do."""
    lengths = {key: length_hint(part) for key, part in table.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parts of {name} differ in their number of rows: {lengths}")
    present = absent.present_rows(table[weight], titles[weight]) if weight and weight in table else None
    if present is None:
        return table, None
    return {key: absent.take(part, present) for key, part in table.items()}, present


def _rows(x: Tensor, y: Any, groups: tuple[Any, str], weights: tuple[Any, str]) -> Rows:
    """`groups` and `weights` each come with what to call them."""
    ids = None if groups[0] is None else checks.as_groups(_labels(*groups), groups[1])
    masses = None if weights[0] is None else numbers(*weights).double()
    return Rows(x.unsqueeze(-1) if x.ndim == 1 else x, y, ids, masses)


def _labels(data: Any, name: str) -> NDArray:
    """As an array, a masked label would pass for its hidden value, and a NaN among strings for "nan"."""
    data = checks.unmasked(data, object)
    if isinstance(data, list | tuple) and any(isinstance(label, str) for label in data):
        labels(np.array(data, object), name)
    return labels(data, name)
