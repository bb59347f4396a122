"""Lowering the learning rate when a metric stops improving."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.aliases import Scalar
from gradtx.core.spec.fields import hyperparameter, momentum_rate, non_negative, whole_number
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import incremented
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule


class reduce_on_plateau(TreeRule):
    """Multiplies the updates by a ``scale`` that falls whenever ``value`` stops falling.

    It goes last in the chain, and needs ``update(grads, state, params, value=loss)``.
    ``train_step`` passes the training loss.

    Args:
        factor: What the scale is multiplied by, in (0, 1).
        patience: How many checks without improvement it takes.
        rtol: An improvement is below ``(1 - rtol) * best - atol``.
        atol: See ``rtol``. One of the two must be positive.
        cooldown: How many checks to let pass after a reduction.
        accumulation_size: How many steps' values are averaged for each check.
        min_scale: The least scale.

    >>> tx = reduce_on_plateau(factor=0.5, patience=1)
    >>> _, state = tx.update(1.0, tx.init(0.0), value=3.0)
    >>> print(tx.update(1.0, state, value=3.0)[0])
    0.5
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
        # The largest float32 stands for no value yet, so that the state is finite.
        return {"scale": 1.0, "best_value": np.finfo(np.float32).max, "avg_value": 0.0, **counts}

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        value, dtype = flow.loss("reduce_on_plateau"), state["scale"].dtype
        now, seen = runner.in_force(state, dtype), state["value_count"] + 1
        mean = (state["value_count"] * state["avg_value"] + jnp.asarray(value, dtype)) / seen
        better = mean < (1 - now.rtol) * state["best_value"] - now.atol
        waited = jnp.where(better, 0, incremented(state["plateau_count"]))
        resting = state["cooldown_count"] > 0
        lowers = ~resting & (waited == self.patience)
        scale = jnp.maximum(jnp.where(lowers, now.factor, 1) * state["scale"], now.min_scale)
        checked: dict[str, Any] = {
            "scale": scale,
            "best_value": jnp.where(better, mean, state["best_value"]),
            "avg_value": 0,
            "plateau_count": jnp.where(resting | lowers, 0, waited),
            "cooldown_count": jnp.where(lowers, self.cooldown, state["cooldown_count"] - resting),
            "value_count": 0,
        }
        between = {**state, "avg_value": mean, "value_count": seen}
        due = seen >= self.accumulation_size
        new = {k: jnp.where(due, x, between[k]).astype(state[k].dtype) for k, x in checked.items()}
        for leaf in flow:
            leaf.scale(new["scale"])
        return new
