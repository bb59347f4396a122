"""``apply_updates``."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core import matching
from gradtx.core.flow import coalesced
from gradtx.core.rounding import round_stochastically
from gradtx.paths import Leaves, Path, PyTree, join
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows


def apply_updates(params: PyTree, updates: PyTree, *, key: Array | None = None) -> PyTree:
    """Adds each update to its parameter, which keeps its shape and dtype.

    ``SparseRows`` change only their rows, and cost only those rows when the enclosing ``jit``
    donates the parameters. A ``None`` update leaves its parameter alone, and so does any update of
    an integer, a boolean or a PRNG key.

    With ``key``, a new PRNG key in each step, weights narrower than float32 are rounded
    stochastically. Updates below their resolution then move them on average, and are not lost.

    >>> params = {"table": jnp.zeros(3), "bias": jnp.ones(1)}
    >>> new = apply_updates(params, {"table": SparseRows([2], [0.5], 3), "bias": None})
    >>> print(new["table"], new["bias"])
    [0.  0.  0.5] [1.]
    """
    old, changes = Leaves(params), Leaves(updates)
    matching.check_against_params(changes, old, "update")
    if key is not None and not (dtypes.is_kind(key, jax.dtypes.prng_key) or dtypes.shape_of(key)):
        raise TypeError(f"apply_updates: key must come from jax.random.key(seed), got {key!r}.")
    return old.rebuild({path: _add(x, changes.get(path), path, key) for path, x in old.items()})


def _add(param: Any, update: Any, path: Path, key: Array | None) -> Any:
    if (
        update is None
        or not dtypes.is_trainable(param)
        or dtypes.is_kind(update, jax.dtypes.float0)
    ):
        return param
    stored = dtypes.dtype_of(param)
    dtype = dtypes.wide(stored, dtypes.dtype_of(update))
    if stored == dtypes.wide(stored):
        key = None

    def rounded(total: Array) -> Array:
        if key is None:
            return total.astype(stored)
        own_key = jax.random.fold_in(key, zlib.crc32(join(path).encode()) >> 1)
        noise = jax.random.bits(own_key, total.shape, jnp.uint32) >> 16
        return round_stochastically(total, noise, stored)

    if not isinstance(update, SparseRows):
        return rounded(_sum(param, update, dtype))
    rows = coalesced(update, path)
    if key is None:
        return rows + param
    total = indexing.read_rows(param, rows.indices).astype(dtype) + rows.values.astype(dtype)
    return indexing.write_rows(param, rows.indices, rounded(total))


@jax.jit(static_argnums=2, inline=True)
def _sum(param: Any, update: Any, dtype: Any) -> Array:
    return jnp.asarray(param, dtype) + jnp.asarray(update, dtype)
