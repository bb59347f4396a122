"""The stages whose entries optax keeps in another shape, and not only under another name.

``imported`` returns the entries that differ, by gradtx's keys. ``exported`` returns the fields that
differ, by optax's names.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import dtypes
from gradtx.base.aliases import OptState
from gradtx.engine import nested
from gradtx.engine.slow_weights import SLOW
from gradtx.interop.optax.blank import Blank
from gradtx.interop.optax.links import Link, misfit
from gradtx.line_search.stages import BacktrackingLinesearchInfo, ZoomLinesearchInfo
from gradtx.rule.arithmetic import divide
from gradtx.rule.slots import COUNT, IS_SET
from gradtx.sparse.indexing import is_concrete

Entries = Mapping[str, Any]


class Same:
    replaced: ClassVar[frozenset[str]] = frozenset()
    """The fields that ``exported`` gives their final structure and dtypes."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        return {}


class _Key(Same):
    """optax keeps a typed key, and gradtx its data."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {"key_data": jax.random.key_data(given["key_data"])}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        is_typed = dtypes.is_kind(old.rng_key, jax.dtypes.prng_key)
        return {"rng_key": jax.random.wrap_key_data(new["key_data"])} if is_typed else {}


class _ScheduleFree(Same):
    """optax counts from 1."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {COUNT: given[COUNT] - 1}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        return {"step_count": new[COUNT] + 1}


class _Plateau(Same):
    """Before the first check, optax's best value is infinite, and gradtx's the largest float32."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {"best_value": jnp.minimum(given["best_value"], float(np.finfo(np.float32).max))}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        best = new["best_value"]
        return {"best_value": jnp.where(best < float(np.finfo(np.float32).max), best, jnp.inf)}


class _Sm3(Same):
    """optax keeps a list with a vector for each axis, and gradtx joins them."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {"mu": jax.tree.map(lambda _, x: jnp.concatenate(x), given["nu"], given["mu"])}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        def split(nu: Any, joined: Array) -> list[Array]:
            if not nu.shape:
                raise ValueError(
                    "optax's state has no room for SM3 on a scalar. Give it shape (1,)."
                )
            return list(jnp.split(joined, np.cumsum(nu.shape[:-1], dtype=int)))

        return {"mu": jax.tree.map(split, new["nu"], new["mu"])}


class _Lbfgs(Same):
    """optax's memory is a ring, with the inverse of each pair's curvature beside it."""

    _MEMORIES = "diff_params_memory", "diff_updates_memory"

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {**self._turned(given, stage), IS_SET: _flags(given["params"], given[COUNT] > 0)}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        rings = self._turned(new, stage)
        pairs = zip(*map(jax.tree.leaves, rings.values()), strict=True)
        sums = (jnp.sum((x.conj() * y).real, tuple(range(1, x.ndim))) for x, y in pairs)
        curvatures = sum(
            sums, jnp.zeros(stage.value.memory_size, dtypes.dtype_of(old.weights_memory))
        )
        return {**rings, "weights_memory": divide(jnp.ones_like(curvatures), curvatures)}

    def _turned(self, entries: Entries, stage: Any) -> Entries:
        """The order is its own inverse."""
        size = stage.value.memory_size
        order = (entries[COUNT] - 2 - jnp.arange(size, dtype=jnp.int32)) % size
        return {
            k: jax.tree.map(lambda x: jnp.asarray(x)[order], entries[k]) for k in self._MEMORIES
        }


class _LineSearch(Same):
    """optax tells from an infinite value that it has saved no gradient."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        is_zoom = len(given["info"]) == len(ZoomLinesearchInfo._fields)
        info = (ZoomLinesearchInfo if is_zoom else BacktrackingLinesearchInfo)(*given["info"])
        if "grad" not in given:
            return {"info": info}
        return {"info": info, IS_SET: _flags(given["grad"], jnp.isfinite(given["value"]))}


def _flags(slots: Any, is_set: Array) -> Any:
    return jax.tree.map(lambda x: is_set.astype(dtypes.real(dtypes.wide(x.dtype))), slots)


class _Lookahead(Same):
    """optax's slow weights are among the parameters."""

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        return {SLOW: base and base[SLOW]}


