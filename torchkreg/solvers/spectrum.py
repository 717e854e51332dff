"""Every penalty's fit and leave-one-out residuals, from one eigendecomposition.

With rows scaled by √w, the residuals are M y, and a group's left-out residuals are M_gg⁻¹ (M y)_g.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchkreg.solvers.base import Block
from torchkreg.solvers.problem import Problem

TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
Basis = Callable[[Tensor], Tensor]  # from rows (k,) to their entries (k, r), already scaled by √w


def tiles(rows: Tensor, elements_per_row: int) -> tuple[Tensor, ...]:
    budget = TILE_ELEMENTS.get(rows.device.type, TILE_ELEMENTS["cuda"])
    return rows.split(max(1, budget // elements_per_row))


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose temporaries are made again in the backward pass rather than kept."""
    return checkpoint(function, *args, use_reentrant=False) if torch.is_grad_enabled() else function(*args)


def members_by_size(groups: Tensor) -> list[Tensor]:
    """For each size that occurs, the rows (groups of that size, size)."""
    order = groups.argsort(stable=True)
    sizes = groups[order].unique_consecutive(return_counts=True)[1]
    starts = sizes.cumsum(0) - sizes
    return [
        order[starts[sizes == size, None] + torch.arange(size, device=groups.device)]
        for size in sizes.unique().tolist()
    ]


def _solve(matrices: Tensor, vectors: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrices)
    return torch.cholesky_solve(vectors, factor).masked_fill(failed[..., None, None] > 0, torch.nan)


@dataclass(frozen=True)
class ResidualMaker:
    """M = Z diag(gains) Z′ for each of P rows of `gains`, plus I unless the basis Z is `complete`."""

    problem: Problem
    basis: Basis
    projected: Tensor  # (r, C): Z′ √w (y − origin)
    gains: Tensor  # (P, r)
    complete: bool

    def blocks(self, members: list[Tensor]) -> Iterator[Block]:
        (count, rank), targets = self.gains.shape, self.projected.shape[1]
        coordinates = self.gains.mT[:, :, None] * self.projected[:, None]
        for same in members:
            size = same.shape[1]
            if size > rank and not self.complete:
                for rows in same:
                    yield from self._large_group(rows, coordinates)
                continue
            for rows in tiles(same, size * max(rank, count * targets)):
                yield self._block(rows.flatten(), *recomputed(self._small_groups, rows, coordinates))

    def joined(self, members: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The residuals and the left-out residuals (P, n, C) of all rows, in order."""
        # Small parts kept between large tiles would stop the allocator from reusing the tiles' memory.
        residuals, left_out = (
            self.gains.new_zeros(len(self.gains), *self.problem.values.shape) for _ in range(2)
        )
        for rows, *parts in self.blocks(members):
            for whole, part in zip((residuals, left_out), parts, strict=True):
                whole.index_add_(1, rows, cast(Tensor, part))
        return residuals, left_out

    def _residuals(self, rows: Tensor, basis: Tensor, coordinates: Tensor) -> Tensor:
        residuals = (basis @ coordinates.flatten(1)).unflatten(1, coordinates.shape[1:]).transpose(0, 1)
        if self.complete:
            return residuals
        problem = self.problem
        return residuals + (problem.values[rows] - problem.origin) * problem.weights[rows, None].sqrt()

    def _block(self, rows: Tensor, residuals: Tensor, left_out: Tensor) -> Block:
        root = self.problem.weights[rows, None].sqrt()
        return Block(rows, residuals / root, left_out / root)

    def _small_groups(self, members: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        rows, size = members.flatten(), members.shape[1]
        basis = self.basis(rows)
        residuals = self._residuals(rows, basis, coordinates)
        if size == 1:
            return residuals, residuals / (self.gains @ basis.square().mT + (not self.complete))[..., None]
        basis = basis.unflatten(0, members.shape)
        identity = torch.eye(size, dtype=basis.dtype, device=basis.device) * (not self.complete)
        grouped = residuals.unflatten(1, members.shape)
        parts = [
            _solve((basis * self.gains[some, None, None]) @ basis.mT + identity, grouped[some])
            for some in tiles(torch.arange(len(self.gains), device=rows.device), basis.numel())
        ]
        return residuals, torch.cat(parts).flatten(1, 2)

    def _large_group(self, members: Tensor, coordinates: Tensor) -> Iterator[Block]:
        """For a group with more rows than the rank, refitting without it is the smaller system."""
        (count, rank), targets = self.gains.shape, self.projected.shape[1]
        parts = tiles(members, max(rank, count * targets))

        def moments(rows: Tensor) -> Tensor:
            basis = self.basis(rows)
            values = self._residuals(rows, basis, self.projected.new_zeros(rank, 1, targets))[0]
            return basis.mT @ torch.cat([basis, values], 1)

        def both(rows: Tensor) -> tuple[Tensor, Tensor]:
            basis = self.basis(rows)
            return self._residuals(rows, basis, coordinates), self._residuals(rows, basis, refitted)

        own = self.projected.new_zeros(())
        for rows in parts:
            own = own + recomputed(moments, rows)
        others = self.projected - own[:, rank:]
        refitted = torch.stack(
            [-_solve((-1 / gains).diag() - own[:, :rank], others) for gains in self.gains], 1
        )
        for rows in parts:
            yield self._block(rows, *recomputed(both, rows))


@dataclass(frozen=True)
class Spectrum:
    """The eigenvalues (r,) of the weighted kernel matrix, centred if there is an intercept.

    A `complete` basis is orthonormal, and spans all but the intercept's direction. Any other has columns
    of squared norm `eigenvalues`, followed by the intercept's unit column if there is one.
    """

    problem: Problem
    eigenvalues: Tensor
    basis: Basis
    projected: Tensor
    complete: bool

    @cached_property
    def members(self) -> list[Tensor]:
        return left_out_together(self.problem)

    def blocks(self, penalties: Tensor) -> Iterator[Block]:
        shifted = self.eigenvalues + penalties[:, None]
        if self.complete:
            gains = penalties[:, None] / shifted
        else:
            gains = torch.nn.functional.pad(-1 / shifted, (0, int(self.problem.intercept)), value=-1)
        return ResidualMaker(self.problem, self.basis, self.projected, gains, self.complete).blocks(
            self.members
        )

    def degrees_of_freedom(self, penalties: Tensor) -> Tensor:
        return (self.eigenvalues / (self.eigenvalues + penalties[:, None])).sum(1) + self.problem.intercept


def left_out_together(problem: Problem) -> list[Tensor]:
    if problem.groups is None:
        return [torch.arange(len(problem), device=problem.device)[:, None]]
    return members_by_size(problem.groups)
