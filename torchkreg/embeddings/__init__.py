"""Maps from data on a manifold into Euclidean space. Any other `nn.Module` is an embedding too."""

from torchkreg.embeddings.base import Embedding

__all__ = ["Embedding"]
