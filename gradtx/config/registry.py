"""The classes and functions that a config may name. Loading looks names up only here."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from gradtx.interop.rules.schedules import (
    cosine_cycles_schedule,
    deepspeed_schedule,
    rescaled_schedule,
    windowed_schedule,
)
from gradtx.interop.rules.torch import scale_by_torch_muon, torch_adafactor, transformers_adafactor
from gradtx.rule.value import Value

ClassOrFunction = TypeVar("ClassOrFunction", bound=Callable[..., object])

_registered: dict[str, Any] = {}
_FUNCTIONS = "inject_hyperparams", "skip_not_finite"
_USED_BY_DIALECTS = (
    *(scale_by_torch_muon, torch_adafactor, transformers_adafactor),
    *(cosine_cycles_schedule, deepspeed_schedule, rescaled_schedule, windowed_schedule),
)


@overload
def register(thing: ClassOrFunction, /, *, name: str | None = None) -> ClassOrFunction: ...


@overload
def register(
    thing: None = None, /, *, name: str | None = None
) -> Callable[[ClassOrFunction], ClassOrFunction]: ...


def register(
    thing: ClassOrFunction | None = None, /, *, name: str | None = None
) -> ClassOrFunction | Callable[[ClassOrFunction], ClassOrFunction]:
    """Registers your own rule, schedule or function by name, so that configs can refer to it.

    Loading a config never imports code, so call ``register`` both in the program that saves the
    config and in the program that loads it. Use it as ``@register``, as ``@register(name=...)``, or
    as a plain function.

    Args:
        thing: A subclass of ``Rule``, any other dataclass, or a function. An instance of a class is
            saved with its fields, and a function by its name alone.
        name: The name to use in configs: an identifier, which may contain dots. By default,
            ``thing.__name__``.

    Returns:
        ``thing`` unchanged, or a decorator if ``thing`` is omitted.

    Raises:
        TypeError: If ``thing`` is neither a dataclass nor a function.
        ValueError: If the name is not an identifier, or is already taken in any letter case.

    Examples:
        >>> import gradtx
        >>> @gradtx.register
        ... def halving(step):
        ...     return 0.5**step
        >>> config = gradtx.to_config(gradtx.sgd(halving))
        >>> config["config"]
        {'learning_rate': {'function': 'halving'}}
        >>> gradtx.from_config(config) == gradtx.sgd(halving)
        True
    """
    if thing is None:
        return functools.partial(register, name=name)
    if not (
        dataclasses.is_dataclass(thing) if isinstance(thing, type) else inspect.isfunction(thing)
    ):
        raise TypeError(
            f"register takes a subclass of Rule, a dataclass or a function, got {thing!r}."
        )
    name = thing.__name__ if name is None else name
    if not (isinstance(name, str) and name.replace(".", "_").isidentifier()):
        raise ValueError(f"register: {name!r} is not a name. Pass one, as in name='my_schedule'.")
    taken = next((x for key, x in known().items() if key.lower() == name.lower()), thing)
    # Rerunning a notebook cell makes a new class with the same module and name, which is allowed.
    if (taken.__module__, taken.__qualname__) != (thing.__module__, thing.__qualname__):
        raise ValueError(
            f"register: {name!r} is taken by {taken.__module__}.{taken.__qualname__}. "
            "Pass another, as in register(thing, name='my_name')."
        )
    _registered[name] = thing
    return thing


def known() -> dict[str, Any]:
    return {**_built_in(), **_registered}


def name_of(thing: object) -> str | None:
    """Returns the name of a class or function in configs, or ``None`` if it has none."""
    names = [name for name, each in known().items() if each is thing]
    own_name = getattr(thing, "__name__", None)
    return own_name if own_name in names else next(iter(names), None)


def look_up(name: object, choices: Iterable[str], what: str, advice: str = "") -> str:
    """Returns the choice that equals ``name`` in any letter case, or raises ``ValueError``."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if isinstance(name, str) and name.lower() in by_lowercase:
        return by_lowercase[name.lower()]
    raise ValueError(f"{what} {name!r}. {nearest(name, by_lowercase.values())}{advice}".strip())


def nearest(name: object, choices: Iterable[str]) -> str:
    """Returns the end of an error message: the closest choice, and all choices if they are few."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    text = str(name).lower()
    synonym = {"lr": "learning_rate", "learning_rate": "lr", "learningrate": "lr"}.get(text)
    near = difflib.get_close_matches(text[:99], by_lowercase, n=1)
    if synonym in by_lowercase:
        near = [synonym]
    guess = f"Did you mean {by_lowercase[near[0]]!r}? " if near else ""
    return guess + (
        f"The choices are {list(by_lowercase.values())}. " if len(by_lowercase) < 30 else ""
    )


@functools.cache
def _built_in() -> dict[str, Any]:
    """Collects gradtx's exported classes, and the unexported ones that dialects build with.

    This runs on first use, when ``gradtx`` has finished importing.
    """
    modules = map(importlib.import_module, ("gradtx", "gradtx.contrib"))
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    exported |= {x.__name__: x for x in _USED_BY_DIALECTS}
    return {
        name: x
        for name, x in exported.items()
        if name in _FUNCTIONS
        or (isinstance(x, type) and issubclass(x, Value) and not name.endswith("Rule"))
    }
