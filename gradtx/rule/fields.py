"""Declaring the fields of transformations and schedules.

Each declaration attaches a check, which validates the argument when the object is built and
converts it to a plain, hashable value. The declarations return ``Any``, so that they can be
assigned to a field of any type.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, Scalar, ScalarOrSchedule, Selector
from gradtx.base.jax_internals import Tracer
from gradtx.base.selectors import freeze_selector
from gradtx.rule.frozen_array import FrozenArray

Check: TypeAlias = Callable[[Any, str], Any]
"""Takes a value and its name for errors, such as ``"adam: b1"``, and returns the value to store."""


class _Required:
    def __repr__(self) -> str:
        return "REQUIRED"


REQUIRED: Any = _Required()
"""The default of a field that has none. Unlike ``dataclasses.MISSING``, it prints well in help."""


class Signed(float):
    """A rate that is meant to be negative. Its bounds apply to its magnitude."""


def checked(check: Check, *, default: object = REQUIRED, **metadata: object) -> Any:
    """Declares a field whose value goes through ``check``.

    Args:
        check: Validates and converts the value.
        default: The value if none is given.
        metadata: Flags that other code reads, such as ``live`` for a hyperparameter that can change
            during training, and ``selects`` for a field that picks leaves.
    """
    default = dataclasses.MISSING if default is REQUIRED else default
    return dataclasses.field(default=default, metadata={"check": check, **metadata})


def check_of(field: dataclasses.Field[Any]) -> Check:
    """Returns the field's check. A plain field with a boolean default is checked as a flag."""
    implied = as_flag if isinstance(field.default, bool) else lambda value, what: value
    return field.metadata.get("check", implied)


def hyperparameter(
    default: ScalarOrSchedule | ArrayLike | None = REQUIRED,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    schedule: bool = False,
    array: bool = False,
    optional: bool = False,
) -> Any:
    """Declares a numeric field of a ``Rule``, which is checked when the rule is built.

    Inside ``apply``, the field is an array with the current value, in the precision of the leaf.
    ``hyperparams`` reads it, and ``set_hyperparams`` changes it during training with no
    recompilation. A traced value is accepted, and its bounds are not checked.

    Args:
        default: The value if none is given. Without a default, the argument is required.
        at_least: The smallest value allowed.
        above: A lower bound that is itself not allowed. Use it in place of ``at_least``.
        at_most: The largest value allowed. Infinity is allowed only with ``at_most=math.inf``.
        below: An upper bound that is itself not allowed. Use it in place of ``at_most``.
        schedule: Whether to also allow a schedule: a function from the step count to a number.
        array: Whether to also allow an array that broadcasts to each leaf. Given an array, the rule
            runs on XLA, and its step is dense.
        optional: Whether to also allow ``None``. It is always allowed if it is the default.

    Returns:
        A dataclass field, to assign to an annotated name in the class body. With ``schedule=True``,
        annotate the name as ``Any``: callers may pass a function, but ``apply`` sees a number.

    Examples:
        >>> import typing, gradtx
        >>> class Shrink(gradtx.Rule):
        ...     factor: typing.Any = gradtx.hyperparameter(0.5, above=0, at_most=1, schedule=True)
        ...
        ...     def apply(self, grad, slots, step):
        ...         return self.factor * grad, slots
        >>> tx = Shrink(gradtx.linear_schedule(0.25, 1.0, 100))
        >>> print(tx.update(8.0, tx.init(0.0))[0])
        2.0
        >>> Shrink(1.5)
        Traceback (most recent call last):
        ValueError: Shrink: factor must be in (0, 1], got 1.5.
    """
    bounds = _Bounds(
        low=next((x for x in (at_least, above) if x is not None), -math.inf),
        high=next((x for x in (at_most, below) if x is not None), math.inf),
        includes_low=at_least is not None,
        includes_high=at_most is not None,
    )

    def check(value: object, what: str) -> object:
        if value is None and (optional or default is None):
            return None
        if schedule and callable(value):
            if isinstance(value, type):
                raise TypeError(f"{what} is the class {value.__name__}. Call it to get a schedule.")
            for level in value.levels() if hasattr(value, "levels") else ():
                check(level, f"{what}, at every step of its schedule,")
            return value
        if array and dtypes.shape_of(value) and _is_real(value):
            if isinstance(value, Tracer):
                return value
            frozen = np.asarray(FrozenArray(value))
            for number in (frozen.min(), frozen.max()) if frozen.size else ():
                check(number, f"{what}, in every element,")
            return FrozenArray(frozen)
        if isinstance(value, Signed):
            return Signed(-check(-value, f"minus {what}"))  # type: ignore[operator]
        number = as_number(value, what, "a number or a schedule" if schedule else "a number")
        if isinstance(number, float) and number not in bounds:
            raise ValueError(f"{what} must be {bounds}, got {number}.")
        return number

    return checked(check, default=default, live=True, numeric=True, is_rate=array)


def rate(*, default: float | None = REQUIRED) -> Any:
    """Declares a learning rate or a weight decay: a number, a schedule or an array, at least 0."""
    return hyperparameter(default, at_least=0, schedule=True, array=True)


def decay_rate(*, default: float | None = REQUIRED) -> Any:
    """Declares the decay of a running mean, in [0, 1)."""
    return hyperparameter(default, at_least=0, below=1)


def scheduled_decay(*, default: float | None = REQUIRED) -> Any:
    """Declares a first moment's decay, in [0, 1). One-cycle policies give it a schedule."""
    return hyperparameter(default, at_least=0, below=1, schedule=True)


