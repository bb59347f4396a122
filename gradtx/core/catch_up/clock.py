"""When each row was last touched, and how far the steps since then move it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core import matching
from gradtx.core.catch_up.gap import Gap
from gradtx.core.catch_up.plan import HAS_A_PART, Idle
from gradtx.core.flow import Flow, Leaf
from gradtx.core.slots import COUNT, LEAF_COUNTS, Arrays, Slot, incremented
from gradtx.core.store import SlotStore, init_slots
from gradtx.sparse.fence import fence
from gradtx.sparse.rows import distinct_rows

if TYPE_CHECKING:
    from gradtx.core.rule import Rule
    from gradtx.core.transformation import Stage

CLOCK = "catch_up"
TOTAL = "total_log_decay"


class Clock:
    """The catch-up of one pipeline. It runs just before ``first``, the first stage that needs it.

    For each row it keeps the leaf's and the tree's step counts after the last touch and, under
    weight decay, the running sum of ``log(1 - rate * decay)`` at that time.
    """

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        self.first = next(iter(rules))
        self.decays = self._named(Idle.DECAYS)
        step = Slot(0, dtype=jnp.int32, real=True, per_row=True)
        self.slots = {"last_step": step, "last_tree_step": step}
        if self.decays:
            self.slots["log_decay"] = Slot(real=True, per_row=True)
            self._check_decay_leaves_something()

    @classmethod
    def for_stages(cls, stages: Mapping[str, Stage]) -> Clock | None:
        rules: dict[str, Rule] = {}
        for name, stage in stages.items():
            has_a_part = stage.catches_up and stage.when_idle in HAS_A_PART
            if has_a_part or (rules and stage.when_idle is Idle.SCALES):
                rules[name] = cast("Rule", stage)
        return cls(rules) if rules else None

    def init(self, flow: Flow) -> dict[str, Any]:
        state = {COUNT: jnp.zeros((), jnp.int32), **init_slots(self.slots, flow)}
        if self.decays:
            state[TOTAL] = jnp.zeros((len(state[LEAF_COUNTS]), 2), flow.real_dtype)
        return state

    def advance(self, flow: Flow, states: Mapping[str, Any], *, step: bool) -> dict[str, Any]:
        """Sets each leaf's ``missed`` and ``drift``. With ``step``, counts the next step."""
        keys = {COUNT, LEAF_COUNTS, *self.slots, *([TOTAL] if self.decays else [])}
        matching.check_keys(states[CLOCK], keys, repr(CLOCK))
        return _Advance(self, flow, states, step).run()

    def scales_after(self, name: str) -> list[str]:
        order = list(self.rules)
        return [each for each in self._named(Idle.SCALES) if order.index(each) > order.index(name)]

    def _named(self, role: Idle) -> list[str]:
        return [name for name, rule in self.rules.items() if rule.when_idle is role]

    def _check_decay_leaves_something(self) -> None:
        for name in self.decays:
            rules = [self.rules[each] for each in (name, *self.scales_after(name))]
            values = (value for rule in rules for value in rule.hyperparameters().values())
            if all(isinstance(value, float) for value in values):
                shrink = -math.prod(rule.factor() for rule in rules)
                if shrink >= 1:
                    raise ValueError(
                        f"catch_up needs learning_rate * weight_decay below 1, got {shrink}: each "
                        "step would wipe the weights out. Lower one of the two."
                    )


