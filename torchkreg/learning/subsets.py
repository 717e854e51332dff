"""Parts of a stored support, as layers of their own."""

import copy

import torch
from torch import Tensor

from torchkreg.layers.base import KernelLayer
from torchkreg.layers.scores import weighted

HELD_OUT_SHARE = 0.2


class Rows:
    """Seeded draws from the rows of a fitted `model` that have weight. Indices are on the CPU."""

    def __init__(self, model: KernelLayer) -> None:
        n, weights, groups = len(model.support_inputs), model.support_weights, model.support_groups
        self.generator = torch.Generator().manual_seed(0)
        self.groups = torch.arange(n, device="cpu") if groups is None else groups.cpu()
        self.all = torch.arange(n, device="cpu") if weights is None else weights.cpu().nonzero()[:, 0]

    def _shuffle(self, n: int) -> Tensor:
        return torch.randperm(n, generator=self.generator, device="cpu")

    def draw(self, rows: Tensor, most: int) -> Tensor:
        """At most `most` of `rows`, from more than one group so that each can be left out."""
        if len(rows) <= most:
            return rows
        # Shuffling millions of rows for each batch would cost more than the batch.
        if len(rows) > 64 * most:
            drawn = rows[torch.randint(len(rows), (most,), generator=self.generator, device="cpu").unique()]
        else:
            drawn = rows[self._shuffle(len(rows))[:most]]
        group = self.groups[drawn[0]]
        if (self.groups[drawn] == group).all():
            drawn[-1] = rows[(self.groups[rows] != group).int().argmax()]
        return drawn

    def split(self, most: int) -> tuple[Tensor, Tensor]:
        """Rows to train on, and at most `most` to hold out. No group has rows in both."""
        _, members, sizes = self.groups[self.all].unique(return_inverse=True, return_counts=True)
        if len(sizes) < 3:
            raise ValueError(
                "learning this many parameters needs at least three rows, in different groups, with "
                f"positive weight, so that one can be held out; got {len(sizes)}"
            )
        order = self._shuffle(len(sizes))
        order = order[(2 * sizes[order] > len(members)).int().argsort(stable=True)]  # A majority must train.
        count = int((sizes[order].cumsum(0) <= min(most, HELD_OUT_SHARE * len(members))).sum())
        held = torch.isin(members, order[: min(max(count, 1), len(sizes) - 2)])
        return self.all[~held], self.draw(self.all[held], most)


class Trainee:
    """A copy of a fitted `model` that shares its embedding, and whose support is some of its rows."""

    def __init__(self, model: KernelLayer, rows: Tensor) -> None:
        shared = model.embedding, *model.buffers(recurse=False)
        self.model, self.layer = model, copy.deepcopy(model, {id(part): part for part in shared})
        self.layer._fitting = True  # What a step tries is not the user's concern, so it gives no warnings.
        if len(rows) < len(model.support_inputs):
            self.use(rows)

    def use(self, rows: Tensor) -> None:
        for name in KernelLayer.FITTED:
            stored = getattr(self.model, name)
            setattr(self.layer, name, None if stored is None else stored[rows])

    def held_out_loss(self, rows: Tensor) -> Tensor:
        """The loss at other `rows` of the whole model."""
        predictions = self.layer(self.model.support_inputs[rows])
        errors = self.model.errors(predictions, self.model.support_targets[rows])
        return weighted(self.model, errors, rows).mean()
