"""Embeddings with parameters, for `learn_embedding` or any optimiser to train."""

from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.embeddings.checked import CheckedEmbedding, count
from torchkreg.manifolds.linalg import identity_like


class Scale(CheckedEmbedding):
    """Multiplies each of `features` columns (..., features) by its own positive factor, at first 1.

    Attributes:
        log_scale: The parameter behind `scale`.
    """

    def __init__(self, features: int) -> None:
        super().__init__(count(features, "features"))
        self.log_scale = nn.Parameter(torch.zeros(features))

    @property
    def scale(self) -> Tensor:
        """The factors (features,), without a graph."""
        return self.log_scale.detach().exp()

    @property
    def is_untrained(self) -> bool:
        """Whether every factor is still 1."""
        return not self.log_scale.any()

    def _map(self, x: Tensor) -> Tensor:
        return x * self.log_scale.to(x.dtype).exp()

    def arguments(self) -> dict[str, Any]:
        return {"features": self.shape[0]}


class LowRank(CheckedEmbedding):
    """A linear map from (..., features) to (..., rank), at first onto random orthonormal directions.

    Attributes:
        weight: The parameter (rank, features).
    """

    def __init__(self, features: int, rank: int) -> None:
        super().__init__(count(features, "features"))
        count(rank, "rank")
        if rank > features:
            raise ValueError(f"rank must be at most features, {features}; got {rank}")
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(rank, features)))

    @property
    def is_untrained(self) -> bool:
        """Whether the directions are still orthonormal."""
        gram = self.weight.detach().double() @ self.weight.detach().double().mT
        return torch.allclose(gram, identity_like(gram), atol=1e-5)

    def _map(self, x: Tensor) -> Tensor:
        return x @ self.weight.to(x.dtype).mT

    def arguments(self) -> dict[str, Any]:
        return {"features": self.shape[0], "rank": len(self.weight)}
