"""What the surrounding torch machinery lets code do."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_concrete() -> bool:
    """Whether code may branch on tensor values: not under compile, export or a `torch.func` transform."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether only plain torch operations can be differentiated here."""
    return not is_concrete() or in_forward_mode()


def is_plain() -> bool:
    """Whether nothing records or transforms operations, so that they may work in place."""
    return not torch.is_grad_enabled() and not is_traced()


def needs_graph(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # Entering `autocast` costs as much as a small reduction, so do it only to switch it off.
    kind = device.type
    on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if on else nullcontext()
