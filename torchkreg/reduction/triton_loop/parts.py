"""Sums over one part of a table, its points or its features, for a block of rows and a tile of columns.

These are plain functions until `binding` gives them a `variants.Part` and a tile's shape. `block`, `tile`
and `out` are the addresses of the part's first line. A part is read in pieces of STEP lines: one line on
the ordinary cores, or many on the tensor cores. If it is HELD, the rows' pieces and the running sums stay
on the chip, as tuples. If not, they stay in memory.
"""

from typing import Any

import triton.language as tl

UNBOUND: Any = None
ROWS = COLUMNS = AXIS = DTYPE = UNBOUND  # AXIS is that of a tile along which its columns lie
WIDTH = STEP = HELD = DIFFERENCES = HALVES = UNBOUND

DEPTH = tl.constexpr(64)  # Pieces summed at a time, which bounds the rounding error of wide inputs.


def row_line(block: Any, line: Any) -> Any:
    """The addresses of a line, to broadcast along a tile's columns."""
    return block + tl.cast(line, tl.int64) * ROWS + tl.expand_dims(tl.arange(0, ROWS), AXIS)


def column_line(tile: Any, line: Any) -> Any:
    entries = tl.load(tile + tl.cast(line, tl.int64) * COLUMNS + tl.arange(0, COLUMNS))
    return tl.expand_dims(entries, 1 - AXIS)


def row_piece(block: Any, k: Any) -> Any:
    """The addresses of a piece, with its lines where a tile has its columns."""
    return row_line(block, k) + tl.expand_dims(tl.arange(0, STEP), 1 - AXIS) * ROWS


def column_piece(tile: Any, k: Any) -> Any:
    """Several lines, as (STEP, COLUMNS)."""
    within = tl.arange(0, STEP)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(tile + tl.cast(k, tl.int64) * COLUMNS + within)


def load_rows(block: Any, k: Any) -> Any:
    if HALVES:
        rows = tl.load(row_piece(block, k)), tl.load(row_piece(block, WIDTH + k))
    else:
        rows = tl.load(row_piece(block, k))
    return rows


def hold(block: Any) -> Any:
    """The rows' pieces if the part is HELD, and otherwise the first."""
    held: Any = ()
    for k in tl.static_range(0, WIDTH if HELD else 1, STEP):
        held = held + (load_rows(block, k),)
    return held


def product_of_halves(left_high: Any, left_low: Any, right_high: Any, right_low: Any) -> Any:
    # Tensor cores truncate as they add, so each product starts from zero, with its small terms.
    return tl.dot(left_high, right_high, tl.dot(left_low, right_high, tl.dot(left_high, right_low)))


def product(left: Any, right: Any) -> Any:
    return tl.dot(left, right, input_precision="tf32x3" if tl.float32 == DTYPE else "ieee")


def term(rows: Any, tile: Any, k: Any) -> Any:
    if HALVES:
        result = product_of_halves(rows[0], rows[1], column_piece(tile, k), column_piece(tile, WIDTH + k))
    elif STEP > 1:
        result = product(rows, column_piece(tile, k))
    elif DIFFERENCES:
        difference = rows - column_line(tile, k)
        result = difference * difference
    else:
        result = rows * column_line(tile, k)
    return result


def across(block: Any, held: Any, tile: Any) -> Any:
    """For each pair, the sum over the part's lines of squared differences or of products."""
    total = term(held[0], tile, 0)
    if HELD:
        for i in tl.static_range(1, WIDTH // STEP):
            total += term(held[i], tile, i * STEP)
    else:
        for start in range(STEP, WIDTH, DEPTH * STEP):
            partial = tl.zeros_like(total)
            stop = tl.minimum(start + DEPTH * STEP, WIDTH)
            for k in tl.range(start, stop, STEP, loop_unroll_factor=1 if STEP > 1 else 2):
                partial += term(load_rows(block, k), tile, k)
            total += partial
    return total


def zeros() -> Any:
    sums: Any = ()
    for _ in tl.static_range(0, WIDTH if HELD else 1, STEP):
        sums = sums + (tl.full((ROWS, STEP) if AXIS else (STEP, ROWS), 0, DTYPE),)
    return sums


def halve(weights: Any) -> Any:
    """Two float16 numbers for each weight, in a unit that puts each row's largest high in their range."""
    unit = tl.maximum(tl.max(tl.abs(weights), AXIS, keep_dims=True) / 16384, 1e-37)
    weights *= 1 / unit
    high = weights.to(tl.float16)
    return high, (weights - high.to(tl.float32)).to(tl.float16), unit


def weighted(weights: Any, rows: Any, tile: Any, k: Any) -> Any:
    if HALVES:
        high, low, unit = halve(weights)  # The compiler does this once for all pieces.
        columns = tl.trans(column_piece(tile, k)), tl.trans(column_piece(tile, WIDTH + k))
        result = unit * product_of_halves(high, low, columns[0], columns[1])
    elif STEP > 1:
        piece = column_piece(tile, k)
        result = product(weights, tl.trans(piece)) if AXIS else product(piece, weights)
    elif DIFFERENCES:
        result = tl.sum(weights * (rows - column_line(tile, k)), AXIS, keep_dims=True)
    else:
        result = tl.sum(weights * column_line(tile, k), AXIS, keep_dims=True)
    return result


def add_to(addresses: Any, value: Any) -> None:
    # No other thread writes here, so results repeat exactly. The atomic only spares the wait for a load.
    tl.atomic_add(addresses, value.to(addresses.dtype.element_ty), sem="relaxed")


def down(sums: Any, weights: Any, block: Any, held: Any, tile: Any, out: Any) -> Any:
    """For each row and line, add the weighted sum over the tile of its entries, or of row − entry.

    Only DIFFERENCES read `block` and `held`.
    """
    if HELD:
        updated: Any = ()
        for i in tl.static_range(WIDTH // STEP):
            updated = updated + (sums[i] + weighted(weights, held[i] if DIFFERENCES else 0, tile, i * STEP),)
    else:
        updated = sums
        for k in tl.range(0, WIDTH, STEP):
            add_to(row_piece(out, k), weighted(weights, load_rows(block, k) if DIFFERENCES else 0, tile, k))
    return updated


def scaled(sums: Any, factor: Any) -> Any:
    updated: Any = ()
    for i in tl.static_range(WIDTH // STEP):
        updated = updated + (sums[i] * factor,)
    return updated


def flush(sums: Any, out: Any) -> None:
    if HELD:
        for i in tl.static_range(WIDTH // STEP):
            add_to(row_piece(out, i * STEP), sums[i])
