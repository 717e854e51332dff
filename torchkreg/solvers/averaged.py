"""The solver for full rank beyond conjugate gradients: the mean of their fits to random parts of the rows.

Each of B parts takes the penalty λ / B, so it has the bias of the whole fit, and the mean divides its
variance by B. The parts are all as large as is affordable, and overlap as they must, with a row's weight
split between those that hold it. So just past that size, each is nearly the whole problem.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchkreg.core.progress import progress
from torchkreg.core.sampling import shuffled
from torchkreg.solvers.base import Solution
from torchkreg.solvers.conjugate_gradients import ConjugateGradients
from torchkreg.solvers.krylov import Outcome
from torchkreg.solvers.problem import Limits, Problem, fit_rows
from torchkreg.solvers.sizes import sizes_for


def parts_of(problem: Problem) -> Tensor:
    """The rows (B, m) held here of each part. Together they cover all."""
    n, most = len(problem), min(problem.size, sizes_for(problem.device).cg)
    count, length = -(-problem.size // most), -(-n * most // problem.size)
    order, starts = shuffled(n, problem.device), [(n - length) * k // max(1, count - 1) for k in range(count)]
    return torch.stack([order[start : start + length] for start in starts])


@dataclass
class MeanOfParts:
    """Stands for `Systems` of all the rows. It holds one part's preconditioner at a time."""

    problem: Problem
    penalty: float
    precision: Tensor
    scales: Tensor | None
    absent: Tensor | None

    def _outcomes(self, parts: Tensor, right_hand_side: Tensor, limits: Limits) -> Iterator[Outcome]:
        problem, shares = self.problem, len(parts) / parts.flatten().bincount().double()
        for rows in progress("parts", parts):
            operator = replace(problem.operator, points=problem.operator.points[rows])
            weights = (problem.weights * shares)[rows]
            part = Problem(operator, problem.values[rows], weights, limits=limits)
            absent = None if self.absent is None else self.absent[:, rows]
            yield (
                ConjugateGradients(part, self.penalty)
                .systems((self.precision * shares)[rows], self.scales, absent)
                .solve(right_hand_side[..., rows, :], limits)
            )

    def solve(self, right_hand_side: Tensor, limits: Limits, polish: bool = False) -> Outcome:
        """The mean solution, and the worst of the parts' own residuals."""
        parts = parts_of(self.problem)
        outcomes = list(self._outcomes(parts, right_hand_side, limits))
        solutions, residuals, columns, converged, passes = zip(*outcomes, strict=True)

        def mean(pieces: tuple[Tensor, ...]) -> Tensor:
            total = pieces[0].new_zeros(len(pieces[0]), *right_hand_side.shape[-2:])
            for rows, piece in zip(parts, pieces, strict=True):
                total[:, rows] += piece / len(parts)
            return total

        worst, all_converged = torch.stack(residuals).amax(0), torch.stack(converged).all(0)
        return Outcome(mean(solutions), worst, mean(columns), all_converged, sum(passes))


class Averaged(ConjugateGradients):
    """n · m operations for each iteration, for parts of m rows. Every row gets a coefficient.

    The gradient rule takes the mean for a solution of the whole system. That is exact in the targets, and
    approximate in the rest.
    """

    name = "averaged"

    def systems(
        self, precision: Tensor, scales: Tensor | None = None, absent: Tensor | None = None
    ) -> MeanOfParts:
        return MeanOfParts(self.problem, self.penalty, precision, scales, absent)

    def workable_penalty(self) -> float:
        parts = parts_of(self.problem)
        return (
            len(parts)
            * ConjugateGradients(self.problem.take(parts[0]), self.penalty / len(parts)).workable_penalty()
        )

    def solve(self) -> Solution:
        problem, outcomes = self.problem, list[Outcome]()
        coefficients = fit_rows(problem, self._inverse(self._system, outcomes))[0]
        rows = min(problem.size, sizes_for(problem.device).cg)
        return Solution(coefficients, None, self.report(rank=rows, iterations=outcomes[0].passes))
