"""Data under an embedding, which is what every estimator and search takes."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.data import Data
from torchkreg.core.kernels import Kernel
from torchkreg.core.tracing import without_autocast
from torchkreg.manifolds import OutputSpace, frechet_mean
from torchkreg.reduction import Support

Logs = dict[str, Tensor]  # The logarithm of each hyperparameter, by its name.


def squared_errors(output: OutputSpace | None, predictions: Tensor, targets: Tensor) -> Tensor:
    """The float64 (..., n) of `predictions` (..., n, ...) for `targets` (n, ...), geodesic on an `output`."""
    predictions, targets = predictions.double(), targets.double()
    if targets.ndim == 1:
        predictions, targets = predictions.unsqueeze(-1), targets.unsqueeze(-1)
    if output is not None:
        return output.squared_distance(predictions, targets)
    return (predictions - targets).square_().flatten(1 - targets.ndim).sum(-1)


def geodesic_r2(output: OutputSpace, error: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """1 − the summed squared `error`, over that of the Fréchet mean of `targets` (n, *point shape)."""
    if (targets == targets[0]).all():
        return (error == 0).double()
    mean = frechet_mean(output.manifold, targets, weights, warn=False)  # Any of several gives the same sum.
    squares = output.squared_distance(mean, targets)
    return 1 - error / (squares.sum() if weights is None else squares @ weights)


@dataclass(eq=False)
class Embedded:
    """Some `data`, and the `support` that they make: their inputs as points, and their targets as values."""

    data: Data
    support: Support
    output: OutputSpace | None

    @classmethod
    def of(
        cls, data: Data, points: Tensor, output: OutputSpace | None, groups: Tensor | None, **options: Any
    ) -> Self:
        """From the `points` of the data's inputs. The `groups` and `options` are those of the support."""
        dtype = checks.precision(points, data.targets)
        values = checks.cast(data.targets, dtype)
        values = values.unsqueeze(-1) if values.ndim == data.leading else values
        values = values.flatten(data.leading) if output is None else output.embed(values)
        return cls(data, Support(checks.cast(points, dtype), values, data.weights, groups, **options), output)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> torch.Size:
        """That of one target."""
        return self.data.targets.shape[self.data.leading :]

    @property
    def weights(self) -> Tensor:
        """The rows' weights (n,), in float64."""
        weights = self.data.weights
        return (
            self.support.points.new_ones(len(self), dtype=torch.float64)
            if weights is None
            else weights.double()
        )

    def targets_of(self, values: Tensor, warn: bool) -> Tensor:
        """The targets that combinations (..., m, C) of the support's values stand for."""
        shape = self.shape
        if self.output is not None:
            points = self.output.project(values, shape or (1,), warn=warn)
            return points if shape else points.squeeze(-1)
        return values if len(shape) == 1 else values.unflatten(-1, shape) if shape else values.squeeze(-1)

    def errors(self, predictions: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The `squared_errors` of predictions for some `rows`."""
        return squared_errors(self.output, predictions, self.data.targets[rows])

    def sample(self, most: int) -> Self:
        """The same `most` rows of all ranks on every rank, without a graph."""
        support, data = self.support, self.data
        if support.ranks.size == 1 and len(self) <= most:
            return self
        with torch.no_grad(), without_autocast(support.points.device):
            taken = Data(
                *support.ranks.sample(most, support.points, data.targets, data.weights, support.groups)
            )
            return self.of(taken, taken.inputs, self.output, taken.groups, loop=support.loop, cached=True)


class Estimator(Protocol):
    """A method and its settings.

    Attributes:
        validate: Whether it may read values to check them, which makes a GPU wait.
        trial: Whether it serves a search. It then gives no warnings, and need only rank the candidates.
    """

    kernel: Kernel
    validate: bool
    trial: bool

    def predict(self, embedded: Embedded, logs: Logs, query: Tensor, query_groups: Tensor | None) -> Tensor:
        """Targets (..., m, ...) at points (..., m, D), each without the rows of its own group."""

    def left_out(self, embedded: Embedded, logs: Logs, rows: Tensor | slice = slice(None)) -> Tensor:
        """The prediction for each of some `rows` from those of other groups."""
