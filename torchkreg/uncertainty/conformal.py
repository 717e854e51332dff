"""Prediction regions around a fitted layer."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkreg.core.cache import Cache
from torchkreg.core.data import Data
from torchkreg.core.modules import evaluating, trainable
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.learning.learn import FEW_PARAMETERS, ROWS_PER_PARAMETER
from torchkreg.learning.relearning import can_start_afresh, relearned
from torchkreg.uncertainty.nearness import Nearness, as_predicting
from torchkreg.uncertainty.quantile import RankedScores
from torchkreg.uncertainty.scale import ErrorScale


class Interval(NamedTuple):
    """`prediction`, `lower` and `upper`, each (..., *target shape)."""

    prediction: Tensor
    lower: Tensor
    upper: Tensor


class Ball(NamedTuple):
    """The targets within `radius` (...) of `centre` (..., *target shape), which is the prediction."""

    centre: Tensor
    radius: Tensor


class Conformal:
    """Regions that hold a new target with a given probability, for a fitted smoother, ridge or discriminant.

    They are calibrated on the model's leave-one-out errors, so no data is held back. That happens on first
    use, and again whenever the model has changed. Sample weights count in the coverage. If the model was
    fitted with groups, the coverage is for a row of a new group. A `Table` that was learned from few rows
    for each parameter is learned again without each fifth of them, which costs up to five fits.

    Args:
        model: The fitted layer, which is not copied.
        validation: Inputs (k, ...) and targets (k, ...) that the model has not seen, to calibrate on.
            A network that was trained on the support needs them, since it has seen the left-out targets.

    Example:
        >>> from torchkreg import ExtrinsicSmoother
        >>> x = torch.linspace(0, 6, 200)
        >>> model = ExtrinsicSmoother().fit(x, x.sin() + 0.1 * torch.randn(200))
        >>> prediction, lower, upper = Conformal(model).interval([1.0, 2.0], coverage=0.9)
    """

    def __init__(self, model: KernelLayer, validation: tuple[Any, Any] | None = None) -> None:
        require_layer(model, whole=True)
        self.model, self._cache = model, Cache()
        self.validation: Any = None
        if validation is None and _is_flattered(model) and not can_start_afresh(model.embedding):
            raise ValueError(
                f"the embedding has {_count(model)} trainable parameters. If it was trained on these rows, "
                "their leave-one-out errors are too small: pass validation=(x, y). If it never saw them, say "
                "so with model.embedding.requires_grad_(False)"
            )
        if validation is not None:
            model.held_out(validation)
            self.validation = deepcopy([p.detach() if isinstance(p, Tensor) else p for p in validation])

    @torch.no_grad()
    def interval(self, query: Any, coverage: float = 0.9) -> Interval:
        """An interval for each number in the target at `query` (..., *input shape), each at `coverage`."""
        if self.model.output is not None:
            raise ValueError("targets on a manifold have no lower and upper ends: use ball(query)")
        prediction, radii = self._radii("interval", _differences, query, coverage)
        radii = radii.view(prediction.shape)
        return Interval(prediction, prediction - radii, prediction + radii)

    @torch.no_grad()
    def ball(self, query: Any, coverage: float = 0.9) -> Ball:
        """A ball for the whole target at `query` (..., *input shape): geodesic, if there is an `output`."""
        centre, radii = self._radii("ball", self._distances, query, coverage)
        return Ball(centre, radii[..., 0])

    @torch.no_grad()
    def classes(self, query: Any, coverage: float = 0.9) -> Tensor:
        """Which classes (..., classes) are plausible at `query` (..., *input shape), as booleans.

        The columns are the discriminant's `classes`, or those of the one-hot targets of another layer.
        A set always has the likeliest class, and has them all for a query far from the data.
        """
        nearness, scores = self._calibration("classes", self._calibrate_classes)
        limit, (points, shape) = scores.limit(coverage), self.model.query_points(query)
        probabilities = getattr(self.model, "predict_proba", self.model.predict)(query)
        likeliest = probabilities == probabilities.amax(-1, keepdim=True)
        far = nearness.is_far(points, self.model.bandwidth.item()).view(*shape, 1)
        return (-probabilities.double() <= limit) | likeliest | far

    def _radii(
        self, kind: str, measure: Callable[[Tensor, Tensor], Tensor], query: Any, coverage: float
    ) -> tuple[Tensor, Tensor]:
        if isinstance(self.model, KernelRidgeDiscriminant):
            raise ValueError(f"a discriminant predicts labels, which have no {kind}: use classes(query)")
        scale, scores = self._calibration(kind, lambda nearness: self._calibrate(nearness, measure))
        limit, (points, shape) = scores.limit(coverage), self.model.query_points(query)
        prediction = self.model.predict(query)
        return prediction, (limit * scale(points)).to(prediction.dtype).view(*shape, len(limit))

    def _distances(self, a: Tensor, b: Tensor) -> Tensor:
        return self.model.errors(a, b).sqrt()[:, None]

    def _left_out(self) -> tuple[Data, Tensor]:
        """The model's distinct rows, and their leave-one-out predictions."""
        model, distinct = self.model, as_predicting(self.model, distinct=True)
        return distinct.data, model.estimator().left_out(distinct, model.logs())

    @property
    def _relearns(self) -> bool:
        return (
            self.validation is None and _is_flattered(self.model) and can_start_afresh(self.model.embedding)
        )

    def _relearned(self) -> tuple[Tensor, Tensor]:
        return self._calibration("relearned", lambda _: relearned(self.model))

    def _calibrate(
        self, nearness: Nearness, measure: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[ErrorScale, RankedScores]:
        data, predictions = self._left_out()
        targets, sizes = data.targets, measure(predictions, data.targets)
        scale = ErrorScale(nearness, sizes, lambda rows, others: measure(targets[rows], targets[others]))
        if self._relearns:
            rows, predictions = self._relearned()
            return scale, self._ranked(measure(predictions, targets[rows]) / scale.left_out[rows], data[rows])
        if self.validation is None:
            return scale, self._ranked(sizes / scale.left_out, data)
        data = self.model.held_out(self.validation)
        sizes = measure(self.model.outputs(data.inputs), data.targets)
        return scale, self._ranked(sizes / scale(self.model.query_points(data.inputs)[0]), data)

    def _calibrate_classes(self, nearness: Nearness) -> tuple[Nearness, RankedScores]:
        model = self.model
        if self._relearns:
            rows, outputs = self._relearned()
            data = model.distinct()[rows]
        elif self.validation is None:
            data, outputs = self._left_out()
        else:
            data = model.held_out(self.validation)
            outputs = model.outputs(data.inputs)
        targets = data.targets
        if isinstance(model, KernelRidgeDiscriminant):
            probabilities, labels = model.probabilities(outputs), model.decide(targets)
        elif targets.ndim == 2 and (targets.sum(1) == 1).all() and ((targets == 0) | (targets == 1)).all():
            probabilities, labels = outputs, targets.long().argmax(1)
        else:
            raise ValueError("class sets need a discriminant, or one-hot targets of shape (n, classes)")
        return nearness, self._ranked(-probabilities.double().gather(1, labels[:, None]), data)

    def _ranked(self, scores: Tensor, data: Data) -> RankedScores:
        weights = torch.ones_like(scores[:, 0]) if data.weights is None else data.weights.double()
        groups = data.places() if data.groups is None else data.groups
        return RankedScores(scores, weights, groups, tuned=self.validation is None)

    def _calibration(self, kind: str, calibrate: Callable[[Nearness], Any]) -> Any:
        """What `calibrate` gives for the model as it is now."""
        model, nearness = self.model, Nearness.of(self.model)
        key = nearness, model.estimator(), [log.item() for log in model.logs().values()]
        with evaluating(model.embedding):
            return self._cache.get(kind, lambda: calibrate(nearness), key)


def _count(model: KernelLayer) -> int:
    return sum(parameter.numel() for parameter in trainable(model.embedding))


def _is_flattered(model: KernelLayer) -> bool:
    """Whether training the embedding on the support could have flattered its leave-one-out errors."""
    count = _count(model)
    trained = any(parameter.any() for parameter in trainable(model.embedding))
    return trained and count > FEW_PARAMETERS and count * ROWS_PER_PARAMETER > len(model.distinct())


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() - b.double()).abs().reshape(len(a), -1)
