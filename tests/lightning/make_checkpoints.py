"""Write a checkpoint of each task, and its outputs: `python -m tests.lightning.make_checkpoints`.

The files that exist stand for those that users have saved, so they are never written again.
"""

import json
from pathlib import Path

import torch

from lightning_tasks import KernelDataModule
from tests.lightning import cases
from torchkreg.layers.saving import FORMAT_VERSION

FOLDER = Path(__file__).parent / "checkpoints"
NAMES = ["sphere", "classes", "ridge", "discriminant"]
QUERY = cases.data("scalar", 3, seed=1, dtype=torch.float32)[0]


def main():
    FOLDER.mkdir(exist_ok=True)
    for name in NAMES:
        if (path := FOLDER / f"{name}-{FORMAT_VERSION}.ckpt").exists():
            continue
        # A firm penalty, so that rounding moves little.
        options = {"penalty": 0.1} if name in ("ridge", "discriminant") else {}
        task, trainer = cases.task(name, cases.network(torch.float32), **options), cases.trainer(max_epochs=2)
        trainer.fit(task, KernelDataModule(cases.data(name, 24, dtype=torch.float32)))
        trainer.save_checkpoint(path)
        path.with_suffix(".json").write_text(json.dumps(cases.outputs(task, QUERY).tolist()) + "\n")


if __name__ == "__main__":
    main()
