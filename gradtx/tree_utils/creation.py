"""Creates pytrees with the structure of another, and reads and changes their dtypes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, PyTree
from gradtx.tree_utils.leaves import dense, each_value, is_rows, leaves_of, map_leaves, on_values
from gradtx.tree_utils.stage_states import check_no_narrow_slots


def tree_zeros_like(tree: PyTree, dtype: DType | None = None) -> PyTree:
    """Creates a pytree of zeros with the shapes of ``tree``, for example to start a running mean.

    ``SparseRows`` stay sparse: they keep their ids, and their values are zero.

    Args:
        tree: The pytree whose structure and shapes to copy.
        dtype: The dtype of the new leaves. By default, each has the dtype of the leaf that it
            replaces.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> zeros = gradtx.tree.zeros_like({"w": jnp.ones(2, jnp.bfloat16)}, jnp.float32)
        >>> print(zeros["w"], zeros["w"].dtype)
        [0. 0.] float32
    """
    return each_value(lambda x: jnp.zeros_like(x, dtype), tree)


def tree_ones_like(tree: PyTree, dtype: DType | None = None) -> PyTree:
    """Creates a pytree of ones with the shapes of ``tree``. ``SparseRows`` become dense tables.

    Args:
        tree: The pytree whose structure and shapes to copy.
        dtype: The dtype of the new leaves. By default, each has the dtype of the leaf that it
            replaces.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> ones = gradtx.tree.ones_like({"w": jnp.zeros(2), "b": jnp.zeros(())})
        >>> print(ones["w"], ones["b"])
        [1. 1.] 1.0
    """
    return tree_full_like(tree, 1, dtype)


def tree_full_like(tree: PyTree, fill_value: ArrayLike, dtype: DType | None = None) -> PyTree:
    """Creates a constant pytree with the shapes of ``tree``. ``SparseRows`` become dense tables.

    Args:
        tree: The pytree whose structure and shapes to copy.
        fill_value: The value of every element.
        dtype: The dtype of the new leaves. By default, each has the dtype of the leaf that it
            replaces.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.tree.full_like({"w": jnp.zeros(2)}, 0.1)["w"])
        [0.1 0.1]
    """
    return map_leaves(lambda x: jnp.full_like(dense(x), fill_value, dtype), tree)


def tree_batch_shape(tree: PyTree, shape: tuple[int, ...] = ()) -> PyTree:
    """Repeats each leaf along new leading axes, for example to run several copies under ``vmap``.

    ``SparseRows`` become dense tables.

    Args:
        tree: The pytree to repeat.
        shape: The sizes of the new axes.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> gradtx.tree.batch_shape({"w": jnp.ones((3, 4))}, (8,))["w"].shape
        (8, 3, 4)
    """
    return map_leaves(lambda x: jnp.broadcast_to(dense(x), (*shape, *dtypes.shape_of(x))), tree)


def tree_split_key_like(rng_key: Array, target_tree: PyTree) -> PyTree:
    """Splits a PRNG key into one key for each leaf of a pytree.

    Args:
        rng_key: The key to split.
        target_tree: The pytree whose structure to copy. Each ``SparseRows`` counts as one leaf.

    Examples:
        >>> import jax, gradtx
        >>> keys = gradtx.tree.split_key_like(jax.random.key(0), {"w": 0.0, "b": 0.0})
        >>> print(sorted(keys), keys["w"] == keys["b"])
        ['b', 'w'] False
    """
    structure: Any = jax.tree.structure(target_tree, is_rows)
    return jax.tree.unflatten(structure, list(jax.random.split(rng_key, structure.num_leaves)))


def tree_random_like(
    rng_key: Array,
    target_tree: PyTree,
    sampler: Callable[..., Array] = jax.random.normal,
    dtype: DType | None = None,
) -> PyTree:
    """Creates a pytree of random arrays with the shapes of another, for example to add noise.

    Each leaf gets its own key. ``SparseRows`` become dense tables.

    Args:
        rng_key: A PRNG key.
        target_tree: The pytree whose structure and shapes to copy.
        sampler: A function ``sampler(key, shape, dtype)``. By default, the standard normal
            distribution. If it takes ``out_sharding``, it is also given the leaf's sharding.
        dtype: The dtype of the new leaves. By default, each has the dtype of the leaf that it
            replaces.

    Examples:
        >>> import jax, jax.numpy as jnp, gradtx
        >>> params = {"w": jnp.zeros(4)}
        >>> signs = gradtx.tree.random_like(jax.random.key(0), params, jax.random.rademacher)
        >>> print(abs(signs["w"]))
        [1. 1. 1. 1.]
    """
    can_shard = "out_sharding" in inspect.signature(sampler).parameters

    def one(leaf: Any, key: Array) -> Array:
        shards = can_shard and isinstance(leaf, jax.Array)
        where = {"out_sharding": jax.typeof(leaf).sharding} if shards else {}
        return sampler(key, dtypes.shape_of(leaf), dtype or dtypes.dtype_of(leaf), **where)

    return map_leaves(one, target_tree, tree_split_key_like(rng_key, target_tree))


def tree_unwrap_random_key_data(input_tree: PyTree) -> PyTree:
    """Replaces each key from ``jax.random.key`` by its integers, for example to serialize a tree.

    Args:
        input_tree: Any pytree. Its other leaves are unchanged.

    Examples:
        >>> import jax, gradtx
        >>> plain = gradtx.tree.unwrap_random_key_data({"key": jax.random.key(7), "step": 3})
        >>> print(plain["key"], plain["step"])
        [0 7] 3
    """

    def one(leaf: Any) -> Any:
        return jax.random.key_data(leaf) if dtypes.is_kind(leaf, jax.dtypes.prng_key) else leaf

    return map_leaves(one, input_tree)


def tree_cast(tree: PyTree, dtype: DType | None) -> PyTree:
    """Casts every leaf, including integer leaves, to one dtype.

    ``SparseRows`` stay sparse, and their row ids stay integers.

    Args:
        tree: The pytree to cast.
        dtype: The new dtype, or ``None`` to return the tree unchanged.

    Raises:
        ValueError: If the tree is an optimizer's state with a 16-bit or 8-bit ``state_dtype``. Its
            arrays are encoded, so convert it with ``gradtx.migrate``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads = gradtx.tree.cast({"table": gradtx.SparseRows([2], [1.0], 4)}, jnp.bfloat16)
        >>> print(grads["table"].values.dtype, grads["table"].indices.dtype)
        bfloat16 int32
    """
    if dtype is None:
        return tree
    check_no_narrow_slots(tree, "tree_cast")
    return each_value(lambda x: _cast(x, dtype), tree)


def tree_cast_like(tree: PyTree, other_tree: PyTree) -> PyTree:
    """Casts each leaf to the dtype of the matching leaf in another pytree.

    ``SparseRows`` stay sparse, and their row ids stay integers.

    Args:
        tree: The pytree to cast.
        other_tree: A pytree with the same structure. Where its leaf has no dtype, as a Python
            number has none, the leaf of ``tree`` is unchanged.

    Raises:
        ValueError: If any dtypes differ and either tree is an optimizer's state with a 16-bit or
            8-bit ``state_dtype``. Its arrays are encoded, so convert it with ``gradtx.migrate``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> params = {"w": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2)}
        >>> updates = gradtx.tree.cast_like({"w": jnp.ones(2), "b": jnp.ones(2)}, params)
        >>> print(updates["w"].dtype, updates["b"].dtype)
        bfloat16 float32
    """

    def one(leaf: Any, other: Any) -> Any:
        return on_values(lambda x: _cast(x, other.dtype), leaf) if hasattr(other, "dtype") else leaf

    if any(jax.tree.leaves(map_leaves(_dtypes_differ, tree, other_tree))):
        for each in tree, other_tree:
            check_no_narrow_slots(each, "tree_cast_like")
    return map_leaves(one, tree, other_tree)


def tree_dtype(tree: PyTree, mixed_dtype_handler: str | None = None) -> np.dtype:
    """Returns the dtype of a pytree's leaves, or JAX's default float dtype if it has no leaves.

    Args:
        tree: The pytree. ``SparseRows`` have the dtype of their values.
        mixed_dtype_handler: What to do if the leaves' dtypes differ. ``"lowest"`` and ``"highest"``
            pick the narrowest and the widest of them, ``"promote"`` applies JAX's type promotion,
            and ``None`` raises an error.

    Raises:
        ValueError: If the dtypes differ and there is no handler, or if ``"lowest"`` or
            ``"highest"`` meets dtypes that have no order, such as float16 and bfloat16.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> params = {"w": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2)}
        >>> print(gradtx.tree.dtype(params, "lowest"), gradtx.tree.dtype(params, "highest"))
        bfloat16 float32
    """
    if mixed_dtype_handler not in (None, "lowest", "highest", "promote"):
        raise ValueError(
            "mixed_dtype_handler must be None, 'lowest', 'highest' or 'promote', got "
            f"{mixed_dtype_handler!r}."
        )
    found = list(dict.fromkeys(map(dtypes.dtype_of, leaves_of(tree)))) or [jnp.result_type(float)]
    if mixed_dtype_handler is None and len(found) > 1:
        raise ValueError(
            f"the tree has several dtypes, {', '.join(map(str, found))}. To pick one, pass "
            "mixed_dtype_handler='lowest', 'highest' or 'promote'."
        )

    def pick(a: np.dtype, b: np.dtype) -> np.dtype:
        with jax.numpy_dtype_promotion("standard"):
            both = jnp.promote_types(a, b)
        if mixed_dtype_handler != "promote" and both not in (a, b):
            raise ValueError(
                f"neither {a} nor {b} can represent all values of the other, so there is no "
                f"{mixed_dtype_handler}. Pass mixed_dtype_handler='promote'."
            )
        return (b if both == a else a) if mixed_dtype_handler == "lowest" else both

    return functools.reduce(pick, found)


def _dtypes_differ(leaf: object, other: object) -> bool:
    return dtypes.dtype_of(leaf) != dtypes.dtype_of(other)


def _cast(leaf: Any, dtype: DType) -> Any:
    return leaf.astype(dtype) if hasattr(leaf, "astype") else jnp.asarray(leaf, dtype)
