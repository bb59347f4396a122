"""``grad`` and ``value_and_grad`` that give tables ``SparseRows``."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.paths import Leaves, Path, PyTree, join, quote
from gradtx.selectors import Selector, freeze_selector, select
from gradtx.sparse.fence import fence
from gradtx.sparse.rows import SparseRows
from gradtx.sparse.tracing import forward
from gradtx.sparse.tracing.blame import why_dense
from gradtx.sparse.tracing.evaluate import evaluate
from gradtx.sparse.tracing.values import Dense, Rows, Value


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
    read_rows: forward.RowReader | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """``value_and_grad``, whose lookups of whole rows go through ``read_rows`` under ``jit``."""
    if not callable(fn):
        raise TypeError(f"grad: fn must be a function, got {fn!r}.")
    if not isinstance(sparse, bool):
        sparse = freeze_selector(sparse, "sparse")

    @functools.wraps(fn)
    def value_and_grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        call = _Call(fn, argnums, has_aux, args, kwargs, read_rows)
        named = set() if isinstance(sparse, bool) else select(sparse, call.leaves, "sparse")
        for path in named.difference(call.paths):
            raise ValueError(f"{quote(path)} is in sparse=, but is not a real or complex array.")
        output, found = call.differentiate(find_rows=sparse is not False)
        grads: dict[Path, Any] = {}
        for path, gradient in found.items():
            if path in named and not isinstance(gradient, Rows):
                raise ValueError(
                    f"{quote(path)} cannot have a sparse gradient, because {why_dense(gradient)}.\n"
                    "  Read it only through lookups such as table[ids], or leave it out of sparse=."
                )
            wanted = path in named or (sparse is True and _is_looked_up(gradient))
            if wanted and isinstance(gradient, Rows):
                grads[path] = SparseRows(*gradient.rows, gradient.aval.shape[0])
            else:
                grads[path] = gradient.array
        if any(isinstance(gradient, SparseRows) for gradient in grads.values()):
            output, grads = fence((output, grads))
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
    both = value_and_grad(fn, argnums, has_aux, sparse=sparse)

    @functools.wraps(fn)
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
            call = _Call(fn, argnums, has_aux, *leaves.rebuild({**leaves, **arrays}))
            for path, gradient in call.differentiate(abstract=True)[1].items():
                if isinstance(gradient, Rows) and _is_looked_up(gradient):
                    size = f"{gradient.rows[0].size:,} ids of {gradient.aval.shape[0]:,} rows"
                    report[join(path)] = Sparsity(True, f"it is only read by row lookups: {size}")
                else:
                    report[join(path)] = Sparsity(False, why_dense(gradient))

        jax.eval_shape(trace, shapes)
        return report

    return explain


def _is_looked_up(gradient: Value) -> bool:
    return isinstance(gradient, Rows) and not gradient.is_zero


class _Call:
    """One call of a loss, as a function of its trainable leaves alone."""

    def __init__(
        self,
        fn: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        read_rows: forward.RowReader | None = None,
    ) -> None:
        self.read_rows = read_rows
        self.fn, self.has_aux, self.args, self.kwargs = fn, has_aux, args, kwargs
        self.several = isinstance(argnums, Sequence)
        given = argnums if isinstance(argnums, Sequence) else [argnums]
        if not all(-len(args) <= operator.index(position) < len(args) for position in given):
            raise TypeError(
                f"grad: argnums is {argnums}, but the call has {len(args)} positional arguments."
            )
        self.positions = [position % len(args) for position in given]
        if len(set(self.positions)) < len(given):
            raise ValueError(f"grad: argnums names an argument twice: {argnums}.")
        trees = tuple(args[position] for position in self.positions)
        for position, tree in zip(self.positions, trees, strict=True):
            leaves = jax.tree.leaves(tree)
            if leaves and not any(map(dtypes.is_trainable, leaves)):
                raise TypeError(
                    f"grad: argument {position} holds no real or complex array to differentiate. "
                    "Convert it to a float dtype, or choose another with argnums."
                )
        self.leaves = Leaves(trees if self.several else trees[0])
        self.paths = [path for path, leaf in self.leaves.items() if dtypes.is_trainable(leaf)]

    def differentiate(
        self, *, find_rows: bool = True, abstract: bool = False
    ) -> tuple[Any, dict[Path, Value]]:
        """The function's output, and each trainable leaf's gradient."""
        primals = [self.leaves[path] for path in self.paths]
        grads: Sequence[Value]
        if find_rows and (abstract or any(isinstance(x, jax.core.Tracer) for x in primals)):
            output, grads = self._trace_both_passes(primals)
        else:
            # On concrete values the forward pass runs as it is, so it may branch on them.
            output, pull_back = self._forward(primals)
            if find_rows:
                grads = evaluate(jax.make_jaxpr(pull_back)(), [])
            else:
                grads = [Dense(array) for array in pull_back()]
        return output, dict(zip(self.paths, grads, strict=True))

    def _trace_both_passes(self, primals: list[Any]) -> tuple[Any, list[Value]]:
        outputs: list[Any] = []
        structures: list[Any] = []

        def both(*primals: Array) -> tuple[Any, list[Any]]:
            output, pull_back = self._forward(list(primals))
            leaves, structure = jax.tree.flatten(output)
            structures.append(structure)
            # aux may hold strings and the like, which cannot leave through a jaxpr.
            outputs.extend(None if isinstance(x, jax.core.Tracer) else x for x in leaves)
            return pull_back(), [x for x in leaves if isinstance(x, jax.core.Tracer)]

        parameters = [forward.parameter(primal, self.read_rows) for primal in primals]
        values = evaluate(jax.make_jaxpr(both)(*primals), parameters)
        computed = (value.array for value in values[len(primals) :])
        output = structures[0].unflatten(next(computed) if x is None else x for x in outputs)
        return output, values[: len(primals)]

    def _forward(self, primals: list[Any]) -> tuple[Any, Callable[[], Any]]:
        loss, pull_back, aux = jax.vjp(self._loss_and_aux, *primals, has_aux=True)
        return (loss, aux) if self.has_aux else loss, lambda: pull_back(jnp.ones_like(loss))

    def _loss_and_aux(self, *primals: Array) -> tuple[Array, Any]:
        tree = self.leaves.rebuild({**self.leaves, **dict(zip(self.paths, primals, strict=True))})
        args = list(self.args)
        for position, argument in zip(
            self.positions, tree if self.several else [tree], strict=True
        ):
            args[position] = argument
        output = self.fn(*args, **self.kwargs)
        is_pair = isinstance(output, tuple | list) and len(output) == 2
        if self.has_aux != is_pair:
            raise TypeError(
                "grad: with has_aux=True the function must return a pair (loss, aux)."
                if self.has_aux
                else "grad: the function returns a pair. If that is (loss, aux), pass has_aux=True."
            )
        loss, aux = output if self.has_aux else (output, None)
        if dtypes.shape_of(loss) or not dtypes.is_kind(loss, jnp.floating):
            got = jax.typeof(loss).str_short() if dtypes.dtype_of(loss) else type(loss).__name__
            raise TypeError(
                f"grad: the loss must be a real scalar, got {got}. Reduce it with a mean or a sum."
            )
        return loss, aux
