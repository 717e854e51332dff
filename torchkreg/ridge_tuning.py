"""Choose a ridge's bandwidth and penalty, at a cost near that of a few fits.

Every bandwidth is tried on a small sample. Ever larger samples then step from the last choice to
the nearest minimum. At each bandwidth, one sweep gives the best penalty.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchkreg import search
from torchkreg.bandwidths import log_grid
from torchkreg.progress import progress
from torchkreg.ridge_path import HORI_COUNT, HORI_STEP, Errors, hori_penalty, measure
from torchkreg.solvers import ConvergenceError, Problem, Solver, choose
from torchkreg.solvers.choice import sizes_for
from torchkreg.solvers.nystrom import shuffled

WHOLE_ROWS = 1536  # Up to here every bandwidth is tried on every row.
FIRST_ROWS = 1024
GROWTH = 6
WALK_ROWS = 2**17  # Past here only the penalty is chosen again.
LEAST_PENALTY = 1e-12  # Of the total weight. Under this, rounding would decide the fit.
ROUGH = 1e-3  # The tolerance that is enough to compare candidates.
CG_ITERATIONS = 60  # A candidate that needs more is passed over, so that the final solve converges.
OCTAVE = math.log(2)


@dataclass
class Choice:
    bandwidth: float
    penalty: float | None
    loss: float = math.inf


@dataclass
class Tuner:
    """`rule` is "leave_one_out", "gcv", "hori", or None for a given penalty.

    `errors(rows)` scores the problem that holds just those rows.
    """

    problem: Problem
    errors: Callable[[Tensor], Errors]
    rule: str | None
    solver: str | None

    def run(self, bandwidth: float | None, penalty: float | None) -> tuple[float, float]:
        """Choose the bandwidth if it is None, and the penalty by the rule."""
        rows = self._order()
        if self.rule == "hori":  # The rule answers from a narrow range, whose middle serves until then.
            penalty = HORI_STEP * HORI_COUNT / 2
        chosen = Choice(bandwidth or 1.0, penalty)
        sizes = self._sizes(len(rows))
        if bandwidth is not None:
            sizes = [] if self.rule == "hori" else sorted({sizes[0], sizes[-1]})
        with progress("choosing the bandwidth and penalty") as self._bar:
            for level, size in enumerate(sizes):
                sample = rows[:size].sort().values
                chosen = self._level(sample, chosen, level == 0, bandwidth is None and size <= WALK_ROWS)
        if self.rule == "hori":
            rows = rows.sort().values
            solver = choose(self.problem.take(rows).at(chosen.bandwidth), HORI_STEP, self.solver)
            chosen.penalty = hori_penalty(solver, self.errors(rows))
        assert chosen.penalty is not None
        return chosen.bandwidth, chosen.penalty

    def _order(self) -> Tensor:
        """The rows with weight, shuffled, such that even the first two are of different groups."""
        rows, groups = shuffled(self.problem.present()), self.problem.groups
        if groups is not None:
            other = int((groups[rows] != groups[rows[0]]).to(torch.uint8).argmax())
            rows[[1, other]] = rows[[other, 1]]
        return rows

    @staticmethod
    def _sizes(n: int) -> list[int]:
        sizes = [n]
        while sizes[0] > WHOLE_ROWS:
            smaller = min(WALK_ROWS, sizes[0] // GROWTH)
            sizes.insert(0, smaller if smaller > 2 * FIRST_ROWS else FIRST_ROWS)
        return sizes

    def _level(self, rows: Tensor, start: Choice, first: bool, walk: bool) -> Choice:
        problem, errors = self.problem.take(rows), self.errors(rows)
        tolerance = max(ROUGH, problem.limits.tolerance)
        problem = replace(
            problem, limits=replace(problem.limits, tolerance=tolerance, max_iterations=CG_ITERATIONS)
        )
        tried: dict[float, Choice] = {}

        def loss(log_bandwidth: float) -> float:
            self._bar.update()
            bandwidth = math.exp(log_bandwidth) if walk else start.bandwidth
            guess = min(
                [start, *tried.values()], key=lambda c: abs(math.log(c.bandwidth / bandwidth))
            ).penalty
            found = self._penalty(problem.at(bandwidth), errors, start.penalty if first else guess)
            tried[log_bandwidth] = Choice(bandwidth, *found)
            return found[1]

        if not walk:
            loss(best := math.log(start.bandwidth))
        elif first:
            grid = log_grid(problem.operator.points, OCTAVE)[:-2]  # Any narrower, and K is the identity.
            best = search.minimise(
                loss, grid, OCTAVE, basins=2 if len(rows) == len(self.problem) else 1, widen=4
            )[0]
        else:
            best = search.minimise(loss, [math.log(start.bandwidth)], OCTAVE / 2, basins=0, widen=12)[0]
        if not math.isfinite(tried[best].loss):
            raise ConvergenceError(
                "no bandwidth gave a finite left-out error; pass a larger penalty, or None"
            )
        return tried[best]

    def _solver(self, problem: Problem, penalty: float) -> Solver:
        """Tuning may take any accurate solver, but must judge centres as the final fit will use them."""
        sizes = sizes_for(problem.device)
        if self.solver == "nystrom" or (self.solver is None and len(self.problem) > sizes.cg):
            return choose(problem, penalty, "nystrom")
        if self.solver == "exact":
            return choose(problem, penalty, "exact")
        return choose(problem, penalty, sizes=sizes._replace(small=sizes.small // 2, exact=sizes.exact // 2))

    def _penalty(self, problem: Problem, errors: Errors, guess: float | None) -> tuple[float, float]:
        """The best penalty at the problem's bandwidth, and its loss."""
        if self.rule in (None, "hori"):
            assert guess is not None
            return guess, self._given(self._solver(problem, guess), errors)
        floor, ceiling = LEAST_PENALTY * problem.total_weight, 100 * problem.total_weight
        least = floor if guess is None else max(floor, guess / 64)
        while True:
            solver = self._solver(problem, least)
            scores = self._scores(solver, errors)
            if solver.name == "cg":
                return _walk(scores, guess or least, floor, ceiling)
            penalty, loss = _zoom(scores, least, ceiling)
            if penalty > 2 * least or least == floor:
                return penalty, loss
            least = max(floor, least / 1e3)

    def _scores(self, solver: Solver, errors: Errors) -> Callable[[Tensor], Tensor]:
        sweep, column = solver.sweep(), int(self.rule == "gcv")

        def scores(penalties: Tensor) -> Tensor:
            losses = measure(solver.problem, sweep, penalties.to(solver.problem.device), errors)[column]
            return losses.nan_to_num(torch.inf, torch.inf).cpu()

        return scores

    def _given(self, solver: Solver, errors: Errors) -> float:
        problem, penalty = solver.problem, solver.problem.values.new_full((1,), solver.penalty)
        if solver.name != "exact":
            return self._scores(solver, errors)(penalty).item()
        try:  # One inverse is several times cheaper than an eigendecomposition.
            predictions = solver.left_out(penalty[0])[None]
        except torch.linalg.LinAlgError:
            return math.inf
        every = torch.arange(len(problem), device=problem.device)
        return (errors(predictions, every) @ problem.weights).item() / problem.total_weight


