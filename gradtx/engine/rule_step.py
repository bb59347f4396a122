"""One rule's part in the step of a leaf: the call of its ``apply``, and what surrounds that."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx.base import dtypes, jaxprs
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Path, join, quote
from gradtx.rule.arithmetic import clip_for_squaring
from gradtx.rule.hyperparameters import InForce, is_constant, with_current_values
from gradtx.rule.idle import Idle
from gradtx.rule.shards import check_no_local_reduction
from gradtx.rule.slots import Arrays, Shape, incremented
from gradtx.rule.step import Arithmetic, Step
from gradtx.storage import narrow
from gradtx.storage.codec import Format
from gradtx.storage.rounding import hashed_noise, seed_of

Position: TypeAlias = int | np.integer | Array
"""A leaf's position in a stage's ``leaf_counts``."""

Noise: TypeAlias = Callable[[Format], Array]
"""Gives the noise with which a narrow slot is rounded in this step."""

STATIC = {"static": True}
"""Marks a field of a pytree that holds no arrays."""

GUARDED = "gradtx.guarded"
"""The label, in a jaxpr, of a gradient that has been clamped so that its square cannot overflow."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleStep:
    """One rule on one type of leaf. It is a pytree of the first four fields.

    Attributes:
        in_force: The current hyperparameters.
        shared: The numbers that the rule keeps for the whole tree.
        tree_count: How many steps the whole tree took before this one.
        leaf_counts: How many steps each leaf took before this one, if the rule has slots.
        rule: The rule, with zeros for its hyperparameters.
        key: The stage's key in the state.
        name: The stage's name, which seeds the stochastic rounding of its slots.
        label: The rule's name in error messages.
        dtype: The dtype that the rule computes in.
        formats: How each of its slots is stored.
        role: What the rule does to a row with no gradient.
        guards: Whether the rule squares the gradient, which must first be clipped to a safe range.
        merges_stack: Whether the arrays are stacked tables, which the rule must see as one table.
        needs_whole_leaf: Whether the rule may mix rows.
        runs_alone: Whether it needs a pass over the leaf that no other rule shares.
        split_over: The ``shard_map`` axes that split the leaf in a way that the rule may notice.
    """

    in_force: InForce
    shared: Arrays
    tree_count: Array
    leaf_counts: Array | None
    rule: Arithmetic = dataclasses.field(metadata=STATIC)
    key: str = dataclasses.field(metadata=STATIC)
    name: str = dataclasses.field(metadata=STATIC)
    label: str = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)
    formats: tuple[Format, ...] = dataclasses.field(metadata=STATIC)
    role: Idle = dataclasses.field(metadata=STATIC)
    guards: bool = dataclasses.field(metadata=STATIC)
    merges_stack: bool = dataclasses.field(metadata=STATIC)
    needs_whole_leaf: bool = dataclasses.field(metadata=STATIC)
    runs_alone: bool = dataclasses.field(metadata=STATIC)
    split_over: MeshAxes = dataclasses.field(metadata=STATIC)

    @property
    def current(self) -> Arithmetic:
        """The rule with this step's hyperparameters."""
        return with_current_values(self.rule, self.in_force)

    @property
    def is_reusable(self) -> bool:
        """Whether an equal rule always computes the same function, as gradtx's own do."""
        return is_constant(self.rule)

    def decode(self, stored: Arrays, rank: int) -> Arrays:
        return {each.name: each.decode(stored, rank, self.dtype) for each in self.formats}

    def count(self, position: Position | None) -> Array:
        """Returns the number of the current step, counted from 1, as a float."""
        before = self.tree_count
        if self.leaf_counts is not None and not self.rule.global_step:
            before = jnp.asarray(self.leaf_counts)[position]
        return incremented(jnp.asarray(before)).astype(dtypes.real(self.dtype))

    def noise(self, position: Position | None, indices: Mapping[Shape, Array]) -> Noise:
        return functools.partial(slot_noise, self.name, self.leaf_counts, position, indices)

    def __call__(
        self, update: Array, slots: Arrays, step: Step, noise: Noise, path: Path
    ) -> tuple[Array, Arrays]:
        """Calls the rule's ``apply``, and returns the update and the new slots, encoded.

        Whatever ``apply`` computes from a new bfloat16 slot is computed from the rounded value. The
        update then depends only on the stored slot and not on the old one, so XLA can overwrite the
        slot in place.
        """
        formats, stored = {each.name: each for each in self.formats}, {}
        grad = update.astype(self.dtype)
        grad = checkpoint_name(clip_for_squaring(grad), GUARDED) if self.guards else grad
        given = _as_one_table(grad, slots, step) if self.merges_stack else (grad, slots, step)
        apply = functools.partial(self.current.apply, *given)

        def checked(result: object) -> tuple[Array, Arrays]:
            update, new = _checked_result(result, *given[:2], type(self.rule).__name__, path)
            return update.reshape(grad.shape), {
                k: x.reshape(slots[k].shape) for k, x in new.items()
            }

        def as_stored(name: str, value: Array) -> Array:
            stored[name] = formats[name].encode(value, noise)
            return formats[name].decode(stored[name], value.ndim, value.dtype).astype(value.dtype)

        if self.split_over:
            check_no_local_reduction(lambda: checked(apply()), self.label, path, self.split_over)
        if rounded := [x.name for x in self.formats if x.coded and x.dtype == narrow.BITS]:
            update, new = _with_slots_replaced(lambda: checked(apply()), rounded, as_stored)
        else:
            update, new = checked(apply())
        stored |= {k: formats[k].encode(x, noise) for k, x in new.items() if k not in stored}
        return update.astype(self.dtype), {k: x for own in stored.values() for k, x in own.items()}


