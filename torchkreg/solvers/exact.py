"""The dense solver: a Cholesky factor for one penalty, and an eigendecomposition for many."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchkreg.core.statistics import column_means
from torchkreg.core.tracing import is_concrete, is_traced, needs_graph
from torchkreg.solvers import memory
from torchkreg.solvers.base import Solution, Solver, Sweep
from torchkreg.solvers.cholesky import Cholesky, require_definite, substitute
from torchkreg.solvers.implicit import implicit
from torchkreg.solvers.problem import Limits, Problem, as_right_hand_side, bordered, fit_rows
from torchkreg.solvers.single_penalties import SinglePenalties
from torchkreg.solvers.spectrum import Spectrum

SOLVE_MATRICES, SWEEP_MATRICES, GRAPH_MATRICES = 1, 5, 10  # How many n × n matrices each job holds.


def require_room(rows: int, matrices: int, device: torch.device) -> None:
    advice = "leave solver as None, or use 'low_rank', 'cg' or 'nystrom' on a fitted support"
    advice = f"work under torch.no_grad(), {advice}" if matrices == GRAPH_MATRICES else advice
    memory.require(matrices * rows**2, device, f"the exact solver on {rows:,} rows", advice)


class Dense:
    """Differentiable solves with positive definite matrices (..., n, n).

    With `validate`, a failed factorisation is an error. Without, it gives NaN and no GPU is waited for.
    """

    def __init__(self, system: Tensor, validate: bool) -> None:
        # Tracers cannot enter the implicit rule, and differentiate the factor instead.
        self.system, self.traced = system, is_traced()
        self.factor, failed = torch.linalg.cholesky_ex(system if self.traced else system.detach())
        if validate:
            require_definite(failed)
        else:
            self.factor = self.factor + torch.where(failed > 0, torch.nan, 0.0)[..., None, None]

    def __call__(self, right_hand_side: Tensor) -> Tensor:
        if self.traced:
            return substitute(self.factor, right_hand_side)
        return self._attach(substitute(self.factor, right_hand_side.detach()), right_hand_side)

    def inverse(self) -> Tensor:
        identity = torch.eye(self.system.shape[-1], dtype=torch.float64, device=self.system.device)
        if self.traced or not self.system.is_cpu:
            return self(identity)
        return self._attach(torch.cholesky_inverse(self.factor), identity)

    def _attach(self, solution: Tensor, right_hand_side: Tensor) -> Tensor:
        factor = self.factor
        return implicit(
            solution, lambda g: substitute(factor, g), lambda z, b, a: b - a @ z, right_hand_side, self.system
        )


class _InverseDiagonal(torch.autograd.Function):
    """The diagonal of a known inverse. Its gradient takes one matrix product, not the rule's three."""

    @staticmethod
    def forward(ctx: Any, system: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return inverse.diagonal().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (inverse,) = ctx.saved_tensors
        return (inverse * -gradient) @ inverse, None


def left_out_residuals(
    maker: Tensor, alpha: Tensor, groups: Tensor, weights: Tensor, validate: bool
) -> Tensor:
    """y minus its prediction without its group, (..., n, C), where α = `maker` y.

    The groups' blocks are solved as one masked matrix, so that no shape depends on the groups.
    """
    same = groups[..., :, None] == groups[..., None, :]
    # A group with all the weight has a singular block. Callers refuse whatever would use its result.
    alone = (weights[..., None, :] * ~same).sum(-1) <= 1e-30 * weights.sum(-1, keepdim=True)
    return Dense(maker * same + torch.diag_embed(alone.to(maker.dtype)), validate)(alpha)


def without_intercept(inverse: Tensor) -> tuple[Tensor, Tensor]:
    """From A⁻¹, the maps (..., n, n) and (..., 1, n) that take y to α and to b."""
    sums = inverse.sum(-2, keepdim=True)
    to_offset = sums / sums.sum(-1, keepdim=True)
    return inverse - sums.mT * to_offset, to_offset


class Exact(Solver):
    """n³/3 operations and n² numbers for a fit."""

    name, leave_one_out, exact = "exact", "exact", True

    @classmethod
    def require_room(cls, rows: int, limits: Limits, device: torch.device, sweeps: bool = False) -> None:
        require_room(rows, SWEEP_MATRICES if sweeps else SOLVE_MATRICES, device)

    @cached_property
    def cholesky(self) -> Cholesky:
        problem = self.problem
        require_room(len(problem), SOLVE_MATRICES, problem.device)
        return Cholesky(problem.operator, self.penalty / problem.weights.detach())

    def inverse(self, right_hand_side: Tensor) -> Tensor:
        return bordered(self.cholesky, right_hand_side, self.problem.intercept)

    def solve(self) -> Solution:
        return Solution(fit_rows(self.problem, self.inverse), None, self.report())

    def left_out(self, penalty: Tensor) -> Tensor:
        problem, operator = self.problem, self.problem.operator
        graph = needs_graph(*operator.tensors, penalty, problem.weights)
        if not (is_traced() or graph or needs_graph(problem.values)):
            require_room(len(problem), SOLVE_MATRICES, problem.device)
            # The penalty may have been through its logarithm.
            same = math.isclose(penalty.item(), self.penalty, rel_tol=1e-14)
            root = self.cholesky.inverse_root() if same else None
            return problem.values - SinglePenalties(problem).at(penalty.item(), root)[1][0]
        require_room(len(problem), GRAPH_MATRICES if graph else SWEEP_MATRICES, problem.device)
        system = operator.block(operator.points, operator.points)
        return dense_left_out(problem, Dense(system + (penalty / problem.weights).diag(), is_concrete()))

    def short_sweep(self) -> Sweep:
        return SinglePenalties(self.problem, rough=True)

    def sweep(self) -> Sweep:
        problem, operator, n = self.problem, self.problem.operator, len(self.problem)
        require_room(n, SWEEP_MATRICES, problem.device)
        root = problem.weights.sqrt()
        system = memory.empty(n, n, problem.device)
        operator.fill(system, operator.points, operator.points)
        system.mul_(root).mul_(root[:, None])
        if problem.intercept:
            # Project the intercept's direction out, and give it the one negative eigenvalue, to be dropped.
            unit = root / root.norm()
            image = system @ unit
            image -= unit * (unit @ image - problem.weights.mean()) / 2
            system.addr_(unit, image, alpha=-1).addr_(image, unit, alpha=-1)
        eigenvalues, vectors = torch.linalg.eigh(system)
        first = int(problem.intercept)
        vectors = system[:, first:].copy_(vectors[:, first:])  # Rows are read together.
        projected = vectors.mT @ (root[:, None] * (problem.values - problem.origin))
        return Spectrum(problem, eigenvalues[first:].clamp_min(0), vectors.__getitem__, projected, True)


def dense_left_out(problem: Problem, dense: Dense) -> Tensor:
    values = problem.values
    if problem.intercept:
        values = values - column_means(values, problem.weights)
    alpha, inverse = bordered(dense, as_right_hand_side(values), problem.intercept)[:-1], dense.inverse()
    if problem.groups is not None:
        maker = without_intercept(inverse)[0] if problem.intercept else inverse
        return problem.values - left_out_residuals(
            maker, alpha, problem.groups, problem.weights, is_concrete()
        )
    diagonal = inverse.diagonal() if dense.traced else _InverseDiagonal.apply(dense.system, inverse)
    if problem.intercept:
        sums = dense(torch.ones_like(values[:, :1]))[:, 0]
        diagonal = diagonal - sums.square() / sums.sum()
    return problem.values - alpha / diagonal[:, None]
