"""Validation, test and prediction, against the whole support."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from lightning_tasks.data import Batch, Batches, KernelDataModule
from lightning_tasks.tasks.base import LayerModule
from torchkreg.distributed.ranks import ProcessRanks


class EvaluatedModule(LayerModule):
    """The layer embeds its support in chunks, once for each state of the weights, and a ridge solves then."""

    _scores: dict[str, Metric]

    # ---- What a task supplies

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss (m,) of each row of the layer's `outputs`."""
        return self.layer.errors(outputs, y)

    def _metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def _scored(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """What the metrics take."""
        raise NotImplementedError

    def _predictions(self, outputs: Tensor) -> Any:
        return outputs

    # ---- Lightning's hooks

    def _as_batch(self, batch: Any) -> Batch:
        """A `Batch` from what any `DataLoader` gives."""
        if isinstance(batch, Batch):
            return batch
        if self.trainer.world_size > 1:
            raise TypeError(
                "across ranks, a DataLoader's sampler repeats or reorders rows: "
                "pass its dataset to KernelDataModule instead"
            )
        source = tuple(batch[:2]) if isinstance(batch, list | tuple) else batch
        role = "predict" if self.trainer.predicting else "test"
        rows = KernelDataModule(test=source, predict=source).rows(role, self)
        (batch,) = Batches(self.encoded(rows), len(rows))
        return self.transfer_batch_to_device(batch, self.device, 0)

    def _start_scores(self) -> None:
        loss = MeanMetric(nan_strategy="disable").set_dtype(torch.float64)
        self._scores = {name: m.to(self.device) for name, m in {"loss": loss, **self._metrics()}.items()}

    def _score(self, batch: Any, batch_idx: int) -> None:
        batch = self._as_batch(batch)
        outputs, y = self.layer(batch.x)[: batch.rows], batch.y[: batch.rows]
        loss, *others = self._scores.values()
        if batch.rows:
            loss.update(self._losses(outputs, y), batch.weights[: batch.rows])
            for metric in others:
                metric.update(*self._scored(outputs, y))

    def _log_scores(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        with warnings.catch_warnings():
            # A rank may have no rows.
            warnings.filterwarnings("ignore", ".*was called before the ``update``")
            scores = {f"{stage}_{name}": metric.compute() for name, metric in self._scores.items()}
        del self._scores
        self.log_dict(scores, prog_bar=True, sync_dist=True)

    on_validation_epoch_start = on_test_epoch_start = _start_scores
    validation_step = test_step = _score
    on_validation_epoch_end = on_test_epoch_end = _log_scores

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        """The predictions for the rows of all ranks, in the input's order."""
        batch = self._as_batch(batch)
        outputs = self.layer(batch.x)
        outputs = ProcessRanks().gather(outputs) if self.trainer.world_size > 1 else outputs
        return self._predictions(outputs[: batch.total])
