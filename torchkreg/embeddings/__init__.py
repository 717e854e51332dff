"""Maps from data on a manifold into Euclidean space. Any other `nn.Module` is an embedding too."""

from torchkreg.embeddings.base import Embedding, InvalidInputError
from torchkreg.embeddings.catalogue import describe, rebuild
from torchkreg.embeddings.learnable import LowRank, Scale
from torchkreg.embeddings.matrices import Cholesky, LogEuclidean, Rotations, Shapes, Subspaces
from torchkreg.embeddings.product import Product
from torchkreg.embeddings.table import Table
from torchkreg.embeddings.vectors import (
    Angles,
    Axes,
    Compositions,
    Directions,
    Hyperbolic,
    LonLat,
    Quaternions,
)

__all__ = [
    "Angles",
    "Axes",
    "Cholesky",
    "Compositions",
    "Directions",
    "Embedding",
    "Hyperbolic",
    "InvalidInputError",
    "LogEuclidean",
    "LonLat",
    "LowRank",
    "Product",
    "Quaternions",
    "Rotations",
    "Scale",
    "Shapes",
    "Subspaces",
    "Table",
    "describe",
    "rebuild",
]
