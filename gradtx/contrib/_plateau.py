"""Lowering the learning rate when a metric stops improving."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import OptState, Scalar
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.fields import hyperparameter, momentum_rate, non_negative, whole_number
from gradtx.rule.idle import Idle
from gradtx.rule.slots import incremented


class reduce_on_plateau(TreeRule):
    """Lowers the learning rate whenever a metric, such as the loss, stops improving.

    Use it in place of a schedule when you do not know how long training will take. Put it after the
    optimizer in a chain, and call ``update(grads, state, params, value=loss)``. ``train_step``
    passes the training loss.

    The stage multiplies the updates by ``scale``, which starts at 1. Every ``accumulation_size``
    steps it checks the mean of the values since the last check:

        improved = mean < best - rtol * abs(best) - atol

    After ``patience`` checks in a row without improvement, ``scale`` is multiplied by ``factor``.

    Sparse gradients: the step is sparse. After an optimizer that catches up, it also scales the
    steps that skipped rows make up later.

    Args:
        factor: The number by which each reduction multiplies the scale, in (0, 1).
        patience: The number of checks without improvement that triggers a reduction. 0 means
            the same as 1.
        rtol: The relative improvement that a check needs, in [0, 1].
        atol: The absolute improvement that a check needs. ``rtol`` or ``atol`` must be positive.
        cooldown: The number of checks to ignore after a reduction.
        accumulation_size: The number of steps whose values are averaged for each check.
        min_scale: The lower bound of the scale.

    Examples:
        The step is halved once the loss has stalled for two steps.

        >>> import gradtx
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.contrib.reduce_on_plateau(0.5, patience=2))
        >>> state = tx.init(0.0)
        >>> for loss in (3.0, 3.0, 3.0):
        ...     update, state = tx.update(1.0, state, value=loss)
        ...     print(update)
        -1.0
        -1.0
        -0.5
    """

    factor: Scalar = hyperparameter(0.1, above=0, below=1)
    patience: int = whole_number(at_least=0, default=10)
    rtol: Scalar = momentum_rate(default=1e-4)
    atol: Scalar = non_negative(default=0.0)
    cooldown: int = whole_number(at_least=0, default=0)
    accumulation_size: int = whole_number(at_least=1, default=1)
    min_scale: Scalar = non_negative(default=0.0)

    when_idle = Idle.SCALES
    reads_loss = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if all(isinstance(tol, float) and tol == 0 for tol in (self.rtol, self.atol)):
            raise ValueError("reduce_on_plateau: rtol and atol are both 0. Make one positive.")

    def shared(self) -> dict[str, Any]:
        counts = dict.fromkeys(("plateau_count", "cooldown_count", "value_count"), np.int32(0))
        # The largest float32 means that there is no best value yet. It keeps the state finite.
        return {"scale": 1.0, "best_value": np.finfo(np.float32).max, "avg_value": 0.0, **counts}

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> dict[str, Any]:
        value, dtype = flow.loss("reduce_on_plateau"), state["scale"].dtype
        now, seen = stage.in_force(state, dtype), state["value_count"] + 1
        mean = (state["value_count"] * state["avg_value"] + jnp.asarray(value, dtype)) / seen
        best = state["best_value"]
        better = mean < jnp.where(best < 0, 1 + now.rtol, 1 - now.rtol) * best - now.atol
        plateau_count = jnp.where(better, 0, incremented(state["plateau_count"]))
        in_cooldown = state["cooldown_count"] > 0
        reduces = ~in_cooldown & ~better & (plateau_count >= self.patience)
        scale = jnp.maximum(jnp.where(reduces, now.factor, 1) * state["scale"], now.min_scale)
        after_check: dict[str, Any] = {
            "scale": scale,
            "best_value": jnp.where(better, mean, best),
            "avg_value": 0,
            "plateau_count": jnp.where(in_cooldown | reduces, 0, plateau_count),
            "cooldown_count": jnp.where(
                reduces, self.cooldown, state["cooldown_count"] - in_cooldown
            ),
            "value_count": 0,
        }
        between_checks = {**state, "avg_value": mean, "value_count": seen}
        due = seen >= self.accumulation_size
        new = {
            k: jnp.where(due, x, between_checks[k]).astype(state[k].dtype)
            for k, x in after_check.items()
        }
        for leaf in flow:
            leaf.scale(new["scale"])
        return new
