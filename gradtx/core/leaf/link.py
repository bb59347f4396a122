"""One rule of a run, as it acts on one type of leaf."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes, jaxprs
from gradtx.core.leaf import narrow
from gradtx.core.leaf.codec import Format
from gradtx.core.leaf.hyperparameters import InForce
from gradtx.core.leaf.rounding import hashed_noise, seed_of
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Shape, incremented
from gradtx.core.spec.step import Arithmetic, Step
from gradtx.paths import Path, join, quote
from gradtx.sparse.indexing import is_stack


class Numbers(NamedTuple):
    """What a rule reads that is the same for every leaf.

    Attributes:
        tree_count: The whole tree's steps before this one.
        leaf_counts: Each leaf's, if the rule has slots.
    """

    in_force: InForce
    shared: Arrays
    tree_count: Array
    leaf_counts: Array | None


@dataclasses.dataclass(frozen=True)
class Link:
    """What is known of a rule and a leaf before any number is.

    Attributes:
        key: Tells it from the run's other rules.
        name: The stage's name, which seeds the rounding of its slots.
        label: What errors call it.
        dtype: The dtype that it computes in.
        guards: Whether it squares the gradient, and so must get none that would overflow.
        role: What it does to a row with no gradient.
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

    def decode(self, stored: Arrays, rank: int) -> Arrays:
        return {each.name: each.decode(stored, rank, self.dtype) for each in self.formats}

    def count(self, numbers: Numbers, leaf_index: Any) -> Array:
        """The number of this step."""
        own = numbers.leaf_counts is not None and not self.global_step
        before = leaf_count(numbers.leaf_counts, leaf_index) if own else numbers.tree_count
        return incremented(jnp.asarray(before)).astype(dtypes.real(self.dtype))


def leaf_count(counts: Any, leaf_index: Any) -> Array:
    return jnp.asarray(counts)[leaf_index]


def noise_for(
    stage_name: str, counts: Any, leaf_index: Any, indices: Mapping[Shape, Array]
) -> Callable[[Format], Array]:
    """The noise that rounds a leaf's narrow slots in this step."""

    def noise(form: Format) -> Array:
        seed = seed_of(join((stage_name, form.name)), leaf_count(counts, leaf_index), leaf_index)
        return hashed_noise(seed, indices[form.axes])

    return noise


def applied(
    link: Link,
    rule: Arithmetic,
    grad: Array,
    slots: Arrays,
    step: Step,
    noise: Callable[[Format], Array],
    path: Path,
) -> tuple[Array, Arrays]:
    """The rule's update, and its new slots as they are stored.

    Whatever ``apply`` computes from a new bfloat16 slot, it computes from the rounded value. The
    update then needs only what is stored, and not the old slot too.
    """
    formats, stored = {each.name: each for each in link.formats}, {}

    def apply() -> tuple[Array, Arrays]:
        return _checked(rule.apply(grad, slots, step), type(rule).__name__, path, grad, slots)

    def as_stored(name: str, value: Array) -> Array:
        stored[name] = formats[name].encode(value, noise)
        return formats[name].decode(stored[name], value.ndim, value.dtype).astype(value.dtype)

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
    """``apply()``, in which each use of those new slots sees ``replace(name, slot)``."""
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


def _checked(
    result: Any, name: str, path: Path, grad: Array, slots: Arrays
) -> tuple[Array, Arrays]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{name}.apply must return (update, dict of new slots).")
    update, new = result
    if set(new) != set(slots):
        raise ValueError(
            f"{name}.apply returned the slots {sorted(new)}, but slots() declares {sorted(slots)}."
        )
    # A dense gradient of stacked tables has one row for each table, and its slots one for each id.
    by_table = grad.shape[:1] + (1,) * (grad.ndim - 1)
    for key in (x for x in slots if is_stack(grad.shape) and jnp.shape(new[x]) == by_table):
        if slots[key].shape == grad.shape[:2] + by_table[2:]:
            new = {**new, key: jnp.broadcast_to(new[key], slots[key].shape)}
    pairs = {"an update": (update, grad)}
    pairs.update({f"the slot {key!r}": (new[key], slots[key]) for key in slots})
    for what, (got, given) in pairs.items():
        if jnp.shape(got) != given.shape:
            raise ValueError(
                f"{name}.apply returned {what} of shape {jnp.shape(got)} for {quote(path)}, but "
                f"was given shape {given.shape}."
            )
    return jnp.asarray(update), {key: jnp.asarray(value) for key, value in new.items()}
