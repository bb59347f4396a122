"""The ``(init, update)`` protocol, and the transforms that implement it as values."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import jax

from gradtx.core import placement
from gradtx.core.catch_up.plan import Idle
from gradtx.core.flow import Flow
from gradtx.core.nested import Keys
from gradtx.core.pipeline import Pipeline
from gradtx.core.slots import Slots
from gradtx.core.value import Value
from gradtx.paths import PyTree

# optax's names for trees, for annotations.
Params: TypeAlias = PyTree
Updates: TypeAlias = PyTree
OptState: TypeAlias = PyTree


class GradientTransformation:
    """A pair of pure functions. Every gradtx optimizer is one, and unpacks as ``init, update``.

    Args:
        init: ``init(params) -> state``.
        update: ``update(updates, state, params=None) -> (updates, state)``.

    >>> halve = GradientTransformation(
    ...     lambda params: (), lambda updates, state, params=None: (updates / 2, state)
    ... )
    >>> halve.update(3.0, halve.init(0.0))
    (1.5, ())
    """

    init: Callable[..., Any]
    update: Callable[..., tuple[Any, Any]]

    def __init__(self, init: Callable[..., Any], update: Callable[..., tuple[Any, Any]]) -> None:
        if not (callable(init) and callable(update)):
            raise TypeError(
                f"GradientTransformation takes two functions, got {init!r} and {update!r}."
            )
        vars(self).update(init=init, update=update)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def __getitem__(self, index: int) -> Callable[..., Any]:
        return (self.init, self.update)[index]

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(init={self.init!r}, update={self.update!r})"


class GradientTransformationExtraArgs(GradientTransformation):
    """A pair whose ``update`` also takes keyword arguments, and ignores those it does not need.

    Chains and wrappers pass them on to such pairs. Every built-in transformation is one.
    """


class EmptyState(NamedTuple):
    """The state of a pair of your own that needs none."""


class Transform(Value, GradientTransformationExtraArgs):
    """A transformation that is a frozen value, made of stages."""

    keeps_bare_state: ClassVar[bool] = False
    """Whether it is one stage whose state, outside a chain, has no dict around it."""

    if TYPE_CHECKING:  # A subclass with no fields takes no arguments.

        def __init__(self) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pipeline()  # Refuses a bad order of stages now, and not at the first update.

    def stages(self) -> Sequence["Stage"]:
        raise NotImplementedError

    def pipeline(self) -> Pipeline:
        if "_pipeline" not in vars(self):
            vars(self)["_pipeline"] = Pipeline(self.stages(), bare=self.keeps_bare_state)
        return vars(self)["_pipeline"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pipeline"}

    def with_values(self, **values: Any) -> Self:
        """A copy with other hyperparameters, which are checked."""
        return dataclasses.replace(self, **values)

    def init(self, params: PyTree) -> Any:
        """The state for these parameters, sharded as they are. Its form never changes."""
        return placement.placed_init(self, params)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        """Turns gradients into updates for ``apply_updates``, and returns the next state too."""
        pipeline = self.pipeline()
        if not pipeline.is_state(state):
            for name, argument in (("gradients", updates), ("parameters", params)):
                if pipeline.is_state(argument):
                    raise TypeError(
                        f"the {name} and the state are swapped. Call update(grads, state, params)."
                    )

        def step(grads: PyTree, state: Any, params: PyTree, extra_args: Any) -> tuple[PyTree, Any]:
            flow = Flow.of_grads(grads, params, extra_args)
            state = pipeline.update(flow, state)
            return flow.updates(), state

        # Dtypes are fixed on the way in and out, so rules may mix real and complex numbers freely.
        with jax.numpy_dtype_promotion("standard"):
            return placement.placed_update(step, updates, state, params, extra_args)


class Stage(Transform):
    """A transform with a state of its own, under its own name."""

    when_idle: ClassVar[Idle] = Idle.UNKNOWN
    is_foreign: ClassVar[bool] = False
    comes_first: ClassVar[bool] = False
    """Whether it must see the gradients before any other stage does."""
    reads_loss: ClassVar[bool] = False
    """Whether ``train_step`` should pass it the loss, as ``value``."""

    @property
    def typed_name(self) -> str:
        """What the user called it: the optimizer that it is a stage of, or else itself."""
        return vars(self).get("_recipe", type(self).__name__)

    @property
    def typed_fields(self) -> Mapping[str, str]:
        """For a stage of an optimizer, the optimizer's argument that each field comes from."""
        return vars(self).get("_sources", {})

    @property
    def stage_name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def catches_up(self) -> bool:
        return getattr(self, "catch_up", False)

    def stages(self) -> Sequence["Stage"]:
        return (self,)

    def slots(self) -> Slots:
        """The arrays to keep for each parameter, by name."""
        return {}

    def acts_on(self, flow: Flow) -> Flow:
        return flow

    def init_stage(self, flow: Flow) -> Any:
        raise NotImplementedError

    def update_stage(self, flow: Flow, state: Any) -> Any:
        """Changes the flow's updates in place, and returns the next state."""
        raise NotImplementedError

    def flush_stage(self, flow: Flow, state: Any) -> Any:
        return state

    def check_stage_state(self, state: Any) -> None:
        """Raises an error for a state that ``init_stage`` did not make."""

    def is_stage_state(self, candidate: Any) -> bool:
        """For a stage that keeps a bare state: whether this is one."""
        return False

    def inners(self) -> Mapping[Keys, Transform]:
        """What a wrapper wraps, by the place of its state within the wrapper's."""
        return {}

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        """The leaves that each of those gets."""
        return {}
