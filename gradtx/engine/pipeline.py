"""Running a chain's stages in order, with adjacent rules joined into runs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import dtypes
from gradtx.base.aliases import OptState
from gradtx.base.paths import Leaves, Path, quote
from gradtx.catch_up.clock import TOO_SMALL, Clock
from gradtx.catch_up.lagging_rows import Action, LaggingRows
from gradtx.catch_up.rows import CLOCK
from gradtx.engine import nested
from gradtx.engine.dense_cost import DenseCostWarning
from gradtx.engine.flow import Flow
from gradtx.engine.freezing import without_frozen_leaves
from gradtx.engine.layout import Role, with_role
from gradtx.engine.order import check_comes_last, check_order, only_freezes, why_inexact
from gradtx.engine.rule_stage import LeafRunner
from gradtx.engine.run import Run, resolve_leaves
from gradtx.engine.stage import Stage, Stages
from gradtx.rule.idle import Idle


class Pipeline(Stages):
    """A chain that is ready to execute.

    It is cut into *segments*. A segment is a ``Run`` of adjacent rules, which share one pass over
    each leaf, or else the name of a wrapper or a whole-tree stage.

    Attributes:
        why_inexact: Why the chain takes dense steps although it has ``catch_up=True``, if it does.
        on_densified: Reports the tables that took a dense step, after each step of a whole
            optimizer. It gets the reason for each, and the gradients.
    """

    def __init__(self, stages: Sequence[Stage], *, bare: bool = False) -> None:
        super().__init__(stages, bare=bare)
        check_order(self.stages)
        self.why_inexact = why_inexact(self.stages)
        for stage in itertools.islice(self.walk(), 1, None):
            if stage.comes_first:
                raise ValueError(
                    f"{stage.stage_name} must see the gradients before any other stage, but "
                    f"{next(iter(self.stages))} comes first. Wrap the whole optimizer in it."
                )
        if clock := Clock.for_stages(self.stages):
            self.owners = {CLOCK: clock, **self.stages}
        self._clock, self._plan = clock, list(self._plan_segments(clock))
        self.on_densified: Callable[[Mapping[Path, str], Leaves], None] = DenseCostWarning()

    def init(self, flow: Flow) -> OptState:
        return self.pack({name: stage.init_stage(flow) for name, stage in self.owners.items()})

    def update(self, flow: Flow, state: OptState) -> OptState:
        """Changes the flow's updates in place, and returns the next state."""
        with without_frozen_leaves(self, flow) as trained:
            return self._update(trained, state)

    def _update(self, flow: Flow, state: OptState) -> OptState:
        states = dict(self.unpack(state))
        if any(dtypes.is_narrow(leaf.param) for leaf in flow):
            check_comes_last(self.stages, lambda stage: stage.keeps_master_copy)
        if self.why_inexact:
            flow.densify(self.why_inexact)
        for segment, own in self.segments(flow):
            if flow.per_example and not self._takes_examples(segment):
                own.check_reduced()
            for name in segment.runners if isinstance(segment, Run) else [segment]:
                self._give_idle_rows_their_step(name, own)
            if isinstance(segment, Run):
                states |= segment.update(own, states)
                continue
            stage = self.stages[segment]
            if stage.reads_gradients:
                resolve_leaves(own)
            states[segment] = _updated_if_enabled(stage, own, states[segment])
        if self._clock:
            states[CLOCK] = self._clock.recorded(flow, self.unpack(state)[CLOCK], states[CLOCK])
        return self.pack(states)

    def visit_lagging_rows(self, flow: Flow, state: OptState, action: Action) -> OptState:
        """Calls ``action`` for each clock, inner chains first, and returns the new state."""
        states = dict(self.unpack(state))
        for name, stage in self.stages.items():
            states[name] = stage.visit_inner_lagging_rows(flow, states[name], action)
        if self._clock:
            action(lagging := LaggingRows(self._clock, flow, states))
            states |= lagging.next_states()
        return self.pack(states)

    def segments(self, flow: Flow) -> Iterator[tuple[Run | str, Flow]]:
        """Yields each segment with its flow. Only the last may apply updates to the parameters."""
        for segment in self._plan:
            hands_on = isinstance(segment, Run) or not self.stages[segment].reads_updates
            is_final = flow.is_final and hands_on and segment is self._plan[-1]
            yield segment, dataclasses.replace(flow, is_final=is_final)

    @functools.cached_property
    def takes_examples(self) -> bool:
        return any(stage.takes_examples for stage in self.walk())

    @functools.cached_property
    def needs_state(self) -> bool:
        return self._clock is not None or any(stage.needs_state for stage in self.walk())

    def _give_idle_rows_their_step(self, name: str, flow: Flow) -> None:
        """Makes a stage's sparse updates dense, unless it may skip the rows that they leave out.

        The stages before it rest, so those rows still have an update of zero.
        """
        stage = self.stages[name]
        if stage.rests or stage.inners() or stage.when_idle is Idle._WAKES:
            return
        if flow.is_lazy or stage.is_lazy:
            _check_not_densified(stage, flow)
        elif any(leaf.is_sparse for leaf in flow):
            own, reason = stage.acts_on(flow), stage.why_dense
            if self._clock and name in self._clock.rules:
                own = own.only(own.leaves.keys() - self._clock.acts_on(own).leaves.keys())
                reason = TOO_SMALL
            own.densify(reason)

    def _takes_examples(self, segment: Run | str) -> bool:
        """Returns whether the segment, or a stage inside it, accepts per-example gradients."""
        if isinstance(segment, Run):
            return all(map(only_freezes, segment.runners.values()))
        stage = self.stages[segment]
        inside = (each for inner in stage.inners().values() for each in inner.walk())
        hands_on = stage.hands_examples_on and any(each.takes_examples for each in inside)
        return stage.takes_examples or hands_on or only_freezes(stage)

    def _plan_segments(self, clock: Clock | None) -> Iterator[Run | str]:
        def joins(item: tuple[str, Stage]) -> bool:
            return isinstance(item[1], LeafRunner) and not item[1].runs_alone

        def runs(runners: list[tuple[str, Any]]) -> Iterator[Run]:
            # A run treats idle rows in one way. So it ends where a lazy stage is followed by one
            # that is not, and where the rules that catch up follow one that does not.
            start, has_active, has_lazy = 0, False, False
            for at, (name, runner) in enumerate(runners):
                wakes_rows = not (runner.rests or runner.is_lazy)
                starts_clock = clock is not None and name == clock.first
                if (starts_clock and has_active) or (wakes_rows and has_lazy):
                    yield run_of(runners[start:at])
                    start, has_active, has_lazy = at, False, False
                if not runner.rests:
                    has_active, has_lazy = True, has_lazy or runner.is_lazy
            yield run_of(runners[start:])

        def run_of(runners: list[tuple[str, Any]]) -> Run:
            return Run(dict(runners), clock if clock and clock.first in dict(runners) else None)

        for joined, items in itertools.groupby(self.stages.items(), joins):
            for group in [list(items)] if joined else ([item] for item in items):
                yield from runs(group) if isinstance(group[0][1], LeafRunner) else [group[0][0]]


def _updated_if_enabled(stage: Stage, flow: Flow, state: OptState) -> OptState:
    """Runs a stage. In a step that no leaf takes, its counts and statistics stay as they were."""
    before = flow.is_enabled
    new = stage.update_stage(stage.seen_by(flow), state)
    # A wrapper that keeps track of the weights follows the steps of the optimizer inside it.
    if (enabled := flow.is_enabled if stage.comes_last else before) is None:
        return new
    own = [(key,) for key in with_role(stage.layout(), Role.COUNT, Role.SHARED)]
    for keys in [()] if stage.is_foreign else own:
        pair = nested.get(new, keys), nested.get(state, keys)
        new = nested.put(new, keys, jax.tree.map(functools.partial(jnp.where, enabled), *pair))
    return new


def _check_not_densified(stage: Stage, flow: Flow) -> None:
    """Raises an error if a lazy stage can no longer tell which rows the gradient had."""
    for path in flow.densified.keys() & stage.acts_on(flow).leaves.keys() if flow.densified else ():
        raise TypeError(
            f"{stage.user_facing_name} cannot be lazy for {quote(path)}, whose gradient is already "
            f"dense: {flow.densified[path]}.\n  Put lazy around the whole optimizer."
        )
