"""scikit-learn estimators around the layers. They take and return NumPy arrays.

The two `Auto` ones take the arguments of `auto_fit`. The others take their layer's, and `cv`: None tunes by
leave-one-out, while a number of folds or a splitter tunes on those folds, at no extra cost in fits. The
fitted layer is `layer_`.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import geoopt
import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data
from torch import nn

from torchkreg.core import checks
from torchkreg.core.kernels import KernelLike
from torchkreg.core.labels import with_stand_ins
from torchkreg.estimators.embedded import geodesic_r2
from torchkreg.layers.base import KernelLayer
from torchkreg.layers.discriminant import KernelRidgeDiscriminant
from torchkreg.layers.intake import as_data
from torchkreg.layers.ridge import KernelRidge
from torchkreg.layers.smoother import ExtrinsicSmoother
from torchkreg.learning.auto import auto_fit
from torchkreg.solvers import Limits
from torchkreg.tuning.bandwidths import RateRule

__all__ = [
    "AutoClassifier",
    "AutoRegressor",
    "KernelRidgeClassifier",
    "KernelRidgeRegressor",
    "SmootherClassifier",
    "SmootherRegressor",
]

# The layers look for NaN themselves, since a row of weight 0 may hold any.
_ARRAYS: dict[str, Any] = {"allow_nd": True, "dtype": [np.float64, np.float32], "ensure_all_finite": False}


class _Adapter(BaseEstimator):
    LAYER: ClassVar[Any]
    cv: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit on `X` (n, ...) and `y` (n, ...). `groups` (n,) are left out whole, or passed to `cv`."""
        fitted = type(self)(**self.get_params(deep=False))  # Kept apart, so that a failure changes nothing.
        X, y = self._validate(fitted, checks.unmasked(X, object), checks.unmasked(y, object), sample_weight)
        check_consistent_length(X, y, groups)
        weights: Any = checks.as_weights(sample_weight, (len(X),))
        groups = left_out = None if groups is None else checks.as_groups(groups, "groups").numpy()
        if self.cv is not None:
            cv = GroupKFold(self.cv) if groups is not None and isinstance(self.cv, Integral) else self.cv
            folds = _folds(check_cv(cv, y, classifier=is_classifier(self)).split(X, y, groups), len(X))
            rows, weights = _merged(X, y, weights, folds)
            X, y, left_out, groups = X[rows], y[rows], folds[rows], None if groups is None else groups[rows]
        arguments = deepcopy({k: v for k, v in self.get_params(deep=False).items() if k != "cv"})
        y = self._targets(fitted, y)
        layer = fitted.layer_ = self._fit_layer(arguments, X, y, sample_weight=weights, groups=left_out)
        if (
            self.cv is not None
        ):  # Folds serve tuning. They are not the independent units that intervals count.
            layer.store(replace(layer.stored, groups=None if groups is None else torch.from_numpy(groups)))
        if hasattr(fitted, "feature_names_in_"):  # So that the layer, too, takes a frame's columns by name.
            layer.columns = fitted.feature_names_in_.tolist()
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fitted.__dict__)
        return self

    @staticmethod
    def _validate(fitted: Any, X: Any, y: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    @staticmethod
    def _targets(fitted: Any, y: np.ndarray) -> np.ndarray:
        return y

    def _fit_layer(self, arguments: dict[str, Any], X: Any, y: np.ndarray, **rows: Any) -> KernelLayer:
        return self.LAYER(**arguments).fit(X, y, **rows)

    def _query(self, X: Any) -> Any:
        return validate_data(self, checks.unmasked(X), reset=False, **_ARRAYS)

    def _call(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        result = getattr(self.layer_, method)(self._query(X))
        return result.numpy(force=True) if isinstance(result, torch.Tensor) else result


class _Regressor(RegressorMixin, _Adapter):
    @staticmethod
    def _validate(fitted: Any, X: Any, y: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        separately = {**_ARRAYS, "ensure_min_samples": 2}, {**_ARRAYS, "ensure_2d": False}
        return validate_data(fitted, X, y, validate_separately=separately)

    def predict(self, X: Any) -> np.ndarray:
        """Predictions (m, *target shape) at `X` (m, ...)."""
        return self._call("predict", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on `X` (m, ...) and `y` (m, ...). With an `output`, it is geodesic, about the Fréchet mean."""
        check_is_fitted(self)
        layer: KernelLayer = self.layer_
        data = as_data(
            self._query(X), y, sample_weight, layer.output, layer.device, embedding=layer.embedding
        )
        data = data.without_absent()
        predictions, y = layer.predict(data.inputs), data.targets.double()
        if layer.output is None:
            return float(
                r2_score(
                    *(t.reshape(len(t), -1).numpy(force=True) for t in (y, predictions)),
                    sample_weight=data.weights,
                )
            )
        predictions, y = (points[:, None] if points.ndim == 1 else points for points in (predictions, y))
        weights = y.new_ones(len(y)) if data.weights is None else data.weights.double()
        return geodesic_r2(layer.output, layer.errors(predictions, y) @ weights, y, weights).item()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _Classifier(ClassifierMixin, _Adapter):
    @staticmethod
    def _validate(fitted: Any, X: Any, y: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        y = y if weights is None or y is None else with_stand_ins(y, weights)
        X, y = validate_data(fitted, X, y, ensure_min_samples=2, **_ARRAYS)
        check_classification_targets(y)
        fitted.classes_ = np.unique(y)
        return X, y


class SmootherRegressor(_Regressor):
    """`ExtrinsicSmoother` as a regressor from `X` (n, ...) to `y` (n, ...)."""

    LAYER = ExtrinsicSmoother

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        kernel: KernelLike = "gaussian",
        degree: int = 0,
        output: geoopt.Manifold | None = None,
        mean: str = "extrinsic",
        cv: Any = None,
    ) -> None:
        self.embedding, self.bandwidth, self.kernel, self.degree = embedding, bandwidth, kernel, degree
        self.output, self.mean, self.cv = output, mean, cv


class SmootherClassifier(_Classifier):
    """`ExtrinsicSmoother` of one-hot labels, as a classifier from `X` (n, ...) to `y` (n,)."""

    LAYER = ExtrinsicSmoother

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        kernel: KernelLike = "gaussian",
        cv: Any = None,
    ) -> None:
        self.embedding, self.bandwidth, self.kernel, self.cv = embedding, bandwidth, kernel, cv

    @staticmethod
    def _targets(fitted: Any, y: np.ndarray) -> np.ndarray:
        return (y[:, None] == fitted.classes_).astype(np.uint8)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's share (m, classes) of the kernel weight at `X` (m, ...)."""
        return self._call("predict", X).clip(0, 1)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels (m,) at `X` (m, ...)."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class KernelRidgeRegressor(_Regressor):
    """`KernelRidge` as a regressor from `X` (n, ...) to `y` (n, ...)."""

    LAYER = KernelRidge

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        beta: float | None = None,
        penalty: float | str | None = None,
        kernel: KernelLike | None = None,
        intercept: bool = True,
        output: geoopt.Manifold | None = None,
        solver: str | None = None,
        tolerance: float = Limits.tolerance,
        max_rank: int | None = None,
        max_iterations: int = Limits.max_iterations,
        cv: Any = None,
    ) -> None:
        self.embedding, self.bandwidth, self.beta, self.penalty = embedding, bandwidth, beta, penalty
        self.kernel, self.intercept, self.output, self.solver = kernel, intercept, output, solver
        self.tolerance, self.max_rank, self.max_iterations, self.cv = tolerance, max_rank, max_iterations, cv


class KernelRidgeClassifier(_Classifier):
    """`KernelRidgeDiscriminant` as a classifier from `X` (n, ...) to `y` (n,)."""

    LAYER = KernelRidgeDiscriminant

    def __init__(
        self,
        embedding: nn.Module | None = None,
        *,
        bandwidth: float | RateRule | None = None,
        beta: float | None = None,
        penalty: float | str | None = None,
        kernel: KernelLike | None = None,
        intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        solver: str | None = None,
        tolerance: float = Limits.tolerance,
        max_rank: int | None = None,
        max_iterations: int = Limits.max_iterations,
        cv: Any = None,
    ) -> None:
        self.embedding, self.bandwidth, self.beta, self.penalty = embedding, bandwidth, beta, penalty
        self.kernel, self.intercept, self.class_weight, self.solver = kernel, intercept, class_weight, solver
        self.tolerance, self.max_rank, self.max_iterations, self.cv = tolerance, max_rank, max_iterations, cv

    def decision_function(self, X: Any) -> np.ndarray:
        """The surface at `X` (m, ...): (m,) for two classes, and otherwise (m, classes)."""
        return self._call("decision_function", X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities (m, classes) at `X` (m, ...)."""
        return self._call("predict_proba", X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels (m,) at `X` (m, ...)."""
        return self._call("predict", X).astype(self.classes_.dtype)


class _Auto(_Adapter):
    """Leaves the cells of `X` to the layer, since scikit-learn would refuse text, dates and gaps."""

    cv = None

    @classmethod
    def _validate(cls, fitted: Any, X: Any, y: Any, weights: Any) -> tuple[Any, np.ndarray]:
        X = _table(X)
        y = super()._validate(fitted, np.zeros((len(X), 1)), y, weights)[1]
        return validate_data(fitted, X, skip_check_array=True, y=y)

    def _fit_layer(self, arguments: dict[str, Any], X: Any, y: np.ndarray, **rows: Any) -> KernelLayer:
        return auto_fit(X, y, classify=is_classifier(self), **arguments, **rows)

    def _query(self, X: Any) -> Any:
        return validate_data(self, _table(X), reset=False, skip_check_array=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class AutoRegressor(_Auto, _Regressor):
    """`auto_fit` as a regressor from `X` (n, columns), with any text, dates and gaps, to `y` (n, ...)."""

    def __init__(
        self, embedding: nn.Module | Mapping | None = None, *, output: geoopt.Manifold | None = None
    ) -> None:
        self.embedding, self.output = embedding, output


class AutoClassifier(_Auto, KernelRidgeClassifier):
    """`auto_fit` as a classifier from `X` (n, columns), with any text, dates and gaps, to `y` (n,)."""

    def __init__(self, embedding: nn.Module | Mapping | None = None) -> None:
        self.embedding: Any = embedding


def _table(X: Any) -> Any:
    """A data frame as it is, or else a checked array whose cells keep their types."""
    if hasattr(X, "columns"):
        return X
    X = checks.unmasked(X, object)
    X = np.array(X, object) if isinstance(X, list | tuple) else X
    return check_array(X, input_name="X", **_ARRAYS | {"dtype": None})


def _folds(splits: Any, rows: int) -> np.ndarray:
    """The fold (rows,) in which each row is held out."""
    folds, held_out, whole = np.zeros(rows, dtype=np.int64), np.zeros(rows, dtype=np.int64), True
    for fold, (train, test) in enumerate(splits):
        folds[test] = fold
        held_out[test] += 1
        whole = whole and len(train) + len(test) == rows
    if not whole or (held_out != 1).any():
        raise ValueError(
            "cv must hold each row out once and train on all the others, as KFold does; "
            "for other splits, search over the bandwidth with GridSearchCV"
        )
    return folds


def _merged(X: np.ndarray, y: np.ndarray, weights: Any, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row for all equal ones in a fold, and its weight, so that weights and repeats tune alike."""
    labels = np.unique(y, return_inverse=True)[1]
    table = np.column_stack([folds, X.reshape(len(X), -1), labels.reshape(len(X), -1)])
    _, first, merged = np.unique(table, axis=0, return_index=True, return_inverse=True)
    totals = np.bincount(merged.ravel(), weights).astype(float)
    return first[totals > 0], totals[totals > 0]
