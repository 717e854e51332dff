"""Conformal intervals, geodesic balls and class sets, calibrated on leave-one-out errors."""

from torchkreg.intervals.conformal import Ball, Conformal, Interval

__all__ = ["Ball", "Conformal", "Interval"]
