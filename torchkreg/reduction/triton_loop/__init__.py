"""The fused loop for CUDA: copies each side into a table, runs the tiles, and merges their splits.

Nothing waits for the GPU. Counts stay on it, so launches are sized for the most there could be to do,
and programs that find nothing to do end at once.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from torchkreg.reduction.passes import Pass
from torchkreg.reduction.triton_loop import binding, splits, tables, variants
from torchkreg.reduction.triton_loop.variants import Variant


def _by_method(visit: Pass) -> Iterator[tuple[Pass, bool]]:
    """Only the GPU knows where the expansion is safe, so both methods run, each on its own batches."""
    if visit.rows.points.numel() == 0:
        return
    if visit.expand is None or visit.tree is not None or visit.scale.dtype == torch.float64:
        yield visit, False
        return
    count = visit.rows.count * visit.expand
    yield replace(visit, rows=replace(visit.rows, count=count)), True
    yield replace(visit, rows=replace(visit.rows, count=visit.rows.count - count)), False


def _run(variant: Variant, visit: Pass, dtype: torch.dtype) -> splits.Partial:
    rows, columns = tables.pack_rows(variant, visit), tables.pack_columns(variant, visit)
    partial = splits.allocate(variant, visit, dtype)
    batch, programs = partial.results.shape[:2]
    plan, leaves = None, 0
    if (tree := visit.tree) is not None:
        plan, leaves = (tree.axes, tree.cuts, tree.centres, tree.radii, visit.node_levels), len(tree.axes)
    binding.compiled(variant)[(batch * programs * variant.chunks,)](
        rows,
        columns,
        visit.scale,
        plan,
        partial.results,
        rows[0].shape[1],
        columns[0].shape[1],
        leaves,
        programs,
        partial.most_splits,
        num_warps=variant.tile.warps,
        num_stages=variant.tile.stages,
        enable_fp_fusion=True,
    )
    return partial


def average(visit: Pass) -> tuple[Tensor, Tensor]:
    """See `Loop.average`. In float32, a log mass under the kernel's floor is only known to be so."""
    points = visit.rows.points
    mean = points.new_empty(*points.shape[:2], visit.columns.features.shape[2])
    log_mass = points.new_empty(points.shape[:2], dtype=torch.float64)
    with torch.cuda.device_of(points):
        for part, expanded in _by_method(visit):
            variant = variants.choose("average", part, expanded, True)
            splits.merge_average(variant, part, _run(variant, part, torch.float64), mean, log_mass)
    return mean, log_mass


def backward(visit: Pass, sum_features: bool) -> tuple[Tensor, Tensor, Tensor]:
    """See `Loop.backward`."""
    points = visit.rows.points
    grad_points, grad_bandwidth = points.new_empty(points.shape), points.new_empty(points.shape[:2])
    sums = points.new_empty(*points.shape[:2], visit.columns.features.shape[2] * sum_features)
    with torch.cuda.device_of(points):
        for part, expanded in _by_method(visit):
            variant = variants.choose("backward", part, expanded, sum_features)
            splits.merge_backward(
                variant, part, _run(variant, part, points.dtype), grad_points, grad_bandwidth, sums
            )
    return grad_points, grad_bandwidth, sums
