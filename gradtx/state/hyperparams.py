"""Reads and changes hyperparameters during training."""

import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, OptState, TransformationLike
from gradtx.catch_up.edits import check_can_set
from gradtx.combinators.inject import Injected
from gradtx.core.foreign import checked_transform
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine import nested
from gradtx.rule import fields
from gradtx.rule.idle import Idle
from gradtx.rule.slots import COUNT, OVERRIDES
from gradtx.rule.value import with_values
from gradtx.state.hyperparam_names import Hyperparam, Location, hyperparams_of, map_owners


def hyperparams(tx: TransformationLike, state: OptState) -> dict[str, Array]:
    """Returns the hyperparameter values that the next update will use, for example to log them.

    Schedules are evaluated at the current step, and values from ``set_hyperparams`` take
    precedence. It works inside ``jit``, and needs no ``inject_hyperparams``.

    Args:
        tx: The optimizer.
        state: The optimizer's state. For a state from ``vmap`` or ``pmap``, each value has the same
            leading axes.

    Returns:
        A dict from each argument's name to its value. Where two stages have an argument of the same
        name, the keys are ``"stage.name"``, or ``"label.name"`` in a ``partition``.

    Examples:
        >>> import gradtx
        >>> tx = gradtx.sgd(gradtx.linear_schedule(1.0, 0.0, 4), momentum=0.5)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> {name: float(value) for name, value in gradtx.hyperparams(tx, state).items()}
        {'learning_rate': 0.75, 'momentum': 0.5}
    """
    settable = hyperparams_of(checked_transform(tx, state, "hyperparams"))
    with jax.numpy_dtype_promotion("standard"):
        return {name: _current_value(x.locations[0], state) for name, x in settable.items()}


def set_hyperparams(
    tx: TransformationLike, state: OptState, /, **values: ArrayLike | None
) -> OptState:
    """Changes hyperparameters during training, without recompiling the step.

    The new values are stored in the state, so checkpoints keep them. It works inside ``jit``, and
    under ``vmap`` for a sweep. Flags, sizes, initial values and arguments that were ``None`` cannot
    change.

    Args:
        tx: The optimizer.
        state: The optimizer's state.
        **values: The new values, under the names that ``gradtx.hyperparams`` shows. A number also
            replaces a schedule, and ``None`` restores the value or schedule that ``tx`` was built
            with. A name may be a glob: ``**{"*.learning_rate": 1e-4}`` sets the learning rate of
            every group. Values are range-checked unless they are traced.

    Returns:
        A new state with the same structure, shapes and dtypes.

    Raises:
        ValueError: If a name is unknown or ambiguous, or a value is out of range. Outside ``jit``,
            also if rows lag and would get the new value for the steps that they missed, as with
            Adam's ``eps``. Call ``gradtx.flush`` first.

    Examples:
        Lower the learning rate, and then restore it.

        >>> import gradtx
        >>> tx = gradtx.sgd(1.0)
        >>> state = gradtx.set_hyperparams(tx, tx.init(0.0), learning_rate=0.25)
        >>> print(tx.update(2.0, state)[0])
        -0.5
        >>> state = gradtx.set_hyperparams(tx, state, learning_rate=None)
        >>> print(tx.update(2.0, state)[0])
        -2.0
    """
    settable = hyperparams_of(transform := checked_transform(tx, state, "set_hyperparams"))
    changes = _changes_for(settable, values)
    for hyperparam, value in changes:
        number = None
        if value is not None:
            number = fields.as_number(
                value, f"set_hyperparams: {hyperparam.name}", "a number or None"
            )
            together = {
                x.name: v for x, v in changes if x.owner is hyperparam.owner and v is not None
            }
            with_values(hyperparam.owner, **together)  # Raises if the values are out of range.
        uses = [(x.keys, x.field) for x in hyperparam.locations]
        check_can_set(pipeline_of(transform), state, hyperparam.name, uses)
        for location in hyperparam.locations:
            stage_state = _with_override(location, nested.get(state, location.keys), number)
            state = nested.put(state, location.keys, stage_state)
    return state


def needs_flush(tx: Transform, values: Mapping[str, ArrayLike | None]) -> bool:
    """Returns whether a new value could matter to the steps that rows have already missed."""
    return any(
        x.field != "learning_rate"
        if isinstance(x.stage, Injected)
        else x.stage.when_idle in (Idle.FADES, Idle.COASTS)
        for hyperparam, _ in _changes_for(hyperparams_of(tx), values)
        for x in hyperparam.locations
    )


def _changes_for(
    settable: Mapping[str, Hyperparam], values: Mapping[str, ArrayLike | None]
) -> list[tuple[Hyperparam, ArrayLike | None]]:
    """Pairs each hyperparameter that a name or a glob in ``values`` matches with its new value."""
    names = sorted(values, key=lambda name: not _is_glob(name))  # Exact names override globs.
    chosen = {key: values[name] for name in names for key in _matching_names(name, settable)}
    return [(settable[key], value) for key, value in chosen.items()]


