"""``grad`` and ``value_and_grad`` that return ``SparseRows`` for embedding tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import meshes
from gradtx.base.aliases import Selector, Updates
from gradtx.base.paths import Leaves, Path, join, quote
from gradtx.base.selectors import freeze_selector, select
from gradtx.sparse.fence import fence
from gradtx.sparse.indexing import check_fits_32_bits, guess_depth, zero_padding
from gradtx.sparse.loss_call import AsInput, LossCall
from gradtx.sparse.rows import (
    SparseRows,
    keeping_bags,
    num_rows_of,
    plain_rows,
    pooled_rows,
    row_count,
    sealed,
    set_from_stored_rows,
)
from gradtx.sparse.tracing import terms
from gradtx.sparse.tracing.blame import why_dense
from gradtx.sparse.tracing.values import Rows, Spread, Value, depth_for, is_zero


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Selector = True,
) -> Callable[..., tuple[Any, Updates]]:
    """Works like ``jax.value_and_grad``, but gives embedding tables sparse gradients.

    JAX gives an embedding table a gradient as large as the table, however few rows the batch read.
    This function instead gives ``SparseRows`` to each leaf that is read only through row lookups,
    such as ``table[ids]``, ``jnp.take``, ``gradtx.lookup`` or a Flax or Equinox embedding layer.
    Other leaves get arrays, including a table that is also used whole, as with tied output weights.
    The values equal JAX's up to rounding. ``explain_sparsity`` says why a leaf is dense.

    Args:
        fn: The function to differentiate. It returns a real scalar, or ``(scalar, aux)`` with
            ``has_aux``.
        argnums: The position of the argument to differentiate, or a sequence of positions. Leaves
            that are not real or complex, such as integers, get the gradient ``None``.
        has_aux: Whether ``fn`` returns a pair, whose second item is not differentiated.
        sparse: The leaves that get ``SparseRows``. ``True`` means every leaf that ``fn`` reads only
            through row lookups, and ``False`` means none. You can also name exactly the leaves:
            with a glob such as ``"*/embedding"``, a list of globs, a pytree of booleans, or a
            function that returns one. If a named leaf cannot be sparse, the call raises a
            ``ValueError`` that gives the operation responsible. With several ``argnums``, paths
            start with ``0/``, ``1/`` and so on.

    Returns:
        A function with the arguments of ``fn``. It returns ``(value, grads)``, or ``((value, aux),
        grads)`` with ``has_aux``. ``grads`` has the structure of the differentiated argument, or is
        a tuple if ``argnums`` is a sequence.

    Examples:
        The gradient holds only the two rows that were read, out of 1,000.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(table, ids):
        ...     return table[ids].sum()
        >>> value, rows = gradtx.value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3]))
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
) -> Callable[..., tuple[Any, Updates]]:
    """Implements ``value_and_grad``.

    Under ``jit``, ``as_input`` decides how the loss reads each parameter. ``train_step`` uses it
    for native lookups, and to catch rows up as they are read. The rows then stay inside gradtx, and
    their ids are not sealed.
    """
    if not callable(fn):
        raise TypeError(f"grad: fn must be a function, got {fn!r}.")
    if not isinstance(sparse, bool):
        sparse = freeze_selector(sparse, "sparse")

    @functools.wraps(fn)
    def value_and_grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, Updates]:
        check_fits_32_bits((args[1:], kwargs), "grad")
        call = LossCall(fn, argnums, has_aux, args, kwargs, as_input)
        named = set() if isinstance(sparse, bool) else select(sparse, call.leaves, "sparse")
        for path in named.difference(call.paths):
            raise ValueError(f"{quote(path)} is in sparse=, but is not a real or complex array.")
        output, gradients = call.differentiate(find_rows=sparse is not False)
        grads: dict[Path, Array | SparseRows] = {}
        has_no_ids = any(map(is_zero, gradients.values())) and call.may_have_no_ids()
        for path, gradient in gradients.items():
            rows = None
            if path in named or sparse is True:
                # A table stays sparse in a step that does not read it: under lazy, dense zeros
                # would move every row.
                is_table = has_no_ids or path in named or path in call.substituted
                depth = guess_depth(gradient.shape) if is_table else 0
                rows = _as_rows(gradient, depth, reads_bags=path in call.pooled)
            if path in named and rows is None:
                raise ValueError(
                    f"{quote(path)} cannot have a sparse gradient, because {why_dense(gradient)}.\n"
                    "  Read it only through lookups such as table[ids], or leave it out of sparse=."
                )
            grads[path] = gradient.array if rows is None else rows
        if any(isinstance(x, SparseRows) for x in grads.values()):
            output, grads = keeping_bags(fence, (output, grads))
            if as_input is None:
                stored = call.reads_stored_rows()
                rows_of = {path: x for path, x in grads.items() if isinstance(x, SparseRows)}
                grads |= {
                    k: set_from_stored_rows(sealed(_whole(x)), stored) for k, x in rows_of.items()
                }
        return output, call.leaves.rebuild(grads)

    return value_and_grad_fn


