"""The command line's options that a checkpoint supplies."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch

import lightning_tasks
from lightning_tasks.arguments import is_custom
from lightning_tasks.data import KernelDataModule


def load(path: str) -> dict[str, Any]:
    """The checkpoint of a task at `path`, or a message for any other file."""
    if not Path(path).exists():
        raise FileNotFoundError(f"the checkpoint {path} does not exist")
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Unpickling arbitrary bytes can raise nearly anything.
        raise ValueError(f"{path} is not a checkpoint of a task, or it is damaged") from error
    if not isinstance(saved, dict) or not {"task", "hyper_parameters", "state_dict"} <= saved.keys():
        raise ValueError(f"{path} is not a checkpoint of a task, as `fit --save` writes them")
    return saved


def restore(options: Any, saved: dict[str, Any]) -> None:
    """Complete a command's parsed `options`, in place, from the checkpoint `saved` at their `ckpt_path`."""
    if saved["task"] in lightning_tasks.__all__:
        options.model.class_path = f"lightning_tasks.{saved['task']}"
    options.model.init_args = type(options)(**_task_arguments(options, saved["hyper_parameters"]))
    if options.data.train is not None:
        # Otherwise a row could see its group, or be scored though it is in the support.
        defaults = _defaults(KernelDataModule)
        for name, value in saved.get(KernelDataModule.__name__, {}).get("options", {}).items():
            if options.data[name] == defaults[name]:
                options.data[name] = value


def _task_arguments(options: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """The `saved` ones, but for `shard` and the parts that only the user's code can build."""
    defaults, arguments = task_defaults(), dict(saved)
    for name, value in vars(options.model.init_args).items():
        if name not in saved or value in (saved[name], defaults.get(name, value)):
            continue
        if name != "shard" and not is_custom(saved[name]):
            raise ValueError(
                f"the task in {options.ckpt_path} has {name}={saved[name]!r}, which --model.{name} cannot "
                "change: leave that option out, or fit again without --ckpt_path"
            )
        arguments[name] = value
    return arguments


def task_defaults() -> dict[str, Any]:
    return _defaults(*(getattr(lightning_tasks, n) for n in lightning_tasks.__all__ if n.endswith("Task")))


def _defaults(*classes: type) -> dict[str, Any]:
    return {name: p.default for cls in classes for name, p in inspect.signature(cls).parameters.items()}
