"""Checked rows of data, whatever their source."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from torchkreg.core import checks
from torchkreg.core.copies import first_copies
from torchkreg.core.sampling import seeded, shuffled, stratified


@dataclass(frozen=True)
class Rows:
    """Inputs `x` (n, ...), and where known the targets `y` (n, ...), int64 `groups` and `weights` (n,).

    Attributes:
        y: A tensor, or an array of class labels.
        inputs: The names of the columns or arrays that `x` came from.
        targets: The same for `y`.
        dataset: Where training reads each input afresh, so that random transforms apply.
        present: Each row's index in the source, if rows of weight 0 were dropped from it.
    """

    x: Tensor
    y: Any = None
    groups: Tensor | None = None
    weights: Tensor | None = None
    inputs: list[str] | None = None
    targets: list[str] | None = None
    dataset: Dataset | None = None
    present: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        index = rows.numpy() if isinstance(rows, Tensor) else rows
        parts = {name: getattr(self, name) for name in ("x", "y", "groups", "weights")}
        taken: dict[str, Any] = {name: None if part is None else part[index] for name, part in parts.items()}
        dataset = None if self.dataset is None else Subset(self.dataset, np.arange(len(self))[index].tolist())
        return replace(self, **taken, dataset=dataset, present=None)

    @property
    def has_named_inputs(self) -> bool:
        """Whether each column of `x` (n, D) has a name of its own."""
        return self.x.shape[1:] == (len(self.inputs or ()),)

    def ids(self, rows: Tensor) -> Tensor:
        """The groups of some `rows`. Without groups, each row is its own."""
        return rows if self.groups is None else self.groups[rows]

    def sample(self, most: int, seed: int) -> Tensor:
        """The rising indices of about `most` rows, among which every row has support outside its group."""
        rows = stratified(len(self), most, seeded(seed))
        if ((seen := self.ids(rows)) != seen[0]).any():
            return rows
        return torch.cat([rows, self._two_groups]).unique()

    @cached_property
    def _two_groups(self) -> Tensor:
        """Two rows from different groups."""
        ids = self.ids(torch.arange(len(self)))
        if not len(others := (ids != ids[0]).nonzero()[:, 0]):
            raise ValueError(checks.TWO_GROUPS)
        return torch.tensor([0, others[0]])

    def with_copies_grouped(self) -> Self:
        """These rows, with each copy in the group of its original, so that neither predicts the other."""
        y = self.y if isinstance(self.y, Tensor) else checks.as_groups(self.y, "y")
        first = first_copies(self.x, y)
        return self if first is None else replace(self, groups=self.ids(first))

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """The rest, and about `share` of the rows at random. Both keep their order, and share no group."""
        _, members, sizes = self.ids(torch.arange(len(self))).unique(return_inverse=True, return_counts=True)
        if len(sizes) < 3:
            raise ValueError(f"holding out rows needs at least three, in different groups; got {len(sizes)}")
        order = shuffled(len(sizes), "cpu", seeded(seed))
        count = int((sizes[order].cumsum(0) - sizes[order] / 2 <= share * len(self)).sum())
        held = torch.isin(members, order[: min(max(count, 1), len(sizes) - 2)])
        return self[(~held).nonzero()[:, 0]], self[held.nonzero()[:, 0]]


def numbers(data: Any, name: str) -> Tensor:
    """A finite tensor (n, ...) on the CPU, from any array."""
    if not isinstance(data, Tensor | list | tuple) and np.asarray(data).dtype.kind in "OUS":
        cells = np.asarray(data)
        for index, cell in np.ndenumerate(cells):
            if isinstance(cell, str | bytes):
                raise ValueError(
                    f"{name} has the text {str(cell)!r} in row {index[0]}, where a number is needed"
                )
    tensor = checks.as_tensor(data, name).detach().cpu()
    checks.require_rows(tensor, name)
    checks.require_finite(tensor, name)
    return tensor


def labels(data: Any, name: str) -> np.ndarray:
    """One label (n,) for each row, none of them missing."""
    array = np.asarray(data.cpu() if isinstance(data, Tensor) else data)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"{name} must hold one label for each row; got shape {array.shape}")
    checks.as_groups(array, name)
    return array
