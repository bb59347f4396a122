"""``train_step`` for NNX modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx
from jax import Array

from gradtx.base.aliases import PyTree, Selector
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Leaves, Path
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import catches_up
from gradtx.interop.frameworks import without_static_leaves
from gradtx.interop.nnx.calls import Call, is_object
from gradtx.interop.nnx.lagging import OwedFlush, unwatched
from gradtx.interop.nnx.optimizer import check_optimizer, flush, params_of, put_state, state_of
from gradtx.sparse.autodiff import value_and_grad
from gradtx.sparse.collective import AxisName
from gradtx.sparse.indexing import check_fits_32_bits
from gradtx.training.arguments import StaticArguments, explain_donation_errors
from gradtx.training.interrupts import without_losing
from gradtx.training.microbatches import Batch, Weight
from gradtx.training.step import Options, TrainingStep


def train_step(
    loss_fn: Callable[..., Any],
    *,
    sparse: Selector = False,
    has_aux: bool = False,
    axis_name: AxisName = None,
    fused: bool | None = None,
    microbatches: int = 1,
    weight: Weight | None = None,
    static_argnames: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """Builds a jitted training step that updates an NNX model and its optimizer in place.

    The step trains the variables that the ``nnx.Optimizer`` was created for. It donates the arrays
    of the model and the optimizer, so copy any state that must outlive the step. The batch may hold
    other NNX objects, such as ``nnx.Rngs`` or metrics, and they are updated too.

    With ``catch_up=True``, the model is never out of date. When it is next called, saved or edited,
    all its rows catch up, in one pass over the tables. ``up_to_date`` evaluates it without that
    pass. Inside another ``jit``, ``pmap`` or ``shard_map``, every step makes the pass.

    Args:
        loss_fn: A function ``loss_fn(model, *batch, **keywords)`` that returns a real scalar, or
            ``(scalar, aux)`` with ``has_aux``.
        sparse: Which parameters get ``SparseRows`` gradients: ``True`` for each one that is only
            read by row lookups, or a selector such as the glob ``"*/embedding"``. The result is
            that of dense training. A table's step stays sparse if the optimizer leaves other rows
            alone, as plain SGD, Adagrad and ``lazy`` do, or has ``catch_up=True``.
        has_aux: Whether ``loss_fn``, and so the step, returns ``(loss, aux)``.
        axis_name: Under ``pmap`` or ``shard_map``, the axis over which to average the gradients and
            the loss. Sharded arrays need none.
        fused: Whether the update and the lookups run as native CPU kernels. ``None`` uses them
            where that is safe, ``True`` raises an error if they are unavailable, and ``False``
            never uses them.
        microbatches: The number of equal parts into which to split the batch's first axis, for
            gradient accumulation. Losses and gradients are averaged, and ``aux`` is stacked. Batch
            statistics and random streams advance once for each part.
        weight: How much each microbatch or device counts in the average: a function that takes the
            loss's arguments after the model, and returns a number. A loss that divides by a
            count from its batch, such as its real tokens, needs a function that returns the count.
        static_argnames: The arguments of ``loss_fn`` that are not traced, such as a flag that it
            branches on. Each new value recompiles the step.

    Returns:
        A function ``step(model, optimizer, *batch, **keywords) -> loss``. Its keywords go to
        ``loss_fn``, except for ``rounding_key``, which is the ``key`` of ``apply_gradients``.

    Examples:
        Train two rows of an embedding table toward 1.

        >>> import jax.numpy as jnp, gradtx
        >>> from flax import nnx
        >>> model = nnx.Embed(4, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, gradtx.sgd(0.25), wrt=nnx.Param)
        >>> def loss(model, ids):
        ...     return jnp.sum((model(ids) - 1) ** 2)
        >>> step = gradtx.nnx.train_step(loss, sparse=True)
        >>> for _ in range(20):
        ...     value = step(model, optimizer, jnp.array([1, 3]))
        >>> print(jnp.array_str(model.embedding[:, 0], precision=2))
        [0. 1. 0. 1.]
    """
    options = Options(sparse, has_aux, axis_name, fused, microbatches, weight).checked("train_step")
    value_and_grad(loss_fn)  # Refuses a loss that is no function now, not at the first step.
    static = StaticArguments(loss_fn, static_argnames)
    tables: set[Path] = set()  # The leaves that a step has left lagging. Tracing fills it in.

    @nnx.jit(donate_argnums=(0, 1))
    def step(
        model: nnx.Module, optimizer: nnx.Optimizer, args: Any, kwargs: Any, key: Array | None
    ) -> Any:
        call = Call((model, Batch(args, kwargs)), [(model, optimizer.wrt)])
        model_placeholder, batch = call.arguments

        def on_copies(arguments: tuple[nnx.Module, Batch]) -> Any:
            args, kwargs = without_static_leaves(arguments[1], is_leaf=is_object)
            return loss_fn(arguments[0], *args, **kwargs)

        def loss(params: PyTree, rest: Any, batch: Batch) -> tuple[Any, Any, dict[Path, Array]]:
            output, rest, written = call.run(on_copies, [params], rest, (model_placeholder, batch))
            return output, rest, {k[1:]: x for k, x in Leaves(nnx.from_flat_state(written)).items()}

        pure = TrainingStep(loss, as_transform(optimizer.tx, "train_step: optimizer.tx"), options)
        params = nnx.as_pure(call.params[0])
        new = pure(params, state_of(optimizer, "train_step"), call.rest, batch, key)
        call.update(new.model_state)
        nnx.update(model, new.params)
        put_state(optimizer, new.state)
        optimizer.step[...] += 1
        if catches_up(pure.tx):
            tables.update(pure.tables)
        return new.output

    def with_checks(jitted: Callable[..., Any], *, runs: bool) -> Callable[..., Any]:
        def call(
            model: nnx.Module,
            optimizer: nnx.Optimizer,
            /,
            *batch: Any,
            rounding_key: Array | None = None,
            **keywords: Any,
        ) -> Any:
            check_optimizer(optimizer, "train_step")
            check_fits_32_bits((batch, keywords), "train_step")
            tied = "give both modules the same nnx.Param"

            def checked() -> Any:
                with (
                    unwatched(optimizer, model) as owed,
                    explain_donation_errors(
                        lambda: (params_of(model, optimizer), (batch, keywords)), tied
                    ),
                ):
                    output = jitted(
                        model, optimizer, *static.wrapped(batch, keywords), rounding_key
                    )
                    if runs and tables:
                        _owe_a_flush(model, optimizer, tables, owed)
                return output

            # The model and the optimizer already hold the result, so there is nothing to rescue.
            return without_losing(checked, optimizer.step.get_raw_value(), lambda _: lambda: None)

        return call

    run: Any = with_checks(step, runs=True)
    run.lower, run.trace = (with_checks(x, runs=False) for x in (step.lower, step.trace))
    return run


def _owe_a_flush(
    model: nnx.Module, optimizer: nnx.Optimizer, tables: set[Path], owed: list[OwedFlush]
) -> None:
    """Puts into ``owed`` the flush that the model needs after a step, or under ``jit`` does it."""
    if not catches_up(as_transform(optimizer.tx, "train_step: optimizer.tx")):
        return
    if isinstance(optimizer.step.get_raw_value(), Tracer):
        flush(model, optimizer)  # Nothing could watch the model that the outer function returns.
    else:
        pair = nnx.state(model, optimizer.wrt), optimizer.opt_state
        owed[:] = [OwedFlush(optimizer.tx, pair, tables.union(*(x.tables for x in owed)))]
