"""Adding a step to the leaves' catch-up histories."""

from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backends.groups import in_groups, over_group
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Path
from gradtx.catch_up.history import HistoryLayout, LeafIdentity, StageRecord, record_step
from gradtx.engine.flow import Leaf
from gradtx.engine.reuse import is_safe_to_cache, jit_if_safe

_MAX_STACKED_SIZE = 2**14  # A history with more elements gets a kernel of its own.


def recorded(
    history_layout: HistoryLayout,
    leaves: Sequence[Leaf],
    histories: Mapping[Path, Array],
    counts: Array,
) -> dict[Path, Array]:
    """Returns the new histories of leaves that have been through every stage.

    Args:
        history_layout: What each row of a history holds.
        leaves: The leaves that took a sparse step.
        histories: The histories before the step.
        counts: For each leaf, the number of sparse steps before this one.
    """
    by_type: dict[Hashable, list[int]] = {}
    for n, leaf in enumerate(leaves):
        kinds = (record.kind for record in leaf.records or ())
        by_type.setdefault(
            (jax.typeof(histories[leaf.path]), _identity_of(leaf), *kinds), []
        ).append(n)
    new: dict[Path, Array] = {}
    for members in by_type.values():
        own = [leaves[n] for n in members]
        olds = [jnp.asarray(histories[leaf.path]) for leaf in own]
        stepped = _advance_group(history_layout, own, olds, counts[np.array(members)])
        new |= {x.path: x.if_enabled(*pair) for x, *pair in zip(own, stepped, olds, strict=True)}
    return new


def _identity_of(leaf: Leaf) -> LeafIdentity | None:
    """Returns the leaf's path and row shape, which a user's rule may depend on.

    Returns ``None`` for gradtx's own rules, which do not, so that one kernel serves every history.
    """
    rules = tuple(record.link.rule for record in leaf.records or () if record.link)
    return None if is_safe_to_cache(rules) else LeafIdentity(leaf.path, leaf.row_shape)


def _advance_group(
    history_layout: HistoryLayout, leaves: list[Leaf], olds: list[Array], counts: Array
) -> list[Array]:
    """Advances the histories of leaves that passed through the same stages."""
    records: Sequence[StageRecord] = leaves[0].records or ()
    links = tuple(record.link for record in records)
    leaf_indices = np.array(
        [[x.leaf_index for x in leaf.records or ()] for leaf in leaves], np.uint32
    )
    advance = jit_if_safe(record_step, tuple(link.rule for link in links if link))

    def one(n: int | Array, history: Array) -> Array:
        numbers, own = [record.numbers for record in records], jnp.asarray(leaf_indices)[n]
        return advance(
            (history_layout, links, _identity_of(leaves[0])), history, counts[n], numbers, list(own)
        )

    if len(leaves) == 1 or not isinstance(counts, Tracer):
        return [one(n, history) for n, history in enumerate(olds)]
    run = over_group(one, may_stack=True, small=_MAX_STACKED_SIZE)
    groups = in_groups([np.uint32(n) for n in range(len(leaves))])
    return [x for group in groups for x in run(list(group), [olds[n] for n in group])]
