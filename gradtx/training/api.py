"""``train_step``."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from gradtx import frameworks, meshes
from gradtx.aliases import PyTree, Selector
from gradtx.copies import DonationWatch
from gradtx.core.apply_gradients import checked_fused
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import as_count
from gradtx.frameworks import with_static_leaves, without_static_leaves
from gradtx.mutation import without_changes
from gradtx.sparse.autodiff import value_and_grad
from gradtx.training.arguments import StaticArguments, explaining_ties
from gradtx.training.microbatches import Batch
from gradtx.training.step import TrainingStep


def train_step(
    loss_fn: Callable[..., Any],
    tx: Any,
    *,
    sparse: Selector = False,
    has_aux: bool = False,
    axis_name: Any = None,
    fused: bool | None = None,
    microbatches: int = 1,
    static_argnames: str | Iterable[str] = (),
) -> jax.stages.Wrapped:
    """The jitted ``step(params, state, *batch, **keywords) -> (params, state, loss)``.

    It donates ``params`` and ``state``, so use the ones that it returns. Donation is what keeps a
    sparse step from copying the tables, and only the outermost ``jit`` can do it: if you wrap the
    step in another ``jit`` or in ``pmap``, donate there. It warns if you do not.

    The step's keywords go to the loss, but for ``rounding_key``: a new PRNG key for each step, to
    round 16-bit weights stochastically. Leaves that are not numbers are static, and so are Python's
    own numbers and flags inside an Equinox module.

    Args:
        loss_fn: ``loss_fn(params, *batch, **keywords)``, a real scalar, or ``(scalar, aux)`` with
            ``has_aux``.
        tx: The optimizer. Stages that read the loss, such as ``reduce_on_plateau``, get it as
            ``value``, and line searches and ``sam`` get what they need to evaluate the same batch
            again. Under ``dynamic_loss_scale`` the loss is scaled, and returned unscaled.
        sparse: Which leaves get ``SparseRows``, as in ``value_and_grad``. Rows that a batch does
            not touch are then frozen, unless the optimizer catches up. If it does, the loss reads
            every row up to date.
        has_aux: Whether the step's last result is ``(loss, aux)``.
        axis_name: Under ``pmap`` or ``shard_map``, the axis to average the gradients and the loss
            over. ``aux`` stays each device's own. Sharded arrays need none, and come back
            sharded as they were.
        fused: Whether the update and the lookups run as native kernels on the CPU: ``None`` where
            that is safe, ``True`` or else an error, ``False`` never. See ``apply_gradients``.
        microbatches: To save memory, the number of equal parts to split the first axis of the
            batch's arrays into. Their losses and gradients are averaged, and their ``aux`` stacked.
            Scalars are shared, and a key from ``jax.random.key`` is split.
        static_argnames: The loss's arguments that are not traced, such as a flag that it branches
            on. Each new value compiles the step again.

    >>> import gradtx, jax.numpy as jnp
    >>> tx, table = gradtx.sgd(0.5), jnp.ones(4)
    >>> step = train_step(lambda table, ids: table[ids].sum(), tx, sparse=True)
    >>> table, state, loss = step(table, tx.init(table), jnp.array([1, 1, 3]))
    >>> print(table, loss)
    [1.  0.  1.  0.5] 3.0
    """
    transform, fused = as_transform(tx, "train_step: tx"), checked_fused(fused, "train_step")
    microbatches = as_count(microbatches, "train_step: microbatches")
    value_and_grad(loss_fn, sparse=sparse)  # Checks these now, and not at the first step.

    def loss(params: PyTree, _: Any, batch: Batch) -> tuple[Any, Any, dict[Any, Array]]:
        def call(given: tuple[PyTree, Batch]) -> Any:
            return loss_fn(given[0], *given[1].args, **given[1].kwargs)

        copies = params, without_static_leaves(batch)
        return without_changes(call, copies, "train_step", "train_step"), {}, {}

    pure = TrainingStep(loss, transform, sparse, has_aux, axis_name, fused, microbatches)
    return _Step(pure, StaticArguments(loss_fn, static_argnames))


class _Step:
    """A jitted step that takes static leaves, and whose parameters and state keep their shardings.

    On Auto axes the compiler may choose others, and a trace cannot see the ones that came in.
    """

    def __init__(self, pure: TrainingStep, static: StaticArguments) -> None:
        def step(
            params: PyTree, state: Any, *batch: Any, keywords: Any = (), rounding_key: Any = None
        ) -> tuple[PyTree, Any, Any]:
            params, given = without_static_leaves(params), Batch(batch, dict(keywords))
            params, state, _, output = pure(params, state, {}, given, rounding_key)
            return with_static_leaves(params), state, output

        self._watch, self._static = DonationWatch(pure.tables), static
        self._jit = functools.partial(jax.jit, step, donate_argnums=(0, 1))
        self._plain = self._jit()
        self._pinned: dict[Any, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, has_static_leaves = self._bound(args, kwargs)
        tied = "keep it under one key, and read it twice in the loss"
        with explaining_ties(lambda: (call.args[0], (call.args[2:], call.keywords)), tied):
            params, state, output = call()
        if isinstance(output[0] if isinstance(output, tuple) else output, jax.core.Tracer):
            params = self._watch.attached(params, state)
        return without_static_leaves(params) if has_static_leaves else params, state, output

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        call: Any = self._bound(args, kwargs)[0]
        return call.func.trace(*call.args, **call.keywords)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_plain"), name)

    def _bound(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[functools.partial[Any], bool]:
        """The jitted function with its arguments, and whether the parameters have static leaves."""
        # Where these two come by position, the loss may have keywords of the same names.
        args += tuple(kwargs.pop(x) for x in ("params", "state")[len(args) :] if x in kwargs)
        if len(args) < 2:
            raise TypeError("train_step: the call is step(params, state, *batch).")
        params, state = args[:2]
        batch = with_static_leaves(self._static.wrapped(args[2:], kwargs))
        leaves = jax.tree.leaves(params)
        if has_static := not all(map(frameworks.is_array, leaves)):
            params = with_static_leaves(params)
        first = next(filter(frameworks.is_array, leaves), None)
        on_a_mesh = not isinstance(first, jax.core.Tracer) and meshes.known_sharding(first)
        jitted = self._pinned_for(params, state) if on_a_mesh else self._plain
        key = batch.kwargs.pop("rounding_key", None)
        # An exported step must be called just as it was traced, so it gets nothing that is unused.
        named = {"keywords": batch.kwargs} if batch.kwargs else {}
        named |= {} if key is None else {"rounding_key": key}
        return functools.partial(jitted, params, state, *batch.args, **named), has_static

    def _pinned_for(self, params: PyTree, state: Any) -> Any:
        leaves, structure = jax.tree.flatten((params, state))
        key = structure, tuple(map(meshes.known_sharding, leaves))
        if key not in self._pinned:
            self._pinned[key] = self._jit(
                out_shardings=(*jax.tree.unflatten(structure, key[1]), None)
            )
        return self._pinned[key]
