"""A support as the fused loops read it.

These objects hold no graph, and are valid only while the tensors they were made from keep their values.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torchkreg.reduction import plan
from torchkreg.reduction.passes import Side, all_rows, take_rows
from torchkreg.reduction.plan import Tree

Columns = tuple[Side, Tree | None, Tensor | None]  # with a plan, also its tree and node levels


def _unit(largest: Tensor) -> Tensor:
    """The power of two that brings `largest` near 1."""
    limit = 126 if largest.dtype == torch.float32 else 1000
    return torch.ldexp(torch.ones_like(largest), -torch.frexp(largest).exponent.clamp(-limit, limit))


def origin_between(low: Tensor, high: Tensor) -> Tensor:
    """What to subtract from values in this range, since errors scale with their distance from 0.

    It is the point of the range nearest to 0, which keeps small non-negative means, such as class
    probabilities, accurate in relative terms.
    """
    return low.clamp_min(0) + high.clamp_max(0)


def _frame(points: Tensor) -> tuple[Tensor | None, Tensor]:
    """An origin (B, 1, D) to subtract exactly, if any, and the largest coordinate (B,) after that."""
    if points.is_cpu:  # Ranges by column are slow here, and needless unless an offset dwarfs the spread.
        largest = torch.maximum(points.amax((1, 2)), -points.amin((1, 2)))
        if (largest / 1024 <= (points[:, 0] - points[:, -1]).abs().amax(1)).all():
            return None, largest
    low, high = points.amin(1, keepdim=True), points.amax(1, keepdim=True)
    origin = origin_between(low, high)
    origin = origin.where(2 * (high - low) < origin.abs(), 0)  # Sterbenz's lemma then rules out rounding.
    return origin, torch.maximum(high - origin, origin - low).amax((1, 2))


class Layout:
    """What depends on the points (B, n, D), log weights and groups, but not on values or bandwidth.

    A `cached` layout will serve many calls, so its tree is worth building even for one query.
    """

    def __init__(
        self, points: Tensor, log_weights: Tensor | None, groups: Tensor | None, cached: bool = False
    ) -> None:
        self.points, self.groups, self.cached, self.dtype = points.detach(), groups, cached, points.dtype
        self.origin, largest = _frame(self.points)
        # Scaling by a power of two is exact, and keeps squared distances inside the float range.
        self.unit = _unit(largest).double()
        if log_weights is None:
            self.heaviest, self.offsets = self.unit.new_zeros(1, 1), self.points.new_zeros(points.shape[:2])
        else:
            self.heaviest = log_weights.detach().amax(1, keepdim=True).double().nan_to_num(neginf=0)
            self.offsets = log_weights.detach() - self.heaviest
        self._columns: dict[tuple[torch.dtype, bool], Columns] = {}

    def in_units(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        points = points.to(dtype) if self.origin is None else points.to(dtype) - self.origin
        return (points * self.unit.to(dtype).view(-1, 1, 1)).contiguous()

    @cached_property
    def tree(self) -> Tree:
        return plan.build_tree(self.in_units(self.points, self.dtype)[0])

    @cached_property
    def gap(self) -> float:
        return plan.typical_gap(self.points[0])

    @cached_property
    def level(self) -> Tensor:
        """log(total weight / tolerance), the plan's threshold."""
        return self.offsets.double().logsumexp(1) - plan.LOG_TOLERANCE[self.dtype]

    @cached_property
    def ball(self) -> tuple[Tensor, Tensor]:
        """The centre (B, 1, D) and squared radius (B,), in the layout's units."""
        points = self.in_units(self.points, self.dtype)
        centre = points.mean(1, keepdim=True)
        return centre, points.sub_(centre).norm(dim=-1).amax(1).square()

    def columns(self, dtype: torch.dtype, planned: bool) -> Columns:
        if (dtype, planned) not in self._columns:
            points, groups = self.in_units(self.points, dtype), self.groups
            groups = None if groups is None else groups.contiguous()
            side = Side(
                points, points[..., :0], self.offsets.to(dtype).contiguous(), groups, all_rows(points)
            )
            self._columns[dtype, planned] = side, None, None
            if planned:
                levels = self.level.to(dtype).repeat(len(self.tree.radii))
                self._columns[dtype, planned] = side.take(self.tree.order[None]), self.tree.to(dtype), levels
        return self._columns[dtype, planned]


class Prepared:
    """A layout with values (B, n, C)."""

    def __init__(self, layout: Layout, values: Tensor) -> None:
        self.layout, self.values = layout, values.detach()
        low, high = self.values.amin(1, keepdim=True), self.values.amax(1, keepdim=True)
        self.origin = origin_between(low, high)
        self.unit = _unit(torch.maximum(high - self.origin, self.origin - low))
        self._columns: dict[tuple[torch.dtype, bool], Columns] = {}

    def columns(self, dtype: torch.dtype, planned: bool) -> Columns:
        if (dtype, planned) not in self._columns:
            side, tree, levels = self.layout.columns(dtype, planned)
            values = (self.values.to(dtype) - self.origin).mul_(self.unit)
            values = values.contiguous() if tree is None else take_rows(values, tree.order[None])
            self._columns[dtype, planned] = replace(side, features=values), tree, levels
        return self._columns[dtype, planned]
