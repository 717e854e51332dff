"""Turn a layer into its sharded form and back, in place, so that optimisers and DDP keep its parameters."""

from typing import Any, TypeVar

from torchkreg.distributed.layer import ShardedLayer
from torchkreg.distributed.ridge import ShardedKernelRidge, ShardedKernelRidgeDiscriminant
from torchkreg.distributed.smoother import ShardedExtrinsicSmoother
from torchkreg.layers.base import KernelLayer
from torchkreg.reduction.shards import Shards

Layer = TypeVar("Layer", bound=KernelLayer)

_SHARDED: dict[type, type[ShardedLayer]] = {
    cls.__bases__[-1]: cls
    for cls in (ShardedExtrinsicSmoother, ShardedKernelRidge, ShardedKernelRidgeDiscriminant)
}


def is_sharded(model: KernelLayer) -> bool:
    """Whether `shard` is in effect on `model`."""
    return isinstance(model, ShardedLayer)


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
    if type(model) not in _SHARDED:
        names = ", ".join(cls.__name__ for cls in _SHARDED)
        raise TypeError(f"shard takes one of {names}; got a {type(model).__name__}")
    cls, shards = _SHARDED[type(model)], Shards(group)
    cls.check(model)
    counts = shards.split(len(model.support_inputs)) if model.is_fitted else []
    vars(model).update(shards=shards, shard_rows=counts, even_queries=even_queries, _kept=None)
    model.__class__ = cls  # type: ignore[assignment]
    assert isinstance(model, ShardedLayer)
    if model.is_fitted:
        model._keep_own_rows()
    return model


def unshard(model: Layer) -> Layer:
    """Give a sharded `model` the whole support on every rank, in place. Returns it as the plain layer."""
    if isinstance(model, ShardedLayer):
        whole = model.whole(keep=True)
        model.__class__, model.__dict__ = type(whole), vars(whole)
        model.to(model.device)
    return model


def whole_state_dict(model: KernelLayer) -> dict[str, Any]:
    """On the first rank, the state dict that `model` would have unsharded, with its support on the CPU.

    All ranks must call it. The others get an empty dict.
    """
    if not isinstance(model, ShardedLayer):
        return model.state_dict()
    first = model.shards.rank == 0
    whole = model.whole(keep=first)
    return whole.state_dict() if first else {}
