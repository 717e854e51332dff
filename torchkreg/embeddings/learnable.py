"""Embeddings with parameters, for `learn_embedding` or any optimiser to train."""

from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.core.checks import size
from torchkreg.embeddings.checked import CheckedEmbedding
from torchkreg.manifolds.linalg import identity_like


class _Linear(CheckedEmbedding):
    """One parameter (..., features). Without `features`, it is empty until data or a state dict come."""

    def _initial(self, features: int) -> Tensor:
        raise NotImplementedError

    def _resize(self, features: int) -> None:
        if self.shape == (None,):
            (parameter,) = self.parameters()
            with torch.inference_mode(False):  # The parameter stays the one that an optimiser may hold.
                parameter.data = self._initial(features).to(parameter)
            self.shape = (features,)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, _ in self.named_parameters():
            if prefix + name in state_dict and state_dict[prefix + name].numel():
                self._resize(state_dict[prefix + name].shape[-1])
        super()._load_from_state_dict(state_dict, prefix, *args)


class Scale(_Linear):
    """Multiplies each of `features` columns (..., features) by its own positive factor, at first 1.

    Attributes:
        log_scale: The parameter behind `scale`.
    """

    def __init__(self, features: int | None = None) -> None:
        super().__init__(size(features, "features"))
        self.log_scale = nn.Parameter(self._initial(features or 0))

    def _initial(self, features: int) -> Tensor:
        return torch.zeros(features)

    @property
    def scale(self) -> Tensor:
        """The factors (features,), without a graph."""
        return self.log_scale.detach().exp()

    @property
    def is_untrained(self) -> bool:
        """Whether every factor is still 1."""
        return not self.log_scale.any()

    def _map(self, x: Tensor) -> Tensor:
        self._resize(x.shape[-1])
        return x * self.log_scale.to(x.dtype).exp()

    def arguments(self) -> dict[str, Any]:
        return {"features": self.shape[0]}


class LowRank(_Linear):
    """A linear map from (..., features) to (..., rank), at first onto random orthonormal directions.

    Without a `rank`, it is square.

    Attributes:
        weight: The parameter (rank, features).
    """

    def __init__(self, features: int | None = None, rank: int | None = None) -> None:
        super().__init__(size(features, "features"))
        self.rank = size(rank, "rank")
        self.weight = nn.Parameter(self._initial(features) if features else torch.empty(0, 0))

    def _initial(self, features: int) -> Tensor:
        if (self.rank or 0) > features:
            raise ValueError(f"rank must be at most features, {features}; got {self.rank}")
        return nn.init.orthogonal_(torch.empty(self.rank or features, features))

    @property
    def is_untrained(self) -> bool:
        """Whether the directions are still orthonormal."""
        gram = self.weight.detach().double() @ self.weight.detach().double().mT
        return torch.allclose(gram, identity_like(gram), atol=1e-5)

    def _map(self, x: Tensor) -> Tensor:
        self._resize(x.shape[-1])
        return x @ self.weight.to(x.dtype).mT

    def arguments(self) -> dict[str, Any]:
        return {"features": self.shape[0], "rank": len(self.weight) or self.rank}
