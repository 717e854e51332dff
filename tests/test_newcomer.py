"""Real data, used as a newcomer would: straight from data frames, with default settings."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import PredefinedSplit, cross_val_score

import torchkreg as tk
from tests import shared_data
from torchkreg import embeddings, manifolds
from torchkreg.sklearn import KernelRidgeClassifier, SmootherClassifier

QUATERNION, PARTS = ["q1", "q2", "q3", "q4"], ["sand", "silt", "clay"]


@pytest.fixture(scope="module")
def wind():
    data = shared_data.load("buoy_wind.csv")
    data = data.assign(fortnight=2 * (12 * data.year + data.month) + (data.day > 15))
    return data[data.year < 2010], data[data.year >= 2010]


def speed_error_and_coverage(model, test):
    prediction, lower, upper = (part.numpy() for part in tk.Conformal(model).interval(test))
    return np.sqrt(np.mean((prediction - test.speed) ** 2)), test.speed.between(lower, upper).mean()


def test_wind_speed_by_direction_carries_over_to_later_years(wind):
    train, test = wind
    model = tk.ExtrinsicSmoother(embeddings.Angles(degrees=True))
    model.fit(train[["direction"]], train.speed, groups=train.fortnight)
    error, coverage = speed_error_and_coverage(model, test)
    assert error < 0.95 * test.speed.std()
    assert coverage == pytest.approx(0.9, abs=0.02)
    torch.testing.assert_close(model.predict([0]), model.predict([360]))


def test_groups_keep_the_smoother_from_memorising_each_storm(wind):
    train, test = wind
    embedding = embeddings.Product(
        (embeddings.Angles(degrees=True), 0),
        (embeddings.Angles(period=12), 1),
        (embeddings.Angles(period=31), 2),
    )
    x, model = train[["direction", "month", "day"]], tk.ExtrinsicSmoother(embedding)
    by_row = speed_error_and_coverage(model.fit(x, train.speed), test)
    by_fortnight = speed_error_and_coverage(model.fit(x, train.speed, groups=train.fortnight), test)
    assert by_fortnight[0] < 0.8 * by_row[0]
    assert by_row[1] < 0.7 < 0.86 < by_fortnight[1]


def test_wind_direction_as_the_target(wind):
    train, test = wind
    model = tk.ExtrinsicSmoother(output=manifolds.Torus(degrees=True))
    centre, radius = tk.Conformal(model.fit(train.speed, train.direction, groups=train.fortnight)).ball(
        test.speed
    )
    assert centre.shape == radius.shape == (len(test),)
    missed = ((centre.numpy() - test.direction + 180) % 360 - 180).abs()
    assert (missed <= radius.numpy()).mean() == pytest.approx(0.9, abs=0.04)


def test_drill_joints_of_a_new_subject():
    drill = shared_data.load("drill_rotations.csv")
    covered, claimed, right = [], [], []
    for subject, test in drill.groupby("subject"):
        train = drill[drill.subject != subject]
        joints = pd.get_dummies(drill.joint)
        model = tk.ExtrinsicSmoother(embeddings.Quaternions())
        model.fit(train[QUATERNION], joints.loc[train.index], groups=train.subject)
        truth = joints.loc[test.index].to_numpy()
        covered += list(tk.Conformal(model).classes(test, 0.75).numpy()[truth])
        right += list(model.predict(test).argmax(1).numpy() == truth.argmax(1))
        claimed.append(
            (model.leave_one_out().argmax(1) == model.support_targets.long().argmax(1)).double().mean()
        )
    assert np.mean(covered) > 0.75
    assert np.mean(claimed) == pytest.approx(np.mean(right), abs=0.07)
    torch.testing.assert_close(model.predict(-test[QUATERNION]), model.predict(test))


def test_drill_rotations_as_the_target():
    wrist = shared_data.load("drill_rotations.csv").query("joint == 'Wrist'")
    flipped = wrist[QUATERNION].mul(np.resize([1, -1], len(wrist)), axis=0)
    balls = [
        tk.Conformal(
            tk.ExtrinsicSmoother(output=manifolds.Quaternions()).fit(wrist.position, y, groups=wrist.subject)
        ).ball([1, 3, 6], 0.75)
        for y in (wrist[QUATERNION], flipped)
    ]
    torch.testing.assert_close(*balls)


def test_arctic_lake_turns_from_sand_to_clay_with_depth():
    lake = shared_data.load("arctic_lake.csv")
    flat, sloped = (
        tk.ExtrinsicSmoother(degree=degree, output=manifolds.Simplex(total=100)).fit(
            np.log(lake.depth), lake[PARTS]
        )
        for degree in (0, 1)
    )
    assert sloped.leave_one_out_loss() < flat.leave_one_out_loss()
    depths = np.log([12, 30, 100, 1000])
    shares, radius = tk.Conformal(sloped).ball(depths)
    torch.testing.assert_close(shares.sum(1), torch.full((4,), 100.0).double())
    assert shares[0, 0] > 60 > 10 > shares[2, 0] > 0
    assert radius[3] > 1.5 * radius[2]
    assert tk.diagnostics.is_far(sloped, depths).tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_political_blogs_up_to_the_rim_of_the_disc(dtype):
    blogs = shared_data.load("polblogs_poincare.csv")
    x, folds = blogs[["b1", "b2"]].astype(dtype), PredefinedSplit(np.arange(len(blogs)) % 5)
    assert (
        cross_val_score(SmootherClassifier(embeddings.Hyperbolic()), x, blogs.label, cv=folds).mean() > 0.92
    )


def test_ape_skulls_are_told_apart_best_by_shape_with_size():
    apes = shared_data.load("ape_skulls.csv")
    x, folds = apes.drop(columns="group"), PredefinedSplit(np.arange(len(apes)) % 5)
    candidates = {
        "raw": None,
        "shape": embeddings.Shapes(8, flat=True),
        "form": embeddings.Shapes(8, flat=True, size=True),
    }
    winner, table = tk.select_embedding(tk.KernelRidgeDiscriminant(), candidates, x, apes.group)
    assert table[0].name == "form"
    assert (winner.predict(x) == apes.group).mean() > 0.9
    assert cross_val_score(KernelRidgeClassifier(candidates["form"]), x, apes.group, cv=folds).mean() > 0.88
