"""The commands, on `LightningCLI`."""

import logging
import math
import re
import sys
import textwrap
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError
from pytorch_lightning import Trainer
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_tasks.cli import auto, saved_options
from lightning_tasks.cli.units import common_units
from lightning_tasks.data import KernelDataModule, files
from lightning_tasks.data.module import Names
from lightning_tasks.data.predictions import PredictionWriter
from lightning_tasks.tasks.task import KernelTask
from torchkreg.core.errors import ConvergenceError
from torchkreg.embeddings import Table

# With no limit given, training ends with the epoch that reaches either.
DEFAULT_STEPS, DEFAULT_EPOCHS = 1000, 100

# Lightning's warnings about things that these commands do on purpose.
_IRRELEVANT = (
    "dirpath has changed",
    "than the logging interval",
    "LeafSpec",
    "tensorboardX",
    "No seed found",
)
# Below a warning, these only list absent hardware and advertise.
_CHATTY_LOGGERS = ("pytorch_lightning.utilities.rank_zero", "lightning_fabric.utilities.seed")
_USERS_FAULTS = ValueError, OSError, MemoryError, ConvergenceError, ArgumentError, MisconfigurationException


class KernelCLI(LightningCLI):
    """`LightningCLI` for the tasks. A checkpoint brings its own task, and `predict` writes a CSV file."""

    def __init__(self, args: ArgsType = None, **kwargs: Any) -> None:
        # Apple's GPUs, which Lightning would pick, have no float64.
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        defaults: dict[str, Any] = {
            "subclass_mode_model": True,
            "trainer_defaults": {"accelerator": accelerator, "enable_model_summary": False},
            "parser_kwargs": {"prog": "python -m lightning_tasks", "exit_on_error": False},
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
        parser.add_argument("--auto", action="store_true", help="fit: by auto_fit, on columns of any kind.")
        parser.add_argument("--save", type=str | None, help="fit: where to write the final checkpoint.")
        parser.add_argument("--output", default="predictions.csv", help="predict: the CSV file to write.")
        parser.add_argument("--keep", type=Names, default=[], help="predict: input columns to copy.")
        parser.add_argument("--overwrite", action="store_true", help="Let --save or --output replace a file.")
        if subcommand != "fit":
            parser.set_defaults({"trainer.logger": False})
        return parser

    def _parse_ckpt_path(self) -> None:
        options = self.options = self.config[self.config.subcommand]
        if options.ckpt_path is None and self.config.subcommand != "fit":
            raise ValueError(f"{self.config.subcommand} needs a trained task: pass --ckpt_path")
        self.checkpoint: dict[str, Any] = {}
        if options.ckpt_path not in (None, "last", "best", "hpc"):
            self.checkpoint = saved_options.load(options.ckpt_path)
            saved_options.restore(options, self.checkpoint)

    def after_instantiate_classes(self) -> None:
        if self.options.auto and self.config.subcommand == "fit":
            self.model = auto.task_for(self.model, self.options, self.datamodule)
            return
        arguments = vars(self.options.model.init_args)
        # A bandwidth that was given is in the columns' own units.
        if self.options.ckpt_path or arguments.get("embedding", True) or self.model.layer.has_bandwidth:
            return
        if (scale := common_units(self.model, self.datamodule.rows("train", self.model))) is not None:
            self.model = type(self.model)(**arguments | {"embedding": scale})

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.options
        if self.subcommand != "fit" or options.trainer.logger is False:
            self.save_config_callback = None  # With no folder of logs, it would claim ./config.yaml.
        if self.subcommand == "predict":
            writer = PredictionWriter(options.output, options.keep, options.overwrite)
            self.trainer_defaults["callbacks"] = writer
        return super().instantiate_trainer(**kwargs)

    def fit(self, **kwargs: Any) -> None:
        trainer, options, data = self.trainer, self.options, self.datamodule
        if options.save is not None:
            files.require_writable(Path(options.save), options.overwrite, data.sources.values())
        if self.checkpoint and "optimizer_states" not in self.checkpoint:
            raise ValueError(f"{options.ckpt_path} was saved with weights only, so it cannot be resumed")
        if options.auto:
            auto.fit(self.model, data, trainer.strategy.root_device)
            trainer.strategy.connect(self.model)
            trainer.datamodule = data  # type: ignore[attr-defined]
        else:
            if trainer.max_epochs is None and trainer.max_steps == -1 and options.trainer.max_time is None:
                self._limit_epochs()
            trainer.fit(**kwargs)
        if options.save is not None:
            path, first = Path(options.save), trainer.is_global_zero  # All ranks save, and the first writes.
            with files.replacing(path, options.overwrite) if first else nullcontext(path) as draft:
                trainer.save_checkpoint(draft, weights_only=options.auto)
        if trainer.is_global_zero:
            kept = options.save or getattr(trainer.checkpoint_callback, "best_model_path", None)
            print(_summary(self.model), f"checkpoint: {kept or 'none; pass --save'}", sep="\n")

    def _limit_epochs(self) -> None:
        """An interrupted run ends where it would have, and a finished one goes on for as long again."""
        trainer, task, data = self.trainer, self.model, self.datamodule
        if self.checkpoint:  # The task knows the columns, and Lightning would restore it too late.
            task.on_load_checkpoint(self.checkpoint)
            task.load_state_dict(self.checkpoint["state_dict"])
        batches = math.ceil(len(data.rows("train", task)) / (data.batch_size * trainer.world_size))
        epochs = min(DEFAULT_EPOCHS, math.ceil(DEFAULT_STEPS / batches))
        if not task.trains:
            epochs = trainer.limit_train_batches = 1
        trainer.fit_loop.max_epochs = (self.checkpoint.get("epoch", 0) // epochs + 1) * epochs

    def predict(self, **kwargs: Any) -> None:
        kwargs["return_predictions"] = False
        self.trainer.predict(**kwargs)


def _summary(task: KernelTask) -> str:
    """What was fitted to which columns, since by default a column of ids would be an input too."""
    columns: dict[str, Any] = {"inputs": task.facts.inputs, "targets": task.facts.targets}
    for column in table.columns.schema if isinstance(table := task.layer.embedding, Table) else ():
        columns.setdefault(f"read as {column.kind}", []).append(column.name)
    lines = [textwrap.shorten(f"{role}: {', '.join(names)}", 200) for role, names in columns.items() if names]
    return "\n".join([str(task.layer), *lines])


def _cause(error: Exception) -> str:
    """The message with options as they are typed, less jsonargparse's note that `--model` is not None."""
    found = re.search(r"KernelTask'>, .*?Errors:\s+- (.*)\s- Expected a <class 'NoneType'>", str(error), re.S)
    message = found[1].strip() if found else str(error)
    return re.sub(r"\b(inputs|targets|decimal|encoding)=", r"--data.\1 ", message)


def main(args: ArgsType = None) -> None:
    """Run the command line. A fault in the data or the options ends it with a message, not a traceback."""
    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*({'|'.join(_IRRELEVANT)})")
            KernelCLI(args)
    except SIGTERMException:  # Lightning would report success.
        sys.exit("error: stopped by SIGTERM before the end")
    except _USERS_FAULTS as error:
        sys.exit(f"error: {_cause(error)}")
