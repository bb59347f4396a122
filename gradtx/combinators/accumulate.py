"""Gradient accumulation."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import (
    ArrayLike,
    DType,
    OptState,
    Params,
    PyTree,
    Selector,
    TransformationLike,
    Updates,
)
from gradtx.base.paths import Leaves, Path, quote
from gradtx.base.selectors import FrozenMap, first_matches, freeze_selector
from gradtx.combinators.accumulators import DenseAccumulator, RowBuffer
from gradtx.combinators.guard import all_finite, apply_if_finite
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_member
from gradtx.engine import matching
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.layout import Entry, Layout, Role
from gradtx.rule import fields
from gradtx.rule.fields import checked
from gradtx.rule.slots import Slot, incremented
from gradtx.storage.codec import Codec

ShouldSkipUpdateFunction = TypeAliasType(
    "ShouldSkipUpdateFunction", Callable[[Updates, Array, Params], tuple[ArrayLike, PyTree]]
)
"""A function ``(grads, gradient_step, params) -> (skip, skip_state)``, for ``MultiSteps``."""

IntOrSchedule = TypeAliasType(
    "IntOrSchedule", int | np.integer | Array | Callable[[Array], ArrayLike]
)
"""A whole number, or a function from the number of optimizer steps so far to a whole number."""

RowsBySelector = TypeAliasType("RowsBySelector", Mapping[Selector, int])
"""Maps a selector of embedding tables to the most ids that one batch looks up in each table."""


class MultiStepsState(NamedTuple):
    """The state of ``MultiSteps``, with optax's field names.

    Attributes:
        mini_step: The number of batches accumulated since the optimizer last ran.
        gradient_step: The number of times that the optimizer has run.
        inner_opt_state: The state of the wrapped optimizer.
        acc_grads: The mean or sum of the gradients so far, shaped like the parameters. A leaf in
            ``max_rows`` has a dict of each batch's ``"indices"`` and ``"values"`` instead.
        skip_state: The second result of the last call of ``should_skip_update_fn``. Without that
            function it is empty, or around ``apply_if_finite`` it is
            ``{"finite": whether all the accumulated batches were finite}``.
    """

    mini_step: Array
    gradient_step: Array
    inner_opt_state: OptState
    acc_grads: PyTree
    skip_state: PyTree = ()


def _as_every_k(value: object, what: str) -> IntOrSchedule:
    return (
        value if callable(value) else fields.as_count(value, what, "a whole number or a function")
    )


def _as_max_rows(value: object, what: str) -> FrozenMap | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict {{selector: ids_per_batch}}, got {value!r}.")
    return FrozenMap(
        {freeze_selector(k, what): fields.as_count(n, f"{what}[{k!r}]") for k, n in value.items()}
    )


class MultiSteps(Wrapper):
    """Accumulates the gradients of several batches, and runs the optimizer once on their mean.

    Use gradient accumulation when the batch that you want does not fit in memory. Call ``update``
    for every batch: each k-th call returns the update of ``opt``, and the others return zeros.
    Schedules inside ``opt`` count the optimizer's steps, not the batches. So do the stages after
    this wrapper in a chain, such as ``params_ema``: they act only in the calls that run ``opt``.

    A ``None`` gradient counts as zero in the mean. A leaf whose gradient was ``None`` in all k
    batches is skipped. That is only known at run time, so its update is zero and not ``None``.

    If ``opt`` is ``apply_if_finite(...)``, a NaN costs only the update that it was part of. In
    optax the NaN stays in the accumulator.

    Sparse gradients: the step is dense, and ``lazy`` refuses it, except for the leaves in
    ``max_rows``. Those buffer only their rows, and their step is as sparse as that of ``opt``. To
    catch up, put the whole chain inside this wrapper.

    Args:
        opt: The optimizer to run on the accumulated gradient.
        every_k_schedule: The number of batches k in each optimizer step, or a function from the
            number of optimizer steps so far to k. With ``max_rows`` it must be a number.
        use_grad_mean: Whether ``opt`` gets the mean of the gradients. Otherwise it gets their sum.
        should_skip_update_fn: A function ``(grads, gradient_step, params) -> (skip, skip_state)``
            that drops bad batches, such as ``skip_not_finite``. A dropped batch does not count
            toward k. For ``SparseRows`` the function sees the values, with repeated ids summed.
        accumulator_dtype: The dtype of the accumulated gradients. By default float32, or float64
            for float64 parameters.
        max_rows: ``{selector: ids_per_batch}`` for the leaves that get ``SparseRows``, such as
            ``{"*/embedding": 512}``. Each of those leaves has a buffer of ``k * ids_per_batch``
            rows. The first selector that matches a leaf sets its size.

    Examples:
        Accumulate two batches that touch different rows of a table.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> tx = gradtx.MultiSteps(gradtx.sgd(1.0), 2, max_rows={"table": 1})
        >>> update, state = jax.jit(tx.update), tx.init({"table": jnp.zeros(4)})
        >>> for row in (3, 1):
        ...     updates, state = update({"table": gradtx.SparseRows([row], [1.0], 4)}, state)
        ...     print(tx.has_updated(state), updates["table"].to_dense())
        False [0. 0. 0. 0.]
        True [ 0.  -0.5  0.  -0.5]
    """

    opt: TransformationLike = checked(as_member)
    every_k_schedule: IntOrSchedule = checked(_as_every_k)
    use_grad_mean: bool = True
    should_skip_update_fn: ShouldSkipUpdateFunction | None = checked(
        fields.optional(fields.as_function), default=None
    )
    accumulator_dtype: DType | None = checked(fields.as_narrower_dtype, default=None)
    _: KW_ONLY
    max_rows: RowsBySelector | None = checked(_as_max_rows, default=None)

    _keeps_bare_state = True
    state_type = MultiStepsState
    inner_field = "opt"
    inner_state_keys = ("inner_opt_state",)
    reads_updates = hands_examples_on = False
    why_dense = "MultiSteps without max_rows accumulates the whole array"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_rows and callable(self.every_k_schedule):
            raise ValueError(
                "MultiSteps: max_rows keeps a buffer of k batches, so k cannot follow a schedule. "
                "Give every_k_schedule a number."
            )

    @property
    def hands_idle_rows_on(self) -> bool:
        return bool(self.max_rows)

    @property
    def inner_opt(self) -> TransformationLike:
        """The wrapped optimizer ``opt``, under the name that optax gives it."""
        return self.opt

    def has_updated(self, state: MultiStepsState) -> Array:
        """Tells whether the optimizer has run and no batch has been accumulated since.

        Args:
            state: The state that ``update`` returned.

        Returns:
            A boolean scalar array.
        """
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> "MultiSteps":
        """Returns ``self``, which is already a transformation. Code for optax calls this."""
        return self

    def layout(self) -> Layout:
        return {
            "mini_step": Entry(Role.SHARED),
            "skip_state": Entry(Role.SHARED),
            "gradient_step": Entry(Role.COUNT),
            "acc_grads": Entry(Role.SLOT, self._codec, buffers=RowBuffer.AXES),
        }

    @property
    def _codec(self) -> Codec:
        return Codec("acc_grads", Slot(dtype=self.accumulator_dtype))

    def init_stage(self, flow: Flow) -> MultiStepsState:
        codec, max_rows = self._codec, self.max_rows_by_leaf(flow)
        totals, buffers = {}, {}
        for leaf in flow:
            if leaf.path not in max_rows:
                totals[leaf.path] = codec.create(leaf.param)[codec.name]
            elif dtypes.shape_of(leaf.param):
                k = cast(int, self.every_k_schedule)
                buffer = RowBuffer.empty(
                    leaf.param, k, max_rows[leaf.path], codec.dtype_for(leaf.param)
                )
                buffers[leaf.path] = vars(buffer)
            else:
                raise ValueError(f"MultiSteps: {quote(leaf.path)} is in max_rows, but is a scalar.")
        zero = jnp.zeros((), jnp.int32)
        skip_state = jax.eval_shape(lambda: self._should_skip(flow, zero)[1])
        return MultiStepsState(
            mini_step=zero,
            gradient_step=jnp.copy(zero),
            inner_opt_state=self.pipeline.init(flow),
            acc_grads=flow.reference.rebuild({**totals, **buffers}, unboxed=buffers),
            skip_state=jax.tree.map(jnp.zeros_like, skip_state),
        )

    def update_stage(self, flow: Flow, state: MultiStepsState) -> MultiStepsState:
        stored = Leaves(state.acc_grads)
        unbuffered = flow.only({path for path, total in stored.items() if total is not None})
        unbuffered.densify(self.why_dense)
        skip, skip_state = self._should_skip(flow, state.gradient_step)
        keep, k = jnp.logical_not(skip), self.every_k_schedule
        if (enabled := flow.is_enabled) is not None:
            keep &= enabled
        done = keep & (state.mini_step >= (k(state.gradient_step) if callable(k) else k) - 1)
        accumulators = self._accumulators(flow, stored)
        finite: Array | bool = True
        if self.wraps_apply_if_finite:
            # Keep the accumulators finite, and only remember that a batch was not. apply_if_finite
            # gets a NaN when the optimizer next runs, and skips that step.
            finite = all_finite(flow)
            finite &= (state.mini_step == 0) | state.skip_state["finite"]
            skip_state = {"finite": finite}
        for path, old in accumulators.items():
            leaf = flow.leaves[path]
            accumulators[path] = old.added(leaf, state.mini_step, keep & finite, self.use_grad_mean)

        def accumulated_flow() -> Flow:
            leaves = {path: Leaf(path, leaf.param) for path, leaf in flow.leaves.items()}
            for path, accumulator in accumulators.items():
                if path in flow.frozen:
                    continue
                grad, has_gradient = accumulator.gradient(flow.leaves[path], self.use_grad_mean)
                leaves[path].update = (
                    grad if finite is True else grad * jnp.where(finite, 1, jnp.nan)
                )
                leaves[path].enabled = has_gradient if flow.leaves[path].update is None else None
            flags = tuple(leaf.enabled for leaf in leaves.values())
            return dataclasses.replace(flow, leaves=leaves, gradient_flags=flags)

        inner_state, ran = update_if(
            done, self.pipeline, flow, state.inner_opt_state, accumulated_flow
        )
        for leaf in flow:
            leaf.enable_only_if(done)
        # Clear the accumulators only after the optimizer has read them, or XLA would copy them.
        arrays: dict[Path, Array] = {}
        for path, accumulator in accumulators.items():
            arrays.update(accumulator.cleared(ran).entries(path))
        return MultiStepsState(
            mini_step=jnp.where(done, 0, incremented(state.mini_step, keep)),
            gradient_step=incremented(state.gradient_step, done),
            inner_opt_state=inner_state,
            acc_grads=stored.rebuild(arrays),
            skip_state=skip_state,
        )

    def max_rows_by_leaf(self, flow: Flow) -> dict[Path, int]:
        """Maps each leaf that ``max_rows`` selects to the most ids allowed in one batch."""
        limits, what = self.max_rows or {}, "MultiSteps: max_rows"
        picks = [(x, paths) for x in limits if (paths := flow.select(x, what))]
        groups = first_matches(picks, what, whole=flow.params is not None)
        return {path: limits[group] for path, group in groups.items()}

    @property
    def wraps_apply_if_finite(self) -> bool:
        first = next(iter(self.pipeline.stages.values()))
        return self.should_skip_update_fn is None and isinstance(first, apply_if_finite)

    def _should_skip(self, flow: Flow, gradient_step: Array) -> tuple[ArrayLike, PyTree]:
        if self.should_skip_update_fn is None:
            return False, {"finite": jnp.ones((), bool)} if self.wraps_apply_if_finite else ()
        grads = flow.grads.rebuild({leaf.path: leaf.values for leaf in flow})
        params = None if flow.params is None else flow.params.tree
        return self.should_skip_update_fn(grads, gradient_step, params)

    def _accumulators(self, flow: Flow, stored: Leaves) -> dict[Path, DenseAccumulator | RowBuffer]:
        found: dict[Path, DenseAccumulator | RowBuffer] = {}
        for path in flow.leaves:
            if stored.get(path) is not None:
                found[path] = DenseAccumulator(jnp.asarray(stored[path]))
            elif self.max_rows and (*path, "indices") in stored:
                found[path] = RowBuffer(
                    *(jnp.asarray(stored[*path, x]) for x in ("indices", "values"))
                )
                if len(stored[*path, "indices"]) != self.every_k_schedule:
                    fact = f"the buffer of {quote(path)} is for another number of batches"
                    raise matching.foreign_state_error(fact)
        taken = {entry for path, each in found.items() for entry in each.entries(path)}
        missing = [path for path in stored if stored[path] is not None and path not in taken]
        if missing:
            raise ValueError(
                f"MultiSteps: the gradients have no entry for {quote(missing[0])}. To skip leaves, "
                "give each of them None."
            )
        updates = {leaf.path: leaf.update for leaf in flow}
        known = found if flow.params is not None else {*found, *stored}
        matching.check_paths(updates, (), known, "the gradients do not match MultiSteps's state")
        return found
