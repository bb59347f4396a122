"""Forgetting what an optimizer has seen."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.combinators.accumulate import MultiSteps
from gradtx.core import fields, nested
from gradtx.core.catch_up.clock import TOTAL
from gradtx.core.catch_up.plan import Idle
from gradtx.core.foreign import Foreign, owner_of
from gradtx.core.layout import Part, parts
from gradtx.core.slots import COUNT, LEAF_COUNTS, scales_of
from gradtx.core.store import counted_paths
from gradtx.core.tunable import Tunable
from gradtx.paths import Leaves, Path, PyTree, quote
from gradtx.selectors import Selector, freeze_selector, select

_STEP_COUNTS = COUNT, "gradient_step"


def reset(
    tx: Any, state: Any, params: PyTree, *, where: Selector = None, keep_step: bool = True
) -> Any:
    """A state whose slots are as ``init(params)`` makes them. Values that were set stay in force.

    If the optimizer catches up, ``flush`` first, or rows lose the momentum that they are owed.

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
    for part in parts(transform):
        old, new = (nested.get(x, part.keys) for x in (state, fresh))
        if isinstance(part.stage, Foreign):
            cleared = _cleared_foreign(old, new, paths, keep_step)
        else:
            cleared = _cleared(part, old, new, paths, keep_step)
        state = nested.put(state, part.keys, cleared)
    return state


def _cleared(part: Part, own: Any, fresh: Any, paths: set[Path] | None, keep_step: bool) -> Any:
    old, new = nested.entries(own), nested.entries(fresh)
    # A clock holds only steps, and the keys of a partition are the user's labels.
    if (part.stage is None and keep_step) or (
        part.stage and part.stage.when_idle is Idle.DELEGATES
    ):
        return own
    trees = [key for name in part.slots for key in (name, scales_of(name)) if key in old]
    changes = {key: _merged(old[key], new[key], paths) for key in trees}
    if paths is None:
        shared = part.stage.shared() if isinstance(part.stage, Tunable) else ()
        waiting = ("mini_step", "skip_state") if isinstance(part.stage, MultiSteps) else ()
        counts = () if keep_step else _STEP_COUNTS
        changes |= {key: new[key] for key in (*shared, *waiting, *counts) if key in old}
    if trees and LEAF_COUNTS in old and not keep_step:
        counted = counted_paths(Leaves(old[key]) for key in trees)
        stays = np.array([paths is not None and path not in paths for path in counted] or [False])
        changes[LEAF_COUNTS] = jnp.where(stays, old[LEAF_COUNTS], 0)
        if TOTAL in old:
            changes[TOTAL] = jnp.where(stays[:, None], old[TOTAL], 0)
        if part.stage is None and paths is not None:
            steps = Leaves(old["last_tree_step"])
            now = {path: jnp.full_like(steps[path], old[COUNT]) for path in paths & set(counted)}
            changes["last_tree_step"] = steps.rebuild({**steps, **now})
    for key, value in changes.items():
        own = nested.put(own, (key,), value)
    return own


def _merged(old: PyTree, fresh: PyTree, paths: Collection[Path] | None) -> PyTree:
    olds, news = Leaves(old), Leaves(fresh)
    # The buffers of MultiSteps are one level below their leaves.
    picked = (p for p in news if paths is None or p in paths or p[:-1] in paths)
    return olds.rebuild({**olds, **{path: news[path] for path in picked}})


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
    if odd := sorted(
        {path for path, _ in old.items() ^ new.items() if path[-1:] != (LEAF_COUNTS,)}
    ):
        raise ValueError(
            f"reset: the state was made for other parameters, and differs at {quote(odd[0])}. "
            "To carry it over to them, use gradtx.migrate."
        )
