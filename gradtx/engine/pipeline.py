"""Running a chain's stages in order, with adjacent rules joined into runs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from gradtx.base import dtypes
from gradtx.base.aliases import OptState
from gradtx.base.paths import Leaves, Path, quote
from gradtx.engine import freezing, matching, nested
from gradtx.engine.dense_cost import DenseCostWarning
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.layout import Layout, Role, with_role
from gradtx.engine.leaf_step import Goal
from gradtx.engine.nested import Keys
from gradtx.engine.order import check_comes_last, only_freezes
from gradtx.engine.rule_stage import RuleStage, joins_runs
from gradtx.engine.run import Run
from gradtx.engine.seam import Action, ClockStage
from gradtx.engine.stage import Stage
from gradtx.rule.idle import Idle
from gradtx.rule.slots import CLOCK


@dataclasses.dataclass(frozen=True)
class Part:
    """A stage, with the keys that lead to its state within the whole optimizer's state."""

    name: str
    keys: Keys
    stage: Stage

    @property
    def entries(self) -> Layout:
        return self.stage.layout()


def by_name(stages: Sequence[Stage]) -> dict[str, Stage]:
    """Gives each stage its key in the state. A repeated name gets a number."""
    named: dict[str, Stage] = {}
    numbers: dict[str, int] = {}
    for stage in stages:
        name = kind = stage.stage_name
        while name in named or name == CLOCK:
            numbers[kind] = numbers.get(kind, 1) + 1
            name = f"{kind}_{numbers[kind]}"
        named[name] = stage
    return named


