"""The Lightning modules that train and evaluate a layer."""
