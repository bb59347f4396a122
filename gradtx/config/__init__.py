"""Optimizers as JSON, in gradtx's own format and in other frameworks'."""
