"""Built-in data, which a source such as "example:sphere" names. Each role gets rows of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchkreg import datasets

PREFIX = "example:"
ROLES = ("train", "val", "test", "predict")


def _sphere(rows: int, seed: int) -> dict[str, Any]:
    x, y, _ = datasets.sphere_regression(rows, seed=seed)
    return {"lon": x[:, 0], "lat": x[:, 1], "y": y}


def _hidden_sphere(rows: int, seed: int) -> dict[str, Any]:
    x, y, _ = datasets.hidden_sphere(rows, noise_columns=30, seed=seed)
    return {**{f"x{k + 1}": column for k, column in enumerate(x.float().T)}, "y": y.float()}


def _directions(rows: int, seed: int) -> dict[str, Any]:
    x, y, _ = datasets.holder_regression(rows // 5, output="sphere", smoothness=2, noise=0.1, seed=seed)
    return {f"{name}{k + 1}": part[:, k] for name, part in (("x", x), ("y", y)) for k in range(3)}


def _mixture(rows: int, seed: int) -> dict[str, Any]:
    x, y, _ = datasets.two_class_mixture(rows // 10, seed=seed)
    return {"x1": x[:, 0], "x2": x[:, 1], "colour": np.array(["blue", "orange"])[y.numpy()]}


def _digits(_: int, seed: int) -> dict[str, Any]:
    """Alpaydin and Kaynak's handwritten digits, as scikit-learn ships them. Every fifth row is held out."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise ValueError("example:digits needs scikit-learn: pip install 'torchkreg[sklearn]'") from None
    digits = load_digits()
    rows = (np.arange(len(digits.target)) % 5 == 0) == (ROLES[seed] != "train")
    return {"image": digits.images[rows, None].astype(np.float32) / 16, "digit": digits.target[rows]}


_EXAMPLES: dict[str, Callable[[int, int], dict[str, Any]]] = {
    "sphere": _sphere,
    "hidden_sphere": _hidden_sphere,
    "directions": _directions,
    "mixture": _mixture,
    "digits": _digits,
}


def load(source: str, role: str) -> dict[str, Any]:
    """The columns of an example, by name."""
    if (name := source.removeprefix(PREFIX)) not in _EXAMPLES:
        raise ValueError(f"there is no {source}; the examples are {', '.join(_EXAMPLES)}")
    return _EXAMPLES[name](4000 if role == "train" else 1000, ROLES.index(role))
