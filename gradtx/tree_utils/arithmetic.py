"""Arithmetic on pytrees, in which a ``SparseRows`` leaf counts as its dense table.

A result stays sparse wherever the untouched rows stay zero.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike, PyTree
from gradtx.engine.norm import scaled_norm
from gradtx.rule.arithmetic import square
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of, row_count
from gradtx.tree_utils.leaves import dense, each_value, is_rows, leaves_of, map_leaves


def tree_add(tree_x: PyTree, tree_y: PyTree, *other_trees: PyTree) -> PyTree:
    """Adds two or more pytrees, leaf by leaf, for example to accumulate gradients.

    A sum of ``SparseRows`` is sparse, and holds the rows of all its terms. Adding ``SparseRows`` to
    an array gives an array.

    Args:
        tree_x: The first pytree.
        tree_y: A pytree with the same structure.
        *other_trees: Any further pytrees to add.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> first = {"table": gradtx.SparseRows([0], [1.0], 3), "bias": 1.0}
        >>> second = {"table": gradtx.SparseRows([0, 2], [2.0, 5.0], 3), "bias": 0.5}
        >>> total = gradtx.tree.add(first, second)
        >>> print(total["table"].to_dense(), total["bias"])
        [3. 0. 5.] 1.5
    """
    return map_leaves(lambda *xs: functools.reduce(operator.add, xs), tree_x, tree_y, *other_trees)


def tree_sub(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """Computes ``x - y`` for each pair of leaves.

    The difference of two ``SparseRows`` is sparse. With one array, the result is an array.

    Args:
        tree_x: The pytree to subtract from.
        tree_y: The pytree to subtract, with the same structure.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> before, after = {"w": jnp.array([1.0, 2.0])}, {"w": jnp.array([1.5, 1.0])}
        >>> print(gradtx.tree.sub(after, before)["w"])
        [ 0.5 -1. ]
    """
    return map_leaves(operator.sub, tree_x, tree_y)


def tree_scale(scalar: ArrayLike, tree: PyTree) -> PyTree:
    """Computes ``scalar * x`` for each leaf. ``SparseRows`` stay sparse.

    Args:
        scalar: The factor, which may be traced.
        tree: The pytree to scale.

    Examples:
        >>> import gradtx
        >>> grads = {"table": gradtx.SparseRows([2], [4.0], 1000), "bias": 1.0}
        >>> half = gradtx.tree.scale(0.5, grads)
        >>> print(half["table"].indices, half["table"].values, half["bias"])
        [2] [2.] 0.5
    """
    return map_leaves(lambda x: _multiply(scalar, x), tree)


def tree_add_scale(tree_x: PyTree, scalar: ArrayLike, tree_y: PyTree) -> PyTree:
    """Computes ``x + scalar * y`` for each pair of leaves.

    The result is sparse where both leaves are ``SparseRows``.

    Args:
        tree_x: The pytree to add to. Where it has ``None``, so does the result.
        scalar: The factor for ``tree_y``, which may be traced.
        tree_y: A pytree with the same structure.

    Examples:
        Take a step of gradient descent on one row.

        >>> import jax.numpy as jnp, gradtx
        >>> params, grads = {"table": jnp.ones(3)}, {"table": gradtx.SparseRows([1], [2.0], 3)}
        >>> print(gradtx.tree.add_scale(params, -0.25, grads)["table"])
        [1.  0.5 1. ]
    """

    def one(x: Any, y: Any) -> Any:
        return None if x is None else x + _multiply(scalar, y)

    return map_leaves(one, tree_x, tree_y, with_none=True)


def tree_mul(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """Computes the elementwise product ``x * y`` for each pair of leaves.

    ``SparseRows`` times a scalar or a leaf of the same shape stay sparse. With any other shape, the
    product broadcasts and is an array.

    Args:
        tree_x: The first pytree.
        tree_y: A pytree with the same structure.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads = {"table": gradtx.SparseRows([0, 2], [4.0, 4.0], 3)}
        >>> weighted = gradtx.tree.mul(grads, {"table": jnp.array([0.5, 1.0, 2.0])})
        >>> print(weighted["table"].indices, weighted["table"].values)
        [0 2] [2. 8.]
    """
    return map_leaves(_multiply, tree_x, tree_y)


def tree_div(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """Computes the elementwise quotient ``x / y`` for each pair of leaves.

    ``SparseRows`` divided by a scalar or an array of the same shape stay sparse, so their untouched
    rows are zero even where the divisor is zero. Any other quotient is an array.

    Args:
        tree_x: The numerators.
        tree_y: The denominators, a pytree with the same structure.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads = {"table": gradtx.SparseRows([0, 2], [4.0, 4.0], 3)}
        >>> counts = {"table": jnp.array([2.0, 0.0, 4.0])}
        >>> print(gradtx.tree.div(grads, counts)["table"].to_dense())
        [2. 0. 1.]
    """

    def one(x: Any, y: Any) -> Any:
        return (
            _on_rows(operator.truediv, x, y)
            if is_rows(x) and not is_rows(y)
            else dense(x) / dense(y)
        )

    return map_leaves(one, tree_x, tree_y)


def tree_conj(tree: PyTree) -> PyTree:
    """Takes the complex conjugate of each leaf. ``SparseRows`` stay sparse.

    For a complex parameter, steepest descent follows the conjugate of the gradient from
    ``jax.grad``.

    Args:
        tree: A pytree of real or complex leaves.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.tree.conj({"w": jnp.array([1 + 2j])})["w"])
        [1.-2.j]
    """
    return each_value(jnp.conj, tree)


def tree_real(tree: PyTree) -> PyTree:
    """Takes the real part of each leaf. ``SparseRows`` stay sparse.

    Args:
        tree: A pytree of real or complex leaves.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.tree.real({"w": jnp.array([1 + 2j])})["w"])
        [1.]
    """
    return each_value(jnp.real, tree)


def tree_clip(
    tree: PyTree, min_value: ArrayLike | None = None, max_value: ArrayLike | None = None
) -> PyTree:
    """Clips each element to the range ``[min_value, max_value]``.

    In ``SparseRows``, rows with the same id are summed before they are clipped. The result stays
    sparse if each bound is a Python number or ``None``, and the range includes 0.

    Args:
        tree: The pytree to clip.
        min_value: The lower bound, or ``None`` for no bound.
        max_value: The upper bound, or ``None`` for no bound.

    Examples:
        >>> import gradtx
        >>> grads = {"table": gradtx.SparseRows([0, 0, 2], [0.75, 0.75, -0.5], 3)}
        >>> print(gradtx.tree.clip(grads, -1.0, 1.0)["table"].to_dense())
        [ 1.   0.  -0.5]
    """
    low, high = -1 if min_value is None else min_value, 1 if max_value is None else max_value
    keeps_zero = isinstance(low, int | float) and isinstance(high, int | float) and low <= 0 <= high
    tree = map_leaves(lambda x: x.coalesce() if is_rows(x) and keeps_zero else dense(x), tree)
    return each_value(lambda x: jnp.clip(x, min_value, max_value), tree)


def tree_where(condition: ArrayLike, tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """Computes ``jnp.where(condition, x, y)`` for each pair of leaves.

    The result is sparse where both leaves are ``SparseRows`` and the condition is a scalar.

    Args:
        condition: A boolean, which may be traced, or an array that broadcasts against every leaf.
        tree_x: The pytree to take where the condition is true.
        tree_y: The pytree to take elsewhere, with the same structure.

    Examples:
        Keep the old weights if the loss is not finite.

        >>> import jax.numpy as jnp, gradtx
        >>> old, new, loss = {"w": jnp.zeros(2)}, {"w": jnp.ones(2)}, jnp.nan
        >>> print(gradtx.tree.where(jnp.isfinite(loss), new, old)["w"])
        [0. 0.]
    """

    def one(x: Any, y: Any) -> Any:
        if not (is_rows(x) and is_rows(y)) or dtypes.shape_of(condition):
            return jnp.where(condition, dense(x), dense(y))
        if x.num_rows != y.num_rows or x.values.shape != y.values.shape:
            return _rows_if(condition, x) + _rows_if(jnp.logical_not(condition), y)
        pairs = zip(x.flat(), y.flat(), strict=True)
        ids, values = (jnp.where(condition, *pair) for pair in pairs)
        return SparseRows(ids.reshape(x.indices.shape), values.reshape(x.values.shape), x.num_rows)

    return map_leaves(one, tree_x, tree_y)


def tree_sum(tree: PyTree, associative_reduction: bool = False) -> Any:
    """Sums all the elements of all the leaves, including those of ``SparseRows``.

    Unlike in optax, 16-bit floats are summed in float32.

    Args:
        tree: The pytree to sum.
        associative_reduction: Whether to add the leaves' sums pairwise instead of one after
            another, which may compile faster.

    Returns:
        A scalar array, or the number 0 for a tree with no leaves.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.tree.sum({"w": jnp.ones((2, 3)), "b": jnp.array(0.5)}))
        6.5
    """
    sums = [jnp.sum(x) for x in _nonzero_values(tree)]
    with jax.numpy_dtype_promotion("standard"):
        if associative_reduction:
            return jax.tree.reduce_associative(operator.add, sums, identity=0)
        return sum(sums)


def tree_vdot(tree_x: PyTree, tree_y: PyTree) -> Array:
    """Computes the inner product ``sum(conj(x) * y)`` over all the leaves, in float32 or wider.

    Either tree may hold ``SparseRows``.

    Args:
        tree_x: The first pytree, which is conjugated if it is complex.
        tree_y: A pytree with the same structure.

    Examples:
        A descent direction has a negative inner product with the gradient.

        >>> import jax.numpy as jnp, gradtx
        >>> grads = {"w": jnp.array([1.0, 2.0]), "b": jnp.array(3.0)}
        >>> print(gradtx.tree.vdot(grads, gradtx.tree.scale(-0.5, grads)))
        -7.0
    """
    with jax.numpy_dtype_promotion("standard"):
        wide_x, wide_y = (each_value(_widened, tree) for tree in (tree_x, tree_y))
        return tree_sum(tree_mul(tree_conj(wide_x), wide_y))


def tree_max(tree: PyTree) -> Any:
    """Returns the largest element in a pytree, or ``-inf`` if it has no elements.

    The untouched rows of ``SparseRows`` count as zeros.

    Args:
        tree: A pytree of real leaves.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.tree.max({"w": jnp.array([-3.0, -1.0]), "b": -2.0}))
        -1.0
        >>> print(gradtx.tree.max(gradtx.SparseRows([1], [-3.0], 4)))
        0.0
    """
    return _extreme(jnp.max, jnp.maximum, -math.inf, tree)


def tree_min(tree: PyTree) -> Any:
    """Returns the smallest element in a pytree, or ``inf`` if it has no elements.

    The untouched rows of ``SparseRows`` count as zeros.

    Args:
        tree: A pytree of real leaves.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.tree.min({"w": jnp.array([3.0, 1.0]), "b": 2.0}))
        1.0
        >>> print(gradtx.tree.min(gradtx.SparseRows([1], [3.0], 4)))
        0.0
    """
    return _extreme(jnp.min, jnp.minimum, math.inf, tree)


def tree_norm(tree: PyTree, ord: float | str | None = None, squared: bool = False) -> Array:
    """Computes the norm of a pytree, as if all its elements were one vector.

    The result is float32 or wider. Unlike in optax, the 2-norm stays accurate when the squares
    overflow or underflow, unless ``squared`` is set. In ``SparseRows``, rows with the same id are
    summed first. Inside ``shard_map``, an array that varies across devices counts as one that is
    split over them.

    Args:
        tree: The pytree, such as the gradients.
        ord: ``None`` or 2 for the Euclidean norm, 1 for the sum of absolute values, or ``"inf"``
            for the largest absolute value.
        squared: Whether to return the square of the norm.

    Raises:
        ValueError: For any other ``ord``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads = {"w": jnp.array([3.0, 0.0]), "b": jnp.array(-4.0)}
        >>> print(gradtx.tree.norm(grads), gradtx.tree.norm(grads, ord="inf"))
        5.0 4.0
    """
    values = _nonzero_values(tree)
    zero = jnp.zeros((), dtypes.real(dtypes.wide(*(x.dtype for x in values))))
    split = tuple(map(meshes.split_axes, values))

    def total(size: Callable[[Array], Array]) -> Array:
        return sum(map(meshes.device_sum, (jnp.sum(size(x)) for x in values), split), zero)

    with jax.numpy_dtype_promotion("standard"):
        if ord in (None, 2) and squared:
            return total(square)
        if ord in (None, 2):
            unit, size = scaled_norm(values, zero, split)
            return size / unit
        if ord == 1:
            size = total(jnp.abs)
        elif ord in (math.inf, "inf", "infinity"):
            largest = map(meshes.device_max, (jnp.abs(x).max(initial=0) for x in values), split)
            size = functools.reduce(jnp.maximum, largest, zero)
        else:
            raise ValueError(f"Unsupported ord {ord!r} for the norm of a tree. Use 2, 1 or 'inf'.")
        return size**2 if squared else size


def tree_size(tree: PyTree) -> int:
    """Counts the elements in a pytree. ``SparseRows`` count as their whole table.

    Args:
        tree: A pytree of arrays or of ``jax.ShapeDtypeStruct``, such as the parameters.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> gradtx.tree.size({"kernel": jnp.ones((3, 4)), "bias": jnp.ones(4)})
        16
    """
    return sum(math.prod(dtypes.shape_of(x)) for x in leaves_of(tree))


def tree_allclose(
    a: PyTree, b: PyTree, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Any:
    """Returns whether ``|a - b| <= atol + rtol * |b|`` for every element of two pytrees.

    ``SparseRows`` are converted to dense tables for the comparison.

    Args:
        a: The first pytree.
        b: The reference, a pytree with the same structure.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        equal_nan: Whether two NaNs in the same position count as equal.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> sparse, dense = gradtx.SparseRows([1, 1], [1.0, 2.0], 3), jnp.array([0.0, 3.0, 0.0])
        >>> print(gradtx.tree.allclose({"table": sparse}, {"table": dense}))
        True
    """
    close = map_leaves(lambda x, y: jnp.allclose(dense(x), dense(y), rtol, atol, equal_nan), a, b)
    return functools.reduce(operator.and_, jax.tree.leaves(close), True)


def _multiply(x: Any, y: Any) -> Any:
    if is_rows(x):
        return _on_rows(operator.mul, x, dense(y))
    return _on_rows(operator.mul, y, x) if is_rows(y) else x * y


def _on_rows(operation: Callable[[Any, Any], Any], rows: SparseRows, other: Any) -> Any:
    """Applies an operation that is linear in ``rows``, so repeated ids need not be summed first."""
    if not dtypes.shape_of(other):
        return operation(rows, other)
    if dtypes.shape_of(other) != rows.shape:
        return operation(rows.to_dense(), other)
    ids, values = rows.flat()
    values = operation(values, indexing.read_rows(other, ids, depth_of(rows)))
    return SparseRows(ids, indexing.zero_padding(ids, values), rows.num_rows)


def _rows_if(condition: ArrayLike, rows: SparseRows) -> SparseRows:
    """Returns ``rows`` if the condition holds, and else rows that are all padding."""
    ids, values = rows.flat()
    return SparseRows(jnp.where(condition, ids, indexing.PADDING), values, rows.num_rows)


def _widened(x: ArrayLike) -> Array:
    return jnp.asarray(x, dtypes.wide(dtypes.dtype_of(x)) if dtypes.is_trainable(x) else None)


def _nonzero_values(tree: PyTree) -> list[Array]:
    """Returns widened arrays that hold each of the tree's nonzero elements exactly once."""
    return [_widened(x.coalesce().values if is_rows(x) else x) for x in leaves_of(tree)]


def _extreme(
    of_leaf: Callable[..., Array], of_two: Callable[..., Any], start: float, tree: PyTree
) -> Any:
    def one(leaf: Any) -> Array:
        if not is_rows(leaf):
            return of_leaf(leaf)
        rows = leaf.coalesce()  # Padding rows are zero, like the rows that are absent.
        may_cover_table = len(rows.indices) >= row_count(rows.num_rows)
        return of_leaf(rows.values, initial=None if may_cover_table else 0)

    return functools.reduce(of_two, (one(x) for x in leaves_of(tree) if tree_size(x)), start)
