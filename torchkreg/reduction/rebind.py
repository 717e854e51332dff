"""Turn plain Python formulas into functions of a compiler's language."""

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any


def rebind(
    functions: Iterable[Any], compile_with: Callable[[Any], Any], tag: str, **names: Any
) -> dict[str, Any]:
    """Compile copies of functions from one module, with the globals in `names` replaced.

    The copies have no annotations, which Triton would take for its own types, and call each other
    rather than the originals. `tag` enters their qualified names, to keep their disk caches apart.
    """
    functions = list(functions)
    namespace = {**functions[0].__globals__, **names}
    for function in functions:
        copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__)
        copy.__qualname__ = f"{function.__name__}_{tag}"
        namespace[function.__name__] = compile_with(copy)
    return {function.__name__: namespace[function.__name__] for function in functions}
