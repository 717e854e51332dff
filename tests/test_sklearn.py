import geoopt
import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import torchkreg as tk
from tests.tables import sales
from torchkreg.metrics import GeodesicR2
from torchkreg.sklearn import (
    AutoClassifier,
    AutoRegressor,
    KernelRidgeClassifier,
    KernelRidgeRegressor,
    SmootherClassifier,
    SmootherRegressor,
)

REGRESSORS, CLASSIFIERS = (
    [SmootherRegressor, KernelRidgeRegressor],
    [SmootherClassifier, KernelRidgeClassifier],
)
AUTO = [AutoRegressor, AutoClassifier]


@parametrize_with_checks([adapter() for adapter in REGRESSORS + CLASSIFIERS + AUTO])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("adapter", REGRESSORS + CLASSIFIERS + AUTO)
def test_column_names_are_checked(adapter):
    check_dataframe_column_names_consistency(adapter.__name__, adapter())


@pytest.mark.parametrize("adapter", REGRESSORS)
def test_a_regressor_is_its_layer(adapter):
    x, y, _ = tk.datasets.sphere_regression(150)
    options = {"sample_weight": torch.rand(150), "groups": np.array(list("abcde") * 30)}
    layer = adapter.LAYER(tk.embeddings.LonLat()).fit(x, y, **options)
    np.testing.assert_allclose(
        adapter(tk.embeddings.LonLat()).fit(x, y, **options).predict(x), layer.predict(x)
    )


def test_the_ridge_classifier_is_its_layer():
    x, y, _ = tk.datasets.two_class_mixture(100)
    y, options = np.array(["no", "yes"])[y], {"beta": 1, "penalty": "hori", "class_weight": {"yes": 3}}
    expected = tk.KernelRidgeDiscriminant(**options).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(KernelRidgeClassifier(**options).fit(x, y).predict_proba(x), expected)


@pytest.mark.parametrize(
    ("adapter", "least"), list(zip(REGRESSORS + CLASSIFIERS, [0.4, 0.47, 0.94, 0.96], strict=True))
)
def test_pipelines_on_data_frames(adapter, least):
    x, y = (load_diabetes if adapter in REGRESSORS else load_wine)(return_X_y=True, as_frame=True)
    y = y if adapter in REGRESSORS else y.map({0: "one", 1: "two", 2: "three"}).astype("category")
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), adapter())
    assert cross_val_score(pipeline, x, y, cv=KFold(3, shuffle=True, random_state=0)).mean() > least


@pytest.mark.parametrize("adapter", REGRESSORS)
def test_grid_search_finds_the_embedding(adapter):
    x, y, _ = tk.datasets.sphere_regression(300, noise=0.1)
    grid = {"embedding": [tk.embeddings.Angles(period=100), tk.embeddings.LonLat()]}
    search = GridSearchCV(adapter(), grid, cv=3).fit(pd.DataFrame(x, columns=["lon", "lat"]), y.numpy())
    assert isinstance(search.best_estimator_.layer_.embedding, tk.embeddings.LonLat)
    assert all(search.best_estimator_.layer_.embedding is not given for given in grid["embedding"])


def test_cv_tunes_on_the_folds_that_scikit_learn_scores():
    x, y, _ = (t.numpy() for t in tk.datasets.holder_regression(120, "circle"))
    folds = KFold(4, shuffle=True, random_state=0)
    bandwidth, loss = min(SmootherRegressor(cv=folds).fit(x, y).layer_.curve, key=lambda pair: pair[1])
    scores = cross_val_score(
        SmootherRegressor(bandwidth=bandwidth), x, y, cv=folds, scoring="neg_mean_squared_error"
    )
    assert loss == pytest.approx(-scores.mean())
    with pytest.raises(ValueError, match="cv must hold each row out once"):
        SmootherRegressor(cv=TimeSeriesSplit()).fit(x, y)


