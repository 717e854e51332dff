"""The kernel, bandwidth and penalty under which a ridge's targets are most likely."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchkreg.core.data import has_repeats
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.kernels import Kernel
from torchkreg.core.statistics import column_means
from torchkreg.solvers import Problem
from torchkreg.tuning.bandwidths import spacing, spread
from torchkreg.tuning.descent import descend
from torchkreg.tuning.likelihood import Likelihood
from torchkreg.tuning.patches import patches

WHOLE_ROWS, LEVEL_ROWS = 384, 2**12
ROWS_PER_COLUMN, PATCH_ROWS = 32, (64, 256)  # In more dimensions, more neighbours have something to tell.
START_PENALTY = 0.1  # of a row's weight
PENALTIES = 1e-12, 1e2  # Of the total weight. Under the first, rounding would decide the fit.
WIDEST = 2**6  # times the points' spread
EVIDENCE = 3.0  # Strong, by Kass and Raftery. A rougher or narrower kernel needs it, being dearer to solve.
STEPS, SETTLED = 30, 0.3


class Candidate(NamedTuple):
    loss: float
    kernel: Kernel
    bandwidth: float
    penalty: float


def most_likely(
    problem: Problem,
    kernels: Sequence[Kernel],
    bandwidth: float | None,
    penalty: float | None,
    step: Callable[[], object] = lambda: None,
) -> list[Candidate]:
    """The best of `kernels`, with whichever number is None, and then the first of them if that is another.

    The `kernels` come smoothest first. `step` reports progress.
    """
    points = problem.operator.points.detach() - column_means(problem.operator.points)
    n, width = len(points), int(points.any(0).sum())
    size = n if n <= WHOLE_ROWS else int(np.clip(ROWS_PER_COLUMN * width, *PATCH_ROWS))
    rows, radius, weight = patches(points, size, LEVEL_ROWS), spread(points), problem.total_weight
    groups = problem.groups[rows] if problem.groups is not None and has_repeats(problem.groups) else None
    likelihood = Likelihood(
        problem.values.detach()[rows], problem.weights.detach()[rows], groups, problem.intercept, True
    )
    wide = Candidate(math.inf, kernels[0], bandwidth or radius / 2, penalty or START_PENALTY * weight / n)
    if likelihood.is_flat:
        return [wide]
    gap, points = spacing(points), points[rows]
    limits = [
        (bandwidth, bandwidth) if bandwidth else (gap / 4, WIDEST * radius),
        (penalty, penalty) if penalty else (PENALTIES[0] * weight, PENALTIES[1] * weight),
        (1e-12, 1e4),
    ]

    def nearest(start: Candidate, widest: float = math.inf) -> Candidate:
        def objective(point: NDArray) -> tuple[float, NDArray]:
            step()
            with torch.enable_grad():
                logs = points.new_tensor(point).requires_grad_()
                loss = -likelihood(points / logs[0].exp(), start.kernel, *logs[1:].exp())
                return loss.item(), torch.autograd.grad(loss, logs)[0].cpu().numpy()

        bounds = np.log(np.minimum(limits, [[widest], [math.inf], [math.inf]]))
        first = np.log([start.bandwidth, start.penalty, START_PENALTY]).clip(*bounds.T)
        try:
            logs, loss = descend(objective, first, bounds.tolist(), STEPS, flat=SETTLED, gain=SETTLED)
        except ConvergenceError:
            return start._replace(loss=math.inf)
        return Candidate(loss, start.kernel, bandwidth or math.exp(logs[0]), penalty or math.exp(logs[1]))

    # Detail that a wide kernel takes for noise gives no gradient, so there is a narrow start too.
    best = nearest(wide)
    if bandwidth is None and (narrow := 2 * gap) < best.bandwidth / 4:
        other = nearest(wide._replace(bandwidth=narrow), best.bandwidth / 2)
        best = other if other.loss < best.loss - EVIDENCE else best
    smoothest = previous = best
    for kernel in kernels[1:]:
        other = nearest(previous._replace(kernel=kernel))
        if not other.loss < previous.loss:
            break
        best, previous = other if other.loss < best.loss - EVIDENCE else best, other
    return [best] if best is smoothest else [best, smoothest]
