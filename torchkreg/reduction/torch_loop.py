"""The reduction in plain torch, in float64, for any kernel, device and order of derivative."""

import math

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.core.tracing import is_traced
from torchkreg.reduction.dense import LogKernel
from torchkreg.reduction.layout import origin_between
from torchkreg.reduction.tiling import map_rows

SMALL_GPU_WORK = 2**22  # Pairs times coordinates, under which launches are the whole cost.
LOG2_E = math.log2(math.e)  # Where it underflows, `exp` is up to fifty times as slow as `exp2`.


def weigh(
    logits: Tensor,
    log_weights: Tensor | None,
    query_groups: Tensor | None,
    point_groups: Tensor | None,
    supported: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """From log₂ K (..., m, n), which it overwrites: weights that peak at 1, their sums, and log₂ of the peak.

    The last two are (..., m, 1). Unless all are known to be `supported`, a query may have no support. It then
    has the weights 0, the sum 1 and the peak −inf.
    """
    if log_weights is not None:
        logits = logits.add(log_weights.unsqueeze(-2), alpha=LOG2_E)
    if query_groups is not None and point_groups is not None:
        logits = logits.masked_fill(query_groups.unsqueeze(-1) == point_groups.unsqueeze(-2), -torch.inf)
    peak = logits.detach().amax(-1, keepdim=True)
    weights = logits.sub_(peak if supported else peak.nan_to_num(neginf=0)).exp2_()
    mass = weights.sum(-1, keepdim=True)
    return weights, mass if supported else mass.masked_fill(mass == 0, 1), peak


def weighted_mean(weights: Tensor, mass: Tensor, values: Tensor) -> Tensor:
    """The float64 mean (..., m, C) of `values` (..., n, C), under what `weigh` gave."""
    values = values.double()
    if values.shape[-1] == 1 or not (weights.requires_grad or is_traced()):
        return weights @ values / mass
    # One column's offset would swamp what the others add to the weights' gradient.
    origin = origin_between(*values.detach().aminmax(dim=-2, keepdim=True))
    return torch.addcdiv(origin, weights @ (values - origin), mass)


def average(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: Tensor,
    log_weights: Tensor | None,
    query_groups: Tensor | None,
    point_groups: Tensor | None,
    kernel: Kernel,
) -> tuple[Tensor, Tensor]:
    """The mean (B, m, C), in the dtype of `values`, and the float64 log mass (B, m)."""
    small = query.is_cuda and query.shape[1] * points.numel() <= SMALL_GPU_WORK
    log_kernel = LogKernel(points.double(), bandwidth, kernel, values.dtype, wait=not small)
    wide_values = values.double()

    def tile(rows: slice) -> tuple[Tensor, Tensor]:
        groups = None if query_groups is None else query_groups[:, rows]
        weights, mass, peak = weigh(log_kernel(query[:, rows], LOG2_E), log_weights, groups, point_groups)
        return weighted_mean(weights, mass, wide_values), mass.log().add(peak, alpha=1 / LOG2_E).squeeze(-1)

    mean, log_mass = map_rows(tile, query.shape[1], log_kernel.elements_per_query, query.device, dim=1)
    return mean.to(values.dtype), log_mass
