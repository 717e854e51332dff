"""Kernel ridge regression."""

import math
from typing import Any, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.kernels import KERNELS, KernelLike
from torchkreg.core.tracing import is_traced, without_autocast
from torchkreg.embeddings.base import evaluating
from torchkreg.layers.solved import SolvedLayer
from torchkreg.solvers import SOLVERS, Limits, Problem, Report
from torchkreg.solvers.exact import Exact
from torchkreg.tuning.bandwidths import RateRule
from torchkreg.tuning.path import Errors, PenaltyPath, path
from torchkreg.tuning.ridge import Tuner

RULES = {None: "leave_one_out", "gcv": "gcv", "hori": "hori"}


class KernelRidge(SolvedLayer):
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
        ('exact', 2.6598)
    """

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
                f"kernel ridge needs a positive definite kernel, and {self.kernel.name!r} is not known to "
                f"be one. Use {names}, or declare your own with Kernel(..., positive_definite=True)"
            )
        if solver is not None and solver not in SOLVERS:
            raise ValueError(f"solver must be None or one of {', '.join(SOLVERS)}; got {solver!r}")
        if checks.positive_number(tolerance, "tolerance") >= 1:
            raise ValueError(f"tolerance must be less than 1; got {tolerance}")
        self.intercept, self.solver, self.tolerance = bool(intercept), solver, float(tolerance)
        self.max_rank = None if max_rank is None else math.ceil(checks.positive_number(max_rank, "max_rank"))
        self.max_iterations = math.ceil(checks.positive_number(max_iterations, "max_iterations"))
        self.penalty_rule: str | None = None
        if penalty is None or isinstance(penalty, str):
            if penalty not in RULES:
                raise ValueError(f"penalty must be a positive number, None, 'gcv' or 'hori'; got {penalty!r}")
            self.penalty_rule = RULES[penalty]
        else:
            self.penalty = penalty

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

        If `fit` had `groups`, a row's whole group is left out. `report.leave_one_out` says how exact this is.
        """
        support = self._stored_support()
        with without_autocast(self.device):
            problem, penalty = self._problem(support, self.support_groups), self._live_penalty()
            if self._checks_values:
                _require_two_groups(problem)
            solver = Exact(problem, 0.0) if is_traced() else self._choose(problem, penalty.item())
            values = solver.left_out(penalty)
            return self._targets(values, self.support_targets.shape[1:]).to(support.points.dtype)

    def path(self, penalties: Any) -> PenaltyPath:
        """Leave-one-out error, GCV, degrees of freedom and Hori's rate for each of `penalties` (P,)."""
        penalties = checks.as_tensor(penalties, "penalties").detach().to(self.device, torch.float64)
        penalties = torch.atleast_1d(penalties)
        if penalties.ndim != 1 or not len(penalties):
            raise ValueError(f"penalties must be a list of numbers; got shape {tuple(penalties.shape)}")
        least, _ = (checks.positive_number(extreme, "each penalty") for extreme in penalties.aminmax())
        with torch.no_grad(), evaluating(self.embedding):
            problem = self._problem(self._stored_support(), self.support_groups)
            _require_two_groups(problem)
            rows = problem.present()
            return path(self._choose(problem.take(rows), least), penalties, self._errors(rows))

    def extra_repr(self) -> str:
        penalty = f"{self.penalty:.4g}" if self.has_penalty else None
        solver = self.solved["report"]["solver"] if self.solved else self.solver
        return f"{super().extra_repr()}, penalty={penalty}, solver={solver!r}"

    # ---- Tuning

    def _errors(self, kept: Tensor) -> Errors:
        """The scorer for the problem that holds the stored rows `kept`."""

        def errors(values: Tensor, rows: Tensor) -> Tensor:
            targets = self.support_targets[kept[rows]].double()
            if self.output is None:
                return (values - self._values(targets, 1)).square_().sum(2)
            targets = targets[:, None] if targets.ndim == 1 else targets
            points = self.output.project(values, targets.shape[1:], warn=False)
            return self.output.squared_distance(points, targets)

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


def _require_two_groups(problem: Problem) -> None:
    rows = problem.present()
    groups = rows if problem.groups is None else problem.groups[rows]
    if (groups == groups[:1]).all():
        raise ValueError(
            "leave-one-out needs at least two rows, in different groups, with positive weight; "
            "give both the bandwidth and the penalty to fit without it"
        )
