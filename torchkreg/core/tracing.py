"""What the surrounding torch machinery lets code do."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad


def is_concrete() -> bool:
    """Whether code may branch on tensor values: not under compile, export or a `torch.func` transform."""
    return not (torch.compiler.is_compiling() or _are_functorch_transforms_active())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0  # noqa: SLF001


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


def untraced(tensors: Iterable[Tensor], may_break_graph: bool) -> Callable[[Callable[[], Any]], Any] | None:
    """A way out of a tracer, to run eager code on `tensors`. None if those are traced themselves."""
    if torch.compiler.is_compiling():
        return _uncompiled if may_break_graph and not torch.compiler.is_exporting() else None
    traced = any(
        is_functorch_wrapped_tensor(t) or forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )
    return None if traced else _untransformed


def _uncompiled(function: Callable[[], Any]) -> Any:
    return torch.compiler.disable(function)()


def _untransformed(function: Callable[[], Any]) -> Any:
    with temporarily_clear_interpreter_stack():
        return function()
