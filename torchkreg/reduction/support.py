"""A support, and the route that a reduction against it takes."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from typing import Self

import torch
from torch import Tensor

from torchkreg.kernels import Kernel, is_built_in
from torchkreg.reduction import autograd, torch_loop
from torchkreg.reduction.layout import Layout, Prepared
from torchkreg.tracing import in_forward_mode, is_concrete, needs_graph, without_autocast


class Support:
    """Points (..., n, D) and values (..., n, C) of one dtype, with optional weights and int64 groups (..., n).

    Nothing is checked here. `loop` forces a tile loop. A `kept` support builds its plan once and
    reuses it, so its tensors must not change while it lives.
    """

    def __init__(
        self,
        points: Tensor,
        values: Tensor,
        weights: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        loop: str | None = None,
        kept: bool = False,
    ) -> None:
        if loop is not None and loop not in autograd.LOOPS:
            raise ValueError(f"loop must be None or one of {', '.join(autograd.LOOPS)}; got {loop!r}")
        self.points, self.values, self.weights, self.groups = points, values, weights, groups
        self.loop, self.kept = loop, kept
        self.log_weights = None
        if weights is not None:  # A point of weight 0 is absent, and gets no gradient.
            absent = weights == 0
            self.log_weights = (
                weights.masked_fill(absent, 1).log().masked_fill(absent, -torch.inf).to(points.dtype)
            )
        self._layouts: list[Layout] = []  # at most one, shared with the copies that `with_values` makes
        self._prepared: Prepared | None = None
        self._double: Support | None = None

    def with_values(self, values: Tensor) -> Self:
        """The same points and plan, with other values."""
        other = copy(self)
        other.values, other._prepared, other._double = values, None, None
        return other

    def double(self) -> "Support":
        """The same support in float64. A kept support keeps this one too."""
        if self.points.dtype == torch.float64:
            return self
        if self._double is None or needs_graph(self.points, self.values, self.weights):
            with torch.inference_mode(False) if self.kept else nullcontext():
                wide = self.points.double(), self.values.double(), self.weights, self.groups
                self._double = Support(*wide, loop=self.loop, kept=self.kept)
        return self._double

    def average(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weighted mean (..., m, C) and the float64 log mass (..., m) at `query` (..., m, D).

        Leading dimensions broadcast, the bandwidth's too. A query with no support outside its own
        group has log mass −inf and an arbitrary finite mean.
        """
        groups = None if query_groups is None else self.groups
        batched = self.points.ndim > 2 or self.values.ndim > 2 or bandwidth.ndim > 0
        batched = batched or any(t is not None and t.ndim > 1 for t in (self.weights, groups))
        if not batched:
            # Batches of queries against one support are just more queries.
            rows = query.shape[:-1]
            query_groups = None if query_groups is None else query_groups.expand(rows).reshape(1, -1)
            mean, log_mass = self._reduce(
                query.reshape(1, -1, query.shape[-1]),
                bandwidth[None],
                kernel,
                query_groups,
                lambda t, _: t[None],
            )
            return mean.view(*rows, mean.shape[-1]), log_mass.view(rows)
        shapes = [t.shape[:-2] for t in (query, self.points, self.values)]
        shapes += [t.shape[:-1] for t in (self.weights, groups, query_groups) if t is not None]
        batch = torch.broadcast_shapes(bandwidth.shape, *shapes)

        def flat(tensor: Tensor, trailing: int) -> Tensor:
            tail = tensor.shape[tensor.ndim - trailing :]
            return tensor.expand((*batch, *tail)).reshape(math.prod(batch), *tail)

        query_groups = None if query_groups is None else flat(query_groups, 1)
        once = Support(self.points, self.values, self.weights, groups, loop=self.loop)
        mean, log_mass = once._reduce(flat(query, 2), flat(bandwidth, 0), kernel, query_groups, flat)
        return mean.view(*batch, *mean.shape[1:]), log_mass.view(*batch, log_mass.shape[1])

    def _reduce(
        self,
        query: Tensor,
        bandwidth: Tensor,
        kernel: Kernel,
        query_groups: Tensor | None,
        flat: Callable[[Tensor, int], Tensor],
    ) -> tuple[Tensor, Tensor]:
        points, values = flat(self.points, 2), flat(self.values, 2)
        log_weights, groups = (None if t is None else flat(t, 1) for t in (self.log_weights, self.groups))
        inputs = query, points, values, bandwidth, log_weights, query_groups, groups
        fusable, loop = is_built_in(kernel), self.loop
        if loop not in (None, "torch") and not fusable:
            raise ValueError(f"the {loop} loop runs only the built-in kernels; leave loop as None")
        if fusable and torch.compiler.is_compiling():
            return autograd.average_op(*inputs, kernel.name, loop)
        if loop is None and is_concrete():
            loop = autograd.choose_loop(query, points)
        if loop == "torch" or not fusable or in_forward_mode() or query.numel() == 0:
            with without_autocast(query.device):
                return torch_loop.average(*inputs, kernel)
        if loop is None or not is_concrete():
            return autograd.Average.apply(*inputs, kernel.name, loop, None)
        if not self._layouts:
            self._layouts.append(Layout(points, log_weights, groups, self.kept))
        self._prepared = self._prepared or Prepared(self._layouts[0], values)
        reduction = autograd.prepare(inputs, kernel.name, loop, self._prepared)
        if needs_graph(*inputs):
            return autograd.Average.apply(*inputs, kernel.name, loop, reduction)
        return reduction.forward()
