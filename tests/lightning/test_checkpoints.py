"""Saving, loading and resuming."""

import json
import pickle

import geoopt
import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_tasks import KernelDataModule, SmootherClassifierTask, SmootherTask
from tests.lightning import cases, make_checkpoints
from tests.lightning.cases import trainer


def saved(task, rows, **options):
    (run := trainer(max_epochs=1)).fit(task, KernelDataModule(rows, **options))
    run.save_checkpoint("task.ckpt")
    return "task.ckpt"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["sphere", "classes", "ridge_sphere", "discriminant"])
def test_a_checkpoint_restores_everything_under_the_safe_default(name, dtype):
    (x, y), task = cases.data(name, 30), cases.task(name, cases.network(dtype), lr=np.float64(0.01))
    restored = type(task).load_from_checkpoint(saved(task, (x, y)), weights_only=True)
    assert restored.layer.support_inputs.equal(x)
    assert repr(restored.layer) == repr(task.layer)
    assert cases.outputs(restored, x).equal(cases.outputs(task, x))
    assert restored.predict(x).tolist() == task.predict(x).tolist()


def test_a_manifold_keeps_its_constants():
    x, y = cases.data("vector", 20)
    path = saved(SmootherTask(output=geoopt.PoincareBall(c=0.25), bandwidth=np.float32(0.5)), (x, y))
    assert SmootherTask.load_from_checkpoint(path).layer.output.manifold.c.item() == pytest.approx(0.25)


class Square(nn.Linear):
    def forward(self, x):
        return super().forward(x).square()


def test_a_custom_embedding_is_asked_for_and_then_gets_its_weights():
    (x, y), task = cases.data("scalar", 20), SmootherTask(Square(3, 2))
    path = saved(task, (x, y))
    with pytest.raises(ValueError, match=r"embedding is a Square.*load_from_checkpoint\(path, embedding="):
        SmootherTask.load_from_checkpoint(path)
    assert SmootherTask.load_from_checkpoint(path, embedding=Square(3, 2)).predict(x).equal(task.predict(x))


def test_another_task_refuses_the_checkpoint():
    path = saved(SmootherClassifierTask(), cases.data("classes", 20))
    with pytest.raises(ValueError, match="is of a SmootherClassifierTask, not a SmootherTask"):
        SmootherTask.load_from_checkpoint(path)


@pytest.mark.parametrize("name", ["sphere", "discriminant"])
def test_the_layer_needs_no_lightning(name):
    (x, y), task = cases.data(name, 30), cases.task(name, cases.network())
    trainer(max_epochs=1).fit(task, KernelDataModule((x, y)))
    assert b"lightning" not in (pickled := pickle.dumps(task.layer))
    assert pickle.loads(pickled).predict(x).tolist() == task.predict(x).tolist()


class Kill(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6:
            raise InterruptedError


@pytest.mark.parametrize(("name", "every"), [("classes", 5), ("ridge", 4)])
def test_training_that_was_killed_resumes_to_the_same_model(name, every):
    def fit(**options):
        task = cases.task(name, cases.network(), support_size=25, schedule="cosine", lr=0.03)
        data, path = KernelDataModule(cases.data(name, 40), batch_size=10), options.pop("path", None)
        trainer(max_epochs=3, **options).fit(task, data, ckpt_path=path)
        return task.state_dict()

    latest = ModelCheckpoint(every_n_train_steps=every)
    with pytest.raises(InterruptedError):
        fit(callbacks=[Kill(), latest], enable_checkpointing=True)
    torch.testing.assert_close(fit(path=latest.best_model_path), fit(), atol=0, rtol=0)


def test_training_goes_on_from_the_trained_bandwidth_not_the_final_one():
    def fit(epochs, path=None):
        task, run = SmootherTask(cases.network(), support_size=15), trainer(max_epochs=epochs)
        run.fit(task, KernelDataModule(cases.data("scalar", 40), batch_size=20), ckpt_path=path)
        run.save_checkpoint(f"{epochs}.ckpt")
        return task.state_dict()

    fit(1)
    torch.testing.assert_close(fit(2, "1.ckpt"), fit(2), atol=0, rtol=0)


@pytest.mark.parametrize("name", make_checkpoints.NAMES)
@pytest.mark.parametrize("version", range(1, make_checkpoints.FORMAT_VERSION + 1))
def test_checkpoints_of_every_release_load_and_resume(name, version):
    path = make_checkpoints.FOLDER / f"{name}-{version}.ckpt"
    task = type(cases.task(name, None)).load_from_checkpoint(path)
    expected = torch.tensor(json.loads(path.with_suffix(".json").read_text()))
    torch.testing.assert_close(cases.outputs(task, make_checkpoints.QUERY), expected, atol=1e-4, rtol=0)
    if task.classifies:
        assert task.classes == ["=mid", "low", "top"]
    data = KernelDataModule(cases.data(name, 24, dtype=torch.float32))
    (run := trainer(max_epochs=3)).fit(task, data, ckpt_path=path)
    assert run.global_step == 3
