"""``grad`` and ``value_and_grad`` that give tables ``SparseRows``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.aliases import PyTree, Selector
from gradtx.paths import Leaves, Path, join, quote
from gradtx.selectors import freeze_selector, select
from gradtx.sparse.fence import fence
from gradtx.sparse.indexing import usual_depth, zero_padding
from gradtx.sparse.loss_call import AsInput, LossCall
from gradtx.sparse.rows import (
    SparseRows,
    note_stored_rows,
    num_rows_of,
    plain_rows,
    row_count,
    with_checksum,
)
from gradtx.sparse.tracing import terms
from gradtx.sparse.tracing.blame import why_dense
from gradtx.sparse.tracing.values import Rows, Value, depth_for


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Selector = True,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like ``jax.value_and_grad``, but the gradient of a table holds only the rows that were read.

    Args:
        fn: A function that returns a real scalar, or ``(scalar, aux)`` with ``has_aux``.
        argnums: The argument or arguments to differentiate. Their leaves that are not real or
            complex arrays get the gradient ``None``. With several, paths start with ``0/``, ``1/``.
        has_aux: Whether ``fn`` also returns something that is not differentiated.
        sparse: ``True`` gives ``SparseRows`` to each leaf that is only read by row lookups, and
            ``False`` to none. A selector gives them to exactly its leaves, or raises an error that
            names the operation in the way.

    >>> loss = lambda table, ids: table[ids].sum()
    >>> value, rows = value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3]))
    >>> print(value, rows.indices, rows.values.shape)
    4.0 [7 3] (2, 2)
    """
    return differentiated(fn, argnums, has_aux, sparse)


def differentiated(
    fn: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    sparse: Selector,
    as_input: AsInput | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """``value_and_grad``, whose loss reads its leaves through ``as_input`` under ``jit``."""
    if not callable(fn):
        raise TypeError(f"grad: fn must be a function, got {fn!r}.")
    if not isinstance(sparse, bool):
        sparse = freeze_selector(sparse, "sparse")

    @functools.wraps(fn)
    def value_and_grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        call = LossCall(fn, argnums, has_aux, args, kwargs, as_input)
        named = set() if isinstance(sparse, bool) else select(sparse, call.leaves, "sparse")
        for path in named.difference(call.paths):
            raise ValueError(f"{quote(path)} is in sparse=, but is not a real or complex array.")
        output, found = call.differentiate(find_rows=sparse is not False)
        unread = call.read_with_no_ids(found) if sparse is True else {}
        grads: dict[Path, Any] = {}
        for path, gradient in found.items():
            rows = None
            if path in named:
                rows = _as_rows(gradient, usual_depth(gradient.shape))
            elif sparse is True:
                rows = _as_rows(gradient, unread.get(path, 0))
            if path in named and rows is None:
                raise ValueError(
                    f"{quote(path)} cannot have a sparse gradient, because {why_dense(gradient)}.\n"
                    "  Read it only through lookups such as table[ids], or leave it out of sparse=."
                )
            grads[path] = gradient.array if rows is None else rows
        if tables := [path for path, x in grads.items() if isinstance(x, SparseRows)]:
            output, grads = fence((output, grads))
            stored = as_input is None and call.reads_stored_rows()
            grads |= {x: note_stored_rows(with_checksum(grads[x]), stored) for x in tables}
        return output, call.leaves.rebuild(grads)

    return value_and_grad_fn


def grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Selector = True,
) -> Callable[..., PyTree]:
    """Like ``jax.grad``, with ``SparseRows`` for tables. See ``value_and_grad``."""
    return without_value(value_and_grad(fn, argnums, has_aux, sparse=sparse), has_aux)


def without_value(both: Callable[..., tuple[Any, PyTree]], has_aux: bool) -> Callable[..., PyTree]:
    @functools.wraps(both)
    def grad_fn(*args: Any, **kwargs: Any) -> PyTree:
        output, grads = both(*args, **kwargs)
        return (grads, output[1]) if has_aux else grads

    return grad_fn


class Sparsity(NamedTuple):
    """Whether a leaf's gradient is ``SparseRows`` under ``sparse=True``, and why."""

    sparse: bool
    reason: str


def explain_sparsity(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., dict[str, Sparsity]]:
    """Says which leaves ``grad`` finds sparse, and why the others are not.

    The result takes ``fn``'s arguments, in which a ``jax.ShapeDtypeStruct`` may stand for an array,
    and computes nothing. It returns ``{path: (sparse, reason)}``, in named tuples.

    >>> loss = lambda p, ids: (p["table"][ids] @ p["head"]).sum()
    >>> params = {"table": jnp.ones((1000, 2)), "head": jnp.ones(2)}
    >>> report = explain_sparsity(loss)(params, jnp.array([7, 3]))
    >>> report["table"]
    Sparsity(sparse=True, reason='it is only read by row lookups: 2 ids of 1,000 rows')
    >>> report["head"].sparse
    False
    """

    def explain(*args: Any, **kwargs: Any) -> dict[str, Sparsity]:
        report = {}
        leaves = Leaves((args, kwargs))
        shapes = {p: x for p, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct)}

        def trace(arrays: dict[Path, Array]) -> None:
            call = LossCall(fn, argnums, has_aux, *leaves.rebuild({**leaves, **arrays}))
            _, found = call.differentiate(abstract=True)
            unread = call.read_with_no_ids(found)
            for path, gradient in found.items():
                if rows := _as_rows(gradient, unread.get(path, 0)):
                    size = f"{rows.indices.size:,} ids of {row_count(rows.num_rows):,} rows"
                    report[join(path)] = Sparsity(True, f"it is only read by row lookups: {size}")
                else:
                    report[join(path)] = Sparsity(False, why_dense(gradient))

        jax.eval_shape(trace, shapes)
        return report

    return explain


def _as_rows(gradient: Value, depth_if_empty: int) -> SparseRows | None:
    """``None`` if it is dense, or is zero and has no ``depth_if_empty``."""
    if not isinstance(gradient, Rows) or not (shape := gradient.shape):
        return None
    if not gradient.terms:
        values = jnp.zeros((0, *shape[depth_if_empty:]), gradient.aval.dtype)
        num_rows = num_rows_of(shape, depth_if_empty or 1)
        return plain_rows(jnp.zeros(0, jnp.int32), values, num_rows) if depth_if_empty else None
    term = terms.as_one(gradient)
    depth = depth_for(shape, term.num_rows)
    if depth > 1 and not (depth == 2 < len(shape)):
        return None
    ids = term.ids.get()  # Padding may hold NaN, which a check of the user's own would find.
    return plain_rows(ids, zero_padding(ids, term.values.get()), num_rows_of(shape, depth))
