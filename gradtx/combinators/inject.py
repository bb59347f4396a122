"""``inject_hyperparams``: optax's way to keep hyperparameters in the optimizer state."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, OptState, Schedule, TransformationLike
from gradtx.base.jax_internals import Tracer
from gradtx.base.selectors import FrozenMap
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_member
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Entry, Layout, Role
from gradtx.engine.seam import Action
from gradtx.engine.stage import Stage
from gradtx.rule import fields
from gradtx.rule.fields import checked
from gradtx.rule.idle import Idle
from gradtx.rule.secret import Secret
from gradtx.rule.slots import COUNT, incremented
from gradtx.rule.value import Value, arguments_of, is_default, shown

OptimizerFactory = TypeAliasType("OptimizerFactory", Callable[..., TransformationLike])
"""A function or class that builds a transformation from keyword arguments."""

ArgumentNames = TypeAliasType("ArgumentNames", str | Iterable[str])
"""The name of one argument, or several names."""

InjectedFactory = TypeAliasType("InjectedFactory", Callable[..., "Injected"])
"""A function that builds a transformation whose hyperparameters are in its state."""


class InjectHyperparamsState(NamedTuple):
    """The state of ``inject_hyperparams``, with optax's field names.

    Attributes:
        count: The number of updates so far, which is the step at which schedules are read next.
        hyperparams: Each hyperparameter by name. Assign to an entry to change it. The entry of a
            schedule holds the value that the last update used, and assigning to it has no effect.
        hyperparams_states: For each schedule, whether ``set_hyperparams`` has replaced it by a
            number. In optax this field holds the schedules' own states.
        inner_state: The state of the wrapped optimizer.
    """

    count: Array  # type: ignore[assignment]
    hyperparams: dict[str, Any]
    hyperparams_states: dict[str, Array]
    inner_state: OptState


def inject_hyperparams(
    inner_factory: OptimizerFactory,
    static_args: ArgumentNames = (),
    hyperparam_dtype: DType | None = None,
) -> InjectedFactory:
    """Makes an optimizer keep its numeric arguments in its state, as ``state.hyperparams``.

    Use it to log or change hyperparameters without recompiling, or to give a schedule to an
    argument that otherwise takes only a number. ``gradtx.hyperparams`` and
    ``gradtx.set_hyperparams`` read and change hyperparameters with no wrapper.

    Assign to an entry of ``state.hyperparams`` to change it. The entry of a schedule holds the
    value that the last update used, and assigning to it has no effect. Unlike optax, this function
    refuses a schedule that has a state of its own.

    Sparse gradients: the step is as sparse as that of the optimizer. Rows cannot catch up under a
    schedule for an argument that catch-up cannot follow, such as Adam's ``eps``.

    Args:
        inner_factory: A function or class that builds the optimizer, such as ``gradtx.adamw``.
        static_args: The names of arguments to keep out of the state and pass as they are. gradtx's
            own optimizers need none. For other functions, name the integers that are sizes and the
            functions that are not schedules.
        hyperparam_dtype: The dtype of the floats in ``state.hyperparams``. By default float32, or
            float64 for float64 parameters.

    Returns:
        A function that takes the arguments of ``inner_factory``, and returns a transformation whose
        state is an ``InjectHyperparamsState``.

    Raises:
        ValueError: If ``static_args`` names an argument that ``inner_factory`` does not have.

    Examples:
        Lower the learning rate between two steps.

        >>> import gradtx
        >>> tx = gradtx.inject_hyperparams(gradtx.sgd)(learning_rate=1.0)
        >>> first, state = tx.update(2.0, tx.init(0.0))
        >>> state.hyperparams["learning_rate"] = 0.25
        >>> second, state = tx.update(2.0, state)
        >>> print(first, second)
        -2.0 -0.5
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
        return Injected(inner_factory, by_name(bound), static, hyperparam_dtype)

    return build


def by_name(call: inspect.BoundArguments) -> dict[str, Any]:
    """Returns every argument of a call, with the defaults, and with any ``**kwargs`` spread out."""
    call.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, value in call.arguments.items():
        spread = call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        arguments.update(value if spread else {name: value})
    return arguments


