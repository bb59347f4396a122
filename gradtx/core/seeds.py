"""Getting the step count to where 16-bit weights are rounded, so that each step has new noise."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, PyTree, Updates
from gradtx.base.paths import Leaves
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.stage import Stage
from gradtx.rule.idle import Idle
from gradtx.rule.slots import COUNT
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, coalesced_rows, depth_of, sealed, unsealed
from gradtx.storage.rounding import seed_of


def step_seed(params: Params, state: OptState, key: Array | None) -> Array | None:
    """Returns this step's seed, from the key or else the state, if any parameter needs one."""
    if not _has_narrow_leaf(params):
        return None
    if key is not None:
        return jax.random.bits(key, (), jnp.uint32)
    count = _step_count(state)
    return None if count is None else seed_of("weights", count, 0)


def dithered(
    stages: Pipeline, updates: Updates, grads: Updates, state: OptState, params: Params
) -> Updates:
    """Makes the last bits of narrow weights' updates differ from step to step.

    Those bits are all that ``apply_updates`` has to draw its noise from, and weight decay's update
    of a weight that has not moved is otherwise the same in each step. The factor alternates about
    1, so it cancels. It is within ``1e-6 * (count + 1)`` of 1, and always within 0.4%.
    """
    like = Leaves(grads if params is None else params)
    if not any(map(dtypes.is_narrow, like.values())) or (count := _step_count(state)) is None:
        return updates

    def one(update: Array | SparseRows, param: Array | None) -> Array | SparseRows:
        if not isinstance(update, SparseRows):
            return _dithered(update, param, count)
        rows = unsealed(update)
        own = None if param is None else indexing.read_rows(param, rows.indices, depth_of(rows))
        values = _dithered(rows.values, own, count)
        return sealed(coalesced_rows(rows.indices, values, rows.num_rows))

    given = Leaves(updates)
    narrow = (k for k, x in given.items() if x is not None and dtypes.is_narrow(like.get(k)))
    may_aim = params is not None and any(map(_may_aim_at_a_value, stages.walk()))
    new = {path: one(given[path], like[path] if may_aim else None) for path in narrow}
    return given.rebuild({**given, **new})


def _may_aim_at_a_value(stage: Stage) -> bool:
    """Returns whether the stage may set a weight to a value, such as 0 or its master copy's."""
    return stage.reads_updates if stage.inners() else stage.when_idle is Idle.UNKNOWN


@jax.jit(inline=True)
def _dithered(update: Array, param: Array | None, count: Array) -> Array:
    """Given ``param``, it spares each update that is sure to move its weight, or is exact."""
    if dtypes.is_narrow(update):
        return update
    # Strides of 16 keep a rule's own rounding errors from undoing the change. Each sweep of 4,096
    # steps falls between the earlier ones.
    steps, sweep = count & 4095, (count >> 12) & 15
    offset = 8 * jnp.where(steps & 1, steps + 1, -steps) + sweep
    varied = update * (1 + offset.astype(update.dtype) * 2.0**-23)
    if param is None:
        return varied
    info, weights = jnp.finfo(param.dtype), param.astype(update.dtype)
    total = lax.bitcast_convert_type((weights + update).astype(jnp.float32), jnp.uint32)
    is_exact = total & np.uint32(2 ** (23 - info.nmant) - 1) == 0
    is_small = jnp.abs(update) < float(info.eps) * jnp.maximum(jnp.abs(weights), float(info.tiny))
    return jnp.where(is_small & ~is_exact, varied, update)


def _has_narrow_leaf(tree: PyTree) -> bool:
    return any(map(dtypes.is_narrow, jax.tree.leaves(tree)))


def _step_count(state: OptState) -> Array | None:
    """Returns the highest step count in a state, which may be optax's."""
    named = (x for path, x in Leaves(state).items() if path[-1:] == (COUNT,))
    counts = [x for x in named if dtypes.is_kind(x, jnp.int32) and not dtypes.shape_of(x)]
    return jnp.max(jnp.array(counts)) if counts else None