def _geometric(low: float, high: float, count: int) -> Tensor:
    return torch.linspace(math.log(low), math.log(high), count, dtype=torch.float64, device="cpu").exp()


def _last_least(losses: Tensor) -> int:
    """Of penalties that are equally good, the largest is the safest."""
    return int((losses <= losses.min() * (1 + 1e-9)).nonzero()[-1])


def _zoom(scores: Callable[[Tensor], Tensor], low: float, high: float) -> tuple[float, float]:
    """Search a whole range coarsely, then finely around its best."""
    penalties = _geometric(low, high, 2 + int(math.log(high / low)))
    best = _last_least(scores(penalties))
    penalties = _geometric(penalties[max(0, best - 1)].item(), penalties[: best + 2][-1].item(), 21)
    losses = scores(penalties)
    return penalties[_last_least(losses)].item(), losses.min().item()


def _walk(
    scores: Callable[[Tensor], Tensor], guess: float, floor: float, ceiling: float
) -> tuple[float, float]:
    """For a sweep that pays for each penalty: try three at a time, and move while an end is best."""
    tried: dict[int, float] = {}
    steps = [-1, 0, 1]
    while steps := [k for k in steps if k not in tried and floor / 2 <= guess * 3.0**k <= 2 * ceiling]:
        losses = scores(torch.tensor([guess * 3.0**k for k in steps], dtype=torch.float64, device="cpu"))
        tried.update(zip(steps, losses.tolist(), strict=True))
        best = min(tried, key=lambda k: (tried[k], -k))
        steps = (
            [best - 2, best - 1] if best == min(tried) else [best + 1, best + 2] if best == max(tried) else []
        )
    return guess * 3.0**best, tried[best]
