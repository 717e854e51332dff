"""Conformal intervals, geodesic balls and class sets, calibrated on leave-one-out errors."""

from torchkreg.uncertainty.conformal import Ball, Conformal, Interval

__all__ = ["Ball", "Conformal", "Interval"]
