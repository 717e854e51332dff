"""What a ridge's penalty can be judged by: leave-one-out, GCV, degrees of freedom, and Hori's rule."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchkreg.estimators.embedded import Embedded
from torchkreg.solvers import Problem, Solver, Sweep

# The squared errors (P, k) of predicted values (P, k, C) for some rows (k,) of a problem.
Errors = Callable[[Tensor, Tensor], Tensor]

HORI_STEP, HORI_COUNT = 0.001, 100


@dataclass(frozen=True)
class PenaltyPath:
    """One float64 entry (P,) for each of the `penalties`. Means are weighted by the sample weights.

    Attributes:
        leave_one_out: The mean squared left-out error, by groups if there are any. Geodesic on an `output`.
        gcv: The mean squared residual over (1 − degrees_of_freedom / n)².
        degrees_of_freedom: The trace of the hat matrix, in which an intercept counts 1.
        rate: Hori's r, the mean of |Δf| / Δλ over the support, towards the next larger penalty. The largest
            penalty steps as far again as its gap from the one before.
        solver: The solver that gave these.
        exact: Whether they are exact up to rounding. "low_rank" is within the model's tolerance,
            "nystrom" describes the model with fixed centres, and the others hold out a fifth of the rows.
    """

    penalties: Tensor
    leave_one_out: Tensor
    gcv: Tensor
    degrees_of_freedom: Tensor
    rate: Tensor
    solver: str
    exact: bool


def errors_of(embedded: Embedded, scored: Tensor | None = None) -> Errors:
    """For the problem of `embedded`. Rows not `scored` (n,) count as right."""

    def errors(values: Tensor, places: Tensor) -> Tensor:
        squared = embedded.errors(embedded.targets_of(values, warn=False), places)
        return squared if scored is None else squared * scored[places]

    return errors


def measure(problem: Problem, sweep: Sweep, penalties: Tensor, errors: Errors) -> tuple[Tensor, ...]:
    """For increasing penalties (P,): the left-out loss, GCV, degrees of freedom, and P − 1 rates."""
    loss, squares, change = (penalties.new_zeros(len(penalties) - k) for k in (0, 0, 1))
    scored = fitted = penalties.new_zeros(())
    for rows, residuals, left_out in sweep.blocks(penalties):
        weights = problem.weights[rows]
        if left_out is not None:
            loss += errors(problem.values[rows] - left_out, rows) @ weights
            scored = scored + weights.sum()
        if residuals is not None:
            squares += residuals.square().sum(2) @ weights
            change += residuals.diff(dim=0).abs_().mean(2) @ weights
            fitted = fitted + weights.sum()
    freedom = sweep.degrees_of_freedom(penalties)
    gcv = squares / fitted / (1 - freedom / len(problem)).square()
    return loss / scored, gcv, freedom, change / fitted / penalties.diff()


def path(solver: Solver, penalties: Tensor, errors: Errors) -> PenaltyPath:
    """`solver` must have been built for the least of the `penalties`, which may come in any order."""
    distinct, places = penalties.unique(return_inverse=True)
    beyond = distinct[-1:] + (distinct.diff()[-1:] if len(distinct) > 1 else HORI_STEP)
    columns = measure(solver.problem, solver.sweep(), torch.cat([distinct, beyond]), errors)
    loss, gcv, freedom, rate = (column[places] for column in columns)
    return PenaltyPath(penalties, loss, gcv, freedom, rate, solver.name, solver.exact)


def hori_penalty(solver: Solver, errors: Errors) -> float:
    """Of 0.001, 0.002, …, 0.1, the penalty whose rate of change is nearest to the commonest one."""
    penalties = HORI_STEP * torch.arange(1, HORI_COUNT + 1, dtype=torch.float64, device=solver.problem.device)
    rates = measure(solver.problem, solver.sweep(), penalties, errors)[-1].cpu().numpy()
    counts, edges = np.histogram(rates, "fd")
    mode = edges[counts.argmax() :][:2].mean()
    return round(penalties[np.abs(rates - mode).argmin()].item(), 3)
