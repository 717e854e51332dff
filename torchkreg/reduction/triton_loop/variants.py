"""How a pass is cut into tiles. It follows from shapes alone, so nothing is tuned at run time.

Every variant keeps within 99 KiB of shared memory, the least that cards from Ampere on offer.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from torchkreg.reduction import plan
from torchkreg.reduction.passes import Pass

SCALARS = 2  # The lines that come before the points in a table, and before the sums in a result.
FEW_POINTS, FEW_FEATURES = 16, 8  # Up to these widths, a thread keeps its rows' lines in registers.
Flags = tuple[bool, bool, bool, bool]  # a variant's `double`, `grouped`, `planned` and `sum_features`


class Part(NamedTuple):
    """The points or the features of a table. See `parts`."""

    width: int  # a multiple of `step`
    step: int = 1
    held: bool = True
    differences: bool = False
    halves: bool = False  # `width` lines of leading float16 halves, then as many of remainders


class Tile(NamedTuple):
    rows: int
    columns: int
    segment: int  # in columns
    warps: int
    stages: int


@dataclass(frozen=True)
class Variant:
    """Everything that a compiled loop is specialised to."""

    name: str  # "average" or "backward"
    kernel: str
    double: bool
    grouped: bool
    planned: bool
    sum_features: bool
    points: Part
    features: Part
    chunks: int  # Programs that share a block's features in `average`, `features.width` to each.
    tile: Tile

    @property
    def expanded(self) -> bool:
        return self.points.halves

    @property
    def first_feature(self) -> int:
        """In a table. Halves lie in a tensor of their own."""
        return SCALARS + self.points.width * (not self.expanded)

    @property
    def column_lines(self) -> int:
        return self.first_feature + self.chunks * self.features.width

    @property
    def row_lines(self) -> int:
        return self.first_feature if self.name == "average" else self.column_lines

    @property
    def first_sum(self) -> int:
        """In a result, where `backward` has the gradient to the points before the sums of features."""
        return SCALARS + self.points.width * (self.name == "backward")

    @property
    def out_lines(self) -> int:
        return self.first_sum + self.chunks * self.features.width * self.sum_features


def _for_tensor_cores(width: int, step: int, held: bool, halves: bool = False) -> Part:
    step = min(step, max(16, 1 << (width - 1).bit_length()))
    return Part(-(-width // step) * step, step, held, halves=halves)


def _points(width: int, expanded: bool) -> Part:
    if not expanded:
        return Part(width, held=width <= FEW_POINTS, differences=True)
    return _for_tensor_cores(width, 64 if width <= 128 else 32, held=width <= 128, halves=True)


def _features(outputs: int, forward: bool, expanded: bool) -> Part:
    if outputs <= FEW_FEATURES or not (forward or expanded):
        return Part(max(1, outputs), held=outputs <= FEW_FEATURES)
    return _for_tensor_cores(min(outputs, 64), 64, True) if forward else _for_tensor_cores(outputs, 32, False)


def _tile(points: Part, features: Part, forward: bool, double: bool, most_rows: int) -> Tile:
    if points.halves:
        if features.step > 1:  # A second stage of both parts would not fit in `backward`.
            return Tile(64, 32, 1024, 4, 2 if forward else 1)
        if features.width > 4 or (not forward and points.width > 64):
            return Tile(64, 32, 1024, 4, 2)
        return Tile(128, 64, 1024, 8, 3) if forward and points.width != 128 else Tile(64, 64, 1024, 4, 2)
    if features.step > 1:
        return Tile(64 if double else 128, 16, 256, 4, 1)
    # One warp, whose threads take up to four rows each to share the loads of a column, as registers allow.
    lines = sum(part.width if part.held else 6 for part in (points, features))
    registers = lines * (1 if forward else 3) * (2 if double else 1)
    rows = 32 if registers > 36 else 64 if registers > 17 or double else 128
    columns = 16
    if points.held and not forward:  # `backward` holds a pair's differences until it has its weight.
        columns //= (2 if points.width > 6 else 1) * (2 if features.held else 1)
    return Tile(min(rows, most_rows), max(4, columns // (2 if double else 1)), 256, 1, 1)


@cache
def _variant(
    name: str, kernel: str, flags: Flags, expanded: bool, width: int, outputs: int, few: bool
) -> Variant:
    (double, _, planned, _), forward = flags, name == "average"
    points, features = _points(width, expanded), _features(outputs, forward, expanded)
    # A shorter block of rows lies closer together, so the plan skips more for it.
    tile = _tile(points, features, forward, double, 32 if few else 64 if planned else 128)
    tile = tile._replace(segment=plan.LEAF) if planned else tile
    return Variant(name, kernel, *flags, points, features, max(1, -(-outputs // features.width)), tile)


def choose(name: str, visit: Pass, expanded: bool, sum_features: bool) -> Variant:
    (_, m, width), outputs = visit.rows.points.shape, visit.columns.features.shape[2]
    grouped = visit.rows.groups is not None and visit.columns.groups is not None
    flags = visit.scale.dtype == torch.float64, grouped, visit.tree is not None, sum_features
    return _variant(name, visit.kernel.name, flags, expanded, width, outputs, m <= 32)
