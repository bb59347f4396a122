"""Keeping frozen leaves out of a chain's step, and refusing ``masked`` as a way to freeze."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp

from gradtx.base.paths import quote_all
from gradtx.engine.flow import Flow, Pending
from gradtx.engine.stage import Stages


@contextlib.contextmanager
def without_frozen_leaves(stages: Stages, flow: Flow) -> Iterator[Flow]:
    """Gives the frozen leaves no gradient while the stages run, and a zero update afterward."""
    paths = stages.frozen_leaves(flow)
    frozen = [dataclasses.replace(leaf) for leaf in flow if leaf.path in paths]
    for leaf in (flow.leaves[x.path] for x in frozen):
        leaf.update, leaf.pending = None, Pending()
    yield dataclasses.replace(flow, frozen=flow.frozen.union(x.path for x in frozen))
    for leaf in frozen:
        if flow.is_final and flow.kernels:  # Only apply_gradients reads it, and skips None.
            leaf.update = None
        elif leaf.is_sparse:
            leaf.resolve()
            leaf.values = jnp.zeros_like(leaf.values, leaf.dtype)
        else:  # The gradient may have an axis for the examples.
            is_batched = flow.per_example and leaf.param is not None
            leaf.values = jnp.zeros_like(leaf.param if is_batched else leaf.update, leaf.dtype)
        flow.leaves[leaf.path].update, flow.leaves[leaf.path].stepped = leaf.update, None


def check_no_raw_gradients(stages: Stages, flow: Flow) -> None:
    """Raises an error if ``masked`` lets gradients through that no optimizer turns into a step."""
    masks = (
        x for each in stages.walk() if each.passes_other_leaves for x in each.inners().values()
    )
    if not any(stage.applies_a_rate for inner in masks for stage in inner.walk()):
        return
    raw = {leaf.path for leaf in flow} - stages.frozen_leaves(flow)
    for stage, own in stages.in_order(flow):
        if not stage.inners() and (stage.applies_a_rate or stage.may_apply_a_rate):
            raw -= stage.acts_on(own).leaves.keys()
    if raw:
        raise ValueError(
            f"masked leaves out {quote_all(sorted(raw), 3)}, and no other optimizer takes them. "
            "Their raw gradients would be added to the weights.\n"
            "  To freeze them, use selective_transform(optimizer, freeze_mask=...). To train them, "
            "use partition. Inside optax.chain, wrap this stage in gradtx.as_optax."
        )
