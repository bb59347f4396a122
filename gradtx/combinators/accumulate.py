"""Gradient accumulation."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import DType, PyTree
from gradtx.combinators.accumulators import Buffer, Total
from gradtx.combinators.guard import all_finite, apply_if_finite
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.codec import Codec
from gradtx.core.spec import fields
from gradtx.core.spec.fields import checked
from gradtx.core.spec.slots import Slot, incremented
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow, Leaf
from gradtx.core.tree.layout import Entry, Layout, Role
from gradtx.paths import Leaves, Path, quote
from gradtx.selectors import FrozenMap, freeze_selector

ShouldSkipUpdateFunction: TypeAlias = Callable[[PyTree, Array, PyTree], tuple[Any, Any]]


class MultiStepsState(NamedTuple):
    """The state of ``MultiSteps``, with optax's field names."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    acc_grads: PyTree
    skip_state: Any = ()


def _every_k(value: Any, what: str) -> Any:
    return (
        value if callable(value) else fields.as_count(value, what, "a whole number or a function")
    )


def _max_rows(value: Any, what: str) -> Any:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict {{selector: ids_per_batch}}, got {value!r}.")
    return FrozenMap(
        {freeze_selector(k, what): fields.as_count(n, f"{what}[{k!r}]") for k, n in value.items()}
    )


class MultiSteps(Wrapper):
    """Gathers the gradients of several batches, and updates once. The other updates are zero.

    A ``None`` gradient counts as zero in the mean. A leaf that had nothing else since the last
    update is skipped, which is only known at run time, so its update is zero and not ``None``.

    Args:
        opt: The optimizer.
        every_k_schedule: The number of batches, or a function to it from the number of updates.
        use_grad_mean: Whether ``opt`` gets the mean of the gradients or their sum.
        should_skip_update_fn: ``(grads, gradient_step, params) -> (skip, skip_state)``. A skipped
            batch does not count. Of ``SparseRows`` it sees the coalesced values.
        accumulator_dtype: How gradients are kept. By default float32, or wider if the parameter is.
        max_rows: ``{selector: ids_per_batch}`` for the leaves that get ``SparseRows``, which are
            kept in a buffer of k batches. The first selector to match a leaf counts.

    >>> import gradtx
    >>> tx = MultiSteps(gradtx.sgd(1.0), 2, max_rows={"table": 1})
    >>> params = {"table": jnp.zeros(4)}
    >>> state = tx.init(params)
    >>> for row in (3, 1):
    ...     updates, state = tx.update({"table": gradtx.SparseRows([row], [1.0], 4)}, state)
    >>> print(updates["table"].to_dense())
    [ 0.  -0.5  0.  -0.5]
    """

    opt: Any = checked(as_transform)
    every_k_schedule: int | Callable[[Array], Any] = checked(_every_k)
    use_grad_mean: bool = True
    should_skip_update_fn: Callable[..., Any] | None = checked(
        fields.optional(fields.as_function), default=None
    )
    accumulator_dtype: DType | None = checked(fields.as_narrower_dtype, default=None)
    _: KW_ONLY
    max_rows: Mapping[Any, int] | None = checked(_max_rows, default=None)

    _keeps_bare_state = True
    state_type = MultiStepsState
    inner_field = "opt"
    inner_at = ("inner_opt_state",)
    reads_updates = hands_examples_on = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_rows and callable(self.every_k_schedule):
            raise ValueError(
                "MultiSteps: max_rows keeps a buffer of k batches, so k cannot follow a schedule. "
                "Give every_k_schedule a number."
            )

    @property
    def inner_opt(self) -> Any:
        """The optimizer."""
        return self.opt

    def has_updated(self, state: MultiStepsState) -> Array:
        """Whether the last call of ``update`` ran the optimizer."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> "MultiSteps":
        """Itself, for code written for optax."""
        return self

    def layout(self) -> Layout:
        return {
            "mini_step": Entry(Role.SHARED),
            "skip_state": Entry(Role.SHARED),
            "gradient_step": Entry(Role.COUNT),
            "acc_grads": Entry(Role.SLOT, self._codec, buffers=Buffer.AXES),
        }

    @property
    def _codec(self) -> Codec:
        return Codec("acc_grads", Slot(dtype=self.accumulator_dtype))

    def init_stage(self, flow: Flow) -> MultiStepsState:
        codec, room = self._codec, self.room(flow)
        totals, buffers = {}, {}
        for leaf in flow:
            if leaf.path not in room:
                totals[leaf.path] = codec.create(leaf.param)[codec.name]
            elif dtypes.shape_of(leaf.param):
                k = cast(int, self.every_k_schedule)
                buffer = Buffer.empty(leaf.param, k, room[leaf.path], codec.dtype_for(leaf.param))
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
        skip, skip_state = self._should_skip(flow, state.gradient_step)
        keep, k = jnp.logical_not(skip), self.every_k_schedule
        done = keep & (state.mini_step >= (k(state.gradient_step) if callable(k) else k) - 1)
        accumulators = self._accumulators(flow, stored)
        sound: Any = True
        if self._defers_to_guard():
            # The accumulators stay finite. The guard meets the NaN when it is the optimizer's turn.
            sound = all_finite(leaf.values for leaf in flow)
            sound &= (state.mini_step == 0) | state.skip_state["finite"]
            skip_state = {"finite": sound}
        for path, old in accumulators.items():
            leaf = flow.leaves[path]
            accumulators[path] = old.added(leaf, state.mini_step, keep & sound, self.use_grad_mean)

        def gathered() -> Flow:
            leaves = {path: Leaf(path, leaf.param) for path, leaf in flow.leaves.items()}
            for path, accumulator in accumulators.items():
                grad, any_came = accumulator.gradient(flow.leaves[path], self.use_grad_mean)
                leaves[path].update = grad if sound is True else grad * jnp.where(sound, 1, jnp.nan)
                leaves[path].enabled = any_came if flow.leaves[path].update is None else None
            return dataclasses.replace(flow, leaves=leaves)

        inner_state, ran = update_if(done, self.pipeline, flow, state.inner_opt_state, gathered)
        # Cleared only once the optimizer has read them, or XLA would copy them first.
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

    def room(self, flow: Flow) -> dict[Path, int]:
        """The ids that a batch may have, for each leaf in ``max_rows``."""
        limits = reversed(list((self.max_rows or {}).items()))
        return {path: n for s, n in limits for path in flow.select(s, "MultiSteps: max_rows")}

    def _defers_to_guard(self) -> bool:
        first = next(iter(self.pipeline.stages.values()))
        return self.should_skip_update_fn is None and isinstance(first, apply_if_finite)

    def _should_skip(self, flow: Flow, gradient_step: Array) -> tuple[Any, Any]:
        if self.should_skip_update_fn is None:
            return False, {"finite": jnp.ones((), bool)} if self._defers_to_guard() else ()
        grads = flow.grads.rebuild({leaf.path: leaf.values for leaf in flow})
        params = None if flow.params is None else flow.params.tree
        return self.should_skip_update_fn(grads, gradient_step, params)

    def _accumulators(self, flow: Flow, stored: Leaves) -> dict[Path, Total | Buffer]:
        found: dict[Path, Total | Buffer] = {}
        for path in flow.leaves:
            if stored.get(path) is not None:
                found[path] = Total(jnp.asarray(stored[path]))
            elif self.max_rows and (*path, "indices") in stored:
                found[path] = Buffer(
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
