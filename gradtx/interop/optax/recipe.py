"""``Recipe``: a call of a constructor of optax's, which can build either library's optimizer.

A *member* is a transformation among the arguments, such as a link of a chain.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax

from gradtx.core.foreign import Foreign, as_transform
from gradtx.core.transformation import Transform, catches_up
from gradtx.interop import containers
from gradtx.interop.adapters import adapter_of
from gradtx.interop.optax.arguments import (
    as_dimension_numbers,
    as_mask,
    check_no_globs,
    with_any_sign,
)
from gradtx.interop.optax.foreign_member import ForeignMember

_MEMBERS = {
    *("args", "transforms", "inner", "opt", "optimizer", "linesearch"),
    *("adv_optimizer", "base_optimizer", "fast_optimizer"),
}


@dataclasses.dataclass(frozen=True)
class Constructor:
    """The function of optax and the class of gradtx that have one name."""

    theirs: Callable[..., Any]
    ours: type[Transform]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.theirs)

    def fields_with(self, flag: str) -> set[str]:
        return {x.name for x in dataclasses.fields(self.ours) if x.metadata.get(flag)}


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A constructor and its arguments by name, with a recipe for each member that has one.

    It is a pytree, so that Equinox's ``closure_to_pytree`` can trace a rate that is an array.
    """

    constructor: Any
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, constructor: Constructor, args: Any, kwargs: Mapping[str, Any]) -> Self:
        name = constructor.ours.__name__
        try:
            given = constructor.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            own = kwargs.keys() - constructor.signature.parameters.keys()
            own &= {x.name for x in dataclasses.fields(constructor.ours)}
            advice = f" Only gradtx.{name} takes that, and it works in the same chains." * bool(own)
            raise TypeError(f"{name}: {error}.{advice}") from None
        return cls(constructor, _with_members(containers.plain(dict(given)), member_of))

    @property
    def name(self) -> str:
        return self.constructor.ours.__name__

    @functools.cached_property
    def transform(self) -> Transform:
        """gradtx's optimizer."""
        arguments = _with_members(self.arguments, transform_of)
        # The slots are rounded to this as they are exported, and only those that optax rounds.
        arguments.pop("state_dtype", None)
        for flag, convert in ("is_rate", with_any_sign), ("selects", as_mask):
            for name in self.constructor.fields_with(flag).intersection(arguments):
                arguments[name] = convert(arguments[name])
        for name in (x for x in arguments if x.endswith("weight_dimension_numbers")):
            arguments[name] = as_dimension_numbers(arguments[name])
        tx = self.constructor.ours(*arguments.pop("args", ()), **arguments)
        check_no_globs(self.name, tx)
        return tx

    @functools.cached_property
    def twin(self) -> Any:
        """optax's optimizer, of which only ``init`` is used."""
        arguments = _with_members(self.arguments, twin_of)
        return self.constructor.theirs(*arguments.pop("args", ()), **arguments)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.arguments], self.constructor

    @classmethod
    def tree_unflatten(cls, constructor: Any, children: list[Any]) -> Self:
        return cls(constructor, *children)


def member_of(tx: Any) -> Any:
    """Returns the recipe of an optimizer from ``gradtx.optax``, and any other as it is."""
    adapter: Any = adapter_of(tx)
    return adapter.recipe if adapter else tx


def transform_of(member: Any) -> Transform:
    if isinstance(member, Recipe):
        return member.transform
    if isinstance(tx := as_transform(member, "gradtx.optax: a transformation"), Foreign):
        return ForeignMember(tx.pair)
    if catches_up(tx):
        raise ValueError(
            f"{tx!r} has catch_up=True, for which optax's state has no room. Remove that option: "
            "gradtx.TrainState catches rows up without it."
        )
    return tx


def twin_of(member: Any) -> Any:
    return member.twin if isinstance(member, Recipe) else member


def _with_members(arguments: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    def changed(x: Any) -> Any:
        is_pair = hasattr(x, "init") and hasattr(x, "update") and not isinstance(x, type)
        if is_pair or isinstance(x, Recipe):
            return change(x)
        if isinstance(x, Mapping):
            return {label: changed(each) for label, each in x.items()}
        return tuple(map(changed, x)) if isinstance(x, tuple | list) else x

    return {name: changed(x) if name in _MEMBERS else x for name, x in arguments.items()}
