"""The ``(init, update)`` protocol, and ``Transform``, the base of gradtx's transformations."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, PyTree, Updates
from gradtx.catch_up.clock import Clock
from gradtx.catch_up.order import check_closed_form, why_inexact
from gradtx.core.compiled import Compiled, shared_by_equals
from gradtx.core.seeds import dithered
from gradtx.core.step import update_function
from gradtx.engine import placement, slow_weights
from gradtx.engine.order import check_order
from gradtx.engine.pipeline import Pipeline, by_name
from gradtx.engine.stage import Stage
from gradtx.rule.value import CACHES, Value

T = TypeVar("T")

# optax's names for these types, so that annotations written for optax keep working.
ArrayTree: TypeAlias = PyTree
MaskOrFn: TypeAlias = PyTree
TransformInitFn: TypeAlias = Callable[[Params], OptState]
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
TransformUpdateExtraArgsFn: TypeAlias = Callable[..., tuple[Updates, OptState]]


class GradientTransformation:
    """A pair of pure functions, ``init`` and ``update``, as in optax.

    Every gradtx optimizer and stage is an instance, and unpacks as ``init, update = tx``. Build one
    directly to use your own functions in ``chain`` or a wrapper. There they get only dense
    gradients: to keep a step sparse, write a ``Rule``.

    Args:
        init: A function ``init(params) -> state``.
        update: A function ``update(updates, state, params=None) -> (updates, state)``.

    Examples:
        Gradient descent whose learning rate halves at every step.

        >>> import jax, gradtx
        >>> def update(grads, rate, params=None):
        ...     return jax.tree.map(lambda g: -rate * g, grads), rate / 2
        >>> tx = gradtx.GradientTransformation(lambda params: 0.5, update)
        >>> tx.update({"w": 3.0}, tx.init({"w": 0.0}))
        ({'w': -1.5}, 0.25)
    """

    init: Callable[..., OptState]
    update: TransformUpdateFn
    _fields: ClassVar[tuple[str, str]] = "init", "update"

    def __init__(self, init: TransformInitFn, update: TransformUpdateFn) -> None:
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

    def _replace(self, **functions: Callable[..., Any]) -> GradientTransformation:
        """Returns a plain pair with another ``init`` or ``update``, as optax's NamedTuple does."""
        takes_keywords = isinstance(self, GradientTransformationExtraArgs)
        kind = GradientTransformationExtraArgs if takes_keywords else GradientTransformation
        return kind(**{**self._asdict(), **functions})

    def _asdict(self) -> dict[str, Callable[..., Any]]:
        return dict(zip(self._fields, self, strict=True))

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GradientTransformation):
            return False
        return type(other) is type(self) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(init={self.init!r}, update={self.update!r})"


class GradientTransformationExtraArgs(GradientTransformation):
    """A ``GradientTransformation`` whose ``update`` also takes keyword arguments.

    Chains and wrappers pass their keyword arguments, such as the loss as ``value``, to every stage
    of this class. So ``update`` must ignore the ones that it does not need. Every built-in
    transformation is an instance.

    Args:
        init: A function ``init(params) -> state``.
        update: A function
            ``update(updates, state, params=None, **extra_args) -> (updates, state)``.

    Examples:
        Divide the gradient by the loss, which the chain passes on.

        >>> import jax, gradtx
        >>> def update(grads, state, params=None, *, value, **ignored):
        ...     return jax.tree.map(lambda g: g / value, grads), state
        >>> by_loss = gradtx.GradientTransformationExtraArgs(gradtx.init_empty_state, update)
        >>> tx = gradtx.chain(by_loss, gradtx.scale(-1.0))
        >>> print(tx.update(3.0, tx.init(0.0), value=2.0)[0])
        -1.5
    """


class EmptyState(NamedTuple):
    """The state of a ``GradientTransformation`` of your own that keeps nothing between steps."""


def init_empty_state(params: Params) -> EmptyState:
    """Returns ``EmptyState()``. Use it as the ``init`` of a transformation that needs no state.

    Args:
        params: The parameters, which are ignored.

    Examples:
        >>> import gradtx
        >>> def negate(updates, state, params=None):
        ...     return -updates, state
        >>> tx = gradtx.GradientTransformation(gradtx.init_empty_state, negate)
        >>> tx.update(2.0, tx.init(0.0))
        (-2.0, EmptyState())
    """
    return EmptyState()


