"""Choose among embeddings by their held-out error."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchkreg.core.data import Data
from torchkreg.core.modules import evaluating
from torchkreg.core.progress import progress
from torchkreg.core.statistics import mean_and_error
from torchkreg.layers.base import KernelLayer, require_layer

Layer = TypeVar("Layer", bound=KernelLayer)
Candidates = Iterable[nn.Module | None] | Mapping[str, nn.Module | None]


class Score(NamedTuple):
    """How one candidate did.

    Attributes:
        name: Its key, or else its `repr` on one line.
        bandwidth: The one that it was fitted with.
        loss: The mean of the model's squared `errors`.
        standard_error: That of the loss.
        gap: How far the loss is above the winner's.
        gap_error: The standard error of the gap. All candidates meet the same rows, so this is the one
            that tells whether two differ.
    """

    name: str
    bandwidth: float
    loss: float
    standard_error: float
    gap: float
    gap_error: float


class Table(tuple[Score, ...]):
    """A `Score` for each candidate, best first. It prints as a table, and `pandas.DataFrame` takes it."""

    def __repr__(self) -> str:
        lines: list[tuple[str, ...]] = [("embedding", "bandwidth", "loss", "std. error", "gap", "std. error")]
        lines += [
            (s.name, f"{s.bandwidth:.3g}", f"{s.loss:.4g}", *(f"{value:.2g}" for value in s[3:]))
            for s in self
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])])
            for name, *numbers in lines
        )


def select_embedding(
    model: Layer,
    candidates: Candidates,
    x: Any,
    y: Any,
    validation: tuple[Any, Any] | None = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
) -> tuple[Layer, Table]:
    """Fit a copy of `model` with each candidate as its embedding. Returns the best copy, and the scores.

    Each copy tunes for itself what `model` left None. `model` is not changed, no candidate is trained, and of
    equal losses the first wins.

    Args:
        model: A smoother, ridge or discriminant, which gives every other setting.
        candidates: Modules, in a list or by name in a dict. None stands for the inputs as they are.
        x: Inputs (n, ...).
        y: Targets (n,) or (n, ...).
        validation: Held-out inputs and targets to score on. Without them, the score is by leave-one-out.
        sample_weight: (n,), as for `fit`. It also weighs the leave-one-out score.
        groups: (n,), as for `fit`. Leave-one-out standard errors then count groups, not rows.

    Example:
        >>> from torchkreg import ExtrinsicSmoother, datasets, embeddings
        >>> x, y, _ = datasets.sphere_regression(500)
        >>> winner, table = select_embedding(ExtrinsicSmoother(), [None, embeddings.LonLat()], x, y)
        >>> [score.name for score in table]
        ['LonLat()', 'None']
    """
    require_layer(model)
    results: list[tuple[str, float, float, Tensor]] = []
    for name, embedding in progress("trying embeddings", _named(candidates)):
        try:
            fitted = _with_embedding(model, embedding).fit(x, y, sample_weight=sample_weight, groups=groups)
            errors, scored = _errors(fitted, validation)
        except Exception as error:
            error.add_note(f"This was while trying the embedding {name}.")
            raise
        sample = scored.weights, scored.groups
        loss = mean_and_error(errors, *sample)[0]
        if not results or loss < min(result[2] for result in results):
            winner = fitted  # Only the best so far is kept, since each holds a copy of the data.
        results.append((name, fitted.bandwidth.item(), loss, errors))
    results.sort(key=lambda result: result[2])
    return winner, Table(
        Score(
            name,
            bandwidth,
            *mean_and_error(errors, *sample),
            *mean_and_error(errors - results[0][3], *sample),
        )
        for name, bandwidth, _, errors in results
    )


def _named(candidates: Candidates) -> list[tuple[str, nn.Module | None]]:
    if isinstance(candidates, Mapping | nn.ModuleDict):
        named = [(str(name), embedding) for name, embedding in candidates.items()]
    elif isinstance(candidates, Iterable) and not isinstance(candidates, nn.Sequential):
        named = [(_name(embedding), embedding) for embedding in candidates]
    else:
        raise TypeError(f"candidates must be a list or dict of embeddings; got {_name(candidates)}")
    if not named:
        raise ValueError("candidates is empty")
    for _, embedding in named:
        if embedding is not None and not isinstance(embedding, nn.Module):
            raise TypeError(f"each candidate must be an nn.Module or None; got {embedding!r}")
    names = [name for name, _ in named]
    return [(name if names.count(name) == 1 else f"{name} [{k}]", e) for k, (name, e) in enumerate(named)]


def _name(embedding: Any) -> str:
    if isinstance(embedding, nn.Sequential):
        name = " → ".join(map(_name, embedding))
    else:
        name = type(embedding).__name__ if "\n" in repr(embedding) else repr(embedding)
    return name if len(name) <= 60 else name[:59] + "…"


def _with_embedding(model: Layer, embedding: nn.Module | None) -> Layer:
    # Neither the old embedding nor the old support is worth copying.
    unwanted = model.embedding, *(getattr(model, name) for name in model.FITTED)
    layer = copy.deepcopy(model, {id(part): None for part in unwanted})
    layer.embedding = None if embedding is None else embedding.to(model.device)
    return layer


@torch.no_grad()
def _errors(model: KernelLayer, validation: tuple[Any, Any] | None) -> tuple[Tensor, Data]:
    if validation is not None:
        data = model.held_out(validation)
        return model.errors(model.outputs(data.inputs), data.targets), data
    with evaluating(model.embedding):
        distinct = model.embedded(distinct=True)
        return distinct.errors(model.estimator().left_out(distinct, model.logs())), distinct.data
