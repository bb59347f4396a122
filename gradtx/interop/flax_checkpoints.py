"""Saving a ``TrainState`` with ``flax.serialization``, and without importing Flax."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from gradtx.base import meshes
from gradtx.base.flat_tree import flattened, mismatch

INTERNAL = "internal"
"""The key of the stored arrays. Their rows may lag, so they must not be taken for ``params``."""

_registered: set[type] = set()


def register_with_flax(cls: type) -> None:
    """Tells Flax how to save the class, if the program has imported Flax."""
    flax = sys.modules.get("flax.serialization")
    if cls not in _registered and hasattr(flax, "register_serialization_state"):
        _registered.add(cls)
        flax.register_serialization_state(cls, _to_state_dict, _from_state_dict)  # type: ignore[union-attr]


def _to_state_dict(state: Any) -> dict[str, Any]:
    children = state._children()
    # A later step must not delete the result, which may be kept as a snapshot.
    children["step"], stored = _copy(children["step"]), children.pop(INTERNAL)
    if state._saves_as_flax_does:
        children |= {"params": state.params, "opt_state": state.opt_state}
    else:
        children[INTERNAL] = jax.tree.map(_copy, stored)
    return sys.modules["flax.serialization"].to_state_dict(children)


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _from_state_dict(state: Any, saved: Mapping[str, Any]) -> Any:
    flax, children = sys.modules["flax.serialization"], state._children()
    if INTERNAL not in saved:  # A checkpoint of Flax's own TrainState.
        del children[INTERNAL]
        pair = {"params": state.params, "opt_state": state.opt_state}
        _check_fits("opt_state", saved.get("opt_state"), flax.to_state_dict(state.opt_state))
        return state.replace(**flax.from_state_dict(children | pair, saved))
    for name, arrays in children[INTERNAL].items():
        _check_fits(name, saved[INTERNAL][name], flax.to_state_dict(arrays))
    restored = flax.from_state_dict(children, saved)
    for name in "step", INTERNAL:  # Flax restores NumPy arrays.
        restored[name] = jax.tree.map(_on_devices_of, restored[name], children[name])
    return type(state).tree_unflatten(state.tree_flatten_with_keys()[1], restored.values())


def _check_fits(name: str, saved: Any, wanted: Any) -> None:
    if difference := mismatch(flattened(saved)[0], flattened(wanted)[0]):
        raise ValueError(
            f"this checkpoint is of another model or optimizer: in its {name}, {difference}.\n"
            "  Restore it into a state with the model and the optimizer that it was saved with, "
            "and then call state.migrate(params=..., tx=...)."
        )


def _on_devices_of(array: Any, like: Any) -> jax.Array:
    return jax.device_put(array, meshes.known_sharding(like), may_alias=False)
