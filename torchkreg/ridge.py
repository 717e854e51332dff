"""Kernel ridge regression."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any, ClassVar, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg import checks, ridge_path
from torchkreg.bandwidths import RateRule
from torchkreg.embeddings.base import evaluating
from torchkreg.kernels import KERNELS, KernelLike
from torchkreg.layer import KernelLayer
from torchkreg.reduction import Support
from torchkreg.ridge_path import Errors, PenaltyPath
from torchkreg.ridge_state import digest, outside_transforms
from torchkreg.ridge_tuning import Tuner
from torchkreg.solvers import SOLVERS, KernelOperator, Limits, Problem, Report, Solver, choose, episodes
from torchkreg.solvers.choice import sizes_for
from torchkreg.solvers.exact import Exact
from torchkreg.solvers.operator import kernel_sum
from torchkreg.solvers.problem import with_gradient
from torchkreg.tracing import in_forward_mode, is_concrete, needs_graph, without_autocast

RULES = {None: "leave_one_out", "gcv": "gcv", "hori": "hori"}
TRACED_ROWS = 2**10  # A compiled graph solves a stored support this small itself, and breaks for a larger.


class KernelRidge(KernelLayer):
    """f(z) = Σ α_i K(‖e(z_i) − e(z)‖ / h) + b, minimising Σ w_i ‖y_i − f(z_i)‖² + λ α′Kα.

    Args:
        embedding: The module e, from inputs (n, ...) to points (n, D). None leaves inputs as they are.
        bandwidth: h, or a `RateRule`. With None, `fit` minimises the leave-one-out error.
        beta: Another way to give the Gaussian's bandwidth, as exp(−β d²).
        penalty: λ. With None, `fit` minimises the leave-one-out error; "gcv" and "hori" name other rules.
        kernel: "gaussian", "laplace", "matern32", "matern52", or a `Kernel` that is positive definite.
        intercept: Whether to fit b, which is not penalised.
        output: The geoopt manifold that the targets lie on.
        solver: "exact", "low_rank", "cg" or "nystrom". None chooses by size and rank; see `report`.
        tolerance: The relative error that "low_rank" and "cg" must reach.
        max_rank: The most columns in a factor or preconditioner, or the most centres.
        max_iterations: Conjugate gradients raise an error after this many.

    Example:
        >>> model = KernelRidge(beta=1, penalty=1).fit([0, 1, 2], [1, 2, 6])
        >>> model.report.solver, round(model.predict([1]).item(), 4)
        ('exact', 2.7032)
    """

    FITTED: ClassVar[tuple[str, ...]] = (*KernelLayer.FITTED, "coefficients", "centres")
    SETTINGS: ClassVar[tuple[str, ...]] = (
        *KernelLayer.SETTINGS,
        *("has_penalty", "intercept", "solver", "tolerance", "max_rank", "max_iterations", "solved"),
    )
    coefficients: Tensor  # (k + 1, C): α for each centre, then b
    centres: Tensor | None  # (k,) rows of the support, or None for all

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        beta: float | None = None,
        penalty: float | str | None = None,
        kernel: KernelLike = "gaussian",
        intercept: bool = True,
        output: geoopt.Manifold | None = None,
        solver: str | None = None,
        tolerance: float = Limits.tolerance,
        max_rank: int | None = None,
        max_iterations: int = Limits.max_iterations,
    ) -> None:
        if beta is not None:
            if bandwidth is not None or kernel not in ("gaussian", KERNELS["gaussian"]):
                raise ValueError(
                    "beta is the Gaussian kernel's bandwidth: give it with no other bandwidth or kernel"
                )
            bandwidth = (2 * checks.positive_number(beta, "beta")) ** -0.5
        super().__init__(embedding, bandwidth, kernel, output)
        if not self.kernel.positive_definite:
            names = ", ".join(name for name, known in KERNELS.items() if known.positive_definite)
            raise ValueError(
                f"kernel ridge needs a positive definite kernel, and {self.kernel.name!r} is not known to be one. "
                f"Use {names}, or declare your own with Kernel(..., positive_definite=True)"
            )
        if solver is not None and solver not in SOLVERS:
            raise ValueError(f"solver must be None or one of {', '.join(SOLVERS)}; got {solver!r}")
        if checks.positive_number(tolerance, "tolerance") >= 1:
            raise ValueError(f"tolerance must be less than 1; got {tolerance}")
        self.intercept, self.solver, self.tolerance = bool(intercept), solver, float(tolerance)
        self.max_rank = None if max_rank is None else math.ceil(checks.positive_number(max_rank, "max_rank"))
        self.max_iterations = math.ceil(checks.positive_number(max_iterations, "max_iterations"))
        self.log_penalty = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.has_penalty, self.penalty_rule = False, None
        if penalty is None or isinstance(penalty, str):
            if penalty not in RULES:
                raise ValueError(f"penalty must be a positive number, None, 'gcv' or 'hori'; got {penalty!r}")
            self.penalty_rule = RULES[penalty]
        else:
            self.penalty = penalty
        self.solved: dict[str, Any] = {}  # The report, and digests of the coefficients and their problem.
        self._held: dict[str, Any] = {}  # What can be made again from those.

    # ---- The public interface

    @property
    def penalty(self) -> Tensor:
        """The penalty in use, as a scalar without a graph. Setting it stops `fit` from choosing one."""
        self._require_penalty()
        return self.log_penalty.detach().exp()

    @penalty.setter
    def penalty(self, value: float | Tensor) -> None:
        self._use_log_penalty(math.log(checks.positive_number(value, "penalty")))
        self.penalty_rule = None

    @property
    def tunes_penalty(self) -> bool:
        return self.penalty_rule is not None

    @property
    def report(self) -> Report:
        """Which solver gave the current coefficients, and how accurate they are."""
        return Report(**self.solve().solved["report"])

    def solve(self) -> Self:
        """Bring the coefficients up to date now. Otherwise the first call after a change does so."""
        with torch.no_grad(), evaluating(self.embedding):
            self._refresh(self._stored_support())
        return self

    def leave_one_out(self) -> Tensor:
        """Each stored row's prediction from the others, shaped like the targets. Differentiable.

        If `fit` had `groups`, a row's whole group is left out. `report.leave_one_out` says whether this is exact.
        """
        support = self._stored_support()
        with without_autocast(self.device):
            problem, penalty = self._problem(support, self.support_groups), self._live_penalty()
            if self._checks_values:
                _require_two_groups(problem)
            solver = Exact(problem, 0.0) if _is_traced() else self._choose(problem, penalty.item())
            values = solver.left_out(penalty)
            return self._targets(values, self.support_targets.shape[1:]).to(support.points.dtype)

    def path(self, penalties: Any) -> PenaltyPath:
        """Leave-one-out error, GCV, degrees of freedom and Hori's rate for `penalties` (P,), at this bandwidth."""
        penalties = checks.as_tensor(penalties, "penalties").detach().to(self.device, torch.float64)
        penalties = torch.atleast_1d(penalties)
        if penalties.ndim != 1 or not len(penalties):
            raise ValueError(f"penalties must be a list of numbers; got shape {tuple(penalties.shape)}")
        least, _ = (checks.positive_number(extreme, "each penalty") for extreme in penalties.aminmax())
        with torch.no_grad(), evaluating(self.embedding):
            problem = self._problem(self._stored_support(), self.support_groups)
            _require_two_groups(problem)
            rows = problem.present()
            return ridge_path.path(self._choose(problem.take(rows), least), penalties, self._errors(rows))

    def extra_repr(self) -> str:
        penalty = f"{self.penalty:.4g}" if self.has_penalty else None
        solver = self.solved["report"]["solver"] if self.solved else self.solver
        return f"{super().extra_repr()}, penalty={penalty}, solver={solver!r}"

    # ---- Posing and solving the problem

    def _require_penalty(self) -> None:
        if not self.has_penalty:
            raise RuntimeError(
                "the penalty is not set yet: pass penalty=..., or call fit(x, y) to choose one"
            )

    def _use_log_penalty(self, value: float) -> None:
        with torch.no_grad():
            self.log_penalty.fill_(value)
        self.has_penalty = True

    def _live_penalty(self) -> Tensor:
        self._require_penalty()
        return self.log_penalty.double().exp()

    def _operator(self, points: Tensor) -> KernelOperator:
        return KernelOperator(
            points, self.log_bandwidth.double().exp().to(points.device), self.kernel, self.loop
        )

    def _problem(self, support: Support, groups: Tensor | None = None) -> Problem:
        limits = Limits(self.tolerance, self.max_rank, self.max_iterations)
        operator, weights = self._operator(support.points.double()), episodes.positive_weights(support)
        return Problem(operator, support.values.double(), weights, groups, self.intercept, limits)

    def _choose(self, problem: Problem, penalty: float) -> Solver:
        return choose(problem, penalty, self.solver)

    def _errors(self, kept: Tensor) -> Errors:
        """The scorer for the problem that holds the stored rows `kept`."""

        def errors(values: Tensor, rows: Tensor) -> Tensor:
            targets = self.support_targets[kept[rows]].double()
            if self.output is None:
                return (values - self._values(targets, 1)).square_().sum(2)
            return self.output.squared_distance(
                self.output.project(values, targets.shape[1:], warn=False), targets
            )

        return errors

    def _tune(self) -> None:
        support = self._stored_support()
        searches = self.tunes_bandwidth and self.bandwidth_rule is None
        if searches or self.tunes_penalty:
            problem = self._problem(support, self.support_groups)
            _require_two_groups(problem)
            bandwidth, penalty = Tuner(problem, self._errors, self.penalty_rule, self.solver).run(
                None if searches else self.bandwidth.item(),
                None if self.tunes_penalty else self.penalty.item(),
            )
            if searches:
                self._use_log_bandwidth(math.log(bandwidth))
            if self.tunes_penalty:
                self._use_log_penalty(math.log(penalty))
        self._refresh(support)

    def _refresh(self, support: Support) -> None:
        """Solve again unless the coefficients are provably those of this support and these settings."""
        data = support.derived("digest", lambda: digest(support.points, support.values, support.weights))
        settings = self.kernel.name, self.intercept, self.solver, self.tolerance, self.max_rank
        key = f"{data} {self.log_bandwidth.item()!r} {self.log_penalty.item()!r} {settings}"
        if self.solved.get("problem") == key and self.coefficients is not None:
            held, mark = self._held, (key, self.coefficients._version, self.loop)
            if held.get("mark") == mark and held["coefficients"] is self.coefficients:
                return
            if self.solved["coefficients"] == digest(self.coefficients):  # A cast would have rounded them.
                self._held = {"mark": mark, "coefficients": self.coefficients}
                return
        with torch.inference_mode(False), torch.no_grad(), without_autocast(self.device):
            self._keep(self._choose(self._problem(support), self.penalty.item()), key)

    def _keep(self, solver: Solver, key: str) -> None:
        self.coefficients, self.centres, report = solver.solve()
        self.solved = {"problem": key, "coefficients": digest(self.coefficients), "report": asdict(report)}
        self._held = {"mark": (key, self.coefficients._version, self.loop), "coefficients": self.coefficients}

    def _lazy_solver(self, support: Support) -> Callable[[], Solver]:
        """The solver behind the current coefficients. A fit drops its factors, so they are made when first needed."""
        if "solver" not in self._held:
            with torch.inference_mode(False), torch.no_grad():
                points, values = support.points.detach().clone(), support.values.detach().clone()
                problem = self._problem(Support(points, values, support.weights))
            penalty, name = self.penalty.item(), self.solved["report"]["solver"]
            solver = cache(
                torch.inference_mode(False)(torch.no_grad()(lambda: choose(problem, penalty, name)))
            )
            if self.centres is not None and not self.centres.equal(solver().centres):
                with torch.inference_mode(False), torch.no_grad():  # Another machine may pivot otherwise.
                    self._keep(solver(), self.solved["problem"])
            self._held["solver"] = solver
        return self._held["solver"]

    # ---- Predicting

    def _estimate(
        self, query: Tensor, support: Support, query_groups: Tensor | None, shape: torch.Size
    ) -> Tensor:
        # A passed support has groups only together with the query's.
        stored = support.groups is not None and query_groups is None
        values = self._from_coefficients(query, support) if stored else None
        if values is None:
            values = self._from_scratch(query, support, query_groups)
        return self._targets(values, shape).to(query.dtype)

    def _from_coefficients(self, query: Tensor, support: Support) -> Tensor | None:
        """None if a tracer hides the values that would show the coefficients to be current."""
        if not _is_traced():
            expansion, offset = self._expansion(support)
        elif (outside := outside_transforms(self, len(support.points) > TRACED_ROWS)) is not None:
            expansion, offset = outside(lambda: self._expansion(self._stored_support()))
        else:
            return None
        return kernel_sum(query.double(), expansion, self.log_bandwidth.double().exp(), self.kernel) + offset

    def _expansion(self, support: Support) -> tuple[Support, Tensor]:
        """The centres with their coefficients, and the intercept (C,)."""
        self._refresh(support)
        graph = needs_graph(
            support.points, support.values, support.weights, self.log_bandwidth, self.log_penalty
        )
        if not graph and "expansion" in self._held:
            return self._held["expansion"]
        with torch.inference_mode(False), torch.set_grad_enabled(graph):
            coefficients = self.coefficients
            if graph:
                solver, problem = self._lazy_solver(support), self._problem(support)
                noise = self._live_penalty() / problem.weights
                coefficients = with_gradient(
                    problem, noise, self.coefficients, self.centres, lambda load: solver().inverse(load)
                )
            points = support.points if self.centres is None else support.points[self.centres]
            points = points.to(torch.float64, copy=not graph)
            expansion = Support(points, coefficients[:-1], loop=self.loop, kept=not graph), coefficients[-1]
        if not graph:
            self._held["expansion"] = expansion
        return expansion

    def _from_scratch(self, query: Tensor, support: Support, query_groups: Tensor | None) -> Tensor:
        penalty, bandwidth = (
            p.to(query.device) for p in (self._live_penalty(), self.log_bandwidth.double().exp())
        )
        large = support.points.shape[-2] > sizes_for(query.device).exact
        if _is_traced() or support.points.ndim > 2 or self.solver == "exact" or not large:
            return episodes.predict(
                query,
                support,
                query_groups,
                bandwidth,
                penalty,
                self.kernel,
                self.intercept,
                self._checks_values,
            )
        return episodes.predict_large(
            self._problem(support, support.groups), penalty, self._choose, query, query_groups
        )

    def _equivalent_weights(self, points: Tensor) -> Tensor:
        with torch.no_grad(), evaluating(self.embedding):
            self._refresh(support := self._stored_support())
            return self._lazy_solver(support)().equivalent_weights(points.double())

    # ---- Saving

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_held": {}}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._held = {}
        return super()._apply(*args, **kwargs)


def _is_traced() -> bool:
    return not is_concrete() or in_forward_mode()


def _require_two_groups(problem: Problem) -> None:
    rows = problem.present()
    groups = rows if problem.groups is None else problem.groups[rows]
    if (groups == groups[:1]).all():
        raise ValueError(
            "leave-one-out needs at least two rows, in different groups, with positive weight; "
            "give both the bandwidth and the penalty to fit without it"
        )
