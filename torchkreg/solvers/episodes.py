"""Exact predictions from a batch of small supports, with fixed shapes and no wait for a GPU."""

import math

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel
from torchkreg.core.statistics import column_means
from torchkreg.core.tracing import is_concrete
from torchkreg.reduction import Support
from torchkreg.reduction.dense import WIDE
from torchkreg.solvers import exact
from torchkreg.solvers.operator import kernel_matrix
from torchkreg.solvers.problem import LEAST_WEIGHT, as_right_hand_side, bordered


def positive_weights(support: Support) -> Tensor:
    """The float64 weights (..., n), with a stand-in for 0 that passes no gradient."""
    if support.weights is None:
        return support.points.new_ones(support.points.shape[-2], dtype=torch.float64)
    return support.weights.double().clamp_min(LEAST_WEIGHT)


def predict(
    query: Tensor,
    support: Support,
    query_groups: Tensor | None,
    bandwidth: Tensor,
    penalty: Tensor,
    kernel: Kernel,
    intercept: bool,
    validate: bool,
) -> Tensor:
    """Float64 predictions (..., m, C). Each query is answered by the fit without its own group."""
    points, values, weights = support.points, support.values.double(), positive_weights(support)
    if is_concrete():
        matrices = exact.GRAPH_MATRICES if torch.is_grad_enabled() else exact.SWEEP_MATRICES
        exact.require_room(points.shape[-2], matrices * math.prod(points.shape[:-2]), points.device)
    # Unchecked, the float64 expansion is still finer than the rounding of narrower floats.
    trust = points.dtype != torch.float64 and points.shape[-1] > WIDE
    among, across = (
        kernel_matrix(rows, points, bandwidth, kernel, wait=validate, trust=trust) for rows in (points, query)
    )
    dense = exact.Dense(among + torch.diag_embed(penalty / weights), validate)
    origin: Tensor | float = 0.0
    if intercept:
        origin = column_means(values, weights)
        values = values - origin
    if query_groups is None or support.groups is None:
        solution = bordered(dense, as_right_hand_side(values), intercept)
        return across @ solution[..., :-1, :] + (solution[..., -1:, :] + origin)
    maker, to_offset = exact.without_intercept(dense.inverse()) if intercept else (dense.inverse(), 0)
    left_out = exact.left_out_residuals(maker, maker @ values, support.groups, weights, validate)
    # Leaving a group out is the same as replacing its targets by their left-out predictions.
    influence, own = across @ maker + to_offset, query_groups[..., :, None] == support.groups[..., None, :]
    result = influence @ values - (influence * own) @ left_out + origin
    supported = (~own & (weights > LEAST_WEIGHT)[..., None, :]).any(-1)
    return checks.with_support(result, supported.double().log(), validate)
