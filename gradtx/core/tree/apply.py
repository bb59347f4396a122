"""``apply_updates``."""

import zlib
from typing import Any

import jax
from jax import Array

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.leaf.weights import moved
from gradtx.core.tree import matching
from gradtx.core.tree.flow import checked_rows
from gradtx.paths import Leaves, Path, join
from gradtx.sparse.rows import SparseRows


def apply_updates(params: PyTree, updates: PyTree, *, key: Array | None = None) -> PyTree:
    """Adds each update to its parameter, which keeps its shape and dtype.

    ``SparseRows`` change only their rows, and cost only those rows when the enclosing ``jit``
    donates the parameters. A ``None`` update leaves its parameter alone, and so does any update of
    an integer, a boolean or a PRNG key.

    With ``key``, a new PRNG key in each step, weights narrower than float32 are rounded
    stochastically. Updates below their resolution then move them on average, and are not lost.

    >>> import jax.numpy as jnp
    >>> params = {"table": jnp.zeros(3), "bias": jnp.ones(1)}
    >>> new = apply_updates(params, {"table": SparseRows([2], [0.5], 3), "bias": None})
    >>> print(new["table"], new["bias"])
    [0.  0.  0.5] [1.]
    """
    old, changes = Leaves(params), Leaves(updates)
    matching.check_against_params(changes, old, "update")
    check_key(key, "apply_updates")
    return old.rebuild({path: add(x, changes.get(path), path, key) for path, x in old.items()})


def check_key(key: Any, caller: str) -> None:
    if key is not None and not (dtypes.is_kind(key, jax.dtypes.prng_key) or dtypes.shape_of(key)):
        raise TypeError(f"{caller}: key must come from jax.random.key(seed), got {key!r}.")


def add(param: Any, update: Any, path: Path, key: Array | None) -> Any:
    if (
        update is None
        or not dtypes.is_trainable(param)
        or dtypes.is_kind(update, jax.dtypes.float0)
    ):
        return param
    update = checked_rows(update, path) if isinstance(update, SparseRows) else update
    return moved(param, update, rounding_key(param, path, key))


def rounding_key(param: Any, path: Path, key: Array | None) -> Array | None:
    """The leaf's own key, if it is narrow enough to be rounded stochastically."""
    stored = dtypes.dtype_of(param)
    if key is None or stored == dtypes.wide(stored):
        return None
    return jax.random.fold_in(key, zlib.crc32(join(path).encode()) >> 1)
