"""Presents a gradtx stage's state in the form that code written for optax expects.

A slot is an array that a stage keeps for each parameter, such as Adam's ``mu``. A narrow slot is
stored in a 16-bit or 8-bit encoding, and must be decoded before use.
"""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, PyTree
from gradtx.base.paths import Leaves, Path, quote
from gradtx.catch_up.edits import lagging_leaves
from gradtx.interop.optax_states import COUNTERPARTS, SCHEDULE, Counterpart
from gradtx.rule.slots import CLOCK, COUNT, IS_SET, LEAF_COUNTS, OVERRIDES, Slot
from gradtx.sparse.indexing import is_concrete
from gradtx.state.formats import check_no_old_codes
from gradtx.state.old_state import OldState
from gradtx.storage import narrow
from gradtx.storage.codec import SCALES, Codec

_OTHER_GRADTX_STAGES = {
    "ftrl",
    "params_ema",
    "scale_by_nadam",
    "scale_by_rowwise_adam",
    "scale_by_rowwise_rss",
    "scale_by_shampoo",
    "scale_by_soap",
}
_FOUND_BY_OWN_NAME = {
    "differentially_private_aggregate",
    "prodigy",
    "reduce_on_plateau",
    "schedule_free",
}
"""Stages whose keys are not optax's, and whose count gives way to any other stage's."""
_REAL_SLOTS = {"e_g", "e_x", "n", "nu", "nu_max", "step_sizes", "sum_of_squares"}
"""The slots that gradtx's rules declare with ``real=True``, which affects their encoding."""
_REAL_SLOT_EXCEPTIONS = {("scale_by_factored_rms", "v"), ("scale_by_sm3", "nu")}
"""The (stage, slot) pairs for which ``_REAL_SLOTS`` gives the wrong answer."""


def name_at(path: tuple[Any, ...]) -> str:
    """Returns the dict key at the end of a JAX key path, or ``""`` if there is none."""
    return str(getattr(path[-1], "key", "")) if path else ""


def is_stage_state(node: object, name: str) -> bool:
    """Returns whether ``node``, found under the key ``name``, is the state of a gradtx stage."""
    if (
        not isinstance(node, Mapping)
        or COUNT not in node
        or _without_number(name) in ("", "custom")
    ):
        return False
    return OVERRIDES in node or LEAF_COUNTS in node or len(node) == 1


def optax_name(name: str) -> str:
    form = SCHEDULE if _without_number(name) == "scale_by_learning_rate" else _counterpart(name)
    return form.name if form else name


def _counterpart(name: str) -> Counterpart | None:
    stem = _without_number(name)
    return COUNTERPARTS[stem][0] if stem in COUNTERPARTS.keys() - _FOUND_BY_OWN_NAME else None


def count_priority(name: str) -> int:
    """Returns 0 if optax's stage always has a count, 1 if it has one for a schedule, and else 2."""
    if (form := _counterpart(name)) and form.has_count:
        return 0
    return 1 if "learning_rate" in name else 2


def visible_keys(stage: Mapping[str, Any]) -> list[str]:
    own = (key for key in stage if not (key.endswith(SCALES) or key.startswith(narrow.MARKER)))
    return [key for key in own if key != OVERRIDES]


def is_like_params(name: str, key: str) -> bool:
    """Returns ``False`` for SOAP's and Shampoo's square matrices, which have other shapes."""
    is_two_sided = _without_number(name) in ("scale_by_shampoo", "scale_by_soap")
    return not (is_two_sided and key.startswith(("left", "right")))


def as_named_tuple(stage: Mapping[str, Any], name: str) -> Any:
    """Returns a stage's decoded state as a NamedTuple with the name of optax's class."""
    hidden = {LEAF_COUNTS, IS_SET, *([COUNT] if count_priority(name) == 2 else [])}
    keys = sorted(set(visible_keys(stage)) - hidden)
    return _tuple_type(optax_name(name), tuple(keys))(*(decoded(stage, name, x) for x in keys))


