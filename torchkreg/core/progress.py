"""A progress bar that appears only once work has proved long."""

from typing import Any


def progress(description: str, iterable: Any = None, total: int | None = None) -> Any:
    """A tqdm bar, shown after two seconds. `TQDM_DISABLE=1` silences it."""
    from tqdm import tqdm

    return tqdm(iterable, description, total, leave=False, delay=2)
