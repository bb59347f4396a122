"""``SparseRows``, and the functions that gradtx uses to build and inspect it.

``indexing.py`` defines clean ids, coalesced ids and depth.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex, TypeAlias, TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike, DType, PyTree
from gradtx.base.paths import Atom
from gradtx.sparse import indexing, sealing
from gradtx.sparse.bags import Bags
from gradtx.sparse.duplicates import sum_duplicates, sum_duplicates_of_each
from gradtx.sparse.indexing import AnyArray, ArrayOrList

NumRows: TypeAlias = int | tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _StoredRowsFlag:
    """Pytree metadata that equality ignores, so it never makes two tree structures differ."""

    from_stored_rows: bool = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseRows(Atom):
    """A sparse gradient or update of an embedding table: some row ids, and a row for each id.

    ``gradtx.grad`` returns ``SparseRows`` for a table that the loss only looks up. Build one
    yourself if you compute such gradients another way. It means this dense array, and every
    optimizer takes the same step for both:

        dense = zeros(table.shape)
        for i, row in zip(indices, values):
            if i != -1:
                dense[i] += row

    ``table + rows`` and ``table - rows`` give an array. The sum or difference of two
    ``SparseRows``, ``-rows``, ``rows * number`` and ``rows / number`` give ``SparseRows``. For
    anything else, call ``to_dense`` first.

    ``SparseRows`` is a pytree of the ids and the values. Tree code that does arithmetic on the ids,
    such as a norm over ``jax.tree.leaves``, raises an error, under ``jit`` too. To treat
    ``SparseRows`` as one leaf, pass ``is_leaf=lambda x: isinstance(x, gradtx.SparseRows)``.

    Args:
        indices: Integer row ids of any shape. Rows with the same id are summed, and ``-1`` is
            padding, which is ignored. Any other id outside the table raises an error, or under
            ``jit`` updates no row.
        values: One row for each id, of shape ``indices.shape + table.shape[1:]``. Integers are
            converted to floats.
        num_rows: The number of rows in the table, ``table.shape[0]``. For tables stacked as
            ``[fields, vocabulary, width]``, pass the pair ``(fields, vocabulary)``. Row ``i`` of
            table ``f`` then has the id ``f * vocabulary + i``, and a row has the shape
            ``table.shape[2:]``.

    Raises:
        TypeError: If ``indices`` or ``num_rows`` are not integers.
        ValueError: If ``values`` does not have one row for each id, or a concrete id is outside the
            table.

    Examples:
        Row 2 appears twice, so its values are summed. The last entry is padding.

        >>> import jax.numpy as jnp, gradtx
        >>> rows = gradtx.SparseRows([2, 0, 2, -1], [1.0, 5.0, 2.0, 9.0], num_rows=4)
        >>> print(rows.to_dense())
        [5. 0. 3. 0.]
        >>> print(jnp.ones(4) + 2 * rows)
        [11.  1.  7.  1.]
    """

    # The ids as a pytree leaf: sealed in rows that users get, and plain inside the engine.
    _ids: Array
    values: Array
    num_rows: NumRows
    # The shape of the indices when they were coalesced, or None. Stacking, concatenating or
    # gathering across devices changes that shape, so the result no longer counts as coalesced.
    _distinct: tuple[int, ...] | None
    # The plain ids. They are None if JAX rebuilt this object from sealed ones.
    _indices: Array | None
    # Whether `grad` is known to have read the table without `up_to_date`. If so, an optimizer that
    # catches up refuses the gradient, which was taken at stale weights.
    _from_stored_rows: bool = False
    # If the values are known to be `_bags.spread()`, a kernel can read those far fewer rows. They
    # are not part of the pytree, so any tree code that could change the values forgets them.
    _bags: Bags | None = None

    __array_ufunc__ = None  # Makes NumPy defer to __radd__ for `table + rows`.

    def __init__(
        self,
        indices: ArrayOrList,
        values: ArrayOrList,
        num_rows: SupportsIndex | Sequence[SupportsIndex],
    ) -> None:
        num_rows = _checked_num_rows(num_rows)
        indices = indexing.as_ids(indices)
        values = jnp.asarray(values)
        _check_types(indices, values)
        _check_range(indices, row_count(num_rows))
        if isinstance(indices, np.ndarray):
            indices = jnp.asarray(indices.astype(indexing.id_dtype(row_count(num_rows))))
        if not dtypes.is_trainable(values):
            values = values.astype(float)
        _set_fields(
            self, sealing.seal(indices, row_count(num_rows)), values, num_rows, None, indices
        )

    def __repr__(self) -> str:
        shown = f"indices={self.indices!r}, values={self.values!r}, num_rows={self.num_rows!r}"
        return f"SparseRows({shown})"

    @property
    def indices(self) -> Array:
        """The row ids."""
        if self._indices is None and sealing.is_sealed(self._ids):
            return sealing.unseal(self._ids, row_count(self.num_rows))
        return self._ids if self._indices is None else self._indices

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole table."""
        return (*leading_sizes(self.num_rows), *row_shape(self))

    @property
    def ndim(self) -> int:
        """The number of axes of the whole table."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of ``values``."""
        return self.values.dtype

    def to_dense(self) -> Array:
        """Builds the dense array, which has the table's shape and the dtype of ``values``.

        Rows with the same id are summed in float32 or wider. Rows with no id are zero.

        Examples:
            >>> import gradtx
            >>> print(gradtx.SparseRows([2, 2], [[1.0, 2.0], [3.0, 4.0]], num_rows=3).to_dense())
            [[0. 0.]
             [0. 0.]
             [4. 6.]]
        """
        ids, values = self.flat()
        count = row_count(self.num_rows)
        ids, sums = (ids, values) if is_coalesced(self) else sum_duplicates(ids, values, count)
        if len(ids) < count:
            sums = indexing.set_rows(jnp.zeros((count, *sums.shape[1:]), sums.dtype), ids, sums)
        return sums.reshape(self.shape).astype(self.dtype)

    def coalesce(self) -> SparseRows:
        """Sums the rows that share an id, so that each id appears once.

        Call it before you apply a nonlinear function, such as a square or a norm, to ``values``.
        Optimizers coalesce their input themselves.

        Returns:
            Equivalent ``SparseRows`` with a flat vector of ids, in no particular order. Shapes must
            be static under ``jit``, so each duplicate is replaced by padding: the id ``-1`` with a
            row of zeros. There are never more ids than the table has rows. The values are float32
            or wider.

        Examples:
            >>> import gradtx
            >>> rows = gradtx.SparseRows([7, 3, 7], [1.0, 5.0, 2.0], num_rows=10).coalesce()
            >>> sorted(zip(rows.indices.tolist(), rows.values.tolist()))
            [(-1, 0.0), (3, 5.0), (7, 3.0)]
        """
        if is_coalesced(self):
            return self
        ids, values = sum_duplicates(*self.flat(), row_count(self.num_rows))
        rows = coalesced_rows(ids, values, self.num_rows)
        return sealed(rows) if sealing.is_sealed(self._ids) else rows

    def check_ids(self) -> None:
        """Reports ids outside the table from inside ``jit``, where they cannot raise an error.

        Wrap the calling function in ``checkify.checkify``. The check is not automatic because it
        slows down every call of the compiled function.

        Examples:
            >>> import jax, jax.numpy as jnp, gradtx
            >>> from jax.experimental import checkify
            >>> def check(ids):
            ...     gradtx.SparseRows(ids, jnp.ones(2), num_rows=4).check_ids()
            >>> error, _ = jax.jit(checkify.checkify(check))(jnp.array([1, 9]))
            >>> print(error.get().split(".")[0])
            SparseRows: row id 9 is outside a table of 4 rows
        """
        from jax.experimental import checkify  # Slow to import.

        ids, count = self.indices.ravel(), row_count(self.num_rows)
        if ids.size:
            out_of_range = indexing.is_out_of_range(ids, count)
            checkify.check(
                ~jnp.any(out_of_range),
                _out_of_range_message("{}", count),
                ids[out_of_range.argmax()],
            )

    @overload
    def __add__(self, other: SparseRows) -> SparseRows: ...

    @overload
    def __add__(self, other: AnyArray) -> Array: ...

    def __add__(self, other: SparseRows | AnyArray) -> SparseRows | Array:
        if dtypes.shape_of(other) != self.shape:
            raise ValueError(
                f"cannot add SparseRows of a table of shape {self.shape} to something of shape "
                f"{dtypes.shape_of(other)}. For other arithmetic, call to_dense() first."
            )
        if isinstance(other, SparseRows):
            depth = max(depth_of(self), depth_of(other))
            a, b = at_depth(self, depth), at_depth(other, depth)
            ids, values = map(jnp.concatenate, zip(a.flat(), b.flat(), strict=True))
            stored = self._from_stored_rows or other._from_stored_rows
            return set_from_stored_rows(SparseRows(ids, values, a.num_rows), stored)
        table = jnp.asarray(other)
        if not dtypes.is_trainable(table):
            return table + self.to_dense()
        rows = unsealed(self).coalesce()
        ids, depth = rows.indices, depth_of(rows)
        if rows.dtype == table.dtype:
            return indexing.add_rows(table, ids, rows.values, depth)
        # Promoting the table would copy it, so the table keeps its dtype. Each row is added in the
        # wider dtype and rounded once.
        dtype = dtypes.wide(table.dtype, rows.dtype)
        old = indexing.read_rows(table, ids, depth).astype(dtype)
        return indexing.write_rows(table, ids, old + rows.values.astype(dtype), depth)

    __radd__ = __add__

    @overload
    def __sub__(self, other: SparseRows) -> SparseRows: ...

    @overload
    def __sub__(self, other: AnyArray) -> Array: ...

    def __sub__(self, other: SparseRows | AnyArray) -> SparseRows | Array:
        return self + -other

    def __rsub__(self, other: Any) -> Array:
        return -self + other

    def __neg__(self) -> SparseRows:
        return self * -1

    def __mul__(self, factor: ArrayLike) -> SparseRows:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> SparseRows:
        return self._scaled(operator.truediv, divisor)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("SparseRows is not an array. Call to_dense() for the whole table.")

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = map(jax.tree_util.GetAttrKey, ("indices", "values"))
        children = list(zip(keys, (self._ids, self.values), strict=True))
        return children, (self.num_rows, self._distinct, _StoredRowsFlag(self._from_stored_rows))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> SparseRows:
        ids, values = children
        rows = _unchecked_rows(ids, values, *static[:2], None)
        object.__setattr__(rows, "_from_stored_rows", static[2].from_stored_rows)
        return rows

    def _scaled(
        self, operation: Callable[[Array, ArrayLike], Array], number: ArrayLike
    ) -> SparseRows:
        if dtypes.shape_of(number):
            raise ValueError(
                f"SparseRows can only be scaled by a number, got shape {dtypes.shape_of(number)}. "
                "For other arithmetic, call to_dense() first."
            )
        return with_values(self, operation(self.values, number))

    def flat(self) -> tuple[Array, Array]:
        """Returns the ids as a vector, and the values with one row for each id.

        Each id is a row of the table or ``-1``. Duplicates are kept, and padding may hold any
        values.

        Examples:
            >>> import gradtx
            >>> rows = gradtx.SparseRows([[3, 1], [3, -1]], [[1.0, 2.0], [3.0, 4.0]], num_rows=4)
            >>> print(*rows.flat())
            [ 3  1  3 -1] [1. 2. 3. 4.]
        """
        indices = self.indices
        ids, values = (meshes.replicated(x, indices.ndim) for x in (indices, self.values))
        return _flat(ids, values, self.num_rows)


