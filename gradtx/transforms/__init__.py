"""The stages that optimizers are chained from, by family.

A stage turns an incoming update, called ``grad`` in the formulas, into the next ``update``. The
arrays that it keeps for each parameter, such as Adam's moments, are its slots. With sparse
gradients, a row that gets no gradient in a step is idle. A stage that acts on idle rows takes a
dense step, unless it catches up: it then applies what a row missed later, in closed form.

Each stage is a class with a lower-case name, so that its signature, its ``repr``, its errors and
its key in the state all use the name that users call. The names of ``optax.transforms`` can be
imported from here too.
"""

from gradtx.interop.optax_names import other_names as _other_names

_AS_IN_OPTAX = """
    ApplyIfFiniteState ConditionFn ConditionallyMaskState ConditionallyTransformState MaskedNode
    MultiSteps MultiStepsState ShouldSkipUpdateFunction adaptive_grad_clip add_decayed_weights
    add_noise apply_if_finite chain clip clip_by_block_rms clip_by_global_norm conditionally_mask
    conditionally_transform ema freeze keep_params_nonnegative masked named_chain partition
    per_example_global_norm_clip selective_transform skip_large_updates skip_not_finite trace
    zero_nans
"""

__getattr__ = _other_names(__name__, _AS_IN_OPTAX.split(), {"gradtx": _AS_IN_OPTAX.split()})