class Pipeline:
    """A chain that is ready to execute. Its state is ``{stage name: stage state}``.

    It is cut into *segments*. A segment is a ``Run`` of adjacent rules, which share one pass over
    each leaf, or else the name of a wrapper or a whole-tree stage.

    Attributes:
        stages: The chain's stages, by name.
        bare: Whether there is one stage, and its state is not wrapped in that dict.
        clock: The chain's clock, if its rules catch up.
        why_dense: Why the chain takes dense steps although it has ``catch_up=True``, if it does.
        owners: Everything with an entry in the state: the clock, if any, and the stages.
        on_densified: Reports the tables that took a dense step, after a step of a whole optimizer.
            It gets the reason for each, and the gradients.
    """

    def __init__(
        self, stages: dict[str, Stage], bare: bool, clock: ClockStage | None, why_dense: str | None
    ) -> None:
        self.stages, self.bare, self.clock, self.why_dense = stages, bare, clock, why_dense
        self.owners = {CLOCK: clock, **stages} if clock else stages
        self.on_densified: Callable[[Mapping[Path, str], Leaves], None] = DenseCostWarning()
        self._every_stage = [x for stage in stages.values() for x in stage.with_inner_stages()]
        self._segments = list(self._cut_into_segments())

    def init(self, flow: Flow) -> OptState:
        return self.pack({name: stage.init_stage(flow) for name, stage in self.owners.items()})

    def update(self, whole: Flow, state: OptState) -> OptState:
        """Changes the flow's updates in place, and returns the next state."""
        flow, frozen = whole, list[Leaf]()
        if self.has("freezes"):
            flow, frozen = freezing.set_aside(whole, self.frozen_leaves(whole))
        states = dict(before := self.unpack(state))
        if any(dtypes.is_narrow(leaf.param) for leaf in flow) and self.has("keeps_master_copy"):
            check_comes_last(self.stages, lambda stage: stage.keeps_master_copy)
        if self.why_dense:
            flow.densify(self.why_dense)
        for segment in self._segments:
            hands_on = isinstance(segment, Run) or not self.stages[segment].reads_updates
            is_last = hands_on and segment is self._segments[-1]
            own = flow if is_last else dataclasses.replace(flow, goal=Goal.NEXT_STAGE)
            if flow.per_example and not self._takes_examples(segment):
                own.check_reduced()
            for name in segment.stages if isinstance(segment, Run) else [segment]:
                self._give_idle_rows_their_step(name, own)
            if isinstance(segment, Run):
                states |= segment.update(own, states)
            else:
                states[segment] = _updated_if_enabled(self.stages[segment], own, states[segment])
        if self.clock:
            states[CLOCK] = self.clock.recorded(flow, before[CLOCK], states[CLOCK])
        if frozen:
            freezing.put_back(whole, frozen)
        return self.pack(states)

    def visit_lagging_rows(self, flow: Flow, state: OptState, action: Action) -> OptState:
        """Calls ``action`` for each clock, inner chains first, and returns the new state."""
        states = dict(self.unpack(state))
        for name, stage in self.stages.items():
            states[name] = stage.visit_inner_lagging_rows(flow, states[name], action)
        if self.clock:
            action(lagging := self.clock.lagging(flow, states))
            states |= lagging.next_states()
        return self.pack(states)

    def walk(self) -> Iterator[Stage]:
        """Yields every stage of the chain, including those inside wrappers."""
        return iter(self._every_stage)

    def has(self, flag: str) -> bool:
        """Returns whether any stage, inside wrappers too, sets this flag of ``Stage``."""
        return any(getattr(stage, flag) for stage in self._every_stage)

    def frozen_leaves(self, flow: Flow) -> set[Path]:
        """Returns the leaves that any stage freezes, wherever it stands in the chain."""
        found = (stage.frozen_by(flow) for stage in self.stages.values())
        return set().union(*found) if self.has("freezes") else set()

    def in_order(self, flow: Flow) -> Iterator[tuple[Stage, Flow]]:
        """Yields every stage with the leaves that reach it. A wrapper comes before its insides."""
        for stage in self.stages.values():
            yield stage, flow
            for keys, own in stage.inner_flows(flow).items():
                yield from stage.inners()[keys].in_order(own)

    def walk_with_state(self, state: OptState) -> Iterator[tuple[Stage, OptState]]:
        states = self.unpack(state)
        for name, stage in self.stages.items():
            yield stage, states[name]
            for keys, inner in stage.inners().items():
                yield from inner.walk_with_state(nested.get(states[name], keys))

    def parts(self, at: Keys = ()) -> Iterator[Part]:
        """Yields every owner of a state. Each wrapper comes before the stages inside it."""
        for name, stage in self.owners.items():
            keys = (*at, *self.keys_of(name))
            yield Part(name, keys, stage)
            for inner_keys, inner in stage.inners().items():
                yield from inner.parts((*keys, *inner_keys))

    def keys_of(self, name: str) -> Keys:
        """Returns the keys that lead to a stage's state within the chain's state."""
        return () if self.bare else (name,)

    def is_state(self, candidate: object) -> bool:
        """Returns whether ``candidate`` looks like this chain's state, to detect swaps."""
        if self.bare:
            return next(iter(self.stages.values())).is_stage_state(candidate)
        return isinstance(candidate, Mapping) and set(candidate) == set(self.owners)

    def unpack(self, state: OptState) -> Mapping[str, OptState]:
        """Checks the state, and returns each owner's part of it by name."""
        states = dict.fromkeys(self.stages, state) if self.bare else state
        matching.check_keys(states, self.owners, "it")
        for name, stage in self.owners.items():
            stage.check_stage_state(states[name])
        return states

    def pack(self, states: Mapping[str, OptState]) -> OptState:
        return next(iter(states.values())) if self.bare else dict(sorted(states.items()))

    def _give_idle_rows_their_step(self, name: str, flow: Flow) -> None:
        """Makes a stage's sparse updates dense, unless it may skip the rows that they leave out.

        The stages before it rest, so those rows still have an update of zero.
        """
        stage = self.stages[name]
        if stage.rests or stage.hands_idle_rows_on or stage.when_idle is Idle._WAKES:
            return
        if stage.inners():
            stage.seen_by(flow).densify(stage.why_dense)
        elif flow.is_lazy or stage.is_lazy:
            _check_not_densified(stage, flow)
        elif any(leaf.is_sparse for leaf in flow):
            own, reason = stage.acts_on(flow), stage.why_dense
            if self.clock and name in self.clock.rules:
                own = own.only(own.leaves.keys() - self.clock.acts_on(own).leaves.keys())
                reason = self.clock.why_dense
            own.densify(reason)

    def _takes_examples(self, segment: Run | str) -> bool:
        """Returns whether the segment, or a stage inside it, accepts per-example gradients."""
        if isinstance(segment, Run):
            return all(map(only_freezes, segment.stages.values()))
        stage = self.stages[segment]
        inside = stage.inners().values()
        hands_on = stage.hands_examples_on and any(x.has("takes_examples") for x in inside)
        return stage.takes_examples or hands_on or only_freezes(stage)

    def _cut_into_segments(self) -> Iterator[Run | str]:
        # A run treats idle rows in one way. So it also ends where a lazy stage is followed by one
        # that is not, and where the rules that catch up follow one that does not.
        first = next(iter(self.clock.rules)) if self.clock else None
        run: dict[str, RuleStage] = {}
        is_active = is_lazy = was_alone = False
        for name, stage in self.stages.items():
            is_alone = not joins_runs(stage) or stage.runs_alone
            wakes_rows = not (stage.rests or stage.is_lazy)
            starts_anew = (name == first and is_active) or (wakes_rows and is_lazy)
            if run and (is_alone or was_alone or starts_anew):
                yield Run(run, self.clock if first in run else None)
                run, is_active, is_lazy = {}, False, False
            was_alone = is_alone
            if not joins_runs(stage):
                yield name
                continue
            run[name] = stage
            if not stage.rests:
                is_active, is_lazy = True, is_lazy or stage.is_lazy
        if run:
            yield Run(run, self.clock if first in run else None)


def _updated_if_enabled(stage: Stage, flow: Flow, state: OptState) -> OptState:
    """Runs a stage. In a step that no leaf takes, its counts and statistics stay as they were."""
    if stage.reads_gradients:
        flow.resolve()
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
