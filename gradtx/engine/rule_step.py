"""Applying one rule to one type of leaf. A ``Link`` is one rule of a run of fused rules."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes, jaxprs
from gradtx.base.aliases import ArrayLike
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Path, join, quote
from gradtx.rule.hyperparameters import InForce
from gradtx.rule.idle import Idle
from gradtx.rule.shards import check_no_local_reduction
from gradtx.rule.slots import Arrays, Shape, incremented
from gradtx.rule.step import Arithmetic, Step
from gradtx.storage import narrow
from gradtx.storage.codec import Format
from gradtx.storage.rounding import hashed_noise, seed_of

LeafIndex: TypeAlias = int | np.integer | Array
"""A leaf's position in a stage's ``leaf_counts``."""


class RuleScalars(NamedTuple):
    """The traced values that a rule reads, apart from the leaf's own arrays.

    Attributes:
        in_force: The current hyperparameters.
        shared: The numbers that the rule keeps for the whole tree.
        tree_count: How many steps the whole tree took before this one.
        leaf_counts: How many steps each leaf took before this one, if the rule has slots.
    """

    in_force: InForce
    shared: Arrays
    tree_count: Array
    leaf_counts: Array | None


@dataclasses.dataclass(frozen=True)
class Link:
    """The static description of one rule on one type of leaf. ``RuleScalars`` has the traced part.

    Attributes:
        key: Identifies the rule among the rules of its run.
        name: The stage's name, which seeds the stochastic rounding of its slots.
        label: The rule's name in error messages.
        dtype: The dtype that the rule computes in.
        formats: How each of its slots is stored.
        guards: Whether the rule squares the gradient, which must first be clipped to a safe range.
        global_step: Whether ``step.count`` counts the whole tree's steps, and not the leaf's.
        role: What the rule does to a row with no gradient.
        merges_stack: Whether the arrays are stacked tables, which the rule must see as one table.
        split_over: The ``shard_map`` axes that split the leaf in a way that the rule may notice.
    """

    key: str
    name: str
    label: str
    rule: Arithmetic
    dtype: np.dtype
    formats: tuple[Format, ...]
    guards: bool
    global_step: bool
    role: Idle
    merges_stack: bool
    split_over: MeshAxes

    def decode(self, stored: Arrays, rank: int) -> Arrays:
        return {each.name: each.decode(stored, rank, self.dtype) for each in self.formats}

    def count(self, numbers: RuleScalars, leaf_index: LeafIndex | None) -> Array:
        """Returns the number of the current step, counted from 1, as a float."""
        if numbers.leaf_counts is None or self.global_step:
            before = numbers.tree_count
        else:
            before = leaf_count(numbers.leaf_counts, leaf_index)
        return incremented(jnp.asarray(before)).astype(dtypes.real(self.dtype))


def leaf_count(counts: ArrayLike, leaf_index: LeafIndex | None) -> Array:
    return jnp.asarray(counts)[leaf_index]


def noise_for(
    stage_name: str,
    counts: Array | None,
    leaf_index: LeafIndex | None,
    indices: Mapping[Shape, Array],
) -> Callable[[Format], Array]:
    """Returns a function that gives the noise for rounding each narrow slot in this step."""

    def noise(form: Format) -> Array:
        assert counts is not None, "a rule with slots has leaf counts"
        assert leaf_index is not None
        seed = seed_of(join((stage_name, form.name)), leaf_count(counts, leaf_index), leaf_index)
        return hashed_noise(seed, indices[form.axes])

    return noise


def apply_rule(
    link: Link,
    rule: Arithmetic,
    grad: Array,
    slots: Arrays,
    step: Step,
    noise: Callable[[Format], Array],
    path: Path,
) -> tuple[Array, Arrays]:
    """Calls the rule's ``apply``, and returns the update and the new slots, encoded.

    Whatever ``apply`` computes from a new bfloat16 slot is computed from the rounded value. The
    update then depends only on the stored slot and not on the old one, so XLA can overwrite the
    slot in place.
    """
    formats, stored = {each.name: each for each in link.formats}, {}

    def apply() -> tuple[Array, Arrays]:
        return (_apply_to_stack if link.merges_stack else _apply)(rule, grad, slots, step, path)

    def as_stored(name: str, value: Array) -> Array:
        stored[name] = formats[name].encode(value, noise)
        return formats[name].decode(stored[name], value.ndim, value.dtype).astype(value.dtype)

    if link.split_over:
        check_no_local_reduction(apply, link.label, path, link.split_over)
    rounded = [x.name for x in link.formats if x.coded and x.dtype == narrow.BITS]
    update, new = _with_slots_replaced(apply, rounded, as_stored) if rounded else apply()
    stored |= {
        name: formats[name].encode(x, noise) for name, x in new.items() if name not in stored
    }
    return update.astype(link.dtype), {k: x for each in stored.values() for k, x in each.items()}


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


def _apply_to_stack(
    rule: Arithmetic, grad: Array, slots: Arrays, step: Step, path: Path
) -> tuple[Array, Arrays]:
    """Applies the rule to ``[fields, vocabulary, ...]`` as to ``[fields * vocabulary, ...]``."""

    def merged(x: Array) -> Array:
        return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    flat_step = copy.copy(step)  # dataclasses.replace would count as reading step.path.
    object.__setattr__(flat_step, "_param", lambda: merged(step.param))
    update, new = _apply(rule, merged(grad), jax.tree.map(merged, slots), flat_step, path)
    return update.reshape(grad.shape), {k: x.reshape(slots[k].shape) for k, x in new.items()}


def _apply(
    rule: Arithmetic, grad: Array, slots: Arrays, step: Step, path: Path
) -> tuple[Array, Arrays]:
    """Calls the rule's ``apply``, and checks the form of its result."""
    result, name = rule.apply(grad, slots, step), type(rule).__name__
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
