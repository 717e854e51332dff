"""Kernel ridge regression."""

import math
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.cache import digest
from torchkreg.core.data import Data, has_repeats
from torchkreg.core.kernels import (
    KERNELS,
    SMOOTHEST_FIRST,
    Kernel,
    KernelLike,
    as_kernel,
    is_built_in,
    signature,
)
from torchkreg.core.modules import evaluating, tensors_of
from torchkreg.core.tracing import is_concrete, is_traced, needs_graph, untraced, without_autocast
from torchkreg.estimators.embedded import Embedded
from torchkreg.estimators.ridge import Expansion, Fit, Ridge
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.layers.hyperparameters import Choice, Hyperparameter
from torchkreg.reduction import Support
from torchkreg.solvers import SOLVERS, Limits, Report, Solution
from torchkreg.solvers.problem import LEAST_WEIGHT
from torchkreg.tuning.bandwidths import RateRule
from torchkreg.tuning.likelihood import Likelihood
from torchkreg.tuning.patches import partition
from torchkreg.tuning.path import PenaltyPath, errors_of, path
from torchkreg.tuning.ridge import Tuner

TRACED_ROWS = 2**10  # A compiled graph solves a stored support this small itself, and breaks for a larger.
LIKELIHOOD_ROWS = 2**12
PILOT_ROWS = 2**15  # The sample of a sharded support that every rank holds, to tune and to calibrate.


