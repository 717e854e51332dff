"""The collectives of `core.ranks`, on torch.distributed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchkreg.core.ranks import Ranks

COLLECT_ELEMENTS = 2**24  # What a device holds at a time of another rank's shard.


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], ranks: "ProcessRanks") -> Tensor:
        ctx.counts, ctx.ranks = counts, ranks
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=ranks.group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.ranks.total(gradient)[ctx.ranks.own(ctx.counts)], None, None


class ProcessRanks(Ranks):
    """The ranks of a process `group`, by default all of them."""

    def __init__(self, group: Any = None, even_queries: bool = False) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("sharding needs a process group: call torch.distributed.init_process_group")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.even_queries = even_queries

    def total(self, tensor: Tensor) -> Tensor:
        return _Total.apply(tensor, self.group)

    def largest(self, tensor: Tensor) -> Tensor:
        largest = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest

    def objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, rows: Tensor, source: int = 0, count: int | None = None) -> Tensor:
        copy = rows.new_empty(rows.shape if count is None else (count, *rows.shape[1:]))
        if self.rank == source:
            copy.copy_(rows.detach())
        dist.broadcast(copy, group=self.group, group_src=source)
        return copy

    def counts(self, rows: Tensor) -> list[int]:
        return self.objects(len(rows))

    def gather(self, rows: Tensor, counts: list[int] | None = None) -> Tensor:
        return _Gather.apply(rows, counts or self.counts(rows), self)

    def collect(self, rows: Tensor, everywhere: bool = True) -> Tensor:
        counts, receives = self.counts(rows), everywhere or self.rank == 0
        whole = torch.empty(sum(counts) * receives, *rows.shape[1:], dtype=rows.dtype, device="cpu")
        step = max(1, COLLECT_ELEMENTS // rows[0].numel())
        device = "cuda" if dist.get_backend(self.group) == "nccl" else rows.device
        for source, count in enumerate(counts):
            for start in range(0, count, step):
                part = rows[start : start + step] if source == self.rank else rows[:0]
                part = self.broadcast(part.to(device), source, min(step, count - start))
                if receives:
                    whole[sum(counts[:source]) + start :][: len(part)] = part
        return whole

    def take(self, rows: Tensor, index: Tensor) -> Tensor:
        local = index - self.own(self.counts(rows)).start
        elsewhere = ((local < 0) | (local >= len(rows))).view(-1, *[1] * (rows.ndim - 1))
        return self.total(rows[local.clamp(0, len(rows) - 1)].masked_fill(elsewhere, 0))

    def together(
        self, estimate: Callable[[Tensor, Any], Tensor], query: Tensor, groups: Tensor | None = None
    ) -> Tensor:
        shape, query = query.shape[:-1], query.flatten(0, -2)
        counts = [len(query)] * self.size if self.even_queries else self.counts(query)
        groups = None if groups is None else self.gather(groups.flatten(), counts)
        return estimate(self.gather(query, counts), groups)[self.own(counts)].unflatten(0, shape)