class Injected(Wrapper):
    """The transformation that ``inject_hyperparams(inner_factory, ...)(**arguments)`` returns."""

    inner_factory: OptimizerFactory = checked(fields.as_function, is_class=True)
    arguments: Mapping[str, Any]
    static_args: tuple[str, ...] = checked(lambda names, what: tuple(names), default=())
    hyperparam_dtype: DType | None = checked(fields.as_float_dtype, default=None)

    _keeps_bare_state = hands_idle_rows_on = True
    state_type = InjectHyperparamsState
    inner_state_keys = ("inner_state",)
    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = False

    def __post_init__(self) -> None:
        for name, value in self.arguments.items():
            if name not in self.static_args and _is_stateful_schedule(value):
                raise TypeError(
                    f"inject_hyperparams: {name} is a schedule with a state, which only optax's "
                    "own inject_hyperparams runs. Use that function: it takes gradtx's optimizers "
                    "too."
                )
        object.__setattr__(self, "arguments", FrozenMap(self._plain_arguments(), ordered=False))
        super().__post_init__()
        self._check_no_secret_argument()
        if self.hyperparam_dtype is not None:  # In bfloat16, b2=0.999 rounds to 1.
            fixed = {k: x for k, x in self.hyperparameters().items() if isinstance(x, float)}
            try:
                self._build_inner(
                    {**self._schedule_values(np.int32(0)), **self._as_arrays(fixed, None)}
                )
            except ValueError as error:
                raise ValueError(
                    f"{error} That is after rounding: widen hyperparam_dtype."
                ) from None

    def __repr__(self) -> str:
        name = shown(self.inner_factory)
        dtype = self.hyperparam_dtype
        options = f", {self.static_args!r}" * bool(self.static_args)
        options += "" if dtype is None else f", hyperparam_dtype={np.dtype(dtype).name!r}"
        given = ", ".join(f"{key}={shown(x)}" for key, x in self.non_default_arguments().items())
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
            return self._build_inner(self._schedule_values(jnp.zeros((), jnp.int32)))

    def non_default_arguments(self) -> dict[str, Any]:
        """Returns the arguments to print and save. For a gradtx class, defaults are left out."""
        if not self.factory_declares_fields:
            return dict(self.arguments)
        kept = (
            x.name
            for x in arguments_of(self.inner_factory)
            if not is_default(x, self.arguments[x.name])
        )
        return {name: self.arguments[name] for name in kept}

    def hyperparameters(self) -> dict[str, Any]:
        """Returns the arguments that are kept in the state: the numbers and the schedules."""
        names = set(self.arguments) - set(self.static_args)
        if self.factory_declares_fields:
            names &= self._numeric_fields()
        given = ((name, x) for name, x in self.arguments.items() if name in names)
        return {name: x for name, x in given if callable(x) or dtypes.is_kind(x, jnp.number)}

    def schedules(self) -> dict[str, Schedule]:
        return {name: x for name, x in self.hyperparameters().items() if callable(x)}

    @property
    def scheduled(self) -> Collection[str]:
        return self.schedules().keys()

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, arguments={**self.arguments, **values})

    def with_inners(self, change: Callable[[Transform], Transform]) -> Stage:
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(Injected)}
        return _Changed(**own, change=change)

    def scheduled_inner(self, look: Callable[[Transform], None]) -> None:
        """Calls ``look`` on the wrapped optimizer, in which whatever a schedule sets is traced."""
        values = self._as_arrays(self._schedule_values(np.int32(0)), None)
        jax.eval_shape(lambda values: look(self._build_inner(values)), values)

    def layout(self) -> Layout:
        settings = dict.fromkeys(("hyperparams", "hyperparams_states"), Entry(Role.SETTING))
        return {COUNT: Entry(Role.COUNT), **settings}

    def check_stage_state(self, state: OptState) -> None:
        super().check_stage_state(state)
        if set(state.hyperparams) != set(self.hyperparameters()):
            raise ValueError(
                f"inject_hyperparams: state.hyperparams has {sorted(state.hyperparams)}, but the "
                f"optimizer's are {sorted(self.hyperparameters())}. Assign only to those."
            )

    def init_stage(self, flow: Flow) -> InjectHyperparamsState:
        count = jnp.zeros((), jnp.int32)
        values = self._as_arrays(
            {**self.hyperparameters(), **self._schedule_values(count)}, flow.real_dtype
        )
        # For each schedule, whether set_hyperparams has replaced it.
        replaced = {name: jnp.zeros((), bool) for name in sorted(self.schedules())}
        return InjectHyperparamsState(count, values, replaced, super().init_stage(flow))

    def update_stage(self, flow: Flow, state: InjectHyperparamsState) -> InjectHyperparamsState:
        values = self._current_values(flow, state)
        inner_state = pipeline_of(self._build_inner(values)).update(flow, state.inner_state)
        return state._replace(
            count=incremented(state.count), hyperparams=values, inner_state=inner_state
        )

    def visit_inner_lagging_rows(
        self, flow: Flow, state: OptState, action: Action
    ) -> InjectHyperparamsState:
        pipeline = pipeline_of(self._build_inner(self._current_values(flow, state)))
        return state._replace(
            inner_state=pipeline.visit_lagging_rows(flow, state.inner_state, action)
        )

    def next_values(self, state: InjectHyperparamsState) -> dict[str, Array]:
        """Returns the hyperparameters that the next update will use."""
        values = dict(state.hyperparams)
        for name, value in self._schedule_values(jnp.asarray(state.count)).items():
            values[name] = jnp.where(state.hyperparams_states[name], values[name], value)
        return values

    def _check_no_secret_argument(self) -> None:
        """Refuses a user's factory that takes a private key, which would be printed and stored."""
        secrets = [] if self.factory_declares_fields else _secrets(self.wrapped)
        for name, value in self.arguments.items() if secrets else ():
            if dtypes.is_kind(value, jax.dtypes.prng_key):
                other = jax.random.fold_in(value, 1)
            elif dtypes.is_kind(value, jnp.integer) and not isinstance(value, bool):
                other = value + 1
            else:
                continue
            try:
                changed = self._build_inner({**self._schedule_values(np.int32(0)), name: other})
            except ValueError:  # It is out of range, as no key is.
                continue
            if _secrets(changed) != secrets:
                raise ValueError(
                    f"inject_hyperparams: {name} decides the key of a private optimizer, and would "
                    "be printed and saved. Let the factory close over the key instead."
                )

    def _current_values(self, flow: Flow, state: InjectHyperparamsState) -> dict[str, Array]:
        for name, value in state.hyperparams.items():
            if not dtypes.is_kind(value, jnp.number):
                fields.as_number(value, f"inject_hyperparams: state.hyperparams[{name!r}]")
        # Cast back to the dtype that init chose, whatever the user has assigned since.
        like = state.hyperparams.values() if flow.params is None else flow.params.values()
        dtype = dtypes.real(
            dtypes.wide(*(dtypes.dtype_of(x) for x in like if dtypes.is_trainable(x)))
        )
        return self._as_arrays(self.next_values(state), dtype)

    def _schedule_values(self, count: ArrayLike) -> dict[str, ArrayLike]:
        return {name: schedule(count) for name, schedule in self.schedules().items()}

    def _as_arrays(self, values: Mapping[str, ArrayLike], dtype: DType | None) -> dict[str, Array]:
        def as_array(name: str, value: ArrayLike) -> Array:
            is_integer = all(dtypes.is_kind(x, jnp.integer) for x in (value, self.arguments[name]))
            floats = dtype if self.hyperparam_dtype is None else self.hyperparam_dtype
            if dtypes.is_kind(self.arguments[name], jnp.uint32):  # The raw data of a PRNG key.
                return jnp.array(value, jnp.uint32)
            return jnp.array(value, jnp.int32 if is_integer else floats)

        return {name: as_array(name, value) for name, value in sorted(values.items())}

    def _build_inner(self, values: Mapping[str, Any]) -> Transform:
        inner = self.inner_factory(**{**self.arguments, **values})
        return as_member(inner, "inject_hyperparams: the result of inner_factory")

    @property
    def factory_declares_fields(self) -> bool:
        """Whether the factory is a gradtx class, which declares which of its fields are numeric."""
        return isinstance(self.inner_factory, type) and issubclass(self.inner_factory, Value)

    def _numeric_fields(self) -> set[str]:
        return {x.name for x in arguments_of(self.inner_factory) if x.metadata.get("numeric")}

    def _plain_arguments(self) -> dict[str, Any]:
        if not self.factory_declares_fields:
            return {name: _as_python_number(x) for name, x in self.arguments.items()}
        # This wrapper allows a schedule for any hyperparameter, so check its value at step 0.
        numeric = self._numeric_fields()
        schedules = {k: x for k, x in self.arguments.items() if k in numeric and callable(x)}
        with jax.ensure_compile_time_eval():
            first = {name: x(jnp.zeros((), jnp.int32)) for name, x in schedules.items()}
            inner = self.inner_factory(**{**self.arguments, **first})
        return {x.name: getattr(inner, x.name) for x in arguments_of(inner)} | schedules


class _Changed(Injected):
    """Runs ``change(tx)`` in place of each optimizer ``tx`` that the factory builds."""

    change: Callable[[Transform], Transform] = checked(fields.as_function, default=lambda tx: tx)

    def _build_inner(self, values: Mapping[str, Any]) -> Transform:
        return self.change(super()._build_inner(values))


def _secrets(tx: Transform) -> list[Secret]:
    stages = pipeline_of(tx).walk()
    return [x for stage in stages for x in vars(stage.value).values() if isinstance(x, Secret)]


def _as_python_number(argument: Any) -> Any:
    """Converts a scalar array to a Python number, which can be compared and saved."""
    is_array = isinstance(argument, np.generic | np.ndarray | jax.Array)
    if not is_array or argument.shape or isinstance(argument, Tracer):
        return argument
    return argument if dtypes.is_kind(argument, jax.dtypes.prng_key) else argument.item()


def _is_stateful_schedule(argument: object) -> bool:
    return callable(argument) and hasattr(argument, "init") and hasattr(argument, "update")
