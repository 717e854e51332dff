"""Kernel ridge regression: the layer, its stored coefficients, and the choice of its two numbers."""

from torchkreg.ridge.layer import KernelRidge
from torchkreg.ridge.path import PenaltyPath

__all__ = ["KernelRidge", "PenaltyPath"]
