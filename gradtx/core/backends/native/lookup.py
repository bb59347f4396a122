"""Reading a table's rows in a kernel that prefetches them, which XLA's gather does not."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core.backends.native import build
from gradtx.core.backends.native.choice import either
from gradtx.sparse import indexing

_DTYPES = jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16
# A smaller table stays in the cache, so prefetching gains nothing.
_SMALLEST_TABLE = 2**21  # Bytes.
_SHORTEST_ROW = 32  # Bytes.


def read_rows(table: Any, ids: Array) -> Array | None:
    """The rows at a vector of ids, or the nearest rows. ``None`` leaves the lookup to XLA."""
    if not all(isinstance(size, int) and size for size in (*table.shape, *ids.shape)):
        return None
    row_bytes = math.prod(table.shape[1:]) * table.dtype.itemsize
    worthwhile = row_bytes >= _SHORTEST_ROW and row_bytes * len(table) >= _SMALLEST_TABLE
    if not worthwhile or table.dtype not in _DTYPES or ids.dtype not in (jnp.int32, jnp.int64):
        return None
    like = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    native = jax.ffi.ffi_call(build.lookup_target(), like)
    return either(native, indexing.gather, like, table, ids, required=False)
