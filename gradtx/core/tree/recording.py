"""Adding a step to the leaves' histories."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.backends.groups import in_groups, over_group
from gradtx.core.leaf.history import Ledger, Likeness, Passage, advanced
from gradtx.core.tree.flow import Leaf
from gradtx.core.tree.reuse import is_plain_data, once_for_each_type
from gradtx.paths import Path

_STACKED = 2**14  # Longer histories are worth a kernel each.


def recorded(
    ledger: Ledger, leaves: Sequence[Leaf], histories: Mapping[Path, Any], counts: Array
) -> dict[Path, Array]:
    """The new histories of leaves that have been through every stage.

    Args:
        counts: Each of these leaves' sparse steps before this one.
    """
    alike: dict[Hashable, list[int]] = {}
    for n, leaf in enumerate(leaves):
        kinds = (passage.kind for passage in leaf.passages or ())
        alike.setdefault((jax.typeof(histories[leaf.path]), _likeness(leaf), *kinds), []).append(n)
    new: dict[Path, Array] = {}
    for members in alike.values():
        own = [leaves[n] for n in members]
        olds = [jnp.asarray(histories[leaf.path]) for leaf in own]
        stepped = _stepped(ledger, own, olds, counts[np.array(members)])
        new |= {x.path: x.if_enabled(*pair) for x, *pair in zip(own, stepped, olds, strict=True)}
    return new


def _likeness(leaf: Leaf) -> Likeness | None:
    """gradtx's own rules treat all leaves alike, so that one kernel serves every history."""
    rules = tuple(passage.link.rule for passage in leaf.passages or () if passage.link)
    return None if is_plain_data(rules) else Likeness(leaf.path, leaf.row_shape)


def _stepped(ledger: Ledger, leaves: list[Leaf], olds: list[Array], counts: Array) -> list[Array]:
    """For leaves that met the same stages, and so differ only in their step counts."""
    passages: Sequence[Passage] = leaves[0].passages or ()
    links = tuple(passage.link for passage in passages)
    leaf_indices = np.array(
        [[x.leaf_index for x in leaf.passages or ()] for leaf in leaves], np.uint32
    )
    advance = once_for_each_type(advanced, tuple(link.rule for link in links if link))

    def one(n: Any, history: Array) -> Array:
        numbers, own = [passage.numbers for passage in passages], jnp.asarray(leaf_indices)[n]
        return advance(
            (ledger, links, _likeness(leaves[0])), history, counts[n], numbers, list(own)
        )

    if len(leaves) == 1 or not isinstance(counts, jax.core.Tracer):
        return [one(n, history) for n, history in enumerate(olds)]
    run = over_group(one, may_stack=True, small=_STACKED)
    groups = in_groups([np.uint32(n) for n in range(len(leaves))])
    return [x for group in groups for x in run(list(group), [olds[n] for n in group])]
