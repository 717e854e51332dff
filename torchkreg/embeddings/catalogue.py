"""Embeddings as plain values, so that a checkpoint can restore one without running pickled code."""

import inspect
from collections import OrderedDict
from typing import Any

from torch import nn

from torchkreg.embeddings.checked import CheckedEmbedding
from torchkreg.embeddings.learnable import LowRank, Scale
from torchkreg.embeddings.matrices import Cholesky, LogEuclidean, Rotations, Shapes, Subspaces
from torchkreg.embeddings.product import Product
from torchkreg.embeddings.table import Table
from torchkreg.embeddings.vectors import (
    Angles,
    Axes,
    Compositions,
    Directions,
    Hyperbolic,
    LonLat,
    Quaternions,
)

_OURS = (
    *(Angles, Axes, Compositions, Directions, Hyperbolic, LonLat, Quaternions),
    *(Cholesky, LogEuclidean, Rotations, Shapes, Subspaces, LowRank, Scale, Product, Table),
)
_POOLS = "MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"
# Each of these keeps its constructor's arguments as attributes of the same names.
_TORCH_LAYERS = [
    *("Sequential", "Identity", "Linear", "Embedding", "Flatten", "Unflatten", "Dropout"),
    *("LayerNorm", "GroupNorm", "RMSNorm", "ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU"),
    *("GELU", "SiLU", "Mish", "Tanh", "Sigmoid", "Softplus", "Softsign", "Softmax", "Hardswish", "GLU"),
    *(
        f"{family}{dimensions}d"
        for family in ("Conv", "BatchNorm", "InstanceNorm", "Dropout", *_POOLS)
        for dimensions in (1, 2, 3)
    ),
]
_CLASSES: dict[str, type[nn.Module]] = {
    **{cls.__name__: cls for cls in _OURS},
    **{f"nn.{name}": getattr(nn, name) for name in _TORCH_LAYERS},
}
_NAMES = {cls: name for name, cls in _CLASSES.items()}


def describe(embedding: nn.Module) -> dict[str, Any]:
    """The structure of `embedding`, without its weights, in values that JSON and `weights_only` accept.

    It covers torchkreg's embeddings, `nn.Sequential` and torch's common layers, but not their subclasses.
    Anything else raises a TypeError.
    """
    if type(embedding) not in _NAMES:
        raise TypeError(
            f"cannot describe a {type(embedding).__name__}: only torchkreg's embeddings, nn.Sequential and "
            "torch's common layers can be rebuilt. Construct it yourself, and load its state dict"
        )
    name = _NAMES[type(embedding)]
    if isinstance(embedding, Product):
        return {"type": name, "parts": [describe(p) for p in embedding.parts], "columns": embedding.columns}
    if isinstance(embedding, Table):
        return {"type": name, "parts": [*map(describe, embedding.columns.manifolds)], **embedding.arguments()}
    if isinstance(embedding, nn.Sequential):
        return {"type": name, "parts": [describe(p) for p in embedding], "names": list(_children(embedding))}
    return {"type": name, **arguments_of(embedding)}


def _children(module: nn.Module) -> list[str]:
    """Unlike `named_children`, this lists a module that is used twice under both its names."""
    return [name for name, _ in module.named_modules(remove_duplicate=False) if name and "." not in name]


def arguments_of(module: nn.Module) -> dict[str, Any]:
    """The constructor's arguments, as far as our modules and torch's keep them. A user's tell nothing."""
    if isinstance(module, CheckedEmbedding | Product | Table):
        return module.arguments()
    if not type(module).__module__.startswith("torch.nn.modules."):
        return {}
    names = [name for name in inspect.signature(type(module)).parameters if name[0] != "_"]
    return {n: _plain(module, n) for n in names if n not in ("device", "dtype") and hasattr(module, n)}


def _plain(layer: nn.Module, key: str) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [convert(entry) for entry in value]
        return value.tolist() if hasattr(value, "tolist") else value  # NumPy's scalars are not plain.

    return layer.bias is not None if key == "bias" else convert(getattr(layer, key))


def rebuild(description: dict[str, Any]) -> nn.Module:
    """A freshly initialised embedding from what `describe` returned. It constructs no other classes."""
    name = description.get("type") if isinstance(description, dict) else None
    if not isinstance(name, str) or name not in _CLASSES:
        raise ValueError(f"{description!r} describes no embedding: its 'type' must be one of {[*_CLASSES]}")
    cls, arguments = _CLASSES[name], {key: value for key, value in description.items() if key != "type"}
    try:
        if cls is Product:
            return Product(*zip(map(rebuild, arguments["parts"]), arguments["columns"], strict=True))
        if cls is Table:
            keys = (tuple(key) if isinstance(key, list) else key for key in arguments.pop("columns", ()))
            return Table(dict(zip(keys, map(rebuild, arguments.pop("parts", ())), strict=True)), **arguments)
        if cls is nn.Sequential:
            parts = [rebuild(part) for part in arguments["parts"]]
            names = arguments.get("names", map(str, range(len(parts))))
            return nn.Sequential(OrderedDict(zip(names, parts, strict=True)))
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()})
    except (KeyError, TypeError) as error:
        raise ValueError(f"the description of a {name} is not valid: {error!r}") from None
