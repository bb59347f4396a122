"""Running stages in order, with neighbouring rules joined in runs."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.idle import Idle
from gradtx.core.tree.clock import Clock
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.order import check_order
from gradtx.core.tree.run import Run, resolve_leaves
from gradtx.core.tree.runner import LeafRunner
from gradtx.core.tree.stage import Stage, Stages


class Pipeline(Stages):
    """A chain, cut into runs of rules. Wrappers and stages of the whole tree stand between them."""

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
        self._plan = list(self._planned(clock))

    def init(self, flow: Flow) -> Any:
        return self.pack({name: stage.init_stage(flow) for name, stage in self.owners.items()})

    def update(self, flow: Flow, state: Any) -> Any:
        """Changes the flow's updates in place, and returns the next state."""
        old = self.unpack(state)
        new: dict[str, Any] = {}
        for segment, own in self.segments(flow):
            if isinstance(segment, Run):
                new |= segment.update(own, old)
                continue
            if self.stages[segment].reads_gradients:
                resolve_leaves(own)
            new[segment] = self.stages[segment].update_stage(own, old[segment])
        return self.pack(new)

    def flush(self, flow: Flow, state: Any) -> Any:
        """Catches every row up, and takes no step."""
        old = self.unpack(state)
        new = dict(old)
        for segment in self._plan:
            if isinstance(segment, Run):
                new |= segment.flush(flow, old)
            else:
                new[segment] = self.stages[segment].flush_stage(flow, old[segment])
        return self.pack(new)

    def segments(self, flow: Flow) -> Iterator[tuple[Run | str, Flow]]:
        """Each run, or name of a stage, with the flow as it gets it: only the last may apply."""
        for segment in self._plan:
            hands_on = isinstance(segment, Run) or not self.stages[segment].reads_updates
            is_final = flow.is_final and hands_on and segment is self._plan[-1]
            yield segment, dataclasses.replace(flow, is_final=is_final)

    def _planned(self, clock: Clock | None) -> Iterator[Run | str]:
        def joins(item: tuple[str, Stage]) -> bool:
            return isinstance(item[1], LeafRunner) and not item[1].runs_alone

        def run(runners: Any) -> Run:
            parts = clock.rules if clock else {}
            catches_up = any(k in parts and x.when_idle is not Idle.SCALES for k, x in runners)
            return Run(dict(runners), clock if catches_up else None)

        for joined, items in itertools.groupby(self.stages.items(), joins):
            if joined:
                yield run(list(items))
            else:
                yield from (run([x]) if isinstance(x[1], LeafRunner) else x[0] for x in items)
