"""``metrics``: the scalars to log at each step."""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import OptState, Selector, TransformationLike, Updates
from gradtx.base.paths import Path, join
from gradtx.base.selectors import freeze_selector, select
from gradtx.combinators.guard import apply_if_finite
from gradtx.combinators.precision import dynamic_loss_scale
from gradtx.core.foreign import checked_transform
from gradtx.core.transformation import pipeline_of
from gradtx.engine import nested
from gradtx.engine.flow import Flow
from gradtx.interop import containers
from gradtx.state.hyperparams import hyperparams
from gradtx.transforms.clipping import global_norm


def metrics(
    tx: TransformationLike,
    state: OptState,
    grads: Updates = None,
    updates: Updates = None,
    *,
    groups: Mapping[str, Selector] | bool = False,
) -> dict[str, Array]:
    """Collects the learning rate, the gradient norm and other scalars for a logger.

    It works inside ``jit``.

    Args:
        tx: The optimizer.
        state: The state that was passed to ``update``, and not the one that it returned, so that
            all the numbers describe the same step.
        grads: The step's gradients, which may hold ``SparseRows``.
        updates: The updates that ``update`` returned.
        groups: A dict ``{name: selector}`` of groups of leaves whose norms to report too. A
            selector is a glob such as ``"encoder/*"``, a list of globs, a pytree of booleans, or a
            function that returns one. With ``True``, each leaf is a group, named by its path.

    Returns:
        A flat dict of scalars with these keys.

        - ``learning_rate``, or each name in ``gradtx.hyperparams`` that ends with it.
        - ``steps_skipped``: the number of steps so far in which ``apply_if_finite`` or
          ``dynamic_loss_scale`` found a NaN or an infinity in the gradients.
        - ``loss_scale``, under ``dynamic_loss_scale``.
        - With ``grads``: ``grad_norm`` and ``grad_norm/<group>``, divided by the loss scale, and
          ``rows_touched`` and ``rows_touched/<path>``, the distinct rows in the ``SparseRows``.
          Frozen leaves do not count in ``grad_norm``.
        - With ``updates``: ``update_norm`` and ``update_norm/<group>``.

    Examples:
        Row 7 appears twice, so its gradient is 1 + 2.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.sgd(0.5), gradtx.SparseRows([7, 7], [1.0, 2.0], 9)
        >>> logged = gradtx.metrics(tx, tx.init(jnp.zeros(9)), grads)
        >>> {name: value.item() for name, value in logged.items()}
        {'learning_rate': 0.5, 'steps_skipped': 0, 'grad_norm': 3.0, 'rows_touched': 1}
    """
    transform, zero = checked_transform(tx, state, "metrics"), jnp.zeros((), jnp.int32)
    found = {k: x for k, x in hyperparams(tx, state).items() if k.endswith("learning_rate")}
    found["steps_skipped"] = zero
    for stage, stage_state in pipeline_of(transform).walk_with_state(state):
        if isinstance(stage, apply_if_finite | dynamic_loss_scale):
            found["steps_skipped"] += nested.get(stage_state, ("total_notfinite",))
        if isinstance(stage, dynamic_loss_scale):
            found["loss_scale"] = stage_state["scale"]
    if grads is not None:
        frozen = pipeline_of(transform).frozen_leaves(flow := Flow.of_grads(grads))
        for name, norm in _norms("grad_norm", grads, groups, frozen).items():
            found[name] = norm / jnp.asarray(found.get("loss_scale", 1), norm.dtype)
        ids = {leaf.path: leaf.update.coalesce().indices for leaf in flow if leaf.is_sparse}
        counts = {path: jnp.sum(x >= 0, dtype=jnp.int32) for path, x in ids.items()}
        found["rows_touched"] = sum(counts.values(), zero)
        found.update({f"rows_touched/{join(path)}": x for path, x in counts.items() if path})
    if updates is not None:
        found |= _norms("update_norm", updates, groups, set())
    return found


def _norms(
    name: str, tree: Updates, groups: Mapping[str, Selector] | bool, frozen: set[Path]
) -> dict[str, Array]:
    if not isinstance(groups := containers.plain(groups), bool | Mapping):
        raise TypeError(f"metrics: groups must be True or {{name: selector}}, got {groups!r}.")
    flow, parts = Flow.of_grads(tree), {}
    if groups is True:
        parts = {join(leaf.path): {leaf.path} for leaf in flow if leaf.path}
    for group, selector in groups.items() if isinstance(groups, Mapping) else ():
        what = f"metrics: groups[{group!r}]"
        parts[group] = select(freeze_selector(selector, what), flow.reference, what)
    norms = {name: global_norm([leaf.update for leaf in flow if leaf.path not in frozen])}
    for group, paths in parts.items():
        norms[f"{name}/{group}"] = global_norm([leaf.update for leaf in flow.only(paths)])
    return norms
