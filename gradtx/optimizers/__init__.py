"""Optimizers: recipes that name their stages and hold no arithmetic."""
