"""Errors that several parts of the library raise."""


class ConvergenceError(RuntimeError):
    """An iteration ended with its residual above the tolerance. The message gives both."""
