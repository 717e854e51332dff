"""What our embeddings share: precision, and the refusal of inputs that are not points of their space."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.embeddings.base import Embedding, InvalidInputError

_marks_invalid = ContextVar("marks_invalid", default=False)


@contextmanager
def marking_invalid() -> Iterator[None]:
    """In this thread, an input outside an embedding's space gives a row of NaN rather than an error."""
    token = _marks_invalid.set(True)
    try:
        yield
    finally:
        _marks_invalid.reset(token)


class CheckedEmbedding(Embedding):
    """An embedding of inputs (..., *shape), in their own precision and with autocast off.

    An input outside the space raises an `InvalidInputError`. Its row becomes NaN instead where values
    cannot be read (compile, export, vmap), in a GPU's training step, and with `validate = False`.

    Attributes:
        shape: The size of each dimension of one input; None leaves it to the data.
        flat: Whether a matrix arrives as one row of entries, as in a table.
    """

    #: What the error for an input outside the space says. Empty if every finite input is inside.
    requirement = ""

    def __init__(self, *shape: int | None, flat: bool = False) -> None:
        super().__init__()
        if flat and None in shape:
            raise ValueError(f"{type(self).__name__}(flat=True) needs its sizes, to fold each row")
        self.shape, self.flat, self.validate = shape, bool(flat), True
        self.input_ndim = 1 if flat else len(shape)
        if None not in shape:
            self.intrinsic_dimension = self._dimension(*shape)

    def _map(self, x: Tensor) -> Tensor:
        """Points (..., D) from finite inputs (..., *shape). Those outside the space may give NaN."""
        raise NotImplementedError

    def _outside(self, x: Tensor) -> Tensor | None:
        """Where (...) inputs are outside the space, although `_map` gives finite points for them."""
        return None

    def _dimension(self, *shape: Any) -> int | None:
        """The dimension of the space of inputs of this shape. Raises a ValueError if there is none."""
        return None

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as plain Python values."""
        return {}

    def forward(self, x: Any) -> Tensor:
        """Points (..., D) from inputs (..., *shape)."""
        given = checks.as_tensor(x, "the input")
        x = self._folded(given.to(checks.precision(given)))
        dimension = self._dimension(*x.shape[-len(self.shape) :])
        if is_concrete() and dimension != self.intrinsic_dimension:
            self.intrinsic_dimension = dimension
        with without_autocast(x.device):
            points = self._map_valid(x) if self.requirement else self._map(x)
        # Outside autocast, the next layer of a half-precision network expects its own dtype.
        keeps_dtype = given.is_floating_point() and not torch.is_autocast_enabled(x.device.type)
        return points.to(given.dtype) if keeps_dtype else points

    def _folded(self, x: Tensor) -> Tensor:
        sizes: Any = self.shape
        wanted = (math.prod(sizes),) if self.flat else sizes
        got = x.shape[-len(wanted) :]
        if len(got) < len(wanted) or any(a is not None and a != b for a, b in zip(wanted, got, strict=True)):
            words = ", ".join("any" if length is None else str(length) for length in wanted)
            hint = "; for one row of entries each, pass flat=True" if len(wanted) > 1 else ""
            raise ValueError(f"{self!r} takes inputs (..., {words}); got shape {tuple(x.shape)}{hint}")
        return x.unflatten(-1, sizes) if self.flat else x

    def _map_valid(self, x: Tensor) -> Tensor:
        # A factorisation would fail as a whole on one NaN.
        cleaned = x.nan_to_num(0.0, 0.0, 0.0) if len(self.shape) > 1 else x
        points = self._map(cleaned)
        broken = (x.detach().flatten(-len(self.shape)) * 0).sum(-1).isnan()
        wrong = broken | (points.detach() * 0).sum(-1).isnan()
        if (outside := self._outside(cleaned.detach())) is not None:
            wrong = wrong | outside
        may_wait = self.validate and is_concrete() and (x.is_cpu or not torch.is_grad_enabled())
        if not may_wait or _marks_invalid.get():
            return points.masked_fill(wrong.unsqueeze(-1), torch.nan)
        if wrong.any():
            row = int(wrong.flatten().nonzero()[0])
            reason = "It holds NaN or infinity." if broken.flatten()[row] else self.requirement
            raise InvalidInputError(repr(self), row, reason)
        return points

    def extra_repr(self) -> str:
        given = {
            key: value for key, value in self.arguments().items() if value is not None and value is not False
        }
        return ", ".join(f"{key}={value!r}" for key, value in given.items())
