"""Lookahead."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradtx.aliases import Scalar
from gradtx.combinators.wrapper import Wrapper, restarted_if
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.codec import Codec
from gradtx.core.spec.fields import checked, momentum_rate, whole_number
from gradtx.core.spec.slots import Slot
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Entry, Layout, Role
from gradtx.core.tree.slow_weights import SLOW
from gradtx.paths import Leaves, quote

_SLOW = Codec(SLOW, Slot(jnp.asarray))


class lookahead(Wrapper):
    """Lookahead (Zhang et al., 2019): slow weights that follow the optimizer's every few steps.

    Every ``sync_period`` steps, ``slow += slow_step_size * (fast - slow)`` and ``fast = slow``.
    It needs ``params`` and dense gradients, and goes last in a chain.

    The parameters may be ``LookaheadParams``, as in optax. The gradients are then those of
    ``params.fast``. Or they are plain, as ``train_step`` needs, and the slow weights are in the
    state: ``gradtx.tree.get(state, "slow")``.

    Args:
        fast_optimizer: The optimizer of the fast weights.
        sync_period: The number of its steps between two moves of the slow weights.
        slow_step_size: How far those move, in [0, 1].
        reset_state: Whether the optimizer starts afresh after each move.

    >>> import gradtx
    >>> tx, weight = lookahead(gradtx.sgd(1.0), 2, 0.5), 0.0
    >>> state = tx.init(weight)
    >>> for _ in range(2):
    ...     weight, state = gradtx.apply_gradients(tx, weight, -3.0, state)
    >>> print(weight)
    3.0
    """

    fast_optimizer: Any = checked(as_transform)
    sync_period: int = whole_number(at_least=1)
    slow_step_size: Scalar = momentum_rate()
    reset_state: bool = False

    inner_field = "fast_optimizer"
    inner_at = ("fast_state",)
    comes_last = keeps_slow_weights = True

    def layout(self) -> Layout:
        return {"steps_since_sync": Entry(Role.SHARED), SLOW: Entry(Role.SLOT, _SLOW)}

    def check_stage_state(self, state: Any) -> None:
        matching.check_keys(state, ("fast_state", "steps_since_sync", SLOW), "'lookahead'")

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        return {
            "fast_state": super().init_stage(flow),
            SLOW: flow.reference.rebuild({x.path: _SLOW.create(x.param)[SLOW] for x in flow}),
            "steps_since_sync": jnp.zeros((), jnp.int32),
        }

    def update_stage(self, flow: Flow, state: Mapping[str, Any]) -> dict[str, Any]:
        flow.refuse_rows("lookahead moves every row at once")
        weights = {leaf.path: leaf.weights("lookahead") for leaf in flow}
        fast_state = self.pipeline.update(flow, state["fast_state"])
        due = state["steps_since_sync"] >= self.sync_period - 1
        stored = Leaves(state[SLOW])
        slow = dict(stored)
        for leaf in flow:
            leaf.settle()
            if (old := slow.get(leaf.path)) is None:
                raise ValueError(
                    f"lookahead has no slow weights for {quote(leaf.path)}. If init got "
                    "LookaheadParams, update needs them too."
                )
            matching.check_shape(leaf.update, old.shape, f"{quote(leaf.path)}", "its slow copy")
            lead = jnp.where(due, weights[leaf.path] + leaf.values - old, 0)
            slow[leaf.path] = leaf.write(old, old + self.slow_step_size * lead)
            leaf.values = leaf.values - (1 - self.slow_step_size) * lead
        if self.reset_state:
            fast_state = restarted_if(due, self.pipeline, flow, fast_state)
        return {
            "fast_state": fast_state,
            SLOW: stored.rebuild(slow),
            "steps_since_sync": jnp.where(due, 0, state["steps_since_sync"] + 1),
        }
