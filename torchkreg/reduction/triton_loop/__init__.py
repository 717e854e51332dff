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
    sizes = rows[0].shape[1], columns[0].shape[1], leaves, programs, partial.most_splits
    options = {"num_warps": variant.tile.warps, "num_stages": variant.tile.stages, "enable_fp_fusion": True}
    launch = binding.compiled(variant)[(batch * programs * variant.chunks,)]
    launch(rows, columns, visit.scale, plan, partial.results, *sizes, **options)
    return partial


def _fill(name: str, visit: Pass, sum_features: bool, dtype: torch.dtype, outs: tuple[Tensor, ...]) -> None:
    with torch.cuda.device_of(visit.rows.points):
        for part, expanded in _by_method(visit):
            variant = variants.choose(name, part, expanded, sum_features)
            splits.merge(variant, part, _run(variant, part, dtype), outs)


def average(visit: Pass) -> tuple[Tensor, Tensor]:
    """See `Loop.average`. In float32, a log mass under the kernel's floor is only known to be so."""
    points = visit.rows.points
    mean = points.new_empty(*points.shape[:2], visit.columns.features.shape[2])
    log_mass = points.new_empty(points.shape[:2], dtype=torch.float64)
    _fill("average", visit, True, torch.float64, (mean, log_mass))
    return mean, log_mass


def backward(visit: Pass, sum_features: bool) -> tuple[Tensor, Tensor, Tensor]:
    """See `Loop.backward`."""
    points = visit.rows.points
    grad_points, grad_bandwidth = points.new_empty(points.shape), points.new_empty(points.shape[:2])
    sums = points.new_empty(*points.shape[:2], visit.columns.features.shape[2] * sum_features)
    _fill("backward", visit, sum_features, points.dtype, (grad_points, grad_bandwidth, sums))
    return grad_points, grad_bandwidth, sums
