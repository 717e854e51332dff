"""Share the columns among several programs when rows are few, and merge what those programs return.

Each batch has a fixed number of programs. The GPU deals them out to the blocks of rows that take part,
so a handful of rows picked from many still fill the card. Merging in a fixed order makes results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchkreg.reduction.passes import Pass
from torchkreg.reduction.triton_loop.tables import BANDWIDTH, magnification
from torchkreg.reduction.triton_loop.variants import SCALARS, Variant

WARPS = 2**14  # Enough for several waves on the largest cards, so that the last wave matters little.
MOST_SPLITS = 2048
SPLIT_ENTRIES = 2**23  # The most that splitting may make the partial results hold.

# A partial result starts with two lines of scalars: the first pair in `average`, the second in `backward`.
MASS, PEAK, GRAD_BANDWIDTH, WEIGHT, SUMS = map(tl.constexpr, (0, 1, 0, 1, SCALARS))
SPAN, STEP = tl.constexpr(32), tl.constexpr(16)  # rows and lines merged by one program
SIZES = ["m", "lines", "programs", "most_splits", "width", "outputs", "first_output"]


class Partial(NamedTuple):
    results: Tensor  # (B, programs, lines, rows of a block)
    most_splits: int


def allocate(variant: Variant, visit: Pass, dtype: torch.dtype) -> Partial:
    (batch, m, _), n = visit.rows.points.shape, visit.columns.points.shape[1]
    blocks = triton.cdiv(m, variant.tile.rows)
    # With a plan, use fewer splits: each walks the whole tree, and skips by its own part of the mass alone.
    fewer = 8 if variant.planned else 1
    most = max(1, min(MOST_SPLITS, triton.cdiv(n, variant.tile.segment) // fewer))
    wanted = WARPS // (batch * blocks * variant.chunks * variant.tile.warps * fewer)
    affordable = SPLIT_ENTRIES // (batch * blocks * variant.tile.rows * variant.out_lines)
    programs = blocks * max(1, min(wanted, affordable, most))
    return Partial(
        visit.scale.new_zeros(batch, programs, variant.out_lines, variant.tile.rows, dtype=dtype), most
    )


@triton.jit
def deal(count: tl.tensor, rows: tl.tensor, programs: tl.tensor, most_splits: tl.tensor) -> tl.tuple:
    """The blocks that hold `count` rows, and the splits of each. Program k takes block k mod blocks."""
    blocks = tl.maximum(tl.cdiv(count, rows), 1).to(tl.int32)
    return blocks, tl.minimum(programs // blocks, most_splits).to(tl.int32)


@triton.jit
def _locate(results: tl.tensor, counts: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """This program's batch, rows (SPAN, 1) and lines (1, STEP), and where the splits of those rows lie."""
    m, lines, programs, most_splits = sizes
    program, spans, steps = tl.program_id(0).to(tl.int64), tl.cdiv(m, SPAN), tl.cdiv(lines, STEP)
    batch, first = program // (steps * spans), program // steps % spans * SPAN
    count, place = tl.load(counts + batch), tl.arange(0, SPAN)[:, None]
    blocks, splits = deal(count, ROWS, programs, most_splits)
    start = results + (batch * programs + first // ROWS) * lines * ROWS + first % ROWS + place
    parts = start, blocks * lines * ROWS, tl.where(first < count, splits, 0)
    line = program % steps * STEP + tl.arange(0, STEP)[None, :]
    return batch, batch * m + first + place, first + place < count, line, parts


@triton.jit(do_not_specialize=SIZES)
def _merge_average(
    results: tl.tensor,
    counts: tl.tensor,
    mean: tl.tensor,
    log_mass: tl.tensor,
    m: tl.int64,
    lines: tl.int64,
    programs: tl.int64,
    most_splits: tl.int64,
    outputs: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    _, row, live, line, parts = _locate(results, counts, (m, lines, programs, most_splits), ROWS)
    start, stride, splits = parts
    if splits == 0:
        return
    peak = tl.load(start + PEAK * ROWS)
    if mean.dtype.element_ty == tl.float64:
        for split in tl.range(1, splits, loop_unroll_factor=4):
            peak = tl.maximum(peak, tl.load(start + split * stride + PEAK * ROWS))
    mass, sums = tl.zeros((SPAN, 1), tl.float64), tl.zeros((SPAN, STEP), tl.float64)
    for split in tl.range(splits, loop_unroll_factor=4):
        part, factor = start + split * stride, 1.0
        if mean.dtype.element_ty == tl.float64:
            factor = tl.exp(tl.load(part + PEAK * ROWS) - peak)
        mass += factor * tl.load(part + MASS * ROWS)
        sums += factor * tl.load(part + line * ROWS, line < lines, other=0.0)
    wanted = live & (line >= SUMS) & (line < outputs + SUMS)
    tl.store(mean + row * outputs + (line - SUMS), sums / tl.where(mass == 0, 1.0, mass), wanted)
    tl.store(log_mass + row + (line - MASS), peak + tl.log(mass), live & (line == MASS))


@triton.jit(do_not_specialize=SIZES)
def _merge_backward(
    results: tl.tensor,
    counts: tl.tensor,
    scales: tl.tensor,
    points: tl.tensor,
    outs: tl.tuple,
    m: tl.int64,
    lines: tl.int64,
    programs: tl.int64,
    most_splits: tl.int64,
    width: tl.int64,
    outputs: tl.int64,
    first_output: tl.int64,
    ROWS: tl.constexpr,
    EXPANDED: tl.constexpr,
) -> None:
    grad_points, grad_bandwidth, sums = outs
    batch, row, live, line, parts = _locate(results, counts, (m, lines, programs, most_splits), ROWS)
    start, stride, splits = parts
    if splits == 0:
        return
    total, weight = tl.zeros((SPAN, STEP), grad_points.dtype.element_ty), tl.zeros((SPAN, 1), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(start + split * stride + line * ROWS, line < lines, other=0.0)
        if EXPANDED:
            weight += tl.load(start + split * stride + WEIGHT * ROWS)
    is_output = live & (line >= first_output) & (line < first_output + outputs)
    tl.store(sums + row * outputs + (line - first_output), total, is_output)
    scale = 1 / (BANDWIDTH * BANDWIDTH) if EXPANDED else tl.load(scales + batch)
    tl.store(grad_bandwidth + row + (line - GRAD_BANDWIDTH), total * scale, live & (line == GRAD_BANDWIDTH))
    coordinates, is_coordinate = row * width + (line - SUMS), live & (line >= SUMS) & (line < width + SUMS)
    if EXPANDED:
        rows = tl.load(points + coordinates, is_coordinate, other=0.0)
        total = rows * weight - total / magnification(tl.load(scales + batch))
    tl.store(grad_points + coordinates, total, is_coordinate)


def merge(variant: Variant, visit: Pass, partial: Partial, outs: tuple[Tensor, ...]) -> None:
    """Write the rows that take part to the loop's results `outs`, and leave the others as they are."""
    (batch, programs, lines, _), (_, m, width) = partial.results.shape, visit.rows.points.shape
    grid = (batch * triton.cdiv(m, SPAN.value) * triton.cdiv(lines, STEP.value),)
    source, sizes = (partial.results, visit.rows.count), (m, lines, programs, partial.most_splits)
    options = {"ROWS": variant.tile.rows, "enable_fp_fusion": False}
    if variant.name == "average":
        _merge_average[grid](*source, *outs, *sizes, outs[0].shape[2], **options)
    else:
        points, widths = visit.rows.points.contiguous(), (width, outs[2].shape[2], variant.first_sum)
        _merge_backward[grid](
            *source, visit.scale, points, outs, *sizes, *widths, EXPANDED=variant.expanded, **options
        )
