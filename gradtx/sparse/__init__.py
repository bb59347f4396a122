"""Gradients and updates of some rows of a table."""
