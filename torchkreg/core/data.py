"""Rows of data as tensors, before any embedding."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchkreg.core.copies import first_copies
from torchkreg.core.ranks import ONE_PROCESS, Ranks


@dataclass(eq=False)
class Data:
    """Inputs and targets (..., n, ...), with any weights and int64 groups (..., n).

    Attributes:
        leading: How many dimensions are batches and rows. Only `without_absent` takes more than one.
        index: Where these rows (n,) stood in the data that they were taken from, if they were.
    """

    inputs: Tensor
    targets: Tensor
    weights: Tensor | None = None
    groups: Tensor | None = None
    leading: int = 1
    index: Tensor | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        weights, groups = (None if part is None else part[rows] for part in (self.weights, self.groups))
        return type(self)(self.inputs[rows], self.targets[rows], weights, groups, 1, self.places()[rows])

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.inputs, self.targets, self.weights, self.groups

    def places(self) -> Tensor:
        """`index`, or else the rows' own numbers."""
        return torch.arange(len(self), device=self.inputs.device) if self.index is None else self.index

    def without_absent(self, may_wait: bool = True) -> Self:
        """These data, with nothing left of what the rows of weight 0 hold.

        Such rows are dropped. Where shapes must not depend on values, they get `stand_ins`.
        """
        if self.weights is None or (may_wait and self.weights.all()):
            return self
        if may_wait and self.leading == 1:
            return self[self.weights.nonzero()[:, 0]]
        inputs, targets = (stand_ins(part, self.weights) for part in (self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets)


def has_repeats(groups: Tensor | None) -> bool:
    """Whether any two rows share a group. Otherwise the groups say nothing."""
    return groups is not None and len(groups.unique()) < groups.numel()


def stand_ins(rows: Tensor, weights: Tensor) -> Tensor:
    """`rows` (..., n, ...), in which each row of weight 0 repeats the heaviest of `weights` (..., n)."""
    dim, weights = weights.ndim - 1, weights.to(rows.device)[(..., *[None] * (rows.ndim - weights.ndim))]
    return torch.where(weights == 0, rows.take_along_dim(weights.argmax(dim, keepdim=True), dim), rows)


@dataclass(frozen=True)
class Copies:
    """Which rows of some data are copies of each other.

    Attributes:
        first: The first (k,) of each set of copies that this rank holds.
        members: Each row's place (n,) in `first`.
        groups: The groups (k,) of those first rows, which a copy on another rank shares.
    """

    first: Tensor
    members: Tensor
    groups: Tensor | None

    @classmethod
    def of(cls, data: Data, ranks: Ranks = ONE_PROCESS) -> Self | None:
        """None if there are no copies."""
        if (original := first_copies(data.inputs, data.targets, ranks)) is None:
            return None
        originals, members = original.unique(return_inverse=True)
        rows = torch.arange(len(data), device=members.device)
        first = torch.empty_like(originals).scatter_reduce_(0, members, rows, "amin", include_self=False)
        if data.groups is not None:
            return cls(first, members, ranks.collect(data.groups)[originals.cpu()].to(first.device))
        return cls(first, members, originals if ranks.size > 1 else None)

    def summed(self, columns: Tensor) -> Tensor:
        """(..., k) from (..., n)."""
        return columns.new_zeros(*columns.shape[:-1], len(self.first)).index_add(-1, self.members, columns)

    def merged(self, data: Data) -> Data:
        """One row for each set of copies, with all their weight."""
        weights = torch.ones_like(self.members, dtype=torch.float64) if data.weights is None else data.weights
        return replace(data[self.first], weights=self.summed(weights), groups=self.groups)
