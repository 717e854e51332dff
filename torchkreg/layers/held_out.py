"""Validation data, in the form of a fitted layer's own support."""

from typing import Any

from torch import Tensor

from torchkreg.layers.base import KernelLayer
from torchkreg.layers.discriminant import KernelRidgeDiscriminant


def held_out(model: KernelLayer, validation: tuple[Any, Any]) -> tuple[Tensor, Tensor]:
    """The checked inputs (m, ...) and targets (m, ...) of a pair (x, y). Labels become ±1 codes."""
    if not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise TypeError("validation must be a pair (x, y) of held-out inputs and targets")
    x, y = validation
    y = model.encode(y) if isinstance(model, KernelRidgeDiscriminant) else y
    inputs, targets, _ = model._as_support(model._as_query(x), y, leading=1)
    if targets.shape[1:] != model.support_targets.shape[1:]:
        raise ValueError(
            f"each validation target has shape {tuple(targets.shape[1:])}, "
            f"but each row of y has shape {tuple(model.support_targets.shape[1:])}"
        )
    return inputs, targets
