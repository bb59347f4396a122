"""The step of one leaf: decode the slots, catch up, apply each rule in turn, and encode."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import DType
from gradtx.base.paths import Path, quote
from gradtx.catch_up.rows import CLOCK, HISTORY, CatchUp, ClockValues
from gradtx.engine.rule_step import LeafIndex, Link, RuleScalars, apply_rule, noise_for
from gradtx.rule.hyperparameters import with_current_values
from gradtx.rule.marks import GUARDED, marked
from gradtx.rule.slots import Arrays, Shape
from gradtx.rule.squares import clip_for_squaring
from gradtx.rule.step import Arithmetic, Step
from gradtx.sparse.indexing import per_row
from gradtx.storage.codec import Format
from gradtx.storage.weights import followed

T = TypeVar("T")
"""An array, or the node that stands for it in a traced step."""


class Scalars(NamedTuple):
    """The traced values that all leaves of one type share.

    Attributes:
        numbers: Each link's hyperparameters and step counts, by the link's key.
        time: The clock's values, if the rows catch up.
        factors: Multipliers to apply to the gradient first, such as the result of a global clip.
        enabled: Whether the leaf has a gradient, if that is known only at run time.
    """

    numbers: Mapping[str, RuleScalars]
    time: ClockValues | None
    factors: tuple[Array, ...]
    enabled: Array | None


class Inputs(NamedTuple, Generic[T]):
    """A leaf's whole arrays, or in a sparse step the same rows of each array.

    Attributes:
        drift: How far the catch-up of an earlier run or inner optimizer has moved the parameter.
        slots: The stored arrays of each link, of the clock and of the history.
        indices: Each element's flat index in its whole slot, which seeds stochastic rounding. There
            is one array for each set of axes that a narrow slot keeps.
        real_rows: In a sparse step, which rows are not padding.
        rounded: If ``param`` is a master copy, the model's parameter, which may have been edited.
    """

    grad: T
    param: T | None
    drift: T | None
    slots: Mapping[str, dict[str, T]]
    indices: Mapping[Shape, T]
    real_rows: T | None
    rounded: T | None


class Outputs(NamedTuple, Generic[T]):
    """The result of a leaf's step.

    Attributes:
        drift: How far catch-up moved the parameter, if that is still to be added to the update.
        slots: The stored arrays that changed.
    """

    update: T
    drift: T | None
    slots: Mapping[str, dict[str, T]]


@dataclasses.dataclass(frozen=True)
class LeafStep:
    """The pure function ``step(scalars, leaf_indices, inputs) -> outputs``, for one type of leaf.

    ``leaf_indices`` gives the leaf's position in each stage's ``leaf_counts``.

    Attributes:
        links: The rules to apply, in order.
        catch_up: The catch-up to do before the rules, if any.
        is_flush: Whether the step only catches up. It then has no links, and reads no gradient.
        only_reads: Whether the step stores nothing, and returns the caught-up parameter, not yet
            rounded, in place of an update.
        is_final: Whether no later stage reads the update, so that the drift can be added to it now.
        path: The path of one leaf of this type, for error messages and for ``Step.path``.
    """

    links: tuple[Link, ...]
    catch_up: CatchUp | None = None
    is_flush: bool = False
    only_reads: bool = False
    is_final: bool = False
    path: Path = dataclasses.field(default=(), compare=False)

    @property
    def all_links(self) -> dict[str, Link]:
        """This run's links, and the links of later runs whose slots catch up here."""
        parts = self.catch_up.parts if self.catch_up else ()
        return {link.key: link for link in (*parts, *self.links)}

    @property
    def rules(self) -> tuple[Arithmetic, ...]:
        return tuple(link.rule for link in self.all_links.values())

    @property
    def formats(self) -> dict[str, tuple[Format, ...]]:
        clock = {CLOCK: (self.catch_up.stamp,), HISTORY: ()} if self.catch_up else {}
        return {**{key: link.formats for key, link in self.all_links.items()}, **clock}

    def __call__(
        self,
        scalars: Scalars,
        leaf_indices: Mapping[str, LeafIndex],
        inputs: Inputs[Array],
        step_type: Callable[..., Step] = Step,
    ) -> Outputs[Array]:
        rank, drift = inputs.grad.ndim, inputs.drift
        known = (x.dtype for x in (inputs.grad, inputs.param) if x is not None)
        dtype = dtypes.wide(*known)
        update = rescaled(inputs.grad, scalars.factors, dtype)
        if self.is_flush:
            update = jnp.zeros(update.shape, dtype)
        links = self.all_links
        slots = {key: link.decode(inputs.slots.get(key, {}), rank) for key, link in links.items()}
        stored: dict[str, Arrays] = {}

        def weights(reader: str, dtype: DType = dtype) -> Array:
            if inputs.param is None:
                raise missing_params_error(reader, self.path)
            own = inputs.param if inputs.rounded is None else followed(inputs.param, inputs.rounded)
            param = own.astype(dtype)
            return param if drift is None else (param + drift).astype(dtype)

        def noise(link: Link) -> Callable[[Format], Array]:
            counts = scalars.numbers[link.key].leaf_counts
            return noise_for(link.name, counts, leaf_indices.get(link.key), inputs.indices)

        def without_padding(update: Array) -> Array:
            real = inputs.real_rows
            return update if real is None else jnp.where(per_row(real, rank), update, 0)

        if self.catch_up and scalars.time:
            stamps = self.catch_up.stamp.decode(inputs.slots[CLOCK], rank, dtype)
            record = scalars.time, leaf_indices[CLOCK], stamps, inputs.slots[HISTORY][HISTORY]
            old = None if inputs.param is None else weights(CLOCK)
            rows = self.catch_up(*record, scalars.numbers, slots, old)
            slots, stored[CLOCK] = slots | rows.slots, rows.stamps
            drift = drift if rows.drift is None else rows.drift.astype(dtype)
            if self.only_reads:
                return Outputs(weights(CLOCK), None, {})
            for key in sorted(links.keys() - {link.key for link in self.links}):
                encoded = (
                    x.encode(slots[key][x.name], noise(links[key])) for x in links[key].formats
                )
                new = {name: array for arrays in encoded for name, array in arrays.items()}
                stored[key] = _where_lagging(rows.lagging, new, inputs.slots[key])

        for link in self.links:
            numbers, leaf_index = scalars.numbers[link.key], leaf_indices.get(link.key)
            param = functools.partial(weights, link.label, link.dtype)
            grad = update.astype(link.dtype)
            grad = marked(clip_for_squaring(grad), GUARDED) if link.guards else grad
            step = step_type(
                link.count(numbers, leaf_index),
                self.path,
                numbers.shared,
                param,
                split_over=link.split_over,
            )
            rule = with_current_values(link.rule, numbers.in_force)
            update, stored[link.key] = apply_rule(
                link, rule, grad, slots[link.key], step, noise(link), self.path
            )
            update = without_padding(update)

        stored = {key: arrays for key, arrays in stored.items() if arrays}
        if scalars.enabled is not None:
            before = {key: inputs.slots[key] for key in stored}
            update = jnp.where(scalars.enabled, update, 0)
            stored = jax.tree.map(functools.partial(jnp.where, scalars.enabled), stored, before)
            drift = None if drift is None else jnp.where(scalars.enabled, drift, 0)
        if self.is_final and drift is not None:
            update, drift = without_padding(update + drift), None
        return Outputs(update, drift, stored)


def rescaled(grad: Array, factors: tuple[Array, ...], dtype: DType) -> Array:
    """Multiplies the gradient by each factor in turn, since their product may be out of range."""
    if not factors:
        return grad
    return functools.reduce(jnp.multiply, factors, grad.astype(dtype)).astype(dtype)


def missing_params_error(reader: str, path: Path) -> ValueError:
    return ValueError(
        f"{reader} needs the parameters, to update {quote(path)}. "
        "Call update(grads, state, params)."
    )


def _where_lagging(lagging: Array, new: Arrays, old: Arrays) -> Arrays:
    """Takes the new slots only for lagging rows, so that up-to-date rows keep their exact bits."""
    stacked = math.prod(lagging.shape[1:]) > 1
    rows = lagging.reshape(lagging.shape[: 1 + stacked])

    def lags(x: Array) -> Array:
        # The scales of stacked tables have each row's blocks side by side.
        mask = jnp.repeat(rows, x.shape[1] // rows.shape[1], 1) if stacked else rows
        return per_row(mask, x.ndim)

    return {key: jnp.where(lags(x), x, old[key]) for key, x in new.items()}
