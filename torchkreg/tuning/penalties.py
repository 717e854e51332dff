"""Find the best penalty at one bandwidth, from a function that scores several at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Scores = Callable[[Tensor], Tensor]  # from penalties (P,) to their losses (P,), on the CPU

COARSE, FINE = 1.5, 0.4  # Steps in the penalty's logarithm.
RATIO = 3.0


def scan(scores: Scores, low: float, high: float, passes: int) -> tuple[float, float]:
    """The best penalty of a range and its loss. Two passes look coarsely first, and so score fewer."""
    low, high = math.log(low), math.log(high)
    for step in (COARSE, FINE) if passes == 2 else (2 * FINE,):
        logs = torch.linspace(low, high, 2 + int((high - low) / step), dtype=torch.float64, device="cpu")
        losses = scores(logs.exp())
        # Of penalties that are equally good, the largest is the safest.
        best = int((losses <= losses.min() * (1 + 1e-9)).nonzero()[-1])
        low, high = logs[max(0, best - 1)].item(), logs[: best + 2][-1].item()
    move, loss = _vertex(losses[max(0, best - 1) : best + 2].tolist())
    return math.exp(logs[best].item() + move * (high - low) / 2), loss


def walk(
    scores: Scores, guess: float, floor: float, ceiling: float, stride: int = 1, ratio: float = RATIO
) -> tuple[float, float]:
    """The same where each score costs a solve: start around `guess`, and move on while an end is best.

    Each move scores `stride` more numbers, a factor `ratio` apart.
    """
    tried: dict[int, float] = {}
    guess, steps = min(max(guess, floor * ratio * 1.001), ceiling), [-1, 0, 1][: stride + 1]
    while steps := [k for k in steps if floor <= guess * ratio**k <= ceiling]:
        losses = scores(torch.tensor([guess * ratio**k for k in steps], dtype=torch.float64, device="cpu"))
        tried.update(zip(steps, losses.tolist(), strict=True))
        best = min(tried, key=lambda k: (tried[k], -k))
        behind = [tried[k] for k in sorted(tried, key=lambda k: abs(k - best))]
        if min(tried) < best < max(tried) or _levels_off(behind):
            break
        steps = [k for k in range(best - stride, best + stride + 1) if k not in tried]
    move, loss = _vertex([tried[k] for k in (best - 1, best, best + 1) if k in tried])
    return guess * ratio ** (best + move), loss


def _levels_off(losses: list[float]) -> bool:
    """Whether the gains, latest first, are small and shrinking. They grow on the way off a plateau."""
    return len(losses) > 2 and losses[1] - losses[0] <= min(1e-3 * losses[0], losses[2] - losses[1])


def _vertex(losses: list[float]) -> tuple[float, float]:
    """From the least of evenly spaced `losses` and its neighbours: the steps to their minimum, and that."""
    loss = min(losses)
    if len(losses) == 3:
        left, right = losses[0] - loss, losses[2] - loss
        if min(left, right) > 0 and max(left, right) < loss:  # Gentle enough to be a parabola.
            move = (left - right) / (left + right) / 2
            return move, loss - (left - right) * move / 4
    return 0.0, loss
