"""The fused loop for the CPU: compiles the tiles for a kernel, and runs them on torch's threads."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchkreg.core import kernels
from torchkreg.reduction import plan, threads
from torchkreg.reduction.numba_loop import lanes, tiles
from torchkreg.reduction.passes import Pass, Side
from torchkreg.reduction.rebind import rebind

BUSY_ROWS = 2**9  # Enough rows to occupy many threads.
PIECE_WORK = 2**19  # Columns are split into pieces of at least this many operations for each row.

# Nothing allocates, so reference counting (`_nrt`), which costs an atomic for each slice, can go.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
_apart = numba.njit(no_cpython_wrapper=True, **_OPTIONS)


def entry_point(function: Callable[..., None], **options: Any) -> Any:
    """`function` compiled on first use, without the GIL, and cached on disk if any folder is writable."""
    dispatcher = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


@cache
def _sums() -> dict[str, Any]:
    return rebind(tiles.APART, _apart, "any", **rebind(tiles.INLINED, inlined, "any"))


@cache
def compiled(kernel_name: str) -> dict[str, Any]:
    """`average` and `backward` for one kernel."""
    kernel = kernels.KERNELS[kernel_name]
    # Numba notices edits only to the file of the function that it caches.
    sources = b"".join(Path(inspect.getfile(module)).read_bytes() for module in (kernels, plan, lanes))
    tag = f"{kernel_name}_{hashlib.sha256(sources).hexdigest()[:8]}"
    profile, slope = rebind([kernel.log_profile, kernel.slope], inlined, tag, xp=lanes).values()
    formulas = rebind([plan.least_squared_distance], inlined, tag, xp=lanes)
    helpers = rebind(tiles.INLINED, inlined, tag, log_profile=profile, slope=slope, **formulas, **_sums())
    entry = partial(entry_point, **_OPTIONS)
    return rebind([tiles.average, tiles.backward], entry, tag, slope=slope, **helpers, **_sums())


def _group_codes(rows: Tensor, columns: Tensor) -> list[np.ndarray]:
    """Group ids as distinct floats, to compare in the same lanes as everything else."""
    ids = torch.cat([rows, columns], 1)
    if ids.min() < 0 or ids.max() >= 2**30:
        ids = ids.unique(return_inverse=True)[1]
    codes = (ids.int() + 2**23).view(torch.float32)
    return [part.numpy() for part in codes.split([rows.shape[1], columns.shape[1]], 1)]


def _side(side: Side, groups: np.ndarray | None, expands: bool, levels: Tensor | None) -> tiles.Side:
    points, scalars = side.points.numpy(), side.offsets.numpy()[..., None]
    if groups is not None or expands or levels is not None:
        scalars = np.concatenate([scalars, np.zeros((*points.shape[:2], 3), points.dtype)], -1)
        if groups is not None:
            scalars[..., tiles.GROUP] = groups
        if expands:
            scalars[..., tiles.NORM] = np.vecdot(points, points)
        if levels is not None:
            scalars[..., tiles.LEVEL] = levels.numpy()
    arrays = points, side.features.numpy(), scalars, side.count.numpy()
    return tiles.Side(*map(np.ascontiguousarray, arrays))


def _buffers(lane_count: int, dtype: Any, *rows: int) -> list[np.ndarray]:
    """Zeroed buffers of vectors, aligned so that no vector straddles a cache line."""
    size = sum(rows) * lane_count
    memory = np.zeros(size + 16, dtype)
    start = -memory.__array_interface__["data"][0] % 64 // memory.itemsize
    vectors, ends = memory[start : start + size].reshape(-1, lane_count), accumulate(rows)
    return [vectors[end - count : end] for count, end in zip(rows, ends, strict=True)]


def _run(name: str, visit: Pass, outputs: Sequence[np.ndarray], *constants: float) -> None:
    (batch, m, width), (_, n, features) = visit.rows.points.shape, visit.columns.features.shape
    scales = visit.scale.numpy()
    dtype, tree = scales.dtype, visit.tree
    expand = np.zeros(batch, bool) if visit.expand is None else visit.expand.numpy()
    codes: list[Any] = [None, None]
    if visit.rows.groups is not None and visit.columns.groups is not None:
        codes = _group_codes(visit.rows.groups, visit.columns.groups)
    expands = visit.expand is not None
    rows = _side(visit.rows, codes[0], expands, None if tree is None else visit.row_levels)
    columns = _side(visit.columns, codes[1], expands, None)
    if tree is None or visit.node_levels is None:
        nothing = np.empty(0, dtype)
        blocks = tiles.Plan(np.empty(0, np.int64), nothing, nothing.reshape(0, 1), nothing, nothing)
    else:
        blocks = tiles.Plan(
            *(t.numpy() for t in (tree.axes, tree.cuts, tree.centres, tree.radii, visit.node_levels))
        )
    loop, lane_count = compiled(visit.kernel.name)[name], lanes.BYTES // dtype.itemsize
    # `four_sums` may address an anchor for any coordinate or feature, even where it uses none.
    tile = max(tiles.TILE, width, features) + 3
    pieces, tasks = len(outputs[0]), batch * -(-m // lane_count)
    settings = blocks, scales, expand, codes[0] is not None

    def work(ranges: Iterator[tuple[int, int]]) -> None:
        buffers = _buffers(lane_count, dtype, width, features, 4, tile, tile)
        scratch = tiles.Scratch(*buffers, *_buffers(lane_count, np.float64, width + features + 8))
        for start, stop in ranges:
            for piece in range(start // tasks, -(-stop // tasks)):
                first, last = max(0, start - piece * tasks), min(tasks, stop - piece * tasks)
                part = columns if pieces == 1 else _piece(columns, piece, pieces)
                loop(first, last, scratch, (rows, part, *settings), *constants, *(o[piece] for o in outputs))

    pairs = tasks * lane_count * n
    cost = pairs * (12 + width + features) * dtype.itemsize / (160 if tree is None else 1600)
    threads.share(work, pieces * tasks, cost)


def _pieces(visit: Pass) -> int:
    """Few rows cannot occupy the threads, so the columns are split too: by shape, for repeatable results."""
    (batch, m, width), n = visit.rows.points.shape, visit.columns.points.shape[1]
    if batch > 1 or visit.tree is not None:
        return 1
    return max(1, min(BUSY_ROWS // max(32, m), n * (12 + width) // PIECE_WORK))


def _piece(columns: tiles.Side, piece: int, pieces: int) -> tiles.Side:
    start, stop = (columns.count[0] * k // pieces for k in (piece, piece + 1))
    points, features, scalars = (table[:, start:stop] for table in columns[:3])
    return tiles.Side(points, features, scalars, np.array([stop - start]))


def average(visit: Pass) -> tuple[Tensor, Tensor]:
    shape, dtype = (_pieces(visit), *visit.rows.points.shape[:2]), visit.scale.numpy().dtype
    outputs = np.empty((*shape, visit.columns.features.shape[2]), dtype), np.empty(shape)
    # A float32 row that ends under the floor is reduced again, so the plan need not serve it.
    least = visit.kernel.float32_floor - 1 if dtype == np.float32 else float(np.finfo(dtype).min)
    _run("average", visit, outputs, least)
    means, log_masses = map(torch.from_numpy, outputs)
    if len(means) == 1:
        return means[0], log_masses[0]
    shares = log_masses.softmax(0).nan_to_num(0.0).unsqueeze(-1)
    return (shares * means).sum(0).to(means.dtype), log_masses.logsumexp(0)


def backward(visit: Pass, sum_features: bool) -> tuple[Tensor, Tensor, Tensor]:
    points = visit.rows.points
    shape = _pieces(visit), *points.shape[:2]
    tails = points.shape[2:], (), (visit.columns.features.shape[2] * sum_features,)
    outputs = [points.new_empty(*shape, *tail) for tail in tails]
    _run("backward", visit, [output.numpy() for output in outputs])
    grad_points, grad_bandwidth, sums = (
        output[0] if len(output) == 1 else output.sum(0) for output in outputs
    )
    return grad_points, grad_bandwidth, sums
