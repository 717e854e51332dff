"""A table's schema, and the numbers and features that follow from it."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchkreg.core import checks, plain
from torchkreg.core.modules import evaluating, transaction
from torchkreg.core.statistics import column_means
from torchkreg.embeddings import cells
from torchkreg.embeddings.base import Embedding, embed, points_of
from torchkreg.embeddings.cells import Cells, Column

ONE_HOT_LEVELS = 64
# The other levels are points of a torus, at the multiples of these irrational angles. They spread evenly,
# so any two are about as far apart as one-hot levels are, in 16 features however many they are.
RARE_ANGLES = tuple(math.tau * math.sqrt(prime) for prime in (2, 3, 5, 7, 11, 13, 17, 19))
PERIODS = 365.2425, 7.0, 1.0  # Days.


@dataclass(frozen=True)
class Group:
    """Features that share one scale.

    Attributes:
        kind: "levels", "boolean", "cycle", "manifold", or "missing" for an indicator.
        columns: Those that they come from.
        argument: A cycle's period; or a manifold's index, and a valid point to embed for a missing one.
        mean: The features' mean over the training rows that have them.
        factor: What they are multiplied by, once centred.
    """

    kind: str
    columns: list[int]
    argument: Any = None
    mean: list[float] = field(default_factory=list)
    factor: float = 1.0


class Columns(Embedding):
    """Learns what a table's columns hold, and turns them into numbers. It has nothing of its own to train.

    Columns that did not vary in training give no number and no feature.

    Args:
        manifolds: An embedding for each of some columns, or tuples of columns, by name or index.
        categories: Columns of numbers to treat as categories.

    Attributes:
        schema: A `Column` for each column, or none before `learn`.
        groups: The `Group`s of features, in their order.
        number_columns: The column (A,) of each number.
        feature_columns: The column (B,) of each feature. For a manifold, that is its first.
        feature_groups: The index (B,) of each feature's group.
    """

    number_columns: Tensor
    feature_columns: Tensor
    feature_groups: Tensor
    _medians: Tensor
    _means: Tensor
    _levels: Tensor  # Each category column's codes, in rising order
    _ranks: Tensor  # Their places among its levels
    _angles: Tensor

    def __init__(self, manifolds: Mapping[Any, nn.Module] | None = None, categories: Any = ()) -> None:
        super().__init__()
        manifolds = {} if manifolds is None else manifolds
        if not isinstance(manifolds, Mapping) or not all(
            isinstance(m, nn.Module) for m in manifolds.values()
        ):
            raise TypeError(
                f"manifolds must map columns to embeddings, as in {{(0, 1): LonLat()}}; got {manifolds!r}"
            )
        self.manifolds = nn.ModuleList(manifolds.values())
        self.manifold_keys, self.categories = [*map(_keys, manifolds)], _keys(categories)
        self.register_buffer("number_columns", torch.empty(0), persistent=False)
        self._adopt([], False, [], [], [])

    @property
    def names(self) -> list[str]:
        """The columns' names. Those of an array are "0", "1" and so on."""
        return [column.name for column in self.schema]

    def matches(self, data: Any) -> bool:
        """Whether `data` has just the columns that were learned."""
        if (names := cells.names_of(data)) is not None:
            return self.has_names and sorted(names) == sorted(self.names)
        return bool(self.schema) and len(cells.split(data, "x", None, None)[0]) == len(self.schema)

    # ---- Learning

    def learn(self, data: Any, weights: Any = None) -> None:
        """Take the schema from a data frame, a dict of columns or an array, with any `weights` (n,)."""
        given, (raw, shape) = cells.names_of(data), cells.split(data, "x", None, None)
        if not raw or not math.prod(shape):
            raise ValueError(f"x is empty: it has {math.prod(shape)} rows and {len(raw)} columns")
        names, table = given or [*map(str, range(len(raw)))], [*map(Cells, raw)]
        weights = checks.as_weights(weights, tuple(shape))
        weights = torch.ones(shape) if weights is None else weights.detach()
        present = weights.flatten().numpy(force=True) > 0
        spaces, categories = (
            [_places(keys, names) for keys in self.manifold_keys],
            _places(self.categories, names),
        )
        schema = [Column.of(names[k], table[k], present, k in categories) for k in range(len(names))]
        x = np.stack([c.encode(found, "x", present) for c, found in zip(schema, table, strict=True)], -1)
        with transaction(self, ()), evaluating(self), torch.inference_mode(False), torch.no_grad():
            self._adopt(schema, given is not None, [], [], [])
            rows = torch.from_numpy(present.nonzero()[0]).to(self.number_columns.device)
            weights = weights.flatten().to(rows.device, torch.float64)[rows]
            self._measure(torch.from_numpy(x[present]).to(rows.device), weights, rows, spaces)

    def _measure(self, x: Tensor, weights: Tensor, rows: Tensor, spaces: list[list[int]]) -> None:
        """Find the numbers and groups in the present `rows` x. `spaces` are the manifolds' columns."""
        numbers, medians, groups = [], [], []
        for index, columns in enumerate(spaces):
            groups += self._manifold(index, columns, x, rows)
        for k in sorted(set(range(len(self.schema))).difference(*spaces)):
            column, known = self.schema[k], ~x[:, k].isnan()
            if column.levels is not None:
                groups += [Group("levels", [k])] if column.levels else []
            elif column.kind == cells.BOOLEAN:
                groups.append(Group("boolean", [k]))
            elif _varies(values := x[known, k]):
                numbers.append(k)
                medians.append(_median(values, weights[known]))
                groups += (
                    [Group("cycle", [k], p) for p in _periods(values)] if column.kind == cells.DATE else []
                )
            groups.append(Group("missing", [k]))
        measured = (_measured(group, *self._features(group, x), weights) for group in groups)
        groups = [group for group in measured if group is not None]
        if not numbers and not groups:
            raise ValueError(
                "no column of x tells its rows apart: each is constant, empty or text that never repeats"
            )
        self._adopt(self.schema, self.has_names, numbers, medians, groups)

    def _manifold(self, index: int, columns: list[int], x: Tensor, rows: Tensor) -> list[Group]:
        embedding, complete = self.manifolds[index], ~x[:, columns].isnan().any(1)
        for column in (self.schema[k] for k in columns if self.schema[k].kind == cells.TEXT):
            raise ValueError(f"column {column.name!r} holds text, but {embedding!r} needs numbers")
        if not len(inputs := x[:, columns][complete]):
            return []
        points_of(embedding, inputs, 1, "x", True, rows[complete])  # So that an error names the user's row.
        return [Group("manifold", columns, [index, inputs[0].tolist()]), Group("missing", columns)]

    def _adopt(
        self,
        schema: list[Column],
        has_names: bool,
        numbers: list[int],
        medians: list[float],
        groups: list[Group],
    ) -> None:
        self.schema, self.has_names, self.groups = schema, has_names, groups
        self._numbers = {"numbers": numbers, "medians": medians}
        levels: list[tuple[float, int]] = []
        self._starts = []
        for column in schema:
            self._starts.append(len(levels))
            ranked = enumerate(column.levels or ())
            levels += sorted((rank if column.kind == cells.TEXT else level, rank) for rank, level in ranked)
        features = [(index, group) for index, group in enumerate(groups) for _ in group.mean]
        integers = {
            "number_columns": numbers,
            "feature_columns": [group.columns[0] for _, group in features],
            "feature_groups": [index for index, _ in features],
            "_ranks": [rank for _, rank in levels],
        }
        reals = {
            "_medians": medians,
            "_means": [mean for group in groups for mean in group.mean],
            "_levels": [code for code, _ in levels],
            "_angles": [angle % math.tau for angle in RARE_ANGLES],
        }
        device = self.number_columns.device
        with torch.inference_mode(False):
            for name, values in (integers | reals).items():
                tensor = torch.tensor(
                    values, dtype=torch.int64 if name in integers else torch.float64, device=device
                )
                self.register_buffer(name, tensor, persistent=False)

    # ---- Encoding

    def encode(self, data: Any, name: str = "the input", weights: Any = None) -> Tensor:
        """One number (..., columns) for each cell of `data`. A tensor or numeric array stays as it is.

        A missing cell is NaN, text is the index of its level or −1, and times are in days. Categories that
        are numbers are their own codes. Nothing is asked of a row whose entry of `weights` (n,) is 0.
        """
        if not (width := len(self.schema)):
            raise RuntimeError("the columns are not known yet: call learn(data), or fit a layer")
        if cells.is_numeric(data):
            x = checks.as_tensor(data, name)
            x = checks.cast(x.unsqueeze(-1) if x.ndim <= 1 and width == 1 else x, checks.precision(x))
            self._require_width(x.shape[-1] if x.ndim else 1, name)
            return x
        raw, shape = cells.split(data, name, self.names if self.has_names else None, width)
        self._require_width(len(raw), name)
        weights, table = checks.as_weights(weights, tuple(shape)), [*map(Cells, raw)]
        present = True if weights is None else weights.flatten().numpy(force=True) > 0
        encoded = [c.encode(found, name, present) for c, found in zip(self.schema, table, strict=True)]
        x = torch.from_numpy(np.stack(encoded, -1)).view(*shape, width)
        return x.float() if all(found.given.dtype == np.float32 for found in table) else x

    def _require_width(self, width: int, name: str) -> None:
        if width != len(self.schema):
            raise ValueError(f"{name} has {width} columns, but the table has {len(self.schema)}")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The numbers (..., A) and the centred features (..., B) of encoded rows (..., columns).

        A missing number is the training median. Missing features, and those of an unseen level, are 0.
        """
        numbers = x.index_select(-1, self.number_columns)
        numbers = torch.where(numbers.isnan(), self._medians.to(x.dtype), numbers)
        parts, start = [x[..., :0]], 0
        for group in self.groups:
            (features, absent), stop = self._features(group, x), start + len(group.mean)
            parts.append(
                ((features - self._means[start:stop].to(x.dtype)) * group.factor).masked_fill(absent, 0)
            )
            start = stop
        return numbers, torch.cat(parts, -1)

    def _features(self, group: Group, x: Tensor) -> tuple[Tensor, Tensor]:
        """A group's features (..., k), and where (..., 1) a row has none."""
        inputs = torch.stack([x[..., k] for k in group.columns], -1)
        missing = inputs.isnan().any(-1, keepdim=True)
        if group.kind == "missing":
            return missing.to(x.dtype), torch.zeros_like(missing)
        if group.kind == "manifold":
            index, stand_in = group.argument
            inputs = torch.where(missing, inputs.new_tensor(stand_in), inputs)
            features = embed(self.manifolds[index], inputs.reshape(-1, len(stand_in)))
            features = features.flatten(1).to(x.dtype)
            return features.reshape(*x.shape[:-1], features.shape[-1]), missing
        if group.kind == "levels":
            return self._of_levels(group.columns[0], inputs)
        inputs = inputs.masked_fill(missing, 0)  # NaN would spread to the gradients.
        if group.kind == "cycle":
            return _circle(inputs.fmod(group.argument) * (math.tau / group.argument)), missing
        return inputs, missing

    def _of_levels(self, column: int, codes: Tensor) -> tuple[Tensor, Tensor]:
        start, count = self._starts[column], len(self.schema[column].levels or ())
        levels = self._levels[start : start + count].to(codes.dtype)
        places = torch.searchsorted(levels, codes.detach().contiguous()).clamp_max(count - 1)
        ranks = self._ranks[start : start + count][places]
        features = (ranks == torch.arange(min(count, ONE_HOT_LEVELS), device=codes.device)).to(codes.dtype)
        if count > ONE_HOT_LEVELS:
            rare = _circle(ranks * self._angles) * (ranks >= ONE_HOT_LEVELS) / math.sqrt(len(RARE_ANGLES))
            features = torch.cat([features, rare.to(codes.dtype)], -1)
        return features, levels[places] != codes

    # ---- Saving

    def get_extra_state(self) -> Tensor:
        parts = {"schema": [*map(asdict, self.schema)], "groups": [*map(asdict, self.groups)]}
        return plain.encode({**parts, "has_names": self.has_names, **self._numbers})

    def set_extra_state(self, state: Tensor) -> None:
        saved = plain.decode(state)
        schema, groups = [Column(**c) for c in saved.pop("schema")], [Group(**g) for g in saved.pop("groups")]
        self._adopt(schema, groups=groups, **saved)


