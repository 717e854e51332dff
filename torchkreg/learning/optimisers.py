"""Ways down the leave-one-out loss."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchkreg.embeddings.base import evaluating
from torchkreg.learning.parameters import Coordinates, Snapshot
from torchkreg.learning.subsets import Trainee
from torchkreg.progress import progress

FIRST_STEP = 0.5
REACH = 12  # A scale may change by e^12 either way, which is as good as dropping a column.
CHECK_EVERY = 5  # steps
PATIENCE = 12  # Checks without a gain that end the descent. Half as many cut the learning rate.
GAIN = 2e-3  # The share of the held-out loss that counts as one.


class _Done(Exception):
    pass


class Search:
    """Minimises a deterministic `loss`, and remembers the best point that any of its methods saw."""

    def __init__(self, coordinates: Coordinates, loss: Callable[[], Tensor]) -> None:
        self.coordinates, self.loss = coordinates, loss
        self.best = self.here = np.zeros(sum(coordinates.sizes))
        self.least, self.evaluations = math.inf, 0

    def _go(self, point: NDArray) -> None:
        self.coordinates.move(torch.from_numpy(point - self.here))
        self.here = point.copy()

    def _measure(self, point: NDArray) -> Tensor:
        self._go(point)
        self.evaluations += 1
        value = self.loss()
        if value.item() < self.least:
            self.best, self.least = self.here, value.item()
        return value

    def quasi_newton(self, rows: int, steps: int) -> None:
        """L-BFGS, on a loss that is a mean over `rows`."""
        from scipy.optimize import minimize

        # Sampling noise moves the gradient by about 0.5 / sqrt(rows), so to go on would only fit the noise.
        flat, gain = 0.2 / math.sqrt(rows), 0.0

        def objective(point: NDArray) -> tuple[float, NDArray]:
            nonlocal gain
            bar.update()
            value = self._measure(point)
            if self.least == 0 or self.evaluations > steps:
                raise _Done
            slope = self.coordinates.gradient(value).double().cpu().numpy()
            if not np.isfinite(slope).all():
                raise _Done if gain else _broken_gradient(1)
            if self.here is self.best and np.abs(slope).max() <= flat:
                raise _Done
            gain = gain or FIRST_STEP / float(np.linalg.norm(slope))  # The first step is the gradient itself.
            return gain * math.log(value.item()), gain * slope

        bounds, options = [(-REACH, REACH)] * len(self.here), {"gtol": 0, "ftol": 1e-6, "maxls": 6}
        with progress("learning the embedding") as bar, suppress(_Done):
            minimize(objective, self.best, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        self._go(self.best)

    @torch.no_grad()
    def stride(self, steps: int) -> None:
        """Nelder and Mead's simplex, wide enough at first to step over the dips of a rough loss."""
        from scipy.optimize import minimize

        simplex = np.vstack([self.best, self.best + math.log(2) * np.eye(len(self.best))])
        options = {"initial_simplex": simplex, "maxfev": steps, "xatol": 0.05, "fatol": math.inf}
        minimize(lambda point: self._measure(point).item(), self.best, method="Nelder-Mead", options=options)
        self._go(self.best)


def _broken_gradient(step: int) -> ValueError:
    return ValueError(f"the embedding gave the leave-one-out loss a NaN or infinite gradient at step {step}")


def adam(
    coordinates: Coordinates,
    trainee: Trainee,
    draw: Callable[[], Tensor],
    held_out: Tensor,
    steps: int,
    learning_rate: float,
) -> None:
    """Adam on the batches that `draw` gives. It ends at the point that predicted `held_out` rows best."""
    layer, reference = trainee.layer, draw()
    assert layer.embedding is not None
    embedding, own = layer.embedding, list(layer.parameters(recurse=False))

    def held_out_loss() -> float:
        trainee.use(reference)
        with torch.no_grad(), evaluating(embedding):
            return trainee.held_out_loss(held_out).item()

    step = torch.zeros(sum(coordinates.sizes), dtype=torch.float32, device=layer.device)
    optimiser = torch.optim.Adam([step], learning_rate, betas=(0.9, 0.99))
    best, least, stale = Snapshot(embedding, *own), held_out_loss(), 0
    for done in progress("learning the embedding", range(1, steps + 1)):
        trainee.use(draw())
        loss = layer.leave_one_out_loss()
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
            best, least = Snapshot(embedding, *own), score
        if stale == PATIENCE // 2:
            optimiser.param_groups[0]["lr"] /= 2
        if stale == PATIENCE:
            break
    best.restore()
