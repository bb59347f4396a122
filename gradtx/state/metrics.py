"""Numbers to log."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import containers
from gradtx.aliases import PyTree, Selector
from gradtx.combinators.guard import apply_if_finite
from gradtx.combinators.precision import dynamic_loss_scale
from gradtx.core.foreign import owner_of
from gradtx.core.transformation import pipeline_of
from gradtx.core.tree import nested
from gradtx.core.tree.flow import Flow
from gradtx.paths import join
from gradtx.selectors import freeze_selector, select
from gradtx.state.hyperparams import hyperparams
from gradtx.transforms.clipping import global_norm


def metrics(
    tx: Any,
    state: Any,
    grads: PyTree = None,
    updates: PyTree = None,
    *,
    groups: Mapping[str, Selector] | bool = False,
) -> dict[str, Array]:
    """A flat dict of scalars for any logger. It works inside ``jit``.

    Pass the state that ``update`` was given, so that the numbers belong to one step.

    Args:
        groups: ``{name: selector}``, to get ``grad_norm/<name>`` and ``update_norm/<name>`` too.
            With ``True``, each leaf is a group, named by its path.

    Returns:
        ``learning_rate``, under each name that ``hyperparams`` has for one. ``steps_skipped``, so
        far, and ``loss_scale`` if there is one. With ``grads``: ``grad_norm``, free of that scale,
        ``rows_touched`` over all the sparse leaves, and ``rows_touched/<path>`` for each. With
        ``updates``: ``update_norm``.

    >>> import gradtx
    >>> tx, grads = gradtx.sgd(0.5), gradtx.SparseRows([7, 7], [1.0, 2.0], 9)
    >>> {name: x.item() for name, x in metrics(tx, tx.init(jnp.zeros(9)), grads).items()}
    {'learning_rate': 0.5, 'steps_skipped': 0, 'grad_norm': 3.0, 'rows_touched': 1}
    """
    transform, zero = owner_of(tx, state, "metrics"), jnp.zeros((), jnp.int32)
    found = {k: x for k, x in hyperparams(tx, state).items() if k.endswith("learning_rate")}
    found["steps_skipped"] = zero
    for stage, own in pipeline_of(transform).walk_with_state(state):
        if isinstance(stage, apply_if_finite | dynamic_loss_scale):
            found["steps_skipped"] += nested.get(own, ("total_notfinite",))
        if isinstance(stage, dynamic_loss_scale):
            found["loss_scale"] = own["scale"]
    if grads is not None:
        for name, norm in _norms("grad_norm", grads, groups).items():
            found[name] = norm / jnp.asarray(found.get("loss_scale", 1), norm.dtype)
        tables = (leaf for leaf in Flow.of_grads(grads, None, {}) if leaf.is_sparse)
        counts = {x.path: jnp.sum(x.update.indices >= 0, dtype=jnp.int32) for x in tables}
        found["rows_touched"] = sum(counts.values(), zero)
        found.update({f"rows_touched/{join(path)}": x for path, x in counts.items() if path})
    if updates is not None:
        found |= _norms("update_norm", updates, groups)
    return found


def _norms(name: str, tree: PyTree, groups: Any) -> dict[str, Array]:
    if not isinstance(groups := containers.plain(groups), bool | Mapping):
        raise TypeError(f"metrics: groups must be True or {{name: selector}}, got {groups!r}.")
    flow, parts = Flow.of_grads(tree, None, {}, coalesce=False), {}
    if groups is True:
        parts = {join(leaf.path): {leaf.path} for leaf in flow if leaf.path}
    for group, selector in groups.items() if isinstance(groups, Mapping) else ():
        what = f"metrics: groups[{group!r}]"
        parts[group] = select(freeze_selector(selector, what), flow.reference, what)
    norms = {name: global_norm(tree)}
    for group, paths in parts.items():
        norms[f"{name}/{group}"] = global_norm([leaf.update for leaf in flow.only(paths)])
    return norms
