"""optax's way of calling Lookahead, with the slow weights among the parameters.

gradtx's ``lookahead`` reads the slow weights from its state. So they are put into the state before
a step and taken out after it, which works under any wrapper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, Updates
from gradtx.base.paths import Leaves
from gradtx.engine import nested
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Pipeline

SLOW = "slow"


class LookaheadParams(NamedTuple):
    """The fast and slow weights of ``lookahead``, passed together as the parameters, as in optax.

    ``lookahead`` also accepts plain parameters, and then keeps the slow weights in its state.

    Attributes:
        fast: The weights that the inner optimizer trains. Take gradients with respect to these.
        slow: The weights that move toward ``fast`` every few steps. Evaluate the model with these.

    Examples:
        The slow weight waits for two steps, and then moves half of the way.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.lookahead(gradtx.sgd(1.0), sync_period=2, slow_step_size=0.5)
        >>> params = gradtx.LookaheadParams.init_synced(jnp.zeros(()))
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     updates, state = tx.update(-3.0, state, params)
        ...     params = gradtx.apply_updates(params, updates)
        ...     print(params.fast, params.slow)
        3.0 0.0
        3.0 3.0
    """

    fast: Params
    slow: Params

    @classmethod
    def init_synced(cls, params: Params) -> "LookaheadParams":
        """Returns fast and slow weights that both equal ``params``.

        Args:
            params: The initial parameters. The slow weights are a copy, so both sets can be
                donated.
        """
        slow = jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, params)
        return cls(params, slow)


def are_in_params(stages: Pipeline, params: Params) -> bool:
    """Returns whether ``params`` is gradtx's or optax's ``LookaheadParams``, for a Lookahead."""
    return getattr(params, "_fields", None) == LookaheadParams._fields and bool(
        _slow_weight_keys(stages)
    )


def drop_from_state(stages: Pipeline, state: OptState) -> OptState:
    """Returns the state without its copy of the slow weights."""
    for keys in _slow_weight_keys(stages):
        state = nested.put(state, keys, None)
    return state


def update_fast_and_slow(
    update: Callable[..., tuple[Updates, OptState]],
    stages: Pipeline,
    grads: Updates,
    state: OptState,
    params: LookaheadParams,
    *rest: Any,
) -> tuple[LookaheadParams, OptState]:
    """Returns updates for both sets of weights, by calling ``update(grads, state, fast)``."""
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
    kept = {keys: nested.get(state, keys) for keys in _slow_weight_keys(stages)}
    for keys in kept:
        state = nested.put(state, keys, given.rebuild(old))
    fast, state = update(grads, state, params.fast, *rest)
    moves = {path: jnp.zeros_like(x) for path, x in old.items()}
    for keys, own in kept.items():
        new = Leaves(nested.get(state, keys))
        moves = {path: move + (new[path] - old[path]) for path, move in moves.items()}
        state = nested.put(state, keys, own)
    return type(params)(fast, given.rebuild(moves)), state


def _slow_weight_keys(stages: Pipeline) -> list[Keys]:
    """Returns the keys of the slow weights in the state, for each outermost Lookahead."""
    found: list[Keys] = []
    for part in stages.parts():
        if part.stage.keeps_slow_weights and all(part.keys[: len(x)] != x for x in found):
            found.append(part.keys)
    return [(*keys, SLOW) for keys in found]
