"""Exact predictions from a batch of small supports, with fixed shapes and no wait for a GPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel
from torchkreg.core.progress import progress
from torchkreg.core.tracing import is_concrete
from torchkreg.reduction import Support
from torchkreg.solvers import exact
from torchkreg.solvers.episode_matrices import kernel_matrices
from torchkreg.solvers.problem import (
    LEAST_WEIGHT,
    Problem,
    Solver,
    as_load,
    bordered,
    evaluate,
    with_gradient,
)


def positive_weights(support: Support) -> Tensor:
    """The float64 weights (..., n), with a stand-in for 0 that passes no gradient."""
    if support.weights is None:
        return support.points.new_ones(support.points.shape[-2], dtype=torch.float64)
    return support.weights.double().clamp_min(LEAST_WEIGHT)


def predict(
    query: Tensor,
    support: Support,
    query_groups: Tensor | None,
    bandwidth: Tensor,
    penalty: Tensor,
    kernel: Kernel,
    intercept: bool,
    validate: bool,
) -> Tensor:
    """Float64 predictions (..., m, C). Each query is answered by the fit without its own group."""
    points, values, weights = support.points, support.values.double(), positive_weights(support)
    if is_concrete():
        matrices = exact.GRAPH_MATRICES if torch.is_grad_enabled() else exact.SWEEP_MATRICES
        exact.require_room(points.shape[-2], matrices * math.prod(points.shape[:-2]), points.device)
    among, across = kernel_matrices(query, support.points, bandwidth, kernel, validate)
    dense = exact.Dense(among + torch.diag_embed(penalty / weights), validate)
    origin: Tensor | float = 0.0
    if intercept:
        origin = (weights / weights.sum(-1, keepdim=True)).detach()[..., None, :] @ values.detach()
        values = values - origin
    if query_groups is None or support.groups is None:
        solution = bordered(dense, as_load(values), intercept)
        return across @ solution[..., :-1, :] + (solution[..., -1:, :] + origin)
    maker, to_offset = exact.without_intercept(dense.inverse()) if intercept else (dense.inverse(), 0)
    left_out = exact.left_out_residuals(maker, maker @ values, support.groups, weights, validate)
    # Leaving a group out is the same as replacing its targets by their left-out predictions.
    influence, own = across @ maker + to_offset, query_groups[..., :, None] == support.groups[..., None, :]
    result = influence @ values - (influence * own) @ left_out + origin
    supported = (~own & (weights > LEAST_WEIGHT)[..., None, :]).any(-1)
    return checks.with_support(result, supported.double().log(), validate)


def predict_large(
    problem: Problem,
    penalty: Tensor,
    choose: Callable[[Problem, float], Solver],
    query: Tensor,
    query_groups: Tensor | None,
) -> Tensor:
    """The same for one support too large to invert, with a solve for each group that must be left out."""

    def fitted(problem: Problem, query: Tensor) -> Tensor:
        with torch.no_grad():
            solver = choose(problem, penalty.item())
            coefficients, centres, _ = solver.solve()
        coefficients = with_gradient(
            problem, penalty / problem.weights, coefficients, centres, solver.inverse
        )
        points = problem.operator.points if centres is None else problem.operator.points[centres]
        return evaluate(problem.operator, query, points, coefficients[:-1]) + coefficients[-1]

    rows = query.double().flatten(0, -2)
    if query_groups is None or problem.groups is None:
        return fitted(problem, rows).unflatten(0, query.shape[:-1])
    ids, present = query_groups.flatten(), problem.present()
    known, groups = torch.isin(ids, problem.groups[present]), problem.groups[present]
    result = rows.new_full((len(rows), problem.values.shape[1]), torch.nan)
    if not known.all():
        result[~known] = fitted(problem, rows[~known])
    for group in progress("leaving groups out", ids[known].unique()):
        if len(others := present[groups != group]):
            result[ids == group] = fitted(problem.take(others), rows[ids == group])
    result = checks.with_support(result, (~result[:, 0].isnan()).double().log(), True)
    return result.unflatten(0, query.shape[:-1])
