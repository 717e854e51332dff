"""Class labels of any kind, as indices and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.data import stand_ins
from torchkreg.core.ranks import ONE_PROCESS, Ranks
from torchkreg.core.tracing import is_concrete

MANY_CLASSES = 20  # More distinct fractions than this are taken for measurements.


def require_classes(labels: int, rows: int, advice: str) -> None:
    """Ids, or numbers that were read as text, would make a class of nearly every row."""
    if labels > max(MANY_CLASSES, rows / 2):
        raise ValueError(
            f"the {rows} training rows have {labels} different labels, too many to be classes. {advice}"
        )


def as_labels(
    labels: Any, name: str = "y", validate: bool = True, weights: Any = None
) -> Tensor | np.ndarray:
    """Numbers and booleans as a tensor, and strings as an array. A missing label is an error.

    A row whose entry of `weights` is 0 takes the label of another, so that its own makes no class.
    """
    if isinstance(labels, list | tuple) and labels and all(isinstance(row, Tensor) for row in labels):
        labels = torch.stack(list(labels))
    if weights is not None:
        labels = with_stand_ins(labels, weights)
    if not isinstance(labels, Tensor):
        array = np.asarray(labels := checks.unmasked(labels, object))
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


def with_stand_ins(labels: Any, weights: Any) -> Any:
    """`data.stand_ins` for labels of any kind."""
    weights = checks.as_tensor(weights, "sample_weight")
    if not isinstance(labels, Tensor):
        if weights.all():
            return labels
        labels = np.asarray(
            checks.unmasked(labels, object), object if isinstance(labels, list | tuple) else None
        )
    if not weights.numel() or not weights.ndim or labels.shape[: weights.ndim] != weights.shape:
        return labels  # The weights will be refused.
    if isinstance(labels, Tensor):
        return stand_ins(labels, weights)
    labels = labels.ravel()[stand_ins(torch.arange(labels.size).view(labels.shape), weights).numpy()]
    return _of_one_kind(labels, "y") if labels.dtype == object else labels


def as_class_weight(class_weight: Any) -> dict[Any, float] | str | None:
    if isinstance(class_weight, Mapping):
        return {k: checks.positive_number(v, f"class_weight[{k!r}]") for k, v in class_weight.items()}
    if class_weight not in (None, "balanced"):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict by label; got {class_weight!r}")
    return class_weight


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
    def of(cls, labels: Any, name: str = "y", ranks: Ranks = ONE_PROCESS) -> Self:
        """The classes that occur in the `labels` of all ranks. There must be at least two."""
        labels = as_labels(labels, name)
        parts = ranks.objects(labels.unique().cpu() if isinstance(labels, Tensor) else np.unique(labels))
        labels = torch.cat(parts) if isinstance(labels, Tensor) else np.concatenate(parts)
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

    def signs(self, indices: Tensor) -> Tensor:
        """±1 codes (...) for two classes, or (..., classes). They are float32, and NaN if unknown."""
        if len(self) == 2:
            return (2.0 * indices - 1).float().masked_fill(indices < 0, torch.nan)
        own = indices[..., None] == torch.arange(len(self), device=indices.device)
        return (2 * own.float() - 1).masked_fill(indices[..., None] < 0, torch.nan)

    def weights(
        self, indices: Tensor, weights: Tensor | None, class_weight: Mapping | str, ranks: Ranks = ONE_PROCESS
    ) -> Tensor:
        """The float64 sample `weights` (..., n), times a factor for each label or those that balance them."""
        weights = (
            torch.ones_like(indices, dtype=torch.float64)
            if weights is None
            else weights.to(indices.device, torch.float64)
        )
        if isinstance(class_weight, Mapping):
            if unknown := [label for label in class_weight if label not in self.classes]:
                raise ValueError(f"class_weight names {unknown}, but the classes are {list(self.classes)}")
            factors = [class_weight.get(label, 1.0) for label in self.classes]
            table = torch.tensor(factors, dtype=torch.float64, device="cpu")
            return weights * table.to(indices.device, non_blocking=True)[indices]
        indices = indices.clamp_min(0)
        totals = ranks.total(
            weights.new_zeros(*indices.shape[:-1], len(self)).scatter_add(-1, indices, weights)
        )
        share = totals.sum(-1, keepdim=True) / (totals > 0).sum(-1, keepdim=True)
        return weights * share / totals.masked_fill(totals == 0, 1).gather(-1, indices)

    def _tensor(self) -> Tensor:
        return torch.tensor(self.classes, dtype=getattr(torch, self.dtype), device="cpu")
