"""The passes that the Numba and Triton loops run, and the precision and plan of each.

Float32 data are reduced in float32 first. A row's rounding error grows with its distance from the
support, so rows whose log mass falls under the kernel's floor are reduced again in float64.
Nothing here waits for a GPU unless the job is large enough to consider a plan.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.reduction import plan
from torchkreg.reduction.layout import Prepared
from torchkreg.reduction.passes import Loop, Pass, Side, all_rows, take_rows
from torchkreg.reduction.plan import Tree

# The largest slope · (radius / bandwidth)² at which ‖q‖² + ‖x‖² − 2 q·x keeps the stated error.
EXPANSION_LIMIT = {torch.float32: 6.5, torch.float64: 2e3}
EXPANSION_FLOOR = -12.0  # The expansion also loses more on distant queries than differences do.
EXPANSION_WIDTH = 12  # Narrower inputs gain nothing from it.
# Past this scale, the square of a bandwidth's rounding error underflows float32, so all rows take float64.
FLOAT32_SCALE = torch.finfo(torch.float32).eps ** 2 / torch.finfo(torch.float32).tiny

# Under these sizes a tree costs more than it saves: (pairs, rows on the shorter side).
PLAN_SIZE = {"cpu": (2**25, 2**11), "cuda": (2**34, 2**15)}
CACHED_PLAN_SIZE = {"cpu": (2**13, 0), "cuda": (2**32, 0)}  # A cached support builds its tree once.


def _put(target: Tensor, index: Tensor | None, count: Tensor, source: Tensor) -> Tensor:
    """Write the first `count` entries of `source` to the rows `index` of `target`."""
    if index is None:
        return source.to(target.dtype)
    live = torch.arange(index.shape[1], device=index.device) < count[:, None]
    live, spread = (t.view(*t.shape, *[1] * (source.ndim - 2)).expand_as(source) for t in (live, index))
    return target.scatter_(1, spread, torch.where(live, source.to(target.dtype), take_rows(target, index)))


class Reduction:
    """The passes of one reduction of `query` (B, m, D) against a support, at `bandwidth` (B,)."""

    def __init__(
        self,
        loop: Loop,
        kernel: Kernel,
        support: Prepared,
        query: Tensor,
        groups: Tensor | None,
        bandwidth: Tensor,
    ) -> None:
        self.loop, self.kernel, self.support, self.layout = loop, kernel, support, support.layout
        self.query, self.groups, self.bandwidth = query.detach(), groups, bandwidth.detach().double()
        self.scale = (self.bandwidth * self.layout.unit) ** -2
        self.planned = self._plan_pays()
        self.expand: Tensor | None = None
        self.floor = torch.where(self.scale[:, None] > FLOAT32_SCALE, torch.inf, kernel.float32_floor)
        _, rows, width = query.shape
        if not self.planned and width >= EXPANSION_WIDTH and rows >= 64 and kernel.max_slope < torch.inf:
            limit = EXPANSION_LIMIT[self.layout.dtype] / kernel.max_slope
            self.expand = self.layout.ball[1] * self.scale <= limit
            self.floor = self.floor.clamp_min(torch.where(self.expand, EXPANSION_FLOOR, -torch.inf)[:, None])

    def _plan_pays(self) -> bool:
        (batch, m, _), n = self.query.shape, self.layout.points.shape[1]
        pairs, rows = (CACHED_PLAN_SIZE if self.layout.cached else PLAN_SIZE)[self.query.device.type]
        if batch > 1 or m * n < pairs or min(m, n) < rows or n < 16 * plan.LEAF:
            return False
        return plan.pays(self.layout.gap, self.bandwidth.item(), self.kernel, self.layout.dtype)

    @cached_property
    def query_tree(self) -> Tree:
        query, points = ((t.data_ptr(), t.shape, t.stride()) for t in (self.query, self.layout.points))
        if query == points:
            return self.layout.tree
        return plan.build_tree(self.layout.in_units(self.query, self.layout.dtype)[0])

    def _far(self, log_mass: Tensor) -> Tensor | None:
        """The rows that need float64, or None if none is known to."""
        if self.layout.dtype == torch.float64:
            return None
        far = ~(log_mass >= self.floor)
        return None if (far.is_cpu or self.planned) and not far.any() else far

    def _select(self, chosen: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """The index that lists the chosen rows first, in the plan's order, and their count."""
        order = self.query_tree.order[None] if self.planned and self.query.shape[1] > plan.ROW_BLOCK else None
        if chosen is None:
            return order, all_rows(self.query)
        count, ordered = chosen.sum(1), chosen if order is None else chosen.gather(1, order)
        index = (~ordered).to(torch.uint8).argsort(dim=1, stable=True)
        index = index if order is None else order.gather(1, index)
        return (index[:, : max(1, int(count.max()))] if self.planned or index.is_cpu else index), count

    def _pass(
        self, dtype: torch.dtype, features: Tensor, offsets: Tensor, index: Tensor | None, count: Tensor
    ) -> Pass:
        columns, tree, levels = self.support.columns(dtype, self.planned)
        groups = None if self.groups is None else self.groups.contiguous()
        rows = Side(
            self.layout.in_units(self.query, dtype), features.to(dtype), offsets.to(dtype), groups, count
        )
        rows = rows if index is None else rows.take(index)
        expand = self.expand if dtype == self.layout.dtype else None  # Far rows take exact differences.
        if expand is not None:
            centre = self.layout.ball[0] * expand.view(-1, 1, 1)
            rows, columns = (replace(side, points=side.points - centre) for side in (rows, columns))
        return Pass(rows, columns, self.kernel, self.scale.to(dtype), expand, tree, levels)

    def _average(self, dtype: torch.dtype, index: Tensor | None, count: Tensor) -> tuple[Tensor, Tensor]:
        offsets = self.query.new_zeros(self.query.shape[:2])
        return self.loop.average(self._pass(dtype, self.query[..., :0], offsets, index, count))

    def forward(self) -> tuple[Tensor, Tensor]:
        """The mean (B, m, C) and the float64 log mass (B, m)."""
        support, (batch, m, _) = self.support, self.query.shape
        mean = support.values.new_empty(batch, m, support.values.shape[2])
        log_mass = self.scale.new_zeros(batch, m)

        def reduce(dtype: torch.dtype, chosen: Tensor | None) -> tuple[Tensor, Tensor]:
            index, count = self._select(chosen)
            part = self._average(dtype, index, count)
            return _put(mean, index, count, part[0]), _put(log_mass, index, count, part[1])

        mean, log_mass = reduce(self.layout.dtype, None)
        if (far := self._far(log_mass)) is not None:
            mean, log_mass = reduce(torch.float64, far)
        return torch.addcdiv(support.origin, mean, support.unit), log_mass + self.layout.heaviest

    def backward(
        self,
        mean: Tensor,
        log_mass: Tensor,
        grad_mean: Tensor,
        grad_log_mass: Tensor,
        to_query: bool,
        to_support: bool,
    ) -> list[Tensor]:
        """Gradients to the query and, row by row, the bandwidth; then to points, values and log weights.

        With P the normalised weights, the loss changes with log K by P · ⟨u, v⟩, where
        u = (grad_mean, grad_log_mass − ⟨grad_mean, mean⟩) and v = (values, 1). That form is symmetric, so
        one loop gives either side's gradient, and needs no atomics. Parts not asked for are left out.
        """
        support = self.support
        log_mass = log_mass - self.layout.heaviest
        mean, grad_mean = mean.double() - support.origin, grad_mean.double()
        offsets = torch.where(log_mass == -torch.inf, log_mass, -log_mass)
        far = self._far(log_mass)
        own = self.layout.dtype
        selections = [(own, None)] if far is None else [(own, ~far), (torch.float64, far)]
        query_parts = [torch.zeros_like(self.query), torch.zeros_like(log_mass)] if to_query else []
        support_parts: list[Tensor] = []
        factor = (2 * self.scale * self.layout.unit).view(-1, 1, 1)
        for dtype, chosen in selections:
            index, count = self._select(chosen)
            if dtype != own:
                # A far row's gradient is a difference of huge terms, which a rounded mean would swamp.
                exact = self._average(dtype, index, count)[0] / support.unit
                mean = _put(mean, index, count, exact)
            u = torch.cat([grad_mean, (grad_log_mass - (grad_mean * mean).sum(-1))[..., None]], -1)
            visit = self._pass(dtype, u, offsets, index, count)
            v = torch.nn.functional.pad(visit.columns.features / support.unit, (0, 1), value=1)
            visit = replace(visit, columns=replace(visit.columns, features=v), row_levels=visit.rows.offsets)
            if to_query:
                grad_points, grad_bandwidth, _ = self.loop.backward(visit, False)
                parts = _scaled(grad_points, factor), grad_bandwidth * (-2 / self.bandwidth[:, None])
                query_parts = [_put(a, index, count, b) for a, b in zip(query_parts, parts, strict=True)]
            if to_support:
                sums = self._backward_to_support(visit, factor, whole=chosen is None)
                support_parts = [a + b for a, b in zip(support_parts, sums, strict=False)] or sums
        return query_parts + support_parts

    def _backward_to_support(self, visit: Pass, factor: Tensor, whole: bool) -> list[Tensor]:
        queries, points, dtype = visit.rows, visit.columns, visit.scale.dtype
        visit = replace(visit, rows=points, columns=queries, tree=None)
        if self.planned and queries.points.shape[1] > plan.LEAF:
            tree = self.query_tree if whole else plan.build_tree(queries.points[0])
            queries = queries if whole else queries.take(tree.order[None])
            levels = (tree.node_maxima(queries.offsets[0]) + self.layout.level).to(dtype)
            row_levels = torch.zeros_like(points.offsets)
            visit = replace(
                visit, columns=queries, tree=tree.to(dtype), node_levels=levels, row_levels=row_levels
            )
        grad_points, _, sums = self.loop.backward(visit, True)
        parts = [_scaled(grad_points, factor), sums[..., :-1], (sums * points.features).sum(-1)]
        index = self.layout.tree.order[None] if self.planned else None
        return [_put(torch.empty_like(t, dtype=self.layout.dtype), index, points.count, t) for t in parts]


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    # The factor alone can overflow float32 when the product does not.
    root = factor.sqrt().to(gradient.dtype)
    return gradient.mul_(root).mul_(root)
