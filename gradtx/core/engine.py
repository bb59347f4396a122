"""Lifts a rule's arithmetic for one array over a tree of dense, sparse and absent gradients."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import dtypes
from gradtx.core import storage
from gradtx.core.catch_up.gap import Gap
from gradtx.core.flow import Flow, Leaf
from gradtx.core.groups import in_groups, over_group
from gradtx.core.slots import COUNT, Arrays, incremented
from gradtx.core.squares import squarable
from gradtx.core.store import SlotStore
from gradtx.core.template import template
from gradtx.paths import Path, quote
from gradtx.sparse.fence import computed_apart, fence

if TYPE_CHECKING:
    from gradtx.core.rule import Rule

_MANY = 8  # From this many leaves on, a template saves more than it costs.


@dataclasses.dataclass(frozen=True)
class Step:
    """What a ``Rule`` may read besides its gradient and its slots.

    Attributes:
        count: The steps that this leaf has taken, this one included, as a float. A ``None``
            gradient does not count. A rule with no slots gets the whole tree's count.
        path: The leaf's keys. Only a ``LeafRule`` may depend on them.
        shared: The numbers that the rule keeps for the whole tree.
        as_stored: From a slot's name and its new value, to that value as bfloat16 will hold it. An
            update that is computed from this spares XLA a copy of the old slot.
    """

    count: Array
    path: Path
    shared: Arrays
    _param: Callable[[], Array]
    as_stored: Callable[[str, Array], Array]

    @property
    def param(self) -> Array:
        """The parameter, in the gradient's shape and dtype. An error if ``update`` got none."""
        return self._param()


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
        self.shared: Arrays = {}
        traced = isinstance(state[COUNT], jax.core.Tracer)
        self.uses_templates = (
            traced and len(self.flow.leaves) >= _MANY and not rule.needs_whole_leaf
        )

    def update(self) -> dict[str, Any]:
        self.shared = self.rule.next_shared(self.state)
        alike: dict[Any, list[tuple[Leaf, Arrays]]] = {}
        for leaf in self.flow:
            if self.store and not self.store.holds(leaf):
                leaf.update = None
                continue
            stored = self.store.get(leaf) if self.store else {}
            plain = not leaf.is_sparse and leaf.missed is None and leaf.drift is None
            if self.uses_templates and plain:
                arrays = leaf.param, leaf.update, *stored.values()
                types = *stored, *(x if x is None else jax.typeof(x) for x in arrays)
                alike.setdefault(types, []).append((leaf, stored))
            else:
                self._finish(leaf, *self._step(leaf, self._place(leaf), stored))
        for members in alike.values():
            self._update_alike(members)
        return {**self.shared, **(self.store.state() if self.store else {})}

    def flush(self) -> dict[str, Any]:
        if (store := self.store) is None:
            return {}
        for leaf in self.flow:
            if leaf.missed is not None:
                slots = self._caught_up(leaf, store.get(leaf), store)
                store.put(leaf, store.encoded(leaf, slots), leaf.missed > 0)
        return store.state()

    def _place(self, leaf: Leaf) -> int:
        return self.store.positions[leaf.path] if self.store else 0

    def _finish(self, leaf: Leaf, update: Array, stored: Arrays) -> None:
        store = self.store
        if leaf.is_sparse and store:
            update, stored = fence((update, stored))
        leaf.values = update
        if store:
            store.put(leaf, stored)
            store.tick(leaf)

    def _step(self, leaf: Leaf, place: Any, stored: Arrays) -> tuple[Array, Arrays]:
        store = self.store
        dtype = store.dtype(leaf) if store else leaf.dtype
        slots = self._caught_up(leaf, stored, store) if store else {}
        before = store.counts[place] if store and not self.rule.global_step else self.state[COUNT]
        count = incremented(jnp.asarray(before)).astype(dtypes.real(dtype))
        early: dict[str, tuple[Array, Arrays]] = {}

        def as_stored(name: str, value: Array) -> Array:
            if store is None or stored[name].dtype != storage.BITS:
                return value
            entry = lax.optimization_barrier(store.encoded(leaf, {name: value}, place))
            rounded = storage.decode(entry[name], None, False).astype(value.dtype)
            early[name] = rounded.reshape(value.shape), entry
            return early[name][0]

        step = Step(count, leaf.path, self.shared, self._weights(leaf, dtype), as_stored)
        grad = leaf.values.astype(dtype)
        if self.squares:
            grad = squarable(grad)
            gathers = leaf.is_sparse and len(grad) < leaf.update.num_rows
            grad = computed_apart(grad) if gathers else grad
        update, new = self._checked(self.in_force(dtype).apply(grad, slots, step), leaf, slots)
        done = {name: entry[name] for name, (x, entry) in early.items() if new[name] is x}
        rest = {name: x for name, x in new.items() if name not in done}
        return update.astype(dtype), done | (store.encoded(leaf, rest, place) if store else {})

    def _update_alike(self, members: list[tuple[Leaf, Arrays]]) -> None:
        """Dense leaves of one type, for which the rule is traced once."""
        first, stored = members[0]
        # Cached now, so that the cache holds nothing from inside the template's trace.
        self.in_force(self.store.dtype(first) if self.store else first.dtype)

        def step(place: Array, arrays: Any) -> tuple[Array, Arrays]:
            return self._step(Leaf(first.path, *arrays[:2]), place, arrays[2])

        count = len(self.store.positions) if self.store else 1
        traced = template(step, count, (first.param, first.update, stored))
        # A rule with no slots joins the kernel that applies its update, and would gain nothing.
        run = over_group(traced, may_stack=bool(stored))
        for group in in_groups(members):
            places = [np.uint32(self._place(leaf)) for leaf, _ in group]
            results = run(places, [(leaf.param, leaf.update, stored) for leaf, stored in group])
            for (leaf, _), result in zip(group, results, strict=True):
                self._finish(leaf, *result)

    def _caught_up(self, leaf: Leaf, stored: Arrays, store: SlotStore) -> Arrays:
        dtype = store.dtype(leaf)
        slots = store.decoded(leaf, stored, dtype)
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
