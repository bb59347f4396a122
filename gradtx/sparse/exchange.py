"""Sending ids to the devices that own their rows, and the answers back, with ``all_to_all``.

Shapes are static, so each pair of devices has room for a fixed number of ids in one *round*. That
room holds evenly spread ids. Whatever does not fit waits for another round, so no id is dropped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import PyTree
from gradtx.base.meshes import MeshAxes
from gradtx.sparse import device_rows, indexing
from gradtx.sparse.duplicates import run_totals
from gradtx.sparse.indexing import PADDING, Shape, gather, set_rows, zero_padding

_ODD, _LAST = np.uint32(0x9E3779B1), np.uint32(2**32 - 1)


@dataclasses.dataclass(frozen=True)
class Owners:
    """The devices that hold a table in equal blocks of rows.

    Attributes:
        mesh: Their mesh, with every axis Auto.
        over: The mesh axes that split the table. Along any other it is replicated.
        axis: The table's axis that is split: 0, or 1 for the vocabulary of stacked tables.
    """

    mesh: AbstractMesh
    over: MeshAxes
    axis: int

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[x] for x in self.over)

    def can_serve(self, sizes: Shape, ids: Array) -> bool:
        """Returns whether ids into leading axes of these sizes each have one owner."""
        if self.axis >= len(sizes) or not indexing.is_known_greater(ids.shape[0], 0):
            return False
        is_even = sizes[self.axis] % self.count == 0
        return is_even and indexing.is_known_greater(2**31, math.prod(sizes) // self.count)

    def shard(self, sizes: Shape) -> Shape:
        return tuple(x // self.count if n == self.axis else x for n, x in enumerate(sizes))

    def capacity(self, size: int) -> int:
        """Returns how many of a device's ``size`` ids it can send to each owner in one round."""
        mean = size / self.count  # For random ids it is also the variance.
        return min(size, math.ceil(mean + 4.5 * math.sqrt(mean)) + 4)


class Request(NamedTuple):
    """What an owner is asked in one round.

    Attributes:
        ids: Coalesced ids into its shard. No id comes in more than one round.
        table_ids: The same rows' ids in the whole table.
        sizes: The shard's leading axes, which an id indexes.
        values: For each array that was sent, the sum of every device's rows with each id.
    """

    ids: Array
    table_ids: Array
    sizes: Shape
    values: PyTree


class Reply(NamedTuple):
    """The result of an exchange.

    Attributes:
        tables: The tables after the last round.
        rows: The owner's answer for each id that was sent.
        ids: The ids that were sent. If values went with them, all but one copy are now padding.
    """

    tables: PyTree
    rows: PyTree
    ids: Array


Serve: TypeAlias = Callable[[Request, PyTree, PyTree], tuple[PyTree, PyTree]]
"""``serve(request, shards, shared)`` returns the new shards, and arrays with a row for each id."""


def exchange(
    owners: Owners,
    sizes: Shape,
    serve: Serve,
    ids: Array,
    values: PyTree = None,
    tables: PyTree = None,
    shared: PyTree = None,
) -> Reply:
    """Has each id served by the device that owns its row. The mesh's axes must be Auto.

    Args:
        owners: The devices that hold the tables.
        sizes: The tables' leading axes, which an id indexes.
        serve: What an owner does in each round. It may change its shards only if it gets values.
        ids: A vector of clean ids, which may repeat.
        values: Arrays with a row for each id.
        tables: Arrays that are split among the owners.
        shared: Arrays that every owner needs whole.
    """
    count, size = owners.mesh.size, len(ids)
    rows = PartitionSpec(owners.mesh.axis_names)
    shards = PartitionSpec(*[None] * owners.axis, owners.over)
    on_each_device = jax.shard_map(
        functools.partial(_on_one_device, owners, sizes, serve),
        mesh=owners.mesh,
        in_specs=(rows, rows, shards, PartitionSpec()),
        out_specs=Reply(shards, rows, rows),  # type: ignore[arg-type]
        check_vma=False,
    )
    run = jax.custom_jvp(on_each_device)
    run.defjvp(functools.partial(jax.jvp, functools.partial(_in_one_round, owners, sizes, serve)))
    values = jax.tree.map(lambda x: device_rows.padded(x, count), values)
    tables, *answers = run(device_rows.padded(ids, count, PADDING), values, tables, shared)
    return Reply(tables, *jax.tree.map(lambda x: x[:size], answers))


