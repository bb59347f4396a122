"""Transforms that are built from other transforms."""
