"""The form of an optax state, without the memory for its arrays."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from gradtx.base.aliases import OptState, Params
from gradtx.interop.optax.rounding import widened


class Blank:
    """Stands for the leaf at ``position`` in optax's initial state."""

    def __init__(self, position: int, like: Array) -> None:
        self.position, self.shape, self.dtype = position, like.shape, like.dtype


def filled(twin: Any, params: Params, fill: Callable[[OptState], OptState]) -> OptState:
    """Has ``fill`` write into a blank state. What it leaves gets optax's initial value.

    The state is that of float32 parameters, so that no moment is narrow unless the user asked.
    """

    def init() -> OptState:
        return twin.init(jax.tree.map(widened, params))

    blanks = []

    def look() -> None:
        leaves, structure = jax.tree.flatten(init())
        each = (Blank(n, x) if isinstance(x, Array) else x for n, x in enumerate(leaves))
        blanks.append(jax.tree.unflatten(structure, list(each)))

    jax.eval_shape(look)
    state = fill(*blanks)
    if not (left := {x.position for x in jax.tree.leaves(state) if isinstance(x, Blank)}):
        return state
    # Under jit, only these are computed.
    values = jax.jit(lambda: {n: x for n, x in enumerate(jax.tree.leaves(init())) if n in left})()
    return jax.tree.map(lambda x: values[x.position] if isinstance(x, Blank) else x, state)
