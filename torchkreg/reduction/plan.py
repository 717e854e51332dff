"""The block plan: which blocks of pairs a fused loop may skip.

Points are ordered by median splits, so that each node of a complete binary tree is a contiguous
run with a bounding ball. A loop skips a node when, for every row of its block,

    K(distance to the ball) · (total weight of the support) ≤ tolerance · (the row's mass).

Each skipped point then carries at most its own share of `tolerance` of that row's mass, so the mean
moves by at most `tolerance` of the values' range, however isolated the query is. The forward pass uses
the mass gathered so far, a lower bound that respects weights and groups, and starts at the nearest leaf.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch as xp
from torch import Tensor

from torchkreg.core.kernels import Kernel

LEAF = 64
ROW_BLOCK = 16  # Rows are ordered more finely than leaves, to keep a CPU's block of rows compact.
LOG_TOLERANCE = {torch.float32: math.log(2e-6), torch.float64: math.log(1e-12)}


def least_squared_distance(squared_distance_to_centre: Any, radius: Any) -> Any:
    """A lower bound, safe against rounding, on the squared distance to a ball. Compiled like a profile."""
    gap = xp.sqrt(squared_distance_to_centre) * 0.9999 - radius * 1.0001
    return xp.where(gap > 0, gap * gap, 0.0)


@dataclass(frozen=True)
class Tree:
    """Node 1 is the root, node i has children 2i and 2i + 1, and leaf j is node 2^depth + j.

    Leaf j holds the ordered points j·LEAF to (j + 1)·LEAF. Leaves past the last point are absent,
    and their entries mean nothing.
    """

    order: Tensor  # (n,) the original row of each ordered point
    axes: Tensor  # (2^depth,) the coordinate that each inner node splits
    cuts: Tensor  # (2^depth,) points above the cut belong to the second child
    centres: Tensor  # (2^(depth + 1), D)
    radii: Tensor  # (2^(depth + 1),)

    @property
    def depth(self) -> int:
        return len(self.axes).bit_length() - 1

    def to(self, dtype: torch.dtype) -> "Tree":
        return replace(
            self, cuts=self.cuts.to(dtype), centres=self.centres.to(dtype), radii=self.radii.to(dtype)
        )

    def node_maxima(self, ordered: Tensor) -> Tensor:
        """The largest of `ordered` (n,) within each node."""
        leaves = _pad(ordered, LEAF << self.depth).view(-1, LEAF).amax(1)
        return torch.cat(
            [leaves[:1], *(leaves.view(1 << level, -1).amax(1) for level in range(self.depth + 1))]
        )


def _pad(rows: Tensor, length: int) -> Tensor:
    """Repeat the last row, which changes no maximum and no bounding ball."""
    return torch.cat([rows, rows[-1:].expand(length - len(rows), *rows.shape[1:])])


def _halve(keys: Tensor) -> Tensor:
    """For each row of keys, a permutation that puts the smaller half first."""
    if keys.is_cpu:  # Selection is several times as fast as sorting, and torch has none.
        return torch.from_numpy(np.argpartition(keys.numpy(), keys.shape[1] // 2, axis=1))
    return keys.argsort(1)


def median_splits(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Order points (n, D) by splitting each run along its widest coordinate: (order, axes, cuts)."""
    n, width = points.shape
    depth = max(0, math.ceil(math.log2(n / ROW_BLOCK)))
    order = torch.arange(n, device=points.device)
    axes = order.new_zeros(max(1, (ROW_BLOCK << depth) // LEAF))
    cuts = points.new_full(axes.shape, torch.inf)
    flat = points.reshape(-1)
    for level in range(depth):
        size = ROW_BLOCK << (depth - level)
        count = (n + size // 2 - 1) // size  # A last run of half the size or less needs no split.
        runs = _pad(order[: count * size], count * size).view(count, size)
        filled = min(n, count * size)
        sample = points[runs[:, :: max(4, size // 32)]]
        axis = (sample.amax(1) - sample.amin(1)).argmax(1)
        keys = flat.take(runs * width + axis[:, None])
        keys.view(-1)[filled:] = torch.inf
        halves = _halve(keys)
        last = halves[-1]  # The padding must stay behind the points.
        halves[-1] = last[(last >= filled - (count - 1) * size).to(torch.uint8).argsort(stable=True)]
        order[:filled] = runs.gather(1, halves).view(-1)[:filled]
        if size > LEAF:
            nodes = slice(1 << level, (1 << level) + count)
            axes[nodes], cuts[nodes] = axis, keys.gather(1, halves[:, size // 2, None])[:, 0]
    return order, axes, cuts


def build_tree(points: Tensor) -> Tree:
    """The tree over points (n, D)."""
    order, axes, cuts = median_splits(points)
    leaves = points[_pad(order, math.ceil(len(order) / LEAF) * LEAF)].view(-1, LEAF, points.shape[1])
    leaf_centres = leaves.mean(1, keepdim=True)
    leaf_radii = _pad(leaves.sub_(leaf_centres).norm(dim=-1).amax(1), len(axes))
    leaf_centres = _pad(leaf_centres[:, 0], len(axes))
    centres, radii = [leaf_centres[:1]], [leaf_radii[:1]]
    for level in range(len(axes).bit_length()):
        members = leaf_centres.view(1 << level, -1, points.shape[1])
        centres.append(members.mean(1))
        reach = (members - centres[-1][:, None]).norm(dim=-1) + leaf_radii.view(1 << level, -1)
        radii.append(reach.amax(1))
    return Tree(order, axes, cuts, torch.cat(centres), torch.cat(radii))


def typical_gap(points: Tensor) -> float:
    """A distance that most balls of the tree over points (n, D) would keep from a typical point.

    It decides only whether a tree is worth building, and never what is skipped.
    """
    sample = points[:: max(1, len(points) // 512)].double()
    sample = sample - sample[0]
    distances = torch.cdist(sample[::32], sample)
    # Neighbours in a sample this sparse lie about a leaf's radius apart.
    radius = distances.topk(min(3, len(sample)), largest=False).values[:, -1:]
    return (distances - radius).median().clamp_min(0).item()


def pays(gap: float, bandwidth: float, kernel: Kernel, dtype: torch.dtype) -> bool:
    """Whether blocks `gap` apart would be skipped."""
    s = torch.tensor(gap / bandwidth, dtype=torch.float64).square()
    return kernel.log_profile(s).item() < LOG_TOLERANCE[dtype] - 5
