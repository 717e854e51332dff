"""Output spaces, as geoopt manifolds, and means on them."""

from ..errors import ConvergenceError
from .catalogue import corrected, describe, rebuild
from .euclidean import Euclidean
from .frechet import frechet_mean
from .grassmann import Grassmann
from .kendall import KendallShapes, preshape
from .lorentz import Lorentz
from .output import OutputSpace
from .product import ProductManifold
from .quaternions import Quaternions
from .rotations import Rotations, matrix_to_quaternion, quaternion_to_matrix
from .scaled import Scaled
from .simplex import Simplex
from .space import NotUniqueWarning
from .spd import SymmetricPositiveDefinite
from .sphere import Sphere
from .stereographic import PoincareBall, Stereographic
from .stiefel import Stiefel
from .torus import Torus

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
