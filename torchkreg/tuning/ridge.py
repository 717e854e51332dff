"""Choose a ridge's kernel, bandwidth and penalty.

The marginal likelihood chooses all three. It trusts the kernel to be right, and leave-one-out does not, so
wherever that is cheap, it may return to the Gaussian, and moves the two numbers to its own nearest minimum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from torchkreg.core.data import has_repeats
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.kernels import Kernel
from torchkreg.core.progress import progress
from torchkreg.solvers import SOLVERS, Problem, Solver, Sweep, choose
from torchkreg.tuning import search
from torchkreg.tuning.most_likely import PENALTIES, Candidate, most_likely
from torchkreg.tuning.path import HORI_COUNT, HORI_STEP, Errors, hori_penalty, measure

SPECTRUM_ROWS = 1000  # Past here, factors for a few penalties are quicker than an eigendecomposition.
# The most rows on which leave-one-out moves the bandwidth: at any rank, and at low rank.
DENSE_ROWS, WALK_ROWS = 2**12, 2**17
ROUGH = 1e-3  # The tolerance that is enough to compare candidates.
CG_ITERATIONS = 100  # A candidate that needs more is passed over, so that the final solve converges.
TINY = 1e-3  # Of a row's weight. Only under this can a penalty keep an iterative solver from converging.
WORTHWHILE = 2e-3  # The share of the loss that repays trying a bandwidth between two steps.
STEEPEST = 8  # The power of the bandwidth that the best penalty is expected to follow, at most.
STEP, REACH = 2**0.5, 65  # A walk multiplies the bandwidth by the first, and by at most the second in all.
COARSE, FINE, RATIO = 1.5, 0.4, 3.0  # Steps of a scan in the penalty's logarithm, and its factor in a walk.

Scores = Callable[[list[float]], list[float]]  # from logarithms to their losses


@dataclass
class Tuner:
    """`rule` is "leave_one_out", "gcv", "hori", or None for a given penalty."""

    problem: Problem
    errors: Errors
    rule: str | None
    solver: str | None
    tried: list[Candidate] = field(default_factory=list)

    def run(self, kernels: Sequence[Kernel], bandwidth: float | None, penalty: float | None) -> Candidate:
        """Choose among the `kernels`, the bandwidth if it is None, and the penalty by the rule."""
        if self.rule == "hori":  # The rule answers from a narrow range, whose middle serves until then.
            penalty = HORI_STEP * HORI_COUNT / 2
        with progress("choosing the kernel, bandwidth and penalty") as self.bar:
            if bandwidth is not None and self.rule == "hori":
                best = Candidate(0.0, kernels[0], bandwidth, HORI_STEP)
            else:
                starts = most_likely(self.problem, kernels, bandwidth, penalty, self.bar.update)
                best = self._refined(starts, moves=bandwidth is None)
        if self.rule == "hori":
            solver = choose(self.problem.at(best.bandwidth, best.kernel), HORI_STEP, self.solver)
            return best._replace(penalty=hori_penalty(solver, self.errors))
        return best

    def _refined(self, starts: list[Candidate], moves: bool) -> Candidate:
        rows = len(self.problem)
        if moves and rows <= WALK_ROWS and self._try(starts[0], if_cheap=True) < math.inf:
            for start in starts[1:]:
                self._try(start, if_cheap=True)
            self.tried = [start := self._best]

            def scores(logs: list[float]) -> list[float]:
                return [self._step_to(math.exp(log)) for log in logs]

            here = start.bandwidth
            bandwidth, hoped = walk(
                scores, here, here / REACH, here * REACH, ratio=STEP, refines=rows <= SPECTRUM_ROWS
            )
            if hoped < (1 - WORTHWHILE) * self._best.loss:
                self._step_to(bandwidth)
        elif moves and not self.tried and self.rule != "gcv" and not has_repeats(self.problem.groups):
            best = starts[0]
            if self.rule == "leave_one_out" and best.penalty < TINY * self.problem.total_weight / rows:
                return best._replace(penalty=self._solver(best, best.penalty).workable_penalty())
            return best
        else:  # The likelihood knows neither GCV nor what a model loses on a new group.
            self._try(starts[0])
        if not math.isfinite(self._best.loss):
            raise ConvergenceError(
                "no candidate gave a finite left-out error; pass a larger penalty, or None"
            )
        return self._best

    @property
    def _best(self) -> Candidate:
        return min(self.tried, key=lambda candidate: candidate.loss)

    def _step_to(self, bandwidth: float) -> float:
        """The loss at a `bandwidth`. The best penalty falls as that grows, at least as its square does."""
        near, *others = sorted(self.tried, key=lambda tried: abs(math.log(tried.bandwidth / bandwidth)))
        if abs(math.log(near.bandwidth / bandwidth)) < 0.02:
            return near.loss
        power = 2.0
        if others and abs(step := math.log(others[0].bandwidth / near.bandwidth)) > math.log(STEP) / 2:
            power = min(max(power, math.log(near.penalty / others[0].penalty) / step), STEEPEST)
        factor = 1.0 if self.rule in (None, "hori") else (near.bandwidth / bandwidth) ** power
        guess = near._replace(bandwidth=bandwidth, penalty=near.penalty * factor)
        return self._try(guess, if_cheap=True)

    def _try(self, guess: Candidate, if_cheap: bool = False) -> float:
        """The loss at the best penalty for `guess`, which is its own unless the rule is to choose one.

        With `if_cheap`, it is infinite where many rows have full rank.
        """
        self.bar.update()
        is_given, (floor, ceiling) = self.rule in (None, "hori"), self._penalties
        least = guess.penalty if is_given else min(max(floor, guess.penalty / 100), ceiling / 1e4)
        solver = self._solver(guess, least)
        if if_cheap and len(self.problem) > DENSE_ROWS and (solver.exact or solver.holds_out):
            return math.inf
        if is_given:
            penalty, (loss,) = (
                least,
                self._scores(solver, solver.short_sweep() or solver.sweep())([math.log(least)]),
            )
        else:
            penalty, loss = self._penalty(guess, solver)
        self.tried.append(guess._replace(loss=loss, penalty=penalty))
        return loss

    def _solver(self, candidate: Candidate, penalty: float) -> Solver:
        """Tuning may take any accurate solver, but must judge another model as the final fit will use it."""
        name, limits = self.solver, self.problem.limits
        limits = replace(limits, tolerance=max(ROUGH, limits.tolerance), max_iterations=CG_ITERATIONS)
        problem = replace(self.problem.at(candidate.bandwidth, candidate.kernel), limits=limits)
        return choose(
            problem, penalty, None if name is None or SOLVERS[name].replaceable else name, tuning=True
        )

    @property
    def _penalties(self) -> list[float]:
        return [share * self.problem.total_weight for share in PENALTIES]

    def _penalty(self, guess: Candidate, solver: Solver) -> tuple[float, float]:
        """The best penalty and its loss, from a `solver` that serves penalties well under the guess."""
        (floor, ceiling), least = self._penalties, solver.penalty
        while True:
            if solver.holds_out:
                solver.penalty = guess.penalty  # Its preconditioner need serve no smaller one.
                return walk(self._scores(solver, solver.sweep()), guess.penalty, floor, ceiling, stride=2)
            if len(self.problem) > SPECTRUM_ROWS and (sweep := solver.short_sweep()):
                return walk(self._scores(solver, sweep), guess.penalty, floor, ceiling)
            steps = (2 * FINE,) if solver.streams else (COARSE, FINE)
            penalty, loss = scan(self._scores(solver, solver.sweep()), least, ceiling, steps)
            if penalty > 1.01 * least or least == floor:
                return penalty, loss
            solver = self._solver(guess, least := max(floor, least / 1e3))

    def _scores(self, solver: Solver, sweep: Sweep) -> Scores:
        def scores(logs: list[float]) -> list[float]:
            penalties = self.problem.values.new_tensor(logs).exp()
            losses = measure(solver.problem, sweep, penalties, self.errors)[self.rule == "gcv"]
            return losses.nan_to_num(torch.inf, torch.inf).tolist()

        return scores


def scan(scores: Scores, low: float, high: float, steps: tuple[float, ...]) -> tuple[float, float]:
    """The best number of a range and its loss, from grids of ever finer `steps` around the best so far."""
    low, high = math.log(low), math.log(high)
    for step in steps:
        grid = np.linspace(low, high, 2 + int((high - low) / step)).tolist()
        best = search.minimise(scores, grid, step := grid[1] - grid[0], (low, high))
        middle = search.least(best.tried)
        low, high = max(low, middle - step), min(high, middle + step)
    return math.exp(best.x), best.loss


def walk(
    scores: Scores,
    guess: float,
    low: float,
    high: float,
    stride: int = 1,
    ratio: float = RATIO,
    refines: bool = False,
) -> tuple[float, float]:
    """The same where a score costs a solve: from `guess`, by factors of `ratio`, to the nearest minimum."""
    start, step = math.log(min(max(guess, low * ratio * 1.001), high)), math.log(ratio)
    grid = [x for x in (start - step, start, start + step)[: stride + 1] if x <= math.log(high)]
    best = search.minimise(
        scores,
        grid,
        step,
        (math.log(low), math.log(high)),
        stride=stride,
        tolerance=1e-3,
        basins=int(refines),
    )
    return math.exp(best.x), best.loss
