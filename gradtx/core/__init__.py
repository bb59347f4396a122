"""The engine that runs optimizers, and the base classes of optimizers and rules."""
