"""From users' tensors, datasets and files to batches."""

from lightning_tasks.data.batches import Batch, Batches
from lightning_tasks.data.module import KernelDataModule
from lightning_tasks.data.rows import Rows

__all__ = ["Batch", "Batches", "KernelDataModule", "Rows"]
