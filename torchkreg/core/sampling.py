"""Choices of rows that are the same on every call, device and rank, whatever the global seed."""

import torch
from torch import Tensor


def seeded(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def shuffled(rows: int, device: torch.device | str, generator: torch.Generator | None = None) -> Tensor:
    """A permutation (rows,)."""
    return torch.randperm(rows, generator=generator or seeded(), device="cpu").to(device)


def stratified(total: int, most: int, generator: torch.Generator | None = None) -> Tensor:
    """Up to `most` distinct indices below `total`, rising, on the CPU. Each is equally likely to be there.

    They are one from each of `most` runs of rows, so the cost does not grow with `total`, and every
    shard gets its share.
    """
    if total <= most:
        return torch.arange(total, device="cpu")
    edges = torch.arange(most + 1, device="cpu") * total // most
    draws = torch.randint(2**62, (most + 1,), generator=generator or seeded(), device="cpu")
    rows = (edges[:-1] + draws[1:] % edges.diff() + draws[0] % total) % total
    return rows.roll(-int(rows.argmin()))
