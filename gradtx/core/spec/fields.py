"""Declarations of a transform's fields. Each checks its value and makes it plain and hashable."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import dtypes
from gradtx.core.spec.frozen_array import FrozenArray
from gradtx.selectors import freeze_selector

Check: TypeAlias = Callable[[Any, str], Any]
"""Takes a value and the words for its place, and returns the value to keep."""

REQUIRED: Any = dataclasses.MISSING


def checked(check: Check, *, default: Any = REQUIRED, **metadata: Any) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, **metadata})


def check_of(field: dataclasses.Field[Any]) -> Check:
    implied = as_flag if isinstance(field.default, bool) else lambda value, what: value
    return field.metadata.get("check", implied)


def hyperparameter(
    default: Any = REQUIRED,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    schedule: bool = False,
    array: bool = False,
    optional: bool = False,
) -> Any:
    """Declares a numeric field of a ``Rule``, checked when the rule is built.

    Inside ``apply`` the field is a scalar array in the precision of the leaf. Traced values are
    accepted unchecked.

    Args:
        default: The value if none is given.
        at_least: The least value allowed, or ``above`` to exclude it.
        at_most: The greatest value allowed, or ``below`` to exclude it. Infinity is allowed only
            with ``at_most=math.inf``.
        schedule: Whether a function from the step count to a number is allowed too.
        array: Whether an array that broadcasts to each leaf is allowed too. With one, the rule runs
            on XLA and refuses ``SparseRows``.
        optional: Whether ``None`` is allowed too, as it is when it is the default.
    """
    bounds = _Bounds(
        low=next((x for x in (at_least, above) if x is not None), -math.inf),
        high=next((x for x in (at_most, below) if x is not None), math.inf),
        with_low=at_least is not None,
        with_high=at_most is not None,
    )

    def check(value: Any, what: str) -> Any:
        if value is None and (optional or default is None):
            return None
        if schedule and callable(value):
            if isinstance(value, type):
                raise TypeError(f"{what} is the class {value.__name__}. Call it to get a schedule.")
            for level in value.levels() if hasattr(value, "levels") else ():
                check(level, f"{what}, at every step of its schedule,")
            return value
        if array and dtypes.shape_of(value) and _is_real(value):
            if isinstance(value, jax.core.Tracer):
                return value
            frozen = np.asarray(FrozenArray(value))
            for number in (frozen.min(), frozen.max()) if frozen.size else ():
                check(number, f"{what}, in every element,")
            return FrozenArray(frozen)
        number = as_number(value, what, "a number or a schedule" if schedule else "a number")
        if isinstance(number, float) and number not in bounds:
            raise ValueError(f"{what} must be {bounds}, got {number}.")
        return number

    return checked(check, default=default, live=True, numeric=True)


def rate(*, default: Any = REQUIRED) -> Any:
    """A learning rate or a weight decay."""
    return hyperparameter(default, at_least=0, schedule=True, array=True)


def decay_rate(*, default: Any = REQUIRED) -> Any:
    """The decay of a running mean."""
    return hyperparameter(default, at_least=0, below=1)


def scheduled_decay(*, default: Any = REQUIRED) -> Any:
    """The decay of a running mean of the gradient, which one-cycle policies schedule."""
    return hyperparameter(default, at_least=0, below=1, schedule=True)


def momentum_rate(*, default: Any = REQUIRED, schedule: bool = False) -> Any:
    """The decay of a running sum."""
    return hyperparameter(default, at_least=0, at_most=1, schedule=schedule)


def non_negative(*, default: Any = REQUIRED) -> Any:
    return hyperparameter(default, at_least=0)


def limit(*, default: Any = REQUIRED) -> Any:
    """A bound to clip to, which infinity turns off."""
    return hyperparameter(default, at_least=0, at_most=math.inf)


def starting_value(*, default: Any = REQUIRED) -> Any:
    """What a slot starts from. Only ``init`` reads it, so the state has no override for it."""
    return checked(check_of(non_negative()), default=default, numeric=True)


def finite(*, default: Any = REQUIRED) -> Any:
    return hyperparameter(default)


def level(*, default: Any = REQUIRED) -> Any:
    """A value that a schedule takes, which must suit the hyperparameter that follows it."""
    return checked(check_of(finite(default=default)), default=default, level=True)


def steps(*, default: Any = REQUIRED, **bounds: Any) -> Any:
    """A number of steps. It need not be whole, since ``0.1 * total`` is a common one."""
    check = check_of(hyperparameter(**bounds))
    return checked(lambda value, what: _plain(check(value, what)), default=default)


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


def whole_number(*, at_least: int, default: Any = REQUIRED) -> Any:
    def check(value: Any, what: str) -> Any:
        return None if value is default is None else as_count(value, what, at_least=at_least)

    return checked(check, default=default)


def one_of(*choices: str, default: Any = REQUIRED) -> Any:
    def check(value: Any, what: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{what} must be one of {list(choices)}, got {value!r}.")
        return value

    return checked(check, default=default)


def slot_dtype(*, default: Any) -> Any:
    return checked(as_float_dtype, default=default)


def selector(*, default: Any = REQUIRED) -> Any:
    """The leaves that a rule acts on. It passes the others by."""

    def check(value: Any, what: str) -> Any:
        return None if value is None and default is not REQUIRED else freeze_selector(value, what)

    return checked(check, default=default, selects=True)


def _is_real(value: Any) -> bool:
    return dtypes.is_kind(value, jnp.floating) or dtypes.is_kind(value, jnp.integer)


def as_number(value: Any, what: str, expected: str = "a number") -> Any:
    """A Python float, or the value itself if it is traced."""
    if isinstance(value, bool) or not (_is_real(value) or isinstance(value, numbers.Real)):
        is_quoted = isinstance(value, str) and value[-1:].isdigit() and ":" not in value
        advice = " Write it without the quotes." * is_quoted
        raise TypeError(f"{what} must be {expected}, got {value!r}.{advice}")
    if dtypes.shape_of(value):
        raise ValueError(f"{what} must be {expected}, got an array of shape {value.shape}.")
    return value if isinstance(value, jax.core.Tracer) else float(value)


def as_float_dtype(value: Any, what: str) -> np.dtype | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(jnp.dtype(value), jnp.inexact):
            return jnp.dtype(value)
    raise TypeError(f"{what} must be a float dtype such as jnp.bfloat16, got {value!r}.")


def as_narrower_dtype(value: Any, what: str) -> np.dtype | None:
    """For arguments whose default in optax is float32, which must not narrow a float64 leaf."""
    dtype = as_float_dtype(value, what)
    return None if dtype is None or dtype == jnp.float32 else dtype


def as_state_dtype(value: Any, what: str) -> np.dtype | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(value).name in ("float64", "float32", "bfloat16", "float16", "int8"):
            return jnp.dtype(value)
    raise TypeError(
        f"{what} must be a float dtype of 16 bits or more, such as jnp.bfloat16, or 'int8', "
        f"got {value!r}."
    )


def as_axes(value: Any, what: str) -> tuple[int, ...]:
    axes = value if isinstance(value, list | tuple) else (value,)
    return tuple(as_count(axis, what, "an axis or a list of axes", -64) for axis in axes)


def as_function(value: Any, what: str) -> Any:
    if not callable(value):
        raise TypeError(f"{what} must be a function, got {value!r}.")
    return value


def optional(check: Check) -> Check:
    return lambda value, what: None if value is None else check(value, what)


def as_flag(value: Any, what: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{what} must be True or False, got {value!r}.")
    return bool(value)


def as_count(value: Any, what: str, expected: str = "a whole number", at_least: int = 1) -> int:
    number = as_number(value, what, expected)
    if not isinstance(number, float):
        raise TypeError(
            f"{what} must be known outside jit, got a traced value. Under inject_hyperparams, "
            "name it in static_args."
        )
    if not number.is_integer():
        raise TypeError(f"{what} must be {expected}, got {value!r}.")
    if number < at_least:
        raise ValueError(f"{what} must be at least {at_least}, got {value}.")
    return int(value)


@dataclasses.dataclass(frozen=True)
class _Bounds:
    low: float
    high: float
    with_low: bool
    with_high: bool

    def __contains__(self, number: float) -> bool:
        on_edge = (self.with_low and number == self.low) or (self.with_high and number == self.high)
        return on_edge or self.low < number < self.high

    def __str__(self) -> str:
        if math.isinf(self.high) and not math.isinf(self.low):
            finite = "" if self.with_high else "finite and "
            return f"{finite}{'at least' if self.with_low else 'above'} {self.low}"
        if math.isinf(self.high):
            return "finite"
        return f"in {'(['[self.with_low]}{self.low}, {self.high}{')]'[self.with_high]}"
