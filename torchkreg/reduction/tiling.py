"""Work on many rows a tile at a time, in bounded memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchkreg.core.tracing import is_plain, is_traced

# Elements in a tile's largest temporary. A CPU wants it in cache, a GPU wants few launches.
TILE_ELEMENTS = {"cpu": 2**17, "cuda": 2**25}


def row_slices(rows: int, elements_per_row: int, device: torch.device) -> Iterator[slice]:
    """Split `rows` queries into tiles of bounded size."""
    fitting = TILE_ELEMENTS.get(device.type, TILE_ELEMENTS["cuda"]) / max(1, elements_per_row)
    step = int(max(1, fitting, min(32, 4 * fitting)))  # A tile of very few rows rereads the points too often.
    return (slice(start, start + step) for start in range(0, rows, step))


def map_rows(
    tile: Callable[[slice], tuple[Tensor, ...]],
    rows: int,
    elements_per_row: int,
    device: torch.device,
    dim: int,
) -> tuple[Tensor, ...]:
    """Concatenate `tile(rows)` over tiles along `dim`. A large job recomputes each tile in backward."""
    slices = list(row_slices(rows, elements_per_row, device))
    if len(slices) <= 1:
        return tile(slice(None))
    if is_plain():
        return _filled(tile, slices, rows, dim)
    large = len(slices) > (32 if device.type == "cpu" else 8)
    recompute = large and not is_traced()
    parts = [checkpoint(tile, rows, use_reentrant=False) if recompute else tile(rows) for rows in slices]
    return tuple(torch.cat(part, dim) for part in zip(*parts, strict=True))


def _filled(
    tile: Callable[[slice], tuple[Tensor, ...]], slices: list[slice], rows: int, dim: int
) -> tuple[Tensor, ...]:
    """Unlike `cat`, this never holds the result twice, so the allocator can reuse its pages."""
    results: list[Tensor] = []
    for part in slices:
        pieces = tile(part)
        results = results or [p.new_empty(*p.shape[:dim], rows, *p.shape[dim:][1:]) for p in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result.narrow(dim, part.start, piece.shape[dim]).copy_(piece)
    return tuple(results)
