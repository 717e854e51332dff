"""Tell cheaply whether an embedded support is still current."""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch import Tensor, nn

PROBE_ROWS = 4


class Fingerprint:
    """Equal for two calls only if the stored tensors and the embedding are unchanged.

    Version counters miss writes through `.data`, so the embedding's tensors are also summed. Plain
    attributes and autocast have no trace in either, so a few rows are also embedded afresh.
    """

    def __init__(
        self, stored: Iterable[Tensor | None], embedding: nn.Module | None, embed_probe: Callable[[], Tensor]
    ) -> None:
        weights = [] if embedding is None else list(chain(embedding.parameters(), embedding.buffers()))
        # Holding the tensors keeps their addresses from being reused.
        self.tensors = [tensor for tensor in chain(stored, weights) if tensor is not None]
        self.marks = [(id(t), t.data_ptr(), 0 if t.is_inference() else t._version) for t in self.tensors]
        with torch.no_grad():
            self.samples = [] if embedding is None else [embed_probe()]
            if weights:  # One tensor, so that comparing waits for a GPU once.
                device = self.samples[0].device
                self.samples.append(torch.stack([w.sum(dtype=torch.float64).to(device) for w in weights]))

    def matches(self, other: "Fingerprint") -> bool:
        return (
            self.marks == other.marks
            and len(self.samples) == len(other.samples)
            and all(
                a.dtype == b.dtype and a.equal(b) for a, b in zip(self.samples, other.samples, strict=True)
            )
        )
