"""Output spaces, as geoopt manifolds, and means on them."""

from torchkreg.core.errors import ConvergenceError
from torchkreg.manifolds.catalogue import corrected, describe, rebuild
from torchkreg.manifolds.euclidean import Euclidean
from torchkreg.manifolds.frechet import frechet_mean
from torchkreg.manifolds.grassmann import Grassmann
from torchkreg.manifolds.kendall import KendallShapes, preshape
from torchkreg.manifolds.lorentz import Lorentz
from torchkreg.manifolds.output import OutputSpace
from torchkreg.manifolds.product import ProductManifold
from torchkreg.manifolds.quaternions import Quaternions
from torchkreg.manifolds.rotations import Rotations, matrix_to_quaternion, quaternion_to_matrix
from torchkreg.manifolds.scaled import Scaled
from torchkreg.manifolds.simplex import Simplex
from torchkreg.manifolds.space import NotUniqueWarning
from torchkreg.manifolds.spd import SymmetricPositiveDefinite
from torchkreg.manifolds.sphere import Sphere
from torchkreg.manifolds.stereographic import PoincareBall, Stereographic
from torchkreg.manifolds.stiefel import Stiefel
from torchkreg.manifolds.torus import Torus

__all__ = [
    "ConvergenceError",
    "Euclidean",
    "Grassmann",
    "KendallShapes",
    "Lorentz",
    "NotUniqueWarning",
    "OutputSpace",
    "PoincareBall",
    "ProductManifold",
    "Quaternions",
    "Rotations",
    "Scaled",
    "Simplex",
    "Sphere",
    "Stereographic",
    "Stiefel",
    "SymmetricPositiveDefinite",
    "Torus",
    "corrected",
    "describe",
    "frechet_mean",
    "matrix_to_quaternion",
    "preshape",
    "quaternion_to_matrix",
    "rebuild",
]