class _bound_once:
    """A method that is the same object at each access, so ``jit(tx.update)`` stays cached."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__doc__ = function, function.__doc__

    def __get__(self, tx: Transform | None, owner: type) -> Callable[..., Any]:
        if tx is None:
            return self.function
        return tx._methods.setdefault(self.function, types.MethodType(self.function, tx))


class Transform(Value, GradientTransformationExtraArgs):
    """A transformation that is a frozen dataclass, and runs as a sequence of stages.

    Users' rules inherit from it and choose their own field names, so every member except ``init``
    and ``update`` starts with an underscore.
    """

    _keeps_bare_state: ClassVar[bool] = False
    """Whether it is a single stage whose state, outside a chain, is not wrapped in a dict."""

    if TYPE_CHECKING:  # A subclass with no fields takes no arguments.

        def __init__(self) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        pipeline_of(self)  # Refuses a bad order of stages now, and not at the first update.

    def _stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        stages = by_name(self._stages())
        check_order(stages)
        check_closed_form(stages)
        return Pipeline(
            stages, self._keeps_bare_state, Clock.for_stages(stages), why_inexact(stages)
        )

    @functools.cached_property
    def _methods(self) -> dict[Callable[..., Any], types.MethodType]:
        return {}

    @functools.cached_property
    def _compiled(self) -> Compiled:
        return shared_by_equals(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in CACHES}

    def init(self, params: Params) -> OptState:
        """Returns the initial optimizer state for these parameters.

        The state is a pytree of arrays. No step changes its structure, shapes or dtypes, so it can
        be donated, carried through ``lax.scan`` and checkpointed. If the parameters are sharded,
        the state is sharded to match.

        Args:
            params: A pytree of parameters. Integers, booleans and PRNG keys are not trained, and
                get no optimizer state.

        Returns:
            The state to pass to ``update``. For most transformations it is a dict with an entry for
            each stage.

        Examples:
            >>> import jax.numpy as jnp, gradtx
            >>> state = gradtx.adam(0.1).init({"w": jnp.ones(3)})
            >>> print(state["scale_by_adam"]["mu"]["w"])
            [0. 0. 0.]
        """
        if slow_weights.are_in_params(self._pipeline, params):
            return slow_weights.drop_from_state(self._pipeline, self.init(params.fast))
        return placement.sharded_init(self._pipeline, params)

    def update(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, OptState]:
        """Turns gradients into updates, and returns them with the next state.

        Add the updates to the parameters with ``apply_updates``, or do both in one call with
        ``apply_gradients``. No argument is modified.

        Args:
            updates: The gradients, in the structure of the parameters. Each leaf is an array,
                ``SparseRows``, or ``None`` to skip that parameter.
            state: The state from ``init`` or from the previous ``update``.
            params: The current parameters. Stages that read the weights, such as weight decay, need
                them. If given, the gradients' shapes are checked against them.
            extra_args: Keyword arguments for the stages that need them, such as the loss as
                ``value``. Other stages ignore them.

        Returns:
            ``(updates, state)``. The updates have the structure of the gradients. A ``SparseRows``
            gradient gives the dense gradient's update. That is ``SparseRows`` too if the optimizer
            leaves other rows alone, as plain SGD and Adagrad do, or is ``lazy``, or catches up.

        Raises:
            ValueError: If the gradients, the parameters and the state do not match, or a stage
                needs ``params`` and did not get them.
            TypeError: If arguments are swapped.

        Examples:
            >>> import jax.numpy as jnp, gradtx
            >>> tx, params = gradtx.sgd(0.5), {"w": jnp.ones(2)}
            >>> grads = {"w": jnp.array([1.0, -2.0])}
            >>> updates, state = tx.update(grads, tx.init(params), params)
            >>> print(gradtx.apply_updates(params, updates)["w"])
            [0.5 2. ]
        """
        check_not_swapped(self, state, updates, params, "update(grads, state, params)")
        step = update_function(self._pipeline, (updates, state, params))
        new, next_state = step(updates, state, params, extra_args)
        if any(map(dtypes.is_narrow, jax.tree.leaves(updates if params is None else params))):
            new = dithered(self._pipeline, new, updates, state, params)
        return new, next_state

    if not TYPE_CHECKING:
        init, update = _bound_once(init), _bound_once(update)


class StageList(Transform):
    """A transformation made of stages that already exist."""

    stages: tuple[Stage, ...]
    bare: bool = False

    @property
    def _keeps_bare_state(self) -> bool:  # type: ignore[override]
        return self.bare

    def _stages(self) -> Sequence[Stage]:
        return self.stages


def pipeline_of(tx: Transform) -> Pipeline:
    return tx._pipeline


def catches_up(tx: Transform) -> bool:
    """Returns whether any chain of ``tx``, inside wrappers too, catches rows up."""
    return any(part.stage.is_clock for part in tx._pipeline.parts())


def cached_with(tx: Transform, function: Callable[..., T]) -> Callable[..., T]:
    """Returns ``function`` with a cache that is freed with the last optimizer equal to ``tx``."""
    return tx._compiled.cached(function)


def stages_of(tx: Transform) -> list[Stage]:
    return list(tx._pipeline.stages.values())


def check_not_swapped(
    tx: Transform, state: OptState, grads: Updates, params: Params, call: str
) -> None:
    """Raises an error if the state was passed in place of the gradients or the parameters."""
    if not tx._pipeline.is_state(state):
        for name, argument in ("gradients", grads), ("parameters", params):
            if tx._pipeline.is_state(argument):
                raise TypeError(f"the {name} and the state are swapped. Call {call}.")
