"""Differentiating one call of a loss with the jaxpr evaluator in ``tracing/``."""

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
from gradtx.sparse.tracing.evaluate import cotangent_of, evaluate
from gradtx.sparse.tracing.forward import plain_table
from gradtx.sparse.tracing.values import (
    Dense,
    Value,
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
        self.pooled: list[Path] = []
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

    def may_have_no_ids(self) -> bool:
        """Returns whether a lookup may have had no ids, which JAX turns into an empty array."""
        if self._traced is None:
            given = jax.tree.leaves((self.args, self.kwargs))
            return any(dtypes.is_kind(x, jnp.integer) and 0 in dtypes.shape_of(x) for x in given)
        made = (x.aval for eqn in jax_internals.equations(self._traced) for x in eqn.outvars)
        return any(dtypes.is_trainable(x) and 0 in dtypes.shape_of(x) for x in made)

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
        self.pooled = [k for k, x in zip(self.paths, parameters, strict=True) if x.pool_rows]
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
