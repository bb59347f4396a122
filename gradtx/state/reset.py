"""Forgetting what an optimizer has seen."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.aliases import PyTree, Selector
from gradtx.core.catching_up import catches_up, views
from gradtx.core.foreign import owner_of
from gradtx.core.leaf.codec import SCALES, Codec
from gradtx.core.leaf.narrow import MARKER
from gradtx.core.spec import fields
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree import nested
from gradtx.core.tree.layout import Layout, Role, codecs_of, keys_of, with_role
from gradtx.core.tree.store import counted_paths
from gradtx.paths import Leaves, Path, quote
from gradtx.selectors import freeze_selector, select
from gradtx.sparse.indexing import is_known, per_row


def reset(
    tx: Any, state: Any, params: PyTree, *, where: Selector = None, keep_step: bool = True
) -> Any:
    """A state whose slots are as ``init(params)`` makes them. Values that were set stay in force.

    If the optimizer catches up, ``flush`` first. Rows that lag would otherwise lose the momentum
    that they are owed, which outside ``jit`` gives a warning.

    Args:
        where: A selector of the leaves to clear. By default all, and with them what stages keep for
            the whole tree.
        keep_step: Whether schedules and bias corrections go on from where they are, as after
            BigDL's ``clearHistory``. If not, the cleared leaves count from 0 again. Schedules
            restart only where there is no ``where``.

    >>> import gradtx
    >>> tx = gradtx.trace(0.9)
    >>> _, state = tx.update({"a": 1.0, "b": 1.0}, tx.init({"a": 0.0, "b": 0.0}))
    >>> trace = reset(tx, state, {"a": 0.0, "b": 0.0}, where="a")["trace"]["trace"]
    >>> print(trace["a"], trace["b"])
    0.0 1.0
    """
    transform, leaves = owner_of(tx, state, "reset"), Leaves(params)
    keep_step = fields.as_flag(keep_step, "reset: keep_step")
    paths = None
    if where is not None:
        paths = select(freeze_selector(where, "reset: where"), leaves, "reset: where")
    fresh = transform.init(params)
    _check_same_model(state, fresh)
    _warn_of_lagging_rows(transform, params, state, paths)
    for part in pipeline_of(transform).parts():
        old, new = (nested.get(x, part.keys) for x in (state, fresh))
        if part.stage.is_foreign:
            cleared = _cleared_foreign(old, new, paths, keep_step)
        else:
            cleared = _cleared(part.entries, old, new, paths, keep_step)
        state = nested.put(state, part.keys, cleared)
    return state


def _warn_of_lagging_rows(
    tx: Transform, params: PyTree, state: Any, paths: set[Path] | None
) -> None:
    for path, view in views(tx, params, state, may_fuse=False).items() if catches_up(tx) else ():
        if view.arrears.parts and (paths is None or path in paths):
            lags = view.arrears.any_lag([view.leaf])
            if is_known(lags) and lags:
                warnings.warn(
                    f"reset: rows of {quote(path)} have yet to catch up, and lose the momentum "
                    "that they are owed.\n"
                    "  Call params, state = gradtx.flush(tx, params, state) first.",
                    stacklevel=3,
                )


def _cleared(layout: Layout, own: Any, fresh: Any, paths: set[Path] | None, keep_step: bool) -> Any:
    now, new = dict(nested.entries(own)), nested.entries(fresh)
    for entry in with_role(layout, Role.SLOT).values():
        for key, news in _in_stored_format(entry.codec, now, new).items() if entry.codec else ():
            olds = Leaves(now[key])
            picked = (x for x in news if paths is None or entry.leaf_of(x, paths) in paths)
            now[key] = olds.rebuild({**olds, **{path: news[path] for path in picked}})
    if paths is None:
        roles = [Role.SHARED] if keep_step else [Role.SHARED, Role.COUNT]
        now |= {key: new[key] for key in with_role(layout, *roles)}
    if not keep_step:
        now |= _restarted(layout, now, paths)
    for key in keys_of(layout):
        own = nested.put(own, (key,), now[key])
    return own


def _in_stored_format(codec: Codec, own: Any, fresh: Any) -> dict[str, dict[Path, Any]]:
    """A slot's fresh entries, in the narrow format of a state that an earlier release made."""
    trees = {key: dict(Leaves(fresh[key])) for key in codec.keys}
    for path, old in Leaves(own[codec.name]).items():
        if old is not None and codec.was_stored_as(old.dtype):
            arrays = {key: x[path] for key, x in trees.items() if x[path] is not None}
            for key, array in codec.convert(arrays, old).items():
                trees[key][path] = array
    return trees


def _restarted(layout: Layout, state: dict[str, Any], paths: set[Path] | None) -> dict[str, Any]:
    """The entries that count the cleared leaves' steps, from 0 again."""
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


def _cleared_foreign(own: Any, fresh: Any, paths: set[Path] | None, keep_step: bool) -> Any:
    olds, news = Leaves(own), Leaves(fresh)

    def is_cleared(path: Path) -> bool:
        if paths is None:
            return not (keep_step and path[-1:] == (COUNT,))
        return any(path[start:] in paths for start in range(len(path)))

    return olds.rebuild({path: (news if is_cleared(path) else olds)[path] for path in olds})


def _check_same_model(state: Any, fresh: Any) -> None:
    old, new = (
        {p: jnp.shape(x) for p, x in Leaves(s).items() if x is not None} for s in (state, fresh)
    )
    differing = {path for path, _ in old.items() ^ new.items() if path[-1:] != (LEAF_COUNTS,)}
    of_format = {x for x in differing if any(k.startswith(MARKER) or k.endswith(SCALES) for k in x)}
    if odd := sorted(differing - of_format):
        raise ValueError(
            f"reset: the state was made for other parameters, and differs at {quote(odd[0])}. "
            "To carry it over to them, use gradtx.migrate."
        )
