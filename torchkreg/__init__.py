"""Kernel regression as PyTorch layers, for data on manifolds."""

from torchkreg import datasets, diagnostics, embeddings, functional, manifolds
from torchkreg.bandwidths import RateRule
from torchkreg.discriminant import KernelRidgeDiscriminant
from torchkreg.errors import ConvergenceError
from torchkreg.intervals import Conformal
from torchkreg.kernels import Kernel
from torchkreg.manifolds import frechet_mean
from torchkreg.ridge import KernelRidge
from torchkreg.selection import learn_embedding, select_embedding
from torchkreg.smoother import ExtrinsicSmoother

__all__ = [
    "Conformal",
    "ConvergenceError",
    "ExtrinsicSmoother",
    "Kernel",
    "KernelRidge",
    "KernelRidgeDiscriminant",
    "RateRule",
    "datasets",
    "diagnostics",
    "embeddings",
    "frechet_mean",
    "functional",
    "learn_embedding",
    "manifolds",
    "select_embedding",
]
