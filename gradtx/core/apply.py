"""``apply_updates``."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx import dtypes
from gradtx.core import matching
from gradtx.core.flow import coalesced
from gradtx.paths import Leaves, Path, PyTree
from gradtx.sparse.rows import SparseRows


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Adds each update to its parameter, which keeps its shape and dtype.

    ``SparseRows`` change only their rows, and cost only those rows when the enclosing ``jit``
    donates the parameters. A ``None`` update leaves its parameter alone, and so does any update of
    an integer, a boolean or a PRNG key.

    >>> params = {"table": jnp.zeros(3), "bias": jnp.ones(1)}
    >>> new = apply_updates(params, {"table": SparseRows([2], [0.5], 3), "bias": None})
    >>> print(new["table"], new["bias"])
    [0.  0.  0.5] [1.]
    """
    old, changes = Leaves(params), Leaves(updates)
    matching.check_against_params(changes, old, "update")
    return old.rebuild({path: _add(param, changes.get(path), path) for path, param in old.items()})


def _add(param: Any, update: Any, path: Path) -> Any:
    if (
        update is None
        or not dtypes.is_trainable(param)
        or dtypes.is_kind(update, jax.dtypes.float0)
    ):
        return param
    if isinstance(update, SparseRows):
        return coalesced(update, path) + param
    stored = dtypes.dtype_of(param)
    dtype = dtypes.wide(stored, dtypes.dtype_of(update))
    return (jnp.asarray(param, dtype) + jnp.asarray(update, dtype)).astype(stored)
