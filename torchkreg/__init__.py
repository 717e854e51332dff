"""Kernel regression as PyTorch layers, for data on manifolds."""

from torchkreg import datasets, embeddings, functional, manifolds
from torchkreg.bandwidths import RateRule
from torchkreg.kernels import Kernel
from torchkreg.manifolds import frechet_mean
from torchkreg.smoother import ExtrinsicSmoother

__all__ = [
    "ExtrinsicSmoother",
    "Kernel",
    "RateRule",
    "datasets",
    "embeddings",
    "frechet_mean",
    "functional",
    "manifolds",
]
