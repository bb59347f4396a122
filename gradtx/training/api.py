"""``train_step``, and the ``jit`` wrapper that it returns."""

from __future__ import annotations

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from gradtx.base import jax_internals
from gradtx.base.aliases import OptState, Params, Selector, TransformationLike
from gradtx.base.jax_internals import Tracer
from gradtx.core.foreign import as_transform
from gradtx.interop import frameworks
from gradtx.interop.frameworks import with_static_leaves, without_static_leaves
from gradtx.sparse.autodiff import value_and_grad
from gradtx.sparse.collective import AxisName
from gradtx.sparse.split_table import Specs, specs_of
from gradtx.training.arguments import StaticArguments, explain_donation_errors
from gradtx.training.copies import DonationWatch
from gradtx.training.interrupts import Undo, if_never_received, place_of, without_losing
from gradtx.training.jitting import ShardingKeepingJit
from gradtx.training.microbatches import Batch, Weight
from gradtx.training.step import Options, TrainingStep, plain_loss


def train_step(
    loss_fn: Callable[..., Any],
    tx: TransformationLike,
    *,
    sparse: Selector = False,
    has_aux: bool = False,
    axis_name: AxisName | None = None,
    fused: bool | None = None,
    microbatches: int = 1,
    weight: Weight | None = None,
    static_argnames: str | Iterable[str] = (),
) -> jax.stages.Wrapped:
    """Builds a jitted training step from a loss and an optimizer.

    ``TrainState.minimize`` is this step for a state that manages itself, and keeps more optimizers
    sparse. Use this function to keep the parameters and the optimizer's state apart.

    The step takes the gradients, runs the optimizer and applies the updates. It also handles sparse
    gradients, catch-up and loss scaling for you. Without its options, the step is:

        def step(params, state, *batch, **keywords):
            loss, grads = value_and_grad(loss_fn)(params, *batch, **keywords)
            params, state = apply_gradients(tx, params, grads, state)
            return params, state, loss

    The step donates ``params`` and ``state``: it deletes the arrays that you pass, so continue with
    the ones that it returns. Donation lets a sparse step update its tables in place. Only the
    outermost ``jit`` can donate, so if you wrap the step in another ``jit`` or in ``pmap``, set
    ``donate_argnums`` there. The step warns if a large sparse table is not donated.

    If Ctrl-C comes after a step has deleted its arguments, that step's results are put into your
    ``params`` and ``state`` if both are dicts. Otherwise the step returns, and the interrupt comes
    at the next step or within 50 ms. Only an interrupt during the return itself can then lose them.

    The step passes its keywords to the loss, except ``rounding_key``, which is the ``key`` of
    ``apply_gradients``. Leaves that are not numbers or arrays are treated as static, and so are
    Python numbers and booleans inside an Equinox module.

    Args:
        loss_fn: The loss, called as ``loss_fn(params, *batch, **keywords)``. It returns a real
            scalar, or ``(scalar, aux)`` with ``has_aux``.
        tx: The optimizer, from gradtx or optax. Only gradtx's take sparse steps. Stages that
            need the loss, such as ``reduce_on_plateau``, receive it as ``value``. Line searches and
            ``sam`` receive functions that evaluate the same batch again. With
            ``dynamic_loss_scale``, the step scales the loss for the backward pass, and returns it
            unscaled.
        sparse: The leaves that get ``SparseRows`` gradients. ``False`` means none, and ``True``
            means every leaf that the loss reads only through row lookups. You can also name exactly
            the leaves: with a glob such as ``"*/embedding"``, a list of globs, a pytree of
            booleans, or a function that returns one. The result is that of dense training. A
            table's step stays sparse if the optimizer leaves other rows alone, as plain SGD,
            Adagrad and ``lazy`` do, or has ``catch_up=True``.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``. The step's last result is then that
            pair.
        axis_name: Under ``pmap`` or ``shard_map``, the axis over which to average the gradients and
            the loss. ``aux`` is not averaged. Sharded arrays under plain ``jit`` need no axis name,
            and keep their shardings.
        fused: Whether the update and the lookups run as native CPU kernels. ``None`` uses them
            wherever they are safe, and XLA elsewhere. ``True`` raises an error that says what
            prevents a kernel, except for leaves that a stage needs whole, which stay with XLA.
            ``False`` uses only XLA.
        microbatches: The number of equal parts to split the batch into, along the first axis of
            each array. The parts run one after another, which saves memory. Their losses and
            gradients are averaged, so the loss should be a mean. Their ``aux`` values are stacked.
            Every part gets the same scalars, but a key from ``jax.random.key`` is split.
        weight: How much each microbatch or device counts in the average: a function that takes the
            loss's arguments after the parameters, and returns a number. A loss that divides by a
            count from its batch, such as its real tokens, needs a function that returns the count.
        static_argnames: The names of the loss's arguments that are not traced, such as a flag that
            it branches on. They must be hashable, and each new value recompiles the step.

    Returns:
        The function ``step(params, state, *batch, **keywords) -> (params, state, loss)``. Like any
        jitted function, it has ``lower`` and ``trace`` methods.

    Examples:
        Train a table with sparse gradients. The batch reads row 1 twice and row 3 once, and the
        other rows do not move.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(table, ids):
        ...     return table[ids].sum()
        >>> tx, table = gradtx.sgd(0.5), jnp.ones(4)
        >>> step = gradtx.train_step(loss, tx, sparse=True)
        >>> table, state, value = step(table, tx.init(table), jnp.array([1, 1, 3]))
        >>> print(table, value)
        [1.  0.  1.  0.5] 3.0
    """
    transform = as_transform(tx, "train_step: tx")
    options = Options(sparse, has_aux, axis_name, fused, microbatches, weight).checked("train_step")
    value_and_grad(loss_fn)  # Refuses a loss that is no function now, not at the first step.
    pure = TrainingStep(plain_loss(loss_fn), transform, options)
    return _JittedStep(pure, StaticArguments(loss_fn, static_argnames))


