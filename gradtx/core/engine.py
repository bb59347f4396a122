"""Lifts a rule's arithmetic for one array over a tree of dense, sparse and absent gradients."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.core.catch_up.gap import Gap
from gradtx.core.flow import Flow, Leaf
from gradtx.core.slots import COUNT, Arrays, incremented
from gradtx.core.store import SlotStore
from gradtx.paths import Path, quote

if TYPE_CHECKING:
    from gradtx.core.rule import Rule


@dataclasses.dataclass(frozen=True)
class Step:
    """What a ``Rule`` may read besides its gradient and its slots.

    Attributes:
        count: The steps that this leaf has taken, this one included, as a float. A ``None``
            gradient does not count. A rule with no slots gets the whole tree's count.
        path: The leaf's keys.
        shared: The numbers that the rule keeps for the whole tree.
    """

    count: Array
    path: Path
    shared: Arrays
    _param: Callable[[], Array]

    @property
    def param(self) -> Array:
        """The parameter, in the gradient's shape and dtype. An error if ``update`` got none."""
        return self._param()


def square_limit(dtype: Any) -> float:
    """The size of which a few squares still fit: 4.6e18 in float32."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 2)


def squarable(x: Array) -> Array:
    """Finite values are held to ``square_limit``."""
    if jnp.iscomplexobj(x):
        return lax.complex(squarable(x.real), squarable(x.imag))
    limit, size = square_limit(x.dtype), jnp.abs(x)
    return jnp.where((size > limit) & (size < jnp.inf), jnp.copysign(limit, x), x)


class Engine:
    """One rule at work on one flow."""

    def __init__(self, rule: Rule, flow: Flow, state: Any) -> None:
        self.rule, self.state = rule, state
        self.flow = rule.acts_on(flow)
        self.store = rule.store(self.flow, state) if rule.slots() else None
        self.squares = any(
            x.real and x.dtype is None and x.axes != () for x in rule.slots().values()
        )
        self.in_force = functools.cache(lambda dtype: rule.in_force(state, dtype))

    def update(self) -> dict[str, Any]:
        shared = self.rule.next_shared(self.state)
        for leaf in self.flow:
            if self.store is None or self.store.holds(leaf):
                self._update_leaf(leaf, shared)
            else:
                leaf.update = None
        return {**shared, **(self.store.state() if self.store else {})}

    def flush(self) -> dict[str, Any]:
        if self.store is None:
            return {}
        for leaf in self.flow:
            if leaf.missed is not None:
                self.store.write(leaf, self._caught_up_slots(leaf, self.store), leaf.missed > 0)
        return self.store.state()

    def _update_leaf(self, leaf: Leaf, shared: Arrays) -> None:
        store = self.store
        dtype = store.dtype(leaf) if store else leaf.dtype
        slots = self._caught_up_slots(leaf, store) if store else {}
        before = store.count(leaf) if store and not self.rule.global_step else self.state[COUNT]
        count = incremented(jnp.asarray(before)).astype(dtypes.real(dtype))
        step = Step(count, leaf.path, shared, self._weights(leaf, dtype))
        grad = leaf.values.astype(dtype)
        if self.squares:
            grad = squarable(grad)
        update, new = self._checked(self.in_force(dtype).apply(grad, slots, step), leaf, slots)
        leaf.values = update.astype(dtype)
        if store:
            store.write(leaf, new)
            store.tick(leaf)

    def _caught_up_slots(self, leaf: Leaf, store: SlotStore) -> Arrays:
        dtype = store.dtype(leaf)
        slots = store.read(leaf, dtype)
        if not self.rule.catches_up or leaf.missed is None:
            return slots
        gap = Gap(leaf.missed, store.count(leaf), dtype, self._weights(leaf, dtype))
        faded = self.in_force(dtype).idle(slots, gap)
        return {name: jnp.where(leaf.missed > 0, faded[name], old) for name, old in slots.items()}

    def _weights(self, leaf: Leaf, dtype: Any) -> Callable[[], Array]:
        return lambda: leaf.weights(self.rule.typed_name).astype(dtype)

    def _checked(self, result: Any, leaf: Leaf, slots: Arrays) -> tuple[Array, Arrays]:
        name = type(self.rule).__name__
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"{name}.apply must return (update, dict of new slots).")
        update, new = result
        if set(new) != set(slots):
            raise ValueError(
                f"{name}.apply returned the slots {sorted(new)}, but slots() declares "
                f"{sorted(slots)}."
            )
        pairs = {"an update": (update, leaf.values)}
        pairs.update({f"the slot {key!r}": (new[key], slots[key]) for key in slots})
        for what, (got, given) in pairs.items():
            if jnp.shape(got) != given.shape:
                raise ValueError(
                    f"{name}.apply returned {what} of shape {jnp.shape(got)} for "
                    f"{quote(leaf.path)}, but was given shape {given.shape}."
                )
        return jnp.asarray(update), {key: jnp.asarray(value) for key, value in new.items()}
