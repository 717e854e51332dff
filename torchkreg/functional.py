"""The kernel reduction as plain functions of embedded points."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.data import stand_ins
from torchkreg.core.kernels import KernelLike, as_kernel
from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.reduction import Support
from torchkreg.reduction.dense import LogKernel

__all__ = ["KernelAverage", "kernel_average", "kernel_matrix"]


class KernelAverage(NamedTuple):
    """`mean` is (..., m, C), or (..., m) for scalar values. `log_mass` is (..., m)."""

    mean: Tensor
    log_mass: Tensor


def kernel_average(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: float | Tensor = 1.0,
    *,
    kernel: KernelLike = "gaussian",
    weights: Tensor | None = None,
    query_groups: Tensor | None = None,
    point_groups: Tensor | None = None,
    loop: str | None = None,
    validate: bool = True,
) -> KernelAverage:
    """Σ_j w_j K_ij v_j / Σ_j w_j K_ij, and the log of that denominator, in memory linear in m + n.

    K_ij = K(‖query_i − points_j‖ / bandwidth). Leading dimensions broadcast, and the result is
    differentiable in the query, points, values, bandwidth and weights.

    Args:
        query: (..., m, D).
        points: (..., n, D).
        values: (..., n, C), or (..., n) with one dimension fewer than `points`.
        bandwidth: A positive number, or a tensor of shape () or (...).
        kernel: A name, a `Kernel`, or a function from (distance / bandwidth)² to log K.
        weights: (..., n), non-negative. A row of weight 0 is absent, whatever it holds.
        query_groups: (..., m) integers. A query ignores the points of its own group.
        point_groups: (..., n) integers.
        loop: "torch", "numba" or "triton". By default it follows from the device and the size.
        validate: Check the values in the tensors, which waits for a GPU. Without the check, or under
            a tracer, a query with no support outside its group gets NaN rather than an error.
    """
    scalar = values.ndim == 1 or values.ndim == points.ndim - 1
    values = values.unsqueeze(-1) if scalar else values
    validate = validate and is_concrete()
    bandwidth = _checked(query, points, bandwidth, validate)
    if (query_groups is None) != (point_groups is None):
        raise ValueError("query_groups and point_groups must be given together")
    for name, tensor, axis, owner, rows in (
        ("values", values, -2, "points", points),
        ("weights", weights, -1, "points", points),
        ("point_groups", point_groups, -1, "points", points),
        ("query_groups", query_groups, -1, "query", query),
    ):
        if tensor is not None and (tensor.ndim < -axis or tensor.shape[axis] != rows.shape[-2]):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {owner} has {rows.shape[-2]} rows")
        if tensor is not None and tensor.device != points.device:
            raise ValueError(f"{name} is on {tensor.device}, but points is on {points.device}")
        if name.endswith("groups") and tensor is not None and tensor.is_floating_point():
            raise ValueError(f"{name} must hold integers; got {tensor.dtype}")
    checks.require_rows(values, "values")
    if weights is not None:
        if validate:
            checks.require_weights(weights, "weights")
        if not (validate and weights.all()):
            points, values = (_without_absent(rows, weights) for rows in (points, values))
    if validate:
        checks.require_finite(points, "points", points.ndim - 1)
        checks.require_finite(values, "values", values.ndim - 1)
    dtype = checks.precision(query, points, values)
    query_groups, point_groups = (None if t is None else t.long() for t in (query_groups, point_groups))
    weights = None if weights is None else weights.to(checks.precision(weights))
    support = Support(points.to(dtype), values.to(dtype), weights, point_groups, loop=loop)
    mean, log_mass = support.average(query.to(dtype), bandwidth, as_kernel(kernel), query_groups)
    if query_groups is not None:
        mean = checks.with_support(mean, log_mass, validate)
    return KernelAverage(mean.squeeze(-1) if scalar else mean, log_mass.to(dtype))


def kernel_matrix(
    query: Tensor,
    points: Tensor,
    bandwidth: float | Tensor = 1.0,
    *,
    kernel: KernelLike = "gaussian",
    validate: bool = True,
) -> Tensor:
    """K between `query` (..., m, D) and `points` (..., n, D), as a differentiable float64 (..., m, n)."""
    validate = validate and is_concrete()
    bandwidth = _checked(query, points, bandwidth, validate)
    if validate:
        checks.require_finite(points, "points", points.ndim - 1)
    with without_autocast(query.device):
        return LogKernel(points, bandwidth, as_kernel(kernel)).in_tiles(query).exp_()


def _without_absent(rows: Tensor, weights: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(rows.shape[:-1], weights.shape)
    return stand_ins(rows.expand(*shape, -1), weights.expand(shape))


def _checked(query: Tensor, points: Tensor, bandwidth: float | Tensor, validate: bool) -> Tensor:
    """Check the geometry, and return the bandwidth as a float64 tensor beside the points."""
    checks.require_rows(points, "points")
    if min(query.ndim, points.ndim) < 2 or query.shape[-1] != points.shape[-1]:
        raise ValueError(
            f"query and points must have shapes (..., m, D) and (..., n, D); "
            f"got {tuple(query.shape)} and {tuple(points.shape)}"
        )
    if query.device != points.device:
        raise ValueError(f"query is on {query.device}, but points is on {points.device}")
    checks.require_batches(query.shape[:-2], points.shape[:-2], "points")
    if validate:
        checks.require_finite(query, "query", query.ndim - 1)
    if not isinstance(bandwidth, Tensor):
        number = checks.positive_number(bandwidth, "bandwidth") if is_concrete() else bandwidth
        return torch.full((), number, dtype=torch.float64, device=points.device)
    if validate:
        for extreme in bandwidth.detach().aminmax():
            checks.positive_number(extreme, "bandwidth")
    return bandwidth.to(points.device, torch.float64)
