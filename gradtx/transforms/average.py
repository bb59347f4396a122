"""An exponential moving average of the weights."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import Scalar
from gradtx.base.paths import Path
from gradtx.core.rule import Rule
from gradtx.engine.flow import Flow
from gradtx.rule.arithmetic import divide
from gradtx.rule.fields import decay_rate, whole_number
from gradtx.rule.idle import CannotCatchUp, Idle
from gradtx.rule.slots import Arrays, Slot, Slots
from gradtx.rule.step import Step


class params_ema(Rule):
    """Keeps an exponential moving average of the weights, which often evaluates better.

    It must be the last stage of a chain, and ``update`` needs ``params``. The updates pass through
    unchanged. Read the average with ``averaged_params``. It starts from the initial weights, and at
    step ``t``, counted from 1:

        rate = (1 - decay) / (1 - decay**t) if debias else 1 - decay
        average += rate * (param + update - average)

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. If the optimizer has ``catch_up``, this stage needs it too.

    Args:
        decay: The decay rate of the average, in [0, 1).
        state_dtype: How to store the average: a float dtype such as ``"bfloat16"``. ``"int8"``
            stores it in bfloat16 too. By default float32, or float64 for float64 parameters.
        global_step: Whether ``t`` counts every step, as Keras does. A parameter whose gradient is
            ``None`` is then averaged too, at its unchanged value. It prevents catch-up.
        debias: Whether to apply bias correction, so that the initial weights have no share in the
            average.
        skip_initial: Whether the average starts from the weights after the first step, as in Keras.
            It prevents catch-up.
        overwrite_every: If set, the weights are replaced by their average once in this many steps,
            as in Keras. The step is then dense, and ``lazy`` and ``catch_up`` refuse it.
        catch_up: Whether a skipped row's average makes up its steps later, which keeps the step
            sparse. Read it with ``averaged_params``.

    Examples:
        SGD jumps back and forth across the minimum of ``w**2``, and the average lands on it.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.chain(gradtx.sgd(1.0), gradtx.params_ema(0.99)), jnp.ones(())
        >>> state = tx.init(w)
        >>> for _ in range(4):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = gradtx.apply_updates(w, updates)
        >>> print(f"{w:.1f} {gradtx.averaged_params(tx, state, w):.1f}")
        1.0 0.0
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
        if self.catch_up and (obstacle := self._catch_up_obstacle()):
            raise CannotCatchUp(obstacle, "Do without catch_up")

    def _catch_up_obstacle(self) -> str | None:
        options = ("skip_initial", "overwrite_every", "global_step")
        given = (f"params_ema with {name}" for name in options if getattr(self, name))
        return next((f"{each} acts on every row at once" for each in given), None)

    def slots(self) -> Slots:
        return {"average": Slot(jnp.asarray)}

    def _runs_alone(self) -> bool:
        return self.global_step  # Earlier rules must not see the zeros that _before_run fills in.

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, Arrays]:
        for leaf in flow.leaves.values() if self.global_step else ():
            if leaf.update is None and dtypes.is_trainable(leaf.param):
                leaf.update = jnp.zeros_like(leaf.param)
        if self.overwrite_every:
            flow.densify("params_ema overwrites every row")
        return {}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        param, rate = step.param + grad, self.one_minus("decay")
        if self.debias:
            rate = divide(rate, self.one_minus("decay", step.count))
        new = {"average": slots["average"] + rate * (param - slots["average"])}
        if self.skip_initial:
            new = {"average": jnp.where(step.count == 1, param, new["average"])}
        if self.overwrite_every:
            due = step.count % self.overwrite_every == 0
            return jnp.where(due, new["average"] - step.param, grad), new
        return grad, new
