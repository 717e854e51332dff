"""Turn users' data into tensors, and refuse what is wrong with a message that names the cause."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

TWO_GROUPS = (
    "leave-one-out needs at least two rows, in different groups, with positive weight, that are not copies"
)


def unmasked(data: Any, dtype: type = float) -> Any:
    """`data` with NaN in any masked cells, which NumPy's conversions would silently uncover."""
    if isinstance(data, list | tuple) and data and np.ma.isMaskedArray(data[0]):
        data = np.ma.array(data)
    return np.ma.filled(data.astype(dtype), np.nan) if np.ma.is_masked(data) else data


def as_tensor(data: Any, name: str) -> Tensor:
    """A tensor from a tensor, array, list or data frame. It may share memory with `data`."""
    if isinstance(data, Tensor):
        tensor = data if type(data) is Tensor or torch.compiler.is_compiling() else _plain(data)
    elif isinstance(data, list | tuple) and data and all(isinstance(row, Tensor) for row in data):
        tensor = torch.stack(list(data))
    else:
        try:
            array = np.asarray(unmasked(data))
            if array.dtype.kind == "U":
                array.astype(float)  # Text is refused anyway, but this error names a stray word.
            array = array.astype(float) if array.dtype == object else array
            tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError) as error:
            hint = ". For classes, use KernelRidgeDiscriminant or one-hot columns" if name == "y" else ""
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}{hint}") from None
    if tensor.is_complex():
        raise ValueError(f"{name} must be real; pass torch.view_as_real({name})")
    return tensor


def _plain(tensor: Tensor) -> Tensor:
    """Drop geoopt's subclasses, which would otherwise spread to the results, and keep the graph."""
    return tensor.as_subclass(Tensor) if hasattr(tensor, "manifold") else tensor


def column_names(data: Any) -> list[str] | None:
    return [str(column) for column in data.columns] if hasattr(data, "columns") else None


def by_name(data: Any, columns: list[str] | None, name: str) -> Any:
    """The `columns` of a data frame, or of one of its rows, in that order. Other data are left alone."""
    if columns is None or isinstance(data, Tensor):
        return data
    labels = getattr(data, "columns", None)
    if labels is None and hasattr(data, "iloc"):  # A series is a row if its labels are names of columns.
        named = len(columns) > 1 and any(isinstance(label, str) for label in data.index)
        covers = set(columns) <= set(map(str, data.index)) and (len(columns) > 1 or len(data) == 1)
        labels = data.index if named or covers else None
    if labels is None or [str(label) for label in labels] == columns:
        return data
    known = {str(label): label for label in labels}
    return data[pick(known, columns, name)]


def pick(known: Mapping[str, Any], columns: list[str], name: str) -> list[Any]:
    """What is `known` of each of the `columns`."""
    if missing := [column for column in columns if column not in known]:
        raise ValueError(f"{name} lacks the columns {missing}, which the model was fitted on")
    return [known[column] for column in columns]


def first_row(wrong: Tensor, leading: int, places: Tensor | None = None) -> str:
    *batch, row = wrong.nonzero()[0, :leading].tolist() or [0]
    return f"row {row if places is None else int(places[row])}" + (
        f" of batch {tuple(batch)}" if batch else ""
    )


def require_finite(tensor: Tensor, name: str, leading: int = 1, places: Tensor | None = None) -> None:
    """`leading` counts the batch dimensions and the rows. `places` are the rows' numbers for the user."""
    if not math.isfinite(tensor.sum().item()) and (wrong := ~tensor.isfinite()).any():
        raise ValueError(f"{name} has a NaN or infinite value in {first_row(wrong, leading, places)}")


def require_rows(tensor: Tensor, name: str) -> None:
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(f"{name} is empty: it has shape {tuple(tensor.shape)}, and needs at least one row")


def require_shape(tensor: Tensor, name: str, shape: tuple[int, ...], reason: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {reason} needs {tuple(shape)}")


def require_weights(weights: Tensor, name: str) -> None:
    require_finite(weights, name, weights.ndim)
    if (negative := weights < 0).any():
        raise ValueError(f"{name} is negative in {first_row(negative, weights.ndim)}")
    if (weights == 0).all(-1).any():
        raise ValueError(f"{name} is zero in every row")


def require_batches(query: tuple[int, ...], support: tuple[int, ...], name: str) -> None:
    if any(a != b and a != 1 and b != 1 for a, b in zip(query[::-1], support[::-1], strict=False)):
        raise ValueError(
            f"query has batch shape {tuple(query)}, which does not fit the {tuple(support)} of {name}"
        )


def with_support(mean: Tensor, log_mass: Tensor, validate: bool) -> Tensor:
    """Refuse rows of `mean` (..., m, C) that had no support, or make them NaN if values cannot be read."""
    alone = log_mass == -torch.inf
    if not validate:
        return mean.masked_fill(alone.unsqueeze(-1), torch.nan)
    if alone.any():
        raise ValueError(
            f"the query in {first_row(alone, alone.ndim)} has no support left without its own group; "
            + TWO_GROUPS
        )
    return mean


def positive_number(value: Any, name: str) -> float:
    try:
        number = float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be a positive number; got {value!r}") from None
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite; got {number}")
    return number


def count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}")
    return int(value)


def size(value: Any, name: str, least: int = 1) -> int | None:
    """A `count` that may be left None."""
    return None if value is None else count(value, name, least)


def one_of(value: Any, name: str, options: Iterable[Any]) -> Any:
    """The option that equals `value`."""
    for option in (options := list(options)):
        if value == option:
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(str, options))}; got {value!r}")


def as_weights(
    weights: Any, rows: tuple[int, ...], validate: bool = True, device: torch.device | None = None
) -> Tensor | None:
    if weights is None:
        return None
    weights = as_tensor(weights, "sample_weight")
    require_shape(weights, "sample_weight", rows, "one weight for each row of x")
    if validate:
        require_weights(weights, "sample_weight")
    return weights.to(device, precision(weights))


def as_ids(groups: Any, name: str, rows: tuple[int, ...], device: torch.device) -> Tensor:
    """Groups that must be integers already, since they are matched with others."""
    ids = as_tensor(groups, name)
    if ids.is_floating_point():
        raise ValueError(f"{name} must hold integers; got {ids.dtype}")
    require_shape(ids, name, rows, "one group for each row")
    return ids.to(device, torch.int64)


def as_groups(groups: Any, name: str) -> Tensor:
    """Integer ids from labels of any kind. Integers keep their values."""
    if isinstance(groups, Tensor) and not groups.is_floating_point():
        return groups.long()
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else unmasked(groups, object))
    if labels.dtype.kind in "iub":
        return torch.from_numpy(labels.astype(np.int64))
    ids: dict[Any, int] = {}
    codes = []
    for row, label in enumerate(labels.ravel().tolist()):
        if label is None or (label == label) is not True:
            raise ValueError(f"{name} has a missing value in row {row}")
        codes.append(ids.setdefault(label, len(ids)))
    return torch.tensor(codes, dtype=torch.int64).view(labels.shape)


def cast(tensor: Tensor, target: torch.dtype | torch.device) -> Tensor:
    """`tensor.to(target)`, without the microseconds that it takes to do nothing."""
    return tensor if target in (tensor.dtype, tensor.device) else tensor.to(target)


def precision(*tensors: Tensor) -> torch.dtype:
    """The dtype that sums over these data run in: float32, unless they hold float64 or only integers."""
    narrow = False
    for tensor in tensors:
        if tensor.dtype is torch.float64:
            return torch.float64
        narrow = narrow or tensor.is_floating_point()
    return torch.float32 if narrow else torch.float64