class _Advance:
    """One call of ``Clock.advance``."""

    def __init__(self, clock: Clock, flow: Flow, states: Mapping[str, Any], step: bool) -> None:
        self.clock, self.flow, self.states, self.step = clock, flow, states, step
        self.rules = clock.rules
        self.coasting = {
            name: rule.store(flow, states[name])
            for name, rule in self.rules.items()
            if rule.when_idle is Idle.COASTS
        }
        self.store = SlotStore(clock.slots, states[CLOCK], flow, CLOCK)
        self.count = jnp.asarray(states[CLOCK][COUNT])
        self.next_count = incremented(self.count, int(step))
        self.decayed = {name: self.rules[name].acts_on(flow).leaves for name in clock.decays}
        self.totals = list(jnp.asarray(states[CLOCK][TOTAL])) if clock.decays else []
        self.in_force = functools.cache(
            lambda name, dtype: self.rules[name].in_force(states[name], dtype)
        )

    def run(self) -> dict[str, Any]:
        for leaf in filter(self.store.holds, self.flow):
            self._leaf(leaf)
        totals = {TOTAL: jnp.stack(self.totals)} if self.totals else {}
        return {COUNT: self.next_count, **self.store.state(), **totals}

    def _leaf(self, leaf: Leaf) -> None:
        count = self.store.count(leaf)
        last = self.store.read(leaf, leaf.dtype)
        missed = leaf.if_enabled(count - last["last_step"], 0)
        tree_step = last["last_tree_step"]
        now = {
            "last_step": incremented(count, int(self.step)),
            "last_tree_step": jnp.where(self.step | (missed > 0), self.next_count, tree_step),
        }
        log_decay = jnp.zeros(missed.shape, dtypes.real(leaf.dtype))
        if self.totals:
            before, now["log_decay"] = self._advance_decay(leaf)
            log_decay = jnp.where(missed > 0, before.astype(log_decay.dtype) - last["log_decay"], 0)
        now = {name: jnp.broadcast_to(value, missed.shape) for name, value in now.items()}

        moves = [self._coast(name, leaf, last, missed, log_decay) for name in self.coasting]
        for name in self._decays_of(leaf)[:1]:
            moves.append(jnp.expm1(log_decay) * leaf.weights(name))
        drift = sum(moves[1:], moves[0]) if moves else leaf.drift
        if leaf.is_sparse:
            # With the ids fenced too, the stages gather their rows anew, inside their own loops.
            # That is faster than sharing these gathers, which XLA would then write out.
            ids, missed, drift, now = fence((leaf.update.indices, missed, drift, now))
            leaf.update = distinct_rows(ids, leaf.values, leaf.update.num_rows)
        leaf.missed, leaf.drift = missed, drift
        self.store.put(leaf, self.store.encoded(leaf, now))
        if self.step:
            self.store.tick(leaf)

    def _decays_of(self, leaf: Leaf) -> list[str]:
        return [name for name, leaves in self.decayed.items() if leaf.path in leaves]

    def _advance_decay(self, leaf: Leaf) -> tuple[Array, Array]:
        """The leaf's running sum of log decay, before and after this step."""
        position = self.store.positions[leaf.path]
        total, lost = self.totals[position]
        if not (self.step and self._decays_of(leaf)):
            return total, total
        change = sum(
            math.prod(
                self.in_force(each, total.dtype).factor()
                for each in (name, *self.clock.scales_after(name))
            )
            for name in self._decays_of(leaf)
        )
        change = jnp.maximum(change, jnp.finfo(total.dtype).eps - 1)
        # Kahan's summation: a step adds about 1e-7, which float32 would soon round away.
        term = leaf.if_enabled(jnp.log1p(change), 0) + lost
        new = total + term
        self.totals[position] = jnp.stack([new, term - (new - total)])
        return total, new

    def _coast(self, name: str, leaf: Leaf, last: Arrays, missed: Array, log_decay: Array) -> Array:
        store = self.coasting[name]
        dtype = store.dtype(leaf)
        since = self.count - last["last_tree_step"]
        # Where None gradients made the leaf skip some of the tree's steps, spread them evenly.
        stride = (since / jnp.maximum(missed, 1)).astype(log_decay.dtype)

        def gain(lag: Array) -> Any:
            ago = since[None] - jnp.round((lag - 1) * stride[None]).astype(jnp.int32)
            return math.prod(
                self._factor(each, dtype, ago) for each in self.clock.scales_after(name)
            )

        gap = Gap(missed, store.count(leaf), dtype, lambda: leaf.weights(name), gain, log_decay)
        return self.in_force(name, dtype).drift(store.read(leaf, dtype), gap)

    def _factor(self, name: str, dtype: Any, ago: Array) -> Any:
        state = self.states[name]
        return self.rules[name].in_force(state, dtype, jnp.maximum(state[COUNT] - ago, 0)).factor()
