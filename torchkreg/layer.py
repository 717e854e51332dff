"""What every layer does around its estimate: take data in, embed it, store it, and shape the result."""

import math
from typing import Any, ClassVar, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg import checks
from torchkreg.bandwidths import RateRule
from torchkreg.embeddings.base import declared, embed_in_chunks, evaluating, input_dtype, is_repeatable
from torchkreg.fingerprint import PROBE_ROWS, Fingerprint
from torchkreg.kernels import Kernel, KernelLike, as_kernel, is_built_in
from torchkreg.manifolds.output import OutputSpace
from torchkreg.progress import progress
from torchkreg.reduction import Support
from torchkreg.stored import StoredModule
from torchkreg.tracing import is_concrete, needs_graph, without_autocast

CHUNK_ELEMENTS = 2**24  # Numbers that `predict` holds for one chunk of queries.
KEPT_ELEMENTS = 2**10  # A plain support smaller than this is quicker to rebuild than to check.
EMBEDDING_ROWS = 2**13  # Rows embedded at a time without a graph, which bounds a network's activations.


class KernelLayer(StoredModule):
    """The base of the smoother, the ridge and the discriminant.

    Attributes:
        log_bandwidth: The parameter behind `bandwidth`.
        validate: Whether calls check the values in their data, which makes a GPU wait for the host.
        loop: Forces a tile loop: "torch", "numba" or "triton".
    """

    FITTED: ClassVar[tuple[str, ...]] = (
        "support_inputs",
        "support_targets",
        "support_weights",
        "support_groups",
    )
    SETTINGS: ClassVar[tuple[str, ...]] = ("kernel_name", "has_bandwidth", "columns")
    support_inputs: Tensor
    support_targets: Tensor
    support_weights: Tensor | None
    support_groups: Tensor | None

    def __init__(
        self,
        embedding: nn.Module | None,
        bandwidth: float | RateRule | None,
        kernel: KernelLike,
        output: geoopt.Manifold | None,
    ) -> None:
        super().__init__()
        if embedding is not None and not isinstance(embedding, nn.Module):
            raise TypeError(f"embedding must be an nn.Module or None; got {embedding!r}")
        self.embedding = embedding
        self.kernel: Kernel = as_kernel(kernel)
        self.output = None if output is None else OutputSpace(output)
        self.log_bandwidth = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.bandwidth_rule = bandwidth if isinstance(bandwidth, RateRule) else None
        self.has_bandwidth, self.tunes_bandwidth = False, True
        if bandwidth is not None and not isinstance(bandwidth, RateRule):
            self.bandwidth = bandwidth
        self.columns: list[str] | None = None
        self.validate = True
        self._fitting = False
        self.loop: str | None = None
        self._kept: tuple[Fingerprint, Support] | None = None

    # ---- What a layer supplies

    def _tune(self) -> None:
        """Choose what was left None, and compute whatever else `fit` stores. Runs without a graph."""
        raise NotImplementedError

    def _estimate(
        self, query: Tensor, support: Support, query_groups: Tensor | None, shape: torch.Size
    ) -> Tensor:
        """Predictions (..., m, *shape) at embedded queries (..., m, D), where `shape` is that of one target."""
        raise NotImplementedError

    def _equivalent_weights(self, points: Tensor) -> Tensor:
        """The float64 L (m, n) for which the estimate at embedded queries (m, D) combines L @ values."""
        raise NotImplementedError

    def leave_one_out(self) -> Tensor:
        """Each stored row's prediction from the others, shaped like the targets. Differentiable.

        If `fit` had `groups`, a row's whole group is left out.
        """
        raise NotImplementedError

    # ---- The public interface

    @property
    def bandwidth(self) -> Tensor:
        """The bandwidth in use, as a scalar without a graph. Setting it stops `fit` from choosing one."""
        self._require_bandwidth()
        return self.log_bandwidth.detach().exp()

    @bandwidth.setter
    def bandwidth(self, value: float | Tensor) -> None:
        self._use_log_bandwidth(math.log(checks.positive_number(value, "bandwidth")))
        self.tunes_bandwidth = False

    @property
    def is_fitted(self) -> bool:
        return self.support_inputs is not None

    def fit(self, x: Any, y: Any, *, sample_weight: Any = None, groups: Any = None) -> Self:
        """Store a copy of the support, and choose what was left None. The embedding is never trained.

        If it fails, the model is left as it was.

        Args:
            x: Inputs (n, ...), or n scalars.
            y: Targets (n,) or (n, ...).
            sample_weight: (n,), non-negative.
            groups: (n,) labels. Tuning and `leave_one_out` leave out a whole group at a time.
        """
        with self._all_or_nothing(), torch.inference_mode(False), torch.no_grad():
            self._store(x, y, sample_weight, groups)
            return self.retune()

    def retune(self) -> Self:
        """Choose again what was left None, on the stored support: after training the embedding, say."""
        with self._all_or_nothing(), evaluating(self.embedding), torch.inference_mode(False), torch.no_grad():
            support = self._stored_support()
            if self.tunes_bandwidth and self.bandwidth_rule is not None:
                dimension = declared(self.embedding, "intrinsic_dimension")
                self._use_log_bandwidth(math.log(self.bandwidth_rule(support.points, dimension)))
            self._fitting = True
            self._tune()
            self._fitting = False
        return self

    def forward(
        self,
        query: Any,
        x: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        query_groups: Any = None,
    ) -> Tensor:
        """Differentiable predictions (..., m, *target shape) at `query` (..., m, *input shape).

        With `x` (..., n, *input shape) and `y` (..., n, *target shape), they are the support, and nothing
        is stored. `sample_weight` and integer `groups` (..., n) go with them. A query ignores the points
        whose group is its own entry of `query_groups` (..., m); stored rows without groups go by their index.
        """
        if x is None and y is None and sample_weight is None and groups is None:
            support = self._stored_support()
            query, shape = self._as_query(query), self.support_targets.shape[1:]
            input_shape = self.support_inputs.shape[1:]
        elif x is None or y is None or (query_groups is None) != (groups is None):
            raise ValueError("a passed support needs both x and y, and its groups need query_groups")
        else:
            self._require_bandwidth()
            x, y, leading = self._as_support(x, y, batched=True)
            rows, input_shape, shape = x.shape[:leading], x.shape[leading:], y.shape[leading:]
            query = _shaped(checks.cast(checks.as_tensor(query, "query"), x.device), input_shape)
            checks.require_batches(query.shape[: -1 - len(input_shape)], rows[:-1], "x")
            weights, groups = (
                self._as_weights(sample_weight, rows, x.device),
                _as_ids(groups, "groups", rows, x.device),
            )
            support = self._support(self._embed(x, leading, "x"), y, weights, groups)
        return self._evaluate(query, query.ndim - len(input_shape), support, query_groups, shape)

    def predict(self, query: Any) -> Any:
        """Predictions (..., *target shape) at `query` (..., *input shape), with no graph, in bounded memory."""
        with torch.no_grad(), evaluating(self.embedding):
            support, query = self._stored_support(), self._as_query(query, move=False)
            leading, shape = query.ndim - self.support_inputs.ndim + 1, self.support_targets.shape[1:]
            step = self._chunk_rows(support)
            if math.prod(query.shape[:leading]) <= step:
                return self._evaluate(query.to(self.device), leading, support, None, shape)
            if self._checks_values:
                checks.require_finite(query, "query", leading)
            chunks = progress("predicting", query.flatten(0, leading - 1).split(step))
            parts = [self._evaluate(chunk.to(self.device), 1, support, None, shape) for chunk in chunks]
            return torch.cat(parts).unflatten(0, query.shape[:leading])

    def errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The squared error (n,) of each of n rows, in float64: geodesic if there is an `output`."""
        if self.output is not None:
            return self.output.squared_distance(predictions.double(), targets.double())
        return (predictions.double() - targets).square().reshape(len(targets), -1).sum(1)

    def leave_one_out_loss(self) -> Tensor:
        """The weighted mean of the leave-one-out `errors`, which tuning minimises. Differentiable."""
        errors, weights = self.errors(self.leave_one_out(), self.support_targets), self.support_weights
        return errors.mean() if weights is None else (errors * weights).sum() / weights.sum()

    def extra_repr(self) -> str:
        bandwidth = f"{self.bandwidth:.4g}" if self.has_bandwidth else None
        rows = f", rows={len(self.support_inputs)}" if self.is_fitted else ""
        return f"bandwidth={bandwidth}, kernel={self.kernel.name!r}{rows}"

    # ---- Taking data in

    @property
    def _checks_values(self) -> bool:
        return self.validate and is_concrete()

    @property
    def _warns(self) -> bool:
        """Candidates that a search tries and rejects are not the user's concern."""
        return self.validate and not self._fitting

    def _require_bandwidth(self) -> None:
        if not self.has_bandwidth:
            raise RuntimeError(
                "the bandwidth is not set yet: pass bandwidth=..., or call fit(x, y) to choose one"
            )

    def _use_log_bandwidth(self, value: float) -> None:
        with torch.no_grad():
            self.log_bandwidth.fill_(value)
        self.has_bandwidth = True

    def _store(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        if isinstance(x, Tensor) and not x.is_cpu:
            self.to(x.device)
        self.columns = [str(column) for column in x.columns] if hasattr(x, "columns") else None
        x, y, _ = self._as_support(x, y, batched=False)
        weights = self._as_weights(sample_weight, x.shape[:1], x.device)
        if groups is not None:
            groups = _as_ids(checks.as_groups(groups, "groups"), "groups", x.shape[:1], x.device)
        for name, tensor in zip(KernelLayer.FITTED, (x, y, weights, groups), strict=True):
            copied = None if tensor is None else tensor.detach().to(self.device, copy=True).contiguous()
            setattr(self, name, copied)

    def _as_support(self, x: Any, y: Any, batched: bool) -> tuple[Tensor, Tensor, int]:
        """Checked inputs and targets, and how many of their dimensions are batches and rows."""
        x, y = checks.as_tensor(x, "x"), checks.as_tensor(y, "y")
        checks.require_rows(x, "x")
        checks.require_rows(y, "y")
        x = x.unsqueeze(-1) if x.ndim == 1 else x
        x = checks.cast(x, self.device) if x.is_cpu else x
        y = checks.cast(y, x.device)
        leading = self._leading(x, y) if batched else 1
        if x.shape[:leading] != y.shape[:leading]:
            raise ValueError(
                f"x and y must have the same rows; got shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )
        if self._checks_values or not batched:
            checks.require_finite(x, "x", leading)
            checks.require_finite(y, "y", leading)
            if self.output is not None:
                y = self.output.check(y.to(checks.precision(y)), "y")
        return x, y, leading

    def _leading(self, x: Tensor, y: Tensor) -> int:
        if self.output is not None and y.ndim > self.output.point_ndim:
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
        return _shaped(tensor.to(self.device) if move else tensor, stored.shape[1:])

    # ---- Embedding and estimating

    def _chunk_rows(self, support: Support) -> int:
        return max(1, CHUNK_ELEMENTS // (8 + support.points.shape[-1] + support.values.shape[-1]))

    def _row_ids(self) -> Tensor:
        """The groups of stored rows that were given none."""
        return torch.arange(len(self.support_inputs), device=self.support_inputs.device)

    def _embed(self, inputs: Tensor, leading: int, name: str) -> Tensor:
        """Points (*leading dimensions, D). The embedding always sees a plain batch of rows."""
        points = checks.cast(inputs, input_dtype(self.embedding, inputs))
        if self.embedding is None:
            return points if points.ndim == leading + 1 else points.flatten(leading)
        rows = points.reshape(math.prod(inputs.shape[:leading]), *inputs.shape[leading:])
        if not torch.is_grad_enabled() and is_concrete() and len(rows) > 64 and is_repeatable(self.embedding):
            step = max(1, min(EMBEDDING_ROWS, CHUNK_ELEMENTS // 4 // rows[0].numel()))
            points = embed_in_chunks(self.embedding, rows, step)
        else:
            points = self.embedding(rows)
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
        if self.output is not None:
            return self.output.embed(targets)
        return targets.unsqueeze(-1) if targets.ndim == leading else targets.flatten(leading)

    def _targets(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `_values`, for combinations (..., m, C) of its rows."""
        if self.output is not None:
            return self.output.project(values, shape, warn=self._warns)
        return values.unflatten(-1, shape) if shape else values.squeeze(-1)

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
        current = Fingerprint(stored, self.embedding, lambda: self._embed(inputs[:PROBE_ROWS], 1, "x"))
        if self._kept is None or not current.matches(self._kept[0]) or self._kept[1].loop != self.loop:
            with torch.inference_mode(False), torch.no_grad():
                self._kept = current, build(True)
        return self._kept[1]

    def _evaluate(
        self, query: Tensor, leading: int, support: Support, query_groups: Any, shape: torch.Size
    ) -> Tensor:
        if self._checks_values:
            checks.require_finite(query, "query", leading)
        query_groups = _as_ids(query_groups, "query_groups", query.shape[:leading], query.device)
        if leading == 0:
            return self._evaluate(
                query[None], 1, support, None if query_groups is None else query_groups[None], shape
            )[0]
        points = self._embed(query, leading, "query")
        if points.dtype == torch.float64 != support.points.dtype:
            support = support.double()
        with without_autocast(points.device):
            return self._estimate(checks.cast(points, support.points.dtype), support, query_groups, shape)

    # ---- Saving

    @property
    def kernel_name(self) -> str:
        return self.kernel.name

    @kernel_name.setter
    def kernel_name(self, name: str) -> None:
        self.kernel = as_kernel(name) if is_built_in(self.kernel) else self.kernel

    def _kind(self) -> str:
        output = "" if self.output is None else f" onto {type(self.output.manifold).__name__}"
        return (
            super()._kind()
            + output
            + ("" if is_built_in(self.kernel) else f" with the kernel {self.kernel.name!r}")
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._kept = None  # Otherwise it would hold memory on the old device.
        return super()._apply(*args, **kwargs)


def _shaped(query: Tensor, input_shape: torch.Size) -> Tensor:
    if query.ndim <= 1 and input_shape == (1,):
        return query.unsqueeze(-1)
    if query.shape[-len(input_shape) :] != input_shape:
        raise ValueError(
            f"query has shape {tuple(query.shape)}, but each row of x has shape {tuple(input_shape)}"
        )
    return query


def _as_ids(groups: Any, name: str, rows: torch.Size, device: torch.device) -> Tensor | None:
    if groups is None:
        return None
    ids = checks.as_tensor(groups, name)
    if ids.is_floating_point():
        raise ValueError(f"{name} must hold integers; got {ids.dtype}")
    checks.require_shape(ids, name, rows, "one group for each row")
    return ids.to(device, torch.int64)
