"""What every layer does around its estimate: fit, forward and predict, with a kernel and a bandwidth."""

import math
from typing import Any, ClassVar, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel, KernelLike, as_kernel, is_built_in
from torchkreg.core.progress import progress
from torchkreg.core.tracing import without_autocast
from torchkreg.embeddings.base import declared, evaluating
from torchkreg.layers.support_module import SupportModule, as_ids, shaped
from torchkreg.reduction import Support
from torchkreg.tuning.bandwidths import RateRule

CHUNK_ELEMENTS = 2**24  # Numbers that `predict` holds for one chunk of queries.


class KernelLayer(SupportModule):
    """The base of the smoother, the ridge and the discriminant.

    Attributes:
        log_bandwidth: The parameter behind `bandwidth`.
    """

    SETTINGS: ClassVar[tuple[str, ...]] = ("kernel_name", "has_bandwidth", "columns")

    def __init__(
        self,
        embedding: nn.Module | None,
        bandwidth: float | RateRule | None,
        kernel: KernelLike,
        output: geoopt.Manifold | None,
    ) -> None:
        super().__init__(embedding, output)
        self.kernel: Kernel = as_kernel(kernel)
        with torch.inference_mode(False):  # Otherwise `fit` could not set it.
            self.log_bandwidth = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.bandwidth_rule = bandwidth if isinstance(bandwidth, RateRule) else None
        self.has_bandwidth, self.tunes_bandwidth = False, True
        if bandwidth is not None and not isinstance(bandwidth, RateRule):
            self.bandwidth = bandwidth
        self._fitting = False

    # ---- What a layer supplies

    def _tune(self) -> None:
        """Choose what was left None, and compute whatever else `fit` stores. Runs without a graph."""
        raise NotImplementedError

    def _estimate(
        self, query: Tensor, support: Support, query_groups: Tensor | None, shape: torch.Size
    ) -> Tensor:
        """Predictions (..., m, *shape) at embedded queries (..., m, D), for targets of that `shape`."""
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
        if x is not None or y is not None or sample_weight is not None or groups is not None:
            return self._on_passed(query, x, y, None, sample_weight, groups, query_groups)
        support, query = self._stored_support(), self._as_query(query)
        leading = query.ndim - self.support_inputs.ndim + 1
        return self._evaluate(query, leading, support, query_groups, self.support_targets.shape[1:])

    def predict(self, query: Any) -> Any:
        """Predictions (..., *target shape) at `query` (..., *input shape), in bounded memory, no graph."""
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
            pair = (t.double().unsqueeze(-1) if t.ndim == 1 else t.double() for t in (predictions, targets))
            return self.output.squared_distance(*pair)
        return (predictions.double() - targets.double()).square().reshape(len(targets), -1).sum(1)

    def leave_one_out_loss(self) -> Tensor:
        """The weighted mean of the leave-one-out `errors`, which tuning minimises. Differentiable."""
        errors, weights = self.errors(self.leave_one_out(), self.support_targets), self.support_weights
        return errors.mean() if weights is None else (errors * weights).sum() / weights.sum()

    def extra_repr(self) -> str:
        bandwidth = f"{self.bandwidth:.4g}" if self.has_bandwidth else None
        rows = f", rows={len(self.support_inputs)}" if self.is_fitted else ""
        return f"bandwidth={bandwidth}, kernel={self.kernel.name!r}{rows}"

    # ---- Estimating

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

    def _on_passed(
        self,
        query: Any,
        x: Any,
        y: Any,
        leading: int | None,
        sample_weight: Any = None,
        groups: Any = None,
        query_groups: Any = None,
    ) -> Tensor:
        """`forward` on numeric targets, whose `leading` dimensions, if known, are batches and rows."""
        if x is None or y is None or (query_groups is None) != (groups is None):
            raise ValueError("a passed support needs both x and y, and its groups need query_groups")
        self._require_bandwidth()
        x, y, leading = self._as_support(x, y, leading, always_check=False)
        rows, input_shape = x.shape[:leading], x.shape[leading:]
        query = shaped(checks.cast(checks.as_tensor(query, "query"), x.device), input_shape)
        checks.require_batches(query.shape[: -1 - len(input_shape)], rows[:-1], "x")
        weights = self._as_weights(sample_weight, rows, x.device)
        support = self._support(
            self._embed(x, leading, "x"), y, weights, as_ids(groups, "groups", rows, x.device)
        )
        return self._evaluate(query, query.ndim - len(input_shape), support, query_groups, y.shape[leading:])

    def _chunk_rows(self, support: Support) -> int:
        return max(1, CHUNK_ELEMENTS // (8 + support.points.shape[-1] + support.values.shape[-1]))

    def _targets(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `_values`, for combinations (..., m, C) of its rows."""
        if self.output is not None:
            points = self.output.project(values, shape or (1,), warn=self._warns)
            return points if shape else points.squeeze(-1)
        return values.unflatten(-1, shape) if shape else values.squeeze(-1)

    def _evaluate(
        self, query: Tensor, leading: int, support: Support, query_groups: Any, shape: torch.Size
    ) -> Tensor:
        if self._checks_values:
            checks.require_finite(query, "query", leading)
        query_groups = as_ids(query_groups, "query_groups", query.shape[:leading], query.device)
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
