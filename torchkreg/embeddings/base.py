"""What the layers need to know about an embedding, whether ours or any other module."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.core.checks import cast, precision, require_finite
from torchkreg.core.tracing import is_concrete

# Rows, and numbers of input, embedded at a time without a graph. They bound a network's activations.
CHUNK_ROWS, CHUNK_ELEMENTS = 2**13, 2**22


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


class TableReader(Embedding):
    """An embedding that encodes raw data itself, and takes NaN for a missing cell.

    Where it is a layer's embedding, or heads one, the layer stores its inputs as `encode` gives them.
    """

    @property
    def is_learned(self) -> bool:
        raise NotImplementedError

    def learn(self, data: Any, weights: Any = None) -> None:
        """Learn the columns of `data`, unless it is trained on them or they are encoded.

        Rows of weight 0 do not count.
        """
        raise NotImplementedError

    def encode(self, data: Any, name: str = "the input", weights: Any = None) -> Tensor:
        """`data` as the tensor (..., columns) that `forward` takes. Encoding that again changes nothing."""
        raise NotImplementedError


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


def points_of(
    embedding: nn.Module | None,
    inputs: Tensor,
    leading: int,
    name: str,
    validate: bool,
    places: Tensor | None = None,
) -> Tensor:
    """Points (*leading dimensions, D). The embedding always sees a plain batch of rows.

    Errors call the inputs `name`, and number their rows by `places`.
    """
    if embedding is None:
        points = cast(inputs, precision(inputs))
        return points if points.ndim == leading + 1 else points.flatten(leading)
    rows = inputs.reshape(math.prod(inputs.shape[:leading]), *inputs.shape[leading:])
    chunks: Sequence[Tensor] = [rows]
    if not torch.is_grad_enabled() and is_concrete() and len(rows) > 64 and is_repeatable(embedding):
        chunks = rows.split(max(1, min(CHUNK_ROWS, CHUNK_ELEMENTS // rows[0].numel())))
    parts: list[Tensor] = []
    for chunk in chunks:
        try:
            part = embed(embedding, chunk)
        except InvalidInputError as error:
            row = error.args[1] + sum(map(len, parts))
            raise InvalidInputError(
                error.args[0], row if places is None else int(places[row]), error.args[2]
            ) from None
        if not isinstance(part, Tensor) or part.shape[:1] != chunk.shape[:1]:
            got = f"shape {tuple(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
            raise ValueError(
                f"the embedding must return a tensor with a row for each of {len(chunk)} inputs; got {got}"
            )
        parts.append(part)
    points = parts[0] if len(parts) == 1 else torch.cat(parts)
    points = points.reshape(*inputs.shape[:leading], math.prod(points.shape[1:]))
    if validate:
        require_finite(points, f"the embedding of {name}", leading, places)
    return points


def _is_foreign(module: nn.Module) -> bool:
    return not isinstance(module, Embedding | nn.Sequential | nn.ModuleList)


def head(embedding: nn.Module | None) -> nn.Module | None:
    """The module that meets the inputs: the first of a `Sequential`."""
    while isinstance(embedding, nn.Sequential) and len(embedding):
        embedding = embedding[0]
    return embedding


def declared(embedding: nn.Module | None, attribute: str) -> int | None:
    """`input_ndim` or `intrinsic_dimension`, which a `Sequential` takes from its first module."""
    return getattr(head(embedding), attribute, None)


def is_repeatable(embedding: nn.Module | None) -> bool:
    """Whether no call could differ or leave a trace, as in training mode or before a table is learned."""
    return embedding is None or not any(
        not module.is_learned if isinstance(module, TableReader) else module.training and _is_foreign(module)
        for module in embedding.modules()
    )


def input_dtype(embedding: nn.Module | None, inputs: Tensor) -> torch.dtype:
    """The dtype in which `embedding` takes `inputs`: torch's own layers insist on that of their weights."""
    modules = [] if embedding is None or isinstance(embedding, Embedding) else embedding.modules()
    for module in filter(_is_foreign, modules):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return inputs.dtype
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                return parameter.dtype
    return precision(inputs)
