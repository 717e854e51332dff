"""Jobs that give the same results on one rank and on two: `python -m tests.lightning.ranks FOLDER RANK`.

Each job returns a dict of tensors. With `rank` None it runs unsharded, in the process that compares.
"""

import datetime
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

import geoopt
import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_tasks import KernelDataModule, PredictionWriter
from tests.lightning import cases
from torchkreg import (
    Conformal,
    ExtrinsicSmoother,
    KernelRidge,
    KernelRidgeDiscriminant,
    RateRule,
    distributed,
)
from torchkreg.metrics import GeodesicError, GeodesicR2
from torchkreg.solvers import SOLVERS, Solution, Solver
from torchkreg.solvers.problem import bordered, fit_rows

FIXED = {"bandwidth": 0.3, "penalty": 0.1, "tolerance": 1e-11}
LAYERS = {
    "smoother": ("vector", ExtrinsicSmoother),
    "fused": ("scalar", partial(ExtrinsicSmoother, bandwidth=0.05, kernel="matern32")),
    "lines": ("sphere", partial(ExtrinsicSmoother, degree=1, output=geoopt.Sphere())),
    "cg": ("vector", partial(KernelRidge, solver="cg", max_rank=8, **FIXED)),
    "nystrom": ("scalar", partial(KernelRidge, solver="nystrom", max_rank=9, **FIXED)),
    "tuned_ridge": ("vector", partial(KernelRidge, bandwidth=0.1, tolerance=1e-11)),
    "exact": ("vector", partial(KernelRidge, solver="exact", **FIXED)),
    "low_rank": ("vector", partial(KernelRidge, solver="low_rank", **FIXED)),
    "rule": ("scalar", partial(ExtrinsicSmoother, bandwidth=RateRule())),
    "balanced": ("classes", partial(KernelRidgeDiscriminant, class_weight="balanced", **FIXED)),
    "discriminant": ("classes", partial(KernelRidgeDiscriminant, class_weight={"top": 2}, **FIXED)),
}


class Dense(Solver):
    """A solver as the architecture page describes one. It knows nothing of ranks."""

    name = "dense"

    def inverse(self, right_hand_side):
        problem, points = self.problem, self.problem.operator.points
        system = problem.operator.block(points, points) + (self.penalty / problem.weights).diag()
        return bordered(partial(torch.linalg.solve, system), right_hand_side, problem.intercept)

    def solve(self):
        return Solution(fit_rows(self.problem, self.inverse), None, self.report())

    def sweep(self):
        self.swept.append(len(self.problem))
        return SOLVERS["exact"](self.problem, self.penalty).sweep()

    swept: ClassVar[list] = []


def added_solver_job(rank, folder):
    (x, y), query = cases.data("vector", 60), cases.data("vector", 9, seed=1)[0]
    y = y + 0.3 * (50 * x[:, :1]).sin()  # Noise, for a penalty at which rounding moves little.
    with patch.dict(SOLVERS, dense=Dense), patch.object(Dense, "swept", []):
        model = KernelRidge(solver="dense")
        (model if rank is None else distributed.shard(model)).fit(own(rank, x, 13), own(rank, y, 13))
        assert (model.report.solver, model.report.exact, set(Dense.swept)) == ("dense", False, {60})
        (outputs := model(own(rank, query, 7))).sin().sum().backward()
    torch.testing.assert_close(
        joined(rank, outputs), KernelRidge().fit(x, y).predict(query), rtol=0, atol=1e-4
    )
    return {"outputs": joined(rank, outputs), "gradient": summed(rank, model.log_penalty.grad)}


def copies_job(rank, folder):
    """The second shard is a copy of the first, but for a row of weight 0."""
    x, y = (rows[torch.arange(61) % 30] for rows in cases.data("vector", 30))
    query, weights, result = cases.data("vector", 9, seed=1)[0], torch.arange(61) < 60, {}
    y[60] = torch.nan
    for model in ExtrinsicSmoother(), KernelRidge(bandwidth=0.5, tolerance=1e-11):
        model = model if rank is None else distributed.shard(model)
        model.fit(own(rank, x, 30), own(rank, y, 30), sample_weight=own(rank, weights, 30))
        result[type(model).__name__] = joined(rank, model.predict(own(rank, query, 7)))
        if isinstance(model, ExtrinsicSmoother):
            result["left out"] = joined(rank, model.leave_one_out())
    return result


