"""Exact leave-one-out for a few penalties, from a Cholesky factor each.

A factor and its inverse take 2n³/3 operations, all in matrix products. An eigendecomposition, which serves
every penalty, takes as long as a dozen of them, or thirty in float32.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchkreg.solvers.base import Block
from torchkreg.solvers.cholesky import inverse_root
from torchkreg.solvers.problem import Problem
from torchkreg.solvers.spectrum import ResidualMaker, left_out_together, tiles

NARROW = 3e-5  # Of the weights' norm. Float32's rounding of the matrix is under 1% of a larger penalty.


class SinglePenalties:
    """A sweep that holds one n × n matrix. If `rough`, it may use float32, for four digits of the loss."""

    def __init__(self, problem: Problem, rough: bool = False) -> None:
        self.problem, self.rough, self.members = problem, rough, left_out_together(problem)
        self._freedom: dict[float, float] = {}

    def blocks(self, penalties: Tensor) -> Iterator[Block]:
        residuals, left_out = zip(*map(self._or_nan, penalties.tolist()), strict=True)
        yield Block(
            torch.arange(len(self.problem), device=penalties.device),
            torch.cat(residuals),
            torch.cat(left_out),
        )

    def degrees_of_freedom(self, penalties: Tensor) -> Tensor:
        """For penalties that `blocks` has been given."""
        return penalties.new_tensor([self._freedom.get(value, torch.nan) for value in penalties.tolist()])

    def _or_nan(self, penalty: float) -> tuple[Tensor, Tensor]:
        try:
            return self.at(penalty)
        except torch.linalg.LinAlgError:
            unknown = torch.full_like(self.problem.values[None], torch.nan)
            return unknown, unknown

    def at(self, penalty: float, root: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The residuals and the left-out residuals (1, n, C), given the `inverse_root` if it is known."""
        problem, weights, n = self.problem, self.problem.weights, len(self.problem)
        noise = penalty / weights
        narrow = self.rough and noise.is_cpu and penalty > NARROW * weights.norm() and noise.max() < 1e10
        root = inverse_root(problem.operator, noise, bool(narrow)) if root is None else root
        # The residual maker is Z Z′ for Z = √noise · root, less the direction that the intercept takes.
        values = torch.nn.functional.pad(problem.values - problem.origin, (0, 1), value=1)
        sums, scale, trace = values.new_zeros(n, values.shape[1]), noise.sqrt()[:, None], noise.new_zeros(())
        for rows in tiles(torch.arange(n, device=problem.device), n):
            sums.addmm_(root[rows].double().mT, values[rows])
        unit = torch.nn.functional.normalize(sums[:, -1], dim=0, eps=1e-300) * problem.intercept

        def basis(rows: Tensor) -> Tensor:
            nonlocal trace
            entries = root[rows].double()
            entries.addr_(entries @ unit, unit, alpha=-1).mul_(scale[rows])
            trace += entries.norm().square()
            return entries

        maker = ResidualMaker(problem, basis, penalty**0.5 * sums[:, :-1], values.new_ones(1, n), True)
        both = maker.joined(self.members)
        self._freedom[penalty] = n - float(trace)
        return both
