"""Running steps on either back end, and counting the native calls in a program."""

import functools
import re

import jax

import gradtx as g


def stepper(tx, fused, **options):
    return jax.jit(functools.partial(g.apply_gradients, tx, fused=fused, **options))


def steps(tx, params, all_grads, fused, state=None, **options):
    step, state = stepper(tx, fused, **options), tx.init(params) if state is None else state
    for grads in all_grads:
        params, state = step(params, grads, state)
    return params, state


def calls(jitted, *arguments, kind="kernel"):
    """Counts the native calls in the lowered program."""
    return len(re.findall(rf"custom_call @gradtx_{kind}_", jitted.lower(*arguments).as_text()))


def unchecked_rows(ids, values, num_rows):
    """Builds ``SparseRows`` under ``jit``, where ids outside the table are not an error."""
    return jax.jit(g.SparseRows, static_argnums=2)(ids, values, num_rows)
