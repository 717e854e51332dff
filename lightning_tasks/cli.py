"""The command line: `python -m lightning_tasks fit | validate | test | predict`."""

import math
import sys
import warnings
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI

import lightning_tasks
from lightning_tasks import files
from lightning_tasks.arguments import is_custom
from lightning_tasks.data import KernelDataModule
from lightning_tasks.data.module import Names
from lightning_tasks.predictions import PredictionWriter
from lightning_tasks.task import KernelTask
from torchkreg.errors import ConvergenceError

# With no limit given, training ends with the epoch that reaches either.
DEFAULT_STEPS, DEFAULT_EPOCHS = 1000, 100

# Lightning's warnings about things that these commands do on purpose.
_IRRELEVANT = (
    "dirpath has changed",
    "than the logging interval",
    "LeafSpec",
    "tensorboardX",
    "No seed found",
    "`list` across ranks is zero",
)


class KernelCLI(LightningCLI):
    """`LightningCLI` for the tasks. A checkpoint brings its own task, and `predict` writes a CSV file."""

    def __init__(self, args: ArgsType = None, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {
            "subclass_mode_model": True,
            # Apple's GPUs, which Lightning would pick, have no float64.
            "trainer_defaults": {"accelerator": "cuda" if torch.cuda.is_available() else "cpu"},
            "parser_kwargs": {"prog": "python -m lightning_tasks"},
            "auto_configure_optimizers": False,  # Those would ignore manifolds.
            "load_from_checkpoint_support": False,  # The tasks describe themselves.
        }
        super().__init__(KernelTask, KernelDataModule, args=args, **defaults | kwargs)

    def _prepare_subcommand_parser(
        self, klass: type, subcommand: str, **kwargs: Any
    ) -> LightningArgumentParser:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        parser.set_defaults({"model": {"class_path": "lightning_tasks.SmootherTask"}})
        # Every command takes these, so that all can share one configuration file.
        parser.add_argument("--save", type=str | None, help="fit: where to write the final checkpoint.")
        parser.add_argument("--output", default="predictions.csv", help="predict: the CSV file to write.")
        parser.add_argument("--keep", type=Names, default=[], help="predict: input columns to copy.")
        parser.add_argument("--overwrite", action="store_true", help="Let --save or --output replace a file.")
        if subcommand != "fit":
            parser.set_defaults({"trainer.logger": False})
        return parser

    def _parse_ckpt_path(self) -> None:
        """Take the task from the checkpoint, but for the parts that only the user's code can build."""
        config = self.config[self.config.subcommand]
        if config.ckpt_path is None:
            if self.config.subcommand != "fit":
                raise ValueError(f"{self.config.subcommand} needs a trained task: pass --ckpt_path")
            return
        if config.ckpt_path in ("last", "best", "hpc"):
            return
        if not Path(config.ckpt_path).is_file():
            raise FileNotFoundError(f"the checkpoint {config.ckpt_path} does not exist")
        is_archive = zipfile.is_zipfile(config.ckpt_path)
        saved = torch.load(config.ckpt_path, "cpu", weights_only=True, mmap=True) if is_archive else {}
        if "task" not in saved:
            raise ValueError(f"{config.ckpt_path} is not a checkpoint of a task")
        given, arguments = config.model.get("init_args") or {}, saved["hyper_parameters"]
        for name, value in arguments.items():
            if is_custom(value) and given.get(name) is not None:
                arguments[name] = given[name]
        arguments["shard"] = arguments["shard"] or bool(given.get("shard"))
        if saved["task"] in lightning_tasks.__all__:
            config.model.class_path = f"lightning_tasks.{saved['task']}"
        config.model.init_args = type(config)(**arguments)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.options = self.config[str(self.subcommand)]
        if self.subcommand != "fit":
            self.save_config_callback = None
        if self.subcommand == "predict":
            self.trainer_defaults["callbacks"] = PredictionWriter(
                options.output, options.keep, options.overwrite
            )
        return super().instantiate_trainer(**kwargs)

    def fit(self, **kwargs: Any) -> None:
        trainer, options, data = self.trainer, self.options, self.datamodule
        if options.save is not None:
            files.require_writable(Path(options.save), options.overwrite, data.sources.values())
        if trainer.max_epochs is None and trainer.max_steps == -1 and options.trainer.max_time is None:
            batches = math.ceil(len(data.rows("train", self.model)) / (data.batch_size * trainer.world_size))
            trainer.fit_loop.max_epochs = min(DEFAULT_EPOCHS, math.ceil(DEFAULT_STEPS / batches))
            if not self.model.trains:
                trainer.fit_loop.max_epochs = trainer.limit_train_batches = 1
        trainer.fit(**kwargs)
        if options.save is not None:
            path = Path(options.save)  # Every rank takes part in saving, but only the first writes.
            with (
                files.replacing(path, options.overwrite)
                if trainer.is_global_zero
                else nullcontext(path) as draft
            ):
                trainer.save_checkpoint(draft, weights_only=False)

    def predict(self, **kwargs: Any) -> None:
        kwargs["return_predictions"] = False
        self.trainer.predict(**kwargs)


def main(args: ArgsType = None) -> None:
    """Run the command line. A fault in the data or the options ends it with one line, not a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*({'|'.join(_IRRELEVANT)})")
            KernelCLI(args)
    except (ValueError, OSError, MemoryError, ConvergenceError) as error:
        sys.exit(f"error: {error}")
