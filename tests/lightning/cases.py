"""One small problem for each kind of task."""

import geoopt
import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import nn

from lightning_tasks import DiscriminantTask, RidgeTask, SmootherClassifierTask, SmootherTask

NAMES = ["scalar", "vector", "sphere", "classes", "ridge", "ridge_sphere", "discriminant"]


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "devices": 1, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    return Trainer(**quiet | defaults | options)


def data(name, n, seed=0, dtype=torch.float64):
    x = torch.from_numpy(np.random.default_rng(seed).standard_normal((n, 3))).to(dtype)
    noisy = x + 0.1 * (1000 * x.flip(1)).sin()
    if name in ("classes", "discriminant"):
        return x, np.array(["low", "=mid", "top"])[torch.bucketize(noisy[:, 0], x.new_tensor([-0.4, 0.4]))]
    if name.endswith("sphere"):
        return x, nn.functional.normalize(torch.stack([*noisy.T[:2], torch.ones_like(x[:, 0])], 1), dim=1)
    return x, noisy[:, :2].sin() if name == "vector" else noisy[:, 0].sin()


def network(dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2, bias=False)).to(dtype)


def task(name, embedding, **options):
    classes = {"classes": SmootherClassifierTask, "discriminant": DiscriminantTask}
    cls = classes.get(name, RidgeTask if name.startswith("ridge") else SmootherTask)
    return cls(embedding, **options, **({"output": geoopt.Sphere()} if name.endswith("sphere") else {}))


def outputs(task, x):
    with torch.no_grad():
        return task.eval()(x)
