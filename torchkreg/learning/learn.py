"""The public function: chooses the rows and the optimiser, and keeps the result only if it is better."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple, TypeVar, cast

import geoopt
import torch
from torch import Tensor, nn

from torchkreg.core import checks
from torchkreg.embeddings.base import evaluating
from torchkreg.embeddings.checked import count, size
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.scores import leave_one_out_errors, mean_and_error, weighted
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.learning import optimisers
from torchkreg.learning.parameters import (
    Coordinates,
    Snapshot,
    free_bandwidth,
    last_low_rank,
    standardise,
    trainable,
    uneven_columns,
    widened,
)
from torchkreg.learning.start import follow_training_mode, is_flat, tune_for_descent
from torchkreg.learning.subsets import Rows, Trainee

Layer = TypeVar("Layer", bound=KernelLayer)

FEW_PARAMETERS = 24
ROWS_PER_PARAMETER = 20  # With this many, fitting the noise gains a few percent of the loss at most.
BAGGED_PARAMETERS = 8
SMOOTH_ROWS = 400
SCORED_ROWS = 2**13
HELD_OUT_ROWS = 2**11


class _Sizes(NamedTuple):
    """The most rows in a search, in the one that refines it, and in a batch."""

    first: int
    last: int
    batch: int


# A ridge's loss costs the cube of its rows, and a smoother's at most the square.
SMOOTHER, RIDGE = _Sizes(6000, 2**16, 2**10), _Sizes(1200, 1200, 2**9)


class _NoGain(Exception):
    pass


def learn_embedding(
    model: Layer, *, steps: int = 1000, batch_size: int | None = None, learning_rate: float = 0.03
) -> Layer:
    """Train the embedding of a fitted `model` on the leave-one-out loss, in place. Returns the model.

    The bandwidth and the penalty are trained with it, unless they were given. A few parameters, with
    plenty of rows for each, take quasi-Newton steps until the gradient is lost in sampling noise. More take
    Adam steps on batches, until rows that are held out stop improving. If it fails or finds nothing
    better, the model is left as it was.

    Args:
        model: A fitted `ExtrinsicSmoother`, `KernelRidge` or `KernelRidgeDiscriminant`.
        steps: The most gradient steps.
        batch_size: The rows in each of Adam's batches: by default 1024 for a smoother and 512 for a ridge.
        learning_rate: Adam's first step, as a share of each tensor's root mean square.

    Example:
        >>> from torchkreg import datasets, embeddings
        >>> x, y, _ = datasets.hidden_sphere(500, noise_columns=2)
        >>> model = learn_embedding(ExtrinsicSmoother(embeddings.Scale(5)).fit(x, y))
        >>> bool(model.embedding.scale[:3].min() > model.embedding.scale[3:].max())
        True
    """
    embedding = _checked(model)
    count(steps, "steps")
    size(batch_size, "batch_size", 2)
    checks.positive_number(learning_rate, "learning_rate")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _undone_on_failure(model, embedding),
        free_bandwidth(model),
        suppress(_NoGain),
        _undone_on_failure(model, embedding),
    ):
        _learn(model, embedding, steps, batch_size, learning_rate)
    return model


@contextmanager
def _undone_on_failure(model: KernelLayer, embedding: nn.Module) -> Iterator[None]:
    before = Snapshot(embedding)
    try:
        with model._all_or_nothing():
            yield
    except BaseException:
        before.restore()
        raise


def _checked(model: KernelLayer) -> nn.Module:
    if not isinstance(model, KernelLayer):
        raise TypeError(f"model must be a smoother, a ridge or a discriminant; got a {type(model).__name__}")
    if not model.is_fitted:
        raise RuntimeError("learn_embedding trains on the stored support: call model.fit(x, y) first")
    if model.embedding is None or not trainable(model.embedding):
        raise ValueError(
            f"the model's embedding, {model.embedding!r}, has no parameter to train. Use one that has, "
            "such as nn.Sequential(LonLat(), Scale(3))"
        )
    return model.embedding


def _learn(model: KernelLayer, embedding: nn.Module, steps: int, batch_size: int | None, rate: float) -> None:
    rows, low_rank = Rows(model), last_low_rank(embedding)
    sizes = SMOOTHER if isinstance(model, ExtrinsicSmoother) else RIDGE
    if few := _is_few(trainable(embedding), len(rows.all)):
        training, judged = rows.all, rows.draw(rows.all, SCORED_ROWS)
        draw = partial(rows.draw, training, sizes.first)
    else:
        training, judged = rows.split(HELD_OUT_ROWS)
        draw = partial(rows.draw, training, batch_size or sizes.batch)
    trainee = Trainee(model, first := draw())
    layer, whole = trainee.layer, len(first) == len(rows.all)
    factors = uneven_columns(layer, model.support_inputs[first])

    if few and whole and not (factors or low_rank or layer.bandwidth_rule or is_flat(layer)):
        # This descends the model's own loss from where it stands, so it cannot lose.
        _search(layer, factors, steps)
        _adopt(model, layer)
        return

    def train() -> None:
        tune_for_descent(layer)
        if few:
            _search(layer, factors, steps)
        else:
            follow_training_mode(layer)
            optimisers.adam(Coordinates(layer, factors), trainee, draw, judged, steps, rate)

    errors_before = _errors(model, judged)
    with nullcontext() if low_rank is None else widened(low_rank, factors):
        standardise(factors)
        train()
    if low_rank is not None:
        train()
    if few and not whole and sizes.last > sizes.first:
        trainee.use(rows.draw(training, sizes.last))
        train()
    model.retune()
    gain, error = mean_and_error(weighted(model, errors_before - _errors(model, judged), judged))
    # The held-out rows chose where to stop, which flatters the result by about one standard error.
    if not gain > (0 if few else error):
        raise _NoGain


def _adopt(model: KernelLayer, trained: KernelLayer) -> None:
    """Take the bandwidth and the penalty from a copy that was trained on all the rows."""
    model._use_log_bandwidth(trained.log_bandwidth.item())
    if isinstance(model, ExtrinsicSmoother):
        model.curve = []
    elif isinstance(model, KernelRidge) and model.penalty_rule in (None, "leave_one_out"):
        model._use_log_penalty(cast(KernelRidge, trained).log_penalty.item())
        model.solve()
    else:
        model.retune()


def _search(layer: KernelLayer, factors: dict[nn.Module, Tensor], steps: int) -> None:
    rows, coordinates = Rows(layer), Coordinates(layer, factors)
    scored, width = rows.draw(rows.all, SCORED_ROWS), sum(coordinates.sizes)
    seen: list[Tensor] = []

    def errors() -> Tensor:
        return weighted(layer, leave_one_out_errors(layer, scored), scored)

    def loss() -> Tensor:
        found = errors()
        seen.append(found.detach())
        return found.mean()

    with evaluating(layer.embedding):
        optimisers.quasi_newton(coordinates, loss, len(scored), min(steps, 10 * width))
        rough = isinstance(layer, ExtrinsicSmoother) and _is_rough(min(seen, key=torch.mean))
        if rough and width <= BAGGED_PARAMETERS:
            optimisers.bag(coordinates, errors, seen[0].mean().item())


def _is_rough(errors: Tensor) -> bool:
    """Whether a few outlying rows make up the loss, which then dips wherever one changes its nearest point.

    In effect, a third of the rows make up a loss of Gaussian errors.
    """
    return bool(errors.sum().square() < min(SMOOTH_ROWS, len(errors) / 6) * errors.square().sum())


def _is_few(parameters: list[nn.Parameter], rows: int) -> bool:
    width = sum(parameter.numel() for parameter in parameters)
    flat = not any(isinstance(parameter, geoopt.ManifoldParameter) for parameter in parameters)
    return flat and width <= min(FEW_PARAMETERS, rows / ROWS_PER_PARAMETER)


@torch.no_grad()
def _errors(model: KernelLayer, rows: Tensor) -> Tensor:
    with evaluating(model.embedding):
        return leave_one_out_errors(model, rows)
