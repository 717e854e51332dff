"""State dicts as users have saved them. `python -m tests.saved` adds those of a new format."""

from pathlib import Path

import geoopt
import torch

import torchkreg as tk

FOLDER = Path(__file__).parent
MODELS = {
    "smoother": lambda: tk.ExtrinsicSmoother(tk.embeddings.Scale(2)),
    "frechet": lambda: tk.ExtrinsicSmoother(degree=1, output=geoopt.Sphere(), mean="frechet"),
    "ridge": lambda: tk.KernelRidge(tk.embeddings.Scale(2), kernel="matern32"),
    "nystrom": lambda: tk.KernelRidge(bandwidth=0.7, penalty=0.1, solver="nystrom", max_rank=8),
    "discriminant": tk.KernelRidgeDiscriminant,
}


def outputs(model):
    query = torch.linspace(-1, 1, 10, dtype=torch.float64).view(5, 2)
    with torch.no_grad():
        results = {"surface": model(query), "bandwidth": model.bandwidth}
    if isinstance(model, tk.KernelRidgeDiscriminant):
        results |= {"probabilities": model.predict_proba(query), "labels": model.predict(query).tolist()}
    return results
