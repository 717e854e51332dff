"""Take data in, embed it and store it, as the support of a reduction."""

import math
from typing import Any, ClassVar, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.tracing import is_concrete, needs_graph, without_autocast
from torchkreg.embeddings.base import declared, embed, embed_in_chunks, is_repeatable
from torchkreg.layers.fingerprint import PROBE_ROWS, Fingerprint
from torchkreg.layers.stored import StoredModule
from torchkreg.manifolds.output import OutputSpace
from torchkreg.reduction import Support

KEPT_ELEMENTS = 2**10  # A plain support smaller than this is quicker to rebuild than to check.
EMBEDDING_ROWS = 2**13  # Rows embedded at a time without a graph, which bounds a network's activations.
EMBEDDING_ELEMENTS = 2**22  # The same bound, in numbers of input.


class SupportModule(StoredModule):
    """Holds the embedding, the output space and the stored rows.

    Attributes:
        validate: Whether calls check the values in their data, which makes a GPU wait for the host.
        loop: Forces a tile loop: "torch", "numba" or "triton".
    """

    FITTED: ClassVar[tuple[str, ...]] = (
        "support_inputs",
        "support_targets",
        "support_weights",
        "support_groups",
    )
    support_inputs: Tensor
    support_targets: Tensor
    support_weights: Tensor | None
    support_groups: Tensor | None

    def __init__(self, embedding: nn.Module | None, output: geoopt.Manifold | None) -> None:
        super().__init__()
        if embedding is not None and not isinstance(embedding, nn.Module):
            raise TypeError(f"embedding must be an nn.Module or None; got {embedding!r}")
        self.embedding = embedding
        self.output = None if output is None else OutputSpace(output)
        self.columns: list[str] | None = None
        self.validate = True
        self.loop: str | None = None
        self._kept: tuple[Fingerprint, Support] | None = None

    @property
    def is_fitted(self) -> bool:
        return self.support_inputs is not None

    @property
    def _checks_values(self) -> bool:
        return self.validate and is_concrete()

    def _store(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        if isinstance(x, Tensor) and not x.is_cpu:
            self.to(x.device)
        self._kept = None
        self.columns = [str(column) for column in x.columns] if hasattr(x, "columns") else None
        x, y, _ = self._as_support(x, y, leading=1)
        weights = self._as_weights(sample_weight, x.shape[:1], x.device)
        if groups is not None:
            groups = as_ids(checks.as_groups(groups, "groups"), "groups", x.shape[:1], x.device)
        for name, tensor in zip(SupportModule.FITTED, (x, y, weights, groups), strict=True):
            copied = None if tensor is None else tensor.detach().to(self.device, copy=True).contiguous()
            setattr(self, name, copied)

    def _as_support(
        self, x: Any, y: Any, leading: int | None, always_check: bool = True
    ) -> tuple[Tensor, Tensor, int]:
        """Checked inputs and targets, and how many dimensions are batches and rows, unless that is given."""
        x, y = checks.as_tensor(x, "x"), checks.as_tensor(y, "y")
        checks.require_rows(x, "x")
        checks.require_rows(y, "y")
        x = x.unsqueeze(-1) if x.ndim == 1 else x
        x = checks.cast(x, self.device) if x.is_cpu else x
        y = checks.cast(y, x.device)
        leading = leading or self._leading(x, y)
        if x.shape[:leading] != y.shape[:leading]:
            raise ValueError(
                f"x and y must have the same rows; got shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )
        if self._checks_values or always_check:
            checks.require_finite(x, "x", leading)
            checks.require_finite(y, "y", leading)
            y = self._checked_targets(y, leading, "y")
        return x, y, leading

    def _checked_targets(self, y: Tensor, leading: int, name: str) -> Tensor:
        """`y`, moved exactly onto the output manifold if there is one."""
        if self.output is None:
            return y
        points = y.unsqueeze(-1) if y.ndim == leading else y
        return self.output.check(points.to(checks.precision(y)), name).reshape(y.shape)

    def _leading(self, x: Tensor, y: Tensor) -> int:
        if self.output is not None and not self.output.takes_scalars and y.ndim > self.output.point_ndim:
            return min(x.ndim - 1, y.ndim - self.output.point_ndim)
        if (input_ndim := declared(self.embedding, "input_ndim")) is not None:
            return max(1, x.ndim - input_ndim)
        shared = [k for k in range(1, min(x.ndim, y.ndim + 1)) if x.shape[:k] == y.shape[:k]] or [1]
        # Sizes can agree by chance, as with one channel and one target. Inputs are then vectors or images.
        return next((k for k in reversed(shared[-2:]) if x.ndim - k in (1, 3)), shared[-1])

    def _as_weights(self, weights: Any, rows: torch.Size, device: torch.device) -> Tensor | None:
        if weights is None:
            return None
        weights = checks.as_tensor(weights, "sample_weight")
        checks.require_shape(weights, "sample_weight", rows, "one weight for each row of x")
        if self._checks_values:
            checks.require_weights(weights, "sample_weight")
        return weights.to(device, checks.precision(weights))

    def _as_query(self, query: Any, move: bool = True) -> Tensor:
        if self.columns is not None and not isinstance(query, Tensor) and hasattr(query, "columns"):
            names = {str(column): column for column in query.columns}
            if missing := [name for name in self.columns if name not in names]:
                raise ValueError(f"query lacks the columns {missing}, which the model was fitted on")
            if [str(column) for column in query.columns] != self.columns:
                query = query[[names[name] for name in self.columns]]
        tensor, stored = checks.as_tensor(query, "query"), self.support_inputs
        if stored.is_floating_point() and (
            isinstance(query, list | tuple | float) or not tensor.is_floating_point()
        ):
            tensor = tensor.to(stored.dtype)  # These have no precision of their own.
        return shaped(tensor.to(self.device) if move else tensor, stored.shape[1:])

    def _row_ids(self) -> Tensor:
        """The groups of stored rows that were given none."""
        return torch.arange(len(self.support_inputs), device=self.support_inputs.device)

    def _embed(self, inputs: Tensor, leading: int, name: str) -> Tensor:
        """Points (*leading dimensions, D). The embedding always sees a plain batch of rows."""
        if self.embedding is None:
            points = checks.cast(inputs, checks.precision(inputs))
            return points if points.ndim == leading + 1 else points.flatten(leading)
        rows = inputs.reshape(math.prod(inputs.shape[:leading]), *inputs.shape[leading:])
        if not torch.is_grad_enabled() and is_concrete() and len(rows) > 64 and is_repeatable(self.embedding):
            step = max(1, min(EMBEDDING_ROWS, EMBEDDING_ELEMENTS // rows[0].numel()))
            points = embed_in_chunks(self.embedding, rows, step)
        else:
            points = embed(self.embedding, rows)
        if not isinstance(points, Tensor) or points.shape[:1] != rows.shape[:1]:
            got = f"shape {tuple(points.shape)}" if isinstance(points, Tensor) else type(points).__name__
            raise ValueError(
                f"the embedding must return a tensor with a row for each of {len(rows)} inputs; got {got}"
            )
        points = points.reshape(*inputs.shape[:leading], math.prod(points.shape[1:]))
        if self._checks_values:
            checks.require_finite(points, f"the embedding of {name}", leading)
        return points

    def _values(self, targets: Tensor, leading: int) -> Tensor:
        """Targets as the columns (..., n, C) that the estimate combines."""
        targets = targets.unsqueeze(-1) if targets.ndim == leading else targets
        return targets.flatten(leading) if self.output is None else self.output.embed(targets)

    def _support(
        self,
        points: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        groups: Tensor | None,
        kept: bool = False,
    ) -> Support:
        dtype = checks.precision(points, targets)
        with without_autocast(points.device):
            values = self._values(checks.cast(targets, dtype), points.ndim - 1)
        return Support(checks.cast(points, dtype), values, weights, groups, loop=self.loop, kept=kept)

    def _stored_support(self) -> Support:
        """The stored support under the current embedding. It is reused while provably current."""
        if not self.is_fitted:
            raise RuntimeError(f"this {type(self).__name__} has no support: call fit(x, y), or pass x and y")
        stored = self.support_inputs, self.support_targets, self.support_weights, self.support_groups
        inputs, targets, weights, groups = stored

        def build(kept: bool) -> Support:
            ids = self._row_ids() if groups is None else groups
            return self._support(self._embed(inputs, 1, "x"), targets, weights, ids, kept)

        # Comparing fingerprints would make a GPU wait, which `validate = False` asks us not to do.
        if not (is_concrete() and (self.validate or inputs.is_cpu) and is_repeatable(self.embedding)):
            return build(False)
        if self.embedding is None and inputs.numel() < KEPT_ELEMENTS and self.output is None:
            return build(False)
        if needs_graph(*stored, *([] if self.embedding is None else self.embedding.parameters())):
            return build(False)

        def fingerprint() -> Fingerprint:
            return Fingerprint(stored, self.embedding, lambda: self._embed(inputs[:PROBE_ROWS], 1, "x"))

        if self._kept is None or self._kept[1].loop != self.loop or not self._kept[0].matches(fingerprint()):
            with torch.inference_mode(False), torch.no_grad():
                support = build(True)  # First, so that an error describes all the rows and not the probe.
            self._kept = fingerprint(), support
        return self._kept[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._kept = None  # Otherwise it would hold memory on the old device.
        return super()._apply(*args, **kwargs)


def shaped(query: Tensor, input_shape: torch.Size) -> Tensor:
    if query.ndim <= 1 and input_shape == (1,):
        return query.unsqueeze(-1)
    if query.shape[-len(input_shape) :] != input_shape:
        raise ValueError(
            f"query has shape {tuple(query.shape)}, but each row of x has shape {tuple(input_shape)}"
        )
    return query


def as_ids(groups: Any, name: str, rows: torch.Size, device: torch.device) -> Tensor | None:
    if groups is None:
        return None
    ids = checks.as_tensor(groups, name)
    if ids.is_floating_point():
        raise ValueError(f"{name} must hold integers; got {ids.dtype}")
    checks.require_shape(ids, name, rows, "one group for each row")
    return ids.to(device, torch.int64)
