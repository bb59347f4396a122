"""``reset``: clears an optimizer's moments and other accumulated statistics."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import OptState, Params, Selector, TransformationLike
from gradtx.base.paths import Leaves, Path, quote
from gradtx.base.selectors import freeze_selector, select
from gradtx.catch_up.edits import check_can_reset
from gradtx.core.foreign import checked_transform
from gradtx.core.transformation import pipeline_of
from gradtx.engine import nested
from gradtx.engine.layout import Layout, Role, codecs_of, keys_of, with_role
from gradtx.engine.store import counted_paths
from gradtx.rule import fields
from gradtx.rule.slots import COUNT, LEAF_COUNTS
from gradtx.sparse.indexing import per_row
from gradtx.storage.codec import SCALES, Codec


def reset(
    tx: TransformationLike,
    state: OptState,
    params: Params,
    *,
    where: Selector = None,
    keep_step: bool = True,
) -> OptState:
    """Returns the state with its moments and other slots back at their initial values.

    Use it after you reinitialize some layers, or to start a new phase of training. Values from
    ``set_hyperparams`` are kept.

    With ``catch_up=True``, call ``gradtx.flush`` first. Lagging rows would otherwise lose the
    momentum updates of the steps that they missed. Outside ``jit``, that is an error.

    Args:
        tx: The optimizer.
        state: The optimizer's state.
        params: The parameters, from which the initial values are computed as in ``tx.init``.
        where: The parameters whose slots to clear: a glob such as ``"head/*"``, a list of globs, a
            pytree of booleans, or a function that returns one. By default all of them, along with
            the statistics that stages keep for the whole tree.
        keep_step: Whether schedules and bias corrections continue from the current step, as after
            BigDL's ``clearHistory``. If ``False``, the bias correction of the cleared parameters
            restarts, and without ``where`` the schedules restart too.

    Returns:
        A new state with the same structure, shapes and dtypes.

    Raises:
        ValueError: If ``state`` was made for parameters of other names or shapes. Use
            ``gradtx.migrate`` for those.

    Examples:
        Clear the momentum of the head alone.

        >>> import gradtx
        >>> tx, params = gradtx.sgd(0.1, momentum=0.9), {"body": 0.0, "head": 0.0}
        >>> _, state = tx.update({"body": 1.0, "head": 1.0}, tx.init(params))
        >>> momentum = gradtx.reset(tx, state, params, where="head")["trace"]["trace"]
        >>> print(momentum["body"], momentum["head"])
        1.0 0.0
    """
    transform, leaves = checked_transform(tx, state, "reset"), Leaves(params)
    keep_step = fields.as_flag(keep_step, "reset: keep_step")
    paths = None
    if where is not None:
        paths = select(freeze_selector(where, "reset: where"), leaves, "reset: where")
    fresh = transform.init(params)
    _check_same_model(state, fresh)
    check_can_reset(pipeline_of(transform), params, state, paths)
    for part in pipeline_of(transform).parts():
        old, new = (nested.get(x, part.keys) for x in (state, fresh))
        if part.stage.is_foreign:
            cleared = _cleared_foreign(old, new, paths, keep_step)
        else:
            cleared = _cleared(part.entries, old, new, paths, keep_step)
        state = nested.put(state, part.keys, cleared)
    return state


def _cleared(
    layout: Layout, stage_state: OptState, fresh: OptState, paths: set[Path] | None, keep_step: bool
) -> OptState:
    now, new = dict(nested.entries(stage_state)), nested.entries(fresh)
    for entry in with_role(layout, Role.SLOT).values():
        initial = _in_stored_format(entry.codec, now, new) if entry.codec else {}
        for key, new_leaves in initial.items():
            old_leaves = Leaves(now[key])
            picked = (x for x in new_leaves if paths is None or entry.leaf_of(x, paths) in paths)
            now[key] = old_leaves.rebuild({**old_leaves, **{x: new_leaves[x] for x in picked}})
    if paths is None:
        roles = [Role.SHARED] if keep_step else [Role.SHARED, Role.COUNT]
        now |= {key: new[key] for key in with_role(layout, *roles)}
    if not keep_step:
        now |= _restarted_counts(layout, now, paths)
    for key in keys_of(layout):
        stage_state = nested.put(stage_state, (key,), now[key])
    return stage_state


def _in_stored_format(
    codec: Codec, stage_state: OptState, fresh: OptState
) -> dict[str, dict[Path, Any]]:
    """Returns a slot's initial values in the state's own encoding."""
    trees = {key: dict(Leaves(fresh[key])) for key in codec.keys}
    for path, old in Leaves(stage_state[codec.name]).items():
        if old is not None and codec.may_be_stored_as(old.dtype):
            arrays = {key: x[path] for key, x in trees.items() if x[path] is not None}
            for key, array in codec.convert(arrays, old).items():
                trees[key][path] = array
    return trees


def _restarted_counts(
    layout: Layout, state: dict[str, Any], paths: set[Path] | None
) -> dict[str, Any]:
    """Returns the per-leaf step counts and the timestamps, reset to 0 for the cleared leaves."""
    counted = counted_paths(Leaves(state[codec.name]) for codec in codecs_of(layout))
    stays: Any = np.array([paths is not None and path not in paths for path in counted] or [False])
    changes = {
        key: jnp.where(per_row(stays, jnp.ndim(state[key])), state[key], 0)
        for key in with_role(layout, Role.LEAF_COUNT)
    }
    for key, entry in with_role(layout, Role.STAMP).items():
        stamps = Leaves(state[key])
        now = {
            path: jnp.full_like(stamps[path], (state | changes)[entry.source][position])
            for position, path in enumerate(counted)
            if not stays[position]
        }
        changes[key] = stamps.rebuild({**stamps, **now})
    return changes


def _cleared_foreign(
    stage_state: OptState, fresh: OptState, paths: set[Path] | None, keep_step: bool
) -> OptState:
    """Clears another library's state, matching its leaves to ``paths`` by their suffixes."""
    old_leaves, new_leaves = Leaves(stage_state), Leaves(fresh)

    def is_cleared(path: Path) -> bool:
        if paths is None:
            return not (keep_step and path[-1:] == (COUNT,))
        return any(path[start:] in paths for start in range(len(path)))

    return old_leaves.rebuild(
        {path: (new_leaves if is_cleared(path) else old_leaves)[path] for path in old_leaves}
    )


def _check_same_model(state: OptState, fresh: OptState) -> None:
    old, new = (
        {p: jnp.shape(x) for p, x in Leaves(s).items() if x is not None} for s in (state, fresh)
    )
    differing = {path for path, _ in old.items() ^ new.items() if path[-1:] != (LEAF_COUNTS,)}
    if mismatched := sorted(x for x in differing if not any(key.endswith(SCALES) for key in x)):
        raise ValueError(
            f"reset: the state was made for other parameters, and differs at "
            f"{quote(mismatched[0])}. To carry it over to them, use gradtx.migrate."
        )
