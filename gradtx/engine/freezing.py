"""Keeping frozen leaves out of a chain's step, so that no stage needs to know of them."""

import dataclasses
from collections.abc import Collection

import jax.numpy as jnp

from gradtx.base.paths import Path
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.leaf_step import Goal


def set_aside(flow: Flow, paths: Collection[Path]) -> tuple[Flow, list[Leaf]]:
    """Takes these leaves' gradients away. Returns the flow for the stages, and the old leaves."""
    frozen = [dataclasses.replace(leaf) for leaf in flow if leaf.path in paths]
    for leaf in (flow.leaves[x.path] for x in frozen):
        leaf.update, leaf.pending = None, None
    return dataclasses.replace(flow, frozen=flow.frozen.union(x.path for x in frozen)), frozen


def put_back(flow: Flow, frozen: list[Leaf]) -> None:
    """Gives the leaves from ``set_aside`` a zero update."""
    for leaf in frozen:
        if flow.goal is Goal.PARAM:  # Nothing needs to be added.
            leaf.update = None
        elif leaf.is_sparse:
            leaf.resolve()
            leaf.values = jnp.zeros_like(leaf.values, leaf.dtype)
        else:  # The gradient may have an axis for the examples.
            is_batched = flow.per_example and leaf.param is not None
            leaf.values = jnp.zeros_like(leaf.param if is_batched else leaf.update, leaf.dtype)
        flow.leaves[leaf.path].update, flow.leaves[leaf.path].stepped = leaf.update, None
