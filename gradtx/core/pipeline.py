"""A sequence of named stages, and its state."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradtx.core import matching, nested
from gradtx.core.catch_up.clock import CLOCK, Clock
from gradtx.core.catch_up.plan import check_order
from gradtx.core.flow import Flow
from gradtx.core.nested import Keys

if TYPE_CHECKING:
    from gradtx.core.transformation import Stage


class Pipeline:
    """Runs stages in order. Its state is ``{stage name: stage state}``.

    With ``bare`` there is one stage, and the state is that stage's own.
    """

    def __init__(self, stages: Sequence[Stage], *, bare: bool = False) -> None:
        self.bare = bare
        self.stages: dict[str, Stage] = {}
        for stage in stages:
            numbered = (f"{stage.stage_name}_{number}" for number in itertools.count(2))
            names = itertools.chain([stage.stage_name], numbered)
            self.stages[next(n for n in names if n not in self.stages and n != CLOCK)] = stage
        check_order(self.stages)
        for stage in itertools.islice(self.walk(), 1, None):
            if stage.comes_first:
                raise ValueError(
                    f"{stage.stage_name} must see the gradients before any other stage, but "
                    f"{next(iter(self.stages))} comes first. Wrap the whole optimizer in it."
                )
        self.clock = Clock.for_stages(self.stages)

    def init(self, flow: Flow) -> Any:
        state = {name: stage.init_stage(flow) for name, stage in self.stages.items()}
        if self.clock:
            state[CLOCK] = self.clock.init(flow)
        return self._pack(state)

    def update(self, flow: Flow, state: Any) -> Any:
        return self._run(flow, state, flush=False)

    def flush(self, flow: Flow, state: Any) -> Any:
        """Catches every row up, and takes no step."""
        return self._run(flow, state, flush=True)

    def walk(self) -> Iterator[Stage]:
        """Every stage, those inside wrappers included."""
        for stage in self.stages.values():
            yield stage
            for inner in stage.inners().values():
                yield from inner.pipeline().walk()

    def place(self, name: str) -> Keys:
        """Where a stage's state is within this pipeline's."""
        return () if self.bare else (name,)

    def walk_with_state(self, state: Any) -> Iterator[tuple[Stage, Any]]:
        states = self.unpack(state)
        for name, stage in self.stages.items():
            yield stage, states[name]
            for keys, inner in stage.inners().items():
                yield from inner.pipeline().walk_with_state(nested.get(states[name], keys))

    def is_state(self, candidate: Any) -> bool:
        """Whether something looks like this pipeline's state, to explain swapped arguments."""
        if self.bare:
            return next(iter(self.stages.values())).is_stage_state(candidate)
        return isinstance(candidate, Mapping) and set(candidate) == self._keys()

    def _run(self, flow: Flow, state: Any, *, flush: bool) -> Any:
        old = self.unpack(state)
        new = {}
        for name, stage in self.stages.items():
            if self.clock and name == self.clock.first:
                new[CLOCK] = self.clock.advance(flow, old, step=not flush)
            new[name] = (stage.flush_stage if flush else stage.update_stage)(flow, old[name])
        return self._pack(new)

    def _keys(self) -> set[str]:
        return {*self.stages, CLOCK} if self.clock else set(self.stages)

    def _pack(self, states: dict[str, Any]) -> Any:
        return next(iter(states.values())) if self.bare else dict(sorted(states.items()))

    def unpack(self, state: Any) -> Mapping[str, Any]:
        states = dict.fromkeys(self.stages, state) if self.bare else state
        matching.check_keys(states, self._keys(), "it")
        for name, stage in self.stages.items():
            stage.check_stage_state(states[name])
        return states
