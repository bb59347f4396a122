"""Reading and changing hyperparameters while training runs."""

import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.combinators.inject import Injected
from gradtx.core.foreign import owner_of
from gradtx.core.spec import fields
from gradtx.core.spec.slots import COUNT, OVERRIDES
from gradtx.core.spec.value import with_values
from gradtx.core.transformation import Transform
from gradtx.core.tree import nested
from gradtx.state.knobs import Knob, Site, edited, knobs_of
from gradtx.state.unrecorded import warn_if_rows_lag


def hyperparams(tx: Any, state: Any) -> dict[str, Array]:
    """The values that the next update will use, those of schedules included.

    The names are the arguments' own. Where two stages share one, each is ``"stage.name"``, or
    ``"label.name"`` in a partition. It works inside ``jit`` too.

    >>> import gradtx
    >>> tx = gradtx.sgd(gradtx.linear_schedule(0.5, 0.0, 10), momentum=0.75)
    >>> {name: float(value) for name, value in hyperparams(tx, tx.init(0.0)).items()}
    {'learning_rate': 0.5, 'momentum': 0.75}
    """
    knobs = knobs_of(owner_of(tx, state, "hyperparams"))
    with jax.numpy_dtype_promotion("standard"):
        return {name: _in_force(knob.sites[0], state) for name, knob in knobs.items()}


def set_hyperparams(tx: Any, state: Any, /, **values: Any) -> Any:
    """A state in which these values are in force. A jitted step takes it with no retrace.

    A number replaces a schedule too, until ``None`` brings back what the optimizer was built with.
    Values are checked unless they are traced. A name may be a glob, as in
    ``**{"*.learning_rate": 1e-4}``, which sets that of every group.

    >>> import gradtx
    >>> tx = gradtx.sgd(1.0)
    >>> state = set_hyperparams(tx, tx.init(0.0), learning_rate=0.25)
    >>> print(tx.update(2.0, state)[0])
    -0.5
    """
    knobs = knobs_of(transform := owner_of(tx, state, "set_hyperparams"))
    names = sorted(values, key=lambda name: not _is_glob(name))  # So that a full name wins.
    chosen = {key: values[name] for name in names for key in _matching(name, knobs)}
    changes = [(knobs[key], value) for key, value in chosen.items()]
    for knob, value in changes:
        if value is not None:
            value = fields.as_number(value, f"set_hyperparams: {knob.name}", "a number or None")
            together = {x.name: v for x, v in changes if x.owner is knob.owner and v is not None}
            with_values(knob.owner, **together)
        warn_if_rows_lag(transform, state, knob)
        for site in knob.sites:
            state = nested.put(state, site.keys, _set(site, nested.get(state, site.keys), value))
    return state


def with_live_values(tx: Any, state: Any) -> Transform:
    """The optimizer as it would be typed with the values that have been set in the state."""

    def edit(owner: Transform, knobs: Sequence[Knob]) -> Transform:
        values = {knob.name: _override(knob.sites[0], state) for knob in knobs}
        changed = {name: value for name, value in values.items() if value is not None}
        return with_values(owner, **changed) if changed else owner

    return edited(owner_of(tx, state, "to_config"), edit)


def _is_glob(name: str) -> bool:
    return not set("*?[").isdisjoint(name)


def _matching(name: str, knobs: Mapping[str, Knob]) -> list[str]:
    if name in knobs:
        return [name]
    matches = [key for key, knob in knobs.items() if name in knob.spellings()]
    if len(matches) == 1:
        return matches
    found = [key for key, knob in knobs.items() if fnmatch.filter(knob.spellings(), name)]
    if found and _is_glob(name):
        return found
    if matches:
        raise ValueError(
            f"set_hyperparams: several stages have {name!r}. Name one of {matches}, as in "
            f"set_hyperparams(tx, state, **{{{matches[0]!r}: value}}), or all with '*.{name}'."
        )
    near = difflib.get_close_matches("learning_rate" if name == "lr" else name, knobs, n=1)
    raise ValueError(
        f"set_hyperparams: this optimizer has no hyperparameter {name!r}. "
        + (f"Did you mean {near[0]!r}? " if near else "")
        + f"It has {list(knobs)}. An argument that is None, a flag, a size or a starting value "
        "cannot change during a run."
    )


def _in_force(site: Site, state: Any) -> Array:
    own, stage = nested.get(state, site.keys), site.stage
    if isinstance(stage, Injected):
        return jnp.array(stage.next_values(own)[site.field])

    def read(own: Any) -> Array:
        if jnp.ndim(own[COUNT]):  # A state from pmap or vmap.
            return jax.vmap(read)(own)
        return getattr(stage.in_force(own, jnp.result_type(float)), site.field)

    return read({key: own[key] for key in (COUNT, OVERRIDES)})


def _set(site: Site, own: Any, value: Any) -> Any:
    def replace(keys: nested.Keys, new: Any) -> Any:
        # Built on the old array, so that it keeps its dtype, its sharding and any leading axes.
        old = jnp.zeros_like(nested.get(own, keys))
        return nested.put(own, keys, old + jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape))

    if isinstance(site.stage, Injected):
        typed = site.stage.arguments[site.field]
        if callable(typed):
            own = replace(("hyperparams_states", site.field), value is not None)
        if value is None and callable(typed):
            return own
        return replace(("hyperparams", site.field), typed if value is None else value)
    return replace((OVERRIDES, site.field), (0, 0, 0) if value is None else _in_two_parts(value))


def _in_two_parts(value: Any) -> Array:
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            high = float(np.float32(value))
        return jnp.array([1, high, value - high if np.isfinite(high) else 0], jnp.float32)
    value = value.astype(dtypes.wide(value.dtype))
    near = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
    rest = jnp.where(jnp.isfinite(near), value - near, 0)
    return jnp.stack([jnp.ones_like(near), near, rest]).astype(jnp.float32)


def _override(site: Site, state: Any) -> float | None:
    """The value that has been set, as the shortest decimal that gives it."""
    own = nested.get(state, site.keys)
    if isinstance(site.stage, Injected):
        value, typed = _one(own.hyperparams[site.field], ()), site.stage.arguments[site.field]
        if callable(typed):
            return float(str(value)) if _one(own.hyperparams_states[site.field], ()) else None
        return None if value == np.asarray(typed, value.dtype) else float(str(value))
    flag, high, low = _one(own[OVERRIDES][site.field], (3,))
    if not flag:
        return None
    return float(f"{float(high) + float(low):.14g}" if low else str(high))


def _one(array: Any, shape: tuple[int, ...]) -> Any:
    copies = np.asarray(array).reshape(-1, *shape)
    if (copies != copies[:1]).any():
        raise ValueError(
            "to_config: this state holds several runs with different hyperparameters. Pick one, "
            "with jax.tree.map(lambda x: x[i], state)."
        )
    return copies[0]
