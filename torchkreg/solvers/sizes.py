"""How many rows each solver is chosen for."""

from typing import NamedTuple

import torch


class Sizes(NamedTuple):
    """The most rows for each choice."""

    small: int  # Exact, without measuring the rank.
    exact: int
    low_rank: int
    cg: int


SIZES = {"cpu": Sizes(1024, 10_000, 2**15, 2**17), "cuda": Sizes(4096, 2**15, 2**18, 2**20)}


def sizes_for(device: torch.device) -> Sizes:
    return SIZES.get(device.type, SIZES["cuda"])
