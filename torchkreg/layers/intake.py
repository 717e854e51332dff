"""The checks that all data go through on their way into a layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.data import Copies, Data, stand_ins
from torchkreg.embeddings.base import TableReader, declared, head
from torchkreg.manifolds.output import OutputSpace


def reader_of(embedding: nn.Module | None) -> TableReader | None:
    """The module that encodes raw inputs for `embedding`, if it has one."""
    return first if isinstance(first := head(embedding), TableReader) else None


def learn_columns(embedding: nn.Module | None, x: Any, weights: Any, again: bool) -> None:
    """Show a support's inputs to a reader that has seen none, or to any reader if it may learn `again`."""
    if (reader := reader_of(embedding)) is not None and (again or not reader.is_learned):
        reader.learn(x, weights)


def faults(inputs: Tensor, embedding: nn.Module | None) -> Tensor:
    """Where `inputs` are not finite, other than in the missing cells that a reader accepts."""
    return ~inputs.isfinite() if reader_of(embedding) is None else inputs.isinf()


def require_finite(inputs: Tensor, embedding: nn.Module | None, name: str, leading: int) -> None:
    if reader_of(embedding) is None:
        checks.require_finite(inputs, name, leading)
    elif (wrong := faults(inputs, embedding)).any():
        place = f"column {int(wrong.nonzero()[0, -1])}, {checks.first_row(wrong, leading)}"
        raise ValueError(f"{name} has an infinite value in {place}")


def as_data(
    x: Any,
    y: Any,
    weights: Any,
    output: OutputSpace | None,
    device: torch.device,
    *,
    batch_dims: int | None = 0,
    embedding: nn.Module | None = None,
    validate: bool = True,
) -> Data:
    """Checked inputs, targets and weights, on the device of `x` unless that is the CPU, and else on `device`.

    Targets are moved exactly onto the `output`. Nothing is asked of what a row of weight 0 holds.
    """
    reader = reader_of(embedding)
    x = checks.as_tensor(x, "x") if reader is None else reader.encode(x, "x", weights)
    y = checks.as_tensor(y, "y")
    checks.require_rows(x, "x")
    checks.require_rows(y, "y")
    x = checks.cast(x, device) if x.is_cpu else x
    if batch_dims is None:
        leading = 1 if x.ndim <= 2 else _leading(x, y, declared(embedding, "input_ndim"), output)
    else:
        leading = 1 + checks.count(batch_dims, "batch_dims", 0)
    x, y = x.unsqueeze(-1) if x.ndim == leading else x, checks.cast(y, x.device)
    if x.shape[:leading] != y.shape[:leading] or y.ndim < leading:
        raise ValueError(f"x and y must have the same rows; got shapes {tuple(x.shape)} and {tuple(y.shape)}")
    weights = checks.as_weights(weights, x.shape[:leading], validate, x.device)
    data = Data(x, y, weights, None, leading)
    return checked(data, output, embedding) if validate else data


def checked(data: Data, output: OutputSpace | None, embedding: nn.Module | None) -> Data:
    """`data`, whose rows of positive weight are finite, with their targets exactly on the `output`."""
    absent = None if data.weights is None or data.weights.all() else data.weights == 0

    def unless_absent(rows: Tensor, others: Any) -> Tensor:
        return (
            rows
            if absent is None
            else torch.where(absent[(..., *[None] * (rows.ndim - data.leading))], others, rows)
        )

    require_finite(unless_absent(data.inputs, 0), embedding, "x", data.leading)
    checks.require_finite(unless_absent(data.targets, 0), "y", data.leading)
    if output is None:
        return data
    y = data.targets if absent is None else stand_ins(data.targets, ~absent * 1)
    return replace(data, targets=unless_absent(on_manifold(y, data.leading, output, "y"), data.targets))


def on_manifold(y: Tensor, leading: int, output: OutputSpace | None, name: str) -> Tensor:
    """Targets with `leading` batches and rows, moved exactly onto the `output` if there is one."""
    if output is None:
        return y
    points = y.unsqueeze(-1) if y.ndim == leading else y
    points = output.check(points, name)
    if points.dtype != torch.float64 and output.manifold.needs_float64(points):
        points = output.check(points.double(), name)
    return points.reshape(y.shape).to(checks.precision(points))


def _leading(x: Tensor, y: Tensor, input_ndim: int | None, output: OutputSpace | None) -> int:
    """The most dimensions that x and y share, and that leave a whole input and a whole target."""
    if output is not None and not output.takes_scalars and y.ndim > output.point_ndim:
        return min(x.ndim - 1, y.ndim - output.point_ndim)
    if input_ndim is not None:
        return max(1, x.ndim - input_ndim)
    shared = [k for k in range(1, min(x.ndim, y.ndim + 1)) if x.shape[:k] == y.shape[:k]] or [1]
    # Sizes can agree by chance, as with one channel and one target. Inputs are then vectors or images.
    return next((k for k in reversed(shared[-2:]) if x.ndim - k in (1, 3)), shared[-1])


def as_query(
    query: Any, inputs: Tensor, leading: int, columns: list[str] | None, embedding: nn.Module | None
) -> Tensor:
    """`query` as (..., *input shape), for a support of `inputs` with `leading` batches and rows."""
    shape, reader = inputs.shape[leading:], reader_of(embedding)
    if reader is None or not reader.is_learned:
        tensor = checks.as_tensor(checks.by_name(query, columns, "query"), "query")
    else:
        tensor = reader.encode(query, "query")
    if inputs.is_floating_point() and (
        isinstance(query, list | tuple | float) or not tensor.is_floating_point()
    ):
        tensor = tensor.to(inputs.dtype)  # These have no precision of their own.
    if tensor.ndim <= 1 and shape == (1,):
        return tensor.unsqueeze(-1)
    if tensor.shape[-len(shape) :] != shape:
        raise ValueError(f"query has shape {tuple(tensor.shape)}, but each row of x has shape {tuple(shape)}")
    return tensor


def unseen(data: Data, stored: Data) -> Data:
    """Validation `data` with copies merged, and without any copy of a `stored` row."""
    if data.targets.shape[1:] != stored.targets.shape[1:]:
        raise ValueError(
            f"each validation target has shape {tuple(data.targets.shape[1:])}, "
            f"but each row of y has shape {tuple(stored.targets.shape[1:])}"
        )
    both = Data(torch.cat([stored.inputs, data.inputs]), torch.cat([stored.targets, data.targets]))
    if (copies := Copies.of(both)) is None:
        return data
    if not len(new := (copies.first >= len(stored)).nonzero()[:, 0]):
        raise ValueError("every validation row is a copy of a row that the model was fitted on")
    return copies.merged(both)[new]
