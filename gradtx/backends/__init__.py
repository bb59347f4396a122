"""The back ends, which run a leaf's step on whole arrays, or on the rows that have a gradient."""
