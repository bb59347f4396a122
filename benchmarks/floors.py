"""Less work than any sparse step can do, in bare JAX, to show how much of its time is avoidable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.jax_steps import COLUMNS, head
from benchmarks.timing import Contender


def gradient_alone(rows: int) -> Contender:
    """The lookup, the loss and its gradient. Nothing is updated."""
    return _contender(lambda tables, ids: (tables, _value_and_grad(tables[0], ids)), rows, 1)


def unsummed_adam(rows: int) -> Contender:
    """Adam on rows with no guards or bias correction. It is wrong, since ids that repeat race."""

    def step(tables: list[jax.Array], ids: jax.Array) -> Any:
        table, mu, nu = tables
        value, grad = lax.optimization_barrier(_value_and_grad(table, ids))
        mean, power = 0.9 * mu[ids] + 0.1 * grad, 0.999 * nu[ids] + 0.001 * grad**2
        update = -1e-3 * mean / (jnp.sqrt(power) + 1e-8)
        update, mean, power = lax.optimization_barrier((update, mean, power))
        return [table.at[ids].add(update), mu.at[ids].set(mean), nu.at[ids].set(power)], value

    return _contender(step, rows, 3)


def _value_and_grad(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(head, 1)({}, table[ids])


def _contender(step: Callable[..., Any], rows: int, count: int) -> Contender:
    jitted = jax.jit(step, donate_argnums=0)
    tables = [jnp.full((rows, COLUMNS), 0.5) for _ in range(count)]

    def prepare(batch: np.ndarray) -> Callable[[], None]:
        ids = jnp.asarray(batch[0]).block_until_ready()

        def run() -> None:
            tables[:], result = jitted(tables, ids)
            jax.block_until_ready(result)

        return run

    return prepare
