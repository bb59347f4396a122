"""Lookahead: slow weights that follow an optimizer's weights every few steps."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradtx.base.aliases import OptState, Scalar, TransformationLike
from gradtx.base.paths import Leaves, quote
from gradtx.combinators.wrapper import Wrapper, restarted_if
from gradtx.core.foreign import as_member
from gradtx.engine import matching
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Entry, Layout, Role
from gradtx.engine.slow_weights import SLOW
from gradtx.rule.fields import checked, momentum_rate, whole_number
from gradtx.rule.slots import Slot
from gradtx.storage.codec import Codec

_SLOW = Codec(SLOW, Slot(jnp.asarray))


class lookahead(Wrapper):
    """Lookahead: every few steps, pulls the weights back toward a slowly moving copy.

    It smooths the path of a noisy optimizer, at the cost of one more copy of the parameters.
    ``fast_optimizer`` updates the fast weights in every step. After every ``sync_period`` steps:

        slow += slow_step_size * (fast - slow)
        fast = slow

    ``update`` needs ``params``. In a chain, only ``params_ema`` may follow this wrapper.

    The parameters may be ``LookaheadParams``, as optax requires, and the gradients are then those
    of ``params.fast``. Or they may be a plain pytree, as ``train_step`` requires, and the slow
    weights are then in the state: ``gradtx.tree.get(state, "slow")``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Zhang et al., 2019, https://arxiv.org/abs/1907.08610

    Args:
        fast_optimizer: The optimizer of the fast weights.
        sync_period: The number of steps between two updates of the slow weights.
        slow_step_size: The fraction of the way that the slow weights move toward the fast weights,
            in [0, 1].
        reset_state: Whether to reset the state of ``fast_optimizer`` after each synchronization.
            As in optax, that restarts the noise of ``add_noise`` too.

    Examples:
        Each step adds 1 to the weight, and every third step gives up half of the progress.

        >>> import gradtx
        >>> tx, w = gradtx.lookahead(gradtx.sgd(1.0), sync_period=3, slow_step_size=0.5), 0.0
        >>> state = tx.init(w)
        >>> for _ in range(3):
        ...     update, state = tx.update(-1.0, state, w)
        ...     w = gradtx.apply_updates(w, update)
        ...     print(w, gradtx.tree.get(state, "slow"))
        1.0 0.0
        2.0 0.0
        1.5 1.5
    """

    fast_optimizer: TransformationLike = checked(as_member)
    sync_period: int = whole_number(at_least=1)
    slow_step_size: Scalar = momentum_rate()
    reset_state: bool = False

    inner_field = "fast_optimizer"
    inner_state_keys = ("fast_state",)
    comes_last = keeps_slow_weights = True
    why_dense = "lookahead moves every row at once"

    def layout(self) -> Layout:
        return {"steps_since_sync": Entry(Role.SHARED), SLOW: Entry(Role.SLOT, _SLOW)}

    def check_stage_state(self, state: OptState) -> None:
        matching.check_keys(state, ("fast_state", "steps_since_sync", SLOW), "'lookahead'")

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        return {
            "fast_state": super().init_stage(flow),
            SLOW: flow.reference.rebuild({x.path: _SLOW.create(x.param)[SLOW] for x in flow}),
            "steps_since_sync": jnp.zeros((), jnp.int32),
        }

    def update_stage(self, flow: Flow, state: Mapping[str, Any]) -> dict[str, Any]:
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
            if not flow.has_slow_params:  # After a sync the two differ only by the user's edits.
                start = weights[leaf.path].astype(old.dtype)
                old = jnp.where(state["steps_since_sync"] == 0, start, old)
            gap = jnp.where(due, weights[leaf.path] + leaf.values - old, 0)
            slow[leaf.path] = leaf.write(old, old + self.slow_step_size * gap)
            leaf.values = leaf.values - (1 - self.slow_step_size) * gap
        if self.reset_state:
            fast_state = restarted_if(due, self.pipeline, flow, fast_state)
        return {
            "fast_state": fast_state,
            SLOW: stored.rebuild(slow),
            "steps_since_sync": jnp.where(due, 0, state["steps_since_sync"] + 1),
        }
