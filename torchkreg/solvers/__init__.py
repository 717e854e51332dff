"""Solvers for kernel ridge regression: one a file, under one gradient rule."""

from torchkreg.solvers.base import Block, Report, Solution, Solver, Sweep
from torchkreg.solvers.choice import SOLVERS, choose
from torchkreg.solvers.operator import KernelOperator
from torchkreg.solvers.problem import Limits, Problem

__all__ = [
    "SOLVERS",
    "Block",
    "KernelOperator",
    "Limits",
    "Problem",
    "Report",
    "Solution",
    "Solver",
    "Sweep",
    "choose",
]