@functools.cache
def _tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def check_no_lagging_rows(state: OptState, caller: str) -> None:
    """Raises an error if any rows have yet to catch up. Under ``jit`` it cannot tell."""
    arrays = {path: x for path, x in Leaves(state).items() if CLOCK in path and x is not None}
    if not (arrays and all(isinstance(x, jax.Array) and is_concrete(x) for x in arrays.values())):
        return
    for leaf in (x for node in OldState(state).named(CLOCK) for x in lagging_leaves(node.arrays)):
        raise ValueError(
            f"{caller}: rows of {quote(leaf)} have yet to catch up, so their slots are out of date."
            "\n  Call params, state = gradtx.flush(tx, params, state) first."
        )


def check_no_narrow_slots(tree: PyTree, caller: str) -> None:
    def is_stage(node: object) -> bool:
        return isinstance(node, Mapping) and LEAF_COUNTS in node

    for stage in filter(is_stage, jax.tree.leaves(tree, is_stage)):
        for key in (x for x in stage if is_narrow(stage, x)):
            raise ValueError(
                f"{caller}: the slot {key!r} is encoded in a narrow format, which a cast would "
                "corrupt. Use gradtx.migrate(state, tx, params), where tx has the state_dtype "
                "that you want."
            )


def is_narrow(stage: Mapping[str, Any], key: str) -> bool:
    """Returns whether the entry ``key`` is a slot in a narrow encoding."""
    check_no_old_codes(stage, key)
    stored = set(map(dtypes.dtype_of, jax.tree.leaves(stage[key])))
    return LEAF_COUNTS in stage and bool(stored.intersection(narrow.NARROW))


def decoded(stage: Mapping[str, Any], name: str, key: str) -> PyTree:
    if not is_narrow(stage, key):
        return stage[key]
    codec, leaves = _codec(name, key), Leaves(stage[key])
    return leaves.rebuild({path: codec.read(arrays) for path, arrays in _stored_arrays(stage, key)})


def with_entry(stage: Mapping[str, Any], name: str, key: str, value: Any) -> dict[str, Any]:
    """Returns a stage's state with ``key`` set to ``value``, encoded if the slot is narrow."""
    if key == COUNT:
        counts = (x for x in (COUNT, LEAF_COUNTS) if x in stage)
        return {**stage, **{x: _filled(stage[x], value) for x in counts}}
    if not is_narrow(stage, key):
        return {**stage, key: value}
    codec, given = _codec(name, key), Leaves(value)
    new = {
        path: codec.convert({key: jnp.asarray(given[path], jnp.float32)}, arrays[key])
        for path, arrays in _stored_arrays(stage, key)
    }
    trees = {x: Leaves(stage[x]) for x in codec.any_keys if x in stage}
    encoded = {
        x: tree.rebuild({k: own.get(x) for k, own in new.items()}) for x, tree in trees.items()
    }
    return {**stage, **encoded}


def _filled(counts: Any, value: Any) -> Any:
    """Returns ``value`` broadcast to the shape, dtype and sharding of ``counts``."""
    if not isinstance(counts, jax.Array) or dtypes.dtype_of(value) is None:
        return value
    value = jnp.asarray(value, counts.dtype)
    value = value.reshape(value.shape + (1,) * (counts.ndim - value.ndim))
    return jnp.zeros_like(counts) + value


def _stored_arrays(stage: Mapping[str, Any], key: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    trees = {x: Leaves(stage[x]) for x in (key, key + SCALES) if x in stage}
    for path, array in trees[key].items():
        if array is not None:
            yield path, {x: tree[path] for x, tree in trees.items() if tree[path] is not None}


def _codec(name: str, key: str) -> Codec:
    known = {*COUNTERPARTS, *_OTHER_GRADTX_STAGES}
    if (name := _without_number(name)) not in known:
        raise ValueError(
            f"the slot {key!r} of {name} is in a narrow format that cannot be decoded without "
            "the optimizer. Convert it first: gradtx.migrate(state, tx, params), where tx has no "
            "state_dtype."
        )
    return Codec(key, Slot(real=(key in _REAL_SLOTS) != ((name, key) in _REAL_SLOT_EXCEPTIONS)))


def _without_number(name: str) -> str:
    stem, _, number = name.rpartition("_")
    return stem if number.isdigit() else name
