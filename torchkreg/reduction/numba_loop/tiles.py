"""The CPU's tile loops. A block of rows lies across the vector lanes, and columns stream past it.

These are plain functions until `compiled` binds them to a kernel's formulas. A table has a row for
each point. A scratch buffer has a row for each vector, and spare rows for sums taken four at a time.
"""

import math
from typing import Any, NamedTuple

from torchkreg.reduction.numba_loop.lanes import (
    accumulate,
    every,
    exp,
    full,
    load,
    log,
    magnitude,
    prefetch,
    spread,
    store,
    where,
)
from torchkreg.reduction.plan import LEAF

TILE = 128  # Columns at a time when there is no tree.
DEPTH = 64  # Coordinates summed at a time, which bounds the rounding error of wide inputs.
PRODUCT, SQUARED_DIFFERENCE, WEIGHTED_DIFFERENCE = range(3)
OFFSET, GROUP, NORM, LEVEL = range(4)  # The columns of `Side.scalars`.

log_profile: Any = None
slope: Any = None
least_squared_distance: Any = None


class Side(NamedTuple):
    points: Any
    features: Any
    scalars: Any
    count: Any


class Plan(NamedTuple):
    axes: Any  # empty when there is no tree
    cuts: Any
    centres: Any
    radii: Any
    levels: Any


class Scratch(NamedTuple):
    points: Any  # the block's rows, transposed
    features: Any
    scalars: Any
    logits: Any  # a vector for each column of the tile
    products: Any
    totals: Any  # float64


def add_term(kind: int, total: Any, entry: Any, vector: Any, anchor: Any) -> Any:
    if kind == PRODUCT:
        return total + entry * vector
    if kind == SQUARED_DIFFERENCE:
        return total + (vector - entry) * (vector - entry)
    return total + vector * (anchor - entry)


def four_sums(kind: int, table: Any, first: int, vectors: Any, start: int, stop: int, anchors: Any) -> Any:
    """For four rows i of `table`, the sum over k of a term in table[i, k] and vectors[k]."""
    last = len(table) - 1
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    a = b = c = d = full(vectors, 0)
    for k in range(start, stop):
        vector = load(vectors, k)
        a = add_term(kind, a, spread(table, first, k), vector, load(anchors, first))
        b = add_term(kind, b, spread(table, second, k), vector, load(anchors, second))
        c = add_term(kind, c, spread(table, third, k), vector, load(anchors, third))
        d = add_term(kind, d, spread(table, fourth, k), vector, load(anchors, fourth))
    return a, b, c, d


