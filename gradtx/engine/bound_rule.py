"""One rule during one call: its slots and its current hyperparameters."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import dtypes
from gradtx.base.aliases import DType
from gradtx.base.meshes import MeshAxes, split_axes
from gradtx.catch_up.history import StageRecord
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.reuse import as_cache_key
from gradtx.engine.rule_stage import LeafRunner
from gradtx.engine.rule_step import Link, RuleScalars
from gradtx.rule.hyperparameters import resolve, with_current_values
from gradtx.rule.slots import COUNT, StageState, incremented
from gradtx.sparse.rows import depth_of
from gradtx.storage.codec import Format


class BoundRule:
    """A rule bound to its state for one call. It prepares the inputs of each leaf's step.

    Args:
        key: The stage's key in the state.
        runner: The stage that holds the rule.
        flow: The leaves of this call.
        state: The stage's state before the call.
        steps: Whether the rule takes a step in this call. Otherwise its slots only catch up.
    """

    def __init__(
        self, key: str, runner: LeafRunner, flow: Flow, state: StageState, steps: bool
    ) -> None:
        self.key, self.runner, self.state = key, runner, state
        own = runner.acts_on(runner.seen_by(flow))
        self.split = flow.split
        self.paths = own.leaves.keys()
        self.fields = runner.before_run(own) if steps else {}
        self.store = runner.store(own, state) if runner.codecs else None
        self.shared = runner.rule.next_shared(state) if steps else {}
        self.in_force = functools.cache(
            lambda dtype: resolve(runner.rule, runner.stage_name, state, dtype)
        )

    def link(self, leaf: Leaf, dtype: DType) -> Link:
        """Returns the static part of the rule's step on this leaf, which holds no arrays."""
        runner, rule = self.runner, self.runner.rule
        formats = self.store.formats(leaf) if self.store else ()
        slots = (codec.slot for codec in runner.codecs)
        fields = {k: 0.0 if isinstance(x, float) else x for k, x in self.fields_of(leaf).items()}
        return Link(
            key=self.key,
            name=runner.stage_name,
            label=runner.user_facing_name,
            rule=with_current_values(as_cache_key(rule), {}, **fields),
            dtype=dtypes.wide(dtype, *(each.dtype for each in formats)),
            formats=formats,
            guards=any(x.real and x.dtype is None and x.axes != () for x in slots),
            global_step=rule.global_step,
            role=runner.when_idle,
            merges_stack=self._merges_stack(leaf, formats),
            split_over=self._split_over(leaf),
        )

    def _split_over(self, leaf: Leaf) -> MeshAxes:
        """Returns the axes that split the leaf. One that splits a row-wise slot keeps rows."""
        over = self.split.get(leaf.path, ())
        if not (over and self.store) or self.runner.needs_xla:
            return over
        stored = self.store.get(leaf)
        per_row = [stored[x.name] for x in self.runner.codecs if x.slot.per_row]
        return tuple(x for x in over if not per_row or x not in split_axes(*per_row))

    def _merges_stack(self, leaf: Leaf, formats: Sequence[Format]) -> bool:
        """Returns whether the rule's rows are those of stacked tables, and the update's are not."""
        shape = dtypes.shape_of(leaf.update)
        if depth_of(leaf.update) == 2 or self.runner.row_depth(shape) != 2:
            return False
        return all(each._replace(block=0).for_stacked_rows(0) for each in formats)

    def fields_of(self, leaf: Leaf) -> Mapping[str, Any]:
        """Returns the field values that the rule has set for this leaf alone."""
        return self.fields.get(leaf.path, {})

    def numbers(self, leaf: Leaf, dtype: DType) -> RuleScalars:
        """Returns the hyperparameters, counts and shared values for this leaf's step.

        Floats that vary by leaf are passed here as arrays, so that one kernel serves all leaves.
        """
        real = dtypes.real(dtype)
        floats = ((k, x) for k, x in self.fields_of(leaf).items() if isinstance(x, float))
        own = {k: (jnp.asarray(x, real), jnp.asarray(1 - x, real)) for k, x in floats}
        counts = self.store.counts if self.store else None
        count = jnp.asarray(self.state[COUNT])
        # Array rates get the leaf's rank, in case JAX's implicit rank promotion is turned off.
        for name in self.runner.array_rates:
            rank, pair = leaf.update.ndim, self.in_force(real)[name]
            own[name] = jax.tree.map(lambda x, rank=rank: jax.lax.broadcast_to_rank(x, rank), pair)
        return RuleScalars({**self.in_force(real), **own}, self.shared, count, counts)

    def record(self, leaf: Leaf, link: Link, numbers: RuleScalars) -> StageRecord:
        """Returns a record of this step, to be applied to the leaf's catch-up history too."""
        kind = self, link.dtype, *self.fields_of(leaf).values()
        return StageRecord(
            kind, link, numbers, self.store.positions[leaf.path] if self.store else 0
        )

    def next_state(self) -> dict[str, Any]:
        """Returns the stage's state with its new slots."""
        return {**self.state, **(self.store.state() if self.store else {})}

    def state_after_step(self, enabled: jax.Array | None) -> dict[str, Any]:
        """Returns ``next_state`` with the step counted, unless no leaf has taken it."""
        new = {**self.shared, COUNT: incremented(self.state[COUNT])}
        if enabled is not None:
            old = {key: self.state[key] for key in new}
            new = jax.tree.map(functools.partial(jnp.where, enabled), new, old)
        return {**self.next_state(), **new}