def with_live_values(tx: TransformationLike, state: OptState) -> Transform:
    """Rebuilds ``tx`` with the values from ``set_hyperparams`` as its arguments."""

    def edit(owner: Transform, settable: Sequence[Hyperparam]) -> Transform:
        values = {x.name: _read_override(x.locations[0], state) for x in settable}
        changed = {name: value for name, value in values.items() if value is not None}
        return with_values(owner, **changed) if changed else owner

    return map_owners(checked_transform(tx, state, "to_config"), edit)


def _is_glob(name: str) -> bool:
    return not set("*?[").isdisjoint(name)


def _matching_names(name: str, settable: Mapping[str, Hyperparam]) -> list[str]:
    if name in settable:
        return [name]
    matches = [key for key, x in settable.items() if name in x.candidate_names()]
    if len(matches) == 1:
        return matches
    found = [key for key, x in settable.items() if fnmatch.filter(x.candidate_names(), name)]
    if found and _is_glob(name):
        return found
    if matches:
        raise ValueError(
            f"set_hyperparams: several stages have {name!r}. Name one of {matches}, as in "
            f"set_hyperparams(tx, state, **{{{matches[0]!r}: value}}), or all with '*.{name}'."
        )
    near = difflib.get_close_matches("learning_rate" if name == "lr" else name, settable, n=1)
    raise ValueError(
        f"set_hyperparams: this optimizer has no hyperparameter {name!r}. "
        + (f"Did you mean {near[0]!r}? " if near else "")
        + f"It has {list(settable)}. An argument that is None, a flag, a size or an initial value "
        "cannot change during a run."
    )


def _current_value(location: Location, state: OptState) -> Array:
    stage_state, stage = nested.get(state, location.keys), location.stage
    if isinstance(stage, Injected):
        return jnp.array(stage.next_values(stage_state)[location.field])

    def read(stage_state: OptState) -> Array:
        if jnp.ndim(stage_state[COUNT]):  # A state from pmap or vmap.
            return jax.vmap(read)(stage_state)
        return getattr(stage.in_force(stage_state, jnp.result_type(float)), location.field)

    return read({key: stage_state[key] for key in (COUNT, OVERRIDES)})


def _with_override(
    location: Location, stage_state: OptState, value: float | Array | None
) -> OptState:
    def replace(keys: nested.Keys, new: Any) -> OptState:
        # Adding to zeros like the old array keeps its dtype, its sharding and any leading axes.
        old = jnp.zeros_like(nested.get(stage_state, keys))
        filled = old + jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape)
        return nested.put(stage_state, keys, filled)

    if isinstance(location.stage, Injected):
        original = location.stage.arguments[location.field]
        if callable(original):
            stage_state = replace(("hyperparams_states", location.field), value is not None)
        if value is None and callable(original):
            return stage_state
        return replace(("hyperparams", location.field), original if value is None else value)
    override = (0, 0, 0) if value is None else _encode_override(value)
    return replace((OVERRIDES, location.field), override)


def _encode_override(value: float | Array) -> Array:
    """Encodes a value as float32 ``[1, high, low]``. The sum keeps most of a float64's digits."""
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            high = float(np.float32(value))
        return jnp.array([1, high, value - high if np.isfinite(high) else 0], jnp.float32)
    value = value.astype(dtypes.wide(value.dtype))
    near = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
    rest = jnp.where(jnp.isfinite(near), value - near, 0)
    return jnp.stack([jnp.ones_like(near), near, rest]).astype(jnp.float32)


def _read_override(location: Location, state: OptState) -> float | None:
    """Returns the value that was set, as its shortest decimal, or ``None`` if none was set."""
    stage_state = nested.get(state, location.keys)
    if isinstance(location.stage, Injected):
        value = _unreplicated(stage_state.hyperparams[location.field], ())
        original = location.stage.arguments[location.field]
        if callable(original):
            is_replaced = _unreplicated(stage_state.hyperparams_states[location.field], ())
            return float(str(value)) if is_replaced else None
        return None if value == np.asarray(original, value.dtype) else float(str(value))
    flag, high, low = _unreplicated(stage_state[OVERRIDES][location.field], (3,))
    if not flag:
        return None
    return float(f"{float(high) + float(low):.14g}" if low else str(high))


def _unreplicated(array: ArrayLike, shape: tuple[int, ...]) -> Any:
    """Drops the leading axes that ``vmap`` or ``pmap`` added, along which all values must agree."""
    copies = np.asarray(array).reshape(-1, *shape)
    if (copies != copies[:1]).any():
        raise ValueError(
            "to_config: this state holds several runs with different hyperparameters. Pick one, "
            "with jax.tree.map(lambda x: x[i], state)."
        )
    return copies[0]
