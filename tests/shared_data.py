"""Public data sets that live beside the checkout, since their licences keep them out of it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"


def load(name):
    path = FOLDER / name
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/data, and is not distributed with torchkreg")
    return np.load(path) if path.suffix == ".npz" else pd.read_csv(path)


def held_out_predictions(make_model, x, y, folds=None):
    """Predict each row from the other four of five folds (row index mod 5 by default)."""
    x, y = np.asarray(x), np.asarray(y)
    folds = np.arange(len(x)) % 5 if folds is None else folds
    parts = [make_model().fit(x[folds != k], y[folds != k]).predict(x[folds == k]) for k in range(5)]
    order = np.concatenate([np.flatnonzero(folds == k) for k in range(5)])
    return np.concatenate([np.asarray(part) for part in parts])[np.argsort(order)]
