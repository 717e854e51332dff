"""The GPU's tile loops. A program takes a block of rows past its split of the columns, a tile at a time.

These are plain functions until `binding` gives them a kernel's formulas and a `variants.Variant`.
Tiles come in segments, the leaves of the tree if there is one. Splits take segments in turn, and each
segment is summed on its own, which keeps float32 sums short.
"""

from typing import Any

import triton.language as tl

from torchkreg.reduction.triton_loop.splits import GRAD_BANDWIDTH, MASS, PEAK, SUMS, WEIGHT, deal
from torchkreg.reduction.triton_loop.tables import BANDWIDTH, LEVEL, LOG2_E, NORM, OFFSET, POINTS

INFINITY = tl.constexpr(float("inf"))

UNBOUND: Any = None
ROWS = COLUMNS = AXIS = DTYPE = CHUNKS = SEGMENT = UNBOUND
ROW_LINES = COLUMN_LINES = OUT_LINES = FIRST_FEATURE = FIRST_SUM = UNBOUND
DOUBLE = EXPANDED = GROUPED = PLANNED = SUM_FEATURES = UNBOUND
LINEAR = LEAST_MASS = UNBOUND  # LINEAR is whether log K is proportional to s
xp = log_profile = slope = least_squared_distance = UNBOUND
points = features = UNBOUND  # `parts`, bound to the points and to the features


