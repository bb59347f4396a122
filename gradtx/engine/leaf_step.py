"""The step of one leaf: decode the slots, catch up, apply each rule in turn, and encode.

It is a pure function of arrays, and knows nothing of trees, ids or devices.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import DType
from gradtx.base.paths import Path, quote
from gradtx.engine.rule_step import STATIC, Position, RuleStep
from gradtx.rule.slots import CLOCK, Arrays, Shape
from gradtx.rule.step import Step
from gradtx.sparse import indexing
from gradtx.sparse.bags import Bags
from gradtx.sparse.exchange import Owners
from gradtx.sparse.rows import SparseRows, depth_of, leading_sizes
from gradtx.storage.codec import SCALES, Format
from gradtx.storage.rounding import element_index
from gradtx.storage.weights import followed

T = TypeVar("T")
"""An array, or the node that stands for it in a traced step."""


class Goal(enum.Enum):
    """What a step is to return."""

    NEXT_STAGE = enum.auto()
    """An update that later stages will change."""

    UPDATE = enum.auto()
    """The finished update."""

    PARAM = enum.auto()
    """The new parameter, or else the finished update, as the back end prefers."""

    FLUSH = enum.auto()
    """As ``PARAM``, but the rows only catch up, and the gradient is not read."""

    READ = enum.auto()
    """The caught-up parameter, not yet rounded, in place of an update. Nothing is stored."""


APPLIED = Goal.PARAM, Goal.FLUSH
"""The goals for which a back end may add the update to the parameter."""

COEFFICIENT = "gradtx.coefficient"
"""The label, in a jaxpr, of a number for each row that was looked up in ``LeafArrays.history``."""


class LeafArrays(NamedTuple, Generic[T]):
    """The arrays of one leaf, before a step or after it. A result holds only what changed.

    Attributes:
        update: The gradient, or the update so far. For a back end it may be ``SparseRows`` with a
            vector of ids, which may repeat, and are each inside the table or padding.
        slots: The stored arrays of each stage.
        param: The parameter.
        drift: How far catch-up has moved the parameter, if that is still to be added to the update.
            It has the shape of the update, or of its coalesced values.
        rounded: If ``param`` is a master copy, the model's parameter, which may have been edited.
        history: The flat table in which catch-up looks up each row's coefficients.
        seed: The seed for rounding the new parameter, if it is narrow.
        bags: The bags of a sparse gradient, which a back end may read in place of its values. For
            ``Goal.READ``, the bags over which to sum the rows. The result is then an array.
        indices: From ``LeafStep.inputs``: each element's flat index in its whole slot, which seeds
            stochastic rounding. There is one array for each set of axes that a narrow slot keeps.
        real_rows: From ``LeafStep.inputs``: which rows of a sparse step are not padding.
    """

    update: Any
    slots: Mapping[str, dict[str, T]] = {}
    param: T | None = None
    drift: T | None = None
    rounded: T | None = None
    history: T | None = None
    seed: T | None = None
    bags: Bags | None = None
    indices: Mapping[Shape, T] = {}
    real_rows: T | None = None


class CaughtUp(NamedTuple):
    """Some rows of a leaf, after the steps that they missed.

    Attributes:
        drift: How far those steps moved the weights, or ``None`` if no rule moves them.
        slots: The caught-up slots of each rule, decoded.
        stored: The new timestamps, and the encoded slots of the rules that take no step now.
    """

    drift: Array | None
    slots: dict[str, Arrays]
    stored: dict[str, Arrays]


class RowCatchUp(Protocol):
    """Brings the rows of a step up to date, before the rules see them. It is a pytree."""

    @property
    def resting(self) -> tuple[RuleStep, ...]:
        """The rules whose slots catch up in this step, and that do not run in it."""

    @property
    def stamp(self) -> Format:
        """How the rows' timestamps are stored."""

    def __call__(
        self,
        rules: Mapping[str, RuleStep],
        positions: Mapping[str, Position],
        inputs: LeafArrays[Array],
        slots: Mapping[str, Arrays],
        weights: Array | None,
    ) -> CaughtUp: ...


