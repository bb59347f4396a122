"""The base of everything that is compared, hashed and printed by its fields."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np

from gradtx import containers
from gradtx.core.spec import fields

CACHES = "_pipeline", "_methods"
"""Attributes that are worked out from the fields, and that a copy must not share."""


@dataclass_transform(
    frozen_default=True,
    field_specifiers=(
        fields.checked,
        fields.rate,
        fields.decay_rate,
        fields.scheduled_decay,
        fields.momentum_rate,
        fields.non_negative,
        fields.limit,
        fields.starting_value,
        fields.slot_dtype,
        fields.selector,
        fields.finite,
        fields.level,
        fields.steps,
        fields.one_of,
        fields.whole_number,
    ),
)
class Value:
    """Each subclass is a frozen dataclass that checks its fields as it is built."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Each generated method adds to the time of importing, so the rest are written once, below.
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not own_init)(cls)
        cls.__init__ = _with_plain_arguments(cls.__init__)  # type: ignore[method-assign]
        # OmegaConf checks a dataclass against these, and refuses most of our types. The fields and
        # the signature keep the real ones.
        own, names = inspect.get_annotations(cls), {x.name for x in dataclasses.fields(cls)}
        cls.__annotations__ = {name: Any if name in names else x for name, x in own.items()}

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and _values(self) == _values(other)

    def __hash__(self) -> int:
        return hash((type(self), *_values(self)))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            what = f"{type(self).__name__}: {field.name}"
            value = fields.check_of(field)(getattr(self, field.name), what)
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in arguments_of(self))
        typed = (f"{field.name}={shown(x)}" for field, x in values if not is_default(field, x))
        return f"{shown(type(self))}({', '.join(typed)})"

    # Users' subclasses choose their own field names, so these two keep out of the way.

    def _hyperparameters(self) -> dict[str, Any]:
        live = (field.name for field in dataclasses.fields(self) if field.metadata.get("live"))
        return {name: getattr(self, name) for name in live}

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **values)


def _with_plain_arguments(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Value, /, *args: Any, **kwargs: Any) -> None:
        init(self, *containers.plain(args), **containers.plain(kwargs))

    return __init__


V = TypeVar("V", bound=Value)


def hyperparameters_of(value: Value) -> dict[str, Any]:
    """The numbers and schedules that can change while training runs, by name."""
    return value._hyperparameters()


def with_values(value: V, /, **values: Any) -> V:
    """A copy with other fields or hyperparameters, which are checked."""
    return value._with_values(values)


def field_of(value: Value, name: str, default: Any = None) -> Any:
    """The field of that name, for options that only some classes declare."""
    return getattr(value, name) if name in value.__dataclass_fields__ else default


def _values(value: Value) -> list[Any]:
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def shown(value: Any) -> str:
    """The code for a value, among the names of ``from gradtx import *``."""
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, float) and math.isinf(value):
        return f"float({str(value)!r})"
    if isinstance(value, type) or inspect.isfunction(value):
        return "contrib." * value.__module__.startswith("gradtx.contrib") + value.__name__
    return repr(value)


def arguments_of(value: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a value or of its class, in the order of the signature."""
    return sorted(dataclasses.fields(value), key=lambda field: field.kw_only is True)


def is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    if field.default is dataclasses.MISSING:
        return False
    default = fields.check_of(field)(field.default, field.name)
    return type(value) is type(default) and value == default
