"""Sums the gradient rows that share an id."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import DType
from gradtx.base.jax_internals import Tracer
from gradtx.sparse.indexing import (
    PADDING,
    add_rows,
    gather,
    id_dtype,
    is_known_greater,
    per_row,
    scatter_add,
    set_rows,
    write_rows,
    zero_padding,
)

_BUCKETS_PER_ID = 8
_BLOCK, _UPPER_BLOCK = 16, 64
_NEGLIGIBLE = 2**18  # Elements.
_LARGEST_TO_STACK = 2**23  # Elements. On paper, a copy of more takes as long as ten launches.
_INSIDE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.jit(static_argnums=2)
def sum_duplicates(ids: Array, values: Array, num_rows: int) -> tuple[Array, Array]:
    """Returns each id once, with the sum of its values. The other entries are padding.

    The sums are deterministic on every device. If there are at least as many ids as the table has
    rows, the result has one entry for each row, and entry ``i`` is row ``i`` or padding.
    """
    # In bfloat16, 256 + 1 is 256, so sums are taken in float32 or wider.
    values, size = values.astype(dtypes.wide(values.dtype)), min(len(ids), num_rows)
    if size == 0:
        return ids[:0], values[:0]
    ids, values = meshes.varying_alike(meshes.replicated(ids), meshes.replicated(values))
    on_cpu, elsewhere = (functools.partial(way, num_rows) for way in (_with_scatter, _with_sort))
    return lax.platform_dependent(ids, values, cpu=on_cpu, default=elsewhere)


def sum_duplicates_of_each(
    pairs: Sequence[tuple[Array, Array]], row_counts: Sequence[int]
) -> list[tuple[Array, Array]]:
    """Calls ``sum_duplicates`` for tables whose ids and values have the same types.

    An accelerator takes them as one stack, and so launches its kernels once and not for each.
    """

    def one_by_one(pairs: Sequence[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        return [sum_duplicates(*x, count) for x, count in zip(pairs, row_counts, strict=True)]

    def stacked(pairs: Sequence[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        ids, values = meshes.varying_alike(*map(jnp.stack, zip(*pairs, strict=True)))
        values = values.astype(dtypes.wide(values.dtype))
        sums = jax.vmap(functools.partial(_with_sort, max(row_counts)))(ids, values)
        return list(zip(*sums, strict=True))

    ids, values = pairs[0]
    is_sparse = all(is_known_greater(count, ids.shape[0]) for count in row_counts)
    if len(pairs) > 1 and is_sparse and is_worth_stacking(values):
        return lax.platform_dependent(pairs, cpu=one_by_one, default=stacked)
    return one_by_one(pairs)


def is_worth_stacking(x: Array) -> bool:
    """Returns whether an accelerator should copy arrays like ``x`` into a stack, to save launches.

    On a mesh that XLA partitions, stacking could move data between devices.
    """
    is_small = is_known_greater(x.size, 0) and x.size <= _LARGEST_TO_STACK
    return isinstance(x, Tracer) and is_small and not meshes.is_partitioned(x)


def outgrow_the_table(count: int, num_rows: int, row_size: int) -> bool:
    """Whether ``count`` rows take more memory than the whole table, by enough to matter."""
    return is_known_greater(count, num_rows) and is_known_greater(count * row_size, _NEGLIGIBLE)


class Total(NamedTuple):
    """Rows summed into an array of the table's size, and which of them were touched."""

    touched: Array
    sums: Array

    @classmethod
    def empty(cls, num_rows: int, row_shape: Sequence[int], dtype: DType) -> "Total":
        return cls(jnp.zeros(num_rows, bool), jnp.zeros((num_rows, *row_shape), dtypes.wide(dtype)))

    def added(self, ids: Array, values: Array) -> "Total":
        ids, values = sum_duplicates(ids, values, len(self.sums))
        touched = write_rows(self.touched, ids, jnp.ones(len(ids), bool))
        return Total(touched, add_rows(self.sums, ids, values))

    def rows(self) -> tuple[Array, Array]:
        count = len(self.touched)
        return jnp.where(self.touched, jnp.arange(count, dtype=id_dtype(count)), PADDING), self.sums


