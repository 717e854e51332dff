"""Room for the solvers' large matrices."""

import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
TRIVIAL_BYTES = 2**28


def capacity(device: torch.device) -> int:
    """The bytes that the device has. Choices go by this, so that they do not depend on what else runs."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else sys.maxsize)


def available(device: torch.device) -> int:
    """The bytes that can still be allocated."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(psutil.virtual_memory().available, capacity(device) - psutil.Process().memory_info().rss)


def require(numbers: float, device: torch.device, job: str, advice: str) -> None:
    """Refuse a job that holds more float64 numbers than there is room for."""
    if 8 * numbers > TRIVIAL_BYTES and 8 * numbers > (free := available(device)):
        raise MemoryError(
            f"{job} needs {8e-9 * numbers:,.1f} GB, but {device} has {1e-9 * free:,.1f} GB free; {advice}"
        )


def empty(rows: int, columns: int, device: torch.device, narrow: bool = False) -> Tensor:
    """An uninitialised matrix, of float32 if `narrow` and else of float64."""
    if device.type == "cpu":  # NumPy asks for huge pages, which are much quicker to touch first.
        return torch.from_numpy(np.empty((rows, columns), np.float32 if narrow else np.float64))
    return torch.empty(rows, columns, dtype=torch.float32 if narrow else torch.float64, device=device)
