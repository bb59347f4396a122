"""An optimizer for only some of the leaves."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp

from gradtx.aliases import Selector
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import checked, selector
from gradtx.core.spec.idle import Idle
from gradtx.core.tree.flow import Flow
from gradtx.paths import Path


class masked(Wrapper):
    """Applies ``inner`` to the leaves that the selector ``mask`` picks.

    It does not freeze the others. Their gradients pass through as they are, so if ``inner`` is the
    whole optimizer they are added to the weights, with a warning. To freeze leaves, use
    ``selective_transform``.

    With ``mask_compatible_extra_args``, extra arguments that are shaped like the gradients reach
    ``inner`` with only its own leaves.

    >>> import gradtx
    >>> tx, grads = masked(gradtx.scale(0.5), "a"), {"a": 2.0, "b": 2.0}
    >>> print(*tx.update(grads, tx.init(grads))[0].values())
    1.0 2.0
    """

    inner: Any = checked(as_transform)
    mask: Selector = selector()
    _: KW_ONLY
    mask_compatible_extra_args: bool = False

    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = needs_state = False
    lets_the_rest_pass = True

    def inner_flow(self, flow: Flow) -> Flow:
        part = flow.part(flow.select(self.mask, "masked: mask"))
        if self.mask_compatible_extra_args:
            return dataclasses.replace(part, extra_args=part.own_extra_args())
        return part


class selective_transform(Wrapper):
    """Trains with ``optimizer`` all but the leaves that the selector ``freeze_mask`` picks.

    Those get zero updates, have no slots, and are left out of the optimizer's norms.

    >>> import gradtx
    >>> tx = selective_transform(gradtx.adamw(0.5), freeze_mask="encoder")
    >>> params = {"encoder": 1.0, "head": 1.0}
    >>> print(tx.update(params, tx.init(params), params)[0]["encoder"])
    0.0
    """

    optimizer: Any = checked(as_transform)
    _: KW_ONLY
    freeze_mask: Selector = selector()

    inner_field = "optimizer"
    reads_gradients = reads_updates = needs_state = False
    freezes = True

    def frozen_by(self, flow: Flow) -> set[Path]:
        return (
            flow.select(self.freeze_mask, "selective_transform: freeze_mask") & flow.leaves.keys()
        )

    def inner_flow(self, flow: Flow) -> Flow:
        return flow.only(flow.leaves.keys() - self.frozen_by(flow))

    def update_stage(self, flow: Flow, state: Any) -> Any:
        trained = self.inner_flow(flow)
        for leaf in flow:
            if leaf.path in trained.leaves:
                continue
            if flow.is_final and flow.kernels:  # Only apply_gradients sees this update.
                leaf.update = None
            else:
                leaf.resolve()
                leaf.values = jnp.zeros_like(leaf.values, leaf.dtype)
        return self.pipeline.update(trained, state)
