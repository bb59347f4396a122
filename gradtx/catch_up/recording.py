"""Adding a step to the leaves' catch-up histories."""

from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backends.groups import in_groups, over_group
from gradtx.backends.xla import jit_if_reusable
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Path
from gradtx.catch_up.history import HistoryLayout, LeafIdentity, record_step
from gradtx.engine.flow import Leaf
from gradtx.engine.rule_step import RuleStep

_MAX_STACKED_SIZE = 2**14  # A history with more elements gets a kernel of its own.


def recorded(
    layout: HistoryLayout,
    leaves: Sequence[Leaf],
    histories: Mapping[Path, Array],
    counts: Array,
) -> dict[Path, Array]:
    """Returns the new histories of leaves that have been through every stage.

    Args:
        layout: What each row of a history holds.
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
        stepped = _advance_group(layout, own, olds, counts[np.array(members)])
        new |= {x.path: x.if_enabled(*pair) for x, *pair in zip(own, stepped, olds, strict=True)}
    return new


def _identity_of(leaf: Leaf) -> LeafIdentity | None:
    """Returns the leaf's path and row shape, which a user's rule may depend on.

    Returns ``None`` for gradtx's own rules, which do not, so that one kernel serves every history.
    """
    is_ours = all(rule.is_reusable for rule in _rules_of(leaf))
    return None if is_ours else LeafIdentity(leaf.path, leaf.row_shape)


def _rules_of(leaf: Leaf) -> list[RuleStep]:
    return [x.change for x in leaf.records or () if isinstance(x.change, RuleStep)]


def _advance_group(
    layout: HistoryLayout, leaves: list[Leaf], olds: list[Array], counts: Array
) -> list[Array]:
    """Advances the histories of leaves that passed through the same stages."""
    changes, identity = [x.change for x in leaves[0].records or ()], _identity_of(leaves[0])
    positions = np.array([[x.position for x in leaf.records or ()] for leaf in leaves], np.uint32)
    advance = jit_if_reusable(record_step, _rules_of(leaves[0]))

    def one(n: int | Array, history: Array) -> Array:
        return advance(
            layout, identity, history, counts[n], changes, list(jnp.asarray(positions)[n])
        )

    if len(leaves) == 1 or not isinstance(counts, Tracer):
        return [one(n, history) for n, history in enumerate(olds)]
    run = over_group(one, may_stack=True, small=_MAX_STACKED_SIZE, saves_launches=True)
    groups = in_groups([np.uint32(n) for n in range(len(leaves))])
    return [x for group in groups for x in run(list(group), [olds[n] for n in group])]