def wrapped_job(rank, folder):
    """torch's DDP, around a module that holds a sharded layer, with shards of equal length."""
    (x, y), query, result = cases.data("vector", 60), cases.data("vector", 8, seed=1)[0], {}
    for layer in ExtrinsicSmoother(cases.network(), bandwidth=0.3), KernelRidge(cases.network(), **FIXED):
        model = nn.Sequential(layer.fit(x, y))
        if rank is not None:
            distributed.shard(layer)
            model = nn.parallel.DistributedDataParallel(model)
            with pytest.raises(RuntimeError, match="whole_state_dict"):
                type(layer)(cases.network()).load_state_dict(layer.state_dict())
        for _ in range(2):
            (outputs := model(own(rank, query, 4))).square().mean().backward()
        result[type(layer).__name__] = joined(rank, outputs), layer.log_bandwidth.grad
    return result


def own(rank, rows, cut):
    return rows if rank is None else [rows[:cut], rows[cut:]][rank]


def joined(rank, rows):
    if rank is None:
        return rows.detach()
    dist.all_gather_object(parts := [None, None], rows.detach())
    return torch.cat(parts)


def summed(rank, tensor):
    if rank is not None:
        dist.all_reduce(tensor := tensor.clone())
    return tensor


def layer_job(name, rank, folder):
    """Shards of 13 and 47 rows, the first with one class only, and 7 and 2 queries."""
    kind, make = LAYERS[name]
    (x, y), model = cases.data(kind, 60), make(cases.network())
    order = np.argsort(y, stable=True) if kind == "classes" else np.arange(60)
    x, y, weights = (own(rank, rows, 13) for rows in (x[order], y[order], 1 + x[:, 1].square()))
    groups = own(rank, torch.arange(60) % 9, 13) if name == "lines" else None
    model.loop = "numba" if name == "fused" else None
    (model if rank is None else distributed.shard(model)).fit(x, y, sample_weight=weights, groups=groups)
    query = own(rank, cases.data(kind, 9, seed=1)[0], 7).requires_grad_()
    loss = (outputs := model(query)).sin().sum()
    result = {"outputs": joined(rank, outputs), "bandwidth": model.bandwidth}
    if isinstance(model, ExtrinsicSmoother):
        result["leave_one_out"] = model.leave_one_out_loss()
        loss = loss + result["leave_one_out"] / (1 if rank is None else 2)
    if kind == "classes":
        result["probabilities"] = joined(rank, model.predict_proba(query))
    else:
        x, y = x.requires_grad_(), y.requires_grad_()
        loss = loss + model(query, x, y).cos().sum()
    loss.backward()
    result["gradients"] = summed(rank, torch.cat([p.grad.flatten() for p in model.parameters()]))
    result |= {
        f"to {k}": joined(rank, t.grad) for k, t in enumerate((query, x, y)) if getattr(t, "requires_grad", 0)
    }
    predict = getattr(model, "decision_function", model.predict)
    result["one rank idle"] = joined(rank, predict(own(rank, cases.data(kind, 4)[0], 0)))
    if state := distributed.whole_state_dict(model):
        torch.save(state, folder / f"{name}.pt")
    result["unsharded"] = distributed.unshard(model).eval()(cases.data(kind, 5)[0])
    return {key: value.detach() for key, value in result.items()}


def metrics_job(rank, folder):
    targets, predictions = (cases.data("sphere", 20, seed)[1] for seed in (0, 1))
    result = {}
    for cut in (0, 7):
        for metric in (GeodesicError(geoopt.Sphere()), GeodesicR2(geoopt.Sphere())):
            if len(own(rank, targets, cut)):
                metric.update(own(rank, predictions, cut), own(rank, targets, cut))
            result[f"{metric} {cut}"] = metric.compute()
    return result


