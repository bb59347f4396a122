"""The state of catch-up: when each row was last touched, and how much weight decay has passed."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.leaf.catch_up import CLOCK, LAST_STEP, LAST_TREE_STEP, LOG_DECAY, Time
from gradtx.core.leaf.codec import Codec
from gradtx.core.spec.idle import HAS_A_PART, Idle
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS, Shape, Slot, incremented
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Entry, Layout, Role, codecs_of, keys_of
from gradtx.core.tree.runner import LeafRunner
from gradtx.core.tree.stage import Stage
from gradtx.core.tree.store import SlotStore, init_slots
from gradtx.sparse.indexing import is_tall_stack

TOTAL = "total_log_decay"


def _stamped_axes(shape: Shape) -> Shape:
    """Other weights of rank 3 catch up just as exactly with one stamp for each whole slice."""
    return tuple(range(len(shape)))[: 2 if is_tall_stack(shape) else 1]


class Clock(Stage):
    """The catch-up of one pipeline, whose ``rules`` take part in it.

    For each row it keeps the leaf's and the tree's step counts after the last touch and, under
    weight decay, the running sum of ``log(1 - rate * decay)`` at that time.
    """

    def __init__(self, rules: Mapping[str, LeafRunner]) -> None:
        self.rules = rules
        self.decays = self._named(Idle.DECAYS)
        self.last = [name for name, x in rules.items() if x.when_idle is not Idle.SCALES][-1]
        self._check_decay_leaves_something()

    @classmethod
    def for_stages(cls, stages: Mapping[str, Stage]) -> "Clock | None":
        rules: dict[str, LeafRunner] = {}
        for name, stage in stages.items():
            has_a_part = stage.catches_up and stage.when_idle in HAS_A_PART
            if isinstance(stage, LeafRunner) and (
                has_a_part or (rules and stage.when_idle is Idle.SCALES)
            ):
                rules[name] = stage
        return cls(rules) if rules else None

    @property
    def value(self) -> None:
        return None

    def layout(self) -> Layout:
        def stamp(name: str, source: str, dtype: Any = None) -> Entry:
            slot = Slot(0, dtype=dtype, real=True, per_row=True, axes=_stamped_axes)
            return Entry(Role.STAMP, Codec(name, slot), source)

        decay = {TOTAL: Entry(Role.LEAF_COUNT), LOG_DECAY: stamp(LOG_DECAY, TOTAL)}
        return {
            COUNT: Entry(Role.COUNT),
            LEAF_COUNTS: Entry(Role.LEAF_COUNT),
            LAST_STEP: stamp(LAST_STEP, LEAF_COUNTS, jnp.int32),
            LAST_TREE_STEP: stamp(LAST_TREE_STEP, COUNT, jnp.int32),
            **(decay if self.decays else {}),
        }

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        state = {COUNT: jnp.zeros((), jnp.int32), **init_slots(codecs_of(self.layout()), flow)}
        if self.decays:
            # The second column is the first one's rounding error.
            state[TOTAL] = jnp.zeros((len(state[LEAF_COUNTS]), 2), flow.real_dtype)
        return state

    def check_stage_state(self, state: Any) -> None:
        matching.check_keys(state, keys_of(self.layout()), repr(CLOCK))

    def store(self, flow: Flow, state: Any) -> SlotStore:
        return SlotStore(codecs_of(self.layout()), state, flow, CLOCK)

    def tick(
        self, flow: Flow, store: SlotStore, states: Mapping[str, Any], *, steps: int
    ) -> tuple[Time, dict[str, Any]]:
        """The time, and the entries besides the store's once ``steps``, 0 or 1, are counted."""
        count = jnp.asarray(states[CLOCK][COUNT])
        entries = {COUNT: incremented(count, steps)}
        if not self.decays:
            return Time(count, store.counts, None, None), entries
        before = jnp.asarray(states[CLOCK][TOTAL])
        after = self._decayed(before, flow, store, states) if steps else before
        return Time(count, store.counts, before[:, 0], after[:, 0]), {**entries, TOTAL: after}

    def _decayed(
        self, totals: Array, flow: Flow, store: SlotStore, states: Mapping[str, Any]
    ) -> Array:
        """Each leaf's running sum of log decay, with this step's term."""
        now = {name: x.in_force(states[name], totals.dtype) for name, x in self._decay_rules()}
        change, decayed = jnp.zeros_like(totals[:, 0]), np.zeros(len(totals), bool)
        for name in self.decays:
            own = np.zeros_like(decayed)
            leaves = filter(store.holds, self.rules[name].acts_on(flow))
            own[[store.positions[leaf.path] for leaf in leaves]] = True
            change += jnp.where(own, math.prod(now[x].factor() for x in self._from(name)), 0)
            decayed |= own
        term = jnp.log1p(jnp.maximum(change, jnp.finfo(totals.dtype).eps - 1))
        for leaf in (leaf for leaf in flow if leaf.enabled is not None and store.holds(leaf)):
            position = store.positions[leaf.path]
            term = term.at[position].set(leaf.if_enabled(term[position], 0))
        # Kahan's summation: a step adds about 1e-7, which float32 would soon round away.
        total, term = totals[:, 0], term + totals[:, 1]
        new = total + term
        return jnp.where(decayed[:, None], jnp.stack([new, term - (new - total)], 1), totals)

    def _decay_rules(self) -> list[tuple[str, LeafRunner]]:
        names = dict.fromkeys(each for name in self.decays for each in self._from(name))
        return [(name, self.rules[name]) for name in names]

    def _from(self, name: str) -> list[str]:
        """A rule, and the later ones that scale what it adds."""
        order = list(self.rules)
        return [name, *(x for x in self._named(Idle.SCALES) if order.index(x) > order.index(name))]

    def _named(self, role: Idle) -> list[str]:
        return [name for name, rule in self.rules.items() if rule.when_idle is role]

    def _check_decay_leaves_something(self) -> None:
        for name in self.decays:
            runners = [self.rules[each] for each in self._from(name)]
            values = (value for each in runners for value in each.hyperparameters().values())
            if all(isinstance(value, float) for value in values):
                shrink = -math.prod(each.rule.factor() for each in runners)
                if shrink >= 1:
                    raise ValueError(
                        f"catch_up needs learning_rate * weight_decay below 1, got {shrink}: each "
                        "step would wipe the weights out. Lower one of the two."
                    )
