"""Room for the solvers' large matrices."""

from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
TRIVIAL_BYTES = 2**26


def available(device: torch.device) -> int:
    """The bytes that can still be allocated."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if CONTAINER_LIMIT.exists() and (limit := CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def fits(numbers: float, device: torch.device) -> bool:
    """Whether there is room for so many float64 numbers."""
    return 8 * numbers <= TRIVIAL_BYTES or 8 * numbers <= available(device)


def require(numbers: float, device: torch.device, job: str, advice: str) -> None:
    if not fits(numbers, device):
        raise MemoryError(
            f"{job} needs {8e-9 * numbers:,.1f} GB, but {device} has {1e-9 * available(device):,.1f} GB free; "
            + advice
        )


def empty(rows: int, columns: int, device: torch.device) -> Tensor:
    """An uninitialised float64 matrix. NumPy asks for huge pages, which are much quicker to touch first."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty((rows, columns)))
    return torch.empty(rows, columns, dtype=torch.float64, device=device)
