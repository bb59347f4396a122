"""Hyperparameters that live in the state, as optax offers them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.aliases import DType
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_transform
from gradtx.core.spec import fields
from gradtx.core.spec.fields import checked
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import COUNT, incremented
from gradtx.core.spec.value import Value, arguments_of, is_default, shown
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.arrears import Action
from gradtx.core.tree.clock import Clock
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Entry, Layout, Role
from gradtx.selectors import FrozenMap


class InjectHyperparamsState(NamedTuple):
    """The state of ``inject_hyperparams``, with optax's field names."""

    count: Array  # type: ignore[assignment]
    hyperparams: dict[str, Any]
    hyperparams_states: dict[str, Any]
    inner_state: Any


def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., "Injected"]:
    """Wraps a function that builds an optimizer, so that its numbers are in ``state.hyperparams``.

    They can be read and assigned there. A schedule's entry holds the value of the last update, and
    assigning it has no effect. ``gradtx.set_hyperparams`` does as much with no wrapper.

    Args:
        inner_factory: Such as ``gradtx.adamw``.
        static_args: The names of arguments to pass as they are. gradtx's own optimizers need none.
            For other functions, name the integers that are sizes and the functions that are not
            schedules.
        hyperparam_dtype: How floats are kept. By default float32, or wider if the parameters are.

    >>> import gradtx
    >>> tx = inject_hyperparams(gradtx.sgd)(learning_rate=1.0)
    >>> state = tx.init(0.0)
    >>> state.hyperparams["learning_rate"] = 0.25
    >>> print(tx.update(2.0, state)[0])
    -0.5
    """
    fields.as_function(inner_factory, "inject_hyperparams: inner_factory")
    signature = inspect.signature(inner_factory)
    static = tuple(sorted({static_args} if isinstance(static_args, str) else set(static_args)))
    if unknown := [name for name in static if name not in signature.parameters]:
        raise ValueError(
            f"inject_hyperparams: static_args names {unknown}, but the arguments are "
            f"{list(signature.parameters)}."
        )

    @functools.wraps(inner_factory, updated=())
    def build(*args: Any, **kwargs: Any) -> Injected:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            spread = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            arguments.update(value if spread else {name: value})
        return Injected(inner_factory, arguments, static, hyperparam_dtype)

    return build


