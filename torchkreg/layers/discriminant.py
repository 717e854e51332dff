"""The kernel ridge discriminant."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.labels import Labels, as_labels
from torchkreg.embeddings.base import evaluating
from torchkreg.layers.ridge import KernelRidge
from torchkreg.tuning import calibration


class KernelRidgeDiscriminant(KernelRidge):
    """Kernel ridge on ±1 codes of the labels, after Hori.

    Calling it gives the surface: (..., m) for two classes, positive for the second, or (..., m, classes)
    with each class against the rest.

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
        if isinstance(class_weight, Mapping):
            class_weight = {
                k: checks.positive_number(v, f"class_weight[{k!r}]") for k, v in class_weight.items()
            }
        elif class_weight not in (None, "balanced"):
            raise ValueError(
                f"class_weight must be None, 'balanced' or a dict by label; got {class_weight!r}"
            )
        self.class_weight, self.declares_classes = class_weight, classes is not None
        self.labels = None if classes is None else Labels.of(classes, "classes")

    @property
    def classes(self) -> Tensor | np.ndarray:
        """The labels (classes,) in increasing order, which is that of the columns of every result."""
        labels = self._known_labels()
        return labels.decode(torch.arange(len(labels), device=self.device))

    @property
    def support_classes(self) -> Tensor:
        """Each stored row's index (n,) among the `classes`."""
        return self.decide(self.support_targets)

    def forward(
        self, query: Any, x: Any = None, y: Any = None, *, sample_weight: Any = None, **groups: Any
    ) -> Tensor:
        """The differentiable surface at `query`. With `x` and labels `y` (..., n), they are the support."""
        if x is None or y is None:
            return super().forward(query, x, y, sample_weight=sample_weight, **groups)
        y, labels = as_labels(y, validate=self._checks_values), self.labels
        may_differ = self._checks_values and not self.declares_classes
        if labels is None or (may_differ and (labels.encode(y, validate=False) < 0).any()):
            labels = Labels.of(y)  # An episode with classes of its own.
        codes, sample_weight = self._coded(labels, y, sample_weight)
        return self._on_passed(query, x, codes, y.ndim, sample_weight, **groups)

    def encode(self, y: Any) -> Tensor:
        """Labels (..., n) as the ±1 targets that the surface fits, for `errors`."""
        labels = self._known_labels()
        return _codes(labels.encode(y, validate=self._checks_values), len(labels)).to(self.device)

    def decide(self, surface: Tensor) -> Tensor:
        """The index among the `classes` that a surface favours."""
        return (surface > 0).long() if len(self._known_labels()) == 2 else surface.argmax(-1)

    def decision_function(self, query: Any) -> Tensor:
        """The surface at `query`, with no graph, in bounded memory."""
        return super().predict(query)

    def predict(self, query: Any) -> Tensor | np.ndarray:
        """Labels (...) at `query` (..., *input shape): a tensor, or an array of strings."""
        surface = self.decision_function(query)
        return self._known_labels().decode(self.decide(surface))

    def predict_proba(self, query: Any) -> Tensor:
        """Probabilities (..., classes), calibrated on leave-one-out scores. The largest is `predict`'s."""
        return self.probabilities(self.decision_function(query))

    def probabilities(self, surface: Tensor) -> Tensor:
        """Calibrated probabilities (..., classes) from a surface, such as `leave_one_out()`."""
        return calibration.probabilities(self._columns(surface), self._slopes()).to(surface.dtype)

    def _columns(self, surface: Tensor) -> Tensor:
        return surface[..., None] if len(self._known_labels()) == 2 else surface

    def _slopes(self) -> list[float]:
        """Kept beside the coefficients' report, so that they are saved with them and go stale with them."""
        if "calibration" not in self.solve().solved:
            with torch.no_grad(), evaluating(self.embedding):
                scores, weights = self._columns(self.leave_one_out()), self.support_weights
                weights = torch.ones_like(scores[:, 0]) if weights is None else weights
                slopes = calibration.calibrate(scores, self.support_classes, weights)
            self.solved = {**self.solved, "calibration": slopes}
        return self.solved["calibration"]

    def _known_labels(self) -> Labels:
        if self.labels is None:
            raise RuntimeError("the classes are not known yet: pass classes=..., or call fit(x, y)")
        return self.labels

    def _store(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        y = as_labels(y)
        y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
        if y.ndim != 1:
            raise ValueError(f"y must hold one label for each row; got shape {tuple(y.shape)}")
        found = Labels.of(y)
        self.labels = self.labels if self.declares_classes else found
        self.solved = {}  # The groups, which the coefficients ignore, change the calibration.
        super()._store(x, *self._coded(self._known_labels(), y, sample_weight), groups)

    def _tune(self) -> None:
        super()._tune()
        if self.tunes_penalty or (self.tunes_bandwidth and self.bandwidth_rule is None):
            self._slopes()  # It adds little to a search, but would treble a plain fit.

    def _coded(self, labels: Labels, y: Any, sample_weight: Any) -> tuple[Tensor, Tensor | None]:
        """The ±1 targets, and the sample weights times the class weights."""
        indices = labels.encode(y, validate=self._checks_values)
        codes = _codes(indices, len(labels))
        if self.class_weight is None:
            return codes, sample_weight
        weights = self._as_weights(sample_weight, indices.shape, indices.device)
        weights = torch.ones_like(indices, dtype=torch.float64) if weights is None else weights.double()
        if isinstance(self.class_weight, Mapping):
            if unknown := [label for label in self.class_weight if label not in labels.classes]:
                raise ValueError(f"class_weight names {unknown}, but the classes are {list(labels.classes)}")
            factors = [self.class_weight.get(label, 1.0) for label in labels.classes]
            table = torch.tensor(factors, dtype=torch.float64, device="cpu").to(
                indices.device, non_blocking=True
            )
            return codes, weights * table[indices]
        indices = indices.clamp_min(0)
        totals = weights.new_zeros(*indices.shape[:-1], len(labels)).scatter_add(-1, indices, weights)
        share = totals.sum(-1, keepdim=True) / (totals > 0).sum(-1, keepdim=True)
        return codes, weights * share / totals.masked_fill(totals == 0, 1).gather(-1, indices)

    @property
    def saved_labels(self) -> dict[str, Any] | None:
        return None if self.labels is None else {"classes": self.labels.classes, "dtype": self.labels.dtype}

    @saved_labels.setter
    def saved_labels(self, saved: dict[str, Any] | None) -> None:
        self.labels = None if saved is None else Labels(tuple(saved["classes"]), saved["dtype"])


def _codes(indices: Tensor, classes: int) -> Tensor:
    """Float32, which leaves the precision to the inputs. An unknown label gives NaN."""
    if classes == 2:
        return (2.0 * indices - 1).float().masked_fill(indices < 0, torch.nan)
    own = indices[..., None] == torch.arange(classes, device=indices.device)
    return (2 * own.float() - 1).masked_fill(indices[..., None] < 0, torch.nan)
