"""One step of a whole optimizer, from the user's trees to a ``Flow`` and back."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from gradtx.backends.xla import Xla
from gradtx.base import meshes
from gradtx.base.aliases import OptState, Params, PyTree, Updates
from gradtx.base.paths import quote_all
from gradtx.core.apply_updates import add
from gradtx.engine import placement, slow_weights
from gradtx.engine.counters import written_last
from gradtx.engine.flow import Flow
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep, Paths
from gradtx.engine.order import check_privacy_comes_first
from gradtx.engine.pipeline import Pipeline
from gradtx.sparse.rows import is_rows
from gradtx.storage.weights import leaf_seed


def update_function(
    pipeline: Pipeline, trees: tuple[Updates, OptState, Params], **options: Any
) -> Callable[..., tuple[Updates, OptState]]:
    """Returns ``update(grads, state, params, extra_args)``, for arguments like ``trees``.

    It is ``take_step``, inside whatever ``LookaheadParams`` and a mesh's Explicit axes need.
    """
    is_slow = pipeline.has("keeps_slow_weights") and slow_weights.are_in_params(pipeline, trees[2])
    options |= {"backend": Xla(), "goal": Goal.UPDATE, "has_slow_params": is_slow}
    step = functools.partial(take_step, pipeline, **options)
    if meshes.explicit_mesh(trees):
        step = functools.partial(placement.sharded_update, step)
    return functools.partial(slow_weights.update_fast_and_slow, step, pipeline) if is_slow else step


def take_step(
    pipeline: Pipeline,
    grads: Updates,
    state: OptState,
    params: Params,
    extra_args: dict[str, Any],
    *,
    is_whole: bool = True,
    **flow_fields: Any,
) -> tuple[PyTree, OptState]:
    """Returns the updates, or for ``Goal.PARAM`` the new parameters, and the next state.

    ``is_whole`` is false where another library's stages may go on with the updates.
    """
    # The engine casts inputs and outputs itself, so rules may mix dtypes in strict mode.
    with jax.numpy_dtype_promotion("standard"):
        per_example = pipeline.has("takes_examples")
        flow = Flow.of_grads(grads, params, per_example, extra_args=extra_args, **flow_fields)
        # Summing repeated ids is a step with no rules. Owners sum what they get in any case.
        if any(leaf.is_sparse for leaf in flow) and not flow.backend.postpones(LeafStep()):
            flow.only({leaf.path for leaf in flow if not leaf.owners}).resolve()
        if is_whole and pipeline.has("passes_other_leaves"):
            _check_no_raw_gradients(pipeline, flow)
        if per_example:
            check_privacy_comes_first(pipeline.walk())
        before = state
        # As in optax, an optimizer that needs no state accepts any empty state.
        if jax.tree.leaves(state) or pipeline.has("needs_state"):
            state = pipeline.update(flow, state)
        else:
            pipeline.update(flow, pipeline.init(flow))
        flow.check_reduced()
        if flow.densified:
            pipeline.on_densified(flow.densified, flow.grads)
        if flow.goal is Goal.UPDATE:
            return flow.updates(), state
        new = _new_params(flow), state
        has_rows = any(map(is_rows, flow.grads.values()))
        return written_last(pipeline, (params, before), new) if has_rows else new


def _new_params(flow: Flow) -> Params:
    new = dict(old := flow.reference)
    for path, leaf in flow.leaves.items():
        leaf.settle()
        if leaf.owners and leaf.is_sparse and leaf.stepped is None:
            step = LeafStep(goal=Goal.PARAM, paths=Paths([path]), owners=leaf.owners)
            arrays = LeafArrays(
                leaf.update, {}, old[path], seed=leaf_seed(flow.seed, old[path], path)
            )
            leaf.stepped = flow.backend.run(step, [arrays])[0].param
        if leaf.stepped is not None:
            new[path] = leaf.stepped
        elif leaf.update is not None:
            new[path] = add(old[path], leaf.update, path, flow.seed)
    return old.rebuild(new)


def _check_no_raw_gradients(stages: Pipeline, flow: Flow) -> None:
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