class _JittedStep:
    """A jitted step that accepts static leaves, and keeps the shardings of params and state."""

    def __init__(self, pure: TrainingStep, static: StaticArguments) -> None:
        self._static = static
        self._watch = DonationWatch(pure.tables, "train_step")
        self._jit = functools.cache(functools.partial(_jitted, pure))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, given, has_static_leaves = self._bind_arguments(args, kwargs)

        caller = place_of(sys._getframe().f_back)

        def run() -> tuple[Params, OptState, Any]:
            tied = "keep the array under one key, and read it twice in the loss"
            with explain_donation_errors(lambda: (given[0], (call.args[2:], call.keywords)), tied):
                params, state, output = call()
            loss = output[0] if isinstance(output, tuple) else output
            if isinstance(loss, Tracer):
                params = self._watch.attach(params, state)
            params = without_static_leaves(params) if has_static_leaves else params
            if _are_dicts(given) and not isinstance(loss, Tracer):
                # A tuple frees its last item first, so the pair is still there when the loss goes.
                pair = _weakly_held((params, state))
                self._receipt = if_never_received(loss, caller, lambda: _refill(given, pair()))
            return params, state, output

        return without_losing(run, given, lambda result: _refill(given, result[:2]))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        call: Any = self._bind_arguments(args, kwargs)[0]
        return call.func.trace(*call.args, **call.keywords)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def __getattr__(self, name: str) -> Any:
        jit = vars(self).get("_jit")
        return getattr(jit and jit((), True).default, name)

    def _bind_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[functools.partial[Any], tuple[Params, OptState], bool]:
        """Returns the jitted call, the caller's pair, and whether that has static leaves."""
        # If params and state are passed by position, keywords with those names go to the loss.
        args += tuple(kwargs.pop(x) for x in ("params", "state")[len(args) :] if x in kwargs)
        if len(args) < 2:
            raise TypeError(
                "train_step: params or state is missing. Call step(params, state, *batch)."
            )
        params, state = args[:2]
        batch = self._static.batch(args[2:], kwargs, "train_step")
        if has_static := not all(map(frameworks.is_array, jax.tree.leaves(params))):
            params = with_static_leaves(params)
        # Under jax_debug_nans a step can fail after it has run, and must leave its arguments whole.
        jit = self._jit(specs_of(args[0]), not jax_internals.checks_numbers())
        jitted = jit.jitted_for((params, state))
        key = batch.kwargs.pop("rounding_key", None)
        # An exported step must be called exactly as it was traced, so omit unused keywords.
        named = {"keywords": batch.kwargs} if batch.kwargs else {}
        named |= {} if key is None else {"rounding_key": key}
        call = functools.partial(jitted, params, state, *batch.args, **named)
        return call, (args[0], args[1]), has_static


def _jitted(pure: TrainingStep, specs: Specs, donates: bool) -> ShardingKeepingJit:
    placed = dataclasses.replace(pure, specs=specs)

    def step(
        params: Params,
        state: OptState,
        *batch: Any,
        keywords: Any = (),
        rounding_key: Array | None = None,
    ) -> tuple[Params, OptState, Any]:
        params, given = without_static_leaves(params), Batch(batch, dict(keywords))
        params, state, _, output = placed(params, state, {}, given, rounding_key)
        return with_static_leaves(params), state, output

    return ShardingKeepingJit(step, kept=2, donates=donates)


def _are_dicts(pair: tuple[Params, OptState]) -> bool:
    return all(isinstance(x, dict) for x in pair)


def _weakly_held(tree: Any) -> Callable[[], Any]:
    """Returns a function that rebuilds the tree, and does not keep its arrays alive."""
    leaves, structure = jax.tree.flatten(tree)
    held = [weakref.ref(x) if hasattr(x, "sharding") else x for x in leaves]
    return lambda: jax.tree.unflatten(
        structure, (x() if type(x) is weakref.ref else x for x in held)
    )


def _refill(old: tuple[Params, OptState], new: tuple[Params, OptState]) -> Undo | None:
    """Puts a step's results into the caller's own dicts. Returns ``None`` if they are not dicts."""
    if not _are_dicts(old):
        return None
    before = dict(old[0]), dict(old[1])
    for container, contents in zip(old, new, strict=True):
        container.update(contents)
    return lambda: _refill(old, before)
