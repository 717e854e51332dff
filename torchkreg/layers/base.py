"""What every layer does around its estimator: fit, forward, predict and leave-one-out."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.core.data import Data
from torchkreg.core.kernels import Kernel, KernelLike, as_kernel, is_built_in, signature
from torchkreg.core.modules import evaluating, transaction
from torchkreg.core.progress import progress
from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.embeddings.base import declared, points_of
from torchkreg.estimators.embedded import Embedded, Estimator, Logs, squared_errors
from torchkreg.layers import intake, structure
from torchkreg.layers.hyperparameters import Choice, Hyperparameter
from torchkreg.layers.support import SupportModule
from torchkreg.tuning.bandwidths import RateRule

CHUNK_ELEMENTS = 2**24  # Numbers that `predict` holds for one chunk of queries.
RULE_ROWS = 2**17  # A `RateRule` takes the points' spread from this many.


class KernelLayer(SupportModule):
    """The base of the smoother, the ridge and the discriminant.

    Attributes:
        bandwidth: The one in use, as a scalar without a graph. `log_bandwidth` is the parameter behind it.
        rules: For each hyperparameter that `fit` is to choose, None or the rule that it follows.
    """

    HYPERPARAMETERS: ClassVar[tuple[str, ...]] = ("bandwidth",)
    SETTINGS: ClassVar[tuple[str, ...]] = ("kernel_name", "has_bandwidth", "columns")
    bandwidth = Hyperparameter(RateRule)
    log_bandwidth: nn.Parameter
    has_bandwidth: bool
    kernel: Kernel

    def __init__(
        self,
        embedding: nn.Module | None,
        kernel: KernelLike | None,
        output: geoopt.Manifold | None,
        **values: Any,
    ) -> None:
        super().__init__(embedding, output)
        self.kernel, self.rules = kernel, dict[str, Any]()  # type: ignore[assignment]
        for name, value in values.items():
            with torch.inference_mode(False):  # Otherwise `fit` could not set it.
                self.register_parameter(f"log_{name}", nn.Parameter(torch.zeros((), dtype=torch.float64)))
            setattr(self, f"has_{name}", False)
            setattr(self, name, value)

    def _setting(self, name: str, value: Any) -> Any:
        return as_kernel(value) if name == "kernel" else super()._setting(name, value)

    # ---- The public interface

    def fit(self, x: Any, y: Any, *, sample_weight: Any = None, groups: Any = None) -> Self:
        """Store a copy of the support, and choose what was left None. The embedding is never trained.

        If it fails, the model is left as it was.

        Args:
            x: Inputs (n, ...), or n scalars.
            y: Targets (n,) or (n, ...).
            sample_weight: (n,), non-negative. A row of weight 0 is absent, whatever it holds.
            groups: (n,) labels. Tuning and `leave_one_out` leave out a whole group at a time.
        """
        with transaction(self, self.parameters(recurse=False)), torch.inference_mode(False), torch.no_grad():
            if isinstance(x, Tensor) and not x.is_cpu:
                self.to(x.device)
            self.take_in(x, y, sample_weight, groups)
            self._retune()
        return self

    def retune(self) -> Self:
        """Choose again what was left None, on the stored support: after training the embedding, say."""
        with transaction(self, self.parameters(recurse=False)), torch.inference_mode(False), torch.no_grad():
            self._retune()
        return self

    def _retune(self) -> None:
        with evaluating(self.embedding):
            self.adopt(self.choose(self.embedded(distinct=bool(self.rules)), self.given()))

    def forward(
        self,
        query: Any,
        x: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        query_groups: Any = None,
        batch_dims: int | None = None,
    ) -> Tensor:
        """Differentiable predictions (..., m, *target shape) at `query` (..., m, *input shape).

        With `x` (..., n, *input shape) and `y` (..., n, *target shape), they are the support, and nothing
        is stored. `sample_weight` and integer `groups` (..., n) go with them. A query ignores the points
        whose group is its own entry of `query_groups` (..., m); stored rows without groups go by their index.

        `batch_dims` counts the dimensions of `x` before its rows, which in `fit` are none. By default
        they are as many as `x` and `y` can share, while each row keeps a whole input and a whole target.
        """
        validate = self.validate and is_concrete()
        if x is None and y is None and sample_weight is None and groups is None:
            embedded = self.embedded()
            query = intake.as_query(query, embedded.data.inputs, 1, self.columns, self.embedding)
            return self._evaluate(embedded, query, query_groups, validate, stored=True)
        if x is None or y is None or (query_groups is None) != (groups is None):
            raise ValueError("a passed support needs both x and y, and its groups need query_groups")
        intake.learn_columns(self.embedding, x, sample_weight, again=False)
        data = self._as_passed(x, y, sample_weight, batch_dims, validate)
        if groups is not None:
            data.groups = checks.as_ids(
                groups, "groups", data.inputs.shape[: data.leading], data.inputs.device
            )
        query = intake.as_query(query, data.inputs, data.leading, checks.column_names(x), self.embedding)
        return self.against(data, query, query_groups, validate)

    def predict(self, query: Any) -> Any:
        """Predictions (..., *target shape) at `query` (..., *input shape), in bounded memory, no graph."""
        return self.outputs(query)

    def leave_one_out(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Each stored row's prediction from the others, shaped like the targets. Differentiable.

        A row is left out together with its copies, and with its whole group if `fit` had `groups`. A row of
        weight 0 gets NaN if it cannot be embedded. `rows` restricts the result to some rows.
        """
        estimator, distinct = self.estimator(), self.embedded(distinct=True)
        if distinct.data.index is None:
            return estimator.left_out(distinct, self.logs(), rows)
        return self._for_every_row(estimator.left_out(distinct, self.logs()))[rows]

    def leave_one_out_loss(self) -> Tensor:
        """The weighted mean of the leave-one-out `errors`, which tuning minimises. Differentiable."""
        distinct = self.embedded(distinct=True)
        errors, weights = distinct.errors(self.estimator().left_out(distinct, self.logs())), distinct.weights
        total, mass = self.ranks.total(torch.stack([errors @ weights, weights.sum()]))
        return total / mass

    def errors(self, predictions: Any, targets: Any) -> Tensor:
        """The squared error (n,) of each of n rows, in float64: geodesic if there is an `output`."""
        predictions, targets = (
            checks.as_tensor(predictions, "predictions"),
            checks.as_tensor(targets, "targets"),
        )
        checks.require_shape(predictions, "predictions", targets.shape, "one for each target")
        return squared_errors(self.output, predictions, checks.cast(targets, predictions.device))

    def extra_repr(self) -> str:
        rows = f", rows={len(self.support_inputs)}" if self.is_fitted else ""
        known = {
            name: f"{getattr(self, name):.4g}"
            for name in self.HYPERPARAMETERS
            if getattr(self, f"has_{name}")
        }
        values = ", ".join(f"{name}={known.get(name)}" for name in self.HYPERPARAMETERS)
        return f"{values}, kernel={self.kernel.name!r}{rows}"

    # ---- What a layer supplies

    def estimator(self, validate: bool | None = None, trial: bool = False) -> Estimator:
        """The layer's method, with its settings as they are now."""
        raise NotImplementedError

    def _search(self, distinct: Embedded, given: dict[str, float]) -> Choice:
        """The rest of `choose`, once any `RateRule` has given the bandwidth."""
        raise NotImplementedError

    def equivalent_weights(self, points: Tensor) -> Tensor:
        """The float64 L (m, n) for which the estimate at points (m, D) combines L @ the `present` values."""
        raise NotImplementedError

    def _from_stored(self, embedded: Embedded, points: Tensor, query_groups: Tensor | None) -> Tensor:
        return self.estimator().predict(embedded, self.logs(), points, query_groups)

    # ---- For the layer's collaborators. It changes from `take_in` to `adopt` alone.

    def log(self, name: str) -> Tensor:
        """The parameter behind a hyperparameter, which must be known."""
        if not getattr(self, f"has_{name}"):
            raise RuntimeError(f"the {name} is not set yet: pass {name}=..., or call fit(x, y) to choose one")
        return getattr(self, f"log_{name}")

    def logs(self) -> Logs:
        return {name: self.log(name) for name in self.HYPERPARAMETERS}

    def given(self) -> dict[str, float]:
        """The logs of the hyperparameters that the user has fixed."""
        return {name: self.log(name).item() for name in self.HYPERPARAMETERS if name not in self.rules}

    def free(self) -> list[str]:
        """The hyperparameters that go by the data's errors, and so may be trained."""
        return [
            name
            for name in self.HYPERPARAMETERS
            if not isinstance(self.rules.get(name, RateRule()), RateRule)
        ]

    def choose(self, distinct: Embedded, given: dict[str, float]) -> Choice:
        """The hyperparameters for any `distinct` rows, beside those whose logs are `given`."""
        if "bandwidth" not in given and (rule := self.rules.get("bandwidth")) is not None:
            points, rows = (
                distinct.sample(RULE_ROWS).support.points,
                sum(self.ranks.counts(distinct.data.inputs)),
            )
            given = given | {
                "bandwidth": math.log(rule(points, declared(self.embedding, "intrinsic_dimension"), rows))
            }
        return Choice(given) if len(given) == len(self.HYPERPARAMETERS) else self._search(distinct, given)

    def take_in(self, x: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        """Check and store the arguments of `fit`."""
        intake.learn_columns(self.embedding, x, sample_weight, again=True)
        data = self._as_data(x, y, sample_weight, 0, True)
        if groups is not None:
            # Each rank would number other labels in its own way.
            ids = groups if self.ranks.size > 1 else checks.as_groups(groups, "groups")
            data.groups = checks.as_ids(ids, "groups", (len(data),), self.device)
        self.store(data)
        self.columns = checks.column_names(x)

    def set_logs(self, logs: dict[str, float]) -> None:
        for name, value in logs.items():
            with torch.no_grad():
                getattr(self, f"log_{name}").fill_(value)
            setattr(self, f"has_{name}", True)

    def use_kernel(self, kernel: KernelLike) -> None:
        """Change the kernel, without the user's word that `fit` is to keep it."""
        self.kernel = kernel  # type: ignore[assignment]

    def take(self, choice: Choice) -> None:
        self.set_logs(choice.logs)
        if choice.kernel is not None:
            self.use_kernel(choice.kernel)

    def adopt(self, choice: Choice) -> None:
        """`take` a `choice`, and compute whatever else `fit` stores."""
        self.take(choice)

    def require_shardable(self) -> None:
        """Raise a ValueError if a setting needs all rows on one rank."""

    def against(self, data: Data, query: Tensor, query_groups: Any, validate: bool) -> Tensor:
        """`forward` with checked `data` as the support, and a tensor of queries."""
        if data.leading > 1:
            query_batches = query.shape[: data.leading - data.inputs.ndim - 1]
            checks.require_batches(query_batches, data.inputs.shape[: data.leading - 1], "x")
        data = data.without_absent(may_wait=validate)
        return self._evaluate(self.embed_data(data, data.groups, validate), query, query_groups, validate)

    def outputs(self, query: Any) -> Tensor:
        """`forward` on the stored support, in evaluation mode and bounded memory, without a graph."""
        with torch.no_grad(), evaluating(self.embedding):
            embedded, validate = self.embedded(), self.validate and is_concrete()
            inputs, support = embedded.data.inputs, embedded.support
            query = intake.as_query(query, inputs, 1, self.columns, self.embedding)
            shape = query.shape[: query.ndim - inputs.ndim + 1]
            step = max(1, CHUNK_ELEMENTS // (8 + support.points.shape[-1] + support.values.shape[-1]))
            # Ranks with different numbers of chunks would wait for each other for ever.
            if shape.numel() <= step or self.ranks.size > 1:
                return self._evaluate(embedded, query, None, validate, stored=True)
            if validate:
                intake.require_finite(query, self.embedding, "query", len(shape))
            chunks = progress("predicting", query.flatten(0, len(shape) - 1).split(step))
            parts = [self._evaluate(embedded, chunk, None, validate, stored=True) for chunk in chunks]
            return torch.cat(parts).unflatten(0, shape)

    def held_out(self, validation: tuple[Any, Any]) -> Data:
        """The checked rows of a pair (x, y) that the model has not seen."""
        if not (isinstance(validation, tuple | list) and len(validation) == 2):
            raise TypeError("validation must be a pair (x, y) of held-out inputs and targets")
        stored = self.distinct()
        x = intake.as_query(validation[0], stored.inputs, 1, self.columns, self.embedding)
        data = intake.as_data(
            x, self.encode(validation[1]), None, self.output, self.device, embedding=self.embedding
        )
        return intake.unseen(data, stored)

    def encode(self, y: Any) -> Any:
        """`y` as the targets that the layer fits."""
        return y

    # ---- Estimating

    def _as_data(self, x: Any, y: Any, weights: Any, batch_dims: int | None, validate: bool) -> Data:
        return intake.as_data(
            x,
            y,
            weights,
            self.output,
            self.device,
            batch_dims=batch_dims,
            embedding=self.embedding,
            validate=validate,
        )

    def _as_passed(self, x: Any, y: Any, weights: Any, batch_dims: int | None, validate: bool) -> Data:
        return self._as_data(x, y, weights, batch_dims, validate)

    def _evaluate(
        self, embedded: Embedded, query: Tensor, query_groups: Any, validate: bool, stored: bool = False
    ) -> Tensor:
        data = embedded.data
        query, leading = checks.cast(query, data.inputs.device), query.ndim - data.inputs.ndim + data.leading
        if validate:
            intake.require_finite(query, self.embedding, "query", leading)
        groups = (
            None
            if query_groups is None
            else checks.as_ids(query_groups, "query_groups", query.shape[:leading], query.device)
        )
        if leading == 0:
            return self._evaluate(
                embedded, query[None], None if groups is None else groups[None], validate, stored
            )[0]
        points = points_of(self.embedding, query, leading, "query", validate)
        if points.dtype == torch.float64 != embedded.support.points.dtype:
            embedded = replace(embedded, support=embedded.support.double())
        points = checks.cast(points, embedded.support.points.dtype)
        with without_autocast(points.device):
            if stored:
                return self._from_stored(embedded, points, groups)
            return self.estimator(validate).predict(embedded, self.logs(), points, groups)

    def _for_every_row(self, left_out: Tensor) -> Tensor:
        """Leave-one-out predictions for the stored rows, from those for the distinct ones."""
        stored = self.stored
        present, copies = self._eagerly(lambda: (self.present(), self.copies()), lambda: (stored, None))
        left_out = left_out if copies is None else left_out[copies.members]
        if stored.weights is None or not self.ranks.any(present.index is not None):
            return left_out
        absent = stored[(stored.weights == 0).nonzero()[:, 0]]
        rows, points = self.valid_points(absent.inputs)
        embedded, groups = self.embedded(), None if absent.groups is None else absent.groups[rows]
        with without_autocast(points.device):
            others = self._from_stored(embedded, points.to(embedded.support.points.dtype), groups)
        whole = left_out.new_full((len(stored), *left_out.shape[1:]), torch.nan)
        return whole.index_copy(0, present.places(), left_out).index_copy(0, absent.places()[rows], others)

    # ---- Saving

    @property
    def kernel_name(self) -> str:
        return self.kernel.name

    @kernel_name.setter
    def kernel_name(self, name: str) -> None:
        if is_built_in(self.kernel):
            self.use_kernel(name)

    def _kind(self) -> str:
        output = "" if self.output is None else f" onto {type(self.output.manifold).__name__}"
        kernel = "" if is_built_in(self.kernel) else f" with the kernel {self.kernel.name!r}"
        return super()._kind() + output + kernel

    def _structure(self) -> dict[str, Any]:
        kernel = (
            None if is_built_in(self.kernel) else {"name": self.kernel.name, "values": signature(self.kernel)}
        )
        parts = {
            "embedding": structure.of_embedding(self.embedding),
            "output": structure.of_output(self.output),
        }
        return parts | {"kernel": kernel}


def require_layer(model: Any, whole: bool = False) -> None:
    """Refuse anything but a layer, and with `whole` one that is unfitted or sharded."""
    if not isinstance(model, KernelLayer):
        raise TypeError(f"model must be a smoother, a ridge or a discriminant; got a {type(model).__name__}")
    if whole and model.ranks.size > 1:
        raise ValueError("this needs the whole support in one process: see torchkreg.distributed.unshard")
    if whole and not model.is_fitted:
        raise RuntimeError(f"this {type(model).__name__} has no support: call fit(x, y) first")
