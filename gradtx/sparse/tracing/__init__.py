"""Finding sparse gradients: an evaluator for the jaxpr of a gradient that keeps lookups small.

JAX differentiates ``table[ids]`` into a scatter onto a table of zeros. The evaluator holds such a
cotangent as a list of rows, and carries it through the linear operations that keep rows apart. In
the forward pass, it computes only the rows of a derived table that are looked up. Any other
operation runs on whole arrays as JAX would run it, so a missing rule costs speed and never
correctness.
"""
