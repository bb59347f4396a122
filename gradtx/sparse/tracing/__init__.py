"""Finding sparse gradients: an evaluator for the jaxpr of a gradient that keeps lookups small.

JAX differentiates ``table[ids]`` into a scatter onto a table of zeros. The evaluator holds such
results as lists of rows, and builds the array only for an operation that it has no rule for, so a
missing rule costs speed and never correctness.
"""
