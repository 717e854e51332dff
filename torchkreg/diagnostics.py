"""What a prediction rests on. Each function takes a fitted layer, and needs memory linear in m + n.

The smoother and ridge are linear in their targets: a prediction is Σ l_j y_j, before any projection
onto a manifold. The l_j are the weights meant here. Those of ridge and of degree 1 can be negative.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import is_built_in
from torchkreg.core.modules import evaluating
from torchkreg.core.progress import progress
from torchkreg.core.sampling import seeded
from torchkreg.embeddings import Table
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.layers.intake import reader_of
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.reduction import Support
from torchkreg.reduction.neighbours import Neighbours
from torchkreg.reduction.tiling import row_slices
from torchkreg.uncertainty.nearness import Nearness, as_predicting, reduce

__all__ = ["Heaviest", "distance_to_support", "effective_sample_size", "heaviest", "importance", "is_far"]

IMPORTANCE_ROWS = 2**10
# The square of each of these kernels is the same kernel, at this fraction of the bandwidth.
SQUARED_BANDWIDTH = {"gaussian": math.sqrt(0.5), "laplace": 0.5}


class Heaviest(NamedTuple):
    """`rows` (..., k) of the support, and their float64 `weights` (..., k), largest in magnitude first."""

    rows: Tensor
    weights: Tensor


@torch.no_grad()
def distance_to_support(model: KernelLayer, query: Any) -> Tensor:
    """The distance (...) from `query` (..., *input shape) to the nearest support point, in the embedding.

    It is in float64, and is exact to 0.5% of the distance between close neighbours in the support.
    """
    nearness, (points, shape) = Nearness.of(model), model.query_points(query)
    return nearness.nearest(points).view(shape)


@torch.no_grad()
def is_far(model: KernelLayer, query: Any) -> Tensor:
    """Whether `query` (..., *input shape) lies where the model can only extrapolate, as booleans (...).

    It does if it is further from the support than 99% of the support's rows are from their nearest
    neighbours in other groups. A distance below both the bandwidth and a tenth of the data's radius is near.
    """
    nearness, (points, shape) = Nearness.of(model), model.query_points(query)
    return nearness.is_far(points, model.bandwidth.item()).view(shape)


@torch.no_grad()
def effective_sample_size(model: KernelLayer, query: Any) -> Tensor:
    """(Σ l_j)² / Σ l_j² (...) at `query` (..., *input shape), in float64.

    A plain mean of this many independent rows would be as noisy as the prediction. Copies count as one.
    It can be large far from the data, where ridge returns the overall mean, so read it beside `is_far`.
    """
    support, (points, shape) = as_predicting(model, distinct=True).support, model.query_points(query)
    if _is_local_mean(model) and model.kernel.name in SQUARED_BANDWIDTH:
        bandwidth, name = model.bandwidth.item(), model.kernel.name
        support = support.double() if points.dtype == torch.float64 else support
        squares = support if support.weights is None else _with_squared_weights(support)
        log_squares = reduce(squares, points, bandwidth * SQUARED_BANDWIDTH[name], kernel=name)[1]
        return (2 * reduce(support, points, bandwidth, kernel=name)[1] - log_squares).exp().view(shape)
    sizes, copies = points.new_empty(len(points), dtype=torch.float64), model.copies()

    def record(rows: slice, weights: Tensor) -> None:
        weights = weights if copies is None else copies.summed(weights)
        sizes[rows] = (weights.sum(1).square() / weights.square().sum(1)).nan_to_num(0)

    _visit_weights(model, points, record)
    return sizes.view(shape)


@torch.no_grad()
def heaviest(model: KernelLayer, query: Any, k: int = 5) -> Heaviest:
    """The `k` rows of the support, or all if fewer, that weigh most at `query` (..., *input shape)."""
    present, (points, shape) = as_predicting(model, distinct=False), model.query_points(query)
    support, k = present.support, min(checks.count(k, "k"), len(present))
    if _is_local_mean(model) and support.weights is None and Neighbours(points).suits_a_tree:
        found = _nearest_rows(model, support, points, k)
    else:
        found = Heaviest(*(points.new_empty(len(points), k, dtype=t) for t in (torch.int64, torch.float64)))

        def record(rows: slice, weights: Tensor) -> None:
            found.rows[rows] = weights.abs().topk(k).indices
            found.weights[rows] = weights.gather(1, found.rows[rows])

        _visit_weights(model, points, record)
    return Heaviest(present.data.places()[found.rows].view(*shape, k), found.weights.view(*shape, k))


@torch.no_grad()
def importance(model: KernelLayer) -> dict[str, float]:
    """Each input column's share in the predictions, largest first. The shares sum to 1, or are all 0.

    It is the mean squared change of the outputs at stored rows, when that column is taken from other rows.
    The columns of a `Table`'s manifold move together, under one name.
    """
    require_layer(model, whole=True)
    data, reader = model.present(), reader_of(model.embedding)
    if data.inputs.ndim != 2:
        raise ValueError(f"importance needs inputs (n, columns); got {tuple(data.inputs.shape)}")
    chances = data.inputs.new_ones(len(data), dtype=torch.float64) if data.weights is None else data.weights
    edges, draws = (
        chances.double().cumsum(0),
        torch.rand(2, IMPORTANCE_ROWS, generator=seeded(), device="cpu"),
    )
    rows, others = data.inputs[torch.searchsorted(edges, draws.to(edges) * edges[-1])]
    names = model.columns or [*map(str, range(rows.shape[1]))]
    parts = [[k] for k in range(len(names))]
    if isinstance(reader, Table):
        names, spaces = (
            reader.columns.names,
            [g.columns for g in reader.columns.groups if g.kind == "manifold"],
        )
        parts = spaces + [part for part in parts if not any(part[0] in space for space in spaces)]
    outputs, changes = model.outputs(rows), {}
    for part in progress("moving each column", parts):
        moved = rows.clone()
        moved[:, part] = others[:, part]
        changes[", ".join(names[k] for k in part)] = model.errors(model.outputs(moved), outputs).mean().item()
    total = sum(changes.values()) or 1.0
    return {name: changes[name] / total for name in sorted(changes, key=changes.__getitem__, reverse=True)}


def _is_local_mean(model: KernelLayer) -> bool:
    return isinstance(model, ExtrinsicSmoother) and model.degree == 0 and is_built_in(model.kernel)


def _with_squared_weights(support: Support) -> Support:
    def build() -> Support:
        squares = Support(support.points, support.values[:, :1], loop=support.loop, cached=True)
        assert support.log_weights is not None
        squares.log_weights = 2 * support.log_weights  # The weights' own squares could underflow.
        return squares

    return support.derived("squared weights", build)


def _nearest_rows(model: KernelLayer, support: Support, points: Tensor, k: int) -> Heaviest:
    """Every built-in kernel falls with distance, so the nearest rows are the heaviest."""
    distances, rows = support.derived("neighbours", lambda: Neighbours(support.points)).nearest(points, k)
    bandwidth = model.bandwidth.item()
    log_mass = reduce(support, points, bandwidth, kernel=model.kernel.name)[1]
    log_weights = model.kernel.log_profile((distances / bandwidth).square()) - log_mass[:, None]
    return Heaviest(rows, log_weights.exp())


def _visit_weights(model: KernelLayer, points: Tensor, record: Callable[[slice, Tensor], None]) -> None:
    tiles = list(row_slices(len(points), len(model.support_inputs) // 4, points.device))
    with evaluating(model.embedding):
        for rows in progress("weighing the support", tiles):
            record(rows, model.equivalent_weights(points[rows]))
