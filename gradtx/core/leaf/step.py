"""A run of rules on one leaf: decode the slots, catch up, fold the rules' ``apply``, and encode."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core.leaf.catch_up import CLOCK, Absence, Time
from gradtx.core.leaf.codec import Format
from gradtx.core.leaf.hyperparameters import bound
from gradtx.core.leaf.link import Link, Numbers, applied, noise_for
from gradtx.core.leaf.squares import squarable
from gradtx.core.spec.marks import DRIFT, GUARDED, marked
from gradtx.core.spec.slots import Arrays, Shape
from gradtx.core.spec.step import Step
from gradtx.paths import Path, quote
from gradtx.sparse.indexing import per_row


class Scalars(NamedTuple):
    """The numbers that leaves of one type share.

    Attributes:
        factors: What the gradient is multiplied by first, such as the result of a global clip.
        enabled: Whether the leaf has a gradient, where that is only known at run time.
    """

    numbers: Mapping[str, Numbers]
    time: Time | None
    factors: tuple[Array, ...]
    enabled: Array | None


class Inputs(NamedTuple):
    """A whole leaf, or the same rows of each of its arrays.

    Attributes:
        drift: How far an inner optimizer's catch-up has moved the parameter.
        slots: For each link's key and for the clock, its arrays as they are stored.
        indices: For the axes of each narrow slot, each element's index in the whole slot.
        real_rows: Which rows are not padding, where some may be.
    """

    grad: Array
    param: Array | None
    drift: Array | None
    slots: Mapping[str, Arrays]
    indices: Mapping[Shape, Array]
    real_rows: Array | None


class Outputs(NamedTuple):
    """The update, the catch-up's movement that is still to join it, and the slots that changed."""

    update: Array | None
    drift: Array | None
    slots: Mapping[str, Arrays]


@dataclasses.dataclass(frozen=True)
class LeafStep:
    """The pure function ``step(scalars, places, inputs) -> outputs``, for one type of leaf.

    ``places`` has the leaf's position in each stage's ``leaf_counts``.

    Attributes:
        stamps: The formats of the clock's slots, under catch-up.
        stamping: Whether this run moves and stamps the rows. Earlier ones only fade their slots.
        flushing: Whether it only catches up, and takes no step.
        is_final: Whether no later stage reads its update, so that the drift can join that now.
        path: A leaf of this type, for errors and for ``Step.path``.
    """

    links: tuple[Link, ...]
    stamps: tuple[Format, ...] = ()
    stamping: bool = False
    flushing: bool = False
    is_final: bool = False
    path: Path = dataclasses.field(default=(), compare=False)

    @property
    def formats(self) -> dict[str, tuple[Format, ...]]:
        return {**{link.key: link.formats for link in self.links}, CLOCK: self.stamps}

    def __call__(
        self,
        scalars: Scalars,
        places: Mapping[str, Any],
        inputs: Inputs,
        step_type: Callable[..., Step] = Step,
    ) -> Outputs:
        rank, drift = inputs.grad.ndim, inputs.drift
        known = (x.dtype for x in (inputs.grad, inputs.param) if x is not None)
        dtype = dtypes.wide(*known)
        update = rescaled(inputs.grad, scalars.factors, dtype)
        slots = {link.key: link.decode(inputs.slots.get(link.key, {}), rank) for link in self.links}
        stored: dict[str, Arrays] = {}

        def weights(reader: str, dtype: Any = dtype) -> Array:
            if inputs.param is None:
                raise missing_params_error(reader, self.path)
            param = inputs.param.astype(dtype)
            return param if drift is None else (param + drift).astype(dtype)

        def without_padding(update: Array) -> Array:
            real = inputs.real_rows
            return update if real is None else jnp.where(per_row(real, rank), update, 0)

        absence = None
        if scalars.time is not None:
            stamps = {x.name: x.decode(inputs.slots[CLOCK], rank, dtype) for x in self.stamps}
            absence = Absence(scalars.time, places[CLOCK], stamps, scalars.enabled)
        if absence and self.stamping:
            now = absence.restamped(int(not self.flushing))
            stored[CLOCK] = {x.name: x.encode(now[x.name])[x.name] for x in self.stamps}
            moves = absence.movements(self.links, scalars.numbers, places, slots, weights, dtype)
            drift = marked(sum(moves[1:], moves[0]), DRIFT) if moves else drift

        for link in self.links:
            numbers, place, own = scalars.numbers[link.key], places.get(link.key), slots[link.key]
            param = functools.partial(weights, link.label, link.dtype)
            noise = noise_for(link.name, numbers.leaf_counts, place, inputs.indices)
            if absence and link.role and own:
                own = absence.faded(link, numbers, place, own, param)
            if absence and self.flushing:
                new = {k: x for f in link.formats for k, x in f.encode(own[f.name], noise).items()}
                stored[link.key] = _where_missed(
                    absence.missed, new, inputs.slots.get(link.key, {})
                )
                continue
            grad = update.astype(link.dtype)
            grad = marked(squarable(grad), GUARDED) if link.guards else grad
            step = step_type(link.count(numbers, place), self.path, numbers.shared, param)
            rule = bound(link.rule, numbers.in_force)
            update, stored[link.key] = applied(link, rule, grad, own, step, noise, self.path)
            update = without_padding(update)

        stored = {key: arrays for key, arrays in stored.items() if arrays}
        if scalars.enabled is not None:
            old = {key: inputs.slots[key] for key in stored}
            update = jnp.where(scalars.enabled, update, 0)
            stored = jax.tree.map(functools.partial(jnp.where, scalars.enabled), stored, old)
        if self.is_final and drift is not None:
            update, drift = without_padding(update + drift), None
        return Outputs(None if self.flushing else update, drift, stored)


def rescaled(grad: Array, factors: tuple[Array, ...], dtype: Any) -> Array:
    """The gradient times each factor in turn, since their product may be out of range."""
    if not factors:
        return grad
    return functools.reduce(jnp.multiply, factors, grad.astype(dtype)).astype(dtype)


def missing_params_error(reader: str, path: Path) -> ValueError:
    return ValueError(
        f"{reader} needs the parameters, to update {quote(path)}. "
        "Call update(grads, state, params)."
    )


def _where_missed(missed: Array, new: Arrays, old: Arrays) -> Arrays:
    """Rows that are up to date keep their bits."""
    stacked = math.prod(missed.shape[1:]) > 1
    rows = missed.reshape(missed.shape[: 1 + stacked]) > 0

    def lagging(x: Array) -> Array:
        # The scales of stacked tables have each row's blocks side by side.
        own = jnp.repeat(rows, x.shape[1] // rows.shape[1], 1) if stacked else rows
        return per_row(own, x.ndim)

    return {key: jnp.where(lagging(x), x, old[key]) for key, x in new.items()}
