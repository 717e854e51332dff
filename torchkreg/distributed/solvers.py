"""Conjugate gradients and Nyström centres on sharded rows. The solvers themselves are those of one device."""

import torch
from torch import Tensor

from torchkreg.reduction.shards import Shards
from torchkreg.solvers import KernelOperator, Problem, Solver
from torchkreg.solvers.features import Features
from torchkreg.solvers.implicit import implicit
from torchkreg.solvers.nystrom import Nystrom
from torchkreg.solvers.operator import kernel_sum
from torchkreg.solvers.problem import evaluate


class ShardedOperator(KernelOperator):
    """K among the points of all ranks, which hold `counts` rows in turn. Vectors are sharded alike."""

    def __init__(self, part: KernelOperator, shards: Shards, counts: list[int]) -> None:
        super().__init__(part.points, part.bandwidth, part.kernel, part.loop)
        self.shards, self.counts = shards, counts

    def product(self, vectors: Tensor) -> Tensor:
        """Each shard in turn is the queries of all, so that no rank holds more than two."""
        exact, points, parts = vectors.dtype == torch.float64, self.points.detach(), []
        support = (self._exact if exact else self._rough).with_values(vectors)
        for source, count in enumerate(self.counts):
            query = self.shards.broadcast(points, source, count)
            query = query if exact else (query - points.mean(0)).float()
            total = self.total(kernel_sum(query, support, self.bandwidth.detach(), self.kernel))
            parts += [total] if source == self.shards.rank else []
        return parts[0]

    def total(self, partial: Tensor) -> Tensor:
        return self.shards.total(partial)

    def gather(self, rows: Tensor) -> Tensor:
        return self.shards.gather(rows, self.shards.counts(rows))

    def at_rows(self, points: Tensor, rows: Tensor) -> Tensor:
        """The `rows` (k,) of all ranks' `points` together, differentiably."""
        local = rows - self.shards.start(self.counts)
        elsewhere = (local < 0) | (local >= len(points))
        return self.total(points[local.clamp(0, len(points) - 1)].masked_fill(elsewhere[:, None], 0))


class _ShardedFeatures(Features):
    def __init__(self, problem: Problem, pilot: Features, rows: Tensor) -> None:
        vars(self).update(vars(pilot), problem=problem, centres=rows[pilot.centres], pilot=pilot)

    def kernel_at(self, points: Tensor) -> Tensor:
        return vars(self)["pilot"].kernel_at(points)

    def moments(self) -> tuple[Tensor, Tensor]:
        square, projected = map(self.problem.operator.total, super().moments())
        return square, projected


class ShardedNystrom(Nystrom):
    """Every rank picks the same centres from a `sample` of the `rows`. Then their moments add up."""

    def __init__(self, problem: Problem, penalty: float, sample: Problem, rows: Tensor) -> None:
        Solver.__init__(self, problem, penalty)
        pilot = Nystrom(sample, penalty * sample.total_weight / problem.total_weight)
        self.features, self.converged = _ShardedFeatures(problem, pilot.features, rows), pilot.converged
        self.centres = self.features.centres


def with_gradient(
    solver: Solver, problem: Problem, noise: Tensor, coefficients: Tensor, centres: Tensor | None
) -> Tensor:
    """Known `coefficients` as a differentiable function of the sharded `problem` and of `noise` (n,) = λ / w.

    The intercept, and the coefficients of any `centres`, are the same on all ranks. Their gradients add
    up before the solve, and each rank's residual for them is its share of the whole.
    """
    operator = problem.operator
    assert isinstance(operator, ShardedOperator)
    shards, counts, own = operator.shards, operator.counts, len(problem) if centres is None else 0

    def inverse(load: Tensor) -> Tensor:
        return solver.inverse(torch.cat([load[:own], shards.total(load[own:])]))

    def residual(
        solution: Tensor, values: Tensor, points: Tensor, bandwidth: Tensor, noise: Tensor
    ) -> Tensor:
        live = KernelOperator(points, bandwidth, operator.kernel, operator.loop)
        alpha, offset = solution[:-1], solution[-1:]
        if centres is None:
            part = evaluate(live, shards.gather(points, counts), points, alpha)
            fitted = shards.own(shards.total(part), counts)
            return torch.cat([values - offset - fitted - noise * alpha, -alpha.sum(0, keepdim=True)])
        chosen = operator.at_rows(points, centres)
        pull = (values - offset - evaluate(live, points, chosen, alpha)) / noise
        top = evaluate(live, chosen, points, pull) - evaluate(live, chosen, chosen, alpha) / shards.size
        return torch.cat([top, pull.sum(0, keepdim=True)])

    inputs = problem.values, operator.points, operator.bandwidth, noise[:, None]
    return implicit(coefficients, inverse, residual, *inputs)
