"""A stage, and stages in sequence with their places in the state."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.idle import Idle
from gradtx.core.tree import matching, nested
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Layout
from gradtx.core.tree.nested import Keys
from gradtx.paths import Path


class Stage:
    """One step of a chain, with a state of its own under its own name."""

    is_foreign: ClassVar[bool] = False
    is_clock: ClassVar[bool] = False
    comes_first: ClassVar[bool] = False
    """Whether it must see the gradients before any other stage does."""
    comes_last: ClassVar[bool] = False
    """Whether its state would be wrong if a later stage changed the update."""
    keeps_slow_weights: ClassVar[bool] = False
    hands_examples_on: ClassVar[bool] = True
    """Whether what it wraps may get per-example gradients."""
    reads_gradients: ClassVar[bool] = True
    """If not, it hands the leaves to what it wraps as they are, and they need not be resolved."""
    reads_updates: ClassVar[bool] = True
    """If not, the updates of what it wraps are its own, and a kernel in there may apply them."""
    lets_the_rest_pass: ClassVar[bool] = False
    """Whether the leaves that it does not hand to what it wraps go on as they came."""

    @property
    def value(self) -> Any:
        """The frozen value whose fields configure it."""
        return self

    @property
    def stage_name(self) -> str:
        return snake_case(type(self).__name__)

    @property
    def user_facing_name(self) -> str:
        """What the user called it: the optimizer that it is a stage of, or else itself."""
        return type(self.value).__name__

    @property
    def when_idle(self) -> Idle:
        return Idle.UNKNOWN

    @property
    def catches_up(self) -> bool:
        """Whether it has ``catch_up=True``."""
        return False

    @property
    def stays_frozen(self) -> bool:
        """Whether it has that option, and it is off."""
        return False

    @property
    def moves_late(self) -> bool:
        """Whether the other stages must catch up too. For an average of weights they need not."""
        return self.catches_up and self.when_idle is not Idle._WATCHES

    @property
    def reads_loss(self) -> bool:
        """Whether ``train_step`` should pass it the loss, as ``value``."""
        return False

    @property
    def reads_objective(self) -> bool:
        """Whether ``train_step`` should pass it ``grad``, ``value_fn`` and ``grad_fn`` too."""
        return False

    @property
    def needs_state(self) -> bool:
        """If not, a step depends on no earlier one, except through what it wraps."""
        return True

    @property
    def takes_examples(self) -> bool:
        """Whether its gradients may have leading axes, such as one for the example."""
        return False

    @property
    def freezes(self) -> bool:
        """Whether it zeroes some updates, which ``frozen_by`` then names."""
        return False

    @property
    def clips_jointly(self) -> bool:
        """Whether one leaf's gradient changes how far it clips the others."""
        return False

    @property
    def applies_a_rate(self) -> bool:
        """Whether it turns a direction into an optimizer's step."""
        return False

    @property
    def may_set_the_step(self) -> bool:
        """Whether it could do so without our knowing."""
        return False

    def frozen_by(self, flow: Flow) -> set[Path]:
        return set(self.acts_on(flow).leaves)

    def layout(self) -> Layout:
        return {}

    def acts_on(self, flow: Flow) -> Flow:
        return flow

    def init_stage(self, flow: Flow) -> Any:
        raise NotImplementedError

    def update_stage(self, flow: Flow, state: Any) -> Any:
        """Changes the flow's updates in place, and returns the next state."""
        raise NotImplementedError

    def with_inner_arrears(self, flow: Flow, state: Any, action: Callable[[Any], None]) -> Any:
        """For a wrapper: its state after ``Pipeline.with_arrears`` of what it wraps."""
        return state

    def check_stage_state(self, state: Any) -> None:
        """Raises an error for a state that ``init_stage`` did not make."""

    def is_stage_state(self, candidate: Any) -> bool:
        """For a stage that keeps a bare state: whether this is one."""
        return False

    def inners(self) -> Mapping[Keys, "Stages"]:
        """What a wrapper wraps, by the place of its state within the wrapper's."""
        return {}

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        """The leaves that each wrapped transformation updates."""
        return {}


def snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()


@dataclasses.dataclass(frozen=True)
class Part:
    """A stage, and where in the whole state its own is."""

    name: str
    keys: Keys
    stage: Stage

    @property
    def entries(self) -> Layout:
        return self.stage.layout()


class Stages:
    """Stages in order. Their state is ``{stage name: stage state}``.

    With ``bare`` there is one stage, and the state is that stage's own.

    Attributes:
        stages: Those of the chain, by name.
        owners: All that have an entry in the state: those, after the clock if there is one.
    """

    def __init__(self, stages: Sequence[Stage], *, bare: bool) -> None:
        self.bare = bare
        self.stages: dict[str, Stage] = {}
        for stage in stages:
            numbered = (f"{stage.stage_name}_{number}" for number in itertools.count(2))
            names = itertools.chain([stage.stage_name], numbered)
            self.stages[next(n for n in names if n not in self.stages and n != CLOCK)] = stage
        self.owners = dict(self.stages)

    def walk(self) -> Iterator[Stage]:
        """Every stage of the chain, those inside wrappers included."""
        for stage in self.stages.values():
            yield stage
            for inner in stage.inners().values():
                yield from inner.walk()

    def walk_with_state(self, state: Any) -> Iterator[tuple[Stage, Any]]:
        states = self.unpack(state)
        for name, stage in self.stages.items():
            yield stage, states[name]
            for keys, inner in stage.inners().items():
                yield from inner.walk_with_state(nested.get(states[name], keys))

    def parts(self, at: Keys = ()) -> Iterator[Part]:
        """Every owner of a state. Each wrapper comes before what it wraps."""
        for name, stage in self.owners.items():
            keys = (*at, *self.keys_of(name))
            yield Part(name, keys, stage)
            for inner_keys, inner in stage.inners().items():
                yield from inner.parts((*keys, *inner_keys))

    def keys_of(self, name: str) -> Keys:
        """Where a stage's state is within the state of all."""
        return () if self.bare else (name,)

    def is_state(self, candidate: Any) -> bool:
        """Whether something looks like their state, to explain swapped arguments."""
        if self.bare:
            return next(iter(self.stages.values())).is_stage_state(candidate)
        return isinstance(candidate, Mapping) and set(candidate) == set(self.owners)

    def unpack(self, state: Any) -> Mapping[str, Any]:
        """Each owner's state, checked."""
        states = dict.fromkeys(self.stages, state) if self.bare else state
        matching.check_keys(states, self.owners, "it")
        for name, stage in self.owners.items():
            stage.check_stage_state(states[name])
        return states

    def pack(self, states: Mapping[str, Any]) -> Any:
        return next(iter(states.values())) if self.bare else dict(sorted(states.items()))