def _whole(rows: SparseRows) -> SparseRows:
    """Replicates rows that an Explicit mesh has split, so that users' code need not mind that."""
    is_split = any(meshes.typed_sharding(x) for x in (rows.indices, rows.values))
    return plain_rows(*rows.flat(), rows.num_rows) if is_split else rows


def grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Selector = True,
) -> Callable[..., Updates]:
    """Works like ``jax.grad``, but gives embedding tables sparse gradients.

    JAX gives an embedding table a gradient as large as the table, however few rows the batch read.
    This function instead gives ``SparseRows`` to each leaf that is read only through row lookups,
    such as ``table[ids]``, ``jnp.take``, ``gradtx.lookup`` or a Flax or Equinox embedding layer.
    Other leaves get arrays, including a table that is also used whole, as with tied output weights.
    The values equal JAX's up to rounding. ``explain_sparsity`` says why a leaf is dense.

    Args:
        fn: The function to differentiate. It returns a real scalar, or ``(scalar, aux)`` with
            ``has_aux``.
        argnums: The position of the argument to differentiate, or a sequence of positions. Leaves
            that are not real or complex, such as integers, get the gradient ``None``.
        has_aux: Whether ``fn`` returns a pair, whose second item is not differentiated.
        sparse: The leaves that get ``SparseRows``. ``True`` means every leaf that ``fn`` reads only
            through row lookups, and ``False`` means none. You can also name exactly the leaves:
            with a glob such as ``"*/embedding"``, a list of globs, a pytree of booleans, or a
            function that returns one. If a named leaf cannot be sparse, the call raises a
            ``ValueError`` that gives the operation responsible. With several ``argnums``, paths
            start with ``0/``, ``1/`` and so on.

    Returns:
        A function with the arguments of ``fn``. It returns ``grads``, or ``(grads, aux)`` with
        ``has_aux``. ``grads`` has the structure of the differentiated argument, or is a tuple if
        ``argnums`` is a sequence.

    Examples:
        The table gets ``SparseRows``, and the output layer gets an array.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(params, ids):
        ...     return (params["table"][ids] @ params["head"]).sum()
        >>> params = {"table": jnp.ones((1000, 2)), "head": jnp.array([0.5, 2.0])}
        >>> grads = gradtx.grad(loss)(params, jnp.array([7, 3]))
        >>> print(grads["table"].indices, grads["table"].values.tolist(), grads["head"])
        [7 3] [[0.5, 2.0], [0.5, 2.0]] [2. 2.]
    """
    return without_value(value_and_grad(fn, argnums, has_aux, sparse=sparse), has_aux)


def without_value(
    both: Callable[..., tuple[Any, Updates]], has_aux: bool
) -> Callable[..., Updates]:
    """Turns a ``value_and_grad`` function into the matching ``grad`` function."""

    @functools.wraps(both)
    def grad_fn(*args: Any, **kwargs: Any) -> Updates:
        output, grads = both(*args, **kwargs)
        return (grads, output[1]) if has_aux else grads

    return grad_fn


