"""Kernel regression as PyTorch layers, for data on manifolds."""

from torchkreg import datasets, diagnostics, embeddings, functional, manifolds
from torchkreg.core.errors import ConvergenceError
from torchkreg.core.kernels import Kernel
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.learning import learn_embedding
from torchkreg.learning.auto import auto_fit
from torchkreg.learning.selection import select_embedding
from torchkreg.manifolds import frechet_mean
from torchkreg.tuning.bandwidths import RateRule
from torchkreg.uncertainty import Conformal

__all__ = [
    "Conformal",
    "ConvergenceError",
    "ExtrinsicSmoother",
    "Kernel",
    "KernelRidge",
    "KernelRidgeDiscriminant",
    "RateRule",
    "auto_fit",
    "datasets",
    "diagnostics",
    "embeddings",
    "frechet_mean",
    "functional",
    "learn_embedding",
    "manifolds",
    "select_embedding",
]
