"""Choose a ridge's bandwidth and penalty, at a cost near that of a few fits.

Every bandwidth is tried on a small sample. Ever larger samples then step from the last choice to the
nearest minimum, after a look for detail that the smaller sample was too sparse to show. At each
bandwidth, one sweep gives the best penalty.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkreg.core.errors import ConvergenceError
from torchkreg.core.progress import progress
from torchkreg.core.sampling import shuffled
from torchkreg.reduction.neighbours import Neighbours
from torchkreg.solvers import SOLVERS, Problem, Solver, Sweep, choose
from torchkreg.solvers.choice import needs_centres
from torchkreg.solvers.conjugate_gradients import HARD, ConjugateGradients
from torchkreg.solvers.nystrom import Nystrom
from torchkreg.tuning import search
from torchkreg.tuning.bandwidths import log_grid, spread
from torchkreg.tuning.path import HORI_COUNT, HORI_STEP, Errors, hori_penalty, measure

WHOLE_ROWS = 800  # Up to here every bandwidth is tried on every row.
FIRST_ROWS = 512
SPECTRUM_ROWS = 1000  # Past here, factors for a few penalties are quicker than an eigendecomposition.
GROWTH = 6
WALK_ROWS = 2**17  # Past here only the penalty is chosen again.
PATCHES = 4
LEAST_PENALTY = 1e-12  # Of the total weight. Under this, rounding would decide the fit.
ROUGH = 1e-3  # The tolerance that is enough to compare candidates.
CG_ITERATIONS = 100  # A candidate that needs more is passed over, so that the final solve converges.
CLEARLY = 1.1  # A loss this many times another is clearly worse.
WORTHWHILE = 2e-3  # The share of the loss that repays trying a bandwidth between two steps.
STEEPEST = 8  # The power of the bandwidth that the best penalty is expected to follow, at most.
OCTAVE = math.log(2)
STEP, REACH = 2**0.5, 65  # A walk multiplies the bandwidth by the first, and by at most the second in all.
COARSE, FINE, RATIO = 1.5, 0.4, 3.0  # Steps of a scan in the penalty's logarithm, and its factor in a walk.

Scores = Callable[[list[float]], list[float]]  # from logarithms to their losses


class Choice(NamedTuple):
    loss: float
    bandwidth: float
    penalty: float


@dataclass
class Tuner:
    """`rule` is "leave_one_out", "gcv", "hori", or None for a given penalty.

    `errors(rows)` scores the problem that holds just those rows.
    """

    problem: Problem
    errors: Callable[[Tensor], Errors]
    rule: str | None
    solver: str | None
    bar: Any = None

    def run(self, bandwidth: float | None, penalty: float | None) -> tuple[float, float]:
        """Choose the bandwidth if it is None, and the penalty by the rule."""
        rows = self._order()
        sizes = _sample_sizes(len(rows))
        if self.rule == "hori":  # The rule answers from a narrow range, whose middle serves until then.
            penalty = HORI_STEP * HORI_COUNT / 2
        with progress("choosing the bandwidth and penalty") as self.bar:
            if bandwidth is None:
                chosen = self._everywhere(first := Sample(self, rows[: sizes[0]]), penalty)
                for size in sizes[1:]:
                    chosen = self._nearby(rows[:size], chosen, first)
                _, bandwidth, penalty = _finite(chosen)
            elif self.rule != "hori":
                for size in sorted({sizes[0], sizes[-1]}):
                    penalty = _finite(Sample(self, rows[:size]).at(bandwidth, penalty)).penalty
        if self.rule == "hori":
            solver = choose(self.problem.at(bandwidth), HORI_STEP, self.solver)
            penalty = hori_penalty(solver, self.errors(rows.sort().values))
        assert penalty is not None
        return bandwidth, penalty

    def _order(self) -> Tensor:
        """The rows, shuffled, such that even the first two are of different groups."""
        rows, groups = shuffled(len(self.problem), self.problem.device), self.problem.groups
        if groups is not None:
            other = int((groups[rows] != groups[rows[0]]).to(torch.uint8).argmax())
            rows[[1, other]] = rows[[other, 1]]
        return rows

    def _everywhere(self, sample: "Sample", penalty: float | None) -> Choice:
        grid = sample.descend(math.inf, penalty)
        bounds = grid[-1] - 4.5 * OCTAVE, grid[0] + 4.5 * OCTAVE
        search.minimise(
            lambda logs: [sample.at(math.exp(h), penalty).loss for h in logs], grid, OCTAVE, bounds, basins=2
        )
        return sample.best

    def _nearby(self, rows: Tensor, start: Choice, first: "Sample") -> Choice:
        sample = Sample(self, rows)
        if len(rows) > WALK_ROWS:
            return sample.at(start.bandwidth, start.penalty)
        for candidate in (start, *self._finer(rows, start)):
            sample.at(candidate.bandwidth, candidate.penalty)
        # Past the points' spread the fit is nearly a low polynomial. That wins on few rows of many
        # dimensions, and stays a local minimum once more rows can resolve the rest.
        if sample.best.bandwidth > (width := spread(sample.problem.operator.points)):
            local = sample.at(width / STEP, first.at(width / STEP, first.guess(width / STEP)).penalty)
            if sample.best.loss < local.loss < CLEARLY * sample.best.loss:
                sample.walk(local.bandwidth, 1.01 * width)
        bandwidth, hoped = sample.walk(sample.best.bandwidth, REACH * sample.best.bandwidth)
        if len(rows) == len(self.problem) and hoped < (1 - WORTHWHILE) * sample.best.loss:
            sample.at(bandwidth, sample.guess(bandwidth))
        return sample.best

    def _finer(self, rows: Tensor, start: Choice) -> list[Choice]:
        """A narrower choice, if one is clearly better on a few patches of the `rows` at full density."""
        if len(rows) < 3 * FIRST_ROWS:
            return []
        points, groups = self.problem.operator.points[rows], self.problem.groups
        near = rows[Neighbours(points).nearest(points[:PATCHES], FIRST_ROWS // PATCHES)[1].unique()]
        if groups is not None and (groups[near] == groups[near[0]]).all():
            return []
        patches = Sample(self, near)
        coarse = patches.at(start.bandwidth, start.penalty)
        patches.descend(math.log(start.bandwidth) - OCTAVE / 2, start.penalty)
        return [patches.best] if CLEARLY * patches.best.loss < coarse.loss else []


class Sample:
    """Some rows of a tuner's problem, and the bandwidths tried on them."""

    def __init__(self, tuner: Tuner, rows: Tensor) -> None:
        rows, limits = rows.sort().values, tuner.problem.limits
        limits = replace(limits, tolerance=max(ROUGH, limits.tolerance), max_iterations=CG_ITERATIONS)
        self.tuner, self.errors = tuner, tuner.errors(rows)
        self.problem = replace(tuner.problem.take(rows), limits=limits)
        self.chooses_penalty = tuner.rule not in (None, "hori")
        self.tried: list[Choice] = []
        self.units: dict[bool, float] = {}  # A factor for held-out losses, and one for left-out losses.

    @property
    def best(self) -> Choice:
        return min(self.tried, key=lambda choice: choice.loss)

    def guess(self, bandwidth: float) -> float:
        """A penalty to start from. The best one falls as the bandwidth grows, at least as its square does."""
        near, *others = sorted(self.tried, key=lambda choice: abs(math.log(choice.bandwidth / bandwidth)))
        power = 2.0
        if others and abs(step := math.log(others[0].bandwidth / near.bandwidth)) > OCTAVE / 3:
            power = min(max(power, math.log(near.penalty / others[0].penalty) / step), STEEPEST)
        return near.penalty * ((near.bandwidth / bandwidth) ** power if self.chooses_penalty else 1)

    def at(self, bandwidth: float, guess: float | None) -> Choice:
        """The best penalty for `bandwidth`, which is `guess` unless the rule is to choose one."""
        for choice in self.tried:
            if abs(math.log(choice.bandwidth / bandwidth)) < 0.02:
                return choice
        self.tuner.bar.update()
        penalty, loss, held_out = self._penalty(self.problem.at(bandwidth), guess)
        self.tried.append(self._comparable(Choice(loss, bandwidth, penalty), held_out))
        return self.tried[-1]

    def walk(self, start: float, widest: float) -> tuple[float, float]:
        """The bandwidth of the minimum nearest to `start`, and the loss to be hoped for there."""

        def scores(logs: list[float]) -> list[float]:
            return [self.at(h, self.guess(h)).loss for h in map(math.exp, logs)]

        return walk(scores, start, start / REACH, widest, ratio=STEP)

    def _comparable(self, choice: Choice, held_out: bool) -> Choice:
        """`choice` in the units of the first loss.

        A held-out fifth may be harder or easier than all the rows, by more than the candidates differ.
        So where both kinds of loss occur, one candidate is scored both ways.
        """
        if self.units and held_out not in self.units:
            both = self.best if held_out else choice
            problem = self.problem.at(both.bandwidth)
            solver = self._solver(problem, both.penalty)
            factor = solver.factor if isinstance(solver, ConjugateGradients) else None
            other = self._loss(ConjugateGradients(problem, both.penalty, factor))
            if 0 < other < math.inf and 0 < both.loss < math.inf:
                self.units[held_out] = both.loss / other if held_out else other / both.loss
        return choice._replace(loss=choice.loss * self.units.setdefault(held_out, 1.0))

    def descend(self, top: float, guess: float | None) -> list[float]:
        """Try log bandwidths from under `top`, an octave apart, until the fit falls apart. Returns them."""
        # Any narrower than these, and K is the identity.
        grid = [h for h in log_grid(self.problem.operator.points, OCTAVE)[:-2] if h < top]
        losses: list[float] = []
        for log_bandwidth in grid:
            losses.append(self.at(math.exp(log_bandwidth), guess).loss)
            if len(losses) > 2 and losses[-1] > losses[-2] > CLEARLY * min(losses):
                break
        return grid[: len(losses)]

    def _solver(self, problem: Problem, penalty: float) -> Solver:
        """Tuning may take any accurate solver, but must judge another model as the final fit will use it."""
        name, whole = self.tuner.solver, self.tuner.problem.at(problem.operator.bandwidth.item())
        if name is None and len(problem) > 2 * WHOLE_ROWS and needs_centres(whole):
            return Nystrom(problem, penalty)
        return choose(
            problem, penalty, None if name is None or SOLVERS[name].replaceable else name, tuning=True
        )

    def _penalty(self, problem: Problem, guess: float | None) -> tuple[float, float, bool]:
        """The best penalty, its loss, and whether that is of held-out rows."""
        if not self.chooses_penalty:
            assert guess is not None
            return guess, self._loss(solver := self._solver(problem, guess)), solver.holds_out
        floor, ceiling = LEAST_PENALTY * problem.total_weight, 100 * problem.total_weight
        least = floor if guess is None else min(max(floor, guess / 100), ceiling / 1e4)
        while True:
            solver = self._solver(problem, least)
            if solver.holds_out:
                start = solver.penalty = guess or least  # Its preconditioner need serve no smaller one.
                if isinstance(solver, ConjugateGradients):
                    start = max(start, solver.factor.error / (HARD * len(problem)))
                return *walk(self._scores(problem, solver.sweep()), start, floor, ceiling, stride=2), True
            if guess is not None and len(problem) > SPECTRUM_ROWS and (sweep := solver.short_sweep()):
                return *walk(self._scores(problem, sweep), guess, floor, ceiling), False
            steps = (2 * FINE,) if solver.streams else (COARSE, FINE)
            penalty, loss = scan(self._scores(problem, solver.sweep()), least, ceiling, steps)
            if penalty > 1.01 * least or least == floor:
                return penalty, loss, False
            least = max(floor, least / 1e3)

    def _scores(self, problem: Problem, sweep: Sweep) -> Scores:
        def scores(logs: list[float]) -> list[float]:
            penalties = problem.values.new_tensor(logs).exp()
            losses = measure(problem, sweep, penalties, self.errors)[self.tuner.rule == "gcv"]
            return losses.nan_to_num(torch.inf, torch.inf).tolist()

        return scores

    def _loss(self, solver: Solver) -> float:
        return self._scores(solver.problem, solver.short_sweep() or solver.sweep())(
            [math.log(solver.penalty)]
        )[0]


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
    scores: Scores, guess: float, low: float, high: float, stride: int = 1, ratio: float = RATIO
) -> tuple[float, float]:
    """The same where a score costs a solve: from `guess`, by factors of `ratio`, to the nearest minimum."""
    start, step = math.log(min(max(guess, low * ratio * 1.001), high)), math.log(ratio)
    grid = [x for x in (start - step, start, start + step)[: stride + 1] if x <= math.log(high)]
    best = search.minimise(scores, grid, step, (math.log(low), math.log(high)), stride=stride, tolerance=1e-3)
    return math.exp(best.x), best.loss


def _sample_sizes(n: int) -> list[int]:
    sizes = [n]
    while sizes[0] > WHOLE_ROWS:
        smaller = min(WALK_ROWS, sizes[0] // GROWTH)
        sizes.insert(0, smaller if smaller > WHOLE_ROWS else max(smaller, FIRST_ROWS))
    return sizes


def _finite(choice: Choice) -> Choice:
    if not math.isfinite(choice.loss):
        raise ConvergenceError("no candidate gave a finite left-out error; pass a larger penalty, or None")
    return choice
