"""A search along many numbers, which knows no model."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchkreg.core.errors import ConvergenceError

FIRST_STEP = 0.5
PATIENCE = 3  # steps

Objective = Callable[[NDArray], tuple[float, NDArray]]  # from a point to its loss and gradient


class _Done(Exception):
    pass


@cache
def _scipy_blas() -> Any:
    """SciPy's own threads, which spin after each small step and take the cores from torch's."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(prefix="libscipy_openblas")


def descend(
    objective: Objective,
    start: NDArray,
    bounds: Sequence[tuple[float, float]],
    steps: int,
    *,
    flat: float = 0.0,
    gain: float = 0.0,
) -> tuple[NDArray, float]:
    """The best point that L-BFGS sees from `start`, and its loss.

    It ends after `steps`, where no slope is over `flat`, or once a few steps together win under `gain`.
    """
    from scipy.optimize import minimize

    best, least, unit, history = start, math.inf, 0.0, list[float]()

    def scaled(point: NDArray) -> tuple[float, NDArray]:
        nonlocal best, least, unit
        try:
            loss, slope = objective(point)
        except (ArithmeticError, ConvergenceError, torch.linalg.LinAlgError):
            if not history:
                raise
            # The step went past what float64 can solve, so the line search must turn back.
            loss, slope = history[0] + 1 / unit, np.zeros_like(point)
        if loss < least:
            best, least = point.copy(), loss
        history.append(least)
        stalled = loss == least and len(history) > PATIENCE and history[-1 - PATIENCE] - least < gain
        if stalled or len(history) > steps or not np.isfinite(slope).all():
            raise _Done
        if loss == least and np.abs(slope).max() <= flat:
            raise _Done
        unit = unit or FIRST_STEP / float(np.linalg.norm(slope))  # The first step is the gradient itself.
        return unit * (loss - history[0]), unit * slope

    options = {"gtol": 0, "ftol": 0, "maxls": 6, "maxcor": 20}
    with suppress(_Done), _scipy_blas().limit(limits=1):
        minimize(scaled, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return best, least