def sum_across(kind: int, table: Any, vectors: Any, out: Any) -> None:
    """out[j] = the sum of terms over the entries of the tile's column j."""
    width, zero = table.shape[1], full(vectors, 0)
    if width <= 4:  # Unrolled, since the loop's overhead would exceed its arithmetic.
        a, b, c, d = load(vectors, 0), load(vectors, 1), load(vectors, 2), load(vectors, 3)
        for j in range(len(table)):
            total = add_term(kind, zero, spread(table, j, 0), a, zero)
            if width > 1:
                total = add_term(kind, total, spread(table, j, 1), b, zero)
            if width > 2:
                total = add_term(kind, total, spread(table, j, 2), c, zero)
            if width > 3:
                total = add_term(kind, total, spread(table, j, 3), d, zero)
            store(out, j, total)
        return
    for j in range(0, len(table), 4):
        for start in range(0, width, DEPTH):
            stop = min(start + DEPTH, width)
            # Four interleaved rows defeat the hardware's own prefetcher.
            if width > 32:
                for k in range(4 * start, 4 * stop, 64 // table.itemsize):
                    prefetch(table, j + 8, k)
            a, b, c, d = four_sums(kind, table, j, vectors, start, stop, out)
            if start:
                a, b = a + load(out, j), b + load(out, j + 1)
                c, d = c + load(out, j + 2), d + load(out, j + 3)
            store(out, j, a)
            store(out, j + 1, b)
            store(out, j + 2, c)
            store(out, j + 3, d)


def sum_down(kind: int, table: Any, first: int, vectors: Any, anchors: Any, totals: Any, factor: Any) -> None:
    """totals[i] = totals[i] · factor + the sum of terms over entry i of the tile's columns, for i ≥ first."""
    for i in range(first, table.shape[1], 4):
        a, b, c, d = four_sums(kind, table.T, i, vectors, 0, len(table), anchors)
        accumulate(totals, i, factor, a)
        accumulate(totals, i + 1, factor, b)
        accumulate(totals, i + 2, factor, c)
        accumulate(totals, i + 3, factor, d)


def products_across(table: Any, vectors: Any, out: Any) -> None:
    sum_across(PRODUCT, table, vectors, out)


def differences_across(table: Any, vectors: Any, out: Any) -> None:
    sum_across(SQUARED_DIFFERENCE, table, vectors, out)


def products_down(table: Any, first: int, vectors: Any, totals: Any, factor: Any) -> None:
    sum_down(PRODUCT, table, first, vectors, vectors, totals, factor)


def differences_down(table: Any, vectors: Any, anchors: Any, totals: Any) -> None:
    sum_down(WEIGHTED_DIFFERENCE, table, 0, vectors, anchors, totals, 1.0)


def squared_distances(points: Any, scalars: Any, expand: bool, scratch: Any) -> None:
    out = scratch.logits
    if not expand:
        differences_across(points, scratch.points, out)
        return
    products_across(points, scratch.points, out)
    norm = load(scratch.scalars, NORM)
    for j in range(len(points)):
        store(out, j, magnitude(norm + spread(scalars, j, NORM) - 2 * load(out, j)))


def logit(s: Any, scalars: Any, j: int, grouped: bool, groups: Any) -> Any:
    value = log_profile(s) + spread(scalars, j, OFFSET)
    if grouped:
        return where(groups == spread(scalars, j, GROUP), -math.inf, value)
    return value


def weigh(logits: Any, scale: Any, scalars: Any, values: Any, grouped: bool, groups: Any, peak: Any) -> Any:
    """Turn squared distances into weights. Returns the peak, their sum, and that of the first output.

    Float64 weights are relative to a running peak. Float32 needs none, because a row
    whose weights underflow is reduced again.
    """
    shifted = logits.itemsize == 8
    if shifted:
        for j in range(len(values)):
            value = logit(load(logits, j) * scale, scalars, j, grouped, groups)
            store(logits, j, value)
            peak = where(peak > value, peak, value)
    mass = total = full(logits, 0)
    for j in range(len(values)):
        value = load(logits, j)
        weight = exp(value - peak if shifted else logit(value * scale, scalars, j, grouped, groups))
        store(logits, j, weight)
        mass, total = mass + weight, total + weight * spread(values, j, 0)
    return peak, mass, total


def transpose(table: Any, first: int, count: int, out: Any) -> None:
    """Lay a block of rows across the lanes. Spare lanes repeat the last row."""
    for lane in range(out.shape[1]):
        row = min(first + lane, count - 1)
        for k in range(table.shape[1]):
            out[k, lane] = table[row, k]


def begin_block(rows: Any, batch: int, first: int, plan: Any, scratch: Any) -> int:
    """Fill the scratch with a block of rows, and return the leaf where its first row falls."""
    transpose(rows.points[batch], first, rows.count[batch], scratch.points)
    transpose(rows.features[batch], first, rows.count[batch], scratch.features)
    transpose(rows.scalars[batch], first, rows.count[batch], scratch.scalars)
    for i in range(len(scratch.totals)):
        for lane in range(scratch.totals.shape[1]):
            scratch.totals[i, lane] = 0
    node = 1
    while node < len(plan.axes):
        node = 2 * node + (scratch.points[plan.axes[node], 0] > plan.cuts[node])
    return node - len(plan.axes)


def next_tile(step: int, home: int, count: int, plan: Any, scale: Any, row_levels: Any, points: Any) -> Any:
    """The next step, and the range of columns to visit, which is empty at the end.

    Step k stands for leaf `home ^ k`. That order starts at home, moves out through ever larger
    sibling subtrees, and needs no stack: the subtree that starts at k is as tall as k has trailing zeros.
    """
    leaves = len(plan.axes)
    if leaves == 0:
        return step + 1, step * TILE, min((step + 1) * TILE, count)
    span = max(1, step & -step)
    while step < leaves:
        first = (home ^ step) & -span
        node = (leaves + first) // span
        skip = first * LEAF >= count
        if not skip:
            squared = full(points, 0)
            for k in range(len(points)):
                squared = add_term(
                    SQUARED_DIFFERENCE, squared, spread(plan.centres, node, k), load(points, k), squared
                )
            nearest = least_squared_distance(squared, plan.radii[node]) * scale
            skip = every(log_profile(nearest) + plan.levels[node] + row_levels < 0)
        if skip:
            step += span
            span = step & -step
        elif span > 1:
            span //= 2
        else:
            return step + 1, first * LEAF, min((first + 1) * LEAF, count)
    return step, 0, 0


def average(
    start: int, stop: int, scratch: Any, visit: Any, least_log_mass: float, mean: Any, log_mass: Any
) -> None:
    rows, columns, plan, scales, expand, grouped = visit
    lanes, outputs = scratch.logits.shape[1], columns.features.shape[2]
    logits, totals = scratch.logits, scratch.totals
    least, zero = full(logits, least_log_mass), full(logits, 0)
    blocks, mass_row = -(-rows.points.shape[1] // lanes), outputs + 3
    for task in range(start, stop):
        batch, first = task // blocks, task % blocks * lanes
        if first >= rows.count[batch]:
            continue
        home = begin_block(rows, batch, first, plan, scratch)
        scale, groups = full(logits, scales[batch]), load(scratch.scalars, GROUP)
        peak, mass, levels, step = least if logits.itemsize == 8 else zero, zero, -least, 0
        while True:
            step, begin, end = next_tile(
                step, home, columns.count[batch], plan, scale, levels, scratch.points
            )
            if begin >= end:
                break
            scalars, values = columns.scalars[batch, begin:end], columns.features[batch, begin:end]
            squared_distances(columns.points[batch, begin:end], scalars, expand[batch], scratch)
            previous = peak
            if grouped:  # A constant flag lets the compiler take the test out of the inner loop.
                peak, tile_mass, tile_sum = weigh(logits, scale, scalars, values, True, groups, peak)
            else:
                peak, tile_mass, tile_sum = weigh(logits, scale, scalars, values, False, groups, peak)
            # The polynomial is not exactly 1 at 0, and that error would compound over the tiles.
            shrink = where(previous == peak, 1.0, exp(previous - peak))
            accumulate(totals, mass_row, shrink, tile_mass)
            accumulate(totals, 0, shrink, tile_sum)
            if outputs > 1:
                products_down(values, 1, logits, totals, shrink)
            if len(plan.axes):
                mass = mass * shrink + tile_mass
                so_far = peak + log(mass)
                levels = -where(so_far > least, so_far, least)
        store(logits, 0, peak)
        for lane in range(min(lanes, rows.count[batch] - first)):
            total = totals[mass_row, lane]
            log_mass[batch, first + lane] = logits[0, lane] + math.log(total)
            for c in range(outputs):
                mean[batch, first + lane, c] = totals[c, lane] / total if total != 0 else 0


def backward(
    start: int, stop: int, scratch: Any, visit: Any, grad_points: Any, grad_bandwidth: Any, sums: Any
) -> None:
    rows, columns, plan, scales, expand, grouped = visit
    lanes, width = scratch.logits.shape[1], rows.points.shape[2]
    logits, products, totals = scratch.logits, scratch.products, scratch.totals
    blocks = -(-rows.points.shape[1] // lanes)
    bandwidth_row, weight_row, sums_row = width + 3, width + 4, width + 5
    for task in range(start, stop):
        batch, first = task // blocks, task % blocks * lanes
        if first >= rows.count[batch]:
            continue
        home = begin_block(rows, batch, first, plan, scratch)
        scale, groups = full(logits, scales[batch]), load(scratch.scalars, GROUP)
        offsets, levels = load(scratch.scalars, OFFSET), load(scratch.scalars, LEVEL)
        one, step = full(logits, 1), 0
        while True:
            step, begin, end = next_tile(
                step, home, columns.count[batch], plan, scale, levels, scratch.points
            )
            if begin >= end:
                break
            points, scalars = columns.points[batch, begin:end], columns.scalars[batch, begin:end]
            features = columns.features[batch, begin:end]
            squared_distances(points, scalars, expand[batch], scratch)
            products_across(features, scratch.features, products)
            tile_bandwidth = tile_weight = full(logits, 0)
            for j in range(end - begin):
                s = load(logits, j) * scale
                s = where(s > 1e30, 1e30, s)  # An overflow would turn a zero weight into NaN.
                share = exp(logit(s, scalars, j, grouped, groups) + offsets)
                weight = share * (load(products, j) * slope(s))
                store(logits, j, share)
                store(products, j, weight)
                tile_bandwidth, tile_weight = tile_bandwidth + weight * s, tile_weight + weight
            accumulate(totals, bandwidth_row, one, tile_bandwidth)
            accumulate(totals, weight_row, one, tile_weight)
            if expand[batch]:
                products_down(points, 0, products, totals, one)
            else:
                differences_down(points, products, scratch.points, totals)
            if sums.shape[2]:
                products_down(features, 0, logits, totals[sums_row:], one)
        for lane in range(min(lanes, rows.count[batch] - first)):
            grad_bandwidth[batch, first + lane] = totals[bandwidth_row, lane]
            for k in range(width):
                total = totals[k, lane]
                expanded = scratch.points[k, lane] * totals[weight_row, lane] - total
                grad_points[batch, first + lane, k] = expanded if expand[batch] else total
            for c in range(sums.shape[2]):
                sums[batch, first + lane, c] = totals[sums_row + c, lane]


# Inlined into each caller, where constant arguments fold away.
INLINED = (
    add_term,
    four_sums,
    sum_across,
    sum_down,
    squared_distances,
    logit,
    weigh,
    transpose,
    begin_block,
    next_tile,
)
# Compiled apart, which leaves their inner loops all the registers.
APART = products_across, differences_across, products_down, differences_down
