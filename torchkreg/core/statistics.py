"""Means, and how far to trust them."""

import math

import torch
from torch import Tensor


def column_means(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """The float64 means (..., 1, k) of `rows` (..., n, k), with any `weights` (..., n), and without a graph.

    They are taken about the first row, since the plain mean of a large constant is not quite that constant.
    """
    first = rows.detach()[..., :1, :].double()
    if weights is None:
        return first + (rows.detach() - first).mean(-2, keepdim=True)
    return first + (weights / weights.sum(-1, keepdim=True)).detach()[..., None, :] @ (rows.detach() - first)


def mean_and_error(
    values: Tensor, weights: Tensor | None = None, groups: Tensor | None = None
) -> tuple[float, float]:
    """The weighted mean of `values` (n,), and its standard error if the groups are independent."""
    shares = torch.ones_like(values) if weights is None else weights.double()
    shares = shares / shares.sum()
    mean = shares @ values
    deviations = shares * (values - mean)
    if groups is not None:
        deviations = torch.bincount(groups.unique(return_inverse=True)[1], deviations)
    units = len(deviations)
    return mean.item(), deviations.norm().item() * math.sqrt(units / (units - 1)) if units > 1 else math.nan
