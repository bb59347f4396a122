"""The state of catch-up: when each row was last touched, and what the steps since have done."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx import dtypes
from gradtx.core.leaf import history
from gradtx.core.leaf.catch_up import CLOCK, HISTORY, LAST_STEP
from gradtx.core.leaf.codec import Codec
from gradtx.core.leaf.history import WEIGHTS, Ledger
from gradtx.core.spec.idle import HAS_A_PART, MOVES, Idle
from gradtx.core.spec.slots import LEAF_COUNTS, Shape, Slot
from gradtx.core.tree import matching, recording
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Entry, Layout, Role, codecs_of, keys_of
from gradtx.core.tree.runner import LeafRunner
from gradtx.core.tree.stage import Stage
from gradtx.core.tree.store import SlotStore, counted_paths, init_slots
from gradtx.paths import Leaves
from gradtx.sparse.indexing import is_tall_stack

LAST_FLUSH = "last_flush"
IN_FORMAT_1 = "last_tree_step"
"""A key that only a clock of state format 1 has."""

_SHORTEST, _LONGEST = 2**8, 2**16


def _stamped_axes(shape: Shape) -> Shape:
    """Other weights of rank 3 catch up just as exactly with one stamp for each whole slice."""
    return tuple(range(len(shape)))[: 2 if is_tall_stack(shape) else 1]


def _span(shape: Shape) -> int:
    """How many steps a leaf's history covers.

    A step works on all of them, and sweeps a share of the leaf that is inverse to their number. The
    root of the leaf's size balances the two.
    """
    size = math.prod(shape)
    if not isinstance(size, int):  # The symbolic sizes of jax.export.
        return _LONGEST
    return min(max(1 << math.isqrt(size - 1).bit_length(), _SHORTEST), _LONGEST)


class Clock(Stage):
    """The catch-up of one pipeline, whose ``rules`` take part in it.

    It counts only a leaf's sparse steps. A dense step moves all the rows together, so it leaves
    their stamps and the history alone.
    """

    is_clock = True

    def __init__(self, rules: Mapping[str, LeafRunner]) -> None:
        self.rules = rules
        self.first = next(iter(rules))
        self.moves = any(runner.when_idle in MOVES for runner in rules.values())

    @classmethod
    def for_stages(cls, stages: Mapping[str, Stage]) -> "Clock | None":
        rules: dict[str, LeafRunner] = {}
        moves_late = any(stage.moves_late for stage in stages.values())
        for name, stage in stages.items():
            has_a_part = stage.when_idle in HAS_A_PART and (stage.catches_up or moves_late)
            if isinstance(stage, LeafRunner) and (
                has_a_part or (rules and stage.when_idle is Idle.SCALES)
            ):
                rules[name] = stage
        return cls(rules) if rules else None

    @property
    def value(self) -> None:
        return None

    @functools.cached_property
    def ledger(self) -> Ledger:
        variables, terms, factors = [WEIGHTS], [], []
        for key, runner in self.rules.items():
            rule, role = runner.rule, runner.when_idle
            if role in (Idle.FADES, Idle.COASTS):
                start = rule.idle_start()
                factors += [((key, name), float(value)) for name, value in start.items()]
                names = history.term_names(rule, list(start), rule.shared())
                terms += [(key, name) for name in names if role is Idle.COASTS]
            else:
                variables += [(key, name) for name in rule.slots()]
        return Ledger(tuple(variables), tuple(terms), tuple(factors))

    def unrecorded(self, key: str) -> list[str]:
        """A rule's hyperparameters of which a new value would apply to the missed steps too."""
        if self.rules[key].when_idle not in (Idle.FADES, Idle.COASTS):
            return []
        factors = [name for (owner, name), _ in self.ledger.factors if owner == key]
        terms = [name for owner, name in self.ledger.terms if owner == key]
        return history.read_at_the_end(self.rules[key].rule, factors, terms)

    def layout(self) -> Layout:
        stamp = Slot(0, dtype=jnp.int32, real=True, per_row=True, axes=_stamped_axes)
        return {
            LEAF_COUNTS: Entry(Role.LEAF_COUNT),
            LAST_FLUSH: Entry(Role.LEAF_COUNT),
            LAST_STEP: Entry(Role.STAMP, Codec(LAST_STEP, stamp), LEAF_COUNTS),
            HISTORY: Entry(Role.HISTORY),
        }

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        state, start = init_slots(codecs_of(self.layout()), flow), self.ledger.start()[:, None]
        histories = {
            leaf.path: jnp.tile(jnp.asarray(start, dtypes.real(leaf.dtype)), (1, _span(shape)))
            for leaf in flow
            if (shape := dtypes.shape_of(leaf.param)) and 0 not in shape
        }
        state[HISTORY] = flow.reference.rebuild(histories, unboxed=histories)
        return {**state, LAST_FLUSH: jnp.zeros_like(state[LEAF_COUNTS])}

    def check_stage_state(self, state: Any) -> None:
        if isinstance(state, Mapping) and IN_FORMAT_1 in state:
            raise ValueError(
                "this state's catch_up entry is in format 1. Convert it once, with "
                "params, state = gradtx.flush(tx, params, state)."
            )
        matching.check_keys(state, keys_of(self.layout()), repr(CLOCK))

    def store(self, flow: Flow, state: Any) -> SlotStore:
        return SlotStore(codecs_of(self.layout()), state, flow, CLOCK)

    def recorded(self, flow: Flow, before: Any, state: Any) -> dict[str, Any]:
        """The state with this step in the histories, once the flow has been through every stage."""
        if not (leaves := [leaf for leaf in flow.leaves.values() if leaf.passages is not None]):
            return state
        old, paths = Leaves(state[HISTORY]), counted_paths([Leaves(state[LAST_STEP])])
        counts = jnp.asarray(before[LEAF_COUNTS])[np.array([paths.index(x.path) for x in leaves])]
        new = recording.recorded(self.ledger, leaves, old, counts)
        for leaf in leaves:
            leaf.passages = None
        return {**state, HISTORY: old.rebuild({**old, **new})}
