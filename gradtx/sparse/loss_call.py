"""Differentiating one call of a loss with the jaxpr evaluator in ``tracing/``."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes, jax_internals
from gradtx.base.aliases import PyTree
from gradtx.base.jax_internals import Tracer, is_traced
from gradtx.base.paths import Leaves, Path
from gradtx.interop.mutation import without_changes
from gradtx.sparse import substitution
from gradtx.sparse.indexing import Shape, guess_depth
from gradtx.sparse.tracing.evaluate import cotangent_of, evaluate
from gradtx.sparse.tracing.forward import plain_table
from gradtx.sparse.tracing.values import (
    Dense,
    Rows,
    Value,
    depth_for,
    has_elements,
    is_zero,
)

AsInput: TypeAlias = Callable[[Path, Array], Dense]
"""Maps a parameter's path and array to the value that the evaluator gives the loss for it."""


class LossCall:
    """One call of a loss, seen as a function of its trainable leaves only."""

    def __init__(
        self,
        fn: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        as_input: AsInput | None = None,
    ) -> None:
        self.as_input = as_input or (lambda path, array: plain_table(array))
        self._traced: Any = None
        self.substituted: list[Path] = []
        self.fn, self.has_aux, self.args, self.kwargs = fn, has_aux, args, kwargs
        self.several = isinstance(argnums, Sequence)
        given = argnums if isinstance(argnums, Sequence) else [argnums]
        self.positions = checked_positions(given, len(args))
        trees = tuple(args[position] for position in self.positions)
        for position, tree in zip(self.positions, trees, strict=True):
            leaves = jax.tree.leaves(tree)
            if leaves and not any(map(dtypes.is_trainable, leaves)):
                raise TypeError(
                    f"grad: argument {position} holds no real or complex array to differentiate. "
                    "Convert it to a float dtype, or choose another argument with argnums."
                )
        self.leaves = Leaves(trees if self.several else trees[0], static_floats=True)
        self.paths = [path for path, leaf in self.leaves.items() if dtypes.is_trainable(leaf)]

    def differentiate(
        self, *, find_rows: bool = True, abstract: bool = False
    ) -> tuple[Any, dict[Path, Value]]:
        """Returns the function's output, and the gradient of each trainable leaf.

        Args:
            find_rows: Whether to look for sparse gradients. If false, all gradients are ``Dense``.
            abstract: Whether to trace the forward pass even if the parameters are concrete.
        """
        primals = [self.leaves[path] for path in self.paths]
        grads: Sequence[Value]
        if find_rows and (abstract or is_traced(primals)):
            output, grads = self._trace_both_passes(primals)
        else:
            # Outside jit the forward pass is not traced, so the loss may branch on its values.
            output, pull_back = self._forward(primals, cotangent_of if find_rows else jnp.ones_like)
            if find_rows:
                grads = evaluate(jax.make_jaxpr(pull_back)(), [])
            else:
                grads = [Dense(array) for array in pull_back()]
        return output, dict(zip(self.paths, grads, strict=True))

    def reads_stored_rows(self) -> bool:
        """Returns whether the loss was traced, and read no table through ``up_to_date``."""
        return self._traced is not None and not substitution.reads_a_substitute(self._traced)

    def tables_read_with_no_ids(self, grads: dict[Path, Value]) -> dict[Path, int]:
        """Finds the tables whose gradient is zero only because they were looked up with no ids.

        For ``table[no_ids]``, JAX returns an empty array and records no use of the table. Such a
        table should still get ``SparseRows``, unlike a leaf that the loss never uses.

        Returns:
            The depth of the ids for each such table's path.
        """
        unused = {path: x.shape for path, x in grads.items() if is_zero(x) and x.shape}
        if not unused:
            return {}
        given = Leaves((self.args, self.kwargs))
        if empty := {
            p: x for p, x in given.items() if _is_empty(x) and not self._is_differentiated(p)
        }:
            found = self._depths_with_one_example(given, empty)
            return {path: found[path] for path in unused if path in found}
        return self._tables_matching_an_empty_array(grads, unused) if self._traced else {}

    def _tables_matching_an_empty_array(
        self, grads: dict[Path, Value], unused: dict[Path, Shape]
    ) -> dict[Path, int]:
        """Guesses those tables when the empty ids are not an argument of the loss.

        The only evidence is the empty array that JAX returned, whose trailing axes have the shape
        of the table's rows.
        """
        equations = (x for x in jax_internals.equations(self._traced) if x.outvars)
        avals = (x.outvars[0].aval for x in equations if x.primitive.name == "broadcast_in_dim")
        empty_shapes = {
            dtypes.shape_of(x) for x in filter(dtypes.is_trainable, avals) if _is_empty(x)
        }
        if not any(map(_is_empty, self._traced.consts)):
            # The empty ids are a slice of other ids, which most likely index the same table. So
            # ignore the empty arrays that a table with a sparse gradient already explains.
            tables = [x.shape for x in grads.values() if isinstance(x, Rows) and x.terms]
            empty_shapes = {
                x for x in empty_shapes if not any(_is_rows_of(x, table) for table in tables)
            }
        return {
            path: guess_depth(shape)
            for path, shape in unused.items()
            if any(_is_rows_of(rows_shape, shape) for rows_shape in empty_shapes)
        }

    def _is_differentiated(self, path: Path) -> bool:
        """Returns whether a path in ``(args, kwargs)`` lies in an argument named by ``argnums``."""
        return path[0] == "0" and int(path[1]) in self.positions

    def _depths_with_one_example(self, given: Leaves, empty: dict[Path, Array]) -> dict[Path, int]:
        """Traces the loss with each empty axis grown to size 1, to see which tables it looks up."""
        depths = {}

        def trace() -> None:
            filled = {p: jnp.zeros([n or 1 for n in x.shape], x.dtype) for p, x in empty.items()}
            argnums = self.positions if self.several else self.positions[0]
            call = LossCall(self.fn, argnums, self.has_aux, *given.rebuild({**given, **filled}))
            for path, x in call.differentiate(abstract=True)[1].items():
                if isinstance(x, Rows) and x.terms:
                    depths[path] = depth_for(x.shape, max(term.num_rows for term in x.terms))

        # Tracing fails if the loss branches on values, or asserts that an argument is empty.
        with contextlib.suppress(Exception):
            jax.eval_shape(trace)
        return {path: depth for path, depth in depths.items() if depth <= 2}

    def _trace_both_passes(self, primals: list[Array]) -> tuple[Any, list[Value]]:
        outputs: list[Any] = []
        structures: list[Any] = []

        def both(*primals: Array) -> tuple[Any, list[Any]]:
            output, pull_back = self._forward(list(primals), cotangent_of)
            leaves, structure = jax.tree.flatten(output)
            structures.append(structure)
            # aux may hold strings or other objects, which a jaxpr cannot return.
            outputs.extend(None if isinstance(x, Tracer) else x for x in leaves)
            return pull_back(), [x for x in leaves if isinstance(x, Tracer)]

        parameters = list(map(self.as_input, self.paths, primals))
        self.substituted = [k for k, x in zip(self.paths, parameters, strict=True) if x.is_computed]
        self._traced = jax.make_jaxpr(both)(*primals)
        values = evaluate(self._traced, parameters)
        computed = (value.array for value in values[len(primals) :])
        output = structures[0].unflatten(next(computed) if x is None else x for x in outputs)
        return output, values[: len(primals)]

    def _forward(
        self, primals: list[Array], seed: Callable[[Array], Array]
    ) -> tuple[Any, Callable[[], Any]]:
        loss, pull_back, aux = jax.vjp(self._loss_and_aux, *primals, has_aux=True)
        return (loss, aux) if self.has_aux else loss, lambda: pull_back(seed(loss))

    def _loss_and_aux(self, *primals: Array) -> tuple[Array, Any]:
        tree = self.leaves.rebuild({**self.leaves, **dict(zip(self.paths, primals, strict=True))})

        def call(tree: PyTree) -> Any:
            own = dict(zip(self.positions, tree if self.several else [tree], strict=True))
            return self.fn(*(own.get(*pair) for pair in enumerate(self.args)), **self.kwargs)

        output = without_changes(call, tree, "grad", "grad, value_and_grad or train_step")
        loss, aux = loss_and_aux(output, self.has_aux)
        return check_loss(loss), aux


