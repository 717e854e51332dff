"""The kernel ridge discriminant."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.data import Data
from torchkreg.core.labels import Labels, as_class_weight, as_labels
from torchkreg.core.modules import evaluating
from torchkreg.core.tracing import is_concrete
from torchkreg.estimators.embedded import Embedded
from torchkreg.layers.hyperparameters import Choice
from torchkreg.layers.ridge import KernelRidge
from torchkreg.tuning import calibration
from torchkreg.tuning.classes import predictable, without_evidence


class KernelRidgeDiscriminant(KernelRidge):
    """Kernel ridge on ±1 codes of the labels, after Hori.

    Calling it gives the surface: (..., m) for two classes, positive for the second, or (..., m, classes)
    with each class against the rest. A support that it is passed has labels (..., n) as its `y`.

    Args:
        embedding: The module e, from inputs (n, ...) to points (n, D).
        classes: Every label that may occur. By default those given to `fit`, or else to the call.
        class_weight: A factor for each label's rows, or "balanced" to give all classes equal weight.
        options: Those of `KernelRidge`, except `output`.

    Example:
        >>> model = KernelRidgeDiscriminant(beta=1, penalty=0.1).fit([0, 1, 4, 5], ["a", "a", "b", "b"])
        >>> model.predict([0.5, 4.5]).tolist()
        ['a', 'b']
    """

    SETTINGS: ClassVar[tuple[str, ...]] = (*KernelRidge.SETTINGS, "saved_labels")
    POOLS_TARGETS: ClassVar[bool] = True

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        classes: Any = None,
        class_weight: Mapping[Any, float] | str | None = None,
        **options: Any,
    ) -> None:
        if "output" in options:
            raise TypeError("a discriminant predicts labels, and takes no output manifold")
        super().__init__(embedding, **options)
        self.class_weight, self.declares_classes = class_weight, classes is not None
        self.labels = None if classes is None else Labels.of(classes, "classes")

    def _setting(self, name: str, value: Any) -> Any:
        return as_class_weight(value) if name == "class_weight" else super()._setting(name, value)

    @property
    def classes(self) -> Tensor | np.ndarray:
        """The labels (classes,) in increasing order, which is that of the columns of every result."""
        labels = self._known_labels()
        return labels.decode(torch.arange(len(labels), device=self.device))

    def encode(self, y: Any) -> Tensor:
        """Labels (..., n) as the ±1 targets that the surface fits, for `errors`."""
        labels = self._known_labels()
        return labels.signs(labels.encode(y, validate=self.validate and is_concrete())).to(self.device)

    def decide(self, surface: Tensor) -> Tensor:
        """The index among the `classes` that a surface favours."""
        return (surface > 0).long() if len(self._known_labels()) == 2 else surface.argmax(-1)

    def decision_function(self, query: Any) -> Tensor:
        """The surface at `query`, with no graph, in bounded memory."""
        return self.outputs(query)

    def predict(self, query: Any) -> Tensor | np.ndarray:
        """Labels (...) at `query` (..., *input shape): a tensor, or an array of strings."""
        surface = self.decision_function(query)
        return self._known_labels().decode(self.decide(surface))

    def predict_proba(self, query: Any) -> Tensor:
        """Probabilities (..., classes), calibrated on leave-one-out scores. The largest is `predict`'s."""
        return self.probabilities(self.decision_function(query))

    def probabilities(self, surface: Tensor) -> Tensor:
        """Calibrated probabilities (..., classes) from a surface, such as `leave_one_out()`."""
        shares = calibration.probabilities(self._columns(surface), self._slopes()).to(surface.dtype)
        # Rounding must not tie the favoured class with an earlier one.
        favoured, most = self.decide(surface)[..., None], shares.detach().amax(-1, keepdim=True)
        tied = shares.argmax(-1, keepdim=True) != favoured
        return shares.scatter_add(-1, favoured, tied * 2 * torch.finfo(shares.dtype).eps * most)

    def _columns(self, surface: Tensor) -> Tensor:
        return surface[..., None] if len(self._known_labels()) == 2 else surface

    def _slopes(self) -> list[float]:
        def calibrate() -> list[float]:
            if self.solved.get("problem") == key and "calibration" in self.solved:
                return self.solved["calibration"]
            with evaluating(self.embedding):
                pilot = self._pilot(self.embedded(distinct=True))
            scores, indices = pilot.data.targets, self.decide(pilot.data.targets)
            if (rows := predictable(indices, pilot.support.groups)).any():
                scores = self.estimator(trial=True).left_out(pilot, self.logs())
            else:  # The training rows, fitted exactly, are all that there is to go by.
                rows = ~rows
            return self.ranks.objects(
                calibration.calibrate(self._columns(scores)[rows], indices[rows], pilot.weights[rows])
            )[0]

        key = self._current()[0]
        return self._cache.get("calibration", calibrate, (key, self.present()))

    def _known_labels(self) -> Labels:
        if self.labels is None:
            raise RuntimeError("the classes are not known yet: pass classes=..., or call fit(x, y)")
        return self.labels

    def take_in(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        y = as_labels(y, weights=sample_weight)
        y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
        if y.ndim != 1:
            raise ValueError(f"y must hold one label for each row; got shape {tuple(y.shape)}")
        found = Labels.of(y, ranks=self.ranks)
        self.labels = self.labels if self.declares_classes else found
        self.solved = {}  # The groups, which the coefficients ignore, change the calibration.
        super().take_in(x, *self._coded(self._known_labels(), y, sample_weight, True), groups)

    def _as_passed(self, x: Any, y: Any, weights: Any, batch_dims: int | None, validate: bool) -> Data:
        y, labels = as_labels(y, validate=validate, weights=weights), self.labels
        may_differ = validate and not self.declares_classes
        if labels is None or (
            may_differ and self.ranks.any(bool((labels.encode(y, validate=False) < 0).any()))
        ):
            labels = Labels.of(y, ranks=self.ranks)  # An episode with classes of its own.
        batch_dims = y.ndim - 1 if batch_dims is None else batch_dims
        return super()._as_passed(x, *self._coded(labels, y, weights, validate), batch_dims, validate)

    def _coded(self, labels: Labels, y: Any, weights: Any, validate: bool) -> tuple[Tensor, Any]:
        """The ±1 targets, and the sample weights times the class weights."""
        indices = labels.encode(y, validate=validate)
        if self.class_weight is not None:
            weights = labels.weights(
                indices, checks.as_weights(weights, indices.shape, validate), self.class_weight, self.ranks
            )
        return labels.signs(indices), weights

    def _search(self, distinct: Embedded, given: dict[str, float], scored: Tensor | None = None) -> Choice:
        pilot = self._pilot(distinct)
        scored = predictable(self.decide(pilot.data.targets), pilot.support.groups)
        if not scored.any():
            logs = dict(zip(self.HYPERPARAMETERS, map(math.log, without_evidence(pilot)), strict=True))
            if "penalty" in given or self.rules.get("penalty") != "hori":
                return Choice(logs | given)
            given = {"bandwidth": logs["bandwidth"]} | given
        return super()._search(distinct, given, None if scored.all() else scored)

    def adopt(self, choice: Choice) -> None:
        super().adopt(choice)
        if self.free():  # It adds little to a search, but would treble a plain fit.
            self.solved = self.solved | {"calibration": self._slopes()}

    @property
    def saved_labels(self) -> dict[str, Any] | None:
        return None if self.labels is None else {"classes": self.labels.classes, "dtype": self.labels.dtype}

    @saved_labels.setter
    def saved_labels(self, saved: dict[str, Any] | None) -> None:
        self.labels = None if saved is None else Labels(tuple(saved["classes"]), saved["dtype"])