def momentum_rate(*, default: float | None = REQUIRED, schedule: bool = False) -> Any:
    """Declares the decay of a running sum, in [0, 1]."""
    return hyperparameter(default, at_least=0, at_most=1, schedule=schedule)


def non_negative(*, default: float | None = REQUIRED) -> Any:
    return hyperparameter(default, at_least=0)


def limit(*, default: float | None = REQUIRED) -> Any:
    """Declares a clipping threshold. Infinity turns the clipping off."""
    return hyperparameter(default, at_least=0, at_most=math.inf)


def starting_value(*, default: float | None = REQUIRED) -> Any:
    """Declares a slot's initial value. Only ``init`` reads it, so it cannot be overridden later."""
    return checked(check_of(non_negative()), default=default, numeric=True, starts=True)


def finite(*, default: float | None = REQUIRED) -> Any:
    return hyperparameter(default)


def level(*, default: float | None = REQUIRED) -> Any:
    """Declares a value that a schedule reaches. The scheduled hyperparameter checks its bounds."""
    return checked(check_of(finite(default=default)), default=default, level=True)


def steps(*, default: float | None = REQUIRED, **bounds: Any) -> Any:
    """Declares a number of steps. It may be fractional, since ``0.1 * total`` is common."""
    check = check_of(hyperparameter(**bounds))
    return checked(lambda value, what: _int_if_whole(check(value, what)), default=default)


def _int_if_whole(number: Scalar | None) -> Scalar | None:
    return int(number) if isinstance(number, float) and number.is_integer() else number


def whole_number(*, at_least: int, default: int | None = REQUIRED) -> Any:
    def check(value: object, what: str) -> int | None:
        return None if value is default is None else as_count(value, what, at_least=at_least)

    return checked(check, default=default)


def one_of(*choices: str, default: str = REQUIRED) -> Any:
    def check(value: object, what: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{what} must be one of {list(choices)}, got {value!r}.")
        return value

    return checked(check, default=default, text=True)


def slot_dtype(*, default: DType | None) -> Any:
    return checked(as_float_dtype, default=default)


def selector(*, default: Selector = REQUIRED) -> Any:
    """Declares which leaves a rule acts on. The other leaves pass through unchanged."""

    def check(value: Selector, what: str) -> Selector:
        return None if value is None and default is not REQUIRED else freeze_selector(value, what)

    return checked(check, default=default, selects=True)


def _is_real(value: object) -> TypeGuard[jax.Array | np.ndarray]:
    return dtypes.is_kind(value, jnp.floating) or dtypes.is_kind(value, jnp.integer)


def as_number(value: object, what: str, expected: str = "a number") -> Any:
    """Returns the value as a Python float, or unchanged if it is traced."""
    if isinstance(value, bool) or not (_is_real(value) or isinstance(value, numbers.Real)):
        is_quoted = isinstance(value, str) and value[-1:].isdigit() and ":" not in value
        advice = " Write it without the quotes." * is_quoted
        raise TypeError(f"{what} must be {expected}, got {value!r}.{advice}")
    if shape := dtypes.shape_of(value):
        raise ValueError(f"{what} must be {expected}, got an array of shape {shape}.")
    return value if isinstance(value, Tracer) else float(value)


def as_float_dtype(value: DType | None, what: str) -> np.dtype | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(jnp.dtype(value), jnp.inexact):
            return jnp.dtype(value)
    raise TypeError(f"{what} must be a float dtype such as jnp.bfloat16, got {value!r}.")


def as_narrower_dtype(value: DType | None, what: str) -> np.dtype | None:
    """Checks a float dtype, and reads optax's default of float32 as unset, to keep float64 wide."""
    dtype = as_float_dtype(value, what)
    return None if dtype is None or dtype == jnp.float32 else dtype


def as_state_dtype(value: DType | None, what: str) -> np.dtype | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(value).name in ("float64", "float32", "bfloat16", "float16", "int8"):
            return jnp.dtype(value)
    raise TypeError(
        f"{what} must be a float dtype of 16 bits or more, such as jnp.bfloat16, or 'int8', "
        f"got {value!r}."
    )


def as_axes(value: object, what: str) -> tuple[int, ...]:
    axes = value if isinstance(value, list | tuple) else (value,)
    return tuple(as_count(axis, what, "an axis or a list of axes", -64) for axis in axes)


def as_function(value: object, what: str) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{what} must be a function, got {value!r}.")
    return value


def optional(check: Check) -> Check:
    """Returns a check that also allows ``None``."""
    return lambda value, what: None if value is None else check(value, what)


def as_flag(value: object, what: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{what} must be True or False, got {value!r}.")
    return bool(value)


def as_count(value: Any, what: str, expected: str = "a whole number", at_least: int = 1) -> int:
    """Returns the value as a Python integer. It must not be traced."""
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
    includes_low: bool
    includes_high: bool

    def __contains__(self, number: float) -> bool:
        on_edge = (self.includes_low and number == self.low) or (
            self.includes_high and number == self.high
        )
        return on_edge or self.low < number < self.high

    def __str__(self) -> str:
        if math.isinf(self.high) and not math.isinf(self.low):
            finite = "" if self.includes_high else "finite and "
            return f"{finite}{'at least' if self.includes_low else 'above'} {self.low}"
        if math.isinf(self.high):
            return "finite"
        return f"in {'(['[self.includes_low]}{self.low}, {self.high}{')]'[self.includes_high]}"
