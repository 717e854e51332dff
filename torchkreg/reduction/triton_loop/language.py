"""The `xp` that formulas are bound to: Triton's language, with a faster float32 logarithm."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    # One instruction rather than twenty, within 4e-7 near 1 and three ulps elsewhere.
    return libdevice.fast_logf(x) if x.dtype == tl.float32 else tl.log(x)


def __getattr__(name: str) -> Any:
    return getattr(tl, name)
