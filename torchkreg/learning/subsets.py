"""Seeded draws of rows, in whole groups where they are held out."""

import torch
from torch import Tensor

from torchkreg.core.data import Data
from torchkreg.core.sampling import seeded, shuffled

HELD_OUT_SHARE = 0.2


class Rows:
    """Draws from the rows of some `data`. Indices are on the CPU."""

    def __init__(self, data: Data) -> None:
        self.generator, self.all = seeded(), torch.arange(len(data), device="cpu")
        self.groups = self.all if data.groups is None else data.groups.cpu()

    def draw(self, rows: Tensor, most: int) -> Tensor:
        """At most `most` of `rows`, from more than one group so that each can be left out."""
        if len(rows) <= most:
            return rows
        # Shuffling millions of rows for each batch would cost more than the batch.
        if len(rows) > 64 * most:
            drawn = rows[torch.randint(len(rows), (most,), generator=self.generator, device="cpu").unique()]
        else:
            drawn = rows[shuffled(len(rows), "cpu", self.generator)[:most]]
        group = self.groups[drawn[0]]
        if (self.groups[drawn] == group).all():
            drawn[-1] = rows[(self.groups[rows] != group).int().argmax()]
        return drawn

    def split(self, most: int) -> tuple[Tensor, Tensor]:
        """Rows to train on, and at most `most` to hold out. No group has rows in both."""
        _, members, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        if len(sizes) < 3:
            raise ValueError(
                "learning this many parameters needs at least three rows, in different groups, with "
                f"positive weight, so that one can be held out; got {len(sizes)}"
            )
        order = shuffled(len(sizes), "cpu", self.generator)
        order = order[(2 * sizes[order] > len(members)).int().argsort(stable=True)]  # A majority must train.
        count = int((sizes[order].cumsum(0) <= min(most, HELD_OUT_SHARE * len(members))).sum())
        held = torch.isin(members, order[: min(max(count, 1), len(sizes) - 2)])
        return self.all[~held], self.draw(self.all[held], most)
