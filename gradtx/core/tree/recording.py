"""Adding a step to the leaves' catch-up histories."""

from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.backends.groups import in_groups, over_group
from gradtx.core.leaf.history import Ledger, Likeness, Passage, advanced
from gradtx.core.tree.flow import Leaf
from gradtx.core.tree.reuse import is_safe_to_cache, jit_if_safe
from gradtx.paths import Path

_MAX_STACKED_SIZE = 2**14  # A history with more elements gets a kernel of its own.


def recorded(
    ledger: Ledger, leaves: Sequence[Leaf], histories: Mapping[Path, Array], counts: Array
) -> dict[Path, Array]:
    """Returns the new histories of leaves that have been through every stage.

    Args:
        ledger: What each row of a history holds.
        leaves: The leaves that took a sparse step.
        histories: The histories before the step.
        counts: For each leaf, the number of sparse steps before this one.
    """
    by_type: dict[Hashable, list[int]] = {}
    for n, leaf in enumerate(leaves):
        kinds = (passage.kind for passage in leaf.passages or ())
        by_type.setdefault((jax.typeof(histories[leaf.path]), _likeness(leaf), *kinds), []).append(
            n
        )
    new: dict[Path, Array] = {}
    for members in by_type.values():
        own = [leaves[n] for n in members]
        olds = [jnp.asarray(histories[leaf.path]) for leaf in own]
        stepped = _advance_group(ledger, own, olds, counts[np.array(members)])
        new |= {x.path: x.if_enabled(*pair) for x, *pair in zip(own, stepped, olds, strict=True)}
    return new


def _likeness(leaf: Leaf) -> Likeness | None:
    """Returns the leaf's path and row shape, which a user's rule may depend on.

    Returns ``None`` for gradtx's own rules, which do not, so that one kernel serves every history.
    """
    rules = tuple(passage.link.rule for passage in leaf.passages or () if passage.link)
    return None if is_safe_to_cache(rules) else Likeness(leaf.path, leaf.row_shape)


def _advance_group(
    ledger: Ledger, leaves: list[Leaf], olds: list[Array], counts: Array
) -> list[Array]:
    """Advances the histories of leaves that passed through the same stages."""
    passages: Sequence[Passage] = leaves[0].passages or ()
    links = tuple(passage.link for passage in passages)
    leaf_indices = np.array(
        [[x.leaf_index for x in leaf.passages or ()] for leaf in leaves], np.uint32
    )
    advance = jit_if_safe(advanced, tuple(link.rule for link in links if link))

    def one(n: int | Array, history: Array) -> Array:
        numbers, own = [passage.numbers for passage in passages], jnp.asarray(leaf_indices)[n]
        return advance(
            (ledger, links, _likeness(leaves[0])), history, counts[n], numbers, list(own)
        )

    if len(leaves) == 1 or not isinstance(counts, jax.core.Tracer):
        return [one(n, history) for n, history in enumerate(olds)]
    run = over_group(one, may_stack=True, small=_MAX_STACKED_SIZE)
    groups = in_groups([np.uint32(n) for n in range(len(leaves))])
    return [x for group in groups for x in run(list(group), [olds[n] for n in group])]
