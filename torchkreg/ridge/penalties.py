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
    log_penalty, loss = logs[best].item(), losses[best].item()
    if 0 < best < len(logs) - 1:
        left, right = losses[best - 1].item() - loss, losses[best + 1].item() - loss
        if min(left, right) > 0 and max(left, right) < loss:  # Gentle enough to be a parabola.
            move = (left - right) / (left + right) / 2
            return math.exp(log_penalty + move * (high - low) / 2), loss - (left - right) * move / 4
    return math.exp(log_penalty), loss


def walk(scores: Scores, guess: float, floor: float, ceiling: float) -> tuple[float, float]:
    """The same where each penalty costs a solve: start around `guess`, and move on while an end is best."""
    tried: dict[int, float] = {}
    guess, steps = min(max(guess, floor), ceiling), [-1, 0, 1]
    while steps := [k for k in steps if floor <= guess * RATIO**k <= ceiling]:
        losses = scores(torch.tensor([guess * RATIO**k for k in steps], dtype=torch.float64, device="cpu"))
        before = min(tried.values(), default=math.inf)
        tried.update(zip(steps, losses.tolist(), strict=True))
        best = min(tried, key=lambda k: (tried[k], -k))
        if tried[best] > before * (1 - 1e-3):
            break
        steps = [k for k in (best - 2, best - 1, best + 1, best + 2) if k not in tried]
        steps = steps if best in (min(tried), max(tried)) else []
    return guess * RATIO**best, tried[best]
