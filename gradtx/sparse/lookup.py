"""Embedding lookups with padding, and with pooling over bags of ids."""

from __future__ import annotations

import functools
import operator
from typing import Any, Literal, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx.base import dtypes, meshes
from gradtx.sparse import indexing
from gradtx.sparse.indexing import AnyArray, ArrayOrList, per_row

RAGGED = "gradtx.ragged"
"""The label, in a jaxpr, of the flat ids of ragged bags."""


def lookup(
    table: Array | np.ndarray,
    ids: ArrayOrList,
    *,
    offsets: ArrayOrList | None = None,
    padding_id: SupportsIndex | None = -1,
    weights: ArrayOrList | None = None,
    combine: Literal["sum", "mean"] | None = None,
) -> Array:
    """Looks up rows of an embedding table, with padding, and optionally pools bags of rows.

    Use it when sequences or bags of ids are padded to one length. A padding id reads zeros, does
    not count in a mean, and trains no row. In ``table[ids]``, by contrast, ``-1`` reads and trains
    the last row. ``lookup`` covers PyTorch's ``Embedding(padding_idx=...)``, and the sum and mean
    modes of ``EmbeddingBag``. A bag is the last axis of ``ids``, or with ``offsets`` a
    slice of them:

        rows = weights * table[ids]    # zeros where ids == padding_id
        combine="sum":  sum(rows over the bag)
        combine="mean": sum(rows over the bag) / sum(weights of the bag's real ids)

    ``gradtx.grad`` gives the table a ``SparseRows`` gradient, and ``jax.grad`` a dense one.

    Args:
        table: A float array with one row for each id.
        ids: Integers of any shape. An id that is neither a row nor padding raises an error. Under
            ``jit`` it reads NaN instead, and trains no row.
        offsets: For ragged bags, where each starts in a flat ``ids``, and then where the last one
            ends: bag ``n`` is ``ids[offsets[n]:offsets[n + 1]]``. Ids in no bag are padding. It
            needs ``combine``. Offsets that fall or lie outside ``ids`` raise an error, or under
            ``jit`` make the whole result NaN.
        padding_id: The id that marks padding, or ``None`` if there is no padding.
        weights: A factor for each id, with the shape of ``ids``. By default all are 1. The weights
            of padding are ignored.
        combine: ``"sum"`` or ``"mean"`` pools each bag, in float32 or wider. An empty bag gives
            zeros. ``None`` returns one row for each id.

    Returns:
        An array of the table's dtype. Its shape is ``ids.shape + table.shape[1:]``, or with
        ``combine``, ``ids.shape[:-1] + table.shape[1:]``. With ``offsets`` it has
        ``len(offsets) - 1`` rows.

    Raises:
        TypeError: If ``table`` is not a float array, or ``ids``, ``offsets`` or ``padding_id`` are
            not integers.
        ValueError: If a concrete id is outside the table, ``weights`` has the wrong shape, or
            ``combine`` or ``offsets`` is invalid.

    Examples:
        Average two padded bags. The first has rows 0 and 2, and the second is empty.

        >>> import jax.numpy as jnp, gradtx
        >>> table = jnp.array([[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]])
        >>> bags = jnp.array([[0, 2, -1], [-1, -1, -1]])
        >>> print(gradtx.lookup(table, bags, combine="mean"))
        [[2.5 2.5]
         [0.  0. ]]

        Sum a bag of two ids and a bag of one.

        >>> print(gradtx.lookup(table, [0, 2, 1], offsets=[0, 2, 3], combine="sum"))
        [[5. 5.]
         [2. 2.]]
    """
    ids = indexing.as_ids(ids)
    _check_arguments(table, ids, weights, combine)
    is_real = _is_not_padding(ids, padding_id)
    segments = None if offsets is None else _Segments(indexing.as_ids(offsets), ids, combine)
    is_real = is_real & segments.holds if segments else is_real
    ids = checkpoint_name(ids, RAGGED) if segments and not indexing.is_concrete(ids) else ids
    inside = indexing.in_table(ids, table.shape[0])
    if (
        indexing.is_concrete(is_real)
        and (outside := np.asarray(ids)[np.asarray(is_real & ~inside)]).size
    ):
        raise ValueError(
            f"lookup: id {outside[0]} is outside a table of {table.shape[0]} rows, and padding_id "
            f"is {padding_id}. Ids must be in [0, {table.shape[0]}), or padding."
        )
    rows = _gather_or_zeros(jnp.asarray(table), ids, jnp.asarray(is_real & inside))
    is_stray = jnp.asarray(is_real & ~inside)
    if weights is None and combine is None:
        return jnp.where(per_row(is_stray, rows.ndim), jnp.nan, rows)
    wide = dtypes.wide(rows.dtype, dtypes.dtype_of(weights) or rows.dtype)
    factors = jnp.where(is_real, jnp.asarray(1 if weights is None else weights).astype(wide), 0)
    # Nothing else may stand between the lookup and the sum, or grad would not see the bags.
    result = (
        rows.astype(wide) if weights is None else rows.astype(wide) * per_row(factors, rows.ndim)
    )
    if combine:
        total = segments.sum if segments else functools.partial(jnp.sum, axis=ids.ndim - 1)
        result, is_stray = total(result), total(is_stray.astype(jnp.int32)) > 0
        is_stray = is_stray | ~segments.are_valid if segments else is_stray
    if combine == "mean":
        size = per_row(total(factors), result.ndim)
        result = jnp.where(size == 0, 0 * result, result / jnp.where(size == 0, 1, size))
    return (result + per_row(jnp.where(is_stray, jnp.nan, 0).astype(wide), result.ndim)).astype(
        rows.dtype
    )


