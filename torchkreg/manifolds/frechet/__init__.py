"""The weighted Fréchet mean."""

from .descent import ConvergenceError
from .mean import frechet_mean

__all__ = ["ConvergenceError", "frechet_mean"]