def _in_one_round(
    owners: Owners,
    sizes: Shape,
    serve: Serve,
    ids: Array,
    values: PyTree,
    tables: PyTree,
    shared: PyTree,
) -> Reply:
    """Serves the whole tables at once, for derivatives. JAX cannot reverse the loop of rounds."""
    ids, values = jax.tree.map(meshes.replicated, (ids, values))
    whole = dataclasses.replace(owners, over=())
    tables, (rows, is_first) = _respond(whole, sizes, serve, shared, ids, values, tables)
    ids = jnp.where(is_first, ids, PADDING) if jax.tree.leaves(values) else ids
    return Reply(tables, jax.tree.map(functools.partial(zero_padding, ids), rows), ids)


def _on_one_device(
    owners: Owners,
    sizes: Shape,
    serve: Serve,
    ids: Array,
    values: PyTree,
    shards: PyTree,
    shared: PyTree,
) -> Reply:
    size, has_values = len(ids), bool(jax.tree.leaves(values))
    # Every replica of a shard must get the same writes.
    replicas = tuple(x for x in owners.mesh.axis_names if x not in owners.over and has_values)
    if replicas:
        ids, values = lax.all_gather((ids, values), replicas, tiled=True)
    groups = _Groups.of(ids, *_addresses(owners, sizes, ids)[:2])
    respond = functools.partial(_respond, owners, sizes, serve, shared)
    shards, (rows, is_kept) = _in_rounds(
        owners, _addresses(owners, sizes, groups.ids), groups.summed(values), respond, shards
    )
    rows, is_kept = groups.spread((rows, is_kept))
    if has_values:
        ids = jnp.where(is_kept & groups.is_first, ids, PADDING)
    answers = jax.tree.map(functools.partial(zero_padding, ids), rows), ids
    if replicas:
        start = lax.axis_index(replicas) * size
        answers = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), answers)
    return Reply(shards, *answers)


class _Addresses(NamedTuple):
    """Where some rows are.

    Attributes:
        owner: The number of the device that has each. Padding's is one after the last.
        turn: The order in which an owner serves them. It is a one-to-one hash, so that a run of
            ids from one device does not make the others wait.
        local: Each row's id in its shard, or padding.
    """

    owner: Array
    turn: Array
    local: Array


def _addresses(owners: Owners, sizes: Shape, ids: Array) -> _Addresses:
    shard, positions = owners.shard(sizes), indexing.unravel_ids(ids, sizes)
    owner, positions[owners.axis] = jnp.divmod(positions[owners.axis], shard[owners.axis])
    local = jnp.where(ids == PADDING, PADDING, indexing.ravel_ids(positions, shard))
    owner = jnp.where(ids == PADDING, owners.count, owner).astype(jnp.int32)
    return _Addresses(owner, local.astype(jnp.uint32) * _ODD, local)


def _in_rounds(
    owners: Owners,
    addresses: _Addresses,
    values: PyTree,
    respond: Callable[[Array, PyTree, PyTree], tuple[PyTree, PyTree]],
    shards: PyTree,
) -> tuple[PyTree, PyTree]:
    """Sends distinct ids, sorted by owner and turn. Returns the shards, and each id's answer."""
    (owner, turn, local), size = addresses, len(addresses.owner)
    room = jnp.arange(owners.capacity(size), dtype=jnp.int32)[None]
    bounds = jnp.sum(
        owner[None] < jnp.arange(owners.count + 1, dtype=jnp.int32)[:, None], 1, jnp.int32
    )

    def swapped(tree: PyTree) -> PyTree:
        return lax.all_to_all(tree, owners.over, 0, 0, tiled=True)

    def one_round(starts: Array, shards: PyTree) -> tuple[Array, Array, PyTree, PyTree]:
        places, ends = starts[:, None] + room, bounds[1:, None]
        turns = gather(turn, places)
        # All the copies of an id must arrive together, so each owner stops at the first turn at
        # which any device runs out of room.
        limit = jnp.where(places[:, -1:] + 1 < ends, turns[:, -1:], _LAST)
        limit = lax.pmin(limit, owners.mesh.axis_names)
        places = jnp.where((places < ends) & (turns <= limit), places, PADDING)
        ids = jnp.where(places == PADDING, PADDING, gather(local, places)).ravel()
        ids, rows = swapped((ids, jax.tree.map(lambda x: gather(x, places.ravel()), values)))
        shards, answers = respond(ids, rows, shards)
        return places, jnp.any(limit != _LAST), shards, swapped(answers)

    def advance(carry: Any) -> Any:
        _, starts, shards, answers = carry
        places, goes_on, shards, new = one_round(starts, shards)
        answers = jax.tree.map(lambda old, x: set_rows(old, places.ravel(), x), answers, new)
        return goes_on, starts + jnp.sum(places != PADDING, 1, jnp.int32), shards, answers

    like = jax.eval_shape(one_round, bounds[:-1], shards)[-1]
    blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), like)
    return lax.while_loop(lambda x: x[0], advance, (True, bounds[:-1], shards, blank))[2:]


