"""Exchanging a state's arrays with the user: new weights, optimizer states and hyperparameters."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes, jax_internals, meshes
from gradtx.base.aliases import ArrayLike, OptState, Params, PyTree, TransformationLike
from gradtx.base.flat_tree import flattened, mismatch
from gradtx.base.jax_internals import is_deleted, is_traced
from gradtx.core.foreign import as_member
from gradtx.core.transformation import catches_up, pipeline_of
from gradtx.engine import nested
from gradtx.engine.nested import Keys
from gradtx.interop.adapters import adapter_of, own_form, users_form
from gradtx.rule.slots import LEAF_COUNTS, OVERRIDES
from gradtx.state.hyperparam_names import Hyperparam, hyperparams_of
from gradtx.state.hyperparams import set_hyperparams
from gradtx.train_state import lag
from gradtx.train_state.plan import LOSS_SCALE, OPTIMIZER, WEIGHTS, Plan, Stored, placed_like, start

T = TypeVar("T")


def opt_state_of(plan: Plan, stored: Stored, batch_axes: int) -> OptState:
    state = own_state_of(plan, stored, batch_axes)
    if not adapter_of(plan.tx):
        return state
    export = _batched(functools.partial(users_form, plan.tx), batch_axes)
    params = plan.unpack(stored)[0]
    if holds_arrays(stored):
        return export(state, params)
    has_shapes = all(hasattr(x, "shape") for x in _weights(stored))
    return jax.eval_shape(export, state, params) if has_shapes else state


def new_state(plan: Plan, stored: Stored, batch_axes: int, edits: Mapping[Any, Any]) -> OptState:
    """Returns ``edits["opt_state"]`` in gradtx's form, with what optax's form has no room for."""
    if (opt_state := edits["opt_state"]) is None:
        raise ValueError("replace: opt_state is None. To start the optimizer afresh, call reset.")
    if not adapter_of(tx := edits.get("tx", plan.tx)):
        return opt_state
    base = plan.settings(stored) if tx is plan.tx else None
    params = edits.get("params", plan.unpack(stored)[0])
    return _batched(functools.partial(own_form, tx), batch_axes)(opt_state, params, base)


def fits_optax_form(plan: Plan, stored: Stored) -> bool:
    """Returns whether ``opt_state`` is in optax's form, and that form loses nothing."""
    if not (adapter_of(plan.tx) and holds_arrays(stored)) or is_traced(stored):
        return False
    if stored[LOSS_SCALE] or pipeline_of(plan.transform).has("keeps_slow_weights"):
        return False

    def is_lost(path: list[str], array: Array) -> bool:
        is_set = (OVERRIDES in path or "hyperparams_states" in path) and array.any()
        return bool(is_set or (path[-1] == LEAF_COUNTS and array.min() != array.max()))

    return not any(is_lost(key.split("/"), x) for key, x in plan.own_slots(stored).items())


def _batched(fn: Callable[..., T], batch_axes: int) -> Callable[..., T]:
    return _batched(jax.vmap(fn), batch_axes - 1) if batch_axes else fn


def own_state_of(plan: Plan, stored: Stored, batch_axes: int) -> OptState:
    if not holds_arrays(stored):
        return plan.settings(stored)
    return _users_pair(plan, lag.current(plan, stored, batch_axes), batch_axes)[1]


def _users_pair(plan: Plan, current: Stored, batch_axes: int) -> tuple[Params, OptState]:
    """Converts arrays in which no row lags. A clock of the user's own optimizer starts afresh."""
    params, state = plan.unpack(current)

    def init(weights: Any) -> OptState:
        return plan.transform.init(plan.forms.weights.tree(weights))

    fresh = _batched(init, batch_axes)(current[WEIGHTS]) if catches_up(plan.transform) else None
    return params, plan.users_state(state, lambda part: nested.get(fresh, part.keys))


def edited(plan: Plan, stored: Stored, batch_axes: int, **edits: Any) -> tuple[Plan, Stored]:
    """Flushes, and then replaces any of ``params``, ``opt_state`` and ``tx``."""
    stored = lag.current(plan, stored, batch_axes)
    params, opt_state = _users_pair(plan, stored, batch_axes)
    tx, params = edits.get("tx", plan.tx), edits.get("params", params)
    opt_state = edits.get("opt_state", opt_state)
    if tx is plan.tx and _has_the_same_types(params, plan, stored):
        if "opt_state" in edits and not batch_axes:
            params, opt_state = plan.flushed_pair(params, opt_state)
        if not mismatch(slots := plan.slots_of(opt_state), plan.own_slots(stored)):
            weights = placed_like(flattened(params)[0], stored[WEIGHTS])
            slots = placed_like(slots, stored[OPTIMIZER]) if "opt_state" in edits else {}
            return plan, {**stored, WEIGHTS: weights, OPTIMIZER: stored[OPTIMIZER] | slots}
    check_no_batch_axes("replace", batch_axes)
    plan_before, (plan, new) = plan, start(tx, params, opt_state)
    if "opt_state" not in edits:
        settings = with_new_arguments(plan_before, tx, plan.settings(new), {})
        new = {**new, OPTIMIZER: new[OPTIMIZER] | plan.slots_of(settings)}
    return plan, {**new, LOSS_SCALE: new[LOSS_SCALE] and (stored[LOSS_SCALE] or new[LOSS_SCALE])}


