"""The learnable embedding of a table."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.tracing import without_autocast
from torchkreg.embeddings import cells
from torchkreg.embeddings.base import TableReader
from torchkreg.embeddings.columns import Columns
from torchkreg.embeddings.warp import Warp

MIXED_WIDTH = 64  # The linear map's parameters grow as the square of the width, and would outnumber the rows.
# What a parameter of 1 does. Small units make these the less likely moves.
HEAD_UNIT, MIXING_UNIT = 0.5, 0.27


class Table(TableReader):
    """Embeds columns of numbers, booleans, categories, dates and durations, any of which may have gaps.

    It learns what the columns hold from the first data that it meets. Its points are two heads side by side:
    the same columns under different scales, so that each term of a sum of two kernels has its own.

    Args:
        manifolds: An embedding for each of some columns, or tuples of columns, by name or index, such as
            `{("lon", "lat"): LonLat(), "hour": Angles(period=24)}`.
        categories: Columns of numbers to treat as categories.

    Attributes:
        columns: The schema.
        warp: The monotone map of each number.
        log_scale: One for each number, and then one for each group of features.
        head_scale: How each head's (2, scales + 1) depart from them. The last is for the whole head.
        mixing: A linear map (width, width) that is added to the first head, unless that is over 64 wide.

    Example:
        >>> Table()({"size": [1.0, None, 4.0, 2.0], "colour": ["red", "blue", "red", "blue"]}).shape
        torch.Size([4, 8])
    """

    def __init__(self, manifolds: Mapping[Any, nn.Module] | None = None, categories: Any = ()) -> None:
        super().__init__()
        self.columns = Columns(manifolds, categories)
        self.warp = Warp()
        self.log_scale, self.head_scale, self.mixing = (nn.Parameter(torch.empty(0)) for _ in range(3))

    # ---- What the layers ask

    @property
    def is_learned(self) -> bool:
        return bool(self.columns.schema)

    def learn(self, data: Any, weights: Any = None) -> None:
        trained = any(parameter.any() for parameter in self.parameters(recurse=False))
        has_codes = any(column.kind != cells.NUMBER for column in self.columns.schema)
        is_encoded = isinstance(data, Tensor) or (has_codes and cells.is_numeric(data))
        if (trained or is_encoded) and self.columns.matches(data):
            return
        self.columns.learn(data, weights)
        with torch.inference_mode(False), torch.no_grad():
            x = self.encode(data, "x", weights).to(self.log_scale.device, torch.float64)
            x = x.reshape(-1, x.shape[-1])
            weights = x.new_ones(len(x)) if weights is None else checks.as_tensor(weights, "sample_weight")
            weights = weights.flatten().to(x)
            self._resize()
            self.warp.measure(self.columns(x[weights > 0])[0], weights[weights > 0] / weights.sum())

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
        numbers = len(self.columns.number_columns)
        scales, width = numbers + len(self.columns.groups), numbers + len(self.columns.feature_groups)
        shapes = (scales,), (2, scales + 1), (width * (width <= MIXED_WIDTH),) * 2
        with torch.inference_mode(False):
            self.warp.resize(numbers)
            for parameter, shape in zip(self.parameters(recurse=False), shapes, strict=True):
                parameter.data, parameter.grad = parameter.new_zeros(shape), None

    def _map(self, numbers: Tensor, features: Tensor) -> Tensor:
        count, columns = numbers.shape[-1], torch.cat([self.warp(numbers), features], -1)
        logs = self.log_scale + HEAD_UNIT * self.head_scale[:, :-1] + self.head_scale[:, -1:]
        logs = torch.cat([logs[:, :count], logs[:, count:][:, self.columns.feature_groups]], 1)
        scales = logs.to(columns.dtype).exp()
        first, second = columns * scales[0], columns * (scales[1] / 2)  # Equal heads would learn the same.
        if len(self.mixing):
            size = MIXING_UNIT / math.sqrt(len(self.mixing)) * self.head_scale[0, -1].exp()
            first = first + columns @ (size * self.mixing).to(columns.dtype)
        return torch.cat([first, second], -1)
