"""Learn a ridge's embedding, bandwidth and penalty from the marginal likelihood."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchkreg.core.kernels import KERNELS, Kernel
from torchkreg.core.modules import evaluating
from torchkreg.core.progress import progress
from torchkreg.core.sampling import shuffled
from torchkreg.embeddings import Table
from torchkreg.estimators.embedded import Embedded
from torchkreg.layers.hyperparameters import Choice
from torchkreg.layers.ridge import KernelRidge
from torchkreg.learning.parameters import REACH, Coordinates
from torchkreg.tuning.bandwidths import spacing, spread
from torchkreg.tuning.most_likely import PENALTIES, START_PENALTY, most_likely
from torchkreg.tuning.patches import patches

WHOLE_ROWS, PATCH_ROWS, LEVEL_ROWS, RANDOM_ROWS = 512, 256, 2**12, 2**11
RANDOM_STEPS, STEPS = 15, 60
# The standard deviation of each coordinate's move, which keeps few rows from fitting their noise. A table has
# a dozen coordinates for each column.
PRIOR, TABLE_PRIOR = 0.7, 0.5
FREE_SCALES = 16  # More columns share the variance that these have, or each would fit a little more noise.
LEAST_SHARE = 1 / 4  # Under this, the few columns that matter among hundreds could not stand out.
TAIL = 2  # Past this many deviations the prior is exponential, so that strong evidence can move far.
DENSE = 64  # Points whose spread is this many times their spacing can hold detail that no gradient points to.
LEAST_START = 1e-4  # of a row's weight. The likelihood has no slope in a much smaller penalty.
SETTLED = 0.05


def maximise_likelihood(
    model: KernelRidge,
    embedding: nn.Module,
    given: dict[str, float],
    factors: dict[nn.Module, Tensor],
    steps: int,
) -> Choice:
    """Train the `embedding` in place. The result holds the hyperparameters that were trained with it."""
    data, steps = model.distinct(), min(steps, STEPS)
    # An untrained embedding says little about the kernel, so one of middling smoothness stands in.
    kernel = KERNELS["matern52"] if len(kernels := model.kernels(given)) > 1 else kernels[0]
    with evaluating(embedding), progress("learning the embedding") as bar:
        with torch.no_grad():
            embedded = model.embed_data(data, data.groups, True)
            points = kernel.split(embedded.support.points)[0][1]
            is_dense = DENSE * spacing(points) < spread(points)
            starts = _starts(model, embedded, kernel, given, is_dense)
        logs = {
            name: embedded.weights.new_tensor(log).requires_grad_(name not in given)
            for name, log in starts.items()
        }
        coordinates = Coordinates(embedding, logs, factors)
        widths, bounds = _prior(model, coordinates, logs, embedded.weights.sum().item())
        here = np.zeros_like(widths)

        def climb(rows: Tensor, most: int) -> None:
            nonlocal here
            likelihood = model.likelihood(embedded, rows)
            distinct, places = rows.unique(return_inverse=True)
            inputs = data.inputs[distinct]

            def objective(point: NDArray) -> tuple[float, NDArray]:
                bar.update()
                points = model.embed(inputs, name="x").double() / logs["bandwidth"].exp()
                loss = -likelihood(points[places], kernel, logs["penalty"].exp(), logs["shared"].exp())
                slope = coordinates.gradient(loss).double().cpu().numpy()
                moves = point / widths
                pulls = moves.clip(-TAIL, TAIL)
                return loss.item() + pulls @ (moves - pulls / 2), slope + pulls / widths

            if not likelihood.is_flat:
                here = coordinates.descend(objective, here, bounds, most, flat=SETTLED, gain=SETTLED)

        if len(data) > WHOLE_ROWS and not is_dense:  # Neighbours mean little until columns are weighed.
            rows, first = shuffled(len(data), points.device)[:RANDOM_ROWS], min(RANDOM_STEPS, steps // 4)
            count = math.ceil(len(rows) / WHOLE_ROWS)
            climb(rows[: len(rows) // count * count].view(count, -1), first)
            with torch.no_grad():
                points, steps = kernel.split(model.embed(data.inputs, name="x"))[0][1], steps - first
        climb(patches(points, PATCH_ROWS if len(data) > WHOLE_ROWS else WHOLE_ROWS, LEVEL_ROWS), steps)
    return Choice({name: logs[name].item() for name in model.HYPERPARAMETERS}, kernel=kernel)


def _starts(
    model: KernelRidge, embedded: Embedded, kernel: Kernel, given: dict[str, float], is_dense: bool
) -> dict[str, float]:
    """The logs of the bandwidth, the penalty, and the variance that a group's rows share."""
    support, weight = embedded.support, embedded.weights.mean().item()
    bandwidth, penalty = spread(kernel.split(support.points)[0][1]), START_PENALTY * weight
    if is_dense:
        problem = model.estimator().problem(support, embedded.weights.new_ones(()), embedded.data.groups)
        fixed = [math.exp(given[name]) if name in given else None for name in model.HYPERPARAMETERS]
        best = most_likely(problem, [kernel], fixed[0], fixed[1])[0]
        bandwidth, penalty = (
            min(bandwidth, best.bandwidth),
            float(np.clip(best.penalty, LEAST_START * weight, penalty)),
        )
    return {
        "bandwidth": math.log(bandwidth),
        "penalty": math.log(penalty),
        "shared": math.log(START_PENALTY),
    } | given


def _prior(
    model: KernelRidge, coordinates: Coordinates, logs: dict[str, Tensor], total_weight: float
) -> tuple[NDArray, list[tuple[float, float]]]:
    """Each coordinate's standard deviation, and its bounds."""
    widths: dict[Tensor, float] = {}
    for table in (module for module in model.modules() if isinstance(module, Table)):
        share = np.clip(FREE_SCALES / len(table.log_scale), LEAST_SHARE, 1)
        widths |= dict.fromkeys(table.parameters(), TABLE_PRIOR * math.sqrt(share))
    widths |= dict.fromkeys(logs.values(), math.inf)
    low, high = (math.log(share * total_weight) - logs["penalty"].item() for share in PENALTIES)
    each = [p for p, size in zip(coordinates.parameters, coordinates.sizes, strict=True) for _ in range(size)]
    bounds = [(low, high) if p is logs["penalty"] else (-REACH, REACH) for p in each]
    return np.array([widths.get(p, PRIOR) for p in each]), bounds
