"""A running average of the weights."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import Scalar
from gradtx.core.leaf.arithmetic import divide
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import decay_rate, whole_number
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step
from gradtx.core.tree.flow import Flow
from gradtx.paths import Path


class params_ema(Rule):
    """Keeps a running mean of the weights after each update. It is the last stage of a chain.

    ``average += (1 - decay) * (param - average)``, from the initial weights. The updates pass
    through unchanged. Read the result with ``averaged_params``.

    Args:
        decay: In [0, 1).
        debias: Whether the increment is divided by ``1 - decay**count``, so that the initial
            weights have no share in the average.
        skip_initial: Whether it starts from the weights after the first step, as in Keras.
        overwrite_every: As in Keras, the weights are set to their average at each multiple of this
            many steps.
        global_step: Whether a leaf with a ``None`` gradient is averaged too, as standing still.
        catch_up: Whether a row's average also counts the steps that did not touch it. Otherwise it
            moves only at touches, and lags far behind a row that is seldom touched.

    >>> tx = params_ema(0.9)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    decay: Scalar = decay_rate()
    _: KW_ONLY
    debias: bool = True
    skip_initial: bool = False
    overwrite_every: int | None = whole_number(at_least=1, default=None)
    catch_up: bool = False

    when_idle = Idle._WATCHES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.catch_up and (self.skip_initial or self.overwrite_every):
            raise ValueError(
                "params_ema cannot catch up with skip_initial or overwrite_every, which act on "
                "every row at once. Put densify() first, and do without catch_up."
            )

    def slots(self) -> Slots:
        return {"average": Slot(jnp.asarray)}

    def _runs_alone(self) -> bool:
        return self.global_step  # Earlier rules must not see the zeros that it fills in.

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, Any]:
        for leaf in flow.leaves.values() if self.global_step else ():
            if leaf.update is None and dtypes.is_trainable(leaf.param):
                leaf.update = jnp.zeros_like(leaf.param)
        if self.overwrite_every:
            flow.refuse_rows("params_ema overwrites every row")
        return {}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        param, share = step.param + grad, self.one_minus("decay")
        if self.debias:
            share = divide(share, self.one_minus("decay", step.count))
        new = {"average": slots["average"] + share * (param - slots["average"])}
        if self.skip_initial:
            new = {"average": jnp.where(step.count == 1, param, new["average"])}
        if self.overwrite_every:
            due = step.count % self.overwrite_every == 0
            return jnp.where(due, new["average"] - step.param, grad), new
        return grad, new
