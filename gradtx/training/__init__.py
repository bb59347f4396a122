"""Building a training step from a loss and an optimizer."""