class _Segments:
    """Ragged bags of a flat vector of ids.

    Attributes:
        holds: Which of the ids are in a bag.
        are_valid: Whether the offsets never fall, and lie within the ids.
    """

    def __init__(self, offsets: AnyArray, ids: AnyArray, combine: str | None) -> None:
        if not jnp.issubdtype(offsets.dtype, jnp.integer):
            raise TypeError(f"lookup: offsets must be integers, got {offsets.dtype}.")
        if ids.ndim != 1 or offsets.ndim != 1 or not offsets.size:
            raise ValueError(
                f"lookup: with offsets, ids must be flat, and offsets must be a vector with one "
                f"entry more than there are bags. They have shapes {ids.shape} and {offsets.shape}."
            )
        if not combine:
            raise ValueError("lookup: offsets make bags, so pass combine='sum' or combine='mean'.")
        self.count, size = offsets.shape[0] - 1, ids.shape[0]
        library: Any = np if (is_known := indexing.is_concrete(offsets)) else jnp
        offsets = library.asarray(offsets)
        is_inside = indexing.in_table(offsets, size + 1)
        self.are_valid = library.all(is_inside) & library.all(offsets[1:] >= offsets[:-1])
        if is_known and not self.are_valid:
            raise ValueError(
                f"lookup: offsets must never fall, and must be in [0, {size}] for {size} ids, got "
                f"{np.array2string(offsets, threshold=12)}. For bags of these lengths, pass "
                "offsets=np.cumsum([0, *lengths])."
            )
        starts = library.where(is_inside, offsets, 0).astype(np.int32)
        count_at: Any = (
            np.bincount if is_known else functools.partial(jnp.bincount, length=size + 1)
        )
        started = count_at(starts, minlength=size + 1).astype(np.int32)
        index = library.cumsum(started[:size], dtype=np.int32) - 1
        self.holds = (index >= 0) & (index < self.count) & self.are_valid
        self.index = library.where(self.holds, index, indexing.PADDING)

    def sum(self, values: Array) -> Array:
        index = jnp.asarray(self.index)
        return jax.ops.segment_sum(values, index, self.count) if self.count else values[:0]


def _gather_or_zeros(table: Array, ids: AnyArray, wanted: Array) -> Array:
    """Gathers the ``wanted`` ids. The others read zeros, and JAX drops their gradient."""
    narrowed = jnp.asarray(ids.astype(indexing.id_dtype(table.shape[0])))
    ids = jnp.where(wanted, narrowed, indexing.PADDING)
    # On a mesh with Explicit axes, the result is sharded like the ids.
    sharding = meshes.explicit_sharding(ids) or meshes.explicit_mesh(table)
    if sharding:
        sharding = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec))
    return table.at[ids].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
    )


def _is_not_padding(ids: AnyArray, padding_id: SupportsIndex | None) -> AnyArray:
    if padding_id is not None:
        try:
            padding_id = operator.index(padding_id)
        except TypeError:
            raise TypeError(
                f"lookup: padding_id must be a Python integer or None, got {padding_id!r}."
            ) from None
    limits = np.iinfo(ids.dtype)
    if padding_id is None or not limits.min <= padding_id <= limits.max:
        return ids == ids
    return ids != ids.dtype.type(padding_id)


def _check_arguments(
    table: object, ids: AnyArray, weights: ArrayOrList | None, combine: object
) -> None:
    if not (dtypes.is_trainable(table) and dtypes.shape_of(table)):
        got = jax.typeof(table).str_short() if dtypes.dtype_of(table) else type(table).__name__
        raise TypeError(
            f"lookup: the table must be a float array with at least one axis, got {got}. "
            "Call lookup(table, ids)."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"lookup: ids must be integers, got {ids.dtype}. Convert them first.")
    if combine not in (None, "sum", "mean"):
        raise ValueError(f"lookup: combine must be None, 'sum' or 'mean', got {combine!r}.")
    if combine and not ids.ndim:
        raise ValueError(
            "lookup: combine reduces the last axis of ids, but ids is one scalar. Add an axis."
        )
    if weights is not None and jnp.asarray(weights).shape != ids.shape:
        raise ValueError(
            f"lookup: weights have shape {jnp.asarray(weights).shape}, but ids have shape "
            f"{ids.shape}. Give one weight for each id."
        )
