"""Reading the weights of the dense run, without a flush."""

import functools
from collections.abc import Callable
from typing import Any

from gradtx.aliases import PyTree
from gradtx.core.apply_gradients import checked_fused, kernels_for
from gradtx.core.catching_up import catches_up, views
from gradtx.core.transformation import GradientTransformation
from gradtx.mutation import without_changes
from gradtx.sparse.substitution import call_with
from gradtx.state.flush import reachable


def up_to_date(
    fn: Callable[..., Any], tx: Any, state: Any, *, fused: bool | None = None
) -> Callable[..., Any]:
    """``fn(params, ...)``, in which the tables read as if they had been flushed.

    Under ``catch_up=True`` the stored rows lag behind the dense run. The result catches up just the
    rows that ``fn`` looks up, and stores nothing. Use it to evaluate in the middle of training, and
    around the loss in a step of your own. ``train_step`` does so by itself.

    Args:
        fn: Any function whose first argument is the parameters. A table that it reads other than by
            row lookups is caught up whole.
        tx: The optimizer. If it does not catch up, ``fn`` sees the parameters as they are.
        state: The optimizer's state that goes with those parameters.
        fused: With ``False``, the lookups do not run as native kernels.

    Returns:
        A function with ``fn``'s arguments. ``gradtx.grad`` of it gives the tables ``SparseRows``.

    >>> import gradtx, jax.numpy as jnp
    >>> tx, table = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     grads = gradtx.SparseRows([row], [1.0], 3)
    ...     table, state = gradtx.apply_gradients(tx, table, grads, state)
    >>> print(table[0], up_to_date(lambda table, row: table[row], tx, state)(table, 0))
    -1.0 -1.5
    """
    if not callable(fn):
        raise TypeError(
            f"up_to_date: fn must be a function, got {fn!r}. Call up_to_date(fn, tx, state)."
        )
    if isinstance(state, GradientTransformation):
        raise TypeError("the optimizer and the state are swapped. Call up_to_date(fn, tx, state).")
    transform, fused = reachable(tx, state, "up_to_date"), checked_fused(fused, "up_to_date")

    @functools.wraps(fn)
    def caught_up(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        if not catches_up(transform):
            return fn(params, *args, **kwargs)
        may_fuse = bool(kernels_for(transform, fused, (params, state, args, kwargs)))
        tables = views(transform, params, state, may_fuse=may_fuse)

        def on_a_copy(params: PyTree) -> Any:
            name = "up_to_date"
            return without_changes(lambda x: fn(x, *args, **kwargs), params, name, name)

        return call_with(on_a_copy, params, tables)

    return caught_up
