"""A layer that predicts from solved coefficients, and keeps them current."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.tracing import is_traced, needs_graph, without_autocast
from torchkreg.embeddings.base import evaluating
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.state import digest, outside_transforms
from torchkreg.reduction import Support
from torchkreg.solvers import KernelOperator, Limits, Problem, Solver, choose, episodes
from torchkreg.solvers.choice import sizes_for
from torchkreg.solvers.operator import kernel_sum
from torchkreg.solvers.problem import LEAST_WEIGHT, with_gradient

TRACED_ROWS = 2**10  # A compiled graph solves a stored support this small itself, and breaks for a larger.


class SolvedLayer(KernelLayer):
    """The base of `KernelRidge`, which sets its options and chooses its penalty."""

    # `torch.export` miscounts a buffer that follows absent ones, so the coefficients come first.
    FITTED: ClassVar[tuple[str, ...]] = ("coefficients", *KernelLayer.FITTED, "centres")
    SETTINGS: ClassVar[tuple[str, ...]] = (
        *KernelLayer.SETTINGS,
        *("has_penalty", "intercept", "solver", "tolerance", "max_rank", "max_iterations", "solved"),
    )
    coefficients: Tensor  # (k + 1, C): α for each centre, then b
    centres: Tensor | None  # (k,) rows of the support, or None for all
    intercept: bool
    solver: str | None
    tolerance: float
    max_rank: int | None
    max_iterations: int

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        with torch.inference_mode(False):
            self.log_penalty = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.has_penalty = False
        self.solved: dict[str, Any] = {}  # The report, and digests of the coefficients and their problem.
        self._held: dict[str, Any] = {}  # What can be made again from those.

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

    def _live_bandwidth(self) -> Tensor:
        return self.log_bandwidth.double().exp()

    def _live_penalty(self) -> Tensor:
        self._require_penalty()
        return self.log_penalty.double().exp()

    def _operator(self, points: Tensor) -> KernelOperator:
        return KernelOperator(points, self._live_bandwidth().to(points.device), self.kernel, self.loop)

    def _problem(self, support: Support, groups: Tensor | None = None) -> Problem:
        limits = Limits(self.tolerance, self.max_rank, self.max_iterations)
        operator, weights = self._operator(support.points.double()), episodes.positive_weights(support)
        return Problem(operator, support.values.double(), weights, groups, self.intercept, limits)

    def _choose(self, problem: Problem, penalty: float) -> Solver:
        checks.positive_number(problem.operator.bandwidth, "bandwidth")  # Training may have broken them.
        return choose(problem, checks.positive_number(penalty, "penalty"), self.solver)

    def _as_weights(self, weights: Any, rows: torch.Size, device: torch.device) -> Tensor | None:
        weights = super()._as_weights(weights, rows, device)
        if weights is not None and self._checks_values and (weights.amax(-1) < LEAST_WEIGHT**0.5).any():
            raise ValueError(f"sample_weight is under {LEAST_WEIGHT**0.5:.0e} in every row; scale it up")
        return weights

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
            self._keep(solver := self._choose(self._problem(support), self._live_penalty().item()), key)
        if torch.is_grad_enabled():  # The backward pass will want its factors.
            self._held["factors"] = lambda: solver

    def _keep(self, solver: Solver, key: str) -> None:
        self.coefficients, self.centres, report = solver.solve()
        self.solved = {"problem": key, "coefficients": digest(self.coefficients), "report": asdict(report)}
        self._held = {"mark": (key, self.coefficients._version, self.loop), "coefficients": self.coefficients}

    def _lazy_solver(self, support: Support) -> Callable[[], Solver]:
        """The solver behind the coefficients. `fit` drops its factors, so they are made again if needed."""
        if "factors" not in self._held:
            with torch.inference_mode(False), torch.no_grad():
                problem = self._problem(support)
                penalty, name = self._live_penalty().item(), self.solved["report"]["solver"]
                solver = cache(lambda: choose(problem, penalty, name))
                if self.centres is not None and not self.centres.equal(cast(Tensor, solver().centres)):
                    self._keep(solver(), self.solved["problem"])  # Another machine may pivot otherwise.
            self._held["factors"] = solver
        return self._held["factors"]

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
        if not is_traced():
            expansion, offset = self._expansion(support)
        elif (outside := outside_transforms(self, len(support.points) > TRACED_ROWS)) is not None:
            expansion, offset = outside(lambda: self._expansion(self._stored_support()))
        else:
            return None
        return kernel_sum(query.double(), expansion, self._live_bandwidth(), self.kernel) + offset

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
        penalty, bandwidth = self._live_penalty().to(query.device), self._live_bandwidth().to(query.device)
        large = support.points.shape[-2] > sizes_for(query.device).exact
        if is_traced() or support.points.ndim > 2 or self.solver == "exact" or not large:
            settings = bandwidth, penalty, self.kernel, self.intercept, self._checks_values
            return episodes.predict(query, support, query_groups, *settings)
        return episodes.predict_large(
            self._problem(support, support.groups), penalty, self._choose, query, query_groups
        )

    def _equivalent_weights(self, points: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.embedding):
            self._refresh(support := self._stored_support())
            return self._lazy_solver(support)().equivalent_weights(points.double())

    # ---- Saving

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_held": {}}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._held = {}
        return super()._apply(*args, **kwargs)