class KernelRidge(KernelLayer):
    """f(z) = Σ α_i K(‖e(z_i) − e(z)‖ / h) + b, minimising Σ w_i ‖y_i − f(z_i)‖² + λ α′Kα.

    Args:
        embedding: The module e, from inputs (n, ...) to points (n, D). None leaves inputs as they are.
        bandwidth: h, or a `RateRule`. With None, `fit` chooses it.
        beta: Another way to give the Gaussian's bandwidth, as exp(−β d²).
        penalty: λ. With None, `fit` chooses it; "gcv" and "hori" name other rules.
        kernel: "gaussian", "laplace", "matern32", "matern52", a sum such as "matern52+laplace", or a `Kernel`
            that is positive definite. None is the Gaussian, unless `fit` chooses the bandwidth: it then
            chooses the kernel too.
        intercept: Whether to fit b, which is not penalised.
        output: The geoopt manifold that the targets lie on.
        solver: "exact", "low_rank", "cg", "nystrom" or "averaged". None chooses one; see `report`.
        tolerance: The relative error that "low_rank" and "cg" must reach.
        max_rank: The most columns in a factor or preconditioner, or the most centres.
        max_iterations: Conjugate gradients raise an error after this many.

    Example:
        >>> model = KernelRidge(beta=1, penalty=1).fit([0, 1, 2], [1, 2, 6])
        >>> model.report.solver, round(model.predict([1]).item(), 4)
        ('exact', 2.6598)
    """

    HYPERPARAMETERS: ClassVar[tuple[str, ...]] = ("bandwidth", "penalty")
    # `torch.export` miscounts a buffer that follows absent ones, so the coefficients come first.
    FITTED: ClassVar[tuple[str, ...]] = ("coefficients", *KernelLayer.FITTED, "centres")
    SETTINGS: ClassVar[tuple[str, ...]] = (
        *KernelLayer.SETTINGS,
        *("has_penalty", "intercept", "solver", "tolerance", "max_rank", "max_iterations", "solved"),
    )
    POOLS_TARGETS: ClassVar[bool] = False  # Whether plain target columns share a unit.
    penalty = Hyperparameter("gcv", "hori")
    log_penalty: nn.Parameter
    chooses_kernel: bool
    coefficients: Tensor  # (k + 1, C) as of the last `solve`: α for each centre, then b
    centres: Tensor | None  # (k,) of the rows of positive weight, or None for all

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        beta: float | None = None,
        penalty: float | str | None = None,
        kernel: KernelLike | None = None,
        intercept: bool = True,
        output: geoopt.Manifold | None = None,
        solver: str | None = None,
        tolerance: float = Limits.tolerance,
        max_rank: int | None = None,
        max_iterations: int = Limits.max_iterations,
    ) -> None:
        if beta is not None:
            if bandwidth is not None or kernel not in (None, "gaussian", KERNELS["gaussian"]):
                raise ValueError(
                    "beta is the Gaussian kernel's bandwidth: give it with no other bandwidth or kernel"
                )
            bandwidth = (2 * checks.positive_number(beta, "beta")) ** -0.5
        super().__init__(embedding, kernel, output, bandwidth=bandwidth, penalty=penalty)
        self.intercept, self.solver, self.tolerance = intercept, solver, tolerance
        self.max_rank, self.max_iterations = max_rank, max_iterations
        self.solved: dict[str, Any] = {}  # The coefficients' report, and digests of them and their problem.

    def _setting(self, name: str, value: Any) -> Any:
        if name == "kernel":
            kernel = _positive_definite(getattr(self, "kernel", "gaussian") if value is None else value)
            self.chooses_kernel = value is None
            return kernel
        value = super()._setting(name, value)
        if name == "tolerance" and (value := checks.positive_number(value, name)) >= 1:
            raise ValueError(f"tolerance must be less than 1; got {value}")
        if name == "max_iterations" or (name == "max_rank" and value is not None):
            return math.ceil(checks.positive_number(value, name))
        if name == "solver":
            return checks.one_of(value, name, (None, *SOLVERS))
        return bool(value) if name == "intercept" else value

    # ---- The public interface

    @property
    def report(self) -> Report:
        """Which solver gives the current coefficients, and how accurate they are."""
        return self._current()[1].solution.report

    def solve(self) -> Self:
        """Bring the coefficients that a state dict holds up to date. Predictions never use stale ones."""
        key, fit = self._current()
        coefficients, centres, report = fit.solution
        with torch.inference_mode(False):
            self.coefficients, self.centres = (
                coefficients.clone(),
                None if centres is None else centres.clone(),
            )
        record = {"problem": key, "coefficients": digest(coefficients), "report": asdict(report)}
        self.solved = (self.solved if self.solved.get("problem") == key else {}) | record
        return self

    def path(self, penalties: Any) -> PenaltyPath:
        """Leave-one-out error, GCV, degrees of freedom and Hori's rate for each of `penalties` (P,)."""
        penalties = checks.as_tensor(penalties, "penalties").detach().to(self.device, torch.float64)
        penalties = torch.atleast_1d(penalties)
        if penalties.ndim != 1 or not len(penalties):
            raise ValueError(f"penalties must be a list of numbers; got shape {tuple(penalties.shape)}")
        least, _ = (checks.positive_number(extreme, "each penalty") for extreme in penalties.aminmax())
        with torch.no_grad(), evaluating(self.embedding):
            ridge, distinct = self.estimator(validate=True), self.embedded(distinct=True)
            problem = ridge.left_out_problem(distinct, self.log_bandwidth.double().exp())
            return path(ridge.choose(problem, least), penalties, errors_of(distinct))

    def log_marginal_likelihood(self) -> Tensor:
        """That of the Gaussian process whose mean this is, at its likeliest variance. Differentiable once.

        The intercept is integrated out, and groups are ignored. It is exact up to 4096 distinct rows. More
        are taken in independent patches of at most 1024 neighbours.
        """
        require_layer(self, whole=True)
        distinct = self.embedded(distinct=True)
        with without_autocast(self.device):
            points = distinct.support.points.double() / self.log("bandwidth").double().exp()
            rows = partition(points, LIKELIHOOD_ROWS // (1 if len(points) <= LIKELIHOOD_ROWS else 4))
            likelihood = self.likelihood(distinct, rows, groups=False)
            if likelihood.is_flat:
                raise ValueError("the targets are constant, so their likelihood is infinite")
            mean = likelihood(points[rows], self.kernel, self.log("penalty").double().exp())
        return mean * likelihood.values.shape[-1]

    def extra_repr(self) -> str:
        solver = self.solved["report"]["solver"] if self.solved else self.solver
        return f"{super().extra_repr()}, solver={solver!r}"

    # ---- Tuning

    def estimator(self, validate: bool | None = None, trial: bool = False) -> Ridge:
        limits = Limits(self.tolerance, self.max_rank, self.max_iterations)
        validate = self.validate and is_concrete() if validate is None else validate
        return Ridge(self.kernel, self.intercept, self.solver, limits, validate, trial)

    def likelihood(self, embedded: Embedded, rows: Tensor, groups: bool = True) -> Likelihood:
        """That of patches `rows` (B, b) of `embedded`, for any points and hyperparameters."""
        ids = embedded.data.groups
        ids = ids[rows] if groups and ids is not None and has_repeats(ids) else None
        values, pooled = embedded.support.values.double()[rows], self.output is not None or self.POOLS_TARGETS
        return Likelihood(values, embedded.weights[rows], ids, self.intercept, pooled)

    def kernels(self, given: dict[str, float]) -> tuple[Kernel, ...]:
        """Those that `choose` picks among. A given bandwidth has a meaning for one kernel alone."""
        if not self.chooses_kernel or "bandwidth" not in self.rules:
            return (self.kernel,)
        follows_rule = self.rules["bandwidth"] is not None or self.rules.get("penalty") == "hori"
        return (
            SMOOTHEST_FIRST[:1]
            if follows_rule
            else (self.kernel,)
            if "bandwidth" in given
            else SMOOTHEST_FIRST
        )

    def use_kernel(self, kernel: KernelLike) -> None:
        chooses = self.chooses_kernel
        super().use_kernel(kernel)
        self.chooses_kernel = chooses

    def choose(self, distinct: Embedded, given: dict[str, float]) -> Choice:
        choice = super().choose(distinct, given)
        return replace(choice, kernel=choice.kernel or self.kernels(given)[0])

    def _as_data(self, x: Any, y: Any, weights: Any, batch_dims: int | None, validate: bool) -> Data:
        data = super()._as_data(x, y, weights, batch_dims, validate)
        if validate and data.weights is not None and (data.weights.amax(-1) < LEAST_WEIGHT**0.5).any():
            raise ValueError(f"sample_weight is under {LEAST_WEIGHT**0.5:.0e} in every row; scale it up")
        return data

    def _pilot(self, distinct: Embedded) -> Embedded:
        return distinct if self.ranks.size == 1 else distinct.sample(PILOT_ROWS)

    def _search(self, distinct: Embedded, given: dict[str, float], scored: Tensor | None = None) -> Choice:
        """`scored` (n,) marks the rows of the pilot that leave-one-out can judge by, if not all."""
        ridge, rule = (
            self.estimator(validate=True),
            None if "penalty" in given else self.rules.get("penalty") or "leave_one_out",
        )
        if self.solver is not None:
            solver, rows = SOLVERS[self.solver], sum(self.ranks.counts(self.present().inputs))
            rows = rows // self.ranks.size if solver.runs_on_shards else rows
            solver.require_room(rows, ridge.limits, self.device, sweeps=rule == "hori")
        pilot = self._pilot(distinct)
        problem = ridge.left_out_problem(pilot, self.log_bandwidth.double().exp())
        numbers = (math.exp(given[name]) if name in given else None for name in self.HYPERPARAMETERS)
        kernels = self.kernels(given)
        found = Tuner(problem, errors_of(pilot, scored), rule, self.solver).run(kernels, *numbers)
        logs = {"bandwidth": math.log(found.bandwidth), "penalty": math.log(found.penalty)}
        logs, place = self.ranks.objects((logs, kernels.index(found.kernel)))[0]
        return Choice(logs | given, kernel=kernels[place])

    def adopt(self, choice: Choice) -> None:
        super().adopt(choice)
        self.solve()

    # ---- Predicting

    def _current(self) -> tuple[str, Fit]:
        with torch.no_grad(), evaluating(self.embedding):
            return self._fit(self.embedded().support)

    def _fit(self, support: Support) -> tuple[str, Fit]:
        """The digest of the problem on `support`, and its fit: the saved one, if that has this digest."""

        def whole_digest() -> str:  # So that all ranks agree, and a solution outlives `shard` and `unshard`.
            parts = support.points, support.values, support.weights
            whole = [None if t is None else self.ranks.collect(t, everywhere=False) for t in parts]
            return self.ranks.objects(digest(*whole))[0]

        def make() -> Fit:
            saved = None
            # A cast would have rounded the coefficients.
            if self.solved.get("problem") == key and self.solved["coefficients"] == digest(self.coefficients):
                saved = Solution(
                    self.coefficients.to(torch.float64, copy=True),
                    self.centres,
                    Report(**self.solved["report"]),
                )
            ridge, penalty = self.estimator(), self.log("penalty").double().exp().item()
            return Fit(
                ridge, ridge.problem(support, self.log_bandwidth.double().exp()), penalty, saved, trains
            )

        settings = self.kernel.name, self.intercept, self.solver, self.tolerance, self.max_rank
        rows = support.derived("digest", whole_digest)
        key = f"{rows} {self.log_bandwidth.item()!r} {self.log_penalty.item()!r} {settings}"
        key, trains = (
            key if is_built_in(self.kernel) else f"{key} {signature(self.kernel)}",
            torch.is_grad_enabled(),
        )
        return key, self._cache.get("fit", make, (key, self.kernel, self.loop))

    def _expansion(self, support: Support) -> Expansion:
        fit = self._fit(support)[1]
        if not needs_graph(
            support.points, support.values, support.weights, self.log_bandwidth, self.log_penalty
        ):
            return fit.expansion()
        bandwidth, penalty = (log.double().exp() for log in self.logs().values())
        return fit.expansion(self.estimator().problem(support, bandwidth), penalty)

    def _from_stored(self, embedded: Embedded, points: Tensor, query_groups: Tensor | None) -> Tensor:
        if query_groups is not None:
            return super()._from_stored(embedded, points, query_groups)
        if not is_traced():
            expansion = self._expansion(embedded.support)
        elif (outside := untraced(tensors_of(self), len(embedded) > TRACED_ROWS)) is not None:
            expansion = outside(lambda: self._expansion(self.embedded().support))
        else:  # A tracer hides the values that would show the coefficients to be current.
            return super()._from_stored(embedded, points, None)
        values = expansion(points, self.log_bandwidth.double().exp())
        return embedded.targets_of(values, self.validate).to(points.dtype)

    def equivalent_weights(self, points: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self._current()[1].solver.equivalent_weights(points.double())


def _positive_definite(kernel: KernelLike) -> Kernel:
    if not (kernel := as_kernel(kernel, sums=True)).positive_definite:
        names = ", ".join(name for name, known in KERNELS.items() if known.positive_definite)
        raise ValueError(
            f"kernel ridge needs a positive definite kernel, and {kernel.name!r} is not known to "
            f"be one. Use {names}, or declare your own with Kernel(..., positive_definite=True)"
        )
    return kernel
