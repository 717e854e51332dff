"""Write a result without harming a file that is already there."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def require_writable(path: Path, overwrite: bool, inputs: Iterable[Any] = ()) -> None:
    """Refuse a `path` that cannot be written, or that would replace something. `inputs` never are."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {path.parent} is read-only")
    if not path.exists():
        return
    if not path.is_file():
        raise FileExistsError(f"cannot write {path}: it is not a regular file")
    if any(isinstance(read, str | Path) and os.path.exists(read) and path.samefile(read) for read in inputs):
        raise FileExistsError(f"{path} is one of the inputs: choose another path")
    if not overwrite:
        raise FileExistsError(f"{path} exists: choose another path, or pass --overwrite")


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A temporary path, which becomes `path` only if the block succeeds."""
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield draft
        if not overwrite:
            path.touch(exist_ok=False)  # It may have appeared while we worked.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
