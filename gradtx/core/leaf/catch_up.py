"""Making up, in closed form, for the steps that rows have missed.

Each rule gives its own part: ``idle`` for its slots, ``drift`` for the movement, or ``factor`` for
a scaling. Here the parts are combined, from each row's stamps: the step counts and the total weight
decay at its last touch.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core.leaf.hyperparameters import bound, resolve
from gradtx.core.leaf.link import Link, Numbers, leaf_count
from gradtx.core.spec.gap import Gap
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import OVERRIDES, Arrays, incremented

CLOCK = "catch_up"
LAST_STEP, LAST_TREE_STEP, LOG_DECAY = "last_step", "last_tree_step", "log_decay"


class Time(NamedTuple):
    """The clock's numbers for the whole tree.

    Attributes:
        tree_count: The tree's steps before this one, as ``leaf_counts`` has each leaf's.
        decay_before: Under weight decay, each leaf's sum of ``log(1 - rate * decay)`` so far.
        decay_after: The same with this step's.
    """

    tree_count: Array
    leaf_counts: Array
    decay_before: Array | None
    decay_after: Array | None


@dataclasses.dataclass
class Absence:
    """What some rows have missed since they were stamped. Arrays have the parameter's rank."""

    time: Time
    place: Any
    stamps: Arrays
    enabled: Array | None

    def __post_init__(self) -> None:
        self.count = leaf_count(self.time.leaf_counts, self.place)
        missed = self.count - self.stamps[LAST_STEP]
        self.missed = missed if self.enabled is None else jnp.where(self.enabled, missed, 0)

    def restamped(self, steps: int) -> Arrays:
        """The stamps of rows that are up to date, ``steps`` from now."""
        touched = bool(steps) | (self.missed > 0)
        tree_step = incremented(self.time.tree_count, steps)
        stamps = {
            LAST_STEP: incremented(self.count, steps),
            LAST_TREE_STEP: jnp.where(touched, tree_step, self.stamps[LAST_TREE_STEP]),
        }
        if self.time.decay_after is not None:
            stamps[LOG_DECAY] = self.time.decay_after[self.place]
        return {name: jnp.broadcast_to(x, self.missed.shape) for name, x in stamps.items()}

    def faded(
        self, link: Link, numbers: Numbers, place: Any, slots: Arrays, weights: Callable[[], Array]
    ) -> Arrays:
        """A rule's slots after the missed steps."""
        gap = Gap(self.missed, leaf_count(numbers.leaf_counts, place), link.dtype, weights)
        faded = bound(link.rule, numbers.in_force).idle(slots, gap)
        return {name: jnp.where(self.missed > 0, faded[name], old) for name, old in slots.items()}

    def movements(
        self,
        links: Sequence[Link],
        numbers: Mapping[str, Numbers],
        places: Mapping[str, Any],
        slots: Mapping[str, Arrays],
        weights: Callable[[str], Array],
        dtype: Any,
    ) -> list[Array]:
        """How far momentum and weight decay moved the rows in the missed steps."""
        log_decay = jnp.zeros(self.missed.shape, dtypes.real(dtype))
        if self.time.decay_before is not None:
            total = self.time.decay_before[self.place].astype(log_decay.dtype)
            log_decay = jnp.where(self.missed > 0, total - self.stamps[LOG_DECAY], 0)

        def coasted(link: Link, later: Sequence[Link]) -> Array:
            own, gain = numbers[link.key], self._gain(later, numbers, link.dtype, log_decay.dtype)
            count = leaf_count(own.leaf_counts, places[link.key])
            gap = Gap(self.missed, count, link.dtype, lambda: weights(link.key), gain, log_decay)
            return bound(link.rule, own.in_force).drift(slots[link.key], gap)

        moves = [coasted(x, links[n + 1 :]) for n, x in enumerate(links) if x.role is Idle.COASTS]
        decays = [link for link in links if link.role is Idle.DECAYS]
        return moves + [jnp.expm1(log_decay) * weights(link.key) for link in decays[:1]]

    def _gain(
        self, later: Sequence[Link], numbers: Mapping[str, Numbers], dtype: Any, real: Any
    ) -> Callable[[Array], Any]:
        """From a lag, to what the later rules multiplied the update by at that missed step."""
        since = self.time.tree_count - self.stamps[LAST_TREE_STEP]
        # Where None gradients made the leaf skip some of the tree's steps, spread them evenly.
        stride = (since / jnp.maximum(self.missed, 1)).astype(real)

        def factor(link: Link, ago: Array) -> Any:
            own = numbers[link.key]
            if own.overrides is None:
                return bound(link.rule, own.in_force).factor()
            then = jnp.maximum(own.tree_count - ago, 0)
            values = resolve(link.rule, link.name, {OVERRIDES: own.overrides}, dtype, then)
            return bound(link.rule, values).factor()

        def gain(lag: Array) -> Any:
            ago = since[None] - jnp.round((lag - 1) * stride[None]).astype(jnp.int32)
            return math.prod(factor(x, ago) for x in later if x.role is Idle.SCALES)

        return gain
