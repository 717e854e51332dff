"""Every task on CUDA."""

import pytest
import torch
from pytorch_lightning import Callback

from lightning_tasks import KernelDataModule
from tests.lightning import cases

pytestmark = pytest.mark.gpu


class ForbidWaiting(Callback):
    """From the third step's transfer to the end of the fifth step, when compilation is over."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 5 else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", cases.NAMES)
def test_a_task_trains_on_cuda_and_its_checkpoint_serves_the_cpu(name, precision):
    rows, held = (cases.data(name, 2000, seed, torch.float32) for seed in (0, 1))
    task = cases.task(name, cases.network(torch.float32), support_size=512)
    data = KernelDataModule(rows, held, held, held)
    # Torch's loss scaling reads each step's overflow flag on the host.
    callbacks = [] if precision == "16-mixed" else [ForbidWaiting()]
    trainer = cases.trainer(accelerator="cuda", precision=precision, max_epochs=4, callbacks=callbacks)
    trainer.fit(task, data)
    trainer.save_checkpoint("task.ckpt")
    restored = type(task).load_from_checkpoint("task.ckpt", map_location="cpu")
    on_cpu = cases.trainer().test(restored, data, verbose=False)[0]
    assert on_cpu["test_accuracy" if task.classifies else "test_r2"] > 0.5
    assert trainer.test(task, data, verbose=False)[0] == pytest.approx(
        on_cpu, abs=1e-3 if precision == "32-true" else 0.05
    )
    (outputs,) = trainer.predict(task, data)
    assert len(outputs.labels if task.classifies else outputs) == 2000
