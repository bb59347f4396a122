"""``SparseRows``."""

import dataclasses
import math
import operator
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes, meshes
from gradtx.paths import Atom
from gradtx.sparse import checksum, indexing
from gradtx.sparse.duplicates import sum_duplicates

NumRows: TypeAlias = int | tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _Note:
    """It travels with a tree's structure, and never makes two structures differ."""

    from_stored_rows: bool = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class SparseRows(Atom):
    """A gradient or update of some rows of a table.

    It stands for the array of ``num_rows`` rows that is zero but for ``values`` added at
    ``indices``. It adds to a table or to other rows, and scales by a number. It is a pytree whose
    leaves include the indices. If ``jax.tree.map`` does arithmetic on them, using the result is an
    error, or under ``jit`` gives NaN, which ``check_ids`` explains.

    Args:
        indices: Integer row ids of any shape. Duplicates add up, and ``-1`` is padding. Any other
            id outside the table is an error if it is concrete, and touches no row under ``jit``.
        values: One row for each id, of shape ``indices.shape + table.shape[1:]``.
        num_rows: ``table.shape[0]``. For stacked tables, the pair ``(fields, vocabulary)``: row
            ``i`` of table ``f`` then has the id ``f * vocabulary + i``, and ``table.shape[2:]`` is
            the shape of a row.

    >>> rows = SparseRows([2, 0, 2, -1], [1.0, 5.0, 2.0, 9.0], num_rows=4)
    >>> print(rows.to_dense())
    [5. 0. 3. 0.]
    >>> print(jnp.ones(4) + 2 * rows)
    [11.  1.  7.  1.]
    """

    indices: Array
    values: Array
    num_rows: NumRows
    # The shape that the indices had when they were coalesced. Stacking, gathering across devices
    # or concatenating changes the shape, and so withdraws the promise.
    _distinct: tuple[int, ...] | None = dataclasses.field(repr=False)
    # None for rows that only gradtx's own code handles.
    _checksum: Array | None = dataclasses.field(repr=False, default=None)
    # Whether it was rebuilt from its leaves, which may have been changed in between.
    _was_flattened: bool = dataclasses.field(repr=False, default=False)
    # Whether `grad` is known to have read the table without `up_to_date`.
    _from_stored_rows: bool = dataclasses.field(repr=False, default=False)

    __array_ufunc__ = None  # NumPy then leaves `table + rows` to __radd__.

    def __init__(self, indices: Any, values: Any, num_rows: NumRows) -> None:
        num_rows = _checked_num_rows(num_rows)
        indices = indexing.as_ids(indices)
        values = jnp.asarray(values)
        _check_types(indices, values)
        _check_range(indices, row_count(num_rows))
        if isinstance(indices, np.ndarray):
            indices = jnp.asarray(indices.astype(indexing.id_dtype(row_count(num_rows))))
        if not dtypes.is_trainable(values):
            values = values.astype(float)
        _fill(self, indices, values, num_rows, None, checksum.checksum_of(indices), False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's shape."""
        return (*leading_sizes(self.num_rows), *row_shape(self))

    @property
    def ndim(self) -> int:
        """The table's rank."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The values' dtype."""
        return self.values.dtype

    def to_dense(self) -> Array:
        """The whole array, in the values' dtype."""
        ids, values = self.flat()
        count = row_count(self.num_rows)
        ids, sums = sum_duplicates(ids, values, count)
        if len(ids) < count:
            sums = indexing.set_rows(jnp.zeros((count, *sums.shape[1:]), sums.dtype), ids, sums)
        return sums.reshape(self.shape).astype(self.dtype)

    def coalesce(self) -> "SparseRows":
        """The same rows with each id once.

        The result has a flat vector of ids in which padding takes the place of duplicates, and no
        more ids than the table has rows. Padding holds zeros. Values are at least float32.
        """
        if is_coalesced(self) and not _may_be_changed(self):
            return self
        ids, values = self.flat()
        if not is_coalesced(self):
            ids, values = sum_duplicates(ids, values, row_count(self.num_rows))
        rows = distinct_rows(ids, values, self.num_rows)
        return rows if self._checksum is None else with_checksum(rows)

    def check_ids(self) -> None:
        """Reports bad ids from inside ``jit``, through ``checkify.checkify``.

        Those are ids outside the table, and ids that something has done arithmetic on.
        """
        from jax.experimental import checkify  # Slow to import.

        ids, count = self.indices.ravel(), row_count(self.num_rows)
        if _may_be_changed(self):
            _, intact = checksum.compare(self.indices, self.values, self._checksum)
            checkify.check(intact, checksum.MESSAGE)
        if ids.size:
            stray = indexing.is_stray(ids, count)
            checkify.check(~stray.any(), _stray_message("{}", count), ids[stray.argmax()])

    def __add__(self, other: Any) -> Any:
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
            return note_stored_rows(SparseRows(ids, values, a.num_rows), stored)
        table = jnp.asarray(other)
        if not dtypes.is_trainable(table):
            return table + self.to_dense()
        rows = without_checksum(self).coalesce()
        ids, depth = rows.indices, depth_of(rows)
        if rows.dtype == table.dtype:
            return indexing.add_rows(table, ids, rows.values, depth)
        # The table keeps its dtype, since promoting it would copy it. Each row is rounded once.
        dtype = dtypes.wide(table.dtype, rows.dtype)
        old = indexing.read_rows(table, ids, depth).astype(dtype)
        return indexing.write_rows(table, ids, old + rows.values.astype(dtype), depth)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __mul__(self, factor: Any) -> "SparseRows":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "SparseRows":
        return self._scaled(operator.truediv, divisor)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("SparseRows is not an array. Call to_dense() for the whole table.")

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        names = "indices", "values", "_checksum"
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return children, (self.num_rows, self._distinct, _Note(self._from_stored_rows))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "SparseRows":
        indices, values, *rest = children
        rows = _made(indices, values, *static[:2], *(rest or [None]), True)
        object.__setattr__(rows, "_from_stored_rows", static[2].from_stored_rows)
        return rows

    def _scaled(self, operation: Any, number: Any) -> "SparseRows":
        if dtypes.shape_of(number):
            raise ValueError(
                f"SparseRows can only be scaled by a number, got shape {dtypes.shape_of(number)}. "
                "For other arithmetic, call to_dense() first."
            )
        return with_values(self, operation(self.values, number))

    def flat(self) -> tuple[Array, Array]:
        """A vector of ids, each a row of the table or -1, and their values."""
        # Checked again, because jax.tree.map and transformations build rows without __init__.
        _check_types(self.indices, self.values)
        count, rank = row_count(self.num_rows), self.indices.ndim
        ids, values = (meshes.replicated(x, rank) for x in (self.indices, self.values))
        if _may_be_changed(self):
            ids, values = _verified(ids, values, meshes.replicated(self._checksum, rank), count)
        _check_range(ids, count)
        ids = indexing.clean_ids(jnp.ravel(ids), count)
        return ids, jnp.reshape(values, (ids.size, *row_shape(self)))


def leading_sizes(num_rows: NumRows) -> tuple[int, ...]:
    """The sizes of the axes that an id selects along."""
    return num_rows if isinstance(num_rows, tuple) else (num_rows,)


def row_count(num_rows: NumRows) -> int:
    return math.prod(leading_sizes(num_rows))


def num_rows_of(shape: tuple[int, ...], depth: int) -> NumRows:
    return shape[0] if depth == 1 else (shape[0], shape[1])


def depth_of(grad: Any) -> int:
    """How many axes of the leaf an id stands for: two for rows of stacked tables, and else one."""
    return len(leading_sizes(grad.num_rows)) if isinstance(grad, SparseRows) else 1


def row_shape(rows: SparseRows) -> tuple[int, ...]:
    return rows.values.shape[rows.indices.ndim :]


def at_depth(rows: SparseRows, depth: int) -> SparseRows:
    """The same gradient, with an id for each row of stacked tables, or for each whole table."""
    if depth_of(rows) == depth:
        return rows
    (ids, values), (tables, size, *shape) = rows.flat(), rows.shape
    if depth == 2:
        ids = indexing.subdivided(ids, size, tables)
        return plain_rows(ids, values.reshape(ids.size, *shape), (tables, size))
    ids, _ = sum_duplicates(ids // size, jnp.zeros(len(ids)), tables)
    whole = rows.coalesce().to_dense()
    return distinct_rows(ids, indexing.zero_padding(ids, indexing.read_rows(whole, ids)), tables)


def plain_rows(ids: Array, values: Array, num_rows: NumRows) -> SparseRows:
    """Rows for gradtx's own use, with no checksum."""
    return _made(ids, values, num_rows, None, None, False)


def distinct_rows(ids: Array, values: Array, num_rows: NumRows) -> SparseRows:
    """``plain_rows`` whose ids the caller knows to be coalesced."""
    return _made(ids, values, num_rows, ids.shape, None, False)


def blank_rows(ids: Array, shape: tuple[int, ...], depth: int, dtype: Any) -> SparseRows:
    """Zeros at these ids of a table of this shape, for a step that reads no gradient."""
    values = jnp.zeros((len(ids), *shape[depth:]), dtypes.wide(dtype))
    return distinct_rows(ids, values, num_rows_of(shape, depth))


def with_values(rows: SparseRows, values: Array) -> SparseRows:
    """The same ids with other values, in which zeros are still zeros."""
    rest = rows.num_rows, rows._distinct, rows._checksum, rows._was_flattened
    return note_stored_rows(_made(rows.indices, values, *rest), rows._from_stored_rows)


def with_checksum(rows: SparseRows) -> SparseRows:
    """Plain rows, made ready to be handed to the user."""
    hashes = checksum.checksum_of(rows.indices)
    return _made(rows.indices, rows.values, rows.num_rows, rows._distinct, hashes, False)


def without_checksum(rows: SparseRows) -> SparseRows:
    """The user's rows as plain ones, checked, and with a vector of clean ids."""
    return (distinct_rows if is_coalesced(rows) else plain_rows)(*rows.flat(), rows.num_rows)


def is_from_stored_rows(grad: Any) -> bool:
    return isinstance(grad, SparseRows) and grad._from_stored_rows


def note_stored_rows(rows: SparseRows, whether: bool) -> SparseRows:
    """Changes ``rows``, which must be new."""
    object.__setattr__(rows, "_from_stored_rows", whether and rows.indices.size > 0)
    return rows


def is_coalesced(rows: SparseRows) -> bool:
    # Rows that fill the table must each be in their own place, and may have been reordered.
    reordered = _may_be_changed(rows) and rows._distinct == (row_count(rows.num_rows),)
    return rows._distinct == rows.indices.shape and not reordered


def _may_be_changed(rows: SparseRows) -> bool:
    return rows._was_flattened and rows._checksum is not None


def _verified(ids: Any, values: Any, hashes: Any, count: int) -> tuple[Any, Any]:
    """After arithmetic on the ids, an error, or where that is not known yet, NaN in real rows."""
    if dtypes.shape_of(hashes) != ids.shape:
        raise ValueError(checksum.MESSAGE)
    same, intact = checksum.compare(ids, values, hashes)
    if indexing.is_known(intact) and not intact:
        raise ValueError(checksum.MESSAGE)
    if indexing.is_known(intact):
        _check_range(jnp.where(same, ids, 0), count)
    rows = jnp.where(same, indexing.clean_ids(ids, count), indexing.PADDING)
    anywhere = ids.astype(rows.dtype) % max(count, 1)
    return jnp.where(intact, rows, anywhere), jnp.where(intact, values, jnp.nan)


def _made(*fields: Any) -> SparseRows:
    rows = object.__new__(SparseRows)
    _fill(rows, *fields)
    return rows


def _fill(rows: SparseRows, *values: Any) -> None:
    for field, value in zip(_FIELDS, values, strict=True):
        object.__setattr__(rows, field.name, value)


_FIELDS = dataclasses.fields(SparseRows)[:-1]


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


def _check_types(indices: Any, values: Any) -> None:
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"SparseRows: indices must be integers, got {indices.dtype}. If they once were, "
            "something has done arithmetic on them. In place of pmean or psum, use "
            "gradtx.all_reduce. In place of jax.tree.map, scale with `rows * factor`, or pass "
            "is_leaf=lambda x: isinstance(x, gradtx.SparseRows)."
        )
    if values.shape[: indices.ndim] != indices.shape:
        raise ValueError(
            f"SparseRows: values have shape {values.shape}, but indices have shape "
            f"{indices.shape}. Give one row for each id: indices.shape + table.shape[1:]."
        )


def _check_range(indices: Any, num_rows: int) -> None:
    if not indexing.is_known(indices):
        return
    ids = np.asarray(indices).ravel()
    stray = ids[indexing.is_stray(ids, num_rows)]
    if stray.size:
        raise ValueError(_stray_message(stray[0], num_rows))


def _stray_message(row_id: Any, num_rows: int) -> str:
    return (
        f"SparseRows: row id {row_id} is outside a table of {num_rows} rows. "
        f"Ids must be in [0, {num_rows}), or -1 for padding."
    )
