"""The estimators, as functions of a support and its hyperparameters. They hold no state."""