def locate(counts: Any, results: Any, programs: Any, most_splits: Any) -> Any:
    """This program's batch, block, number of rows, turn among the splits, and results."""
    program = tl.program_id(0) // CHUNKS
    batch, turn = (program // programs).to(tl.int64), program % programs
    count = tl.load(counts + batch)
    blocks, splits = deal(count, ROWS, programs, most_splits)
    split, block = turn // blocks, (turn % blocks).to(tl.int64)
    count = tl.where(split < splits, count - block * ROWS, 0)
    return batch, block, count, (split, splits), results + program.to(tl.int64) * (OUT_LINES * ROWS)


def start_walk(rows: Any, turn: Any, column_count: Any, plan: Any, leaves: Any) -> Any:
    """The first step, the number of steps, and what `next_segment` needs throughout."""
    split, splits = turn
    tiles, home = tl.cdiv(column_count, COLUMNS).to(tl.int32), tl.full((), 0, tl.int32)
    if PLANNED:  # Start at the leaf where the block's first row falls.
        axes, cuts, _centres, _radii, _levels = plan
        node = home + 1
        while node < leaves:
            coordinate = tl.load(rows + (POINTS + tl.load(axes + node)) * ROWS)
            node = 2 * node + (coordinate > tl.load(cuts + node)).to(tl.int32)
        step, steps, home = home, leaves, node - leaves
    else:
        step, steps = split, tl.cdiv(tiles, SEGMENT)
    return step, steps, (split, splits, home, steps, tiles)


def is_negligible(node: Any, block: Any, row_levels: Any, plan: Any) -> Any:
    rows, count, scale = block
    _axes, _cuts, centres, radii, levels = plan
    centre, squared = centres + node.to(tl.int64) * points.WIDTH, tl.zeros_like(row_levels)
    for k in tl.range(0, points.WIDTH, loop_unroll_factor=4):
        difference = tl.load(points.row_line(rows, POINTS + k)) - tl.load(centre + k)
        squared += difference * difference
    nearest = least_squared_distance(squared, tl.load(radii + node)) * scale
    negligible = log_profile(nearest) + tl.load(levels + node) + row_levels < 0
    absent = tl.expand_dims(tl.arange(0, ROWS), AXIS) >= count
    return tl.min(tl.min((negligible | absent).to(tl.int32), 1), 0) == 1


def next_segment(step: Any, walk: Any, block: Any, row_levels: Any, plan: Any) -> Any:
    """The next step, and the range of tiles to visit, which may be empty.

    In a tree, step k stands for leaf `home ^ k`, so each aligned run of `span` steps stands for a node.
    """
    split, splits, home, leaves, tiles = walk
    if PLANNED:
        begin, end, span = tiles, tiles, tl.maximum(step & -step, 1)
        while (step < leaves) & (begin == end):
            leaf = (home ^ step) & -span
            skip = (leaf * SEGMENT >= tiles) | ((split + splits - step % splits) % splits >= span)
            if not skip:  # The node has points, and a step that belongs to this split.
                skip = is_negligible((leaves + leaf) // span, block, row_levels, plan)
            if skip:
                step += span
                span = step & -step
            elif span > 1:
                span = span // 2
            else:
                step, begin, end = step + 1, leaf * SEGMENT, tl.minimum((leaf + 1) * SEGMENT, tiles)
    else:
        step, begin, end = step + splits, step * SEGMENT, tl.minimum((step + 1) * SEGMENT, tiles)
    return step, begin, end


def hold(table: Any, block: Any) -> Any:
    """A block's address, and what `pairs` needs of it."""
    lines, halves, groups, _counts = table
    rows = lines + block * (ROW_LINES * ROWS)
    coordinates = halves + block * (2 * points.WIDTH * ROWS) if EXPANDED else rows + POINTS * ROWS
    ids = tl.load(points.row_line(groups + block * ROWS, 0))
    return rows, (coordinates, points.hold(coordinates), tl.load(points.row_line(rows, NORM)), ids)


def pairs(held: Any, table: Any, index: Any, scale: Any) -> Any:
    """Where a tile's points and features lie; its squared distances, s, and logits in the base of `exp`."""
    coordinates, pieces, norms, ids = held
    lines, halves, groups, _counts = table
    tile = lines + index * (COLUMN_LINES * COLUMNS)
    if EXPANDED:
        columns = halves + index * (2 * points.WIDTH * COLUMNS)
        squared = norms + points.column_line(tile, NORM) - 2 * points.across(coordinates, pieces, columns)
        scale = tl.full((), 1 / (BANDWIDTH * BANDWIDTH), DTYPE)
    else:
        columns = tile + POINTS * COLUMNS
        squared = points.across(coordinates, pieces, columns)
    s, offsets = squared * scale, points.column_line(tile, OFFSET)
    if LINEAR:  # Every factor moves out of the loop, which leaves one instruction.
        logits = squared * in_base(log_profile(scale)) + offsets
    else:
        if EXPANDED:
            s = tl.maximum(s, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if not DOUBLE:  # An overflow would turn a zero weight into NaN.
            s = tl.minimum(s, 1e30, propagate_nan=tl.PropagateNan.ALL)
        logits = in_base(log_profile(s)) + offsets
    if GROUPED:
        logits = tl.where(ids == points.column_line(groups + index * COLUMNS, 0), -INFINITY, logits)
    return columns, tile + FIRST_FEATURE * COLUMNS, squared, s, logits


def in_base(logits: Any) -> Any:
    return logits if DOUBLE else logits * LOG2_E


def exp(logits: Any) -> Any:
    return tl.exp(logits) if DOUBLE else tl.exp2(logits)


def for_each_row(value: Any) -> Any:
    return tl.full((ROWS, 1) if AXIS else (1, ROWS), value, DTYPE)


def flush_average(mass: Any, sums: Any, out: Any, chunk: Any) -> None:
    features.flush(sums, out + (FIRST_SUM + chunk) * ROWS)
    if chunk == 0:
        points.add_to(points.row_line(out, MASS), mass)


def average(
    row_table: Any,
    column_table: Any,
    scales: Any,
    plan: Any,
    results: Any,
    blocks: Any,
    tiles: Any,
    leaves: Any,
    programs: Any,
    most_splits: Any,
) -> None:
    """The lines of `results` are Σ w, the peak, and Σ w · features, with w in units of exp(peak)."""
    batch, block, count, turn, out = locate(row_table[3], results, programs, most_splits)
    if count <= 0:
        return
    rows, held = hold(row_table, batch * blocks + block)
    scale, chunk = tl.load(scales + batch), (tl.program_id(0) % CHUNKS).to(tl.int64) * features.WIDTH
    mass, flushed, sums = for_each_row(0), for_each_row(0), features.zeros()
    # Float32 needs no running peak: a row with less than LEAST_MASS is reduced again in float64.
    peak = for_each_row(-1e308 if DOUBLE else 0)
    step, steps, walk = start_walk(rows, turn, tl.load(column_table[3] + batch), plan, leaves)
    while step < steps:
        levels = -(peak + xp.log(mass if DOUBLE else tl.maximum(flushed, LEAST_MASS)))
        step, begin, end = next_segment(step, walk, (rows, count, scale), levels, plan)
        for index in tl.range(begin, end):
            _columns, values, _squared, _s, logits = pairs(held, column_table, batch * tiles + index, scale)
            if DOUBLE:
                higher = tl.maximum(peak, tl.max(logits, AXIS, keep_dims=True))
                shrink = exp(peak - higher)
                peak, logits = higher, logits - higher
                mass, sums = mass * shrink, features.scaled(sums, shrink)
            weights = exp(logits)
            mass += tl.sum(weights, AXIS, keep_dims=True)
            sums = features.down(sums, weights, None, None, values + chunk * COLUMNS, None)
        if not DOUBLE:
            flush_average(mass, sums, out, chunk)
            flushed, mass, sums = flushed + mass, for_each_row(0), features.zeros()
    if DOUBLE:
        flush_average(mass, sums, out, chunk)
        if chunk == 0:
            tl.store(points.row_line(out, PEAK), peak)


def backward(
    row_table: Any,
    column_table: Any,
    scales: Any,
    plan: Any,
    results: Any,
    blocks: Any,
    tiles: Any,
    leaves: Any,
    programs: Any,
    most_splits: Any,
) -> None:
    """The lines of `results` are Σ W · squared distance, Σ W, Σ W (row − column), and Σ P · features.

    Under the expansion, the third is Σ W · column. Otherwise Σ W is left out.
    """
    batch, block, count, turn, out = locate(row_table[3], results, programs, most_splits)
    if count <= 0:
        return
    rows, held = hold(row_table, batch * blocks + block)
    scale, row_features = tl.load(scales + batch), rows + FIRST_FEATURE * ROWS
    held_features = features.hold(row_features)
    offsets, levels = tl.load(points.row_line(rows, OFFSET)), tl.load(points.row_line(rows, LEVEL))
    step, steps, walk = start_walk(rows, turn, tl.load(column_table[3] + batch), plan, leaves)
    while step < steps:
        step, begin, end = next_segment(step, walk, (rows, count, scale), levels, plan)
        grad_bandwidth, total, grad_points, sums = (
            for_each_row(0),
            for_each_row(0),
            points.zeros(),
            features.zeros(),
        )
        for index in tl.range(begin, end):
            columns, values, squared, s, logits = pairs(held, column_table, batch * tiles + index, scale)
            shares = exp(logits + offsets)
            if SUM_FEATURES:
                sums = features.down(sums, shares, None, None, values, out + FIRST_SUM * ROWS)
            if not DOUBLE:  # The GPU's square root takes a subnormal for zero, and a slope may divide by it.
                s = tl.where(s < 2e-38, 0.0, s)
            weights = shares * (features.across(row_features, held_features, values) * slope(s))
            grad_bandwidth += tl.sum(weights * squared, AXIS, keep_dims=True)
            total += tl.sum(weights, AXIS, keep_dims=True)
            grad_points = points.down(grad_points, weights, held[0], held[1], columns, out + SUMS * ROWS)
        points.add_to(points.row_line(out, GRAD_BANDWIDTH), grad_bandwidth)
        points.flush(grad_points, out + SUMS * ROWS)
        if EXPANDED:
            points.add_to(points.row_line(out, WEIGHT), total)
        if SUM_FEATURES:
            features.flush(sums, out + FIRST_SUM * ROWS)