def _keys(columns: Any) -> list[str | int]:
    """Names and indices as plain values, from one or several."""
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    try:
        return [
            str(k) if isinstance(k, str) else operator.index(k) for k in (columns if several else [columns])
        ]
    except TypeError:
        raise TypeError(f"a column is given by its name or its index; got {columns!r}") from None


def _places(keys: list[str | int], names: list[str]) -> list[int]:
    for key in keys:
        if str(key) not in names and key not in range(len(names)):
            raise ValueError(f"x has no column {key!r}. It has {', '.join(map(repr, names[:50]))}")
    return [names.index(str(key)) if str(key) in names else int(key) for key in keys]


def _varies(rows: Tensor) -> bool:
    return bool((rows != rows[:1]).any())


def _median(values: Tensor, weights: Tensor) -> float:
    values, order = values.sort()
    below = weights[order].cumsum(0)
    return values[torch.searchsorted(below, below[-1] / 2)].item()


def _periods(days: Tensor) -> list[float]:
    """Those that the dates span, and sample at least twice."""
    days = days.unique()
    return [period for period in PERIODS if 2 * days.diff().min() <= period <= days[-1] - days[0]]


def _circle(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], -1)


def _measured(group: Group, features: Tensor, absent: Tensor, weights: Tensor) -> Group | None:
    """`group` with the mean and factor of its training `features` (n, k), or None if they are constant."""
    known = ~absent[:, 0]
    if not _varies(features := features[known]):
        return None
    mean, shares = column_means(features, weights[known]), weights[known] / weights[known].sum()
    variance = (shares @ (features - mean).square()).sum().item()
    return replace(group, mean=mean[0].tolist(), factor=variance**-0.5 if group.kind == "manifold" else 1.0)
