"""A layer as a Lightning module: what it knows of its data, and its life across ranks and checkpoints."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from lightning_tasks.data import Rows
from torchkreg import distributed
from torchkreg.distributed.ranks import ProcessRanks
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.saving import StoredModule, all_or_nothing


class Facts(StoredModule):
    """What a task knows beside its layer. Being in the state dict, it also returns from spawned processes.

    Attributes:
        inputs: The names of the input columns, if they had any.
        targets: The same for the targets.
        labels: A classifier's `classes` and their `dtype`.
        trained: Parameters as descent left them, where they were then tuned to the whole support.
    """

    SETTINGS: ClassVar[tuple[str, ...]] = ("inputs", "targets", "labels", "trained")

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[str] | None = None
        self.targets: list[str] | None = None
        self.labels: dict[str, Any] | None = None
        self.trained: dict[str, float] = {}


class LayerModule(LightningModule):
    """Holds the `layer`. With `shard`, its support is sharded while a trainer runs, and whole otherwise."""

    classifies: ClassVar[bool] = False

    def __init__(self, layer: KernelLayer, shard: bool) -> None:
        super().__init__()
        self.layer, self.facts, self.shard = layer, Facts(), bool(shard)
        # DDP would send the whole support from the first rank at every step.
        fixed = [name for name, _ in self.named_buffers() if not name.startswith("layer.embedding.")]
        self._ddp_params_and_buffers_to_ignore = fixed + [f"layer.{name}" for name in layer.FITTED]
        self._running = False

    def forward(self, x: Any) -> Tensor:
        """The layer's differentiable outputs (m, ...) at inputs (m, ...), from the whole support."""
        return self.layer(x)

    def predict(self, x: Any) -> Any:
        """Predictions (m, ...), or labels (m,), at inputs (m, ...), without a graph."""
        return self.layer.predict(x)

    # ---- What the data module asks

    def checked_targets(self, y: Tensor, name: str) -> Tensor:
        """Numeric targets (n, ...) as the layer would store them, or a ValueError that starts with `name`."""
        return y

    def weighted(self, rows: Rows) -> Rows:
        """The training `rows` with the weights that they count by."""
        return rows

    def encoded(self, rows: Rows) -> Rows:
        """`rows` with their targets as a tensor."""
        return rows

    # ---- Ranks

    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(
                f"precision={self.trainer.precision!r} would round the support and the bandwidth: "
                "use 'bf16-mixed' or '16-mixed'"
            )
        self._running = True
        if self.layer.is_fitted:
            self._shard()

    def teardown(self, stage: str) -> None:
        self._running = False
        distributed.unshard(self.layer)

    def _shard(self) -> None:
        """Shard the layer if that was asked for."""
        if self.shard and self.trainer.world_size > 1 and not distributed.is_sharded(self.layer):
            distributed.shard(self.layer, even_queries=True)

    @torch.no_grad()
    def _follow_first_rank(self) -> None:
        """Undo what dropout, batch statistics or rounding made differ between the ranks."""
        if self.trainer.world_size > 1:
            buffers = () if self.layer.embedding is None else self.layer.embedding.buffers()
            for tensor in chain(self.layer.parameters(), buffers):
                tensor.copy_(ProcessRanks().broadcast(tensor))
            self.layer.kernel_name = ProcessRanks().objects(self.layer.kernel_name)[0]

    # ---- Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["task"] = type(self).__name__
        if distributed.is_sharded(self.layer):
            rest = {key: t for key, t in checkpoint["state_dict"].items() if not key.startswith("layer.")}
            whole = distributed.whole_state_dict(self.layer)
            checkpoint["state_dict"] = {f"layer.{key}": t for key, t in whole.items()} | rest

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("task") not in [cls.__name__ for cls in type(self).__mro__]:
            raise ValueError(f"the checkpoint is of a {checkpoint.get('task')}, not a {type(self).__name__}")

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        distributed.unshard(self.layer)
        with all_or_nothing(self):
            for name, tensor in chain(self.named_parameters(), self.named_buffers()):
                # An embedding is rebuilt in float32, which would round the weights of one in float64.
                tensor.data = tensor.data.to(state_dict.get(name, tensor).dtype)
            result = super().load_state_dict(state_dict, *args, **kwargs)
        if self._running:
            self._shard()  # Now, before the trainer moves the whole support to the device.
        return result
