"""Sparse gradients and updates, which hold only some rows of an embedding table."""
