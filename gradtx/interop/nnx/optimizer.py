"""``flush``, ``reset`` and the other state tools, for an ``nnx.Optimizer``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from gradtx.base import jax_internals
from gradtx.base.aliases import ArrayLike, OptState, Params, PyTree, Selector, TransformationLike
from gradtx.base.paths import quote
from gradtx.catch_up.optimizer import views
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.interop.nnx.calls import Call, Flat
from gradtx.interop.nnx.lagging import unwatched
from gradtx.sparse.indexing import is_concrete
from gradtx.state import flush as flushing
from gradtx.state import flush as reading
from gradtx.state import hyperparams
from gradtx.state import migrate as migration
from gradtx.state import reset as resetting
from gradtx.state.hyperparams import needs_flush
from gradtx.state.migrate import Report

T = TypeVar("T")


def flush(model: nnx.Module, optimizer: nnx.Optimizer) -> None:
    """Brings every row of the model up to date in place, for an optimizer with ``catch_up=True``.

    A model that ``train_step`` trains does this by itself when it is next used. After a step of
    your own, call it before you use the model without ``up_to_date``. It costs one pass over the
    tables, and training can continue afterward.

    Args:
        model: The model, which is changed in place.
        optimizer: The model's ``nnx.Optimizer``, which is changed in place.

    Examples:
        Row 0 misses the second step, in which its momentum would have moved it by -0.5.

        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Dict(table=nnx.Param(jnp.zeros(2)))
        >>> tx = gradtx.sgd(1.0, momentum=0.5, catch_up=True)
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> for row in (0, 1):
        ...     rows = gradtx.SparseRows([row], [1.0], 2)
        ...     _ = optimizer.update(model, nnx.State({"table": nnx.Param(rows)}))
        >>> gradtx.nnx.flush(model, optimizer)
        >>> print(model.table[...])
        [-1.5 -1. ]
    """
    state = state_of(optimizer, "flush")
    params, state = flushing.flush(optimizer.tx, params_of(model, optimizer), state)
    nnx.update(model, params)
    put_state(optimizer, state)


def up_to_date(fn: Callable[..., T], optimizer: nnx.Optimizer) -> Callable[..., T]:
    """Wraps ``fn(model, ...)`` so that it reads every embedding table as if it had been flushed.

    With ``catch_up=True``, the stored rows that sparse gradients skipped lag behind those of dense
    training. The wrapped function catches up only the rows that ``fn`` looks up, and does not store
    them. Use it to evaluate during training, and around the loss in a training step of your own.

    If ``fn`` overwrites a table whose rows lag, the call raises ``ValueError``. Under ``jit`` it
    cannot raise, and fills the table with NaN.

    Args:
        fn: Any function whose first argument is the model.
        optimizer: The model's ``nnx.Optimizer``. Its state is read at each call, so under
            ``nnx.jit`` it must be an argument of the jitted function.

    Returns:
        A function with the same arguments and result as ``fn``.

    Examples:
        Row 0 misses the second step, in which its momentum would have moved it by -0.5.

        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Dict(table=nnx.Param(jnp.zeros(2)))
        >>> tx = gradtx.sgd(1.0, momentum=0.5, catch_up=True)
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> for row in (0, 1):
        ...     rows = gradtx.SparseRows([row], [1.0], 2)
        ...     _ = optimizer.update(model, nnx.State({"table": nnx.Param(rows)}))
        >>> def predict(model, row):
        ...     return model.table[row]
        >>> print(predict(model, 0), gradtx.nnx.up_to_date(predict, optimizer)(model, 0))
        -1.0 -1.5
    """
    check_optimizer(optimizer, "up_to_date")

    @functools.wraps(fn)
    def caught_up(model: nnx.Module, /, *args: Any, **kwargs: Any) -> T:
        with unwatched(optimizer, model):
            return on_stored_rows(model, args, kwargs)

    def on_stored_rows(model: nnx.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        call = Call(((model, *args), kwargs), [(model, optimizer.wrt)])
        params, state = nnx.as_pure(call.params[0]), state_of(optimizer, "up_to_date")
        if jax_internals.is_staging() and _is_traced(params) and not _is_traced(state):
            raise TypeError(
                "gradtx.nnx.up_to_date: the model is an argument of a jitted function, but the "
                "optimizer is not, so its current state would be compiled in as a constant.\n"
                "  Pass both: nnx.jit(lambda model, optimizer, *batch: "
                "up_to_date(fn, optimizer)(model, *batch))."
            )

        def pure(params: PyTree) -> Any:
            return call.run(lambda x: fn(*x[0], **x[1]), [params], call.rest, call.arguments)

        result, rest, written = reading.up_to_date(pure, optimizer.tx, state)(params)
        call.update(rest, _check_overwritten_tables(written, optimizer.tx, params, state))
        return result

    return caught_up


def _is_traced(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree)
    return not leaves or jax_internals.is_traced(leaves)


def _check_overwritten_tables(
    written: Flat, tx: TransformationLike, params: Params, state: OptState
) -> Flat:
    """Raises if ``written`` has a table with lagging rows, which would catch up a second time.

    Under ``jit`` the lag is not known until run time, so such a table is filled with NaN instead.
    """
    tables = views(pipeline_of(as_transform(tx, "tx")), params, state) if written else {}
    checked = dict(written)
    for path, variable in written.items():
        if view := tables.get(tuple(map(str, path[1:]))):
            lags = view.lagging.any_lag([view.leaf])
            if is_concrete(lags) and lags:
                raise ValueError(
                    f"gradtx.nnx.up_to_date: the function overwrites {quote(view.leaf.path)}, "
                    "whose rows have yet to catch up.\n"
                    "  Call gradtx.nnx.flush first, or use gradtx.nnx.train_step."
                )
            checked[path] = jax.tree.map(functools.partial(jnp.where, lags, jnp.nan), variable)
    return checked


def set_hyperparams(optimizer: nnx.Optimizer, /, **values: ArrayLike | None) -> None:
    """Changes an ``nnx.Optimizer``'s hyperparameters in place, without recompiling the step.

    Flags, sizes, initial values and arguments that were ``None`` cannot change.

    Args:
        optimizer: An ``nnx.Optimizer`` around a gradtx optimizer.
        **values: The new values, by argument name. A number also replaces a schedule, and ``None``
            restores the original value or schedule. Where two stages share a name, use
            ``"stage.name"``, or a glob for all of them: ``**{"*.learning_rate": 1e-4}``.

    Raises:
        ValueError: If a name is unknown or ambiguous, or a value is out of range.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
        >>> optimizer = nnx.Optimizer(model, gradtx.sgd(1.0, momentum=0.5), wrt=nnx.Param)
        >>> gradtx.nnx.set_hyperparams(optimizer, learning_rate=0.25)
        >>> _ = optimizer.update(model, nnx.grad(lambda model: model.w[...].sum())(model))
        >>> print(model.w[...])
        [-0.25 -0.25]
    """
    check_optimizer(optimizer, "set_hyperparams")
    # Reading the state flushes what a step has left lagging, unless it is read unwatched.
    flushes = needs_flush(as_transform(optimizer.tx, "set_hyperparams: optimizer.tx"), values)
    with contextlib.nullcontext() if flushes else unwatched(optimizer):
        state = state_of(optimizer, "set_hyperparams")
        put_state(optimizer, hyperparams.set_hyperparams(optimizer.tx, state, **values))


def reset(
    model: nnx.Module, optimizer: nnx.Optimizer, *, where: Selector = None, keep_step: bool = True
) -> None:
    """Flushes the model, and then sets the optimizer's moments back to their initial values.

    Use it after you reinitialize some layers, or to start a new phase of training. Values from
    ``set_hyperparams`` are kept.

    Args:
        model: The model, whose lagging rows are caught up in place.
        optimizer: The model's ``nnx.Optimizer``, which is changed in place.
        where: The parameters whose moments to clear: a glob such as ``"head/*"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default all of them, along with
            the statistics that stages keep for the whole tree.
        keep_step: Whether schedules and bias corrections continue from the current step. If
            ``False``, the bias correction of the cleared parameters restarts, and without ``where``
            the schedules and ``optimizer.step`` restart too.

    Examples:
        After the reset, the second step has no momentum, and so is as long as the first.

        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
        >>> optimizer = nnx.Optimizer(model, gradtx.sgd(1.0, momentum=0.5), wrt=nnx.Param)
        >>> _ = optimizer.update(model, nnx.grad(lambda model: model.w[...].sum())(model))
        >>> gradtx.nnx.reset(model, optimizer)
        >>> _ = optimizer.update(model, nnx.grad(lambda model: model.w[...].sum())(model))
        >>> print(model.w[...])
        [-2. -2.]
    """
    flush(model, optimizer)
    given = optimizer.tx, state_of(optimizer, "reset"), params_of(model, optimizer)
    put_state(optimizer, resetting.reset(*given, where=where, keep_step=keep_step))
    if where is None and not keep_step:
        optimizer.step[...] *= 0


def migrate(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    tx: TransformationLike | None = None,
    *,
    old_state: OptState = None,
    old_tx: TransformationLike | None = None,
) -> Report:
    """Adapts an ``nnx.Optimizer`` to an edited model or a new optimizer, and keeps what fits.

    Stages are matched by kind, and parameters by path. A table that has grown keeps the state of
    its old rows. New parameters, and those with any other new shape, start fresh.
    ``optimizer.step``, which gradtx does not read, is unchanged.

    Args:
        model: The model as it is now, perhaps with new layers or a larger vocabulary.
        optimizer: The ``nnx.Optimizer``, which is changed in place. If ``tx`` is given, it may wrap
            optax's SGD, RMSProp, Adagrad, Adam or AdamW.
        tx: The optimizer to continue with. By default, the current one.
        old_state: The ``"opt_state"`` of a checkpoint, to use instead of the optimizer's own state.
        old_tx: The optimizer that made ``old_state``, as in ``gradtx.migrate``.

    Returns:
        A report whose ``kept``, ``grown``, ``fresh`` and ``dropped`` list paths in the state.

    Raises:
        ValueError: If rows lag and ``tx`` cannot catch them up. Call ``gradtx.nnx.flush`` before
            you edit the model.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
        >>> optimizer = nnx.Optimizer(model, gradtx.sgd(1.0, momentum=0.5), wrt=nnx.Param)
        >>> model.w, model.bias = nnx.Param(jnp.zeros(3)), nnx.Param(jnp.zeros(()))
        >>> report = gradtx.nnx.migrate(model, optimizer)
        >>> report.grown, report.fresh
        (('trace/trace/w',), ('trace/trace/bias',))
    """
    own = state_of(optimizer, "migrate")
    new_tx: Any = optimizer.tx if tx is None else tx  # NNX's annotation admits only optax's class.
    fresh = nnx.Optimizer(model, new_tx, wrt=optimizer.wrt)
    old, old_tx = (own, optimizer.tx) if old_state is None else (nnx.as_pure(old_state), old_tx)
    state, report = migration.migrate(old, fresh.tx, params_of(model, fresh), old_tx=old_tx)
    put_state(fresh, state)
    optimizer.tx, optimizer.opt_state = fresh.tx, nnx.data(fresh.opt_state)
    return report


def params_of(model: nnx.Module, optimizer: nnx.Optimizer) -> Params:
    return nnx.as_pure(nnx.state(model, optimizer.wrt))


def state_of(optimizer: nnx.Optimizer, caller: str) -> OptState:
    check_optimizer(optimizer, caller)
    return nnx.as_pure(optimizer.opt_state)


def check_optimizer(optimizer: object, caller: str) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"gradtx.nnx.{caller}: the optimizer must be an nnx.Optimizer, got a "
            f"{type(optimizer).__name__}. Make one with nnx.Optimizer(model, tx, wrt=nnx.Param), "
            "and pass the model before it."
        )


def put_state(optimizer: nnx.Optimizer, state: OptState) -> None:
    variables = jax.tree.leaves(optimizer.opt_state, lambda x: isinstance(x, nnx.Variable))
    for variable, value in zip(variables, jax.tree.leaves(state), strict=True):
        variable.set_raw_value(value)
