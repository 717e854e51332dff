"""A support whose rows are spread over the ranks of a process group.

Every function here is collective: all ranks call it, in the same order. Gradients are those of the sum
of all ranks' losses, so DDP, which averages them, descends the mean.
"""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel
from torchkreg.reduction.support import Support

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
    def forward(ctx: Any, rows: Tensor, counts: list[int], shards: "Shards") -> Tensor:
        ctx.counts, ctx.shards = counts, shards
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=shards.group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.shards.own(ctx.shards.total(gradient), ctx.counts), None, None


class Shards:
    """The ranks of a process `group`, by default all of them."""

    def __init__(self, group: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("sharding needs a process group: call torch.distributed.init_process_group")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: Any) -> "Shards":
        return self

    def split(self, rows: int) -> list[int]:
        """How many of `rows` each rank takes in an even split."""
        if rows < self.size:
            raise ValueError(f"{rows} rows cannot be sharded over {self.size} ranks: each needs at least one")
        return [rows // self.size + (rank < rows % self.size) for rank in range(self.size)]

    def start(self, counts: list[int]) -> int:
        """The index of this rank's first row, where the ranks hold `counts` rows in turn."""
        return sum(counts[: self.rank])

    def own(self, rows: Any, counts: list[int]) -> Any:
        """This rank's part of `rows`, which are those of all ranks."""
        return rows[self.start(counts) :][: counts[self.rank]]

    def counts(self, rows: Tensor) -> list[int]:
        """Each rank's `len(rows)`. It waits for a GPU."""
        return self.gather(torch.tensor([len(rows)], device=rows.device)).tolist()

    def gather(self, rows: Tensor, counts: list[int] | None = None) -> Tensor:
        """The `rows` of all ranks in turn, differentiably. Without `counts`, all have equally many."""
        return _Gather.apply(rows, counts or [len(rows)] * self.size, self)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, differentiably."""
        return _Total.apply(tensor, self.group)

    def largest(self, tensor: Tensor) -> Tensor:
        """The maximum over ranks, without a graph."""
        largest = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest

    def objects(self, value: Any) -> list[Any]:
        """Each rank's small Python `value`."""
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, rows: Tensor, source: int, count: int | None = None) -> Tensor:
        """A copy of the `rows` of rank `source`, which has `count` of them, without a graph."""
        shape = rows.shape if count is None else (count, *rows.shape[1:])
        copy = rows.new_empty(shape)
        if self.rank == source:
            copy.copy_(rows.detach())
        dist.broadcast(copy, group=self.group, group_src=source)
        return copy

    def collect(self, rows: Tensor, counts: list[int], keep: bool = True) -> Tensor:
        """The `rows` of all ranks on the CPU, in bounded device memory. Empty unless `keep`."""
        whole = torch.empty(sum(counts) * keep, *rows.shape[1:], dtype=rows.dtype, device="cpu")
        step = max(1, COLLECT_ELEMENTS // rows[0].numel())
        device = "cuda" if dist.get_backend(self.group) == "nccl" else rows.device
        for source, count in enumerate(counts):
            for start in range(0, count, step):
                part = rows[start : start + step] if source == self.rank else rows[:0]
                part = self.broadcast(part.to(device), source, min(step, count - start))
                if keep:
                    whole[sum(counts[:source]) + start :][: len(part)] = part
        return whole

    def merge(self, mean: Tensor, log_mass: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., C) and log mass (...) over all shards, from those of each."""
        peak = self.largest(log_mass)
        share = (log_mass - peak.clamp_min(torch.finfo(peak.dtype).min)).exp().unsqueeze(-1)
        sums = self.total(torch.cat([share * mean, share], -1))
        # The heaviest shard alone has a share of 1, so a mass of 0 means a query with no support anywhere.
        mass = sums[..., -1:].masked_fill(sums[..., -1:] == 0, 1)
        return (sums[..., :-1] / mass).to(mean.dtype), mass.squeeze(-1).log() + peak


class ShardedSupport(Support):
    """This rank's part of a support. All ranks pass the same queries, and get the same result."""

    def __init__(self, part: Support, shards: Shards) -> None:
        if part.points.ndim > 2 or part.values.ndim > 2:
            raise ValueError("a sharded support cannot have leading batch dimensions")
        vars(self).update(vars(part), _derived={})
        self.shards = shards

    @property
    def part(self) -> Support:
        """The shard as a support by itself, with the same plan."""
        part = Support.__new__(Support)
        part.__dict__ = self.__dict__
        return part

    def double(self) -> Support:
        if self.points.dtype == torch.float64:
            return self
        return self.derived("sharded double", lambda: ShardedSupport(self.part.double(), self.shards))

    def average(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.shards.merge(*self.part.average(query, bandwidth, kernel, query_groups))

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        mean, log_mass = self.average(query, bandwidth, kernel, query_groups)
        return mean if query_groups is None else checks.with_support(mean, log_mass, validate)

    def map_weights(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("this needs every row's weight on one rank: call unshard(model) first")
