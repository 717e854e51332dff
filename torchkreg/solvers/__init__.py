"""Solvers for kernel ridge regression: one a file, under one gradient rule."""

from torchkreg.core.errors import ConvergenceError
from torchkreg.solvers.choice import SOLVERS, choose
from torchkreg.solvers.operator import KernelOperator
from torchkreg.solvers.problem import Limits, Problem, Report, Solution, Solver

__all__ = [
    "SOLVERS",
    "ConvergenceError",
    "KernelOperator",
    "Limits",
    "Problem",
    "Report",
    "Solution",
    "Solver",
    "choose",
]