def _flat(ids: Array, values: Array, num_rows: NumRows) -> tuple[Array, Array]:
    # Checked again, because jax.tree.map, jit and vmap rebuild rows without calling __init__.
    _check_types(ids, values)
    _check_range(ids, count := row_count(num_rows))
    shape = ids.size, *values.shape[ids.ndim :]
    return indexing.clean_ids(jnp.ravel(ids), count), jnp.reshape(values, shape)


def is_rows(node: object) -> TypeGuard[SparseRows]:
    return isinstance(node, SparseRows)


def densified(tree: PyTree) -> PyTree:
    """Returns the tree with an array in place of each ``SparseRows``."""
    return jax.tree.map(lambda x: x.to_dense() if is_rows(x) else x, tree, is_leaf=is_rows)


def leading_sizes(num_rows: NumRows) -> tuple[int, ...]:
    """Returns the sizes of the leading axes that an id indexes."""
    return num_rows if isinstance(num_rows, tuple) else (num_rows,)


def row_count(num_rows: NumRows) -> int:
    return math.prod(leading_sizes(num_rows))


def num_rows_of(shape: tuple[int, ...], depth: int) -> NumRows:
    return shape[0] if depth == 1 else (shape[0], shape[1])


def depth_of(grad: object) -> int:
    """Returns how many leading axes an id indexes: 2 for rows of stacked tables, otherwise 1."""
    return len(leading_sizes(grad.num_rows)) if isinstance(grad, SparseRows) else 1