def checked_positions(argnums: Sequence[int], count: int) -> list[int]:
    shown = argnums[0] if len(argnums) == 1 else tuple(argnums)
    if not all(-count <= operator.index(position) < count for position in argnums):
        raise TypeError(f"grad: argnums is {shown}, but the call has {count} positional arguments.")
    positions = [position % count for position in argnums]
    if len(set(positions)) < len(argnums):
        raise ValueError(f"grad: argnums names an argument twice: {shown}.")
    return positions


def loss_and_aux(output: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux != is_pair:
        raise TypeError(
            "grad: with has_aux=True the function must return a pair (loss, aux)."
            if has_aux
            else "grad: the function returns a pair. If that is (loss, aux), pass has_aux=True."
        )
    return tuple(output) if has_aux else (output, None)


def check_loss(loss: Any) -> Any:
    if dtypes.shape_of(loss) or not dtypes.is_kind(loss, jnp.floating):
        got = jax.typeof(loss).str_short() if dtypes.dtype_of(loss) else type(loss).__name__
        raise TypeError(
            f"grad: the loss must be a real scalar, got {got}. Reduce it with a mean or a sum."
        )
    return loss


def _is_empty(x: object) -> bool:
    return dtypes.dtype_of(x) is not None and not has_elements(dtypes.shape_of(x))


def _is_rows_of(shape: Shape, table: Shape) -> bool:
    row = table[guess_depth(table) :]
    return shape[-len(row) :] == row if row else shape[-1] == 0
