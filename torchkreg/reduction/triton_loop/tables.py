"""Copy a side of a pass into the form that the tile loops read.

A table is (B, blocks, lines, size): for each block of rows or tile of columns, one line for each scalar,
coordinate and feature. Loads are then contiguous, at constant offsets, and need no masks. Padding is zero,
with an offset of −inf. Blocks that no loop will read are left unwritten.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchkreg.reduction.passes import Pass, Side
from torchkreg.reduction.triton_loop.variants import SCALARS, Variant

Table = tuple[Tensor, Tensor, Tensor, Tensor]  # the lines, the float16 halves, the groups, and the counts

# The scalar lines. A tree excludes the expansion, so a row's level and its squared norm share one.
OFFSET, LEVEL, NORM, POINTS = map(tl.constexpr, (0, 1, 1, SCALARS))
LOG2_E = tl.constexpr(math.log2(math.e))  # The GPU's float32 exponential has base 2.
# For the expansion, points are scaled until a bandwidth is this long. Float16 then reaches 255 bandwidths
# from the centre, past any row that float32 is trusted with, and resolves 2e-10 of one.
BANDWIDTH = tl.constexpr(256.0)
LARGEST_HALF = tl.constexpr(torch.finfo(torch.float16).max)
STEP = tl.constexpr(16)  # lines copied at a time


@triton.jit
def magnification(scale: tl.tensor) -> tl.tensor:
    return BANDWIDTH * tl.sqrt_rn(scale)


@triton.jit
def _read(
    source: tl.tensor, entries: tl.tensor, live: tl.tensor, lines: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(source + entries[:, None] * width + lines, live[:, None] & (lines < width), other=0.0)


@triton.jit(do_not_specialize=["n", "width", "outputs", "point_lines", "feature_lines", "half_lines"])
def _pack(
    side: tl.tuple,
    levels: tl.tensor,
    scales: tl.tensor,
    row_counts: tl.tensor,
    table: tl.tuple,
    n: tl.int64,
    width: tl.int64,
    outputs: tl.int64,
    point_lines: tl.int64,
    feature_lines: tl.int64,
    half_lines: tl.int64,
    SIZE: tl.constexpr,
    EXPANDED: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    points, features, offsets, groups = side
    lines, halves, ids, counts = table
    block, place, step = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, STEP)[None, :]
    batch, first = block // tl.cdiv(n, SIZE), block % tl.cdiv(n, SIZE) * SIZE
    count = tl.load(counts + batch)
    if (first >= count) | (tl.load(row_counts + batch) == 0):
        return
    entries, live = batch * n + first + place, first + place < count
    out = lines + block * (POINTS + point_lines + feature_lines) * SIZE + place
    offset = tl.load(offsets + entries, live, other=-float("inf"))
    tl.store(out + OFFSET * SIZE, offset if offset.dtype == tl.float64 else offset * LOG2_E)
    for k in range(0, point_lines, STEP):
        piece = _read(points, entries, live, k + step, width)
        tl.store(out[:, None] + (POINTS + k + step) * SIZE, piece, k + step < point_lines)
    for k in range(0, feature_lines, STEP):
        piece = _read(features, entries, live, k + step, outputs)
        tl.store(out[:, None] + (POINTS + point_lines + k + step) * SIZE, piece, k + step < feature_lines)
    if GROUPED:
        tl.store(ids + block * SIZE + place, tl.load(groups + entries, live, other=0))
    if EXPANDED:  # Two float16 numbers for each coordinate, which keep 22 bits of it.
        factor = magnification(tl.load(scales + batch))
        high_out = halves + block * 2 * half_lines * SIZE + place[:, None]
        norms = tl.zeros((SIZE,), tl.float64)
        for k in range(0, half_lines, STEP):
            piece = _read(points, entries, live, k + step, width) * factor
            norms += tl.sum(piece * piece, 1).to(tl.float64)
            piece = tl.clamp(piece, -LARGEST_HALF, LARGEST_HALF)
            high = piece.to(tl.float16)
            tl.store(high_out + (k + step) * SIZE, high)
            tl.store(high_out + (half_lines + k + step) * SIZE, (piece - high.to(tl.float32)).to(tl.float16))
        tl.store(out + NORM * SIZE, norms.to(tl.float32))
    else:
        tl.store(out + LEVEL * SIZE, tl.load(levels + entries, live, other=0.0))


def _table(variant: Variant, visit: Pass, side: Side, size: int, lines: int, levels: Tensor | None) -> Table:
    """Another tensor stands in for each that the variant lacks, and is never used."""
    batch, n, width = side.points.shape
    blocks, half_lines = triton.cdiv(n, size), variant.points.width
    halves = ids = table = side.points.new_empty(batch, blocks, lines, size)
    if variant.expanded:
        halves = table.new_empty(batch, blocks, 2 * half_lines, size, dtype=torch.float16)
    if variant.grouped:
        ids = table.new_empty(batch, blocks, size, dtype=torch.int64)
    offsets = side.offsets.contiguous()
    groups = offsets if side.groups is None else side.groups.contiguous()
    _pack[(batch * blocks,)](
        (side.points.contiguous(), side.features.contiguous(), offsets, groups),
        offsets if levels is None else levels.contiguous(),
        visit.scale,
        visit.rows.count,
        (table, halves, ids, side.count),
        n,
        width,
        side.features.shape[2],
        variant.first_feature - SCALARS,
        lines - variant.first_feature,
        half_lines,
        size,
        variant.expanded,
        variant.grouped,
        num_warps=triton.cdiv(size, 32),
        enable_fp_fusion=False,
    )
    return table, halves, ids, side.count


def pack_rows(variant: Variant, visit: Pass) -> Table:
    levels = visit.row_levels if variant.planned else None
    return _table(variant, visit, visit.rows, variant.tile.rows, variant.row_lines, levels)


def pack_columns(variant: Variant, visit: Pass) -> Table:
    return _table(variant, visit, visit.columns, variant.tile.columns, variant.column_lines, None)
