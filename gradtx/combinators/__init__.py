"""``chain``, and the wrappers: transformations that are built from other transformations."""
