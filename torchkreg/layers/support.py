"""The stored rows of a layer, and the one cache of what follows from them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.cache import Cache, Fingerprint
from torchkreg.core.data import Copies, Data
from torchkreg.core.modules import evaluating
from torchkreg.core.ranks import ONE_PROCESS, Ranks
from torchkreg.core.tracing import is_concrete, needs_graph, untraced, without_autocast
from torchkreg.embeddings.base import is_repeatable, points_of
from torchkreg.embeddings.checked import marking_invalid
from torchkreg.estimators.embedded import Embedded
from torchkreg.layers import intake
from torchkreg.layers.saving import StoredModule
from torchkreg.manifolds.output import OutputSpace
from torchkreg.reduction import LOOPS

T = TypeVar("T")

ROWS = ("support_inputs", "support_targets", "support_weights", "support_groups")
PROBE_ROWS = 4


class SupportModule(StoredModule):
    """Holds the embedding, the output space and the stored rows. Only `store` and loading change those rows.

    Attributes:
        validate: Whether calls check the values in their data, which makes a GPU wait for the host.
        loop: Forces a tile loop: "torch", "numba" or "triton".
        columns: The names of the input columns, if they had any.
        ranks: The processes that share the rows.
    """

    FITTED: ClassVar[tuple[str, ...]] = ROWS
    support_inputs: Tensor
    support_targets: Tensor
    support_weights: Tensor | None
    support_groups: Tensor | None
    output: OutputSpace | None

    def __init__(self, embedding: nn.Module | None, output: geoopt.Manifold | None) -> None:
        super().__init__()
        self.embedding, self.output = embedding, output
        self.columns: list[str] | None = None
        self.validate, self.ranks = True, ONE_PROCESS
        self.loop: str | None = None
        self._cache = Cache()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._setting(name, value))

    def _setting(self, name: str, value: Any) -> Any:
        """`value` as the attribute `name` holds it. Constructing, loading and assigning all come this way."""
        if name == "embedding" and not isinstance(value, nn.Module | None):
            raise TypeError(f"embedding must be an nn.Module or None; got {value!r}")
        if name == "output" and value is not None:
            value = (value if isinstance(value, OutputSpace) else OutputSpace(value)).to(self.device)
            if self.is_fitted:
                self.support_targets = intake.checked(self.stored, value, self.embedding).targets
        return checks.one_of(value, name, (None, *LOOPS)) if name == "loop" else value

    # ---- The rows

    @property
    def is_fitted(self) -> bool:
        return self.support_inputs is not None

    @property
    def stored(self) -> Data:
        """The rows as `fit` was given them, or this rank's."""
        if (inputs := self.support_inputs) is None:
            raise RuntimeError(f"this {type(self).__name__} has no support: call fit(x, y), or pass x and y")
        return Data(inputs, self.support_targets, self.support_weights, self.support_groups)

    def store(self, data: Data, ranks: Ranks | None = None) -> None:
        """Hold a copy of checked `data`, which is this rank's share among `ranks`. Nothing is tuned."""
        self.ranks, self._cache = ranks or self.ranks, Cache()
        with torch.inference_mode(False):
            copies = (
                None if t is None else t.detach().to(self.device, copy=True).contiguous()
                for t in data.tensors
            )
            fitted = {name: getattr(self, name) for name in self.FITTED} | dict(
                zip(ROWS, copies, strict=True)
            )
        for name, tensor in fitted.items():
            delattr(self, name)
            # DDP overwrites every rank's buffers with the first's, so a shard must not be one.
            (self.__setattr__ if name in ROWS and self.ranks.size > 1 else self.register_buffer)(name, tensor)

    def _from_rows(self, name: str, make: Callable[[], T]) -> T:
        """`make()`, which depends on the stored rows alone."""
        tensors = self.stored.tensors
        if needs_graph(*tensors):
            return make()
        return self._cache.get(name, make, Fingerprint(*tensors), self.ranks.any)

    def present(self) -> Data:
        """The rows of positive weight, which predictions rest on."""
        if not is_concrete():
            return self.stored.without_absent(may_wait=False)
        return self._from_rows("present rows", lambda: self.stored.without_absent())

    def copies(self) -> Copies | None:
        """Which of the `present` rows are copies of each other, if any are."""
        return self._from_rows("copies", lambda: Copies.of(self.present(), self.ranks))

    def distinct(self) -> Data:
        """The `present` rows with copies merged: the evidence that tuning and intervals rest on."""

        def merge() -> Data:
            data, copies = self.present(), self.copies()
            if copies is not None:
                return copies.merged(data)
            # Rows that were selected are numbered afresh, so they make a support of their own.
            return replace(data, index=data.places()) if self.ranks.any(data.index is not None) else data

        return self._eagerly(lambda: self._from_rows("distinct rows", merge), otherwise=self.present)

    def _eagerly(self, read: Callable[[], T], otherwise: Callable[[], T]) -> T:
        """`read()`, which needs the stored values, outside any tracer that can be left."""
        if is_concrete():
            return read()
        outside = untraced([rows for rows in self.stored.tensors if rows is not None], may_break_graph=True)
        return otherwise() if outside is None else outside(read)

    # ---- The rows under the embedding

    def embed(self, inputs: Tensor, leading: int = 1, name: str = "query") -> Tensor:
        """Points (*leading dimensions, D)."""
        return points_of(self.embedding, inputs, leading, name, self.validate and is_concrete())

    def query_points(self, query: Any) -> tuple[Tensor, torch.Size]:
        """The points (m, D) of `query` (..., *input shape) as `predict` sees them, and its leading shape."""
        inputs = self.stored.inputs
        query = intake.as_query(query, inputs, 1, self.columns, self.embedding).to(self.device)
        shape = query.shape[: query.ndim - inputs.ndim + 1]
        intake.require_finite(query, self.embedding, "query", len(shape))
        with torch.no_grad(), evaluating(self.embedding):
            return self.embed(query.reshape(shape.numel(), *inputs.shape[1:])), shape

    def valid_points(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Those rows (k,) of `inputs` (m, ...) that can be embedded, and their points (k, D)."""
        rows = (~intake.faults(inputs, self.embedding)).flatten(1).all(1).nonzero()[:, 0]
        with marking_invalid():
            points = points_of(self.embedding, inputs[rows], 1, "x", validate=False)
        valid = points.isfinite().all(1)
        return rows[valid], points[valid]

    def embed_data(self, data: Data, groups: Tensor | None, validate: bool, cached: bool = False) -> Embedded:
        """Any `data` under the embedding, as a support with these `groups`."""
        points = points_of(self.embedding, data.inputs, data.leading, "x", validate, data.index)
        with without_autocast(points.device):
            return Embedded.of(
                data, points, self.output, groups, loop=self.loop, cached=cached, ranks=self.ranks
            )

    def embedded(self, distinct: bool = False) -> Embedded:
        """The `present` rows, or the `distinct` ones, under the embedding as it is now.

        Without a graph it is cached for as long as it is provably current, and with it all that is
        derived from its support. A row without a group has one of its own.
        """
        data = self.distinct() if distinct else self.present()
        distinct, validate = distinct and data.index is not None, self.validate and is_concrete()

        def build(cached: bool) -> Embedded:
            groups = data.groups
            if groups is None:
                groups = torch.arange(len(data), device=data.inputs.device) if distinct else data.places()
                if self.ranks.size > 1:
                    groups = groups + self.ranks.own(self.ranks.counts(self.support_inputs)).start
            return self.embed_data(data, groups, validate, cached)

        embedding, probe = self.embedding, None
        if not is_concrete() or needs_graph(*data.tensors) or not is_repeatable(embedding):
            return build(False)
        # Comparing probes would make a GPU wait, which `validate = False` asks us not to do.
        if embedding is not None and (
            needs_graph(*embedding.parameters()) or not (validate or data.inputs.is_cpu)
        ):
            return build(False)
        with evaluating(embedding):  # Another thread may be all that keeps it from training mode.
            if embedding is not None:
                with suppress(Exception), torch.no_grad():  # An error should describe all the rows.
                    probe = points_of(embedding, data.inputs[:PROBE_ROWS], 1, "x", False)
                if probe is None:
                    return build(False)
            key = data, self.output, self.loop, validate, Fingerprint(embedding=embedding, probe=probe)
            return self._cache.get(
                "distinct" if distinct else "present", lambda: build(True), key, self.ranks.any
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self._cache = Cache()  # Otherwise it would hold memory on the old device.
        with torch.inference_mode(False), torch.no_grad():  # Inference tensors have no version counter.
            if self.ranks.size > 1:
                vars(self).update(
                    {name: fn(rows) for name in ROWS if (rows := getattr(self, name)) is not None}
                )
            return super()._apply(fn, *args, **kwargs)

    def _make_room(self, saved: dict[str, Tensor]) -> None:
        if self.ranks.size > 1:
            raise RuntimeError("a sharded model cannot load a state dict: load it first, and then shard it")
        self._cache = Cache()
        super()._make_room(saved)

    def _check_loaded(self) -> None:
        lengths = {name: len(rows) for name in ROWS if (rows := getattr(self, name)) is not None}
        if lengths and (len(set(lengths.values())) > 1 or not {*ROWS[:2]} <= lengths.keys()):
            raise ValueError(f"the state dict's rows do not belong together: their numbers are {lengths}")
