"""Checks that a transformation minimizes a quadratic loss."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base.aliases import PyTree
from gradtx.combinators.precision import scale_loss
from gradtx.core.apply_updates import apply_updates
from gradtx.testing.subject import Subject, all_stages, tree
from gradtx.transforms.average import params_ema
from gradtx.transforms.clipping import global_norm
from gradtx.transforms.scale import scale, scale_by_schedule
from gradtx.transforms.sign import scale_by_rprop

_RUN_LENGTHS = 300, 3_000, 30_000, 300_000
_TARGET = 0.05  # Of the first loss.
_LEARNING_RATE = 0.05  # For a stage that has none.
_LAST_STEPS = 100


class _Outcome(NamedTuple):
    loss_left: Array  # As a fraction of the first loss.
    path_length: Array  # The sum of the steps' norms, in units of the distance to the minimum.


def converges(subject: Subject) -> None:
    """It must remove 95% of a quadratic loss."""
    run = jax.jit(lambda factor, steps: _minimize(subject, factor, steps))
    factor, before = 1.0, 1.0
    with jax.debug_nans(False):
        if not _is_optimizer(subject) and not run(factor, _RUN_LENGTHS[0]).loss_left <= 1:
            factor = -_LEARNING_RATE
        for steps in _RUN_LENGTHS:
            left, path_length = map(float, run(factor, steps))
            if left < _TARGET:
                return
            # A long warm-up may not yet have moved the parameters in the first run.
            assert left < before or (left == 1 and steps == _RUN_LENGTHS[0]), _report(left, steps)
            before = left
        # Only an optimizer that is still improving gets here. Its steps are never shortened.
        assert path_length < 3, _report(left, steps)
        assert run(factor * 10 / path_length, steps).loss_left < _TARGET, _report(left, steps)


def _report(left: float, steps: int) -> str:
    if not left <= 1:
        outcome = "has grown" if math.isfinite(left) else "is not finite"
        return (
            f"After {steps:,} steps the loss {outcome}. Check the sign and the learning rate. "
            "Only if a later stage is meant to negate its result, pass is_optimizer=False."
        )
    return (
        f"After {steps:,} steps {left:.0%} of the loss is left. Check that every parameter keeps "
        "moving, and test with a constant learning rate of the usual size."
    )


def _is_optimizer(subject: Subject) -> bool:
    if subject.is_optimizer is not None:
        return subject.is_optimizer
    stages = all_stages(subject.tx)
    rules = [x.value for x in stages if not x.inners() and not isinstance(x.value, params_ema)]
    if len(rules) > 1 and isinstance(rules[-1], scale | scale_by_schedule):
        return True
    # scale_by_rprop's learning rate is only its first step size, and does not flip the sign.
    return any(
        getattr(x, "learning_rate", None) is not None and not isinstance(x, scale_by_rprop)
        for x in (subject.tx, *(stage.value for stage in stages))
    )


def _minimize(subject: Subject, factor: Array, steps: Array) -> _Outcome:
    tx, start = subject.tx, tree(0)
    # The target has the row means of the start, so that gradient centralization can reach it.
    target = {name: x - x.mean(-1, keepdims=True) for name, x in tree(1).items()}
    target = {name: x + start[name].mean(-1, keepdims=True) for name, x in target.items()}

    def loss(params: PyTree) -> Array:
        return jnp.asarray(sum(jnp.sum((params[k] - x) ** 2) for k, x in target.items()) / 2)

    def step(count: Array, carry: PyTree) -> PyTree:
        params, state, losses, length = carry
        value, grads = loss(params), jax.grad(lambda x: scale_loss(tx, state, loss(x)))(params)
        updates, state = tx.update(grads, state, params, **subject.extra_args_at(value))
        updates = jax.tree.map(lambda x: factor * x, updates)
        losses = losses.at[count % _LAST_STEPS].set(value)
        return apply_updates(params, updates), state, losses, length + global_norm(updates)

    carry = start, tx.init(start), jnp.zeros(_LAST_STEPS, jnp.float32), jnp.float32(0)
    *_, losses, length = lax.fori_loop(0, steps, step, carry)
    # A median, so that an optimizer that oscillates is not judged by one step.
    return _Outcome(jnp.median(losses) / loss(start), length / jnp.sqrt(2 * loss(start)))
