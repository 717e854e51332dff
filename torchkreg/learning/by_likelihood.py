"""Learn a ridge's embedding, bandwidth and penalty from the marginal likelihood."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchkreg.core.kernels import KERNELS
from torchkreg.core.modules import evaluating
from torchkreg.core.progress import progress
from torchkreg.core.sampling import shuffled
from torchkreg.layers.hyperparameters import Choice
from torchkreg.layers.ridge import KernelRidge
from torchkreg.learning.parameters import REACH, Coordinates
from torchkreg.tuning.bandwidths import spread
from torchkreg.tuning.descent import descend
from torchkreg.tuning.most_likely import PENALTIES, START_PENALTY
from torchkreg.tuning.patches import patches

PATCH_ROWS, LEVEL_ROWS = 512, 2**13
FIRST_ROWS = 2**11
STEPS = 15, 45  # on random patches, and then on patches of neighbours
PRIOR = 0.5  # The standard deviation of each coordinate's move. It keeps few rows from fitting their noise.
SETTLED = 0.05


def maximise_likelihood(
    model: KernelRidge,
    embedding: nn.Module,
    given: dict[str, float],
    factors: dict[nn.Module, Tensor],
    steps: int,
) -> Choice:
    """Train the `embedding` in place. The result holds the hyperparameters that were trained with it."""
    data = model.distinct()
    with torch.no_grad(), evaluating(embedding):
        embedded = model.embed_data(data, data.groups, True)
    # An untrained embedding says little about the kernel, so one of middling smoothness stands in.
    kernel = KERNELS["matern52"] if len(kernels := model.kernels(given)) > 1 else kernels[0]
    weight = embedded.weights.sum().item()
    radius = spread(kernel.split(embedded.support.points)[0][1])
    starts = {"bandwidth": radius, "penalty": START_PENALTY * weight / len(data), "shared": START_PENALTY}
    logs = {
        name: embedded.weights.new_tensor(given.get(name, math.log(value))).requires_grad_(name not in given)
        for name, value in starts.items()
    }
    coordinates = Coordinates(embedding, logs, factors)
    here = np.zeros(sum(coordinates.sizes))
    trained = len(here) - sum(log.requires_grad for log in logs.values())
    precision = (np.arange(len(here)) < trained) / PRIOR**2
    bounds = [(-REACH, REACH)] * len(here)
    if "penalty" not in given:
        low, high = (math.log(share * weight / starts["penalty"]) for share in PENALTIES)
        bounds[-2] = low, high

    def move_to(point: NDArray) -> None:
        nonlocal here
        coordinates.move(torch.from_numpy(point - here))
        here = point.copy()

    def climb(rows: Tensor, most: int) -> None:
        likelihood = model.likelihood(embedded, rows)
        distinct, places = rows.unique(return_inverse=True)
        inputs = data.inputs[distinct]

        def objective(point: NDArray) -> tuple[float, NDArray]:
            bar.update()
            move_to(point)
            points = model.embed(inputs, name="x").double() / logs["bandwidth"].exp()
            loss = -likelihood(points[places], kernel, logs["penalty"].exp(), logs["shared"].exp())
            slope = coordinates.gradient(loss).double().cpu().numpy()
            return loss.item() + precision @ point**2 / 2, slope + precision * point

        if not likelihood.is_flat:
            move_to(descend(objective, here, bounds, most, flat=SETTLED, gain=SETTLED)[0])

    with evaluating(embedding), progress("learning the embedding") as bar:
        if len(data) > PATCH_ROWS:  # Until the embedding has learned something, its neighbours mean nothing.
            rows = shuffled(len(data), data.inputs.device)[:FIRST_ROWS]
            count = math.ceil(len(rows) / PATCH_ROWS)
            climb(rows[: len(rows) // count * count].view(count, -1), min(STEPS[0], steps // 4))
        with torch.no_grad():
            rows = patches(kernel.split(model.embed(data.inputs, name="x"))[0][1], PATCH_ROWS, LEVEL_ROWS)
        climb(rows, min(steps, STEPS[1] + STEPS[0] * (len(rows) == 1)))
    return Choice({name: logs[name].item() for name in model.HYPERPARAMETERS}, kernel=kernel)
