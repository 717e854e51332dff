"""What the pictures share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from torchkreg.core import checks

MAIN, ACCENT, QUIET = "C0", "C3", "0.35"
MOST_DOTS = 4000  # More than this hide each other, and swell a vector file.


def axes(ax: Axes | None, size: tuple[float, float] = (5.5, 3.6), **options: Any) -> Axes:
    if ax is None:
        ax = plt.figure(figsize=size, layout="constrained").add_subplot(**options)
        if not options:
            ax.spines[["top", "right"]].set_visible(False)
    return ax


def array(data: Any, name: str) -> np.ndarray:
    return checks.as_tensor(data, name).detach().cpu().double().numpy()


def some_rows(rows: int) -> np.ndarray:
    """A fixed random choice of the rows to draw as dots."""
    return np.random.default_rng(0).permutation(rows)[:MOST_DOTS]


def dot_size(rows: int) -> float:
    return float(np.clip(6000 / rows, 4, 18))


def padded(values: np.ndarray, count: int, limits: Any = None) -> np.ndarray:
    """`count` even steps across `limits`, or else a little past the range of `values`."""
    margin = 0.05 * np.ptp(values) or 1.0
    low, high = (values.min() - margin, values.max() + margin) if limits is None else limits
    return np.linspace(low, high, count)
