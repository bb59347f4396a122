"""Arithmetic on trees, in which ``SparseRows`` count as the tables that they stand for.

A result stays sparse wherever the rows that were not touched stay zero.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.leaf.arithmetic import square
from gradtx.core.tree.norm import scaled_norm
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of, row_count
from gradtx.tree_utils.leaves import dense, each_value, is_rows, leaves_of, map_leaves


def tree_add(tree_x: PyTree, tree_y: PyTree, *other_trees: PyTree) -> PyTree:
    """The sum of two or more trees."""
    return map_leaves(lambda *xs: functools.reduce(operator.add, xs), tree_x, tree_y, *other_trees)


def tree_sub(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """``x - y``."""
    return map_leaves(operator.sub, tree_x, tree_y)


def tree_scale(scalar: Any, tree: PyTree) -> PyTree:
    """``scalar * x``."""
    return map_leaves(lambda x: _times(scalar, x), tree)


def tree_add_scale(tree_x: PyTree, scalar: Any, tree_y: PyTree) -> PyTree:
    """``x + scalar * y``, and ``None`` where ``x`` is."""

    def one(x: Any, y: Any) -> Any:
        return None if x is None else x + _times(scalar, y)

    return map_leaves(one, tree_x, tree_y, with_none=True)


def tree_mul(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """``x * y``, element by element."""
    return map_leaves(_times, tree_x, tree_y)


def tree_div(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """``x / y``, element by element."""

    def one(x: Any, y: Any) -> Any:
        return (
            _on_rows(operator.truediv, x, y)
            if is_rows(x) and not is_rows(y)
            else dense(x) / dense(y)
        )

    return map_leaves(one, tree_x, tree_y)


def tree_conj(tree: PyTree) -> PyTree:
    """The complex conjugate."""
    return each_value(jnp.conj, tree)


def tree_real(tree: PyTree) -> PyTree:
    """The real part."""
    return each_value(jnp.real, tree)


def tree_clip(tree: PyTree, min_value: Any = None, max_value: Any = None) -> PyTree:
    """Each element held between the bounds. Rows stay sparse if those are numbers around 0."""
    bounds = -1 if min_value is None else min_value, 1 if max_value is None else max_value
    keeps_zero = all(isinstance(x, int | float) for x in bounds) and bounds[0] <= 0 <= bounds[1]
    tree = map_leaves(lambda x: x.coalesce() if is_rows(x) and keeps_zero else dense(x), tree)
    return each_value(lambda x: jnp.clip(x, min_value, max_value), tree)


def tree_where(condition: Any, tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """``x`` where the condition holds, and else ``y``."""

    def one(x: Any, y: Any) -> Any:
        if not (is_rows(x) and is_rows(y)) or dtypes.shape_of(condition):
            return jnp.where(condition, dense(x), dense(y))
        if x.num_rows != y.num_rows or x.values.shape != y.values.shape:
            return _if(condition, x) + _if(jnp.logical_not(condition), y)
        pairs = zip(x.flat(), y.flat(), strict=True)
        ids, values = (jnp.where(condition, *pair) for pair in pairs)
        return SparseRows(ids.reshape(x.indices.shape), values.reshape(x.values.shape), x.num_rows)

    return map_leaves(one, tree_x, tree_y)


def tree_sum(tree: PyTree, associative_reduction: bool = False) -> Any:
    """The sum of all the elements. Floats are summed in float32 or wider.

    With ``associative_reduction``, the leaves' sums are added in pairs, which may compile faster.
    """
    sums = [jnp.sum(x) for x in _values(tree)]
    with jax.numpy_dtype_promotion("standard"):
        if associative_reduction:
            return jax.tree.reduce_associative(operator.add, sums, identity=0)
        return sum(sums)


def tree_vdot(tree_x: PyTree, tree_y: PyTree) -> Any:
    """The inner product, with ``x`` conjugated, in float32 or wider."""
    with jax.numpy_dtype_promotion("standard"):
        wide_x, wide_y = (each_value(_widened, tree) for tree in (tree_x, tree_y))
        return tree_sum(tree_mul(tree_conj(wide_x), wide_y))


def tree_max(tree: PyTree) -> Any:
    """The largest element."""
    return _extreme(jnp.max, jnp.maximum, -math.inf, tree)


def tree_min(tree: PyTree) -> Any:
    """The least element."""
    return _extreme(jnp.min, jnp.minimum, math.inf, tree)


def tree_norm(tree: PyTree, ord: Any = None, squared: bool = False) -> Array:
    """The norm of all the elements, in float32 or wider. ``ord`` is 2, 1 or ``"inf"``."""
    values = _values(tree)
    zero = jnp.zeros((), dtypes.real(dtypes.wide(*(x.dtype for x in values))))
    with jax.numpy_dtype_promotion("standard"):
        if ord in (None, 2) and squared:
            return sum((jnp.sum(square(x)) for x in values), zero)
        if ord in (None, 2):
            unit, size = scaled_norm(values, zero)
            return size / unit
        if ord == 1:
            size = sum((jnp.sum(jnp.abs(x)) for x in values), zero)
        elif ord in (math.inf, "inf", "infinity"):
            size = functools.reduce(jnp.maximum, (jnp.abs(x).max(initial=0) for x in values), zero)
        else:
            raise ValueError(f"Unsupported ord {ord!r} for the norm of a tree. Use 2, 1 or 'inf'.")
        return size**2 if squared else size


def tree_size(tree: PyTree) -> int:
    """The number of elements."""
    return sum(math.prod(dtypes.shape_of(x)) for x in leaves_of(tree))


def tree_allclose(
    a: PyTree, b: PyTree, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    """Whether ``jnp.allclose`` holds for every pair of leaves."""
    close = map_leaves(lambda x, y: jnp.allclose(dense(x), dense(y), rtol, atol, equal_nan), a, b)
    return functools.reduce(operator.and_, jax.tree.leaves(close), True)


def _times(x: Any, y: Any) -> Any:
    if is_rows(x):
        return _on_rows(operator.mul, x, dense(y))
    return _on_rows(operator.mul, y, x) if is_rows(y) else x * y


def _on_rows(operation: Callable[[Any, Any], Any], rows: SparseRows, other: Any) -> Any:
    """For an operation that is linear in the rows, so that repeated ids need not be summed."""
    if not dtypes.shape_of(other):
        return operation(rows, other)
    if dtypes.shape_of(other) != rows.shape:
        return operation(rows.to_dense(), other)
    ids, values = rows.flat()
    values = operation(values, indexing.read_rows(other, ids, depth_of(rows)))
    return SparseRows(ids, indexing.zero_padding(ids, values), rows.num_rows)


def _if(condition: Any, rows: SparseRows) -> SparseRows:
    ids, values = rows.flat()
    return SparseRows(jnp.where(condition, ids, indexing.PADDING), values, rows.num_rows)


def _widened(x: Any) -> Array:
    return jnp.asarray(x, dtypes.wide(dtypes.dtype_of(x)) if dtypes.is_trainable(x) else None)


def _values(tree: PyTree) -> list[Array]:
    """Arrays that hold each element that is not zero once."""
    return [_widened(x.coalesce().values if is_rows(x) else x) for x in leaves_of(tree)]


def _extreme(of_leaf: Any, of_two: Any, start: float, tree: PyTree) -> Any:
    def one(leaf: Any) -> Array:
        if not is_rows(leaf):
            return of_leaf(leaf)
        rows = leaf.coalesce()  # Its padding is zero, like the rows that are left out.
        is_whole = len(rows.indices) >= row_count(rows.num_rows)
        return of_leaf(rows.values, initial=None if is_whole else 0)

    return functools.reduce(of_two, (one(x) for x in leaves_of(tree) if tree_size(x)), start)
