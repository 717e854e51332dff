"""Training by leave-one-out against a sampled support."""

from contextlib import nullcontext
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lightning_tasks.arguments import plain
from lightning_tasks.data import Batch, KernelDataModule, Rows
from lightning_tasks.tasks.evaluation import EvaluatedModule
from lightning_tasks.tasks.optimisers import Descent
from torchkreg.core.checks import size
from torchkreg.core.data import Data
from torchkreg.core.modules import evaluating, trainable
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.saving import all_or_nothing
from torchkreg.learning import warm_start

RIDGE_SUPPORT_SIZE = 512  # A ridge's step costs the cube of this.
STARTING_ROWS = 4096  # The most that the starting bandwidth is tuned on.


class KernelTask(EvaluatedModule):
    """Trains a layer's embedding, with the bandwidth and penalty that were left None.

    Attributes:
        layer: The torchkreg layer. After `Trainer.fit` it is fitted, and needs no Lightning.
    """

    SUPPORT_SIZE: ClassVar[int] = 4096
    _rows: Rows

    def __init__(
        self,
        layer: KernelLayer,
        arguments: dict[str, Any],
        *,
        support_size: int | None = None,
        lr: float = 0.003,
        scale_lr: float = 0.03,
        weight_decay: float = 0.0,
        optimizer: Literal["adam", "sgd"] = "adam",
        schedule: Literal["constant", "cosine"] = "constant",
        shard: bool = False,
    ) -> None:
        """
        Args:
            layer: The layer to train.
            arguments: The subclass's own arguments, for the checkpoint.
            support_size: Rows drawn as each step's support: by default 4096, or 512 for a ridge.
            lr: The learning rate of the embedding.
            scale_lr: That of the logarithms of the bandwidth, the penalty and any `Scale`.
            weight_decay: The L2 penalty on the parameters that `lr` governs.
            optimizer: Adam, or SGD with momentum. Both are Riemannian for a `geoopt.ManifoldParameter`.
            schedule: "cosine" lowers both rates to 0 by the last step.
            shard: Under DDP, whether each rank stores only its part of the support.
        """
        super().__init__(layer, shard)
        self.support_size = size(support_size, "support_size", 2) or self.SUPPORT_SIZE
        self.descent = Descent(*plain([optimizer, lr, scale_lr, weight_decay, schedule]))
        settings = {"support_size": self.support_size, **vars(self.descent), "shard": self.shard}
        self.save_hyperparameters(plain(arguments | settings))

    @property
    def trains(self) -> bool:
        """Whether there is an embedding to train. If not, the layer's own `fit` finds the exact optimum."""
        return bool(trainable(self.layer.embedding))

    # ---- What a task may supply

    def _learn_targets(self, rows: Rows) -> None:
        """Note what the training `rows` say about the targets."""

    def _layer_targets(self, rows: Rows) -> Any:
        return rows.y

    def _starting_rows(self, rows: Rows) -> Tensor:
        return rows.sample(min(self.support_size, STARTING_ROWS), 0)

    def _loss_unit(self, rows: Rows) -> float:
        """What the loss is divided by before its gradient is taken."""
        return 1.0

    # ---- Starting

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        if not isinstance(getattr(self.trainer, "datamodule", None), KernelDataModule):
            raise TypeError(
                "training must know which rows are in a batch, to leave them out of the support: "
                "pass KernelDataModule(dataset) in place of a DataLoader"
            )
        # With nothing to train, the bandwidth stands in with a gradient of 0, since DDP,
        # `max_steps` and checkpointing all need an optimiser that steps.
        free = self.layer.free() if self.trains else ["bandwidth"]
        for name in self.layer.HYPERPARAMETERS:
            self.layer.get_parameter(f"log_{name}").requires_grad_(name in free)
        if any(not parameter.numel() for parameter in self.layer.parameters()):  # DDP must know their sizes.
            self._try_embedding(self.trainer.datamodule.rows("train", self))  # type: ignore[attr-defined]

    def _try_embedding(self, rows: Rows) -> None:
        with torch.no_grad(), evaluating(self.layer.embedding):
            self.layer.embed(rows.x[:2].to(self.device), name="x")

    def configure_optimizers(self) -> Any:
        return self.descent.configure(self.layer, lambda: self.trainer.estimated_stepping_batches)

    def on_fit_start(self) -> None:
        rows = self._rows = self.trainer.datamodule.rows("train", self)  # type: ignore[attr-defined]
        with all_or_nothing(self):
            self._start(rows)

    def _start(self, rows: Rows) -> None:
        layer = self.layer
        self._try_embedding(rows)  # Unsuitable rows must not replace the support.
        self._learn_targets(rows)
        self._unit = self._loss_unit(rows)
        if self.trains and not layer.is_fitted:
            self._store(rows[self._starting_rows(rows)])
            warm_start(layer)
        self._shard()
        self._counts = layer.ranks.split(len(rows))
        self._store(rows[layer.ranks.own(self._counts)])
        if not self.trains:
            layer.retune()
        self._follow_first_rank()
        self.facts.inputs, self.facts.targets = rows.inputs, rows.targets
        layer.columns = rows.inputs if rows.has_named_inputs else None

    def _store(self, rows: Rows) -> None:
        self.layer.take_in(rows.x, self._layer_targets(rows), rows.weights, rows.groups)

    # ---- Stepping

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        for name in list(self.facts.trained):
            with torch.no_grad():
                getattr(self.layer, name).fill_(self.facts.trained.pop(name))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        layer, trains = self.layer, self.trains
        with nullcontext() if trains else evaluating(layer.embedding), torch.set_grad_enabled(trains):
            # The rows were checked when they were read, so a GPU need not wait.
            outputs = layer.against(self._sampled_support(batch.seed), batch.x, batch.groups, validate=False)
        # DDP averages over the ranks, whose numbers of rows may differ.
        loss = (self._losses(outputs, batch.y) * batch.weights).sum() * self.trainer.world_size / batch.total
        by_epoch: dict[str, Any] = {"on_step": False, "on_epoch": True, "batch_size": batch.total}
        self.log("train_loss", loss, prog_bar=True, sync_dist=True, **by_epoch)
        return loss / self._unit if trains else loss + 0 * layer.log_bandwidth

    def _sampled_support(self, seed: int) -> Data:
        """The same sample on any number of ranks, or this rank's part of it."""
        ranks = self.layer.ranks
        # Enough rows that no rank goes without.
        rows, own = (
            self._rows.sample(max(self.support_size, 4 * (ranks.size > 1) * ranks.size), seed),
            ranks.own(self._counts),
        )
        rows = rows if ranks.size == 1 else rows[(own.start <= rows) & (rows < own.stop)] - own.start
        rows = (rows.pin_memory() if self.device.type == "cuda" else rows).to(self.device, non_blocking=True)
        parts: list[Any] = [None if t is None else t.index_select(0, rows) for t in self.layer.stored.tensors]
        support = Data(*parts)
        support.groups = rows + own.start if support.groups is None else support.groups
        return support

    # ---- Finishing

    def on_train_batch_end(self, *_: Any) -> None:
        trainer = self.trainer
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            self._finish()  # Now, so that the last validation and checkpoint are of the final model.

    def on_train_end(self) -> None:
        self._finish()

    def _finish(self) -> None:
        """Fit the layer to the whole support, for which a bandwidth that suits a sample is too wide."""
        layer, by_rule = self.layer, isinstance(self.hparams.get("penalty"), str)
        if not self.trains or self.facts.trained:
            return
        self._follow_first_rank()
        if len(self._rows) > self.support_size or by_rule:
            trained = {f"log_{name}": layer.log(name).item() for name in layer.free()}
            layer.retune()
            self._follow_first_rank()
            self.facts.trained = trained
        elif isinstance(layer, KernelRidge):
            layer.solve()

    def teardown(self, stage: str) -> None:
        vars(self).pop("_rows", None)
        super().teardown(stage)