def trainer(rank, **options):
    if rank is None:
        return cases.trainer(**options)
    return cases.trainer(
        devices=2, strategy=DDPStrategy(cluster_environment=TorchElasticEnvironment()), **options
    )


def task_job(name, shard, trains, rank, folder):
    """45 training rows, and 5 held out, of which the last batch gives the second rank none."""

    def make():
        ridge = {"limits": {"tolerance": 1e-11}, "penalty": 0.1} if name in ("ridge", "discriminant") else {}
        options = {"support_size": 20, "optimizer": "sgd", "lr": 0.1, "shard": shard}
        return cases.task(name, cases.network() if trains else None, **options, **ridge)

    ranks, (x, y), held = 1 if rank is None else 2, cases.data(name, 45), cases.data(name, 5, seed=1)
    rows = (x, y, torch.arange(45) % 11, 1 + x[:, 1].square()) if name == "sphere" else (x, y)
    data = KernelDataModule(rows, held, held, held, batch_size=16 // ranks, eval_batch_size=2 // ranks)
    task, stem = make(), f"{name}-{shard}-{trains}"
    latest = ModelCheckpoint(folder, stem, enable_version_counter=False)
    (run := trainer(rank, max_epochs=2, callbacks=latest, enable_checkpointing=True)).fit(task, data)
    result = dict(run.callback_metrics) | {
        "weights": nn.utils.parameters_to_vector(task.parameters()).detach()
    }
    result |= {"support": task.layer.support_inputs, "outputs": cases.outputs(task, held[0])}

    path, stored = folder / f"{stem}.ckpt", []
    (task := make()).layer.register_forward_hook(lambda layer, *_: stored.append(len(layer.support_inputs)))
    result |= trainer(rank).test(task, data, ckpt_path=path, verbose=False)[0]
    assert set(stored) == {23 - rank if shard and rank is not None else 45}
    parts = trainer(rank, callbacks=PredictionWriter(folder / f"{stem}.csv")).predict(task, data)
    result["predictions"] = torch.cat([part.probabilities if task.classifies else part for part in parts])
    trainer(rank, max_epochs=3).fit(task := make(), data, ckpt_path=path)
    result["resumed"] = cases.outputs(task, held[0])
    return {key: torch.as_tensor(value, dtype=torch.float64) for key, value in result.items()}


def refusals_job(rank, folder):
    if rank is not None:
        x, y = cases.data("scalar", 6)
        for model, message in (
            (ExtrinsicSmoother(output=geoopt.Sphere(), mean="frechet"), "mean='extrinsic'"),
            (ExtrinsicSmoother(bandwidth=1).fit(x[:1], y[:1]), "1 rows cannot be sharded over 2"),
        ):
            with pytest.raises(ValueError, match=message):
                distributed.shard(model)
        with pytest.raises(ValueError, match="groups must be a rectangular array of numbers"):
            distributed.shard(ExtrinsicSmoother()).fit(x, y, groups=list("aabbcc"))
        with pytest.raises(ValueError, match="no support left"):
            distributed.shard(ExtrinsicSmoother()).fit(x, y, groups=[1] * 6)
        with pytest.raises(ValueError, match="whole support in one process"):
            Conformal(distributed.shard(ExtrinsicSmoother().fit(x, y)))
        (task := cases.task("scalar", None)).layer.fit(x, y)
        with pytest.raises(TypeError, match="sampler repeats"):
            trainer(rank).predict(task, DataLoader(x))
    return {}


TASKS = [
    *(("sphere", shard, True) for shard in (False, True)),
    *((name, True, True) for name in ("classes", "ridge", "discriminant")),
    *(("scalar", shard, False) for shard in (False, True)),
]
JOBS = {
    **{name: partial(layer_job, name) for name in LAYERS},
    "metrics": metrics_job,
    "added solver": added_solver_job,
    "copies": copies_job,
    "wrapped": wrapped_job,
    **{"-".join(map(str, task)): partial(task_job, *task) for task in TASKS},
    "refusals": refusals_job,
}


def main(folder, rank):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The variables by which torchrun tells Lightning that the processes exist already.
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
    )
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    torch.save({name: job(rank, folder) for name, job in JOBS.items()}, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
