"""The part of the state that catch-up adds to a chain.

Each row has a *timestamp*: the leaf's count of sparse steps when the row was last updated. Each
leaf has a *history*: for each recent timestamp, the coefficients that bring a row with that
timestamp up to date.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.base import dtypes
from gradtx.base.aliases import OptState
from gradtx.base.paths import Leaves
from gradtx.catch_up import history, recording
from gradtx.catch_up.history import WEIGHTS, HistoryLayout
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.rows import HISTORY, LAST_FLUSH, LAST_STEP
from gradtx.engine import matching
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Entry, Layout, Role, codecs_of, keys_of
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.rule_stage import BoundRule, RuleStage, joins_runs
from gradtx.engine.seam import ClockStage
from gradtx.engine.stage import Stage
from gradtx.engine.store import SlotStore, counted_paths, init_slots
from gradtx.rule.idle import FINER_TERMS, NEEDS_CATCH_UP, Idle
from gradtx.rule.slots import CLOCK, LEAF_COUNTS, Shape, Slot, StageState
from gradtx.sparse.indexing import is_known_greater, tracked_depth
from gradtx.storage.codec import Codec

TOO_SMALL = "it is so small that a dense step costs no more"
"""Why a leaf has no timestamps under ``TrainState``."""

_MIN_SPAN, _MAX_SPAN = 2**8, 2**16
_MIN_ROWS, _MIN_SIZE = 1000, 8000


def _stamped_axes(shape: Shape) -> Shape:
    return tuple(range(len(shape)))[: tracked_depth(shape)]


def _span(shape: Shape) -> int:
    """Returns the number of steps that a leaf's history covers.

    Each step updates the whole history, and also a number of overdue rows that is inversely
    proportional to the history's length. The square root of the leaf's size balances the two costs.
    """
    size = math.prod(shape)
    if not isinstance(size, int):  # The symbolic sizes of jax.export.
        return _MAX_SPAN
    return min(max(1 << math.isqrt(size - 1).bit_length(), _MIN_SPAN), _MAX_SPAN)


def _is_large(shape: Shape) -> bool:
    rows = math.prod(shape[: len(_stamped_axes(shape))])
    return not (is_known_greater(_MIN_ROWS, rows) or is_known_greater(_MIN_SIZE, math.prod(shape)))


class Clock(ClockStage):
    """The stage that owns a chain's timestamps and histories.

    It counts only a leaf's sparse steps. A dense step moves all the rows together, so it leaves
    their timestamps and the history alone.

    Attributes:
        is_automatic: Whether ``TrainState`` has turned catch-up on. The clock then covers only the
            large leaves, and records the finer terms.
    """

    why_dense = TOO_SMALL

    def __init__(self, rules: Mapping[str, RuleStage]) -> None:
        self.rules = rules
        self.is_automatic = any(stage.catch_up for stage in rules.values())

    @classmethod
    def for_stages(cls, stages: Mapping[str, Stage]) -> "Clock | None":
        """Returns the clock that these stages need, or ``None`` if none of them catches up."""
        rules: dict[str, RuleStage] = {}
        requires_catch_up = any(stage.requires_catch_up for stage in stages.values())
        for name, stage in stages.items():
            takes_part = stage.when_idle in NEEDS_CATCH_UP and (
                stage.catches_up or requires_catch_up
            )
            if joins_runs(stage) and (takes_part or (rules and stage.when_idle is Idle.SCALES)):
                rules[name] = stage
        return cls(rules) if rules else None

    @property
    def value(self) -> None:
        return None

    @functools.cached_property
    def history_layout(self) -> HistoryLayout:
        """What each row of a history holds."""
        variables, terms, factors = [WEIGHTS], [], []
        for key, stage in self.rules.items():
            rule, role = stage.rule, stage.when_idle
            if role in (Idle.FADES, Idle.COASTS):
                start = rule.idle_start()
                factors += [((key, name), float(value)) for name, value in start.items()]
                names = history.term_names(rule, list(start), rule.shared())
                names = [x for x in names if self.is_automatic or x not in FINER_TERMS]
                terms += [(key, name) for name in names if role is Idle.COASTS]
            else:
                variables += [(key, name) for name in rule.slots()]
        return HistoryLayout(tuple(variables), tuple(terms), tuple(factors))

    def unrecorded(self, key: str) -> list[str]:
        """Returns the rule's hyperparameters whose past values the history does not record.

        A new value for one of them would wrongly apply to the steps that lagging rows missed.
        """
        if self.rules[key].when_idle not in (Idle.FADES, Idle.COASTS):
            return []
        factors = [name for (owner, name), _ in self.history_layout.factors if owner == key]
        terms = [name for owner, name in self.history_layout.terms if owner == key]
        return history.read_by_idle_end(self.rules[key].rule, factors, terms)

    def layout(self) -> Layout:
        stamp = Slot(0, dtype=jnp.int32, real=True, per_row=True, axes=_stamped_axes)
        return {
            LEAF_COUNTS: Entry(Role.LEAF_COUNT),
            LAST_FLUSH: Entry(Role.LEAF_COUNT),
            LAST_STEP: Entry(Role.STAMP, Codec(LAST_STEP, stamp), LEAF_COUNTS),
            HISTORY: Entry(Role.HISTORY),
        }

    def acts_on(self, flow: Flow) -> Flow:
        if not self.is_automatic:
            return flow
        return flow.part([k for k, x in flow.leaves.items() if _is_large(dtypes.shape_of(x.param))])

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        flow = self.acts_on(flow)
        state = init_slots(codecs_of(self.layout()), flow)
        start = self.history_layout.start()[:, None]
        histories = {
            leaf.path: jnp.tile(jnp.asarray(start, dtypes.real(leaf.dtype)), (1, _span(shape)))
            for leaf in flow
            if (shape := dtypes.shape_of(leaf.param)) and 0 not in shape
        }
        state[HISTORY] = flow.reference.rebuild(histories, unboxed=histories)
        return {**state, LAST_FLUSH: jnp.zeros_like(state[LEAF_COUNTS])}

    def check_stage_state(self, state: OptState) -> None:
        matching.check_keys(state, keys_of(self.layout()), repr(CLOCK))

    def lagging(
        self, flow: Flow, states: Mapping[str, StageState], stepping: Sequence[BoundRule] = ()
    ) -> LaggingRows:
        store = SlotStore(codecs_of(self.layout()), states[CLOCK], self.acts_on(flow), CLOCK)
        return LaggingRows(self.rules, self.history_layout, store, flow, states, stepping)

    def recorded(self, flow: Flow, before: StageState, state: StageState) -> StageState:
        if not (leaves := [leaf for leaf in flow.leaves.values() if leaf.records is not None]):
            return state
        old, paths = Leaves(state[HISTORY]), counted_paths([Leaves(state[LAST_STEP])])
        counts = jnp.asarray(before[LEAF_COUNTS])[np.array([paths.index(x.path) for x in leaves])]
        new = recording.recorded(self.history_layout, leaves, old, counts)
        for leaf in leaves:
            leaf.records = None
        return {**state, HISTORY: old.rebuild({**old, **new})}


def clocks_of(pipeline: Pipeline) -> dict[Keys, Clock]:
    """Returns the clock of each chain that has one, by the keys of its state."""
    return {part.keys: part.stage for part in pipeline.parts() if isinstance(part.stage, Clock)}
