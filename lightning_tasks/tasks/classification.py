"""Tasks whose targets are class labels."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import nll_loss, one_hot
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from lightning_tasks.arguments import EmbeddingLike, built
from lightning_tasks.data import Rows
from lightning_tasks.tasks.task import RIDGE_SUPPORT_SIZE, KernelTask
from torchkreg.core.labels import Labels, as_class_weight, require_classes
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.layers.smoother import ExtrinsicSmoother

LEAST_PROBABILITY = 1e-6  # Keeps the loss finite for a row whose class is not in the support.


class Classified(NamedTuple):
    """`labels` (m,) as the data gave them, and `probabilities` (m, classes) in the order of `classes`."""

    labels: Tensor | np.ndarray
    probabilities: Tensor


class ClassificationTask(KernelTask):
    """Labels are numbers, booleans or strings. Beside its loss, it logs `accuracy`."""

    classifies: ClassVar[bool] = True

    @property
    def labels(self) -> Labels:
        if self.facts.labels is None:
            raise RuntimeError("the classes are not known until the task is trained")
        return Labels(tuple(self.facts.labels["classes"]), self.facts.labels["dtype"])

    @property
    def classes(self) -> list[Any]:
        """The labels of the training rows, in increasing order."""
        return list(self.labels.classes)

    def encoded(self, rows: Rows) -> Rows:
        if rows.y is None:
            return rows
        labels = self.labels
        indices = labels.encode(rows.y, validate=False)
        if (indices < 0).all():  # A file's text may spell the numbers that the task was trained on.
            spelled = {str(label): index for index, label in enumerate(labels.classes)}
            indices = torch.tensor([spelled.get(str(label), -1) for label in rows.y.tolist()])
        if unknown := list(dict.fromkeys(rows.y[(indices < 0).numpy()].tolist())):
            warnings.warn(
                f"no training row has the labels {unknown[:10]}, so they count as errors", stacklevel=2
            )
        return replace(rows, y=indices)

    def _learn_targets(self, rows: Rows) -> None:
        labels = Labels.of(rows.y, "the training data")
        require_classes(len(labels), len(rows), "For numbers, use SmootherTask or RidgeTask")
        self.facts.labels = {"classes": list(labels.classes), "dtype": labels.dtype}

    def _starting_rows(self, rows: Rows) -> Tensor:
        first_of_each = np.unique(self.labels.encode(rows.y).numpy(), return_index=True)[1]
        return torch.cat([super()._starting_rows(rows), torch.from_numpy(first_of_each)]).unique()

    def _decide(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def _metrics(self) -> dict[str, Metric]:
        return {"accuracy": MulticlassAccuracy(len(self.labels) + 1, average="micro")}

    def _scored(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._decide(outputs) + 1, y + 1  # Class 0 stands for the unknown labels.


class SmootherClassifierTask(ClassificationTask):
    """Class probabilities by an `ExtrinsicSmoother` of one-hot targets, trained on their log loss."""

    def __init__(
        self,
        embedding: EmbeddingLike = None,
        *,
        bandwidth: float | None = None,
        kernel: str = "gaussian",
        **training: Any,
    ) -> None:
        """
        Args:
            embedding: A module, the name or description of one, or a list of those to run in turn.
            bandwidth: A number stays fixed. None is trained.
            kernel: The kernel's name.
            training: The arguments of `KernelTask`.
        """
        arguments = {"embedding": embedding, "bandwidth": bandwidth, "kernel": kernel}
        super().__init__(ExtrinsicSmoother(**built(**arguments)), arguments, **training)

    def predict(self, x: Any) -> Tensor | np.ndarray:
        return self._predictions(self.layer.predict(x)).labels

    def _layer_targets(self, rows: Rows) -> Tensor:
        return one_hot(self.labels.encode(rows.y), len(self.labels)).float()

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        losses = nll_loss((outputs + LEAST_PROBABILITY).log(), y.clamp_min(0), reduction="none")
        return losses.masked_fill(y < 0, -np.log(LEAST_PROBABILITY))

    def _predictions(self, outputs: Tensor) -> Classified:
        return Classified(self.labels.decode(self._decide(outputs)), outputs)


class DiscriminantTask(ClassificationTask):
    """A `KernelRidgeDiscriminant`, trained on the squared error of its surface."""

    SUPPORT_SIZE: ClassVar[int] = RIDGE_SUPPORT_SIZE
    layer: KernelRidgeDiscriminant

    def __init__(
        self,
        embedding: EmbeddingLike = None,
        *,
        bandwidth: float | None = None,
        beta: float | None = None,
        penalty: float | Literal["gcv", "hori"] | None = None,
        kernel: str | None = None,
        intercept: bool = True,
        class_weight: Literal["balanced"] | dict | None = None,
        solver: str | None = None,
        limits: dict | None = None,
        **training: Any,
    ) -> None:
        """
        Args:
            embedding: A module, the name or description of one, or a list of those to run in turn.
            bandwidth: A number stays fixed. None is trained.
            beta: Another way to fix the Gaussian's bandwidth, as exp(−β d²).
            penalty: A number stays fixed. None is trained. A rule chooses it once training ends.
            kernel: The kernel's name. None is the Gaussian, unless the bandwidth is chosen too.
            intercept: Whether to fit a constant, which is not penalised.
            class_weight: A factor for each label's rows, or "balanced".
            solver: That for the whole support: "exact", "low_rank", "cg", "nystrom" or "averaged".
            limits: The solver's `tolerance`, `max_rank` and `max_iterations`.
            training: The arguments of `KernelTask`.
        """
        arguments = {
            **{"embedding": embedding, "bandwidth": bandwidth, "beta": beta, "penalty": penalty},
            **{"kernel": kernel, "intercept": intercept, "solver": solver},
        }
        class_weight = as_class_weight(class_weight)  # type: ignore[assignment]
        layer = KernelRidgeDiscriminant(**built(**arguments), **limits or {})
        super().__init__(layer, {**arguments, "class_weight": class_weight, "limits": limits}, **training)

    def weighted(self, rows: Rows) -> Rows:
        """Class weights become row weights, so that samples and shards all weigh a class alike."""
        if (class_weight := self.hparams["class_weight"]) is None:
            return rows
        labels = Labels.of(rows.y, "the training data")
        if isinstance(class_weight, dict) and labels.dtype == "str":
            class_weight = {str(label): factor for label, factor in class_weight.items()}
        return replace(rows, weights=labels.weights(labels.encode(rows.y), rows.weights, class_weight))

    def _decide(self, outputs: Tensor) -> Tensor:
        return self.layer.decide(outputs)

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.layer.errors(outputs, self.labels.signs(y).nan_to_num(-1))

    def _predictions(self, outputs: Tensor) -> Classified:
        return Classified(self.labels.decode(self._decide(outputs)), self.layer.probabilities(outputs))
