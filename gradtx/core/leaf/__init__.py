"""The step of one leaf as a pure function, which knows no trees, ids or devices."""
