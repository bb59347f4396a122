"""``grad`` and ``value_and_grad`` of NNX modules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from flax import nnx

from gradtx.aliases import Selector
from gradtx.nnx.calls import Call, is_object
from gradtx.sparse import autodiff
from gradtx.sparse.loss_call import checked_positions, loss_and_aux

Argnums: TypeAlias = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fn: Callable[..., Any], *, argnums: Argnums = 0, has_aux: bool = False, sparse: Selector = True
) -> Callable[..., tuple[Any, Any]]:
    """Like ``nnx.value_and_grad``, but the gradient of a table holds only the rows that were read.

    The gradients suit ``optimizer.update(model, grads)``. That costs only those rows if the
    outermost ``nnx.jit`` donates the model and the optimizer.

    Args:
        fn: A function that returns a real scalar, or ``(scalar, aux)`` with ``has_aux``.
        argnums: The argument or arguments to differentiate. Of a module that means its
            ``nnx.Param`` variables, or those that an ``nnx.DiffState`` names.
        has_aux: Whether ``fn`` also returns something that is not differentiated.
        sparse: Which leaves get ``SparseRows``, as in ``gradtx.value_and_grad``.
    """
    autodiff.value_and_grad(fn, sparse=sparse)  # Checks these now, and not at the first call.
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
    """Like ``nnx.grad``, with ``SparseRows`` for tables. See ``value_and_grad``."""
    both = value_and_grad(fn, argnums=argnums, has_aux=has_aux, sparse=sparse)
    return autodiff.without_value(both, has_aux)
