"""The names that a config may use. Loading looks them up here, and nowhere else."""

import dataclasses
import difflib
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

from gradtx.config.torch_rules import scale_by_torch_muon, torch_adafactor
from gradtx.core.spec.value import Value
from gradtx.schedules.cycles import cosine_cycles_schedule, rescaled_schedule

_registered: dict[str, Any] = {}
_FUNCTIONS = "inject_hyperparams", "skip_not_finite"
_OF_IMPORTS = scale_by_torch_muon, torch_adafactor, cosine_cycles_schedule, rescaled_schedule


def register(thing: Any = None, /, *, name: str | None = None) -> Any:
    """Lets configs hold a rule, a schedule or a function of your own. It works as a decorator.

    Args:
        thing: A subclass of ``Rule``, any other dataclass, or a function. A class is saved with its
            fields, and a function by its name alone.
        name: Its name in configs. By default its own.

    >>> import gradtx
    >>> @register
    ... def halving(step):
    ...     return 0.5**step
    >>> gradtx.to_config(gradtx.sgd(halving))["config"]
    {'learning_rate': {'function': 'halving'}}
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
    # Running a notebook's cell again defines a class anew, in the same place.
    if (taken.__module__, taken.__qualname__) != (thing.__module__, thing.__qualname__):
        raise ValueError(
            f"register: {name!r} is taken by {taken.__module__}.{taken.__qualname__}. "
            "Pass another, as in register(thing, name='my_name')."
        )
    _registered[name] = thing
    return thing


def known() -> dict[str, Any]:
    return {**_built_in(), **_registered}


def name_of(thing: Any) -> str | None:
    names = [name for name, each in known().items() if each is thing]
    return next((name for name in names if name == thing.__name__), names[0]) if names else None


def look_up(name: Any, choices: Iterable[str], what: str, advice: str = "") -> str:
    """The choice that ``name`` spells, in any letter case."""
    by_letters = {choice.lower(): choice for choice in choices}
    if isinstance(name, str) and name.lower() in by_letters:
        return by_letters[name.lower()]
    raise ValueError(f"{what} {name!r}. {nearest(name, by_letters.values())}{advice}".strip())


def nearest(name: Any, choices: Iterable[str]) -> str:
    by_letters = {choice.lower(): choice for choice in choices}
    text = str(name).lower()
    usual = {"lr": "learning_rate", "learning_rate": "lr", "learningrate": "lr"}.get(text)
    near = [usual] if usual in by_letters else difflib.get_close_matches(text[:99], by_letters, n=1)
    guess = f"Did you mean {by_letters[near[0]]!r}? " if near else ""
    return guess + (
        f"The choices are {list(by_letters.values())}. " if len(by_letters) < 30 else ""
    )


@functools.cache
def _built_in() -> dict[str, Any]:
    """What imports are made of, and what the package exports, which is imported by now."""
    modules = sys.modules["gradtx"], sys.modules["gradtx.contrib"]
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    exported |= {x.__name__: x for x in _OF_IMPORTS}
    return {
        name: x
        for name, x in exported.items()
        if name in _FUNCTIONS
        or (isinstance(x, type) and issubclass(x, Value) and not name.endswith("Rule"))
    }
