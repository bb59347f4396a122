"""A jaxpr evaluator that finds sparse gradients.

JAX differentiates ``table[ids]`` into a scatter-add onto a table of zeros. The evaluator represents
that cotangent as ids and rows instead, and propagates the rows through linear operations that do
not mix them. In the forward pass, when the loss looks up a derived table such as ``(2 *
table)[ids]``, the evaluator computes only the rows that are read. Every other operation runs on
whole arrays as in JAX, so a missing rule costs speed but never correctness.

``values.py`` defines the evaluator's values, and ``../indexing.py`` defines clean ids and depth.
"""
