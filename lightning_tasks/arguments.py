"""A task's arguments as plain values, which a checkpoint can hold under `weights_only`."""

from collections.abc import Mapping
from typing import Any

import geoopt
import numpy as np
from torch import Tensor, nn

from torchkreg import embeddings, manifolds

EmbeddingLike = str | list | nn.Module | dict | None
OutputLike = str | geoopt.Manifold | dict | None

_CUSTOM = "custom:"


def plain(value: Any) -> Any:
    """`value` itself, its description, or failing that a note of its class."""
    if isinstance(value, np.generic | Tensor):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    try:
        return manifolds.describe(value) if isinstance(value, geoopt.Manifold) else _described(value)
    except TypeError:
        return _CUSTOM + type(value).__name__


def is_custom(value: Any) -> bool:
    """Whether `plain` could only note the class."""
    return isinstance(value, str) and value.startswith(_CUSTOM)


def built(**arguments: Any) -> dict[str, Any]:
    """A layer's arguments, with modules in place of any names and descriptions."""
    for name, value in arguments.items():
        if is_custom(value):
            raise ValueError(
                f"the checkpoint's {name} is a {value.removeprefix(_CUSTOM)}, which only your own code can "
                f"build. Pass one, as in load_from_checkpoint(path, {name}=...) or with --model.{name}"
            )
    if not isinstance(embedding := arguments["embedding"], nn.Module | None):
        arguments["embedding"] = _rebuilt(embedding)
    if not isinstance(output := arguments.get("output"), nn.Module | None):
        arguments["output"] = _manifold(output)
    return arguments


def _described(embedding: nn.Module) -> dict[str, Any]:
    """The embedding's own description, with its `frozen` parameters and the `manifolds` of others."""
    description, parameters = embeddings.describe(embedding), dict(embedding.named_parameters())
    frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
    curved = {key: manifolds.describe(p.manifold) for key, p in parameters.items() if hasattr(p, "manifold")}
    return description | {key: value for key, value in (("frozen", frozen), ("manifolds", curved)) if value}


def _rebuilt(description: Any) -> nn.Module:
    if isinstance(description, list):
        return nn.Sequential(*map(_rebuilt, description))
    description = dict(description) if isinstance(description, Mapping) else {"type": description}
    frozen, curved = description.pop("frozen", []), description.pop("manifolds", {})
    embedding = embeddings.rebuild(description)
    if unknown := {*frozen, *curved} - dict(embedding.named_parameters()).keys():
        raise ValueError(f"the embedding {embedding!r} has no parameters named {sorted(unknown)}")
    for name, space in curved.items():
        (owner, _, leaf), manifold = name.rpartition("."), _manifold(space)
        start = manifold.projx(embedding.get_parameter(name).detach())
        setattr(embedding.get_submodule(owner), leaf, geoopt.ManifoldParameter(start, manifold=manifold))
    for name in frozen:
        embedding.get_parameter(name).requires_grad_(False)
    return embedding


def _manifold(description: Any) -> geoopt.Manifold:
    entries = dict(description) if isinstance(description, Mapping) else {"name": description}
    try:
        return manifolds.rebuild(entries)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{description!r} does not describe a manifold: {error}") from None
