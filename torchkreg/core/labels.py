"""Class labels of any kind, as indices and back."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.tracing import is_concrete

MANY_CLASSES = 20  # More distinct fractions than this are taken for measurements.


def as_labels(labels: Any, name: str = "y", validate: bool = True) -> Tensor | np.ndarray:
    """Numbers and booleans as a tensor, and strings as an array. A missing label is an error."""
    if isinstance(labels, list | tuple) and labels and all(isinstance(row, Tensor) for row in labels):
        labels = torch.stack(list(labels))
    if not isinstance(labels, Tensor):
        array = np.ma.filled(labels.astype(object), np.nan) if np.ma.is_masked(labels) else np.asarray(labels)
        if array.dtype.kind not in "biuf":
            # NumPy would turn the numbers and gaps in a list of strings into strings.
            array = _of_one_kind(
                array if isinstance(labels, np.ndarray) else np.asarray(labels, object), name
            )
        if array.dtype.kind == "U":
            return array
        labels = array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array
    labels = checks.as_tensor(labels, name).detach()
    if validate and labels.is_floating_point() and is_concrete():
        checks.require_finite(labels, name, max(1, labels.ndim))
    return labels


def _of_one_kind(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind == "U":
        return array
    items = list(array.ravel())
    for row, label in enumerate(items):
        if not isinstance(label, str | int | float | np.number | np.bool_) or label != label:
            raise ValueError(f"{name} has {label!r} in row {row}; a label is a number, a boolean or a string")
        if isinstance(label, str) != isinstance(items[0], str):
            raise ValueError(
                f"{name} mixes strings and numbers: {items[0]!r} in row 0, {label!r} in row {row}"
            )
    return np.array(items).reshape(array.shape)


@dataclass(frozen=True)
class Labels:
    """The distinct `classes` in increasing order, and the name of their torch dtype, or "str"."""

    classes: tuple[Any, ...]
    dtype: str

    @classmethod
    def of(cls, labels: Any, name: str = "y") -> Self:
        """The classes that occur in `labels`. There must be at least two."""
        labels = as_labels(labels, name)
        if isinstance(labels, Tensor):
            found = cls(tuple(labels.unique().tolist()), str(labels.dtype).removeprefix("torch."))
            if len(found) > MANY_CLASSES and labels.is_floating_point() and labels.frac().any():
                raise ValueError(
                    f"{name} has {len(found)} distinct continuous values, which are not class labels; "
                    "use KernelRidge for regression"
                )
        else:
            found = cls(tuple(np.unique(labels).tolist()), "str")
        if len(found) < 2:
            got = f"only one class, {found.classes[0]!r}" if found.classes else "no class"
            raise ValueError(f"{name} has {got}; a discriminant needs at least two")
        return found

    def __len__(self) -> int:
        return len(self.classes)

    def encode(self, labels: Any, name: str = "y", validate: bool = True) -> Tensor:
        """The int64 index of each label. An unknown one is an error, or −1 without `validate`."""
        labels = as_labels(labels, name, validate)
        if isinstance(labels, Tensor) == (self.dtype == "str"):
            indices = torch.full(labels.shape, -1)
        elif isinstance(labels, Tensor):
            classes = self._tensor().to(labels.device, non_blocking=True)
            floats = classes.is_floating_point() or labels.is_floating_point()
            labels = labels.to(classes.dtype) if classes.is_floating_point() else labels
            classes, wide = (t.to(torch.float64 if floats else torch.int64) for t in (classes, labels))
            indices = torch.searchsorted(classes, wide.contiguous()).clamp_max(len(self) - 1)
            indices = indices.masked_fill(classes[indices] != wide, -1)
        else:
            names = np.array(self.classes)
            places = np.searchsorted(names, labels).clip(max=len(self) - 1)
            indices = torch.as_tensor(np.where(names[places] == labels, places, -1))
        if validate and is_concrete() and (indices < 0).any():
            row = int((indices.flatten() < 0).nonzero()[0])
            raise ValueError(
                f"{name} has the label {labels.reshape(-1)[row].item()!r} in row {row}, "
                f"which is not among the classes {list(self.classes)}"
            )
        return indices

    def decode(self, indices: Tensor) -> Tensor | np.ndarray:
        """Labels shaped like `indices`: a tensor of their first dtype, or an array of strings."""
        if self.dtype == "str":
            return np.array(self.classes)[indices.cpu().numpy()]
        return self._tensor().to(indices.device, non_blocking=True)[indices]

    def _tensor(self) -> Tensor:
        return torch.tensor(self.classes, dtype=getattr(torch, self.dtype), device="cpu")
