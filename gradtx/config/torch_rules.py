"""PyTorch's Adafactor and Muon, whose numbers no setting of optax's rules gives."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx.aliases import Scalar, ScalarOrSchedule, Selector
from gradtx.core.leaf.arithmetic import divide, norm, root, square
from gradtx.core.rule import LeafRule
from gradtx.core.spec.fields import (
    as_number,
    checked,
    hyperparameter,
    non_negative,
    one_of,
    optional,
    rate,
    scheduled_decay,
    whole_number,
)
from gradtx.core.spec.slots import Arrays, Shape, Slot, Slots
from gradtx.core.spec.step import Step
from gradtx.core.tree.flow import Flow
from gradtx.paths import Path, quote
from gradtx.selectors import freeze_selector


class torch_adafactor(LeafRule):
    """``torch.optim.Adafactor``, with its arguments. ``eps`` is the pair ``eps1, eps2``.

    It factors the last two axes of every leaf that has two, puts floors under the second moment
    where optax adds an epsilon, and caps the relative step at ``1 / sqrt(count)``.
    """

    learning_rate: ScalarOrSchedule = rate()
    beta2_decay: Scalar = hyperparameter(-0.8, at_most=0)
    eps1: Scalar | None = non_negative(default=None)
    eps2: Scalar = non_negative(default=1e-3)
    d: Scalar = hyperparameter(1.0, at_least=1)
    weight_decay: Scalar = non_negative(default=0.0)

    def slots(self) -> Slots:
        def without(axis: int) -> Slot:
            def axes(shape: Shape) -> Shape | None:
                kept = tuple(n for n in range(len(shape)) if n != len(shape) + axis)
                return kept if len(shape) > 1 else None

            return Slot(real=True, axes=axes)

        whole = Slot(real=True, axes=lambda x: None if len(x) > 1 else tuple(range(len(x))))
        return {"v": whole, "v_row": without(-1), "v_col": without(-2)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        def mean(x: Array, axis: int) -> Array:
            return jnp.sum(x / max(x.shape[axis], 1), axis, keepdims=True)

        share, power = step.count**self.beta2_decay, square(grad)
        floor = jnp.finfo(power.dtype).eps if self.eps1 is None else self.eps1
        latest = (
            {"v": power} if "v" in slots else {"v_row": mean(power, -1), "v_col": mean(power, -2)}
        )
        new = {name: (1 - share) * slots[name] + share * x for name, x in latest.items()}
        if "v" in new:
            size = root(new["v"])
        else:
            rows = divide(new["v_row"], jnp.maximum(mean(new["v_row"], -2), floor))
            size = root(rows) * root(new["v_col"])
        direction, length = divide(grad, jnp.maximum(size, floor)), math.sqrt(max(grad.size, 1))
        direction /= jnp.maximum(1, norm(direction) / (length * self.d))
        lr: Any = self.learning_rate
        relative = jnp.minimum(lr, lax.rsqrt(step.count))
        stride = relative * jnp.maximum(self.eps2, norm(step.param) / length)
        return -stride * direction - lr * self.weight_decay * step.param, new


def _as_triple(value: Any, what: str) -> tuple[float, ...]:
    if not (isinstance(value, list | tuple) and len(value) == 3):
        raise ValueError(f"{what} must be three numbers, got {value!r}.")
    return tuple(as_number(x, what) for x in value)


class scale_by_torch_muon(LeafRule):
    """The direction of ``torch.optim.Muon``, with its arguments.

    Unlike optax's, it does not debias the momentum, and it orthogonalizes in bfloat16. The step's
    size depends on which axis is the outputs: the first, or the last in ``transposed`` leaves.
    """

    momentum: ScalarOrSchedule = scheduled_decay()
    nesterov: bool = True
    ns_coefficients: Any = checked(_as_triple, default=(3.4445, -4.775, 2.0315))
    eps: Scalar = non_negative(default=1e-7)
    ns_steps: int = whole_number(at_least=0, default=5)
    adjust_lr_fn: str = one_of("original", "match_rms_adamw", default="original")
    transposed: Selector = checked(optional(freeze_selector), default=None, text=True)

    def slots(self) -> Slots:
        return {"mu": Slot()}

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        for leaf in (x for x in flow if x.update.ndim != 2 or x.dtype.kind == "c"):
            raise ValueError(
                f"PyTorch's Muon takes only real matrices, but {quote(leaf.path)} is {leaf.dtype} "
                f"of shape {leaf.update.shape}. Give it another optimizer, with partition()."
            )
        turned = () if self.transposed is None else flow.select(self.transposed, "transposed")
        return {path: {"transposed": path in turned} for path in flow.leaves}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("momentum", slots["mu"], grad)
        mean = self.blend("momentum", mu, grad) if self.nesterov else mu
        outputs, inputs = mean.shape[::-1] if self.transposed else mean.shape
        turns = (outputs > inputs) != self.transposed
        matrix = self._orthogonalized(mean.T if turns else mean).astype(grad.dtype)
        factor = math.sqrt(max(1, outputs / max(inputs, 1)))
        if self.adjust_lr_fn == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(outputs, inputs))
        return factor * (matrix.T if turns else matrix), {"mu": mu}

    def _orthogonalized(self, wide: Array) -> Array:
        """Rounded to bfloat16 wherever PyTorch stores a result, since that changes it by 1%."""

        def stored(x: Array) -> Array:
            return lax.reduce_precision(x.astype(jnp.float32), 8, 7)

        first, second, third = self.ns_coefficients
        x = stored(wide)
        x = stored(divide(x, stored(jnp.maximum(norm(x), self.eps))))
        for _ in range(self.ns_steps):
            gram = stored(x @ x.T)
            x = stored(first * x + stored(second * gram + third * (gram @ gram)) @ x)
        return x
