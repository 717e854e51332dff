"""Kernel ridge: predictions from a support that is solved on the spot, or from known coefficients."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.cache import Cache
from torchkreg.core.kernels import Kernel
from torchkreg.core.progress import progress
from torchkreg.core.ranks import ONE_PROCESS
from torchkreg.core.tracing import is_traced, without_autocast
from torchkreg.estimators.embedded import Embedded, Logs
from torchkreg.reduction import Support
from torchkreg.solvers import KernelOperator, Limits, Problem, Solution, Solver, choose, episodes
from torchkreg.solvers.base import all_parts, own_part
from torchkreg.solvers.exact import Exact
from torchkreg.solvers.operator import kernel_sum
from torchkreg.solvers.problem import LEAST_WEIGHT, with_gradient
from torchkreg.solvers.sizes import sizes_for


@dataclass
class Ridge:
    """An `Estimator`. `solver` names one of `SOLVERS`, or leaves the choice to `solvers.choose`."""

    kernel: Kernel
    intercept: bool
    solver: str | None
    limits: Limits
    validate: bool
    trial: bool = False

    def problem(self, support: Support, bandwidth: Tensor, groups: Tensor | None = None) -> Problem:
        points, values, weights = (
            support.points.double(),
            support.values.double(),
            episodes.positive_weights(support),
        )
        operator = KernelOperator(points, bandwidth.to(points), self.kernel, support.loop, support.ranks)
        return Problem(operator, values, weights, groups, self.intercept, self.limits)

    def left_out_problem(self, embedded: Embedded, bandwidth: Tensor) -> Problem:
        """The problem with its groups, of which there must be two."""
        if embedded.support.ranks.size > 1:
            raise NotImplementedError(
                "a ridge's leave-one-out needs all rows on one rank: call unshard(model) first"
            )
        groups = embedded.data.groups
        if self.validate and (len(embedded) < 2 or (groups is not None and (groups == groups[0]).all())):
            raise ValueError(
                f"{checks.TWO_GROUPS}; give both the bandwidth and the penalty to fit without it"
            )
        return self.problem(embedded.support, bandwidth, groups)

    def choose(self, problem: Problem, penalty: Tensor | float) -> Solver:
        checks.positive_number(problem.operator.bandwidth, "bandwidth")  # Training may have broken them.
        return choose(problem, checks.positive_number(penalty, "penalty"), self.solver)

    def predict(self, embedded: Embedded, logs: Logs, query: Tensor, query_groups: Tensor | None) -> Tensor:
        support, ranks = embedded.support, embedded.support.ranks
        bandwidth, penalty = (
            logs[name].to(query.device, torch.float64).exp() for name in ("bandwidth", "penalty")
        )
        if ranks.size > 1:  # A support that is solved at each call is small enough for every rank to gather.
            counts, parts = (
                ranks.counts(support.points),
                (support.points, support.values, support.weights, support.groups),
            )
            whole: list = [None if part is None else ranks.gather(part, counts) for part in parts]
            support = Support(*whole, loop=support.loop)
        large = support.points.shape[-2] > sizes_for(query.device).exact
        if is_traced() or support.points.ndim > 2 or not large:
            settings = bandwidth, penalty, self.kernel, self.intercept, self.validate
            values = episodes.predict(query, support, query_groups, *settings)
        else:
            problem = self.problem(support, bandwidth, support.groups)
            groups = None if query_groups is None else query_groups.flatten()
            values = self._by_group(problem, penalty, query.double().flatten(0, -2), groups)
            values = values.unflatten(0, query.shape[:-1])
        return embedded.targets_of(values, self.validate and not self.trial).to(query.dtype)

    def _by_group(self, problem: Problem, penalty: Tensor, query: Tensor, ids: Tensor | None) -> Tensor:
        """Values (m, C) from one support too large to invert, with a solve for each group left out."""

        def fitted(problem: Problem, query: Tensor) -> Tensor:
            return Fit(self, problem, penalty.item()).expansion(problem, penalty)(
                query, problem.operator.bandwidth
            )

        if ids is None or problem.groups is None:
            return fitted(problem, query)
        known, present = torch.isin(ids, problem.groups), problem.weights > LEAST_WEIGHT
        result = query.new_full((len(query), problem.values.shape[1]), torch.nan)
        if not known.all():
            result[~known] = fitted(problem, query[~known])
        for group in progress("leaving groups out", ids[known].unique()):
            if len(others := (present & (problem.groups != group)).nonzero()[:, 0]):
                result[ids == group] = fitted(problem.take(others), query[ids == group])
        return checks.with_support(result, (~result[:, 0].isnan()).double().log(), True)

    def left_out(self, embedded: Embedded, logs: Logs, rows: Tensor | slice = slice(None)) -> Tensor:
        points, penalty = embedded.support.points, logs["penalty"].double().exp()
        with without_autocast(points.device):
            problem = self.left_out_problem(embedded, logs["bandwidth"].double().exp())
            solver = Exact(problem, 0.0) if is_traced() else self.choose(problem, penalty)
            values = solver.left_out(penalty)[rows]
            return embedded.targets_of(values, self.validate and not self.trial).to(points.dtype)


@dataclass(frozen=True)
class Expansion:
    """Σ_j K(·, point_j) value_j + `offset`, over a float64 `support` of centres and their coefficients."""

    support: Support
    offset: Tensor
    kernel: Kernel

    def __call__(self, query: Tensor, bandwidth: Tensor) -> Tensor:
        def sums(rows: Tensor, _: None) -> Tensor:
            return kernel_sum(rows, self.support, bandwidth, self.kernel)

        return self.support.ranks.together(sums, query.double()) + self.offset


class Fit:
    """The `solution` of a `problem`, which is the same on all ranks. It is solved for unless it is given.

    The solver's factors are large, so they stay only if a gradient is likely to need them.
    """

    def __init__(
        self,
        ridge: Ridge,
        problem: Problem,
        penalty: float,
        solution: Solution | None = None,
        holds: bool = True,
    ) -> None:
        self.ridge, self.penalty, self.cache = ridge, penalty, Cache()
        with torch.no_grad(), without_autocast(problem.device):
            operator = problem.operator.with_tensors(*(tensor.clone() for tensor in problem.operator.tensors))
            self.problem = replace(
                problem, operator=operator, values=problem.values.clone(), weights=problem.weights.clone()
            )
            if solution is None:
                solver = self.cache.get("solver", self._choose) if holds else self._choose()
                solution = self._solved(solver)
        self.solution = solution

    def _choose(self) -> Solver:
        return self.ridge.choose(self.problem, self.penalty)

    def _solved(self, solver: Solver) -> Solution:
        solution = solver.solve()
        return solution._replace(
            coefficients=all_parts(solution.coefficients, solution.centres, self.problem)
        )

    @property
    def solver(self) -> Solver:
        return self.cache.get(
            "solver", partial(choose, self.problem, self.penalty, self.solution.report.solver)
        )

    def expansion(self, problem: Problem | None = None, penalty: Tensor | None = None) -> Expansion:
        """The fitted function. Given the `problem` and `penalty` with their graphs, it is differentiable."""
        if problem is None or penalty is None:
            return self.cache.get("expansion", lambda: self._expansion(self.problem, self.solution, None))
        solution = self.solution
        if solution.centres is not None and not solution.centres.equal(self.solver.centres):  # type: ignore[arg-type]
            solution = self.cache.get("pivoted here", lambda: self._solved(self.solver))  # It was loaded.
        return self._expansion(problem, solution, penalty)

    def _expansion(self, problem: Problem, solution: Solution, penalty: Tensor | None) -> Expansion:
        operator, centres = problem.operator, solution.centres
        coefficients = own_part(solution.coefficients, centres, problem)
        if penalty is not None:
            noise = penalty / problem.weights
            coefficients = with_gradient(
                problem, noise, coefficients, centres, lambda r: self.solver.inverse(r)
            )
        points, ranks = operator.points, operator.ranks
        points, ranks = (points, ranks) if centres is None else (ranks.take(points, centres), ONE_PROCESS)
        support = Support(points, coefficients[:-1], loop=operator.loop, cached=penalty is None, ranks=ranks)
        return Expansion(support, coefficients[-1], operator.kernel)
