"""Optimizers from other frameworks: their configs, their runs' files and PyTorch's saved state.

``api.py`` has ``to_config``, ``from_config`` and ``load_config``, which pick the dialect.
"""
