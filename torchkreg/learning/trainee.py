"""Hyperparameters in training, apart from the model's own."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchkreg.core.data import Data
from torchkreg.core.modules import evaluating
from torchkreg.embeddings.base import is_repeatable
from torchkreg.estimators.embedded import Embedded
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.hyperparameters import Choice
from torchkreg.learning.parameters import standardise, uneven_columns
from torchkreg.tuning.bandwidths import spread


class Trainee:
    """A `model`'s embedding and method, on some distinct rows of `data`, with `logs` of its own.

    Those that are neither `given` nor follow a rule are trained.
    """

    def __init__(
        self, model: KernelLayer, data: Data, given: dict[str, float], start: dict[str, Tensor]
    ) -> None:
        self.model, self.data, self.given, self.estimator = model, data, given, model.estimator(trial=True)
        self.free = [name for name in start if name in model.free() or name not in given | model.rules]
        self.logs = {
            name: log.detach().clone().requires_grad_(name in self.free) for name, log in start.items()
        }

    def embedded(self) -> Embedded:
        data = self.data
        groups = torch.arange(len(data), device=data.inputs.device) if data.groups is None else data.groups
        return self.model.embed_data(
            data, groups, self.estimator.validate, cached=not torch.is_grad_enabled()
        )

    def errors(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The leave-one-out errors of some `rows`, scaled so that their mean is the weighted one."""
        embedded = self.embedded()
        errors = embedded.errors(self.estimator.left_out(embedded, self.logs, rows), rows)
        return _weighted(errors, None if self.data.weights is None else self.data.weights[rows])

    def held_out_loss(self, other: Data) -> Tensor:
        embedded = self.embedded()
        points = self.model.embed(other.inputs).to(embedded.support.points.dtype)
        errors = self.model.errors(self.estimator.predict(embedded, self.logs, points, None), other.targets)
        return _weighted(errors, other.weights).mean()

    @torch.no_grad()
    def tune(self, **given: float) -> Choice:
        with evaluating(self.model.embedding):
            choice = self.model.choose(self.embedded(), self.given | given)
        for name, value in choice.logs.items():
            self.logs[name].fill_(value)
        self.estimator = replace(self.estimator, kernel=choice.kernel or self.estimator.kernel)  # type: ignore[type-var]
        return choice

    def choice(self) -> Choice:
        return Choice({name: log.item() for name, log in self.logs.items()}, kernel=self.estimator.kernel)

    @torch.no_grad()
    def spread(self, training: bool = False) -> float:
        with evaluating(None if training else self.model.embedding):
            return spread(self.model.embed(self.data.inputs, name="x"))

    def is_flat(self) -> bool:
        """Whether the bandwidth was tuned past the points' spread.

        The fit is then nearly a constant or a low polynomial, and no gradient points to finer structure.
        """
        return "bandwidth" in self.free and self.logs["bandwidth"].item() > math.log(self.spread())

    def tune_for_descent(self) -> None:
        """`tune`, but to no bandwidth that `is_flat`."""
        self.tune()
        if self.is_flat():
            self.tune(bandwidth=math.log(self.spread() / 2))  # A penalty must suit the new bandwidth.

    @torch.no_grad()
    def follow_training_mode(self) -> None:
        """Batch statistics can give points quite another size than the one the bandwidth was tuned to."""
        if "bandwidth" in self.free and not is_repeatable(self.model.embedding):
            evaluated = self.spread()
            self.logs["bandwidth"] += math.log(self.spread(training=True) / evaluated)


def _weighted(errors: Tensor, weights: Tensor | None) -> Tensor:
    return errors if weights is None else errors * weights / weights.mean()


def warm_start(layer: KernelLayer) -> None:
    """Make a `layer` that holds a support ready to train: even out its columns' units, and tune it."""
    start: dict[str, Tensor] = {name: layer.get_parameter(f"log_{name}") for name in layer.HYPERPARAMETERS}
    trainee = Trainee(layer, layer.distinct(), layer.given(), start)
    if layer.embedding is not None:
        standardise(uneven_columns(layer.embedding, trainee.data.inputs))
    trainee.tune_for_descent()
    trainee.follow_training_mode()
    layer.take(trainee.choice())
