"""gradtx's optimizers as optax's own types."""
