"""The conjugate gradient recurrence, for many symmetric systems at once. Callers decide when to stop."""

from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]
Pairing = Callable[[Tensor, Tensor], Tensor]


class Iteration:
    """Solves apply(solution) = `right_hand_side`, from zero.

    `inner` gives one number for each system, in a shape that broadcasts against the vectors.
    """

    def __init__(self, right_hand_side: Tensor, inner: Pairing, precondition: Map | None = None) -> None:
        self.inner, self.precondition = inner, precondition
        self.solution = self.direction = torch.zeros_like(right_hand_side)
        self.set_residual(right_hand_side)
        self.previous, self.energy = right_hand_side, self.squared

    def set_residual(self, residual: Tensor) -> None:
        self.residual, self.squared = residual, self.inner(residual, residual)

    def step(
        self, apply: Map, active: Tensor, project: Map | None = None, is_flat: Pairing = lambda _, c: c <= 0
    ) -> Tensor:
        """Advance the `active` systems, unless `is_flat(direction, curvature)`. Returns those that moved.

        `project` returns the residual to the subspace in which the systems are posed.
        """
        inner, residual = self.inner, self.residual
        guess, energy, change = residual, self.squared, self.squared
        if self.precondition:  # Polak and Ribière's form tolerates rough products and a replaced residual.
            guess = self.precondition(residual)
            energy, change = inner(guess, residual), inner(guess, residual - self.previous)
        direction = guess.addcmul(torch.where(self.energy > 0, change / self.energy, 0), self.direction)
        self.direction, self.energy, self.previous = direction, energy, residual
        product = apply(direction)
        curvature = inner(direction, product)
        active = active & ~is_flat(direction, curvature)
        slope = inner(direction, residual) if self.precondition else energy
        length = torch.where(active, slope / curvature, 0)
        self.solution = self.solution.addcmul(length, direction)
        residual = residual.addcmul(length, product, value=-1)
        self.set_residual(project(residual) if project else residual)
        return active
