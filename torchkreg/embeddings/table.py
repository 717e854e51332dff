"""The learnable embedding of a table."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.tracing import without_autocast
from torchkreg.embeddings.base import TableReader
from torchkreg.embeddings.columns import Columns


class Table(TableReader):
    """Embeds columns of numbers, booleans, categories, dates and durations, any of which may have gaps.

    It learns what the columns hold from the first data that it meets.

    Args:
        manifolds: An embedding for each of some columns, or tuples of columns, by name or index, such as
            `{("lon", "lat"): LonLat(), "hour": Angles(period=24)}`.
        categories: Columns of numbers to treat as categories.

    Attributes:
        columns: The schema.
        log_scale: One for each number, and then one for each group of features.

    Example:
        >>> Table()({"size": [1.0, None, 4.0, 2.0], "colour": ["red", "blue", "red", "blue"]}).shape
        torch.Size([4, 4])
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, manifolds: Mapping[Any, nn.Module] | None = None, categories: Any = ()) -> None:
        super().__init__()
        self.columns = Columns(manifolds, categories)
        self.log_scale = nn.Parameter(torch.empty(0))
        self.register_buffer("centre", torch.empty(0, dtype=torch.float64))
        self.register_buffer("spread", torch.empty(0, dtype=torch.float64))

    # ---- What the layers ask

    @property
    def is_learned(self) -> bool:
        return bool(self.columns.schema)

    def learn(self, data: Any, weights: Any = None) -> None:
        if self.columns.matches(data):
            return
        self.columns.learn(data, weights)
        with torch.inference_mode(False), torch.no_grad():
            x = self.encode(data, "x", weights).to(self.log_scale.device, torch.float64)
            x = x.reshape(-1, x.shape[-1])
            weights = x.new_ones(len(x)) if weights is None else checks.as_tensor(weights, "sample_weight")
            weights = weights.flatten().to(x)
            self._resize()
            self._start(x[weights > 0], weights[weights > 0] / weights.sum())

    def encode(self, data: Any, name: str = "the input", weights: Any = None) -> Tensor:
        return self.columns.encode(data, name, weights)

    def arguments(self) -> dict[str, Any]:
        return {"columns": self.columns.manifold_keys, "categories": self.columns.categories}

    def forward(self, x: Any) -> Tensor:
        """Points (..., D) from a data frame, a dict of columns or an array, or from `encode`d rows."""
        if not self.is_learned:
            self.learn(x)
        x = checks.cast(self.encode(x), self.log_scale.device)
        with without_autocast(x.device):
            return self._map(*self.columns(x))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (schema := state_dict.get(f"{prefix}columns._extra_state")) is not None:
            self.columns.set_extra_state(schema)  # Now, since it gives the sizes.
            self._resize()
        super()._load_from_state_dict(state_dict, prefix, *args)

    # ---- The learnable map

    def _resize(self) -> None:
        """Size the parameters for the schema. They stay the ones that an optimiser may hold."""
        numbers, groups = len(self.columns.number_columns), len(self.columns.groups)
        with torch.inference_mode(False):
            self.log_scale.data, self.log_scale.grad = self.log_scale.new_zeros(numbers + groups), None
            self.centre, self.spread = self.centre.new_zeros(numbers), self.spread.new_ones(numbers)

    def _start(self, x: Tensor, shares: Tensor) -> None:
        """Standardise the numbers of the encoded training rows (n, columns), whose `shares` (n,) sum to 1."""
        numbers = self.columns(x)[0]
        self.centre = shares @ numbers
        self.spread = (shares @ (numbers - self.centre).square()).sqrt()

    def _map(self, numbers: Tensor, features: Tensor) -> Tensor:
        scale, count = self.log_scale.to(numbers.dtype).exp(), numbers.shape[-1]
        numbers = (numbers - self.centre.to(numbers.dtype)) / self.spread.to(numbers.dtype)
        return torch.cat([numbers * scale[:count], features * scale[count:][self.columns.feature_groups]], -1)
