"""The one cache, and the keys that tell when its entries are stale."""

import hashlib
from collections.abc import Callable
from itertools import chain
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Cache:
    """One value for each name, made again when its key changes. Threads may share it. A copy is empty."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Any, Any]] = {}
        self._lock = RLock()

    def __reduce__(self) -> tuple[type, tuple]:
        return Cache, ()

    def get(
        self, name: str, make: Callable[[], T], key: Any = None, agree: Callable[[bool], bool] = bool
    ) -> T:
        """`make()`, without a graph. Ranks that make a value together `agree` on whether any lacks it."""
        with self._lock:
            if agree(name not in self._entries or self._entries[name][0] != key):
                self._entries.pop(name, None)  # Its memory may be needed.
                with torch.inference_mode(False), torch.no_grad():  # It must also serve calls with a graph.
                    self._entries[name] = key, make()
            return self._entries[name][1]


class Fingerprint:
    """A cheap key, equal for two calls only if some `tensors` and an `embedding` are unchanged.

    Version counters miss writes through `.data`, so the embedding's tensors are also summed. Its plain
    attributes and autocast have no trace in either, so a `probe` of freshly embedded rows is compared too.
    """

    def __init__(
        self, *tensors: Tensor | None, embedding: nn.Module | None = None, probe: Tensor | None = None
    ) -> None:
        weights = [] if embedding is None else list(chain(embedding.parameters(), embedding.buffers()))
        self.held = embedding, *tensors, *weights  # So that their addresses are not reused.
        self.marks = [id(embedding), *map(_mark, tensors), *map(_mark, weights)]
        self.samples = [] if probe is None else [probe]
        if weights and probe is not None:  # One tensor, so that comparing waits for a GPU once.
            sums = [weight.detach().sum(dtype=torch.float64).to(probe.device) for weight in weights]
            self.samples.append(torch.stack(sums))

    def __eq__(self, other: Any) -> bool:
        pairs = zip(self.samples, other.samples, strict=True)
        return self.marks == other.marks and all(a.dtype == b.dtype and a.equal(b) for a, b in pairs)


def _mark(tensor: Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version  # noqa: SLF001


def digest(*tensors: Tensor | None) -> str:
    """A key that can be saved: a hash of the values, the same on any device and in any exact dtype."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            hashed.update(str(tuple(tensor.shape)).encode())
            hashed.update(tensor.detach().to("cpu", torch.float64).contiguous().numpy().data)
    return hashed.hexdigest()[:32]
