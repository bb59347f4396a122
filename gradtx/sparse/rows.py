"""``SparseRows``."""

import dataclasses
import operator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes, meshes
from gradtx.paths import Atom
from gradtx.sparse import indexing
from gradtx.sparse.duplicates import sum_duplicates


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class SparseRows(Atom):
    """A gradient or update of some rows of a table.

    It stands for the array of ``num_rows`` rows that is zero but for ``values`` added at
    ``indices``. It adds to a table or to other rows, and scales by a number. It is a pytree whose
    leaves include the indices, so ``jax.tree.map`` must not do arithmetic inside it.

    Args:
        indices: Integer row ids of any shape. Duplicates add up, and ``-1`` is padding. Any other
            id outside the table is an error if it is concrete, and touches no row under ``jit``.
        values: One row for each id, of shape ``indices.shape + table.shape[1:]``.
        num_rows: ``table.shape[0]``.

    >>> rows = SparseRows([2, 0, 2, -1], [1.0, 5.0, 2.0, 9.0], num_rows=4)
    >>> print(rows.to_dense())
    [5. 0. 3. 0.]
    >>> print(jnp.ones(4) + 2 * rows)
    [11.  1.  7.  1.]
    """

    indices: Array
    values: Array
    num_rows: int
    # The shape that the indices had when they were coalesced. Stacking, gathering across devices
    # or concatenating changes the shape, and so withdraws the promise.
    _distinct: tuple[int, ...] | None = dataclasses.field(repr=False)

    __array_ufunc__ = None  # NumPy then leaves `table + rows` to __radd__.

    def __init__(self, indices: Any, values: Any, num_rows: int) -> None:
        num_rows = _checked_num_rows(num_rows)
        indices = _as_indices(indices)
        values = jnp.asarray(values)
        _check(indices, values, num_rows)
        if isinstance(indices, np.ndarray):
            indices = jnp.asarray(indices.astype(indexing.id_dtype(num_rows)))
        if not dtypes.is_trainable(values):
            values = values.astype(float)
        _fill(self, indices, values, num_rows, None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's shape."""
        return (self.num_rows, *self.values.shape[self.indices.ndim :])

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
        zeros = jnp.zeros(self.shape, dtypes.wide(self.dtype))
        return indexing.scatter_add(zeros, ids, values.astype(zeros.dtype)).astype(self.dtype)

    def coalesce(self) -> "SparseRows":
        """The same rows with each id once.

        The result has a flat vector of ids in which padding takes the place of duplicates, and no
        more ids than the table has rows. Padding holds zeros. Values are at least float32.
        """
        if is_coalesced(self):
            _check(self.indices, self.values, self.num_rows)
            return self
        ids, sums = sum_duplicates(*self.flat(), self.num_rows)
        return distinct_rows(ids, sums, self.num_rows)

    def check_ids(self) -> None:
        """Reports an id outside the table from inside ``jit``, through ``checkify.checkify``."""
        from jax.experimental import checkify  # Slow to import.

        ids = self.indices.ravel()
        if ids.size:
            stray = indexing.is_stray(ids, self.num_rows)
            checkify.check(~stray.any(), _stray_message("{}", self.num_rows), ids[stray.argmax()])

    def __add__(self, other: Any) -> Any:
        if dtypes.shape_of(other) != self.shape:
            raise ValueError(
                f"cannot add SparseRows of a table of shape {self.shape} to something of shape "
                f"{dtypes.shape_of(other)}. For other arithmetic, call to_dense() first."
            )
        if isinstance(other, SparseRows):
            ids, values = map(jnp.concatenate, zip(self.flat(), other.flat(), strict=True))
            return SparseRows(ids, values, self.num_rows)
        table = jnp.asarray(other)
        if not dtypes.is_trainable(table):
            return table + self.to_dense()
        rows = self.coalesce()
        if rows.dtype == table.dtype and len(rows.indices) < len(table):
            return indexing.scatter_add(table, rows.indices, rows.values)
        # The table keeps its dtype, since promoting it would copy it. Each row is rounded once.
        dtype = dtypes.wide(table.dtype, rows.dtype)
        old = indexing.read_rows(table, rows.indices).astype(dtype)
        return indexing.write_rows(table, rows.indices, old + rows.values.astype(dtype))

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
        key = jax.tree_util.GetAttrKey
        children = (key("indices"), self.indices), (key("values"), self.values)
        return children, (self.num_rows, self._distinct)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "SparseRows":
        rows = object.__new__(cls)
        _fill(rows, *children, *static)
        return rows

    def _scaled(self, operation: Any, number: Any) -> "SparseRows":
        if dtypes.shape_of(number):
            raise ValueError(
                f"SparseRows can only be scaled by a number, got shape {dtypes.shape_of(number)}. "
                "For other arithmetic, call to_dense() first."
            )
        values = operation(self.values, number)
        return self.tree_unflatten((self.num_rows, self._distinct), (self.indices, values))

    def flat(self) -> tuple[Array, Array]:
        """A vector of ids, each a row of the table or -1, and their values."""
        # Checked again, because jax.tree.map and transformations build rows without __init__.
        _check(self.indices, self.values, self.num_rows)
        ids, values = (meshes.replicated(x, self.indices.ndim) for x in (self.indices, self.values))
        ids = indexing.clean_ids(jnp.ravel(ids), self.num_rows)
        return ids, jnp.reshape(values, (ids.size, *self.shape[1:]))


def distinct_rows(ids: Array, values: Array, num_rows: int) -> SparseRows:
    """Rows whose ids the caller knows to be coalesced."""
    return SparseRows.tree_unflatten((num_rows, ids.shape), (ids, values))


def is_coalesced(rows: SparseRows) -> bool:
    return rows._distinct == rows.indices.shape


def _fill(rows: SparseRows, *values: Any) -> None:
    for name, value in zip(("indices", "values", "num_rows", "_distinct"), values, strict=True):
        object.__setattr__(rows, name, value)


def _checked_num_rows(num_rows: Any) -> int:
    try:
        count = operator.index(num_rows)
    except TypeError:
        raise TypeError(
            f"SparseRows: num_rows must be a Python integer, table.shape[0], got {num_rows!r}."
        ) from None
    if count < 0:
        raise ValueError(f"SparseRows: num_rows must be at least 0, got {count}.")
    indexing.id_dtype(count)
    return count


def _as_indices(indices: Any) -> Any:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices)):
        indices = jnp.asarray(indices)
    else:
        indices = np.asarray(indices)  # jnp.asarray would narrow 64-bit ids before the check.
    return indices if indices.size else indices.astype(np.int32)


def _check(indices: Any, values: Any, num_rows: int) -> None:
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
    if isinstance(indices, jax.core.Tracer) or not getattr(indices, "is_fully_addressable", True):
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
