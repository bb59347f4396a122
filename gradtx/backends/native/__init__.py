"""The native back end: C++ loops generated from a step's jaxpr, and called through ``jax.ffi``.

``split`` decides what the kernel computes, ``emit`` writes its source, ``build`` compiles and
caches it, and ``call`` passes it the arrays. ``choice`` falls back to XLA wherever a kernel cannot
run. ``kernel_step`` puts these together, and ``backend`` decides which leaves get a kernel.
"""
