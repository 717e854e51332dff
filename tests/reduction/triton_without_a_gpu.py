"""Run Triton kernels in its interpreter, or compile them for a card, for the length of one test."""

import re
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

interpreted = cache(interpreter.InterpretedFunction)


def _leading_bits(numbers, bits):
    mantissa, exponent = np.frexp(numbers.astype(np.float64))
    return np.ldexp(np.trunc(mantissa * 2.0**bits), exponent - bits)


def _dot_as_on_tensor_cores(left, right, start, precision, _imprecise_terms):
    """The interpreter's own product ignores the precision asked for, and rounds where the cards truncate."""
    a, b, total = left.data, right.data, start.data
    if total.dtype == np.float64:
        return interpreter.TensorHandle(a @ b + total, tl.float64)
    bits = 21 if precision.name == "TF32x3" else 11
    a, b = _leading_bits(a, bits), _leading_bits(b, bits)
    for k in range(0, len(b), 16):
        total = _leading_bits(total + a[:, k : k + 16] @ b[k : k + 16], 24)
    return interpreter.TensorHandle(total.astype(np.float32), tl.float32)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _guarded(access, extents, pointers_at, mask_at):
    """Refuse an access unless it lies within one of the kernel's arguments."""

    def guarded(*args):
        addresses = args[pointers_at].data[args[mask_at].data]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < stop for start, stop in extents), "out of bounds"
        return access(*args)

    return guarded


@contextmanager
def interpreting():
    """Unlike TRITON_INTERPRET, this ends, so the same process can compile and use a card.

    Every access is checked against the arguments' bounds, and fresh buffers hold NaN.
    """
    builder, patch_tensor = interpreter.interpreter_builder, interpreter._patch_lang_tensor
    extents, new_empty = [], torch.Tensor.new_empty

    def poisoned(*args, **options):
        tensor = new_empty(*args, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    def with_index(tensor, scope):  # Triton 3.6 has its own way, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def run(kernel, *args, **options):
        extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in _tensors(args)]
        scope = interpreter._patch_lang(tl.sum.fn)  # Triton's own functions reach the language another way.
        try:
            with np.errstate(all="ignore"):
                interpreted(kernel.fn).run(*args, **options)
        finally:
            scope.restore()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        patch.setattr(JITFunction, "__call__", lambda f, *a, **k: interpreted(f.fn).rewrite()(*a, **k))
        patch.setattr(interpreter, "_patch_lang_tensor", with_index)
        patch.setattr(builder, "create_dot", _dot_as_on_tensor_cores)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(libdevice, "fast_logf", lambda x: tl.log(x))
        patch.setattr(torch.Tensor, "new_empty", poisoned)
        for name, places in {"masked_load": (0, 1), "masked_store": (0, 2), "atomic_rmw": (1, 3)}.items():
            patch.setattr(
                builder, f"create_{name}", _guarded(getattr(builder, f"create_{name}"), extents, *places)
            )
        yield


class Binary:
    """A compiled kernel. `key` is its place in Triton's cache; `shared` and `stack` are in bytes."""

    def __init__(self, name, compiled):
        self.name, self.key, self.shared = name, compiled.hash, compiled.metadata.shared
        self.cubin, self.ptx = compiled.asm["cubin"], compiled.asm["ptx"]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", self._dump("-res-usage"))
        self.registers, self.stack = map(int, usage.groups())

    def _dump(self, option):
        with NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)

    @cached_property
    def sass(self):
        return self._dump("-sass")

    def hot_loop(self):
        """The opcodes of the shortest loop that takes float32 exponentials."""
        code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P[\dT]\s+)?([^;]+);", self.sass)
        jumps = [(re.match(r"BRA.*0x([0-9a-f]+)", text), int(address, 16)) for address, text in code]
        loops = [code[int(jump[1], 16) // 16 : address // 16 + 1] for jump, address in jumps if jump]
        opcodes = [[text.split()[0] for _, text in loop] for loop in loops]
        return min((loop for loop in opcodes if "MUFU.EX2" in loop), key=len)


def compile_for(capability, kernel, *args, grid, warmup, **options):
    """Specialise to the arguments as a launch does."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, options, *binder(*args, **options))
    compiled = triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)
    return Binary(kernel.__name__, compiled)


@contextmanager
def compiling(capability=90, only=None):
    """Launches run nothing. Each adds a binary to the list yielded, if `only` is None or names it."""
    binaries = []

    def run(kernel, *args, **options):
        if only is None or kernel.__name__ in only:
            binaries.append(compile_for(capability, kernel, *args, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield binaries
