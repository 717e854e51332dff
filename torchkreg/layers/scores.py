"""A fitted layer's loss on some of its stored rows, and how far to trust it."""

import math

import torch
from torch import Tensor

from torchkreg.layers.base import KernelLayer
from torchkreg.layers.smoother import ExtrinsicSmoother


def leave_one_out_errors(model: KernelLayer, rows: Tensor | slice = slice(None)) -> Tensor:
    """The squared errors (m,) of stored `rows` (m,), each predicted from all rows outside its group."""
    predictions = (
        model.leave_one_out(rows) if isinstance(model, ExtrinsicSmoother) else model.leave_one_out()[rows]
    )
    return model.errors(predictions, model.support_targets[rows])


def weighted(model: KernelLayer, errors: Tensor, rows: Tensor) -> Tensor:
    """The `errors` (m,) of stored `rows` (m,), scaled so that their mean is the sample-weighted one."""
    weights = model.support_weights
    return errors if weights is None else errors * weights[rows] / weights[rows].mean()


def mean_and_error(
    values: Tensor, weights: Tensor | None = None, groups: Tensor | None = None
) -> tuple[float, float]:
    """The weighted mean of `values` (n,), and its standard error if the groups are independent."""
    shares = torch.ones_like(values) if weights is None else weights.double()
    present = shares > 0
    values, shares = values[present], shares[present] / shares.sum()
    mean = shares @ values
    deviations = shares * (values - mean)
    if groups is not None:
        deviations = torch.bincount(groups[present].unique(return_inverse=True)[1], deviations)
    units = len(deviations)
    return mean.item(), deviations.norm().item() * math.sqrt(units / (units - 1)) if units > 1 else math.nan
