"""``Value``: the base of transformations and schedules, which compare and print by their fields."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np

from gradtx.interop import containers
from gradtx.rule import fields

CACHES = "_pipeline", "_methods", "_compiled"
"""Cached attributes that are computed from the fields. A copy must not share them."""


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
    """Makes each subclass a frozen dataclass that checks its fields when it is built."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Generating methods for each class slows the import, so __eq__ and __repr__ are inherited.
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not own_init)(cls)
        cls.__init__ = _with_plain_arguments(cls.__init__)  # type: ignore[method-assign]
        # OmegaConf validates a dataclass against its annotations, and refuses most of our types.
        # So the annotations become Any. The fields and the signature keep the real types.
        own, names = inspect.get_annotations(cls), {x.name for x in dataclasses.fields(cls)}
        cls.__annotations__ = {name: Any if name in names else x for name, x in own.items()}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Value):
            return False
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

    # These two are private so that they cannot clash with the fields of a user's subclass.

    def _hyperparameters(self) -> dict[str, Any]:
        live = (field.name for field in dataclasses.fields(self) if field.metadata.get("live"))
        return {name: getattr(self, name) for name in live}

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **values)


def _with_plain_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps ``__init__`` to convert config libraries' containers to plain lists and dicts."""

    @functools.wraps(init)
    def __init__(self: Value, /, *args: object, **kwargs: object) -> None:
        try:
            init(self, *containers.plain(args), **containers.plain(kwargs))
        except TypeError:
            _check_keywords(type(self), init, kwargs)
            raise

    return __init__


def _check_keywords(cls: type, init: Callable[..., None], given: Iterable[str]) -> None:
    """Raises a more helpful error than Python's for a keyword that ``init`` does not take."""
    _, *arguments = inspect.signature(init).parameters.values()
    if any(x.kind in (x.VAR_KEYWORD, x.VAR_POSITIONAL) for x in arguments):
        return
    names = [x.name for x in arguments]
    for name in (x for x in given if x not in names):
        advice = f"Its arguments are {', '.join(names)}." if names else "It takes no arguments."
        if name == "weight_decay" and not any(name in x for x in names):
            advice += " To decay the weights, use adamw, or chain it with add_decayed_weights."
        raise TypeError(
            f"{shown(cls)} got an unexpected keyword argument {name!r}. {advice}"
        ) from None


V = TypeVar("V", bound=Value)


def hyperparameters_of(value: Value) -> dict[str, Any]:
    """Returns the numbers and schedules that can change during training, by name."""
    return value._hyperparameters()


def with_values(value: V, /, **values: object) -> V:
    """Returns a copy with these fields or hyperparameters replaced, after checking them."""
    return value._with_values(values)


def field_of(value: Value, name: str, default: object = None) -> Any:
    """Returns a field that only some classes declare, or ``default`` if this class does not."""
    return getattr(value, name) if name in value.__dataclass_fields__ else default


def are_equal(first: object, second: object) -> bool:
    """Compares values that may hold arrays or tracers. Those are equal only to themselves."""
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError):
        return False


def _values(value: Value) -> list[object]:
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def shown(value: object) -> str:
    """Returns Python source for a value, to be evaluated after ``from gradtx import *``."""
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, float) and math.isinf(value):
        return f"float({str(value)!r})"
    if isinstance(value, type) or inspect.isfunction(value):
        return "contrib." * value.__module__.startswith("gradtx.contrib") + value.__name__
    return repr(value)


def arguments_of(value: Any) -> list[dataclasses.Field[Any]]:
    """Returns the fields of a value or of its class, in the order of the signature."""
    return sorted(dataclasses.fields(value), key=lambda field: field.kw_only is True)


def is_default(field: dataclasses.Field[Any], value: object) -> bool:
    if field.default is dataclasses.MISSING:
        return False
    default = fields.check_of(field)(field.default, field.name)
    return type(value) is type(default) and value == default