def test_groups_are_routed_to_the_fit():
    x, y, _ = (t.numpy().repeat(2, 0) for t in tk.datasets.holder_regression(100, "circle"))
    x = x + 1e-4 * np.random.default_rng(0).standard_normal(x.shape)
    search = {"cv": GroupKFold(4), "params": {"groups": np.arange(200) // 2}}
    with sklearn.config_context(enable_metadata_routing=True):
        routed, blind = (
            cross_val_score(SmootherRegressor().set_fit_request(groups=wanted), x, y, **search).mean()
            for wanted in (True, False)
        )
    assert routed > blind + 0.02


@pytest.mark.parametrize("adapter", REGRESSORS)
def test_matrices_in_and_out_are_scored_on_the_manifold(adapter):
    _, y, x = tk.datasets.holder_regression(80, "circle", output="spd")
    manifold = geoopt.SymmetricPositiveDefinite()
    model = clone(adapter(tk.embeddings.LogEuclidean(), output=manifold)).fit(x.numpy(), y.numpy())
    expected = GeodesicR2(manifold)(torch.from_numpy(model.predict(x)), y).item()
    assert model.score(x, y) == pytest.approx(expected)
    assert model.score(x, y, np.arange(80) < 30) == pytest.approx(model.score(x[:30], y[:30]))


def test_a_failed_fit_changes_nothing():
    x, y = pd.DataFrame({"a": [0.0, 1, 2, 3]}), ["u", "u", "v", "v"]
    model = SmootherClassifier().fit(x, y)
    with pytest.raises(ValueError, match="leave-one-out"):
        model.fit(np.eye(3), [1, 2, 3], groups=[0, 0, 0])
    assert model.predict(x).tolist() == y


def test_a_column_of_angles_is_scored_around_the_circle():
    x, circle = np.linspace(-90, 90, 200)[:, None], tk.manifolds.Torus(degrees=True)
    y = x[:, 0] + 20 * np.random.default_rng(0).standard_normal(200)
    model = SmootherRegressor(output=circle).fit(x, y % 360)
    assert model.score(x, y % 360) == pytest.approx(r2_score(y, model.predict(x)))


def test_the_layer_takes_a_frames_columns_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=["a", "b"])
    estimator = SmootherRegressor().fit(frame, frame.a)
    np.testing.assert_allclose(estimator.layer_.predict(frame[["b", "a"]]), estimator.predict(frame))


def test_a_number_of_folds_keeps_groups_whole():
    x = np.arange(60.0)[:, None]
    y, groups = np.sin(x[:, 0] / 3), np.arange(60) // 10
    layer = SmootherRegressor(cv=3).fit(x, y, groups=groups).layer_
    bandwidth, loss = min(layer.curve, key=lambda pair: pair[1])
    options = {"cv": GroupKFold(3), "groups": groups, "scoring": "neg_mean_squared_error"}
    assert loss == pytest.approx(
        -cross_val_score(SmootherRegressor(bandwidth=bandwidth), x, y, **options).mean()
    )
    assert layer.support_groups.equal(layer.support_inputs[:, 0].long() // 10)


def test_folds_are_not_the_units_of_an_interval():
    x, y, _ = (t.numpy() for t in tk.datasets.holder_regression(120, "circle"))
    _, lower, upper = tk.Conformal(SmootherRegressor(cv=3).fit(x, y).layer_).interval(x)
    assert 0.85 < ((lower.numpy() < y) & (y < upper.numpy())).mean() < 1


@pytest.mark.parametrize("adapter", REGRESSORS + CLASSIFIERS)
@pytest.mark.parametrize("cv", [None, 3])
def test_masked_cells_are_refused_unless_their_row_has_no_weight(adapter, cv):
    x = np.random.default_rng(0).random((60, 2))
    y, weights = (x[:, 0] > 0.5) * 1.0, (np.arange(60) != 7) * 1.0
    clean = adapter(cv=cv).fit(x, y, weights)
    x[7], y[7] = -9999, -9999
    masked_x, masked_y = (np.ma.masked_equal(part, -9999) for part in (x, y))
    for pair in (masked_x, y.clip(0)), (x, masked_y):
        with pytest.raises(ValueError, match="NaN"):
            adapter(cv=cv).fit(*pair)
    with pytest.raises(ValueError, match="NaN"):
        clean.predict(masked_x)
    fitted = adapter(cv=cv).fit(masked_x, masked_y, weights)
    np.testing.assert_allclose(fitted.predict(x[8:]), clean.predict(x[8:]), atol=0.2 if cv else 1e-12)


def test_the_auto_regressor_is_auto_fit_on_a_copy_of_its_embedding():
    (x, y), (new, truth), table = sales(60), sales(20, seed=1), tk.embeddings.Table()
    options = {"sample_weight": np.arange(60) % 3, "groups": np.arange(60) // 2}
    estimator = AutoRegressor(table).fit(x, y, **options)
    expected = tk.auto_fit(x, y, **options).predict(new)
    np.testing.assert_allclose(estimator.predict(new), expected)
    np.testing.assert_allclose(estimator.layer_.predict(new[new.columns[::-1]]), expected)
    assert estimator.score(new, truth) == pytest.approx(r2_score(truth, expected))
    assert not table.is_learned


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.to_numpy().tolist()], ids=["frame", "lists"])
def test_the_auto_classifier_takes_mixed_columns_and_numeric_labels(form):
    x, y = sales(90)
    assert cross_val_score(AutoClassifier(), form(x), 7 * (y > 5), cv=2).mean() > 0.8
