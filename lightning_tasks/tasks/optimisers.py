"""The optimiser of a task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import geoopt
import torch
from torch import nn

from torchkreg.core import checks
from torchkreg.core.modules import trainable
from torchkreg.embeddings import Scale
from torchkreg.layers.base import KernelLayer

_CLASSES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "adam": (torch.optim.Adam, geoopt.optim.RiemannianAdam),
    "sgd": (partial(torch.optim.SGD, momentum=0.9), partial(geoopt.optim.RiemannianSGD, momentum=0.9)),
}


@dataclass(frozen=True)
class Descent:
    """A task's arguments of the same names."""

    optimizer: str
    lr: float
    scale_lr: float
    weight_decay: float
    schedule: str

    def __post_init__(self) -> None:
        if self.optimizer not in _CLASSES:
            raise ValueError(f"optimizer must be 'adam' or 'sgd'; got {self.optimizer!r}")
        if self.schedule not in ("constant", "cosine"):
            raise ValueError(f"schedule must be 'constant' or 'cosine'; got {self.schedule!r}")
        checks.positive_number(self.lr, "lr")
        checks.positive_number(self.scale_lr, "scale_lr")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay must be finite and at least 0; got {self.weight_decay}")

    def configure(self, layer: KernelLayer, steps: Callable[[], float]) -> Any:
        """What `configure_optimizers` returns. `steps` gives the length of the training."""
        logarithms: set[nn.Parameter] = {*layer.parameters(recurse=False)}
        logarithms |= {module.log_scale for module in layer.modules() if isinstance(module, Scale)}
        parameters = trainable(layer)
        groups = [
            {"params": [p for p in parameters if p not in logarithms], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p in logarithms], "lr": self.scale_lr},
        ]
        curved = any(isinstance(parameter, geoopt.ManifoldParameter) for parameter in parameters)
        optimizer = _CLASSES[self.optimizer][curved]([group for group in groups if group["params"]], self.lr)
        if self.schedule == "constant":
            return optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _cosine(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _cosine(step: int, steps: Callable[[], float]) -> float:
    if step == 0:  # Asking for the length now would make the batches before a checkpoint can place them.
        return 1.0
    if not 0 < (length := steps()) < math.inf:
        raise ValueError("the cosine schedule needs an end: set the trainer's max_epochs or max_steps")
    return (1 + math.cos(math.pi * min(1, step / length))) / 2
