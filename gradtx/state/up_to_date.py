"""``up_to_date``: reads caught-up weights without flushing the tables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from gradtx.base.aliases import OptState, Params, TransformationLike
from gradtx.catch_up.optimizer import catches_up, views
from gradtx.core.apply_gradients import checked_fused, kernels_for
from gradtx.core.transformation import GradientTransformation
from gradtx.interop.mutation import without_changes
from gradtx.sparse.indexing import check_fits_32_bits
from gradtx.sparse.substitution import call_with
from gradtx.state.flush import check_rows_reachable

T = TypeVar("T")


def up_to_date(
    fn: Callable[..., T], tx: TransformationLike, state: OptState, *, fused: bool | None = None
) -> Callable[..., T]:
    """Wraps ``fn(params, ...)`` so that it reads every embedding table as if it had been flushed.

    With ``catch_up=True``, the stored rows that sparse gradients skipped lag behind those of dense
    training. The wrapped function catches up only the rows that ``fn`` looks up, and stores
    nothing. Use it to evaluate during training, and around the loss in a training step of your own.
    ``train_step`` does this automatically, and ``TrainState`` needs neither this nor ``flush``.

    Args:
        fn: Any function whose first argument is the parameters. If it reads a table other than by
            row lookups, the whole table is caught up.
        tx: The optimizer. If it does not catch up, ``fn`` gets the parameters unchanged.
        state: The optimizer's state that belongs to the parameters that you will pass.
        fused: Whether the lookups may run as native CPU kernels. ``None`` uses them where that is
            safe, ``True`` raises an error if they are unavailable, and ``False`` never uses them.

    Returns:
        A function with the same arguments and result as ``fn``. Under ``gradtx.grad``, its tables
        get ``SparseRows`` gradients.

    Examples:
        Row 0 misses the second step, in which its momentum would have moved it by -0.5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(2)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     updates, state = tx.update(gradtx.SparseRows([row], [1.0], 2), state)
        ...     table = gradtx.apply_updates(table, updates)
        >>> def predict(table, row):
        ...     return table[row]
        >>> print(predict(table, 0), gradtx.up_to_date(predict, tx, state)(table, 0))
        -1.0 -1.5
    """
    if not callable(fn):
        raise TypeError(
            f"up_to_date: fn must be a function, got {fn!r}. Call up_to_date(fn, tx, state)."
        )
    if isinstance(state, GradientTransformation):
        raise TypeError("the optimizer and the state are swapped. Call up_to_date(fn, tx, state).")
    transform, fused = (
        check_rows_reachable(tx, state, "up_to_date"),
        checked_fused(fused, "up_to_date"),
    )

    @functools.wraps(fn)
    def caught_up(params: Params, /, *args: Any, **kwargs: Any) -> T:
        check_fits_32_bits((args, kwargs), "up_to_date")
        if not catches_up(transform):
            return fn(params, *args, **kwargs)
        may_fuse = bool(kernels_for(transform, fused, (params, state, args, kwargs)))
        tables = views(transform, params, state, may_fuse=may_fuse)

        def on_a_copy(params: Params) -> T:
            name = "up_to_date"
            return without_changes(lambda x: fn(x, *args, **kwargs), params, name, name)

        return call_with(on_a_copy, params, tables)

    return caught_up
