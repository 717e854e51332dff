"""What every output space offers beyond geoopt's vocabulary."""

import warnings
from typing import Any

import geoopt
import torch
from torch import Tensor

from torchkreg.core.tracing import is_concrete
from torchkreg.manifolds.scalar import safe_sqrt

Shape = tuple[int, ...]

# How far off the manifold a point may be, relative to its size: what saving two decimals can do.
ROUNDING = 0.02
KINDS: dict[str, Any] = {}  # The classes that a saved description may name.


class NotUniqueWarning(UserWarning):
    """Several points are equally good as a mean, and one of them was returned."""


def warn_not_unique(tied: Tensor, manifold: geoopt.Manifold) -> None:
    """Warn if any of `tied` is set, where its values can be seen."""
    if is_concrete() and tied.any():
        warnings.warn(
            f"The mean on the {manifold!r} is not unique for {int(tied.sum())} of {tied.numel()} rows, "
            "whose weighted points cancel out. A valid point was returned for each.",
            NotUniqueWarning,
            stacklevel=3,
        )


class Space(geoopt.Manifold):
    """A geoopt manifold with an embedding in a Euclidean space, and a way back.

    A subclass gives `projx`, `dist2` and geoopt's other maps. By default a point is its own embedding.
    """

    #: The mean that minimises `dist2` is the projected average of the embedding.
    means_agree = False
    #: Some points are joined by more than one shortest geodesic.
    has_cut_locus = True
    #: The required size of each dimension of a point; None leaves it to the data.
    sizes: tuple[int | None, ...] = ()
    #: What the error for a point off the manifold adds.
    requirement = ""

    def __init_subclass__(cls, listed: bool = True) -> None:
        super().__init_subclass__()
        if listed and cls.__module__.startswith("torchkreg.manifolds."):
            KINDS[cls.__name__] = cls

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as plain Python values."""
        return {}

    def embed(self, x: Tensor) -> Tensor:
        """Equivariant Euclidean coordinates (..., E) of points (..., *point_shape)."""
        return x.flatten(-self.ndim)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        """The points nearest to coordinates (..., E), and where (...) they are not unique."""
        return self.projx(flat.unflatten(-1, point_shape)), self.no_ties(flat)

    def needs_float64(self, x: Tensor) -> bool:
        """Whether any of these points lies where a narrower float cannot hold its embedding."""
        return False

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Finite `x` moved onto the manifold, and where (...) rounding cannot explain the move."""
        point = self.projx(x)
        return point, ~(self.magnitude(point - x) <= ROUNDING)

    def fault(self, x: Tensor) -> str:
        """What is wrong with one point that `snap` refuses."""
        return (
            f"It lies at a distance of {self.magnitude(self.snap(x)[0] - x):.3g} from it. {self.requirement}"
        )

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        """Whether finite points are all on the manifold, for geoopt's checks."""
        return torch.allclose(x, self.projx(x), atol=atol, rtol=rtol)

    def shape_fault(self, shape: Shape) -> str | None:
        """What a point must be, if a `shape` with enough dimensions does not fit."""
        fits = all(size in (None, got) for size, got in zip(self.sizes[::-1], shape[::-1], strict=False))
        return None if fits else f"of shape ({', '.join(str(size or 'any') for size in self.sizes)})"

    def start(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        """Where the search for a Fréchet mean begins, and where (...) that mean is not unique."""
        return self.nearest(flat, point_shape)

    def advance(self, x: Tensor, u: Tensor) -> Tensor:
        """A step of that search, which does not let rounding errors build up."""
        return self.projx(self.expmap(x, u))

    def finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A float64 mean as a valid point in `dtype`: the representative that `nearest` would return."""
        return x.to(dtype)

    def descent(self, x: Tensor, y: Tensor) -> Tensor:
        """The steepest descent direction of `dist2(x, y)` at `x`, scaled to match `logmap` for a near `y`."""
        return self.logmap(x, y)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The squared distance (...) between points; by default that of the chord."""
        return self.total((x - y).square(), keepdim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The distance (...) between points; exactly 0, with gradient 0, between equal ones."""
        return safe_sqrt(self.dist2(x, y, keepdim=keepdim))

    def total(self, entries: Tensor, keepdim: bool = False) -> Tensor:
        """The sum over the dimensions of one point."""
        return entries.sum(tuple(range(-self.ndim, 0)), keepdim=keepdim)

    def magnitude(self, x: Tensor) -> Tensor:
        """The Euclidean norm (...) of each point's entries, without a gradient."""
        return torch.linalg.vector_norm(x.detach().flatten(-self.ndim), dim=-1)

    def unsqueezed(self, value: Tensor, keepdim: bool = True) -> Tensor:
        """One number for each point, with the point's dimensions restored as ones if `keepdim`."""
        return value[(..., *(None,) * self.ndim)] if keepdim else value

    @staticmethod
    def no_ties(flat: Tensor) -> Tensor:
        """False (...) for coordinates (..., E)."""
        return flat.new_zeros(flat.shape[:-1], dtype=torch.bool)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self.arguments().items() if value is not None)

    def _check_shape(self, shape: Shape, name: str) -> tuple[bool, str | None]:
        ok, reason = super()._check_shape(shape, name)
        if ok and (wanted := self.shape_fault(shape)):
            return False, f"a point must be {wanted}"
        return ok, reason

    def _check_point_on_manifold(self, x: Tensor, atol: float = 1e-5, rtol: float = 1e-5) -> tuple[bool, Any]:
        ok = bool(x.isfinite().all() and self.contains(x, atol, rtol))
        return ok, None if ok else f"`x` is off it with atol={atol}, rtol={rtol}. {self.requirement}"


class Submanifold(Space, listed=False):
    """A space with `metric_factor` times the metric of the arrays that hold its points."""

    reversible = False
    metric_factor = 1.0

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products = torch.broadcast_tensors(x, u * (u if v is None else v))[1]
        return self.metric_factor * self.total(products, keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u) / self.metric_factor

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x + u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

    def random(self, *size: Any, dtype: Any = None, device: Any = None) -> geoopt.ManifoldTensor:
        shape = geoopt.utils.size2shape(*size)
        self._assert_check_shape(shape, "x")
        return geoopt.ManifoldTensor(
            self.projx(torch.randn(shape, dtype=dtype, device=device)), manifold=self
        )

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        ok = torch.allclose(u, self.proju(x, u), atol=atol, rtol=rtol)
        return ok, None if ok else f"`u` is not its own projection with atol={atol}, rtol={rtol}"
