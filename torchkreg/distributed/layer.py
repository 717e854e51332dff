"""What a layer does differently when each rank stores a shard of its support."""

import sys
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkreg.layers.base import KernelLayer
from torchkreg.reduction import Support
from torchkreg.reduction.shards import ShardedSupport, Shards


class ShardedLayer(KernelLayer):
    """Comes before a layer's class among the bases of its sharded form. `shard` sets the attributes.

    Attributes:
        shards: The ranks that hold the support.
        shard_rows: How many rows each of them stores.
        even_queries: Whether all ranks promise to pass equally many queries.
    """

    shards: Shards
    shard_rows: list[int]
    even_queries: bool

    @classmethod
    def check(cls, layer: Any) -> None:
        """Raise a ValueError if `layer`, which is not sharded yet, has a setting that sharding rules out."""

    def leave_one_out_loss(self) -> Tensor:
        errors, weights = self.errors(self.leave_one_out(), self.support_targets), self.support_weights
        weights = torch.ones_like(errors) if weights is None else weights.double()
        total, mass = self.shards.total(torch.stack([errors @ weights, weights.sum()]))
        return total / mass

    def plain(self, buffers: dict[str, Tensor | None] | None = None) -> Any:
        """An unsharded layer that shares this one's parameters, and its buffers but for those given."""
        layer = copy(self)
        layer.__class__ = type(self).__bases__[-1]
        layer._buffers, layer._modules = self._buffers | (buffers or {}), dict(self._modules)
        del layer.shards, layer.shard_rows, layer.even_queries
        return layer

    def whole(self, keep: bool) -> Any:
        """The `plain` layer with all ranks' rows on the CPU, or none if this rank need not `keep` them."""
        by_row = self._by_row().items()
        return self.plain({name: self.shards.collect(rows, self.shard_rows, keep) for name, rows in by_row})

    def _by_row(self) -> dict[str, Tensor]:
        return {name: rows for name in KernelLayer.FITTED if (rows := getattr(self, name)) is not None}

    def _keep_own_rows(self) -> None:
        for name, rows in self._by_row().items():
            setattr(self, name, self.shards.own(rows, self.shard_rows).clone())

    def _store(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        # Each rank would number other labels in its own way.
        labels = groups.cpu() if isinstance(groups, Tensor) else groups
        if labels is not None and np.asarray(labels).dtype.kind not in "iu":
            raise ValueError("the groups of a sharded support must be integers, the same on every rank")
        self._store_part(x, y, sample_weight, groups)
        self.shard_rows = self.shards.counts(self.support_inputs)

    def _store_part(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        super()._store(x, y, sample_weight, groups)

    def _row_ids(self) -> Tensor:
        return super()._row_ids() + self.shards.start(self.shard_rows)

    def _chunk_rows(self, support: Support) -> int:
        return sys.maxsize  # Ranks with different numbers of chunks would wait for each other for ever.

    def _support(self, *args: Any, **kwargs: Any) -> Support:
        return ShardedSupport(super()._support(*args, **kwargs), self.shards)

    def _stored_support(self) -> Support:
        """What is derived from a support takes all ranks to compute, so all reuse theirs or none does."""
        before = self._kept
        support = super()._stored_support()
        rebuilt = before is None or support is not before[1]
        if self.shards.largest(torch.tensor(int(rebuilt), device=self.device)).item() and not rebuilt:
            self._kept = None
            return super()._stored_support()
        return support

    def _together(
        self, estimate: Callable[[Tensor, Tensor | None], Tensor], query: Tensor, groups: Tensor | None
    ) -> Tensor:
        """`estimate` on the embedded queries (..., D) of all ranks, and this rank's rows of the result."""
        rows, query = query.shape[:-1], query.flatten(0, -2)
        counts = [len(query)] * self.shards.size if self.even_queries else self.shards.counts(query)
        groups = None if groups is None else self.shards.gather(groups.flatten(), counts)
        return self.shards.own(estimate(self.shards.gather(query, counts), groups), counts).unflatten(0, rows)

    def _sample(self, most: int, *tensors: Tensor | None) -> list[Any]:
        """The same `most` rows of the whole support on every rank, from each rank's part of `tensors`."""
        total = sum(self.shard_rows)
        rows = spread_rows(total, most, torch.Generator().manual_seed(0))
        own, counts = rows_by_rank(rows, self.shard_rows, self.shards)
        return [None if t is None else self.shards.gather(t[own.to(t.device)], counts) for t in tensors]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("a sharded model cannot load a state dict: load it first, and then shard it")


def spread_rows(total: int, most: int, generator: torch.Generator) -> Tensor:
    """Up to `most` distinct indices below `total`, rising, on the CPU. Each is equally likely to be there.

    They are one from each of `most` runs of rows, so the cost does not grow with `total`, and every
    shard gets its share.
    """
    if total <= most:
        return torch.arange(total, device="cpu")
    edges = torch.arange(most + 1, device="cpu") * total // most
    draws = torch.randint(2**62, (most + 1,), generator=generator, device="cpu")
    rows = (edges[:-1] + draws[1:] % edges.diff() + draws[0] % total) % total
    return rows.roll(-int(rows.argmin()))


def rows_by_rank(rows: Tensor, shard_rows: list[int], shards: Shards) -> tuple[Tensor, list[int]]:
    """Where in this rank's shard its part of the rising indices `rows` is, and how many each rank has."""
    edges = torch.tensor([0, *shard_rows], device="cpu").cumsum(0)
    counts = torch.searchsorted(rows, edges).diff().tolist()
    return shards.own(rows, counts) - shards.start(shard_rows), counts
