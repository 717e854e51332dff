"""Turn the plain functions of `parts` and `tiles` into a Triton kernel for one variant."""

import inspect
import math
from collections.abc import Iterable
from functools import cache, partial
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from torchkreg.core.kernels import KERNELS
from torchkreg.reduction import plan
from torchkreg.reduction.rebind import rebind
from torchkreg.reduction.triton_loop import language, parts, tiles
from torchkreg.reduction.triton_loop.variants import Variant

# Triton would otherwise compile again whenever one of these became 1, or a multiple of 16.
SIZES = ["blocks", "tiles", "leaves", "programs", "most_splits"]
FLAGS = ("double", "expanded", "grouped", "planned", "sum_features")
LINES = ("chunks", "row_lines", "column_lines", "out_lines", "first_feature", "first_sum")


def _jit(functions: Iterable[Any], tag: str, **names: Any) -> dict[str, Any]:
    # Triton's interpreter wants `tl` beside each function.
    jit = partial(triton.jit, do_not_specialize=SIZES)
    return rebind(functions, jit, tag, xp=language, tl=tl, Any=tl.constexpr(None), **names)


def _bound(module: ModuleType, tag: str, constants: dict[str, Any], **names: Any) -> ModuleType:
    """A copy of a module with its functions compiled, and its constants and `names` filled in."""
    names |= {name.upper(): tl.constexpr(value) for name, value in constants.items()}
    functions = [function for _, function in inspect.getmembers(module, inspect.isfunction)]
    copy = ModuleType(tag)
    vars(copy).update(names | _jit(functions, tag, **names))
    return copy


@cache
def compiled(variant: Variant) -> Any:
    """The kernel, which compiles on its first launch and is then cached on disk."""
    kernel = KERNELS[variant.kernel]
    profile, slope = _jit([kernel.log_profile, kernel.slope], "formula").values()
    names = _jit([plan.least_squared_distance], "formula")
    shape = {
        "rows": variant.tile.rows,
        "columns": variant.tile.columns,
        # Tensor cores want (rows, columns). Otherwise rows go last, which spreads them over threads.
        "axis": int(variant.expanded),
        "dtype": tl.float64 if variant.double else tl.float32,
    }
    for part in ("points", "features"):
        names[part] = _bound(parts, part, shape | getattr(variant, part)._asdict())
    constants = {field: getattr(variant, field) for field in FLAGS + LINES} | {
        "segment": variant.tile.segment // variant.tile.columns,
        "linear": variant.kernel == "gaussian",
        "least_mass": math.exp(kernel.float32_floor),
    }
    loops = _bound(tiles, kernel.name, shape | constants, log_profile=profile, slope=slope, **names)
    return getattr(loops, variant.name)
