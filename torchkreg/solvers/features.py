"""Ridge on r features for each row, which the low-rank and Nyström solvers share.

With centres c and K_cc = L L′, the features are φ(x) = L⁻¹ K(c, x), and the model is a linear ridge in them.
"""

from functools import cached_property

import torch
from torch import Tensor

from torchkreg.core.tracing import needs_graph
from torchkreg.solvers import memory
from torchkreg.solvers.pivoting import Factor
from torchkreg.solvers.problem import Problem
from torchkreg.solvers.spectrum import Basis, ResidualMaker, Spectrum, left_out_together, recomputed, tiles

STRIP = 128


def gram(rows: Tensor) -> Tensor:
    """rows · rows′ for (..., r, n). Torch has no symmetric product, so only lower strips are multiplied."""
    size = rows.shape[-2]
    if size <= 2 * STRIP or rows.requires_grad:
        return rows @ rows.mT
    square = rows.new_empty(*rows.shape[:-1], size)
    for start in range(0, size, STRIP):
        stop = start + STRIP
        square[..., start:stop, :stop] = strip = rows[..., start:stop, :] @ rows[..., :stop, :].mT
        square[..., :start, start:stop] = strip[..., :start].mT
    return square


class Features:
    """The features of a problem's rows, from a `factor` of its kernel matrix on the rows `sample`, or all."""

    def __init__(self, problem: Problem, factor: Factor, sample: Tensor | None = None) -> None:
        self.problem = problem
        self.centres = factor.pivots if sample is None else sample[factor.pivots]
        self.triangle = factor.rows[:, factor.pivots].mT.tril()
        self.stored = factor.rows if sample is None else None
        self.rank = len(self.centres)
        self.centre_points = problem.operator.ranks.take(problem.operator.points, self.centres)

    def kernel_at(self, points: Tensor) -> Tensor:
        return self.problem.operator.block(points, self.centre_points)

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹ columns (r, k)."""
        return torch.linalg.solve_triangular(self.triangle, columns, upper=False)

    def weighted(self, rows: Tensor) -> Tensor:
        """√w φ as (r, k), followed by the row √w if there is an intercept."""
        problem, operator = self.problem, self.problem.operator
        if self.stored is None or needs_graph(*operator.tensors):
            features = self.whiten(self.kernel_at(operator.points[rows]).mT)
        else:
            features = self.stored[:, rows]
        root = problem.weights[rows].sqrt()
        return torch.cat([features * root, root[None]]) if problem.intercept else features * root

    def moments(self) -> tuple[Tensor, Tensor]:
        """The Gram matrix of the `weighted` features, and their products (r, C) with the centred values."""
        problem = self.problem

        def tile(rows: Tensor) -> tuple[Tensor, Tensor]:
            features = self.weighted(rows)
            values = (problem.values[rows] - problem.origin) * problem.weights[rows, None].sqrt()
            return gram(features), features @ values

        square = projected = problem.values.new_zeros(())
        for rows in tiles(torch.arange(len(problem), device=problem.device), min(self.rank, 512)):
            parts = recomputed(tile, rows)
            square, projected = square + parts[0], projected + parts[1]
        return problem.operator.total(square), problem.operator.total(projected)

    @cached_property
    def known_moments(self) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return self.moments()

    def system(self, square: Tensor, penalty: Tensor | float) -> Tensor:
        """The normal equations. L is a constant, so the norm L⁻¹ K_cc L⁻′ is I only in value."""
        operator = self.problem.operator
        norm = torch.eye(self.rank, dtype=torch.float64, device=square.device)
        if needs_graph(*operator.tensors):
            among = self.kernel_at(self.centre_points)
            norm = norm + self.whiten(self.whiten(among - among.detach()).mT)
        extra = int(self.problem.intercept)
        return square + torch.nn.functional.pad(penalty * norm, (0, extra, 0, extra))

    def left_out(self, penalty: Tensor) -> Tensor:
        problem, operator = self.problem, self.problem.operator
        graph = needs_graph(*operator.tensors, problem.values, problem.weights)
        square, projected = self.moments() if graph else self.known_moments
        factor, identity = torch.linalg.cholesky(self.system(square, penalty)), torch.ones_like(square[0])
        mixing = torch.linalg.solve_triangular(factor.mT, identity.diag(), upper=True)
        maker = ResidualMaker(problem, self._combined(mixing), mixing.mT @ projected, -identity[None], False)
        return problem.values - maker.joined(left_out_together(problem))[1][0]

    def spectrum(self) -> Spectrum:
        square, projected = self.known_moments
        rank = self.rank
        if self.problem.intercept:
            mean = square[-1:, :rank] / square[-1, -1]
            eigenvalues, vectors = torch.linalg.eigh(square[:rank, :rank] - square[:rank, -1:] * mean)
            rotation = torch.block_diag(vectors, square[-1:, -1:].rsqrt())
            rotation[-1:, :rank] = -mean @ vectors
        else:
            eigenvalues, rotation = torch.linalg.eigh(square)
        basis = self._combined(rotation)
        if self.stored is not None:  # There is room to cache it for the next penalties.
            cached = memory.empty(len(self.problem), len(rotation), rotation.device)
            for rows in tiles(torch.arange(len(cached), device=cached.device), rank):
                cached[rows] = basis(rows)
            basis = cached.__getitem__
        return Spectrum(self.problem, eigenvalues.clamp_min(0), basis, rotation.mT @ projected, False)

    def _combined(self, mixing: Tensor) -> Basis:
        """From rows (k,) to their `weighted` features times `mixing`, as (k, r), in one matrix product."""
        problem, rank = self.problem, self.rank
        stored = None if needs_graph(*problem.operator.tensors) else self.stored
        top = mixing[:rank]
        top = torch.linalg.solve_triangular(self.triangle.mT, top, upper=True) if stored is None else top

        def basis(rows: Tensor) -> Tensor:
            raw = self.kernel_at(problem.operator.points[rows]) if stored is None else stored[:, rows].mT
            mixed = torch.addmm(mixing[rank:], raw, top) if problem.intercept else raw @ top
            return mixed * problem.weights[rows, None].sqrt()

        return basis
