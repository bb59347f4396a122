"""``grad`` and ``value_and_grad`` of NNX modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from flax import nnx

from gradtx.base.aliases import Selector
from gradtx.interop.nnx.calls import Call, is_object
from gradtx.sparse import autodiff
from gradtx.sparse.loss_call import checked_positions, loss_and_aux

Argnums: TypeAlias = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fn: Callable[..., Any], *, argnums: Argnums = 0, has_aux: bool = False, sparse: Selector = True
) -> Callable[..., tuple[Any, Any]]:
    """Works like ``nnx.value_and_grad``, but gives embedding tables sparse gradients.

    An embedding table's gradient is a ``SparseRows`` that holds only the rows that were read. Pass
    the gradients to ``optimizer.update(model, grads)``. That update costs only those rows if the
    outermost ``nnx.jit`` donates the model and the optimizer. With ``catch_up=True``, wrap ``fn``
    in ``gradtx.nnx.up_to_date`` first.

    Args:
        fn: A function that returns a real scalar, or ``(scalar, aux)`` with ``has_aux``.
        argnums: The position or positions of the arguments to differentiate. For a module, the
            gradient covers its ``nnx.Param`` variables. Pass an ``nnx.DiffState`` to pick others.
        has_aux: Whether ``fn`` also returns a second value, which is not differentiated.
        sparse: Which parameters get ``SparseRows``. ``True`` picks each one that is only read by
            row lookups, and ``False`` none. A glob such as ``"*/embedding"``, or any other
            selector, picks exactly its matches, and raises an error if one of them is read in
            another way.

    Returns:
        A function with the arguments of ``fn`` that returns ``(value, grads)``, or
        ``((value, aux), grads)`` with ``has_aux``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Embed(1000, 4, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> def loss(model, ids):
        ...     return model(ids).sum()
        >>> value, grads = gradtx.nnx.value_and_grad(loss)(model, jnp.array([7, 3]))
        >>> print(value, grads["embedding"].get_value().indices)
        8.0 [7 3]
    """
    autodiff.value_and_grad(fn, sparse=sparse)  # Raises on bad arguments now, not at the call.
    several = isinstance(argnums, Sequence)
    given: Any = argnums if isinstance(argnums, Sequence) else [argnums]
    wanted = [x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, nnx.Param) for x in given]

    @functools.wraps(fn)
    def value_and_grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = checked_positions([x.argnum for x in wanted], len(args))
        filters = dict(zip(positions, (x.filter for x in wanted), strict=True))
        modules = [n for n in positions if is_object(args[n])]
        call = Call((args, kwargs), [(args[n], filters[n]) for n in modules])
        primals = dict(enumerate(args)) | dict(zip(modules, call.params, strict=True))

        def pure(*trees: Any) -> tuple[Any, Any]:
            own, (others, keywords) = dict(zip(positions, trees, strict=True)), call.arguments
            params = [own.pop(n) for n in modules]
            arguments = [own.get(n, x) for n, x in enumerate(others)], keywords
            output, *changed = call.run(lambda x: fn(*x[0], **x[1]), params, call.rest, arguments)
            return loss_and_aux(output, has_aux)[0], (output, changed)

        numbers = tuple(range(len(positions))) if several else 0
        both = autodiff.value_and_grad(pure, numbers, True, sparse=sparse)
        (_, (output, changed)), grads = both(*(primals[n] for n in positions))
        call.update(*changed)
        return output, grads

    return value_and_grad_fn


def grad(
    fn: Callable[..., Any], *, argnums: Argnums = 0, has_aux: bool = False, sparse: Selector = True
) -> Callable[..., Any]:
    """Works like ``nnx.grad``, but gives embedding tables sparse gradients.

    An embedding table's gradient is a ``SparseRows`` that holds only the rows that were read. Pass
    the gradients to ``optimizer.update(model, grads)``. That update costs only those rows if the
    outermost ``nnx.jit`` donates the model and the optimizer. With ``catch_up=True``, wrap ``fn``
    in ``gradtx.nnx.up_to_date`` first.

    Args:
        fn: A function that returns a real scalar, or ``(scalar, aux)`` with ``has_aux``.
        argnums: The position or positions of the arguments to differentiate. For a module, the
            gradient covers its ``nnx.Param`` variables. Pass an ``nnx.DiffState`` to pick others.
        has_aux: Whether ``fn`` also returns a second value, which is not differentiated.
        sparse: Which parameters get ``SparseRows``. ``True`` picks each one that is only read by
            row lookups, and ``False`` none. A glob such as ``"*/embedding"``, or any other
            selector, picks exactly its matches, and raises an error if one of them is read in
            another way.

    Returns:
        A function with the arguments of ``fn`` that returns ``grads``, or ``(grads, aux)`` with
        ``has_aux``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Embed(1000, 4, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> def loss(model, ids):
        ...     return model(ids).sum()
        >>> rows = gradtx.nnx.grad(loss)(model, jnp.array([7, 3]))["embedding"].get_value()
        >>> print(rows.indices, rows.values.shape)
        [7 3] (2, 4)
    """
    both = value_and_grad(fn, argnums=argnums, has_aux=has_aux, sparse=sparse)
    return autodiff.without_value(both, has_aux)
