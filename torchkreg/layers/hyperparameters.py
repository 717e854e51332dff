"""The numbers that a user gives, or that `fit` chooses."""

import math
from dataclasses import dataclass, field
from typing import Any

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel


class Hyperparameter:
    """A positive scalar of a layer, held as the parameter `log_<name>`. Reading it gives no graph.

    Setting a number stops `fit` from choosing it. Setting None, or another rule, lets `fit` choose again.
    """

    def __init__(self, *rules: Any) -> None:
        self.rules = rules

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        return self if layer is None else layer.log(self.name).detach().exp()

    def __set__(self, layer: Any, value: Any) -> None:
        others = {name: rule for name, rule in layer.rules.items() if name != self.name}
        if value is None or type(value) in self.rules or (isinstance(value, str) and value in self.rules):
            layer.rules = others | {self.name: value}
            return
        names = [repr(rule) for rule in self.rules if isinstance(rule, str)]
        if isinstance(value, str) and names:
            raise ValueError(
                f"{self.name} must be a positive number, None, {' or '.join(names)}; got {value!r}"
            )
        layer.set_logs({self.name: math.log(checks.positive_number(value, self.name))})
        layer.rules = others


@dataclass
class Choice:
    """The `logs` of all hyperparameters, and [bandwidth, loss] for each bandwidth scored in full.

    `kernel` is the one to change to, if any.
    """

    logs: dict[str, float]
    curve: list[list[float]] = field(default_factory=list)
    kernel: Kernel | None = None
