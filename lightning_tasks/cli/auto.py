"""`fit --auto`: `auto_fit` in place of a trainer's steps."""

from typing import Any

import torch

from lightning_tasks import DiscriminantTask, RidgeTask, SmootherClassifierTask, SmootherTask
from lightning_tasks.cli.saved_options import task_defaults
from lightning_tasks.data import KernelDataModule
from lightning_tasks.tasks.task import KernelTask
from torchkreg import KernelRidgeDiscriminant, auto_fit

ARGUMENTS = ("embedding", "output", "class_weight")


def task_for(given: KernelTask, options: Any, data: KernelDataModule) -> KernelTask:
    """The task that is to hold the result, in place of the one that the `options` gave."""
    if options.ckpt_path is not None or options.save is None:
        raise ValueError("--auto fits afresh in one go: pass --save, and no --ckpt_path")
    defaults = task_defaults()
    arguments = {k: v for k, v in vars(options.model.init_args).items() if v != defaults.get(k)}
    if refused := [name for name in arguments if name not in ARGUMENTS]:
        raise ValueError(f"--auto makes its own choices: leave out --model.{refused[0]}")
    if isinstance(given, SmootherClassifierTask):
        raise ValueError("--auto fits a ridge: for classes, pass --model DiscriminantTask")
    by_default = isinstance(given, SmootherTask) and "output" not in arguments
    classifies = given.classifies or (by_default and data.has_labels())
    return (DiscriminantTask if classifies else RidgeTask)(arguments.pop("embedding", "Table"), **arguments)


def fit(task: KernelTask, data: KernelDataModule, device: torch.device) -> None:
    rows, layer = data.rows("train", task), task.layer
    task.layer = layer = auto_fit(
        rows.x.to(device),
        rows.y,
        embedding=layer.embedding,
        output=None if layer.output is None else layer.output.manifold,
        classify=task.classifies,
        sample_weight=rows.weights,
        groups=rows.groups,
    )
    layer.columns = rows.inputs if rows.has_named_inputs else None
    task.facts.inputs, task.facts.targets = rows.inputs, rows.targets
    task.facts.labels = layer.saved_labels if isinstance(layer, KernelRidgeDiscriminant) else None