class Injected(Wrapper):
    """What ``inject_hyperparams(inner_factory, ...)(**arguments)`` returns."""

    inner_factory: Callable[..., Any] = checked(fields.as_function, is_class=True)
    arguments: Mapping[str, Any]
    static_args: tuple[str, ...] = checked(lambda names, what: tuple(names), default=())
    hyperparam_dtype: DType | None = checked(fields.as_float_dtype, default=None)

    _keeps_bare_state = True
    state_type = InjectHyperparamsState
    inner_at = ("inner_state",)
    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = False

    def __post_init__(self) -> None:
        for name, value in self.arguments.items():
            if name not in self.static_args and _is_stateful_schedule(value):
                raise TypeError(
                    f"inject_hyperparams: {name} is a schedule with a state, which only optax's "
                    "own inject_hyperparams runs. That takes gradtx's optimizers too."
                )
        object.__setattr__(self, "arguments", FrozenMap(self._plain_arguments(), ordered=False))
        super().__post_init__()
        for part in self.pipeline.parts() if self.schedules() else ():
            if isinstance(clock := part.stage, Clock):
                names = {name for key in clock.rules for name in clock.unrecorded(key)}
                for name in sorted(names & self.schedules().keys()):
                    raise ValueError(
                        f"inject_hyperparams: rows cannot catch up under a schedule for {name}. "
                        "Give it a number, or put densify() first and do without catch_up."
                    )
        if self.hyperparam_dtype is not None:  # In bfloat16, b2=0.999 is 1.
            fixed = {k: x for k, x in self.hyperparameters().items() if isinstance(x, float)}
            try:
                self._built({**self._scheduled(np.int32(0)), **self._stored(fixed, None)})
            except ValueError as error:
                raise ValueError(
                    f"{error} That is after rounding: widen hyperparam_dtype."
                ) from None

    def __repr__(self) -> str:
        name = shown(self.inner_factory)
        dtype = self.hyperparam_dtype
        options = f", {self.static_args!r}" * bool(self.static_args)
        options += "" if dtype is None else f", hyperparam_dtype={dtype.name!r}"
        given = ", ".join(f"{key}={shown(x)}" for key, x in self.typed_arguments().items())
        return f"inject_hyperparams({name}{options})({given})"

    @property
    def stage_name(self) -> str:
        return "inject_hyperparams"

    @property
    def user_facing_name(self) -> str:
        return self.stage_name

    @functools.cached_property
    def wrapped(self) -> Transform:
        with jax.ensure_compile_time_eval():
            return self._built(self._scheduled(jnp.zeros((), jnp.int32)))

    def typed_arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        if not self.is_declared:
            return dict(self.arguments)
        kept = (
            x.name
            for x in arguments_of(self.inner_factory)
            if not is_default(x, self.arguments[x.name])
        )
        return {name: self.arguments[name] for name in kept}

    def hyperparameters(self) -> dict[str, Any]:
        """The arguments that are in the state."""
        names = set(self.arguments) - set(self.static_args)
        if self.is_declared:
            names &= self._numeric_fields()
        given = ((name, x) for name, x in self.arguments.items() if name in names)
        return {name: x for name, x in given if callable(x) or dtypes.is_kind(x, jnp.number)}

    def schedules(self) -> dict[str, Any]:
        return {name: x for name, x in self.hyperparameters().items() if callable(x)}

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, arguments={**self.arguments, **values})

    def layout(self) -> Layout:
        settings = dict.fromkeys(("hyperparams", "hyperparams_states"), Entry(Role.SETTING))
        return {COUNT: Entry(Role.COUNT), **settings}

    def check_stage_state(self, state: Any) -> None:
        super().check_stage_state(state)
        if set(state.hyperparams) != set(self.hyperparameters()):
            raise ValueError(
                f"inject_hyperparams: state.hyperparams has {sorted(state.hyperparams)}, but the "
                f"optimizer's are {sorted(self.hyperparameters())}. Assign only to those."
            )

    def init_stage(self, flow: Flow) -> InjectHyperparamsState:
        count = jnp.zeros((), jnp.int32)
        values = self._stored({**self.hyperparameters(), **self._scheduled(count)}, flow.real_dtype)
        # For each schedule, whether set_hyperparams has replaced it.
        replaced = {name: jnp.zeros((), bool) for name in sorted(self.schedules())}
        return InjectHyperparamsState(count, values, replaced, super().init_stage(flow))

    def update_stage(self, flow: Flow, state: InjectHyperparamsState) -> InjectHyperparamsState:
        values = self._in_force(flow, state)
        inner_state = pipeline_of(self._built(values)).update(flow, state.inner_state)
        return state._replace(
            count=incremented(state.count), hyperparams=values, inner_state=inner_state
        )

    def with_inner_arrears(self, flow: Flow, state: Any, action: Action) -> InjectHyperparamsState:
        pipeline = pipeline_of(self._built(self._in_force(flow, state)))
        return state._replace(inner_state=pipeline.with_arrears(flow, state.inner_state, action))

    def next_values(self, state: InjectHyperparamsState) -> dict[str, Any]:
        values = dict(state.hyperparams)
        for name, value in self._scheduled(jnp.asarray(state.count)).items():
            values[name] = jnp.where(state.hyperparams_states[name], values[name], value)
        return values

    def _in_force(self, flow: Flow, state: InjectHyperparamsState) -> dict[str, Array]:
        for name, value in state.hyperparams.items():
            if not dtypes.is_kind(value, jnp.number):
                fields.as_number(value, f"inject_hyperparams: state.hyperparams[{name!r}]")
        # The dtype that init chose, whatever has been assigned since.
        like = state.hyperparams.values() if flow.params is None else flow.params.values()
        dtype = dtypes.real(
            dtypes.wide(*(dtypes.dtype_of(x) for x in like if dtypes.is_trainable(x)))
        )
        return self._stored(self.next_values(state), dtype)

    def _scheduled(self, count: Any) -> dict[str, Any]:
        return {name: schedule(count) for name, schedule in self.schedules().items()}

    def _stored(self, values: Mapping[str, Any], dtype: Any) -> dict[str, Array]:
        def kept(name: str, value: Any) -> Array:
            whole = all(dtypes.is_kind(x, jnp.integer) for x in (value, self.arguments[name]))
            floats = dtype if self.hyperparam_dtype is None else self.hyperparam_dtype
            if dtypes.is_kind(self.arguments[name], jnp.uint32):  # The words of a PRNG key.
                return jnp.array(value, jnp.uint32)
            return jnp.array(value, jnp.int32 if whole else floats)

        return {name: kept(name, value) for name, value in sorted(values.items())}

    def _built(self, values: Mapping[str, Any]) -> Transform:
        inner = self.inner_factory(**{**self.arguments, **values})
        return as_transform(inner, "inject_hyperparams: the result of inner_factory")

    @property
    def is_declared(self) -> bool:
        """Whether the factory is a class that says which of its fields are numbers."""
        return isinstance(self.inner_factory, type) and issubclass(self.inner_factory, Value)

    def _numeric_fields(self) -> set[str]:
        return {x.name for x in arguments_of(self.inner_factory) if x.metadata.get("numeric")}

    def _plain_arguments(self) -> dict[str, Any]:
        if not self.is_declared:
            return {name: _plain(x) for name, x in self.arguments.items()}
        # Here any hyperparameter may follow a schedule, so each is checked at its first value.
        numeric = self._numeric_fields()
        schedules = {k: x for k, x in self.arguments.items() if k in numeric and callable(x)}
        with jax.ensure_compile_time_eval():
            first = {name: x(jnp.zeros((), jnp.int32)) for name, x in schedules.items()}
            inner = self.inner_factory(**{**self.arguments, **first})
        return {x.name: getattr(inner, x.name) for x in arguments_of(inner)} | schedules


def _plain(argument: Any) -> Any:
    """A Python number in place of an array of one, so that it can be compared and saved."""
    is_array = isinstance(argument, np.generic | np.ndarray | jax.Array)
    if not is_array or argument.shape or isinstance(argument, jax.core.Tracer):
        return argument
    return argument if dtypes.is_kind(argument, jax.dtypes.prng_key) else argument.item()


def _is_stateful_schedule(argument: Any) -> bool:
    return callable(argument) and hasattr(argument, "init") and hasattr(argument, "update")