class Paths(tuple[Path, ...]):
    """Paths that all compare equal, so that leaves of one type share a compiled step."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Paths)

    def __hash__(self) -> int:
        return 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeafStep:
    """One pass over each of the leaves of one type. It is a pytree of the numbers that they share.

    Attributes:
        rules: The rules to apply, in order.
        factors: Multipliers to apply to the gradient first, such as the result of a global clip.
        catch_up: The catch-up to do before the rules, if any.
        enabled: Whether the leaves take this step, if that is known only at run time.
        positions: For each stage with slots, a ``uint32`` vector with each leaf's position in that
            stage's ``leaf_counts``.
        goal: What the step returns.
        paths: Each leaf's path, for error messages and for ``Step.path``.
        owners: The devices that hold the leaves' rows, if those are split.
    """

    rules: tuple[RuleStep, ...] = ()
    factors: tuple[Array, ...] = ()
    catch_up: RowCatchUp | None = None
    enabled: Array | None = None
    positions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    goal: Goal = dataclasses.field(default=Goal.NEXT_STAGE, metadata=STATIC)
    paths: Paths = dataclasses.field(default=Paths(), metadata=STATIC)
    owners: Owners | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def all_rules(self) -> tuple[RuleStep, ...]:
        return (*self.catch_up.resting, *self.rules) if self.catch_up else self.rules

    @property
    def formats(self) -> dict[str, tuple[Format, ...]]:
        """How each stage's slots are stored."""
        clock = {CLOCK: (self.catch_up.stamp,)} if self.catch_up else {}
        return {rule.key: rule.formats for rule in self.all_rules if rule.formats} | clock

    def only(self, numbers: list[int]) -> "LeafStep":
        """Returns the step of some of the leaves."""
        if len(numbers) == len(self.paths):
            return self
        positions = {key: vector[np.array(numbers)] for key, vector in self.positions.items()}
        paths = Paths(self.paths[n] for n in numbers)
        return dataclasses.replace(self, positions=positions, paths=paths)

    def has_rows(self, stage: str, key: str) -> bool:
        """Tells whether a stage's stored array keeps the parameter's first axis."""
        return any(key in each.keys and each.axes[:1] == (0,) for each in self.formats[stage])

    def inputs(self, leaf: LeafArrays[Array], table_ids: Array | None = None) -> LeafArrays[Array]:
        """Returns a leaf's whole arrays, or for a coalesced sparse gradient its rows of each.

        If the arrays are one device's shard, ``table_ids`` are the rows' ids in the whole table.
        """
        rows = leaf.update if isinstance(leaf.update, SparseRows) else None
        ids, grad = (None, leaf.update) if rows is None else (rows.indices, rows.values)

        def read(array: Array, stage: str = "", key: str = "") -> Array:
            if rows is None or (stage and not self.has_rows(stage, key)):
                return jnp.asarray(array)
            return indexing.read_rows(split_by_row(key, array, rows), rows.indices, depth_of(rows))

        slots = {
            stage: {key: read(array, stage, key) for key, array in arrays.items()}
            for stage, arrays in leaf.slots.items()
        }
        coded = {x.axes for of_stage in self.formats.values() for x in of_stage if x.needs_noise}
        numbers = ids if table_ids is None else table_ids
        param, rounded = (None if x is None else read(x) for x in (leaf.param, leaf.rounded))
        return leaf._replace(
            update=grad,
            slots=slots,
            param=param,
            rounded=rounded,
            seed=None,
            bags=None,
            indices={axes: element_index([grad.shape[x] for x in axes], numbers) for axes in coded},
            real_rows=None if ids is None else ids != indexing.PADDING,
        )

    def __call__(
        self,
        inputs: LeafArrays[Array],
        positions: Mapping[str, Position],
        step_type: Callable[..., Step] = Step,
    ) -> LeafArrays[Array]:
        """Steps the ``inputs`` of the leaf at these ``positions``."""
        rank, drift, path = inputs.update.ndim, inputs.drift, self.paths[0]
        dtype = dtypes.wide(*(x.dtype for x in (inputs.update, inputs.param) if x is not None))
        update = inputs.update
        if self.goal in (Goal.FLUSH, Goal.READ):
            update = jnp.zeros(update.shape, dtype)
        elif self.factors:  # One at a time, since their product may be out of range.
            update = functools.reduce(jnp.multiply, self.factors, update.astype(dtype))
            update = update.astype(dtype)
        with_slots = {rule.key: rule for rule in self.all_rules if rule.leaf_counts is not None}
        slots = {key: x.decode(inputs.slots[key], rank) for key, x in with_slots.items()}
        stored: dict[str, Arrays] = {}

        def weights(reader: str, dtype: DType = dtype) -> Array:
            if inputs.param is None:
                raise missing_params_error(reader, path)
            own = inputs.param if inputs.rounded is None else followed(inputs.param, inputs.rounded)
            param = own.astype(dtype)
            return param if drift is None else (param + drift).astype(dtype)

        def without_padding(update: Array) -> Array:
            real = inputs.real_rows
            return update if real is None else jnp.where(indexing.per_row(real, rank), update, 0)

        if self.catch_up:
            old = None if inputs.param is None else weights(CLOCK)
            rows = self.catch_up(with_slots, positions, inputs, slots, old)
            slots, stored = slots | rows.slots, rows.stored
            drift = drift if rows.drift is None else rows.drift.astype(dtype)
            if self.goal is Goal.READ:
                return LeafArrays(weights(CLOCK))
        for rule in self.rules:
            position, param = (
                positions.get(rule.key),
                functools.partial(weights, rule.label, rule.dtype),
            )
            step = step_type(rule.count(position), path, rule.shared, param, rule.split_over)
            own = slots[rule.key] if rule.formats else {}
            update, new = rule(update, own, step, rule.noise(position, inputs.indices), path)
            update = without_padding(update)
            stored |= {rule.key: new} if new else {}
        if self.enabled is not None:
            before = {key: inputs.slots[key] for key in stored}
            update = jnp.where(self.enabled, update, 0)
            stored = jax.tree.map(functools.partial(jnp.where, self.enabled), stored, before)
            drift = None if drift is None else jnp.where(self.enabled, drift, 0)
        if self.goal is not Goal.NEXT_STAGE and drift is not None:
            update, drift = without_padding(update + drift), None
        return LeafArrays(update, stored, drift=drift)


def split_by_row(key: str, array: Array, rows: SparseRows) -> Array:
    """Gives a stored array the leading axes of ``rows``, so that it can be indexed by their ids.

    Only the block scales of stacked tables need this: they are ``[fields, vocabulary * blocks]``.
    """
    is_merged = depth_of(rows) == 2 and key.endswith(SCALES)
    return array.reshape(*leading_sizes(rows.num_rows), -1) if is_merged else array


def missing_params_error(reader: str, path: Path) -> ValueError:
    return ValueError(
        f"{reader} needs the parameters, to update {quote(path)}. "
        "Call update(grads, state, params)."
    )
