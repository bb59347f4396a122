"""The rules, by family.

Each is a class named as users call it, so that its signature, its ``repr``, its errors and its key
in the state all carry the one name. The names of ``optax.transforms`` work here too.
"""

from gradtx.optax_names import other_names as _other_names

_AS_IN_OPTAX = """
    ApplyIfFiniteState ConditionFn ConditionallyMaskState ConditionallyTransformState MaskedNode
    MultiSteps MultiStepsState ShouldSkipUpdateFunction adaptive_grad_clip add_decayed_weights
    add_noise apply_if_finite chain clip clip_by_block_rms clip_by_global_norm conditionally_mask
    conditionally_transform ema freeze keep_params_nonnegative masked named_chain partition
    per_example_global_norm_clip selective_transform skip_large_updates skip_not_finite trace
    zero_nans
"""

__getattr__ = _other_names(__name__, _AS_IN_OPTAX.split(), {"gradtx": _AS_IN_OPTAX.split()})
