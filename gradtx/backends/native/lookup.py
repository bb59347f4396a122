"""An embedding lookup that prefetches its rows, which XLA's gather does not do."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.backends.native import build
from gradtx.backends.native.choice import native_or_xla
from gradtx.sparse import indexing

_DTYPES = jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16
# A smaller table stays in the processor's cache, so prefetching gains nothing.
_SMALLEST_TABLE = 2**21  # Bytes.
_SHORTEST_ROW = 32  # Bytes.


def read_rows(table: Array, ids: Array) -> Array | None:
    """Gathers the rows at a vector of ids, or returns ``None`` to leave the lookup to XLA.

    An id outside the table reads the nearest row.
    """
    if not all(isinstance(size, int) and size for size in (*table.shape, *ids.shape)):
        return None
    row_bytes = math.prod(table.shape[1:]) * table.dtype.itemsize
    worthwhile = row_bytes >= _SHORTEST_ROW and row_bytes * len(table) >= _SMALLEST_TABLE
    if not worthwhile or table.dtype not in _DTYPES or ids.dtype not in (jnp.int32, jnp.int64):
        return None
    like = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    native = jax.ffi.ffi_call(build.lookup_target(), like)
    return native_or_xla(native, indexing.gather, like, table, ids, required=False)
