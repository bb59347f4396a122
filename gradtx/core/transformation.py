"""The ``(init, update)`` protocol, and the transforms that implement it as values."""

import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import jax

from gradtx.aliases import OptState, Params, PyTree, Updates
from gradtx.core.spec.value import CACHES, Value
from gradtx.core.tree import placement, slow_weights
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.freezing import warn_of_traps
from gradtx.core.tree.pipeline import Pipeline
from gradtx.core.tree.stage import Stage
from gradtx.paths import Path

# optax's names for trees, for annotations.
ArrayTree: TypeAlias = PyTree
MaskOrFn: TypeAlias = PyTree
TransformInitFn: TypeAlias = Callable[[Params], OptState]
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
TransformUpdateExtraArgsFn: TypeAlias = Callable[..., tuple[Updates, OptState]]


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
    _fields: ClassVar[tuple[str, str]] = "init", "update"

    def __init__(self, init: Callable[..., Any], update: Callable[..., tuple[Any, Any]]) -> None:
        if not (callable(init) and callable(update)):
            raise TypeError(
                f"GradientTransformation takes two functions, got {init!r} and {update!r}."
            )
        object.__setattr__(self, "init", init)
        object.__setattr__(self, "update", update)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def __getitem__(self, index: int) -> Callable[..., Any]:
        return (self.init, self.update)[index]

    def _replace(self, **functions: Callable[..., Any]) -> "GradientTransformation":
        """A plain pair with another ``init`` or ``update``, as for optax's NamedTuple."""
        takes_keywords = isinstance(self, GradientTransformationExtraArgs)
        kind = GradientTransformationExtraArgs if takes_keywords else GradientTransformation
        return kind(**{**self._asdict(), **functions})

    def _asdict(self) -> dict[str, Callable[..., Any]]:
        return dict(zip(self._fields, self, strict=True))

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


def init_empty_state(params: Params) -> EmptyState:
    """The ``init`` of a pair of your own that needs no state."""
    return EmptyState()


class _bound_once:
    """A method that is the same object at each access, which is how ``jit`` finds its cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, tx: "Transform | None", owner: type) -> Any:
        if tx is None:
            return self.function
        return tx._methods.setdefault(self.function, types.MethodType(self.function, tx))


class Transform(Value, GradientTransformationExtraArgs):
    """A transformation that is a frozen value, made of stages.

    ``Rule`` derives from it, so all but ``init`` and ``update`` keeps out of its users' way.
    """

    _keeps_bare_state: ClassVar[bool] = False
    """Whether it is one stage whose state, outside a chain, has no dict around it."""

    if TYPE_CHECKING:  # A subclass with no fields takes no arguments.

        def __init__(self) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        pipeline_of(self)  # Refuses a bad order of stages now, and not at the first update.

    def _stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self._stages(), bare=self._keeps_bare_state)

    @functools.cached_property
    def _methods(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in CACHES}

    def init(self, params: PyTree) -> Any:
        """The state for these parameters, sharded as they are. Its form never changes."""
        if slow_weights.come_with(self._pipeline, params):
            return slow_weights.without(self._pipeline, self.init(params.fast))
        return placement.placed_init(self._pipeline, params)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        """Turns gradients into updates for ``apply_updates``, and returns the next state too."""
        check_not_swapped(self, state, updates, params, "update(grads, state, params)")
        return updated(self, updates, state, params, extra_args)

    if not TYPE_CHECKING:
        init, update = _bound_once(init), _bound_once(update)


def updated(
    tx: Transform,
    grads: PyTree,
    state: Any,
    params: PyTree,
    extra_args: dict[str, Any],
    current: Collection[Path] = (),
) -> tuple[PyTree, Any]:
    """``tx.update``, where the leaves in ``current`` are known to have no row that lags."""
    pipeline = tx._pipeline
    if slow_weights.come_with(pipeline, params):
        inner = functools.partial(updated, tx, extra_args=extra_args)
        return slow_weights.updated(inner, pipeline, grads, state, params)

    def step(grads: PyTree, state: Any, params: PyTree, extra_args: Any) -> tuple[PyTree, Any]:
        flow = Flow.of_grads(grads, params, extra_args, per_example=pipeline.takes_examples)
        state = run(pipeline, dataclasses.replace(flow, is_final=True, current=current), state)
        return flow.updates(), state

    # Dtypes are fixed on the way in and out, so rules may mix real and complex numbers freely.
    with jax.numpy_dtype_promotion("standard"):
        return placement.placed_update(step, grads, state, params, extra_args)


def run(pipeline: Pipeline, flow: Flow, state: Any) -> Any:
    """A whole optimizer's step. As in optax, one that needs no state takes any empty one."""
    warn_of_traps(pipeline, flow)
    if not pipeline.needs_state and not jax.tree.leaves(state):
        pipeline.update(flow, pipeline.init(flow))
    else:
        state = pipeline.update(flow, state)
    flow.check_reduced()
    return state


def pipeline_of(tx: Transform) -> Pipeline:
    return tx._pipeline


def stages_of(tx: Transform) -> list[Stage]:
    return list(tx._pipeline.stages.values())


def check_not_swapped(tx: Transform, state: Any, grads: PyTree, params: PyTree, call: str) -> None:
    if not tx._pipeline.is_state(state):
        for name, argument in ("gradients", grads), ("parameters", params):
            if tx._pipeline.is_state(argument):
                raise TypeError(f"the {name} and the state are swapped. Call {call}.")