def with_new_arguments(
    plan: Plan, tx: TransformationLike, opt_state: OptState, old_keys: Mapping[Keys, Keys]
) -> OptState:
    """Drops each value from ``set_hyperparams`` whose argument differs in the new optimizer.

    ``old_keys`` has the former keys of any stages that have moved.
    """
    if tx is plan.tx:
        return opt_state
    old = hyperparams_of(plan.transform).values()
    new = hyperparams_of(tx := as_member(tx, "TrainState: tx"))
    changed = [name for name, x in new.items() if not _is_unchanged(x, old, old_keys)]
    return set_hyperparams(tx, opt_state, **dict.fromkeys(changed)) if changed else opt_state


def _is_unchanged(
    new: Hyperparam, old: Collection[Hyperparam], old_keys: Mapping[Keys, Keys]
) -> bool:
    """Compares with the argument of the stage that this one continues."""

    def value(x: Hyperparam) -> str:
        return repr(getattr(x.owner, x.name, None))

    places = {(old_keys.get(x.keys, x.keys), x.field) for x in new.locations}
    before = (x for x in old if places & {(at.keys, at.field) for at in x.locations})
    return value(new) in map(value, before)


def check_is_one_copy(caller: str, batch_axes: int) -> None:
    if batch_axes:
        raise ValueError(
            f"{caller}: this state has a leading axis, of devices or of runs. Call {caller} "
            "inside pmap or vmap."
        )


def check_no_batch_axes(caller: str, batch_axes: int) -> None:
    if batch_axes:
        raise ValueError(
            f"{caller}: this state has a leading axis, of devices or of runs, so its optimizer and "
            "its shapes cannot change. Take one copy first: jax.tree.map(lambda x: x[0], state)."
        )


def check_no_arithmetic(step: Any) -> None:
    if isinstance(step, jax.Array) and not jnp.issubdtype(step.dtype, jnp.integer):
        raise TypeError(
            f"this TrainState's step is {step.dtype}, as after averaging or casting a whole state. "
            "Do that to state.params, and continue with state.replace(params=...)."
        )


def _has_the_same_types(params: Params, plan: Plan, stored: Stored) -> bool:
    weights, form = flattened(params)
    if form != plan.forms.weights or mismatch(weights, stored[WEIGHTS]):
        return False
    pairs = zip(jax.tree.leaves(weights), jax.tree.leaves(stored[WEIGHTS]), strict=True)
    return all(dtypes.dtype_of(new) == old.dtype and _stays_on(new, old) for new, old in pairs)


def _stays_on(new: object, old: object) -> bool:
    """Returns false if the new weights are on a mesh in another way than the old ones."""
    return meshes.known_sharding(new) in (None, meshes.known_sharding(old))


def with_hyperparams(plan: Plan, stored: Stored, values: Mapping[str, ArrayLike | None]) -> Stored:
    state = set_hyperparams(plan.transform, plan.settings(stored), **values)
    return {**stored, OPTIMIZER: stored[OPTIMIZER] | plan.slots_of(state)}


def as_step(step: Any, stored: Stored) -> Array:
    """Converts a step count to ``int32``, on every device that holds the weights."""
    if dtypes.dtype_of(step) is None or isinstance(step, jax.Array | jax.ShapeDtypeStruct):
        return step
    count, shardings = jnp.asarray(step, jnp.int32), map(meshes.known_sharding, _weights(stored))
    mesh = None if is_traced((count, stored)) else next(filter(None, shardings), None)
    return jax.device_put(count, meshes.replicated_sharding(mesh)) if mesh else count


def apart_from(result: T, params: Params) -> T:
    """Copies any array in the result that is a stored one, which the next step would delete."""
    stored = set(map(id, jax.tree.leaves(params)))
    return jax.tree.map(
        lambda x: jnp.copy(x) if isinstance(x, jax.Array) and id(x) in stored else x, result
    )


def check_not_used_up(stored: Stored) -> None:
    first = next(iter(stored[WEIGHTS].values()), None) if isinstance(stored, dict) else None
    if any(map(is_deleted, jax.tree.leaves(first))):
        raise RuntimeError(
            "this TrainState was used up by a step on it, or on one that shares its arrays. "
            "Continue with the one that the step returned: state, _ = state.minimize(...).\n"
            "  To keep the weights, read them before the step: best = state.params. To keep a "
            "whole state, copy it: jax.tree.map(jnp.copy, state)."
        )


def holds_arrays(stored: Stored) -> bool:
    """Returns false for a tree in the form of a state, such as that of its shapes or shardings."""
    return all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in _weights(stored))


def is_transformed(arguments: PyTree) -> bool:
    """Returns whether a call with these arguments is inside ``jit`` or another transformation."""
    if jax_internals.is_outside_any_trace():
        return False
    return jax_internals.is_staging() or is_traced(arguments)


def outside_any_trace_if_concrete(stored: Stored) -> contextlib.AbstractContextManager[Any]:
    """Keeps a jitted function that closes over a state from compiling in all of its arrays."""
    return contextlib.nullcontext() if is_traced(stored) else jax_internals.outside_any_trace()


def _weights(stored: Stored) -> list[Any]:
    return jax.tree.leaves(stored[WEIGHTS])
