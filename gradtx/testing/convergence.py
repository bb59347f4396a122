"""Checks that a transformation minimizes a quadratic loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.aliases import PyTree
from gradtx.core.tree.apply import apply_updates
from gradtx.testing.subject import Subject, tree
from gradtx.transforms.clipping import global_norm
from gradtx.transforms.sign import scale_by_rprop

_STEPS = 300
_LEARNING_RATE = 0.05  # For a stage that has none.


class _Outcome(NamedTuple):
    loss_left: Array  # As a fraction of the first loss.
    path_length: Array  # The sum of the steps' norms, in units of the distance to the minimum.


def converges(subject: Subject) -> None:
    """It removes 95% of a quadratic loss in 300 steps.

    An optimizer runs at its own learning rate. A stage with no learning rate is given 0.05. If the
    steps are too short to reach the minimum, they are scaled up once. They are never scaled down.
    """
    run = jax.jit(lambda scale: _minimize(subject, scale))
    with jax.debug_nans(False):
        scale, outcome = 1.0, run(1.0)
        if not outcome.loss_left <= 1 and _may_return_a_direction(subject):
            scale, outcome = -_LEARNING_RATE, run(-_LEARNING_RATE)
        if outcome.loss_left >= 0.05 and 0 < outcome.path_length < 3:
            outcome = run(scale * 10 / float(outcome.path_length))
    left = float(outcome.loss_left)
    assert left < 0.05, f"{left:.0%} of the loss is left. Check the sign and the learning rate."


def _may_return_a_direction(subject: Subject) -> bool:
    # scale_by_rprop's learning rate is only its first step size, and does not flip the sign.
    tx = subject.tx
    return getattr(tx, "learning_rate", None) is None or isinstance(tx, scale_by_rprop)


def _minimize(subject: Subject, scale: Array) -> _Outcome:
    start = tree(0)
    # The target has the row means of the start, so that gradient centralization can reach it.
    target = {name: x - x.mean(-1, keepdims=True) for name, x in tree(1).items()}
    target = {name: x + start[name].mean(-1, keepdims=True) for name, x in target.items()}

    def loss(params: PyTree) -> Array:
        return jnp.asarray(sum(jnp.sum((params[k] - x) ** 2) for k, x in target.items()) / 2)

    def step(carry: PyTree, _: None) -> tuple[PyTree, tuple[Array, Array]]:
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = subject.tx.update(grads, state, params, **subject.extra_args)
        updates = jax.tree.map(lambda x: scale * x, updates)
        return (apply_updates(params, updates), state), (value, global_norm(updates))

    _, (losses, lengths) = lax.scan(step, (start, subject.tx.init(start)), length=_STEPS)
    distance = jnp.sqrt(2 * loss(start))
    # A median, so that an optimizer that oscillates is not judged by one step.
    return _Outcome(jnp.median(losses[-100:]) / loss(start), lengths.sum() / distance)
