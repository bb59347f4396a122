"""From a loss and an optimizer to a training step."""
