"""Having an accelerator write a sparse step's counts and histories last, and together.

It would otherwise launch a kernel for each, and another to copy it for its other readers.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base.aliases import OptState, Params
from gradtx.base.jax_internals import Tracer, zero_after
from gradtx.base.paths import with_leaves
from gradtx.engine import nested
from gradtx.engine.layout import Role, with_role
from gradtx.engine.pipeline import Pipeline

_Pair = tuple[Params, OptState]


def written_last(pipeline: Pipeline, old: _Pair, new: _Pair) -> _Pair:
    """Returns ``new``, with no value changed."""
    # Under shard_map, the counts would take on the varying axes of the other arrays.
    if jax.sharding.get_abstract_mesh().manual_axes or not jax.tree.leaves(new[1]):
        return new
    entries = [
        nested.get(new[1], (*part.keys, key))
        for part in pipeline.parts()
        for key in with_role(part.entries, Role.COUNT, Role.LEAF_COUNT, Role.HISTORY)
    ]
    last, unchanged = (set(map(id, jax.tree.leaves(x))) for x in (entries, old))
    arrays = enumerate(jax.tree.leaves(new))
    changed = {n: x for n, x in arrays if isinstance(x, Tracer) and id(x) not in unchanged}
    if not (counters := {n for n, x in changed.items() if id(x) in last}):
        return new

    def in_order(changed: dict[int, Array]) -> dict[int, Array]:
        # A history is computed beforehand, since no kernel could overwrite it as it reads it.
        early = {n: x for n, x in changed.items() if n not in counters or x.ndim > 1}
        early, zero = zero_after(early)
        return early | {n: jnp.where(zero == 0, early.get(n, changed[n]), 0) for n in counters}

    return with_leaves(new, lax.platform_dependent(changed, cpu=lambda x: x, default=in_order))
