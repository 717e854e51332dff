"""The processes that hold a support's rows between them.

With several, every method that exchanges data is collective: all ranks call it, in the same order.
Gradients are those of the sum of all ranks' losses, so DDP, which averages them, descends the mean.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchkreg.core.sampling import stratified


class Ranks:
    """One process, for which the collectives do nothing. `distributed.ProcessRanks` stands for several.

    Attributes:
        even_queries: Whether all ranks promise to pass equally many queries, which spares a GPU a wait.
    """

    rank, size, even_queries = 0, 1, False

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, differentiably."""
        return tensor

    def largest(self, tensor: Tensor) -> Tensor:
        """The maximum over ranks, without a graph."""
        return tensor.detach()

    def objects(self, value: Any) -> list[Any]:
        """Each rank's small Python `value`."""
        return [value]

    def broadcast(self, rows: Tensor, source: int = 0, count: int | None = None) -> Tensor:
        """The `rows` of rank `source`, which has `count` of them, without a graph."""
        return rows.detach()

    def counts(self, rows: Tensor) -> list[int]:
        """Each rank's `len(rows)`."""
        return [len(rows)]

    def gather(self, rows: Tensor, counts: list[int] | None = None) -> Tensor:
        """The `rows` of all ranks in turn, differentiably."""
        return rows

    def collect(self, rows: Tensor, everywhere: bool = True) -> Tensor:
        """`gather` to the CPU, in bounded device memory: `everywhere`, or else only on the first rank."""
        return rows.cpu()

    def take(self, rows: Tensor, index: Tensor) -> Tensor:
        """`gather(rows)[index]`, for an index that all ranks share, moving only those rows."""
        return rows[index]

    def sample(self, most: int, *tensors: Tensor | None) -> list[Any]:
        """The same rows, `most` at most, of each of the gathered `tensors`."""
        assert tensors[0] is not None
        if (total := sum(self.counts(tensors[0]))) <= most:
            return [None if rows is None else self.gather(rows) for rows in tensors]
        index = stratified(total, most).to(tensors[0].device)
        return [None if rows is None else self.take(rows, index) for rows in tensors]

    def any(self, flag: bool) -> bool:
        return any(self.objects(flag))

    def split(self, rows: int) -> list[int]:
        """How many of `rows` each rank takes in an even split."""
        if rows < self.size:
            raise ValueError(f"{rows} rows cannot be sharded over {self.size} ranks: each needs at least one")
        return [rows // self.size + (rank < rows % self.size) for rank in range(self.size)]

    def own(self, counts: list[int]) -> slice:
        """This rank's part of the gathered rows, where the ranks hold `counts` in turn."""
        return slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def together(
        self, estimate: Callable[[Tensor, Any], Tensor], query: Tensor, groups: Tensor | None = None
    ) -> Tensor:
        """`estimate` on the queries (..., D) and groups (...) of all ranks: this rank's rows of it."""
        return estimate(query, groups)


ONE_PROCESS = Ranks()
