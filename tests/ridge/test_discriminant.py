import numpy as np
import pandas as pd
import pytest
import torch

from tests.ridge import dense
from tests.ridge.dense import close
from torchkreg import KernelRidgeDiscriminant as Discriminant
from torchkreg.datasets import two_class_mixture


def blobs(classes, n=60, gap=6):
    indices = torch.arange(n) % classes
    return torch.randn(n, 2, dtype=torch.float64) / 2 + gap * indices[:, None], indices


@pytest.mark.parametrize(
    "names",
    [
        np.array([1, -1]),
        np.array([0, 1], np.uint8),
        np.array([True, False]),
        np.array([0.1, 0.7], np.float32),
        np.array([2**60, 2**60 + 1, 5]),
        np.array(["spam", "NA", "é"]),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, pd.Series, lambda y: y[:, None]])
def test_labels_come_back_as_given_and_survive_saving(names, wrap):
    x, indices = blobs(len(names))
    y = names[indices]
    model, loaded = Discriminant(beta=0.5, penalty=0.1).fit(x, wrap(y)), Discriminant()
    loaded.load_state_dict(model.state_dict())
    for each in (model, loaded):
        np.testing.assert_array_equal(np.asarray(each.predict(x)), y, strict=True)
        np.testing.assert_array_equal(np.asarray(each.classes), np.sort(names))
    assert loaded.predict_proba(x).equal(model.predict_proba(x))
    assert model.encode(y).equal(model.support_targets)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 30, "only one class, 'a'"),
        (["a", "b", None] * 10, "None in row 2"),
        (["a", "b", float("nan")] * 10, "nan in row 2"),
        (pd.Series(["a", "b", pd.NA] * 10, dtype="string"), "in row 2"),
        ([0, float("nan")] * 15, "NaN or infinite value in row 1"),
        (["a", 1] * 15, "mixes strings and numbers"),
        (np.linspace(0, 1, 30), "use KernelRidge for regression"),
        (np.eye(2)[[0, 1] * 15], "one label for each row"),
        ([0, 1], "same rows"),
    ],
)
def test_bad_labels_are_refused_and_lose_nothing(y, message):
    x, indices = blobs(3, 30)
    model = Discriminant(beta=0.5, penalty=0.1).fit(x, indices)
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)
    assert model.predict(x).equal(indices)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_surface_is_ridge_on_signs(classes):
    x, y = blobs(classes, gap=1)
    signs = 2.0 * torch.nn.functional.one_hot(y) - 1
    expected = dense.predict(x, x, signs[:, 1] if classes == 2 else signs, 1, 0.1)
    model = Discriminant(bandwidth=1, penalty=0.1)
    close(model(x, x, y), expected)
    close(model(*(t.expand(4, *t.shape) for t in (x, x, y)))[3], expected)
    close(model.fit(x, y)(x), expected)


def test_the_labels_tell_rows_from_inputs_of_any_shape():
    x, y, model = torch.randn(30, 3, 3), torch.arange(30) % 3, Discriminant(bandwidth=3, penalty=0.1)
    close(model(x[:4], x, y), model(x[:4].flatten(1), x.flatten(1), y))


def test_a_passed_support_keeps_the_models_columns_unless_it_has_classes_of_its_own():
    x, y = blobs(3)
    model = Discriminant(bandwidth=1, penalty=0.1).fit(x, y)
    assert model(x, x[y < 2], y[y < 2]).shape == (60, 3)
    assert model(x, x, np.array(["p", "q"])[y % 2]).shape == (60,)
    with pytest.raises(ValueError, match="label 2 in row 2, which is not among the classes"):
        Discriminant(bandwidth=1, penalty=0.1, classes=[0, 1])(x, x, y)


@pytest.mark.parametrize(("class_weight", "factors"), [("balanced", [0.625, 2.5]), ({"yes": 3}, [1, 3])])
def test_class_weights_are_sample_weights(class_weight, factors):
    x, y = torch.randn(50, 2, dtype=torch.float64), (torch.arange(50) < 10).long()
    expected = dense.predict(x, x, 2 * y - 1, 1, 0.1, torch.tensor(factors)[y])
    model, names = Discriminant(bandwidth=1, penalty=0.1, class_weight=class_weight), np.array(["no", "yes"])
    close(model(x, x, names[y]), expected)
    close(model.fit(x, names[y])(x), expected)


def test_a_class_weight_for_no_class_is_an_error():
    with pytest.raises(ValueError, match=r"class_weight names \['1'\]"):
        Discriminant(class_weight={"1": 2}).fit(*blobs(2))


def test_float32_data_get_the_float64_labels():
    x, query = torch.randn(400, 2), torch.randn(2000, 2)
    y = torch.where(torch.rand(400) < x[:, 0].sigmoid(), 1, -1)
    model = Discriminant(beta=0.015, penalty=1e-5, intercept=False).fit(x, y)
    assert model.predict(query).equal(dense.predict(query, x, y, 0.03**-0.5, 1e-5, None, False).sign().long())


def test_probabilities_are_near_the_true_ones():
    x, y, mixture = two_class_mixture(2000)
    query, model = mixture.sample(3000, seed=1)[0], Discriminant(beta=0.5, penalty=0.5).fit(x, y)
    probabilities = model.predict_proba(query)
    assert (probabilities[:, 1] - mixture.probability(query)).abs().mean() < 0.04
    assert probabilities.argmax(1).equal(model.predict(query))


def test_an_overfitted_surface_gives_no_confidence_and_is_recalibrated_after_a_change():
    x, y = blobs(3, 300, gap=0)
    model = Discriminant(bandwidth=0.02, penalty=1e-3).fit(x, y)
    assert (model.predict(x) == y).double().mean() > 0.99
    assert model.predict_proba(blobs(3, 300, gap=0)[0]).amax(1).mean() < 0.4
    model.bandwidth = 1
    assert model.predict_proba(x).equal(Discriminant(bandwidth=1, penalty=1e-3).fit(x, y).predict_proba(x))


def test_separable_classes_get_confident_but_finite_probabilities():
    x, y = blobs(3)
    own = Discriminant().fit(x, y).predict_proba(x)[torch.arange(60), y]
    assert 0.9 < own.min() <= own.max() < 0.999
