"""Running a transformation of optax's own inside a mask or a partition of ``gradtx.optax``."""

from collections.abc import Iterator

import jax

from gradtx.base.aliases import OptState, PyTree
from gradtx.base.paths import Path, path_of
from gradtx.core.foreign import Foreign
from gradtx.engine.flow import Flow
from gradtx.interop.frameworks import is_masked


class ForeignMember(Foreign):
    """Takes a state in which one ``MaskedNode`` hides a whole subtree, as a prefix mask leaves it.

    gradtx hands the transformation one for each leaf.
    """

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        if not has_masked_node(state):
            return super().update_stage(flow, state)
        subtrees = dict(_subtrees(flow.reference.tree, ()))

        def expanded(keys: jax.tree_util.KeyPath, node: object) -> object:
            if not is_masked(node):
                return node
            path = path_of(keys)
            at = next(path[n:] for n in range(len(path) + 1) if path[n:] in subtrees)
            is_its_own_mask = any(x[: len(at)] == at for x in flow.leaves)
            return node if is_its_own_mask else jax.tree.map(lambda _: node, subtrees[at])

        return super().update_stage(
            flow, jax.tree.map_with_path(expanded, state, is_leaf=is_masked)
        )


def has_masked_node(tree: PyTree) -> bool:
    return any(map(is_masked, jax.tree.leaves(tree, is_masked)))


def _subtrees(tree: PyTree, at: Path) -> Iterator[tuple[Path, PyTree]]:
    yield at, tree
    for keys, child in jax.tree.leaves_with_path(tree, lambda x: x is not tree):
        if keys:
            yield from _subtrees(child, (*at, *path_of(keys)))