def _respond(
    owners: Owners,
    sizes: Shape,
    serve: Serve,
    shared: PyTree,
    ids: Array,
    values: PyTree,
    shards: PyTree,
) -> tuple[PyTree, PyTree]:
    """Serves the ids that have arrived. With each answer goes whether it is for the first copy."""
    shard = owners.shard(sizes)
    groups = _Groups.of(ids, ids.astype(jnp.uint32))
    distinct, sums = groups.ids, groups.summed(values)
    if covers := len(ids) >= (count := math.prod(shard)):  # Then row i must be entry i.
        distinct = set_rows(jnp.full(count, PADDING, ids.dtype), groups.ids, distinct)
        sums = jax.tree.map(
            lambda x: set_rows(jnp.zeros((count, *x.shape[1:]), x.dtype), groups.ids, x), sums
        )
    positions = indexing.unravel_ids(distinct.astype(indexing.id_dtype(math.prod(sizes))), shard)
    owner = lax.axis_index(owners.over).astype(positions[0].dtype) if owners.over else 0
    positions[owners.axis] += owner * shard[owners.axis]
    table_ids = jnp.where(distinct == PADDING, PADDING, indexing.ravel_ids(positions, sizes))
    shards, rows = serve(Request(distinct, table_ids, shard, sums), shards, shared)
    rows = jax.tree.map(lambda x: gather(x, ids), rows) if covers else groups.spread(rows)
    return shards, (rows, groups.is_first)


class _Groups(NamedTuple):
    """A vector of ids, grouped by sorting, which sums in the same order on every device.

    Attributes:
        ids: The distinct ids in sorted order, and then padding.
        number: For each of the given ids, its position in ``ids``.
        is_first: For each of the given ids, whether it is the first copy.
        order: The positions of the given ids, sorted.
        ordered: The given ids, in that order.
        starts: For each of ``ids``, the position in ``ordered`` of its first copy.
    """

    ids: Array
    number: Array
    is_first: Array
    order: Array
    ordered: Array
    starts: Array

    @classmethod
    def of(cls, ids: Array, *keys: Array) -> "_Groups":
        """Sorts by ``keys``, which must differ exactly where the ids do, and put padding last."""
        positions = jnp.arange(len(ids), dtype=jnp.int32)
        *_, ordered, order = lax.sort((*keys, ids, positions), num_keys=len(keys), is_stable=True)
        is_new = (ordered != PADDING) & ((positions == 0) | (ordered != jnp.roll(ordered, 1)))
        number = jnp.cumsum(is_new, dtype=jnp.int32) - 1
        starts = set_rows(
            jnp.full_like(order, PADDING), jnp.where(is_new, number, PADDING), positions
        )
        distinct = jnp.where(starts == PADDING, PADDING, gather(ordered, starts))
        number, is_first = (set_rows(jnp.zeros_like(x), order, x) for x in (number, is_new))
        return cls(distinct, number, is_first, order, ordered, starts)

    def summed(self, values: PyTree) -> PyTree:
        """Returns the sum of each distinct id's rows, in float32 or wider."""

        def one(rows: Array) -> Array:
            rows = gather(rows, self.order).astype(dtypes.wide(rows.dtype))
            return zero_padding(self.ids, gather(run_totals(self.ordered, rows), self.starts))

        return jax.tree.map(one, values)

    def spread(self, rows: PyTree) -> PyTree:
        """Gives each of the given ids the row of its group."""
        return jax.tree.map(lambda x: gather(x, self.number), rows)
