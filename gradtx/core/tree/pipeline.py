"""Running a chain's stages in order, with adjacent rules joined into runs."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gradtx.aliases import OptState
from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.idle import INERT
from gradtx.core.tree.clock import Clock
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.lagging_rows import Action, LaggingRows
from gradtx.core.tree.order import check_order
from gradtx.core.tree.run import Run, resolve_leaves
from gradtx.core.tree.runner import LeafRunner
from gradtx.core.tree.stage import Stage, Stages


class Pipeline(Stages):
    """A chain that is ready to execute.

    It is cut into *segments*. A segment is a ``Run`` of adjacent rules, which share one pass over
    each leaf, or else the name of a wrapper or a whole-tree stage.
    """

    def __init__(self, stages: Sequence[Stage], *, bare: bool = False) -> None:
        super().__init__(stages, bare=bare)
        check_order(self.stages)
        for stage in itertools.islice(self.walk(), 1, None):
            if stage.comes_first:
                raise ValueError(
                    f"{stage.stage_name} must see the gradients before any other stage, but "
                    f"{next(iter(self.stages))} comes first. Wrap the whole optimizer in it."
                )
        if clock := Clock.for_stages(self.stages):
            self.owners = {CLOCK: clock, **self.stages}
        self._clock, self._plan = clock, list(self._plan_segments(clock))

    def init(self, flow: Flow) -> OptState:
        return self.pack({name: stage.init_stage(flow) for name, stage in self.owners.items()})

    def update(self, flow: Flow, state: OptState) -> OptState:
        """Changes the flow's updates in place, and returns the next state."""
        states = dict(self.unpack(state))
        for segment, own in self.segments(flow):
            if flow.per_example and not self._takes_examples(segment):
                own.check_reduced()
            if isinstance(segment, Run):
                states |= segment.update(own, states)
                continue
            if self.stages[segment].reads_gradients:
                resolve_leaves(own)
            states[segment] = self.stages[segment].update_stage(own, states[segment])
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

    def _takes_examples(self, segment: Run | str) -> bool:
        """Returns whether the segment, or a stage inside it, may reduce per-example gradients."""
        if isinstance(segment, Run):
            return False
        stage = self.stages[segment]
        inside = (each for inner in stage.inners().values() for each in inner.walk())
        hands_on = stage.hands_examples_on and any(each.takes_examples for each in inside)
        return stage.takes_examples or hands_on

    def _plan_segments(self, clock: Clock | None) -> Iterator[Run | str]:
        def joins(item: tuple[str, Stage]) -> bool:
            return isinstance(item[1], LeafRunner) and not item[1].runs_alone

        def runs(runners: list[tuple[str, Any]]) -> Iterator[Run]:
            names = [name for name, _ in runners]
            at = names.index(clock.first) if clock and clock.first in names else None
            # An optimizer without catch_up must not see the overdue rows that are added for a later
            # params_ema, so the run is split there.
            if at and any(runner.when_idle not in INERT for _, runner in runners[:at]):
                yield Run(dict(runners[:at]))
                runners = runners[at:]
            yield Run(dict(runners), None if at is None else clock)

        for joined, items in itertools.groupby(self.stages.items(), joins):
            for group in [list(items)] if joined else ([item] for item in items):
                yield from runs(group) if isinstance(group[0][1], LeafRunner) else [group[0][0]]
