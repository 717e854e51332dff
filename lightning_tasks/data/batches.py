"""Batches that give the same results on any number of ranks, and resume where they stopped."""

import math
from collections.abc import Iterator
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_tasks.data.rows import Rows


class Batch(NamedTuple):
    """One rank's part of a batch. All parts are equally long, so the last may end in padding.

    Attributes:
        x: Inputs (m, ...).
        y: Targets (m, ...) or class indices (m,), if known.
        groups: Each row's group (m,), or else its index.
        weights: Float64 (m,), 0 for padding. Their mean over all rows is 1.
        rows: How many rows come before the padding.
        total: How many rows all ranks have, without padding.
        seed: A number for this step that all ranks share.
    """

    x: Tensor
    y: Any
    groups: Tensor
    weights: Tensor
    rows: int
    total: int
    seed: int


class Batches:
    """An epoch of `rows` at a time, with up to `size` on each of `ranks`. A `seed` shuffles them.

    It is no `DataLoader`, so that Lightning adds no sampler, whose repeated rows would bias the metrics.
    """

    def __init__(
        self,
        rows: Rows,
        size: int,
        seed: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        pin: bool = False,
        workers: int = 0,
    ) -> None:
        self.rows, self.size, self.seed, self.rank, self.ranks = rows, size, seed, rank, ranks
        self.pin, self.workers, self.place = pin, workers, {"step": 0}
        self.weights = None if rows.weights is None else rows.weights / rows.weights.mean()
        self._order: tuple[int, Tensor] | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / (self.size * self.ranks))

    def state_dict(self) -> dict[str, int]:
        return dict(self.place)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.place.update(state)

    def _indices(self, step: int) -> tuple[Tensor, int]:
        """This rank's rows at a `step`, and how many all ranks have. Batches are of even length."""
        n, (epoch, place) = len(self.rows), divmod(step, len(self))
        start, stop = (k * n // len(self) for k in (place, place + 1))
        length = math.ceil((stop - start) / self.ranks)
        places = (start + self.rank * length + torch.arange(length)) % n
        if self.seed is None:
            return places, stop - start
        if self._order is None or self._order[0] != epoch:
            generator = torch.Generator().manual_seed(self._seed(~epoch))
            self._order = epoch, torch.randperm(n, generator=generator)
        return self._order[1][places], stop - start

    def _seed(self, number: int) -> int:
        return hash((self.seed or 0, 2 * number)) % 2**63  # Doubled, since -1 and -2 have one hash.

    def __iter__(self) -> Iterator[Batch]:
        # An epoch that was cut short is continued by the next, so that every row gets its turn.
        first = 0 if self.seed is None else self.place["step"]
        plans, ahead = tee(map(self._indices, range(first, first + len(self))))
        inputs = self._inputs(indices for indices, _ in ahead)
        for step, ((indices, total), x) in enumerate(zip(plans, inputs, strict=True), first + 1):
            self.place["step"] = step
            rows = min(len(indices), max(0, total - self.rank * len(indices)))
            weights = torch.ones(len(x)).double() if self.weights is None else self.weights[indices]
            weights[rows:] = 0
            y = None if self.rows.y is None else self.rows.y[indices]
            tensors: list[Any] = [x, y, self.rows.ids(indices), weights]
            x, y, groups, weights = (t.pin_memory() if self.pin and t is not None else t for t in tensors)
            yield Batch(x, y, groups, weights, rows, total, self._seed(step))

    def _inputs(self, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        x, dataset = self.rows.x, self.rows.dataset
        if dataset is None or self.seed is None:
            return (x[indices] for indices in batches)
        generator = torch.Generator().manual_seed(self._seed(self.place["step"] * self.ranks + self.rank))
        sampler = (indices.tolist() for indices in batches)
        loader = DataLoader(dataset, batch_sampler=sampler, num_workers=self.workers, generator=generator)
        return (items[0].to(x.dtype).view(-1, *x.shape[1:]) for items in loader)