def slot_noise(
    stage_name: str, counts: Any, position: Any, indices: Mapping[Shape, Array], slot: Format
) -> Array:
    seed = seed_of(join((stage_name, slot.name)), jnp.asarray(counts)[position], position)
    return hashed_noise(seed, indices[slot.axes])


def _with_slots_replaced(
    apply: Callable[[], tuple[Array, Arrays]],
    names: list[str],
    replace: Callable[[str, Array], Array],
) -> tuple[Array, Arrays]:
    """Runs ``apply()`` so that each use of a named new slot sees ``replace(name, slot)``."""
    try:
        closed, shapes = jax.make_jaxpr(apply, return_shape=True)()
    except jax.errors.JAXTypeError:  # Outside jit, a rule may branch on its arrays.
        return apply()
    if closed.effects:
        return apply()
    outputs, structure = jaxprs.graph(closed, []), jax.tree.structure(shapes)
    _, slots = jax.tree.unflatten(structure, outputs)
    replaced = {slots[name]: name for name in names}
    values = jaxprs.evaluate(
        outputs, {}, lambda node, x: replace(replaced[node], x) if node in replaced else x
    )
    return jax.tree.unflatten(structure, map(jnp.asarray, values))


def _as_one_table(grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays, Step]:
    """Merges the first two axes of stacked tables, ``[fields, vocabulary, ...]``, into one."""

    def merged(x: Array) -> Array:
        return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    flat_step = copy.copy(step)  # dataclasses.replace would count as reading step.path.
    object.__setattr__(flat_step, "_param", lambda: merged(step.param))
    return merged(grad), jax.tree.map(merged, slots), flat_step


def _checked_result(
    result: object, grad: Array, slots: Arrays, name: str, path: Path
) -> tuple[Array, Arrays]:
    """Checks the form of what ``apply`` returned for ``grad`` and ``slots``."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{name}.apply must return (update, dict of new slots).")
    update, new = result
    if set(new) != set(slots):
        raise ValueError(
            f"{name}.apply returned the slots {sorted(new)}, but slots() declares {sorted(slots)}."
        )
    pairs = {"an update": (update, grad)}
    pairs.update({f"the slot {key!r}": (new[key], slots[key]) for key in slots})
    for what, (got, given) in pairs.items():
        if jnp.shape(got) != given.shape:
            raise ValueError(
                f"{name}.apply returned {what} of shape {jnp.shape(got)} for {quote(path)}, but "
                f"was given shape {given.shape}."
            )
    return jnp.asarray(update), {key: jnp.asarray(value) for key, value in new.items()}
