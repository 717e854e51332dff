"""Spread a layer's rows over the ranks and gather them, in place, so that optimisers keep its parameters."""

from typing import Any, TypeVar

import torch

from torchkreg.core.data import Data
from torchkreg.core.ranks import ONE_PROCESS
from torchkreg.distributed.ranks import ProcessRanks
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.layers.support import ROWS

Layer = TypeVar("Layer", bound=KernelLayer)


def is_sharded(model: KernelLayer) -> bool:
    """Whether `shard` is in effect on `model`."""
    return isinstance(getattr(model, "ranks", None), ProcessRanks)


def shard(model: Layer, group: Any = None, *, even_queries: bool = False) -> Layer:
    """Make `model` store only this rank's part of the support, in place. Returns the model.

    A fitted model, the same on every rank, keeps an even share of its rows. From then on `fit(x, y)` and
    `model(query, x, y)` take this rank's rows, at least one. Each rank passes queries of its own, and gets
    predictions from the rows of all. Every call is collective, and so is its backward pass.

    Args:
        model: An `ExtrinsicSmoother`, `KernelRidge` or `KernelRidgeDiscriminant`.
        group: The process group. By default all ranks.
        even_queries: A promise that all ranks pass equally many queries, which spares a GPU a wait.
    """
    require_layer(model)
    if is_sharded(model):
        raise ValueError("the model is sharded already")
    ranks = ProcessRanks(group, even_queries)
    model.require_shardable()
    if not model.is_fitted:
        model.ranks = ranks
        return model
    # The rows of positive weight are shared out evenly, and the others go along with them.
    present = model.present().places()
    own = ranks.own(ranks.split(len(present)))
    start = 0 if ranks.rank == 0 else int(present[own.start])
    model.store(model.stored[start : int(present[own.stop]) if own.stop < len(present) else None], ranks)
    return model


def unshard(model: Layer) -> Layer:
    """Give a sharded `model` the whole support on every rank, in place. Returns it as the plain layer."""
    if is_sharded(model) and model.is_fitted:
        model.store(Data(*_collected(model, everywhere=True)), ONE_PROCESS)
    model.ranks = ONE_PROCESS
    return model


def whole_state_dict(model: KernelLayer) -> dict[str, Any]:
    """On the first rank, the state dict that `model` would have unsharded, with its support on the CPU.

    All ranks must call it. The others get an empty dict.
    """
    state = model.state_dict()
    if is_sharded(model) and model.is_fitted:
        parts = zip(ROWS, _collected(model, everywhere=False), strict=True)
        state.update({name: rows for name, rows in parts if rows is not None})
    return state if model.ranks.rank == 0 else {}


@torch.no_grad()
def _collected(model: KernelLayer, everywhere: bool) -> list[Any]:
    return [None if rows is None else model.ranks.collect(rows, everywhere) for rows in model.stored.tensors]
