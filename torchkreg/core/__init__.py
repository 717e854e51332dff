"""What every other part builds on. Nothing here knows of a model."""
