"""What a state dict records of the parts that it cannot hold: the embedding, the output and the kernel."""

import math
from typing import Any

from torch import nn

from torchkreg import manifolds
from torchkreg.embeddings.catalogue import arguments_of

SIZES = ("n", "k", "d", "dim", "landmarks", "features", "rank")  # None leaves these to the data.
TRAINING_ONLY = ("p", "dropout", "momentum", "inplace", "sparse")  # These change no prediction.


def of_embedding(module: nn.Module | None) -> dict[str, Any] | None:
    """Each module's class, the arguments that are known, and its parts."""
    if module is None:
        return None
    name = (
        getattr(module, "cls_to_become", None) or type(module)
    ).__name__  # A lazy layer changes its class.
    arguments = {key: value for key, value in arguments_of(module).items() if key not in TRAINING_ONLY}
    plain = {
        key: value for key, value in arguments.items() if isinstance(value, int | float | str | list | None)
    }
    return {"name": name, **plain, "parts": [of_embedding(child) for child in module.children()]}


def of_output(output: manifolds.OutputSpace | None) -> dict[str, Any] | None:
    if output is None:
        return None
    try:
        return manifolds.describe(output.manifold)
    except TypeError:
        return {"name": type(getattr(output.manifold, "base", output.manifold)).__name__}


def require_same(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for part, structure in own.items():
        if not _agree(saved[part], structure):
            raise ValueError(
                f"the state dict's {part} is {_text(saved[part])}, but this model's is {_text(structure)}. "
                "If you only renamed a class, delete the key 'structure' and load with strict=False"
            )


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):  # A later torch may give a layer more arguments.
        return all(_agree(a[k], b[k]) or (k in SIZES and None in (a[k], b[k])) for k in a.keys() & b.keys())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, float) and isinstance(b, float):  # A cast to float32 rounds a manifold's constants.
        return math.isclose(a, b, rel_tol=1e-6)
    return a == b


def _text(structure: Any) -> str:
    if isinstance(structure, list):
        return f"[{', '.join(map(_text, structure))}]"
    if not isinstance(structure, dict):
        return repr(structure)
    given = {
        key: value for key, value in structure.items() if key not in ("name", "parts") and value is not None
    }
    entries = [
        *map(_text, structure.get("parts", ())),
        *(f"{key}={_text(value)}" for key, value in given.items()),
    ]
    return f"{structure['name']}({', '.join(entries)})"
