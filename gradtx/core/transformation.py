"""The ``(init, update)`` protocol, and the transforms that implement it as values."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax

from gradtx.core.catch_up.plan import Idle
from gradtx.core.flow import Flow
from gradtx.core.pipeline import Pipeline
from gradtx.core.value import Value
from gradtx.paths import PyTree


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
        return f"GradientTransformation(init={self.init!r}, update={self.update!r})"


class Transform(Value, GradientTransformation):
    """A transformation that is a frozen value, made of stages."""

    if TYPE_CHECKING:  # A subclass with no fields takes no arguments.

        def __init__(self) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pipeline()  # Refuses a bad order of stages now, and not at the first update.

    def stages(self) -> Sequence["Stage"]:
        raise NotImplementedError

    def pipeline(self) -> Pipeline:
        return Pipeline(self.stages())

    def init(self, params: PyTree) -> Any:
        """The state for these parameters. Its structure, shapes and dtypes never change."""
        return self.pipeline().init(Flow.of_params(params))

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
        # Dtypes are fixed on the way in and out, so rules may mix real and complex numbers freely.
        with jax.numpy_dtype_promotion("standard"):
            flow = Flow.of_grads(updates, params, extra_args)
            state = pipeline.update(flow, state)
            return flow.updates(), state


class Stage(Transform):
    """A transform with a state of its own, under its own name."""

    when_idle: ClassVar[Idle] = Idle.UNKNOWN
    keeps_bare_state: ClassVar[bool] = False
    """Whether, outside a chain, the state is the stage's own and not a dict around it."""

    @property
    def stage_name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def catches_up(self) -> bool:
        return getattr(self, "catch_up", False)

    def stages(self) -> Sequence["Stage"]:
        return (self,)

    def pipeline(self) -> Pipeline:
        return Pipeline(self.stages(), bare=self.keeps_bare_state)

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

    def inner_pipelines(self) -> Sequence[Pipeline]:
        """What a wrapper wraps."""
        return ()

    def inner_states(self, state: Any) -> Sequence[Any]:
        """The state of each inner pipeline."""
        return ()
