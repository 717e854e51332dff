"""Searches for hyperparameters. Each takes its data as arguments, and changes nothing."""
