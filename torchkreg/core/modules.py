"""Temporary states of a torch module."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from itertools import chain
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

_evaluators: Counter[nn.Module] = Counter()  # How many blocks keep each training module in evaluation mode.
_lock = Lock()


@contextmanager
def evaluating(root: nn.Module | None) -> Iterator[None]:
    """Switch off dropout and batch statistics. A module trains again once the last thread has left."""
    if root is None:
        yield
        return
    lock, evaluators = (nullcontext(), None) if torch.compiler.is_compiling() else (_lock, _evaluators)
    with lock:
        held = [module for module in root.modules() if module.training or module in (evaluators or ())]
        for module in held:
            module.training = False
        if evaluators is not None:
            evaluators.update(held)
    try:
        yield
    finally:
        with lock:
            for module in held:
                if evaluators is not None and (others := evaluators.pop(module) - 1):
                    evaluators[module] = others
                else:
                    module.training = True


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def trainable(module: nn.Module | None) -> list[nn.Parameter]:
    parameters = () if module is None else module.parameters()
    return [p for p in parameters if p.requires_grad and p.is_floating_point()]


class Snapshot:
    """The values of some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.saved = [(t, t.detach().clone()) for t in tensors if not nn.parameter.is_lazy(t)]

    def restore(self) -> None:
        for tensor, value in self.saved:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(value)


@contextmanager
def transaction(root: nn.Module, overwritten: Iterable[Tensor]) -> Iterator[None]:
    """If the block raises, put `root` and its children back as they were, on the devices where they were.

    Only the tensors that the block may have `overwritten` in place are copied.
    """
    tensors = [*tensors_of(root), *(p.grad for p in root.parameters() if p.grad is not None)]
    storage, values = [(t, type(t), t.data) for t in tensors], Snapshot(overwritten)
    classes = [(module, type(module)) for module in root.modules()]  # A lazy module changes its class.
    tables: list[Any] = [vars(module) for module, _ in classes]
    tables += [entry for table in tables for entry in table.values() if isinstance(entry, dict | set)]
    contents = [copy(table) if table else () for table in tables]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for module, module_class in classes:
            object.__setattr__(module, "__class__", module_class)
        for tensor, tensor_class, data in storage:
            tensor.data, tensor.__class__ = data, tensor_class
        values.restore()
        raise