def _with_scatter(num_rows: int, ids: Array, values: Array) -> tuple[Array, Array]:
    """For the CPU, whose scatter adds in the order of the ids."""
    if len(ids) >= num_rows:
        empty = jnp.full(num_rows, PADDING, ids.dtype)
        distinct, targets = empty.at[ids].set(ids, mode="drop", wrap_negative_indices=False), ids
    else:
        distinct, targets = _by_hashing(ids)
    zeros = jnp.zeros((len(distinct), *values.shape[1:]), values.dtype)
    return distinct, scatter_add(zeros, targets, values)


def _with_sort(num_rows: int, ids: Array, values: Array) -> tuple[Array, Array]:
    """For accelerators, whose scatter adds with atomics, in an order that varies between runs."""
    positions = jnp.arange(len(ids), dtype=jnp.int32)
    ids, order = lax.sort(meshes.varying_alike(ids, positions), num_keys=1, is_stable=True)
    sums = run_totals(ids, gather(values, order))
    ids = jnp.where(ids == jnp.pad(ids[:-1], (1, 0), constant_values=PADDING), PADDING, ids)
    if len(ids) < num_rows:
        return ids, zero_padding(ids, sums)
    source = set_rows(jnp.full(num_rows, PADDING, jnp.int32), ids, positions)
    ids = jnp.where(source == PADDING, PADDING, jnp.arange(num_rows, dtype=ids.dtype))
    return ids, zero_padding(ids, gather(sums, source))


def run_totals(ids: Array, values: Array, block: int = _BLOCK) -> Array:
    """A segmented sum over sorted ids, in a fixed order and with no scatter.

    The first entry of each run of equal ids gets the run's sum. Other entries are unspecified.

    The ids are cut into blocks, and each block sums its own part of each run. The sums at the
    starts of the blocks are then combined recursively. A run that starts inside a block and
    continues into the next one adds the next block's total.
    """
    count, row_shape = len(ids), values.shape[1:]
    size = min(count, block)
    blocks = -(-count // size)

    def padded(x: Array, rows: int) -> Array:
        return jnp.pad(x, [(0, rows), *[(0, 0)] * (x.ndim - 1)])

    def where(condition: Array, x: Array, otherwise: Any = 0) -> Array:
        return jnp.where(per_row(condition, x.ndim), x, otherwise)

    ids, values = (
        padded(x, blocks * size - count).reshape(blocks, size, *x.shape[1:]) for x in (ids, values)
    )
    sums = where(ids[:, :, None] == ids[:, None], values[:, None]).sum(2)
    if blocks > 1:
        totals = run_totals(ids[:, 0], sums[:, 0], _UPPER_BLOCK)
        next_id, next_total = (padded(x[1:], 1)[:, None] for x in (ids[:, 0], totals))
        sums = where(ids == ids[:, :1], totals[:, None], sums + where(ids == next_id, next_total))
    return sums.reshape(blocks * size, *row_shape)[:count]


def _by_hashing(ids: Array) -> tuple[Array, Array]:
    """Returns the distinct ids among padding, and for each id the position of its first copy.

    The first id that hashes to a bucket claims it. Ids that collide try again with another hash.
    """
    count = len(ids)
    bits = min((count * _BUCKETS_PER_ID - 1).bit_length(), 30)
    positions = jnp.arange(count, dtype=jnp.int32)
    keys = (ids ^ (ids >> 31)).astype(jnp.uint32)

    def waiting(targets: Array) -> Array:
        return (targets == PADDING) & (ids != PADDING)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        targets, factor = carry
        buckets = ((keys * factor) >> (32 - bits)).astype(jnp.int32)
        claims = jnp.where(waiting(targets), positions, count)
        winners = jnp.full(2**bits, count, jnp.int32).at[buckets].min(claims, **_INSIDE)
        winner = winners.at[buckets].get(**_INSIDE)
        same = ids.at[winner].get(mode="clip", wrap_negative_indices=False) == ids
        return jnp.where(waiting(targets) & same, winner, targets), factor * np.uint32(0x85EBCA6B)

    start: Any = jnp.minimum(ids, PADDING).astype(jnp.int32), np.uint32(0x9E3779B1)
    targets, _ = lax.while_loop(lambda carry: jnp.any(waiting(carry[0])), attempt, start)
    return jnp.where(targets == positions, ids, PADDING), targets
