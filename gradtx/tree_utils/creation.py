"""Trees shaped like another, and their dtypes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.tree_utils.leaves import dense, each_value, is_rows, leaves_of, map_leaves, on_values
from gradtx.tree_utils.stage_states import check_no_narrow_slots


def tree_zeros_like(tree: PyTree, dtype: Any = None) -> PyTree:
    """Zeros. ``SparseRows`` keep their ids."""
    return each_value(lambda x: jnp.zeros_like(x, dtype), tree)


def tree_ones_like(tree: PyTree, dtype: Any = None) -> PyTree:
    """Ones."""
    return tree_full_like(tree, 1, dtype)


def tree_full_like(tree: PyTree, fill_value: Any, dtype: Any = None) -> PyTree:
    """This value in every element."""
    return map_leaves(lambda x: jnp.full_like(dense(x), fill_value, dtype), tree)


def tree_batch_shape(tree: PyTree, shape: tuple[int, ...] = ()) -> PyTree:
    """Each leaf repeated along new leading axes of these sizes."""
    return map_leaves(lambda x: jnp.broadcast_to(dense(x), (*shape, *dtypes.shape_of(x))), tree)


def tree_split_key_like(rng_key: Array, target_tree: PyTree) -> PyTree:
    """A PRNG key for each leaf."""
    structure: Any = jax.tree.structure(target_tree, is_rows)
    return jax.tree.unflatten(structure, list(jax.random.split(rng_key, structure.num_leaves)))


def tree_random_like(
    rng_key: Array,
    target_tree: PyTree,
    sampler: Callable[..., Array] = jax.random.normal,
    dtype: Any = None,
) -> PyTree:
    """``sampler(key, shape, dtype)`` for each leaf, sharded like it if the sampler can."""
    can_shard = "out_sharding" in inspect.signature(sampler).parameters

    def one(leaf: Any, key: Array) -> Array:
        shards = can_shard and isinstance(leaf, jax.Array)
        where = {"out_sharding": jax.typeof(leaf).sharding} if shards else {}
        return sampler(key, dtypes.shape_of(leaf), dtype or dtypes.dtype_of(leaf), **where)

    return map_leaves(one, target_tree, tree_split_key_like(rng_key, target_tree))


def tree_unwrap_random_key_data(input_tree: PyTree) -> PyTree:
    """With each typed PRNG key as its integers."""

    def one(leaf: Any) -> Any:
        return jax.random.key_data(leaf) if dtypes.is_kind(leaf, jax.dtypes.prng_key) else leaf

    return map_leaves(one, input_tree)


def tree_cast(tree: PyTree, dtype: Any) -> PyTree:
    """Every leaf in this dtype, or as it is for ``None``. Row ids stay integers."""
    if dtype is None:
        return tree
    check_no_narrow_slots(tree, "tree_cast")
    return each_value(lambda x: _cast(x, dtype), tree)


def tree_cast_like(tree: PyTree, other_tree: PyTree) -> PyTree:
    """Every leaf in the dtype of the other tree's, where that has one."""

    def one(leaf: Any, other: Any) -> Any:
        return on_values(lambda x: _cast(x, other.dtype), leaf) if hasattr(other, "dtype") else leaf

    if any(jax.tree.leaves(map_leaves(_differ, tree, other_tree))):
        for each in tree, other_tree:
            check_no_narrow_slots(each, "tree_cast_like")
    return map_leaves(one, tree, other_tree)


def tree_dtype(tree: PyTree, mixed_dtype_handler: str | None = None) -> Any:
    """The dtype of the leaves.

    Where they differ, ``mixed_dtype_handler`` says whether to take the ``"lowest"`` or the
    ``"highest"`` of them, or to ``"promote"`` them all. ``None`` makes that an error.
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

    def pick(a: Any, b: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            both = jnp.promote_types(a, b)
        if mixed_dtype_handler != "promote" and both not in (a, b):
            raise ValueError(
                f"neither of {a} and {b} holds the other, so there is no {mixed_dtype_handler}. "
                "Pass mixed_dtype_handler='promote'."
            )
        return (b if both == a else a) if mixed_dtype_handler == "lowest" else both

    return functools.reduce(pick, found)


def _differ(leaf: Any, other: Any) -> bool:
    return dtypes.dtype_of(leaf) != dtypes.dtype_of(other)


def _cast(leaf: Any, dtype: Any) -> Any:
    return leaf.astype(dtype) if hasattr(leaf, "astype") else jnp.asarray(leaf, dtype)