class _MultiSteps(Same):
    """Around ``apply_if_finite``, optax remembers a bad batch by the NaN in its accumulators."""

    replaced = frozenset({"skip_state"})

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        if not stage.wraps_apply_if_finite:
            return {}
        totals = given["acc_grads"]
        finite = jnp.all(
            jnp.array([True, *(jnp.isfinite(x).all() for x in jax.tree.leaves(totals))])
        )
        totals = jax.tree.map(lambda x: jnp.where(finite, x, 0), totals)
        return {"acc_grads": totals, "skip_state": {"finite": finite}}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        if not stage.wraps_apply_if_finite:
            return {}
        is_clean = new["skip_state"]["finite"] | (new["mini_step"] == 0)
        totals = jax.tree.map(lambda x: jnp.where(is_clean, x, jnp.nan), new["acc_grads"])
        return {"acc_grads": totals, "skip_state": ()}


class _Injected(Same):
    """optax keeps a count for each schedule, and gradtx one for all of them.

    That one is the first schedule's. Another that is at a different step counts as replaced, by its
    value at its own.
    """

    replaced = frozenset({"hyperparams", "hyperparams_states"})

    def imported(self, given: Entries, stage: Any, link: Link, base: OptState) -> Entries:
        values = dict(given["hyperparams"])
        for name, value in link.recipe.constants.items():
            _check_equal(
                values.get(name, value),
                value,
                f"inject_hyperparams: {name} cannot change during a run, but the state has another "
                f"value than {value}. Build the optimizer with the state's value.",
            )
        unused = *link.recipe.constructor.constant, *link.recipe.constructor.idle
        counts = {k: x for k, x in _counts(given["hyperparams_states"]).items() if k not in unused}
        schedules = stage.schedules()
        if counts.keys() != schedules.keys():
            raise misfit(f"inject_hyperparams has schedules for {sorted(schedules)}", link.at or ())
        first = next(iter(counts.values()), given[COUNT])
        replaced = dict(base.hyperparams_states) if base else dict.fromkeys(counts, np.False_)
        for name, count in list(counts.items())[1:]:
            values[name] = jnp.where(count != first, schedules[name](count), values[name])
            replaced[name] |= count != first
        values = {k: x for k, x in values.items() if k not in unused}
        return {COUNT: first, "hyperparams": values, "hyperparams_states": replaced}

    def exported(self, new: Entries, old: Any, stage: Any, link: Link) -> Entries:
        states = old.hyperparams_states
        is_blank = isinstance(old.count, Blank)
        before = dict.fromkeys(states, 0) if is_blank else _counts(states)
        firsts = (before[name] for name in sorted(link.recipe.schedules))
        steps = new[COUNT] - next(firsts, 0 if is_blank else old.count)
        return {
            "hyperparams": {**old.hyperparams, **new["hyperparams"]},
            "hyperparams_states": {
                k: x._replace(count=before[k] + steps) for k, x in states.items()
            },
        }


def _counts(states: Mapping[str, Any]) -> dict[str, Array]:
    return {name: jnp.asarray(states[name].count, jnp.int32) for name in sorted(states)}


def check_schedules_in_step(state: OptState) -> None:
    """Raises an error unless a state can stay in gradtx's form for more than a step."""
    for node in nested.holding(state, {"hyperparams_states", "inner_state"}):
        counts = [x for x in jax.tree.leaves(node.hyperparams_states) if is_concrete(x)]
        if any(np.any(x != counts[0]) for x in counts):
            raise ValueError(
                "inject_hyperparams: the schedules in hyperparams_states are at different steps. "
                "Set all of their counts, and shift a schedule itself where it should be ahead."
            )
        check_schedules_in_step(node.inner_state)


def _check_equal(first: Any, second: Any, message: str) -> None:
    """Under ``jit``, the step raises the error when it runs."""

    def check(differs: Array) -> None:
        if np.any(differs):
            raise ValueError(message)

    if is_concrete(differs := jnp.any(jnp.asarray(first) != second)):
        check(differs)
    else:
        lax.cond(differs, lambda: jax.debug.callback(check, differs), lambda: None)


_BY_STAGE: Mapping[str, Same] = {
    "add_noise": _Key(),
    "differentially_private_aggregate": _Key(),
    "inject_hyperparams": _Injected(),
    "lookahead": _Lookahead(),
    "multi_steps": _MultiSteps(),
    "reduce_on_plateau": _Plateau(),
    "scale_by_backtracking_linesearch": _LineSearch(),
    "scale_by_lbfgs": _Lbfgs(),
    "scale_by_sm3": _Sm3(),
    "scale_by_zoom_linesearch": _LineSearch(),
    "schedule_free": _ScheduleFree(),
}


def of(stage: Any) -> Same:
    return _BY_STAGE.get(stage.stage_name, Same())
