"""The recipe of ``inject_hyperparams``, whose optimizer is built again in each step."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import DType, OptState, Params
from gradtx.combinators.inject import Injected, by_name
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.interop.optax.recipe import Constructor, Recipe, member_of, transform_of, twin_of


@dataclasses.dataclass(frozen=True)
class Injection:
    """How ``inject_hyperparams`` treats a factory's arguments.

    Attributes:
        live: The names of those that are read from the state.
        constant: Those that optax keeps in the state too, but gradtx needs while it traces.
        idle: Dtypes, which optax takes for schedules because they are callable.
        dtype: The ``hyperparam_dtype``.
    """

    live: tuple[str, ...]
    constant: tuple[str, ...]
    idle: tuple[str, ...]
    dtype: DType | None


@jax.tree_util.register_pytree_node_class
class InjectedRecipe(Recipe):
    """Its constructor is an ``Injection``, and its arguments are ``factory`` and ``values``."""

    @classmethod
    def injecting(
        cls,
        factory: Callable[..., Any],
        call: inspect.BoundArguments,
        static: Collection[str],
        dtype: DType | None,
    ) -> Self:
        values = by_name(call)  # It also gives the call its defaults.
        kept = {k: x for k, x in call.arguments.items() if k not in static and _is_kept(x)}
        plain = factory.func if isinstance(factory, functools.partial) else factory
        known: Constructor | None = getattr(plain, "gradtx_constructor", None)

        numeric = known.fields_with("numeric") if known else kept.keys()
        live = tuple(x for x in kept if x in numeric and not _is_key(kept[x]))
        constant = tuple(k for k, x in kept.items() if k not in live and not callable(x))
        idle = tuple(k for k, x in kept.items() if k not in live and isinstance(x, type))
        return cls(Injection(live, constant, idle, dtype), {"factory": factory, "values": values})

    @property
    def name(self) -> str:
        return "inject_hyperparams"

    @property
    def schedules(self) -> list[str]:
        return [x for x in self.constructor.live if callable(self.arguments["values"][x])]

    @property
    def constants(self) -> dict[str, Any]:
        """The values that nothing may change. A private optimizer's key is left out."""
        values = {name: self.arguments["values"][name] for name in self.constructor.constant}
        if not pipeline_of(self.transform).has("needs_examples"):
            return values
        return {k: x for k, x in values.items() if not (k in ("key", "seed") or _is_key(x))}

    @property
    def needs_optax(self) -> bool:
        """Whether the state would hold a PRNG key, which only optax's own wrapper reads."""
        return any(map(_is_key, self.constants.values()))

    @functools.cached_property
    def inner(self) -> Any:
        """The member that the factory builds for the first step."""
        with jax.ensure_compile_time_eval():
            return self._built(**self._first_values())

    @functools.cached_property
    def transform(self) -> Transform:
        def factory(**live: Any) -> Transform:
            return transform_of(self._built(**live))

        factory.__name__ = getattr(self.arguments["factory"], "__name__", "factory")
        live = {name: self.arguments["values"][name] for name in self.constructor.live}
        return Injected(factory, live, (), self.constructor.dtype)

    @functools.cached_property
    def twin(self) -> Any:
        return optax.GradientTransformation(self._init, self.transform.update)

    def _init(self, params: Params) -> OptState:
        def zero() -> Array:
            return jnp.zeros((), jnp.int32)

        values = {x: jnp.zeros_like(self.arguments["values"][x]) for x in self.constructor.constant}
        values |= jax.tree.map(jnp.asarray, self.constants | self._first_values())
        values |= {name: jnp.zeros(()) for name in self.constructor.idle}
        counted = *self.schedules, *self.constructor.idle
        counts = {name: optax.schedules.WrappedSchedule(zero).init() for name in counted}
        inner = twin_of(self.inner).init(params)
        return optax.InjectStatefulHyperparamsState(zero(), values, counts, inner)

    def _first_values(self) -> dict[str, Any]:
        live = ((name, self.arguments["values"][name]) for name in self.constructor.live)
        return {name: x(jnp.zeros((), jnp.int32)) if callable(x) else x for name, x in live}

    def _built(self, **live: Any) -> Any:
        return member_of(self.arguments["factory"](**{**self.arguments["values"], **live}))


def has_stateful_schedule(arguments: Mapping[str, Any]) -> bool:
    return any(isinstance(x, optax.schedules.StatefulSchedule) for x in arguments.values())


def _is_key(value: object) -> bool:
    return dtypes.is_kind(value, jax.dtypes.prng_key)


def _is_kept(value: object) -> bool:
    """Returns whether optax keeps an argument in its state, unless it is static."""
    is_number = isinstance(value, int | float | jax.Array | np.ndarray)
    return (is_number and not isinstance(value, bool)) or callable(value)