class Sparsity(NamedTuple):
    """The report of ``explain_sparsity`` for one leaf.

    Attributes:
        sparse: Whether ``grad`` gives the leaf ``SparseRows`` under ``sparse=True``.
        reason: Why. For a sparse leaf it counts the ids. For a leaf that is used whole it names the
            operation and its source line.
    """

    sparse: bool
    reason: str


def explain_sparsity(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., dict[str, Sparsity]]:
    """Reports which leaves get sparse gradients from ``grad``, and why the others do not.

    Use it when a table that you expected to be sparse is dense. It only traces ``fn`` and computes
    nothing, so it works on a model of any size.

    Args:
        fn: The function to differentiate. It returns a real scalar, or ``(scalar, aux)`` with
            ``has_aux``.
        argnums: The position of the argument to differentiate, or a sequence of positions.
        has_aux: Whether ``fn`` returns a pair, whose second item is not differentiated.

    Returns:
        A function with the arguments of ``fn``, in which a ``jax.ShapeDtypeStruct`` may replace any
        array. It returns a dict from the path of each real or complex leaf to a named tuple
        ``(sparse, reason)``. For a leaf that is used whole, ``reason`` names the operation and its
        source line.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> def loss(params, ids):
        ...     return (params["table"][ids] @ params["head"]).sum()
        >>> params = {"table": jnp.ones((1000, 2)), "head": jnp.ones(2)}
        >>> report = gradtx.explain_sparsity(loss)(params, jnp.array([7, 3]))
        >>> report["table"]
        Sparsity(sparse=True, reason='it is only read by row lookups: 2 ids of 1,000 rows')
        >>> print(report["head"].reason.split(" at ")[0])
        it is used whole: its gradient comes from `dot_general`
    """

    def explain(*args: Any, **kwargs: Any) -> dict[str, Sparsity]:
        report = {}
        leaves = Leaves((args, kwargs))
        shapes = {p: x for p, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct)}

        def trace(arrays: dict[Path, Array]) -> None:
            call = LossCall(fn, argnums, has_aux, *leaves.rebuild({**leaves, **arrays}))
            _, gradients = call.differentiate(abstract=True)
            for path, gradient in gradients.items():
                if rows := _as_rows(gradient, 0):
                    size = f"{rows.indices.size:,} ids of {row_count(rows.num_rows):,} rows"
                    report[join(path)] = Sparsity(True, f"it is only read by row lookups: {size}")
                else:
                    report[join(path)] = Sparsity(False, why_dense(gradient))

        jax.eval_shape(trace, shapes)
        return report

    return explain


def _as_rows(
    gradient: Value, depth_if_empty: int, *, reads_bags: bool = False
) -> SparseRows | None:
    """Converts a gradient from the evaluator to ``SparseRows``, or returns ``None`` if it is dense.

    A zero gradient becomes ``SparseRows`` with no ids at depth ``depth_if_empty``. If that is 0,
    the gradient stays dense.
    """
    if not isinstance(gradient, Rows) or not (shape := gradient.shape):
        return None
    if not gradient.terms:
        values = jnp.zeros((0, *shape[depth_if_empty:]), gradient.aval.dtype)
        num_rows = num_rows_of(shape, depth_if_empty or 1)
        return plain_rows(jnp.zeros(0, jnp.int32), values, num_rows) if depth_if_empty else None
    term = terms.final_term(gradient, reads_bags=reads_bags)
    depth = depth_for(shape, term.num_rows)
    if depth > 1 and not (depth == 2 < len(shape)):
        return None
    ids = term.ids.get()
    if isinstance(term.values, Spread):
        return pooled_rows(
            ids, term.values.bags.get(), num_rows_of(shape, depth), gradient.aval.dtype
        )
    # Padding may hold NaN, which would trip a user's check that the gradient is finite.
    return plain_rows(ids, zero_padding(ids, term.values.get()), num_rows_of(shape, depth))
