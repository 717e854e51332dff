"""Plain values as tensors, which are all that a state dict holds."""

import json
from typing import Any

import torch
from torch import Tensor


def encode(values: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8).clone()


def decode(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.to(torch.uint8).tolist()))
