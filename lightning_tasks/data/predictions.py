"""Predictions as a CSV file."""

import csv
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from lightning_tasks.data import files, sources
from lightning_tasks.data.module import Names, as_names

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


class PredictionWriter(Callback):
    """Writes what `Trainer.predict` gives to a CSV file: a row for each input row, in the same order.

    The file appears only once it is complete.

    Args:
        path: The file.
        keep: Columns of the data module's `predict` source to copy, such as an id.
        overwrite: Whether a file at `path` may be replaced. The data and the checkpoint never are.
    """

    def __init__(self, path: str | Path, keep: Names | None = None, overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self.keep = as_names(keep) or []
        self._open: ExitStack | None = None

    def on_predict_start(self, trainer: Trainer, task: Any) -> None:
        data: Any = getattr(trainer, "datamodule", None)
        inputs = [trainer.ckpt_path, *getattr(data, "sources", {}).values()]
        files.require_writable(self.path, self.overwrite, inputs)
        if self.keep and data is None:
            raise ValueError("keep takes its columns from a KernelDataModule")
        if not trainer.is_global_zero:
            return
        self._kept, self._written = [], 0
        if self.keep:
            names = data.rows("predict", task).inputs or []
            self._kept = sources.text_columns(data.sources["predict"], self.keep, names, data.dialect)
        with ExitStack() as stack:
            draft = stack.enter_context(files.replacing(self.path, self.overwrite))
            file = stack.enter_context(draft.open("x", encoding="utf-8", newline=""))
            self._writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            self._writer.writerow(map(_as_text, [*self.keep, *_header(task)]))
            self._open = stack.pop_all()

    def on_predict_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._open is None:
            return
        numbers = _columns(outputs.probabilities if task.classifies else outputs)
        start, self._written = self._written, self._written + len(numbers[0])
        texts = [column[start : self._written] for column in self._kept]
        texts += [outputs.labels.tolist()] if task.classifies else []
        self._writer.writerows(zip(*(map(_as_text, column) for column in texts), *numbers, strict=True))

    def on_predict_end(self, trainer: Trainer, task: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        self._close(exception)

    def _close(self, exception: BaseException | None) -> None:
        stack, self._open, self._kept = self._open, None, []
        vars(self).pop("_writer", None)
        if stack is not None:
            stack.__exit__(type(exception) if exception else None, exception, None)


def _header(task: Any) -> list[str]:
    names = task.facts.targets or ["y"]
    if task.classifies:
        return [f"predicted_{names[0]}", *(f"probability_{label}" for label in task.classes)]
    width = task.layer.support_targets[0].numel()
    names = names if len(names) == width else [f"{'_'.join(names)}_{k}" for k in range(width)]
    return [f"predicted_{name}" for name in names]


def _columns(values: Tensor) -> list[list[float]]:
    array = values.reshape(len(values), -1).T.cpu().numpy()
    # Float32 widened to Python's floats would be written with digits that it does not have.
    return (array if values.dtype == torch.float64 else array.astype(str).astype(float)).tolist()


def _as_text(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value
