"""What the layers need to know about an embedding, whether ours or any other module."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from torchkreg.core.checks import cast, precision


class Embedding(nn.Module):
    """A map from inputs (..., *input shape) to points (..., D).

    Subclasses compute in the precision of their input, whatever that of their parameters, and act
    the same in training and evaluation.

    Attributes:
        input_ndim: How many trailing dimensions make one input.
        intrinsic_dimension: The dimension of the manifold, or None if it is not known.
    """

    input_ndim: int | None = 1
    intrinsic_dimension: int | None = None


class InvalidInputError(ValueError):
    """An input is not a point of the embedding's space. Its `args` are the embedding, row and reason."""

    def __str__(self) -> str:
        return "{} cannot embed row {}. {}".format(*self.args)


def embed(embedding: nn.Module, rows: Tensor) -> Tensor:
    """`embedding(rows)`, in the dtype that it takes.

    Our own modules at its head keep the precision of the rows, since a timestamp cast for a later float32
    layer would have lost its angle.
    """
    dtype = input_dtype(embedding, rows)
    if dtype != precision(rows) and type(embedding) is nn.Sequential and isinstance(embedding[0], Embedding):
        return embed(embedding[1:], embed(embedding[0], rows))
    return embedding(cast(rows, dtype))


def embed_in_chunks(embedding: nn.Module, rows: Tensor, step: int) -> Tensor:
    """`embed`, `step` rows at a time. An error counts its row from the first of all."""
    parts: list[Tensor] = []
    try:
        for part in rows.split(step):
            parts.append(embed(embedding, part))
    except InvalidInputError as error:
        name, row, reason = error.args
        raise InvalidInputError(name, step * len(parts) + row, reason) from None
    return torch.cat(parts)


def _foreign(embedding: nn.Module) -> list[nn.Module]:
    return [m for m in embedding.modules() if not isinstance(m, Embedding | nn.Sequential | nn.ModuleList)]


def declared(embedding: nn.Module | None, attribute: str) -> int | None:
    """`input_ndim` or `intrinsic_dimension`, which a `Sequential` takes from its first module."""
    while isinstance(embedding, nn.Sequential) and len(embedding):
        embedding = embedding[0]
    return getattr(embedding, attribute, None)


def is_repeatable(embedding: nn.Module | None) -> bool:
    """Whether no module is in a training mode that could make calls differ or leave a trace."""
    return embedding is None or not any(module.training for module in _foreign(embedding))


def input_dtype(embedding: nn.Module | None, inputs: Tensor) -> torch.dtype:
    """The dtype in which `embedding` takes `inputs`: torch's own layers insist on that of their weights."""
    for module in [] if embedding is None or isinstance(embedding, Embedding) else _foreign(embedding):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return inputs.dtype
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                return parameter.dtype
    return precision(inputs)


@contextmanager
def evaluating(embedding: nn.Module | None) -> Iterator[None]:
    """Switch off dropout and batch statistics, then give each module its own mode back."""
    training = [] if embedding is None else [module for module in embedding.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
