"""A branch that changes arrays in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from gradtx.base import jax_internals

T = TypeVar("T")


def changed_if(flag: Array, change: Callable[[T], T], tree: T) -> T:
    """Returns ``change(tree)`` if ``flag`` is true, and else ``tree``.

    It is a loop of zero or one trips, since on a GPU ``lax.cond`` copies the arrays that pass
    through it. JAX cannot reverse such a loop, so derivatives go through ``lax.cond``.
    """
    arrays, structure = jax.tree.flatten(tree)
    program = jax.make_jaxpr(lambda x: jax.tree.leaves(change(jax.tree.unflatten(structure, x))))(
        arrays
    )
    run = functools.partial(jax_internals.call_jaxpr, program.jaxpr)

    @jax.custom_jvp
    def loop(flag: Array, constants: list[Any], arrays: list[Array]) -> list[Array]:
        def once(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            return carry[0] & False, run(constants, carry[1])

        return lax.while_loop(lambda carry: carry[0], once, (flag, arrays))[1]

    def branch(flag: Array, constants: list[Any], arrays: list[Array]) -> list[Array]:
        return lax.cond(flag, functools.partial(run, constants), list, arrays)

    loop.defjvp(functools.partial(jax.jvp, branch))
    return jax.tree.unflatten(structure, loop(flag, list(program.consts), arrays))
