"""Ways down the leave-one-out loss."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchkreg.core.data import Data
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.modules import Snapshot, evaluating, tensors_of
from torchkreg.core.progress import progress
from torchkreg.core.sampling import seeded
from torchkreg.learning.parameters import Coordinates
from torchkreg.learning.trainee import Trainee

FIRST_STEP = 0.5
REACH = 12  # A scale may change by e^12 either way, which is as good as dropping a column.
RESAMPLES = 256
CHECK_EVERY = 5  # steps
PATIENCE = 12  # Checks without a gain that end the descent. Half as many cut the learning rate.
GAIN = 2e-3  # The share of the held-out loss that counts as one.


class _Done(Exception):
    pass


def quasi_newton(coordinates: Coordinates, loss: Callable[[], Tensor], rows: int, steps: int) -> None:
    """L-BFGS on a deterministic `loss`, which is a mean over `rows`. It ends at the best point it saw."""
    from scipy.optimize import minimize

    best = here = np.zeros(sum(coordinates.sizes))
    least, gain, done = math.inf, 0.0, 0
    # Sampling noise moves the gradient by about 0.5 / sqrt(rows), so to go on would only fit the noise.
    flat = 0.2 / math.sqrt(rows)

    def objective(point: NDArray) -> tuple[float, NDArray]:
        nonlocal here, best, least, gain, done
        bar.update()
        coordinates.move(torch.from_numpy(point - here))
        here, done = point.copy(), done + 1
        try:
            value = loss()
        except (ConvergenceError, torch.linalg.LinAlgError):
            if done == 1:
                raise
            raise _Done from None  # The step went past what float64 can solve.
        if value.item() < least:
            best, least = here, value.item()
        if least == 0 or done > steps:
            raise _Done
        slope = coordinates.gradient(value).double().cpu().numpy()
        if not np.isfinite(slope).all():
            raise _Done if done > 1 else _broken_gradient(done)
        if here is best and np.abs(slope).max() <= flat:
            raise _Done
        gain = gain or FIRST_STEP / float(np.linalg.norm(slope))  # The first step is the gradient itself.
        return gain * math.log(value.item()), gain * slope

    bounds, options = [(-REACH, REACH)] * len(here), {"gtol": 0, "ftol": 1e-6, "maxls": 6}
    with progress("learning the embedding") as bar, suppress(_Done):
        minimize(objective, here, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    coordinates.move(torch.from_numpy(best - here))


@torch.no_grad()
def bag(coordinates: Coordinates, errors: Callable[[], Tensor], ceiling: float) -> None:
    """Move to the mean of the nearby points at which resampled `errors` (rows,) have their least mean.

    The deepest dip of a rough loss is partly luck, and descent finds only the nearest. It does not move
    if the mean of the errors would end above `ceiling`.
    """
    count, generator = sum(coordinates.sizes), seeded()
    sobol = torch.quasirandom.SobolEngine(count, scramble=True, seed=0)
    centre = here = torch.zeros(count, dtype=torch.float64, device="cpu")
    resamples = here.new_empty(RESAMPLES, len(errors())).exponential_(generator=generator)
    points, losses = [], []

    def errors_at(point: Tensor) -> Tensor:
        nonlocal here
        coordinates.move(point - here)
        here = point
        return errors().cpu()

    for _ in progress("learning the embedding", range(3)):
        for offset in torch.special.ndtri(
            sobol.draw(16 * count, dtype=torch.float64).cpu().clamp(1e-3, 0.999)
        ):
            points.append(centre + FIRST_STEP * offset)
            losses.append(resamples @ errors_at(points[-1]))
        centre = torch.stack(points)[torch.stack(losses).argmin(0)].mean(0)
    if not errors_at(centre).mean() < ceiling:
        coordinates.move(-centre)


def _broken_gradient(step: int) -> ValueError:
    return ValueError(f"the embedding gave the leave-one-out loss a NaN or infinite gradient at step {step}")


def adam(
    coordinates: Coordinates,
    trainee: Trainee,
    draw: Callable[[], Data],
    held_out: Data,
    steps: int,
    learning_rate: float,
) -> None:
    """Adam on the batches that `draw` gives. It ends at the point that predicted `held_out` rows best."""
    embedding, reference = trainee.model.embedding, draw()
    assert embedding is not None
    trained = [*tensors_of(embedding), *trainee.logs.values()]

    def held_out_loss() -> float:
        trainee.data = reference
        with torch.no_grad(), evaluating(embedding):
            return trainee.held_out_loss(held_out).item()

    step = torch.zeros(sum(coordinates.sizes), dtype=torch.float32, device=trainee.model.device)
    optimiser = torch.optim.Adam([step], learning_rate, betas=(0.9, 0.99))
    best, least, stale = Snapshot(trained), held_out_loss(), 0
    for done in progress("learning the embedding", range(1, steps + 1)):
        trainee.data = draw()
        loss = trainee.errors().mean()
        if loss > 0:
            step.grad = coordinates.gradient(loss)
            if not step.grad.isfinite().all():
                raise _broken_gradient(done)
            optimiser.step()
            coordinates.move(step)
            step.zero_()
        if done % CHECK_EVERY and done < steps:
            continue
        score = held_out_loss()
        stale = 0 if score < least * (1 - GAIN) else stale + 1
        if score < least:
            best, least = Snapshot(trained), score
        if stale == PATIENCE // 2:
            optimiser.param_groups[0]["lr"] /= 2
        if stale == PATIENCE:
            break
    best.restore()
