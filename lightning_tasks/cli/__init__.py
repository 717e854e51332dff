"""The command line: `python -m lightning_tasks fit | validate | test | predict`."""

from lightning_tasks.cli.command import KernelCLI, main

__all__ = ["KernelCLI", "main"]
