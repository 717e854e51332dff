"""Lightning tasks, a data module and a command line for torchkreg's layers, on `pytorch_lightning`."""

from lightning_tasks.data import KernelDataModule
from lightning_tasks.data.predictions import PredictionWriter
from lightning_tasks.tasks.classification import Classified, DiscriminantTask, SmootherClassifierTask
from lightning_tasks.tasks.regression import RidgeTask, SmootherTask
from lightning_tasks.tasks.task import KernelTask

__all__ = [
    "Classified",
    "DiscriminantTask",
    "KernelDataModule",
    "KernelTask",
    "PredictionWriter",
    "RidgeTask",
    "SmootherClassifierTask",
    "SmootherTask",
]
