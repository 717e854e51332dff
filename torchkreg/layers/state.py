"""Tell whether a ridge's stored coefficients may be used."""

import hashlib
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.forward_ad import unpack_dual

Call = Callable[[Callable[[], Any]], Any]


def digest(*tensors: Tensor | None) -> str:
    """A hash of the values, the same on any device and in any dtype that holds them exactly.

    Version counters would not do: they miss writes through `.data`, and do not survive saving.
    """
    hashed = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            hashed.update(str(tuple(tensor.shape)).encode())
            hashed.update(tensor.detach().to("cpu", torch.float64).contiguous().numpy().data)
    return hashed.hexdigest()[:32]


def outside_transforms(module: nn.Module, may_break_graph: bool) -> Call | None:
    """A way out of a tracer, to run eager code on the module's own tensors. None if those are traced."""
    if torch.compiler.is_compiling():
        return _uncompiled if may_break_graph and not torch.compiler.is_exporting() else None
    for tensor in chain(module.parameters(), module.buffers()):
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or unpack_dual(tensor).tangent is not None:
            return None
    return _untransformed


def _uncompiled(function: Callable[[], Any]) -> Any:
    return torch.compiler.disable(function)()


def _untransformed(function: Callable[[], Any]) -> Any:
    with temporarily_clear_interpreter_stack():
        return function()
