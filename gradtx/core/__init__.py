"""The engine, and the classes that optimizers and rules derive from."""
