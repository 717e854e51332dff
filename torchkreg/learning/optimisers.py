"""Ways down the leave-one-out loss."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchkreg.core.data import Data
from torchkreg.core.modules import Snapshot, evaluating, tensors_of
from torchkreg.core.progress import progress
from torchkreg.core.sampling import seeded
from torchkreg.learning.parameters import REACH, Coordinates
from torchkreg.learning.trainee import Trainee
from torchkreg.tuning.descent import FIRST_STEP

RESAMPLES = 256
CHECK_EVERY = 5  # steps
PATIENCE = 12  # Checks without a gain that end the descent. Half as many cut the learning rate.
GAIN = 2e-3  # The share of the held-out loss that counts as one.


def quasi_newton(coordinates: Coordinates, loss: Callable[[], Tensor], rows: int, steps: int) -> None:
    """L-BFGS on a deterministic `loss`, which is a mean over `rows`. It ends at the best point it saw."""

    def objective(point: NDArray) -> tuple[float, NDArray]:
        bar.update()
        value = loss().log()  # The targets' units then have no say.
        if value == -math.inf:
            return -math.inf, np.zeros_like(point)
        return value.item(), coordinates.gradient(value).double().cpu().numpy()

    # Sampling noise moves the gradient by about 0.5 / sqrt(rows), so to go on would only fit the noise.
    with progress("learning the embedding") as bar:
        width = sum(coordinates.sizes)
        bounds, flat = [(-REACH, REACH)] * width, 0.2 / math.sqrt(rows)
        coordinates.descend(objective, np.zeros(width), bounds, steps, flat=flat, gain=1e-5)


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
            step.grad = coordinates.gradient(loss.log())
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