def row_shape(rows: SparseRows) -> tuple[int, ...]:
    return rows.values.shape[rows._ids.ndim :]


def at_depth(rows: SparseRows, depth: int) -> SparseRows:
    """Converts a gradient of stacked tables to one id per row (depth 2) or per table (depth 1)."""
    if depth_of(rows) == depth:
        return rows
    (ids, values), (tables, size, *shape) = rows.flat(), rows.shape
    if depth == 2:
        ids = indexing.subdivide_ids(ids, size, tables)
        return plain_rows(ids, values.reshape(ids.size, *shape), (tables, size))
    ids, _ = sum_duplicates(ids // size, jnp.zeros(len(ids)), tables)
    whole = rows.coalesce().to_dense()
    return coalesced_rows(ids, indexing.zero_padding(ids, indexing.read_rows(whole, ids)), tables)


def plain_rows(ids: Array, values: Array, num_rows: NumRows) -> SparseRows:
    """Builds rows for internal use, with no validation, and ids that are not sealed."""
    return _unchecked_rows(ids, values, num_rows, None, ids)


def coalesced_rows(ids: Array, values: Array, num_rows: NumRows) -> SparseRows:
    """Builds ``plain_rows`` from ids that the caller knows to be coalesced."""
    return _unchecked_rows(ids, values, num_rows, ids.shape, ids)


def pooled_rows(ids: Array, bags: Bags, num_rows: NumRows, dtype: DType) -> SparseRows:
    """Builds ``plain_rows`` from the gradient of each bag."""
    values = indexing.zero_padding(ids, bags.spread()).astype(dtype)
    return set_bags(plain_rows(ids, values, num_rows), bags)


def bags_of(grad: object) -> Bags | None:
    return grad._bags if isinstance(grad, SparseRows) else None


def set_bags(rows: SparseRows, bags: Bags | None) -> SparseRows:
    """Sets them in place, so ``rows`` must be a new object that nothing else refers to."""
    object.__setattr__(rows, "_bags", bags)
    return rows


def keeping_bags(change: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Returns ``change(tree)``, for a function that changes no value, such as a fence.

    In place of ``SparseRows`` that have bags, the function gets their ids and bags.
    """
    leaves, structure = jax.tree.flatten(tree, is_rows)
    new = change([x if bags_of(x) is None else (x.indices, x._bags) for x in leaves])
    pairs = zip(leaves, new, strict=True)
    return jax.tree.unflatten(
        structure,
        [
            y if bags_of(x) is None else pooled_rows(y[0], y[1], x.num_rows, x.dtype)
            for x, y in pairs
        ],
    )


def zero_rows(ids: Array, shape: tuple[int, ...], depth: int, dtype: DType) -> SparseRows:
    """Builds a zero gradient at coalesced ids, to catch rows up without training them."""
    values = jnp.zeros((len(ids), *shape[depth:]), dtypes.wide(dtype))
    return coalesced_rows(ids, values, num_rows_of(shape, depth))


def with_values(rows: SparseRows, values: Array) -> SparseRows:
    """Replaces the values. If ``rows`` is coalesced, its padding must still hold zeros."""
    new = _unchecked_rows(rows._ids, values, rows.num_rows, rows._distinct, rows._indices)
    return set_from_stored_rows(new, rows._from_stored_rows)


def sealed(rows: SparseRows) -> SparseRows:
    """Seals the ids, as rows need before they are returned to the user."""
    ids = sealing.seal(rows.indices, row_count(rows.num_rows))
    new = _unchecked_rows(ids, rows.values, rows.num_rows, rows._distinct, rows.indices)
    return set_bags(new, rows._bags)


def coalesced_together(each: Sequence[SparseRows]) -> list[SparseRows]:
    """Coalesces unsealed rows whose ids and values have the same types, in shared kernels."""
    if is_coalesced(each[0]):
        return list(each)
    sums = sum_duplicates_of_each([x.flat() for x in each], [row_count(x.num_rows) for x in each])
    return [coalesced_rows(*pair, x.num_rows) for pair, x in zip(sums, each, strict=True)]


def unsealed(rows: SparseRows) -> SparseRows:
    """Validates the user's rows, and returns them with flat, clean ids that are not sealed.

    A vector of ids that has yet to be coalesced stays on the devices that have it.
    """
    if is_coalesced(rows):
        new = coalesced_rows(*rows.flat(), rows.num_rows)
    elif (ids := rows.indices).ndim == 1:
        new = plain_rows(*_flat(ids, rows.values, rows.num_rows), rows.num_rows)
    else:
        new = plain_rows(*rows.flat(), rows.num_rows)
    return set_bags(new, rows._bags)


def was_read_without_catch_up(grad: object) -> bool:
    """Returns whether this gradient is known to have been taken without ``up_to_date``."""
    return isinstance(grad, SparseRows) and grad._from_stored_rows


def set_from_stored_rows(rows: SparseRows, from_stored_rows: bool) -> SparseRows:
    """Sets the flag in place, so ``rows`` must be a new object that nothing else refers to."""
    object.__setattr__(rows, "_from_stored_rows", from_stored_rows and rows._ids.size > 0)
    return rows


def is_coalesced(rows: SparseRows) -> bool:
    # Coalesced rows that cover the whole table must have row i at position i, and the user's code
    # may have reordered them.
    was_flattened = rows._indices is None and sealing.is_sealed(rows._ids)
    reordered = was_flattened and rows._distinct == (row_count(rows.num_rows),)
    return rows._distinct == rows._ids.shape and not reordered


def _unchecked_rows(*fields: object) -> SparseRows:
    rows = object.__new__(SparseRows)
    _set_fields(rows, *fields)
    return rows


def _set_fields(rows: SparseRows, *values: object) -> None:
    for field, value in zip(_FIELDS, values, strict=True):
        object.__setattr__(rows, field.name, value)


_FIELDS = dataclasses.fields(SparseRows)[:-2]


def _checked_num_rows(num_rows: Any) -> NumRows:
    is_pair = isinstance(num_rows, tuple | list) and len(num_rows) == 2
    try:
        sizes = tuple(map(operator.index, num_rows if is_pair else [num_rows]))
    except TypeError:
        raise TypeError(
            "SparseRows: num_rows must be a Python integer, table.shape[0], or for stacked tables "
            f"the pair tables.shape[:2], got {num_rows!r}."
        ) from None
    if min(sizes) < 0:
        raise ValueError(f"SparseRows: num_rows must be at least 0, got {num_rows}.")
    indexing.id_dtype(math.prod(sizes))
    return num_rows_of(sizes, len(sizes))


def _check_types(indices: AnyArray, values: AnyArray) -> None:
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"SparseRows: indices must be integers, got {indices.dtype}.")
    if values.shape[: indices.ndim] != indices.shape:
        raise ValueError(
            f"SparseRows: values have shape {values.shape}, but indices have shape "
            f"{indices.shape}. Give one row for each id: indices.shape + table.shape[1:]."
        )


def _check_range(indices: AnyArray, num_rows: int) -> None:
    if not indexing.is_concrete(indices):
        return
    ids = np.asarray(indices).ravel()
    out_of_range = ids[indexing.is_out_of_range(ids, num_rows)]
    if out_of_range.size:
        raise ValueError(_out_of_range_message(out_of_range[0], num_rows))


def _out_of_range_message(row_id: object, num_rows: int) -> str:
    return (
        f"SparseRows: row id {row_id} is outside a table of {num_rows} rows. "
        f"Ids must be in [0, {num_rows}), or -1 for padding."
    )
