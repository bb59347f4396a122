"""Embedding lookups with padding and bags."""

import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes, meshes
from gradtx.sparse import indexing


def lookup(
    table: Any,
    ids: Any,
    *,
    padding_id: int | None = -1,
    weights: Any = None,
    combine: Literal["sum", "mean"] | None = None,
) -> Array:
    """The rows of an embedding table, or their sum or mean over each bag of ids.

    Padding reads zeros, does not count in a mean, and touches no row. In ``table[ids]``, by
    contrast, ``-1`` is the last row. It does the work of PyTorch's ``Embedding(padding_idx=...)``
    and ``EmbeddingBag``, and ``gradtx.grad`` gives the table ``SparseRows``.

    Args:
        table: An array of floats, with one row for each id.
        ids: Integers of any shape. An id that is neither a row nor padding is an error. Under
            ``jit`` it reads NaN, and touches no row.
        padding_id: The id that stands for no row, or ``None`` if there is none.
        weights: A factor for each id, in the shape of ``ids``. Those of padding are ignored.
        combine: ``"sum"`` or ``"mean"`` reduces the last axis of ``ids``, in float32 or wider. A
            weighted mean divides by the sum of the weights. An empty bag gives zeros.

    Returns:
        An array of the table's dtype, and of shape ``ids.shape + table.shape[1:]``, or with
        ``combine``, ``ids.shape[:-1] + table.shape[1:]``.

    >>> table = jnp.array([[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]])
    >>> print(lookup(table, jnp.array([[0, 2, -1], [-1, -1, -1]]), combine="mean"))
    [[2.5 2.5]
     [0.  0. ]]
    """
    ids = indexing.as_ids(ids)
    _check(table, ids, weights, combine)
    is_real = _is_not(ids, padding_id)
    inside = indexing.in_table(ids, table.shape[0])
    if indexing.is_known(ids) and (stray := np.asarray(ids)[np.asarray(is_real & ~inside)]).size:
        raise ValueError(
            f"lookup: id {stray[0]} is outside a table of {table.shape[0]} rows, and padding_id is "
            f"{padding_id}. Ids must be in [0, {table.shape[0]}), or padding."
        )
    rows = _rows(jnp.asarray(table), ids, jnp.asarray(is_real & inside))
    rows = jnp.where(indexing.per_row(is_real & ~inside, rows.ndim), jnp.nan, rows)
    if weights is None and combine is None:
        return rows
    wide = dtypes.wide(rows.dtype, dtypes.dtype_of(weights) or rows.dtype)
    shares = jnp.where(is_real, jnp.asarray(1 if weights is None else weights).astype(wide), 0)
    result = rows.astype(wide) * indexing.per_row(shares, rows.ndim)
    if combine:
        result = result.sum(ids.ndim - 1)
    if combine == "mean":
        total = indexing.per_row(shares.sum(-1), result.ndim)
        result = jnp.where(total == 0, 0 * result, result / jnp.where(total == 0, 1, total))
    return result.astype(rows.dtype)


def _rows(table: Array, ids: Any, wanted: Array) -> Array:
    """Zeros for the other ids, which JAX's gradient then drops."""
    narrowed = jnp.asarray(ids.astype(indexing.id_dtype(table.shape[0])))
    ids = jnp.where(wanted, narrowed, indexing.PADDING)
    # On a mesh with Explicit axes, the rows are split as the ids are.
    sharding = meshes.explicit_sharding(ids) or meshes.explicit_mesh(table)
    if sharding:
        sharding = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec))
    return table.at[ids].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
    )


def _is_not(ids: Any, padding_id: Any) -> Any:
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


def _check(table: Any, ids: Any, weights: Any, combine: Any) -> None:
    if not (dtypes.is_trainable(table) and dtypes.shape_of(table)):
        got = jax.typeof(table).str_short() if dtypes.dtype_of(table) else type(table).__name__
        raise TypeError(
            f"lookup: the table must be an array of floats with rows, got {got}. "
            "Call lookup(table, ids)."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"lookup: ids must be integers, got {ids.dtype}. Convert them first.")
    if combine not in (None, "sum", "mean"):
        raise ValueError(f"lookup: combine must be None, 'sum' or 'mean', got {combine!r}.")
    if combine and not ids.ndim:
        raise ValueError("lookup: combine reduces the last axis of ids, but they are one scalar.")
    if weights is not None and jnp.asarray(weights).shape != ids.shape:
        raise ValueError(
            f"lookup: weights have shape {jnp.asarray(weights).shape}, but ids have shape "
            f"{ids.shape}. Give one weight for each id."
        )
