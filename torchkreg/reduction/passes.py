"""What a fused loop is given, and what it must return."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.reduction.plan import Tree


def take_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """The rows `index` (B, k) of `tensor` (B, n, ...)."""
    if len(index) == 1 and tensor.numel():
        return tensor[0].index_select(0, index[0])[None]
    if len(index) == 1:
        return tensor.index_select(1, index[0])
    return tensor[torch.arange(len(index), device=index.device)[:, None], index]


def all_rows(tensor: Tensor) -> Tensor:
    """The `Side.count` that covers every row of `tensor` (B, n, ...)."""
    return torch.full(tensor.shape[:1], tensor.shape[1], device=tensor.device)


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a pass. Tensors are contiguous, and floats share the pass's dtype."""

    points: Tensor  # (B, n, D)
    features: Tensor  # (B, n, F); the forward pass has none for its rows
    offsets: Tensor  # (B, n), added to log K
    groups: Tensor | None  # (B, n) int64; equal pairs are dropped
    count: Tensor  # (B,) int64; only this many leading entries take part

    def take(self, index: Tensor) -> "Side":
        groups = None if self.groups is None else take_rows(self.groups, index)
        points, features, offsets = (take_rows(t, index) for t in (self.points, self.features, self.offsets))
        return Side(points, features, offsets, groups, self.count)


@dataclass(frozen=True)
class Pass:
    """One visit of all pairs, with s = `scale` · ‖row − column‖²."""

    rows: Side
    columns: Side
    kernel: Kernel
    scale: Tensor  # (B,)
    expand: Tensor | None  # (B,) bool: points are centred, and s may come from the expansion
    tree: Tree | None  # over the columns, which are in its order; only when B = 1
    # Skip a node if log K(nearest) + its level + the row's level < 0 for every row of the block. The row's
    # level is −log(mass so far) in `average`, and `row_levels` in `backward`.
    node_levels: Tensor | None = None  # like `tree.radii`
    row_levels: Tensor | None = None  # (B, rows)


class Loop(Protocol):
    """Results for rows past `rows.count` are arbitrary."""

    def average(self, visit: Pass) -> tuple[Tensor, Tensor]:
        """With w = exp(log K + column offset): Σ w · column features / Σ w, as (B, rows, F) in the
        pass's dtype, and log Σ w, as (B, rows) in float64. A row with no weight gives 0 and −inf."""

    def backward(self, visit: Pass, sum_features: bool) -> tuple[Tensor, Tensor, Tensor]:
        """With P = exp(log K + both offsets) and W = P · ⟨row features, column features⟩ · slope(s):
        `grad_points` = Σ W (row − column) as (B, rows, D) and `grad_bandwidth` = Σ W s as (B, rows), up
        to constant factors; and, if asked, Σ P · column features (B, rows, F), in the pass's dtype."""
