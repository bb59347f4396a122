"""gradtx's functions of a state, on an ``nnx.Optimizer``. Most change it in place."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gradtx import jaxprs
from gradtx.aliases import PyTree, Selector
from gradtx.core.catching_up import views
from gradtx.core.foreign import as_transform
from gradtx.nnx.calls import Call, Flat
from gradtx.paths import quote
from gradtx.sparse.indexing import is_known
from gradtx.state import flush as flushing
from gradtx.state import hyperparams
from gradtx.state import migrate as migration
from gradtx.state import reset as resetting
from gradtx.state import up_to_date as reading


def flush(model: nnx.Module, optimizer: nnx.Optimizer) -> None:
    """Catches every row of the model up, before exporting it. See ``gradtx.flush``."""
    state = state_of(optimizer, "flush")
    params, state = flushing.flush(optimizer.tx, params_of(model, optimizer), state)
    nnx.update(model, params)
    put_state(optimizer, state)


def up_to_date(fn: Callable[..., Any], optimizer: nnx.Optimizer) -> Callable[..., Any]:
    """``fn(model, ...)``, in which the tables read as if they had been flushed.

    Use it to evaluate in the middle of training, and around the loss in a step of your own. It
    reads the optimizer's state at each call, so under ``nnx.jit`` the optimizer must be an
    argument. If ``fn`` overwrites a table whose rows lag, that is an error, or under ``jit`` gives
    NaN.
    """
    check_optimizer(optimizer, "up_to_date")

    @functools.wraps(fn)
    def caught_up(model: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(((model, *args), kwargs), [(model, optimizer.wrt)])
        params, state = nnx.as_pure(call.params[0]), state_of(optimizer, "up_to_date")
        if jaxprs.is_staging() and _is_traced(params) and not _is_traced(state):
            raise TypeError(
                "gradtx.nnx.up_to_date: the model is an argument of a jitted function, but the "
                "optimizer is not, so every call would read today's state.\n"
                "  Pass both: nnx.jit(lambda model, optimizer, *batch: "
                "up_to_date(fn, optimizer)(model, *batch))."
            )

        def pure(params: PyTree) -> Any:
            return call.run(lambda x: fn(*x[0], **x[1]), [params], call.rest, call.arguments)

        result, rest, written = reading.up_to_date(pure, optimizer.tx, state)(params)
        call.update(rest, _unless_rows_lag(written, optimizer.tx, params, state))
        return result

    return caught_up


def _is_traced(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree)
    return not leaves or any(isinstance(x, jax.core.Tracer) for x in leaves)


def _unless_rows_lag(written: Flat, tx: Any, params: PyTree, state: Any) -> Flat:
    """An overwritten table would catch up a second time. Where only a run can tell, it is NaN."""
    tables = views(as_transform(tx, "tx"), params, state, may_fuse=False) if written else {}
    checked = dict(written)
    for path, variable in written.items():
        if view := tables.get(tuple(map(str, path[1:]))):
            lags = view.arrears.any_lag([view.leaf])
            if is_known(lags) and lags:
                raise ValueError(
                    f"gradtx.nnx.up_to_date: the function overwrites {quote(view.leaf.path)}, "
                    "whose rows have yet to catch up.\n"
                    "  Call gradtx.nnx.flush first, or use gradtx.nnx.train_step."
                )
            checked[path] = jax.tree.map(functools.partial(jnp.where, lags, jnp.nan), variable)
    return checked


def set_hyperparams(optimizer: nnx.Optimizer, /, **values: Any) -> None:
    """Puts these values in force, with no new compilation. See ``gradtx.set_hyperparams``."""
    state = state_of(optimizer, "set_hyperparams")
    put_state(optimizer, hyperparams.set_hyperparams(optimizer.tx, state, **values))


def reset(
    model: nnx.Module, optimizer: nnx.Optimizer, *, where: Selector = None, keep_step: bool = True
) -> None:
    """Flushes the model, and then clears the optimizer's slots. See ``gradtx.reset``."""
    flush(model, optimizer)
    given = optimizer.tx, state_of(optimizer, "reset"), params_of(model, optimizer)
    put_state(optimizer, resetting.reset(*given, where=where, keep_step=keep_step))
    if where is None and not keep_step:
        optimizer.step[...] *= 0


def migrate(
    model: nnx.Module, optimizer: nnx.Optimizer, tx: Any = None, *, old_state: Any = None
) -> migration.Report:
    """Fits the optimizer to an edited model, and keeps what it can. See ``gradtx.migrate``.

    Args:
        model: The model as it is now, perhaps with new layers or a larger vocabulary.
        optimizer: It is changed in place. It may be one of optax's if ``tx`` is given.
        tx: Another optimizer to go on with.
        old_state: The ``"opt_state"`` of a checkpoint, to use in place of the optimizer's own.
            ``optimizer.step``, which gradtx does not read, stays as it is.

    Returns:
        What was kept, has grown, starts fresh and was dropped.
    """
    own = state_of(optimizer, "migrate")
    fresh = nnx.Optimizer(model, optimizer.tx if tx is None else tx, wrt=optimizer.wrt)
    old = own if old_state is None else nnx.as_pure(old_state)
    state, report = migration.migrate(old, fresh.tx, params_of(model, fresh))
    put_state(fresh, state)
    optimizer.tx, optimizer.opt_state = fresh.tx, nnx.data(fresh.opt_state)
    return report


def params_of(model: nnx.Module, optimizer: nnx.Optimizer) -> PyTree:
    return nnx.as_pure(nnx.state(model, optimizer.wrt))


def state_of(optimizer: nnx.Optimizer, caller: str) -> Any:
    check_optimizer(optimizer, caller)
    return nnx.as_pure(optimizer.opt_state)


def check_optimizer(optimizer: Any, caller: str) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"gradtx.nnx.{caller}: the optimizer must be an nnx.Optimizer, got a "
            f"{type(optimizer).__name__}. Make one with nnx.Optimizer(model, tx, wrt=nnx.Param), "
            "and pass the model before it."
        )


def put_state(optimizer: nnx.Optimizer, state: Any) -> None:
    variables = jax.tree.leaves(optimizer.opt_state, lambda x: isinstance(x, nnx.Variable))
    for variable, value in zip(variables, jax.tree.leaves(state), strict=True):
        variable.set_raw_value(value)
