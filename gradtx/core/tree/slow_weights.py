"""optax's way of calling Lookahead, with the slow weights among the parameters.

The stage reads them from its state. So they are put there for a step and taken out after it, which
works under any wrapper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.tree import nested
from gradtx.core.tree.nested import Keys
from gradtx.core.tree.stage import Stages
from gradtx.paths import Leaves

SLOW = "slow"


class LookaheadParams(NamedTuple):
    """The two sets of weights of ``lookahead``. Differentiate ``fast``, and evaluate ``slow``."""

    fast: PyTree
    slow: PyTree

    @classmethod
    def init_synced(cls, params: PyTree) -> "LookaheadParams":
        """Both sets equal to ``params``. The slow ones are a copy, so that both can be donated."""
        slow = jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, params)
        return cls(params, slow)


def come_with(stages: Stages, params: PyTree) -> bool:
    return getattr(params, "_fields", None) == LookaheadParams._fields and bool(_places(stages))


def without(stages: Stages, state: Any) -> Any:
    """The state with no copy of the slow weights."""
    for keys in _places(stages):
        state = nested.put(state, keys, None)
    return state


def updated(
    update: Callable[..., tuple[PyTree, Any]],
    stages: Stages,
    grads: PyTree,
    state: Any,
    params: Any,
) -> tuple[Any, Any]:
    """Updates of both sets of weights, from ``update(grads, state, fast)``."""
    if type(grads) is type(params):
        raise TypeError(
            "lookahead needs the gradient of the fast weights alone, but got LookaheadParams. "
            "Differentiate at params.fast. Or pass plain parameters, as train_step needs: the slow "
            "weights are then in the state."
        )
    stages.unpack(state)
    given = Leaves(params.slow)
    trained = {path: x for path, x in given.items() if dtypes.is_trainable(x)}
    old = {path: jnp.asarray(x, dtypes.wide(dtypes.dtype_of(x))) for path, x in trained.items()}
    kept = {keys: nested.get(state, keys) for keys in _places(stages)}
    for keys in kept:
        state = nested.put(state, keys, given.rebuild(old))
    fast, state = update(grads, state, params.fast)
    moves = {path: jnp.zeros_like(x) for path, x in old.items()}
    for keys, own in kept.items():
        new = Leaves(nested.get(state, keys))
        moves = {path: move + (new[path] - old[path]) for path, move in moves.items()}
        state = nested.put(state, keys, own)
    return type(params)(fast, given.rebuild(moves)), state


def _places(stages: Stages) -> list[Keys]:
    """Where the slow weights of each outermost Lookahead are."""
    found: list[Keys] = []
    for part in stages.parts():
        if part.stage.keeps_slow_weights and all(part.keys[: len(x)] != x for x in found):
            found.append(part.keys)
    return [(*keys, SLOW) for keys in found]
