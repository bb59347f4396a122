"""Skipping steps whose gradients are not finite."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.aliases import PyTree
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import checked, whole_number
from gradtx.core.spec.slots import incremented
from gradtx.core.tree.flow import Flow
from gradtx.transforms.clipping import global_norm


class ApplyIfFiniteState(NamedTuple):
    """The state of ``apply_if_finite``, with optax's field names."""

    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: Any


class apply_if_finite(Wrapper):
    """Skips and counts each step whose gradients hold a NaN or an infinity.

    A skipped step has zero updates, and leaves the state of ``inner`` as it was. As in optax, after
    more than ``max_consecutive_errors`` in a row it gives up and lets them through, so that a run
    that has diverged shows it.

    >>> import gradtx
    >>> tx = apply_if_finite(gradtx.adam(0.1), 5)
    >>> update, state = tx.update(jnp.inf, tx.init(1.0))
    >>> print(update, state.total_notfinite)
    0.0 1
    """

    inner: Any = checked(as_transform)
    max_consecutive_errors: int = whole_number(at_least=0)

    _keeps_bare_state = True
    state_type = ApplyIfFiniteState
    inner_at = ("inner_state",)
    reads_updates = False

    def init_stage(self, flow: Flow) -> ApplyIfFiniteState:
        in_a_row, total = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return ApplyIfFiniteState(in_a_row, jnp.ones((), bool), total, super().init_stage(flow))

    def update_stage(self, flow: Flow, state: ApplyIfFiniteState) -> ApplyIfFiniteState:
        finite = all_finite(leaf.values for leaf in flow)
        in_a_row = jnp.where(finite, 0, incremented(state.notfinite_count))
        due = finite | (in_a_row > min(self.max_consecutive_errors, 2**31 - 1))
        inner_state, _ = update_if(due, self.pipeline, flow, state.inner_state)
        total = incremented(state.total_notfinite, ~finite)
        return ApplyIfFiniteState(in_a_row, finite, total, inner_state)


def all_finite(arrays: Iterable[Array]) -> Array:
    return jnp.all(jnp.array([True, *(jnp.all(jnp.isfinite(x)) for x in arrays)]))


def skip_not_finite(updates: PyTree, gradient_step: Any, params: PyTree) -> tuple[Array, Any]:
    """A ``should_skip_update_fn`` for ``MultiSteps`` that skips a batch with a NaN or infinity."""
    counts = (jnp.sum(~jnp.isfinite(x), dtype=jnp.int32) for x in jax.tree.leaves(updates))
    count = sum(counts, jnp.zeros((), jnp.int32))
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


def skip_large_updates(
    updates: PyTree, gradient_step: Any, params: PyTree, max_squared_norm: Any
) -> tuple[Array, Any]:
    """Like ``skip_not_finite``, for a batch whose squared norm is not below the bound.

    Give the bound with ``functools.partial``.
    """
    squared = global_norm(updates) ** 2
    skip = ~(squared < max_squared_norm)
    return skip, {"should_skip": skip, "norm_squared": squared}
