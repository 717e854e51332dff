"""The data module."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from lightning_tasks.arguments import plain
from lightning_tasks.data import absent, sources
from lightning_tasks.data.batches import Batches
from lightning_tasks.data.csv_file import Dialect
from lightning_tasks.data.rows import Rows
from torchkreg.core.checks import size
from torchkreg.embeddings import Table
from torchkreg.embeddings.base import head

Source = str | Path | Any
Names = list[str | int] | str | int  # YAML reads a name such as 2024 as a number.
EVALUATION_ROWS, EVALUATION_ELEMENTS = 2**20, 2**24
_TRAINING_OPTIONS = ("group", "weight", "target_shape", "batch_size", "dtype", "seed")


class KernelDataModule(LightningDataModule):
    """Rows for a task. The training rows are also its support.

    A source is the path of a CSV or npz file, a data frame or a dict of named columns, a tuple
    (x, y), (x, y, groups) or (x, y, groups, weights), a dataset of such tuples, or "example:NAME".
    For `predict`, x alone will do.

    Args:
        train: The source to train on.
        val: The source to validate on, or the share of `train` to hold out. Groups are held out whole.
        test: The source to test on.
        predict: The source to predict for.
        inputs: The input columns. By default those of the trained task, or else all other columns.
        targets: The target columns. By default those of the trained task.
        group: A column of labels. In training, a row sees no row with its own label.
        weight: A column of non-negative sample weights.
        target_shape: The shape of one target, where its columns hold a matrix row by row.
        batch_size: Training rows in a step, on each rank.
        eval_batch_size: The same for validation, test and prediction. By default as many as
            hold 16 million numbers, up to a million.
        dtype: The precision for inputs and targets. By default their own, which for CSV is float64.
        decimal: The decimal mark of CSV files. By default it is told from the cells.
        encoding: The encoding of CSV files.
        num_workers: Processes that read a dataset.
        seed: Decides the held-out rows, the order of the batches, and each step's support.
    """

    def __init__(
        self,
        train: Source | None = None,
        val: float | Source | None = None,
        test: Source | None = None,
        predict: Source | None = None,
        *,
        inputs: Names | None = None,
        targets: Names | None = None,
        group: str | None = None,
        weight: str | None = None,
        target_shape: Sequence[int] | None = None,
        batch_size: int = 256,
        eval_batch_size: int | None = None,
        dtype: Literal["float32", "float64"] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str = "utf-8-sig",
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if isinstance(val, int | float) and not 0 <= val < 1:
            raise ValueError(f"val, as a share of the training rows, must be from 0 to below 1; got {val}")
        if dtype not in (None, "float32", "float64"):
            raise ValueError(f"dtype must be 'float32', 'float64' or None; got {dtype!r}")
        size(batch_size, "batch_size")
        size(eval_batch_size, "eval_batch_size")
        self.held_out = val if isinstance(val, int | float) else 0
        val = None if isinstance(val, int | float) else val
        self.sources = {"train": train, "val": val, "test": test, "predict": predict}
        self.inputs, self.targets = as_names(inputs), as_names(targets)
        self.group, self.weight = group, weight
        self.target_shape, self.batch_size, self.eval_batch_size = target_shape, batch_size, eval_batch_size
        self.dtype, self.dialect = dtype, Dialect(encoding, decimal)
        self.num_workers, self.seed = num_workers, seed
        self._read: dict[str, tuple[sources.Columns, Rows]] = {}
        self._place = {"step": 0}

    def rows(self, role: str, task: Any) -> Rows:
        """The rows for "train", "val", "test" or "predict", checked for the `task`."""
        splits = role in ("train", "val") and self.held_out > 0
        read = "train" if splits else role
        source, columns = self.sources[read], self._columns(read, task)
        if source is None:
            raise ValueError(f"the data module has no {read} data: pass {read}=... (--data.{read})")
        if read not in self._read or not _covers(*self._read[read], columns):
            rows = sources.read(source, read, columns, self.dialect, self.num_workers)
            if read == "train" and columns.table is not None:
                columns.table.learn(rows.x, rows.weights)  # From all rows, before a task tries it on a few.
            self._read[read] = (
                self._columns(read, task),
                rows.with_copies_grouped() if read == "train" else rows,
            )
        rows, name = self._read[read][1], sources.title(source, read)
        rows = replace(rows, x=self._cast(rows.x))
        if isinstance(rows.y, Tensor):
            with absent.original_numbers(rows.present):
                rows = replace(rows, y=self._targets(rows.y, role, task, name))
        rows = rows.split(self.held_out, self.seed)[role == "val"] if splits else rows
        return task.weighted(rows) if role == "train" else rows

    def has_labels(self) -> bool:
        """Whether the training rows have one named target, of text or booleans."""
        source, columns = self.sources["train"], (self.inputs, self.targets or [], self.group, self.weight)
        return source is not None and sources.has_labels(
            source, sources.Columns(*columns, False), self.dialect
        )

    def _columns(self, role: str, task: Any) -> sources.Columns:
        inputs = _in_known_order(self.inputs, task.facts.inputs)
        table = first if isinstance(first := head(task.layer.embedding), Table) else None
        schema = () if table is None else tuple(table.columns.schema)
        if role == "predict":
            return sources.Columns(inputs, [], None, None, False, table, schema)
        targets = _in_known_order(self.targets, task.facts.targets) or []
        group = self.group if role == "train" else None
        return sources.Columns(inputs, targets, group, self.weight, task.classifies, table, schema)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(getattr(torch, self.dtype)) if self.dtype and tensor.is_floating_point() else tensor

    def _targets(self, y: Tensor, role: str, task: Any, name: str) -> Tensor:
        shape = self.target_shape
        if role != "train" and task.layer.is_fitted:
            shape = task.layer.support_targets.shape[1:]
        if shape is not None and math.prod(shape) != y[0].numel():
            raise ValueError(f"{name} has {y[0].numel()} numbers in each target, which is not {tuple(shape)}")
        y = self._cast(y if shape is None else y.reshape(len(y), *shape))
        return task.checked_targets(y, f"the targets of {name}, counting data rows from 0")

    def _batches(self, role: str) -> Batches:
        trainer = self.trainer
        if trainer is None:
            raise RuntimeError("the batches depend on the task: pass this data module to a Trainer")
        task: Any = trainer.lightning_module
        rows = task.encoded(self.rows(role, task))
        width = rows.x[0].numel() + (task.layer.support_targets[0].numel() if task.layer.is_fitted else 0)
        most = max(1, min(EVALUATION_ROWS, EVALUATION_ELEMENTS // width))
        length = self.batch_size if role == "train" else self.eval_batch_size or most
        seed = self.seed if role == "train" else None
        pin = trainer.strategy.root_device.type == "cuda"
        return Batches(rows, length, seed, trainer.global_rank, trainer.world_size, pin, self.num_workers)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._place = {"step": 0}

    def state_dict(self) -> dict[str, Any]:
        """The `step`, since Lightning restores a loader's state only in the middle of a run.

        The `options` say how the training rows were taken, for the command line to take them so again.
        """
        options = {name: getattr(self, name) for name in _TRAINING_OPTIONS} | {"val": self.held_out or None}
        return {**self._place, "options": plain(options)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._place["step"] = state_dict["step"]

    def train_dataloader(self) -> Batches:
        batches = self._batches("train")
        batches.place = self._place
        return batches

    def val_dataloader(self) -> Batches | list:
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        if self.held_out and self.trainer is not None and not fitting:
            self._require_same_split(self.trainer.lightning_module)
        if not fitting or self.held_out or self.sources["val"] is not None:
            return self._batches("val")
        warnings.filterwarnings("ignore", "Total length of `list` across")  # Lightning's answer to this list.
        return []

    def _require_same_split(self, task: Any) -> None:
        if not task.layer.is_fitted:
            return
        x, stored = self.rows("train", task).x, task.layer.support_inputs.cpu()
        x = x[task.layer.ranks.own(task.layer.ranks.counts(stored))] if task.layer.ranks.size > 1 else x
        if x.shape != stored.shape or not x.to(stored.dtype).allclose(stored, 0, 0, equal_nan=True):
            raise ValueError(
                f"the task was not fitted with this val={self.held_out} of these rows held out, so it may "
                "have seen them: give val a source of its own"
            )

    def test_dataloader(self) -> Batches:
        return self._batches("test")

    def predict_dataloader(self) -> Batches:
        return self._batches("predict")


def as_names(names: Any) -> list[str] | None:
    """Column names as a list of strings, from one or several."""
    return None if names is None else [*map(str, [names] if isinstance(names, str | int) else names)]


def _in_known_order(given: list[str] | None, known: list[str] | None) -> list[str] | None:
    """A trained model's own columns, unless others are `given`."""
    return known if given is None or sorted(given) == sorted(known or ()) else given


def _covers(read: sources.Columns, rows: Rows, wanted: sources.Columns) -> bool:
    """Whether `rows`, which were `read` as those columns, are the `wanted` ones."""
    return wanted in (read, replace(read, inputs=rows.inputs))
