"""``Routed``: the back end that runs a split table's step on the devices that own its rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.backends.xla import Xla, jit_if_reusable, run_directly
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep, split_by_row
from gradtx.sparse import split_table
from gradtx.sparse.exchange import Request, exchange
from gradtx.sparse.rows import (
    SparseRows,
    coalesced_rows,
    is_coalesced,
    leading_sizes,
    num_rows_of,
    row_count,
    row_shape,
)
from gradtx.storage.weights import add_update

_Leaf = LeafArrays[Array]


class Routed(Xla):
    """Sends only the gradient's rows. The weights and slots never leave their device."""

    def run(self, step: LeafStep, leaves: list[_Leaf]) -> list[_Leaf]:
        if not (step.owners and isinstance(leaves[0].update, SparseRows)):
            return super().run(step, leaves)
        return [_run_one(step.only([n]), leaf) for n, leaf in enumerate(leaves)]


def _run_one(step: LeafStep, leaf: _Leaf) -> _Leaf:
    owners: Any = step.owners
    rows = leaf.update
    covers = len(rows.indices) >= row_count(rows.num_rows)
    has_owners = owners.can_serve(leading_sizes(rows.num_rows), rows.indices)
    if has_owners and not covers and _has_only_rows(step, leaf):
        return jit_if_reusable(_at_owners, step.all_rules)(step, leaf)
    if covers and not is_coalesced(rows):  # The step is then a pass over each shard.
        leaf = leaf._replace(update=split_table.coalesced(owners, rows))
    return Xla().run(step, [leaf])[0]


def _has_only_rows(step: LeafStep, leaf: _Leaf) -> bool:
    """Returns whether no slot is shared by several rows, and so by several owners."""
    sizes = leading_sizes(leaf.update.num_rows)
    return all(
        step.has_rows(stage, key) and split_by_row(key, x, leaf.update).shape[: len(sizes)] == sizes
        for stage, arrays in leaf.slots.items()
        for key, x in arrays.items()
    )


def _at_owners(step: LeafStep, leaf: _Leaf) -> _Leaf:
    owners: Any = step.owners
    rows = leaf.update
    sizes, row, dtype = leading_sizes(rows.num_rows), row_shape(rows), rows.dtype
    applies = step.goal is Goal.PARAM and leaf.param is not None and leaf.rounded is None

    def serve(request: Request, shards: _Leaf, shared: Any) -> tuple[_Leaf, Any]:
        step, history, seed = shared
        values, drift = request.values or (jnp.zeros((len(request.ids), *row), dtype), None)
        grad = coalesced_rows(request.ids, values, num_rows_of(request.sizes, len(sizes)))
        own = shards._replace(update=grad, drift=drift, history=history)
        new = run_directly(step, own, request.table_ids)
        shards = shards._replace(slots={**shards.slots, **new.slots})
        if applies:
            param = add_update(shards.param, new.update, seed, request.table_ids)
            return shards._replace(param=param), None
        return shards, (new.update.values, new.drift)

    tables = LeafArrays(None, dict(leaf.slots), leaf.param, rounded=leaf.rounded)
    values = None if step.goal is Goal.READ else (rows.values, leaf.drift)
    reply = exchange(
        owners, sizes, serve, rows.indices, values, tables, (step, leaf.history, leaf.seed)
    )
    if applies:
        return LeafArrays(None, reply.tables.slots, reply.tables.param)
    update = coalesced_rows(reply.ids, reply.rows[0], rows.num_rows)
    return LeafArrays(update, reply.tables.slots, drift=reply.rows[1])
