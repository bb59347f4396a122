"""``apply_updates``: adding the updates to the parameters."""

from __future__ import annotations

import jax
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, Params, Updates
from gradtx.base.paths import Leaves, Path
from gradtx.core.seeds import step_seed
from gradtx.engine import matching
from gradtx.engine.flow import checked_rows
from gradtx.sparse.rows import SparseRows
from gradtx.storage.weights import add_update, leaf_seed


def apply_updates(params: Params, updates: Updates, *, key: Array | None = None) -> Params:
    """Adds each update to its parameter, which keeps its shape and dtype.

    The sum is computed in float32 or wider, and rounded once. Weights of 16 bits are rounded
    stochastically, so that an update below a weight's resolution still moves it on average. The
    noise is a hash of the weight and the update, and so is the same on every replica.

    A ``SparseRows`` update changes only its rows. If the enclosing ``jit`` donates the parameters,
    the table is updated in place, and the step costs only those rows. Integers, booleans and PRNG
    keys are never changed. Unlike in optax, an update must have exactly its parameter's shape, and
    is not broadcast.

    Args:
        params: The parameters.
        updates: The updates from ``tx.update``, in the structure of ``params``. Each leaf is an
            array, ``SparseRows``, or ``None`` to leave that parameter unchanged.
        key: A new PRNG key for each step, to draw that noise from instead. You need one only for
            float32 updates that repeat bit for bit. Those from gradtx's ``update`` never do, if it
            gets ``params`` or 16-bit gradients.

    Returns:
        The new parameters.

    Raises:
        ValueError: If the updates and the parameters differ in their keys or shapes.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> params = {"table": jnp.zeros(3), "bias": jnp.ones(1)}
        >>> updates = {"table": gradtx.SparseRows([2], [0.5], num_rows=3), "bias": None}
        >>> new = gradtx.apply_updates(params, updates)
        >>> print(new["table"], new["bias"])
        [0.  0.  0.5] [1.]
    """
    check_key(key, "apply_updates")
    return add_all(params, updates, step_seed(params, (), key))


def add_all(params: Params, updates: Updates, seed: Array | None) -> Params:
    old, changes = Leaves(params), Leaves(updates)
    matching.check_against_params(changes, old, "update")
    return old.rebuild({path: add(x, changes.get(path), path, seed) for path, x in old.items()})


def check_key(key: object, caller: str) -> None:
    if key is not None and not (dtypes.is_kind(key, jax.dtypes.prng_key) or dtypes.shape_of(key)):
        raise TypeError(f"{caller}: key must come from jax.random.key(seed), got {key!r}.")


def add(
    param: ArrayLike, update: ArrayLike | SparseRows | None, path: Path, seed: Array | None
) -> ArrayLike:
    """Adds one leaf's update, or returns the leaf unchanged if it is not trained."""
    if (
        update is None
        or not dtypes.is_trainable(param)
        or dtypes.is_kind(update, jax.dtypes.float0)
    ):
        return param
    update = checked_rows(update, path).coalesce() if isinstance(update, SparseRows) else update
    return add_update(param, update, leaf_seed(seed, param, path))
