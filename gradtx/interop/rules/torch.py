"""Adafactor and Muon in PyTorch, which no setting of the optax-compatible rules reproduces."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx.base.aliases import Scalar, ScalarOrSchedule, Selector
from gradtx.base.paths import Path, quote
from gradtx.base.selectors import freeze_selector
from gradtx.core.rule import LeafRule
from gradtx.engine.flow import Flow
from gradtx.rule.arithmetic import divide, norm, root, square
from gradtx.rule.fields import (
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
from gradtx.rule.slots import Arrays, Shape, Slot, Slots
from gradtx.rule.step import Step


def _factored_slots() -> Slots:
    """A second moment that is factored over the last two axes of a leaf of rank 2 or more."""

    def without(axis: int) -> Slot:
        def axes(shape: Shape) -> Shape | None:
            kept = tuple(n for n in range(len(shape)) if n != len(shape) + axis)
            return kept if len(shape) > 1 else None

        return Slot(real=True, axes=axes)

    unfactored = Slot(real=True, axes=lambda x: None if len(x) > 1 else tuple(range(len(x))))
    return {"v": unfactored, "v_row": without(-1), "v_col": without(-2)}


def _factored_moment(slots: Arrays, squares: Array, new_weight: Array) -> dict[str, Array]:
    latest = (
        {"v": squares}
        if "v" in slots
        else {"v_row": _mean(squares, -1), "v_col": _mean(squares, -2)}
    )
    return {name: (1 - new_weight) * slots[name] + new_weight * x for name, x in latest.items()}


def _mean(x: Array, axis: int) -> Array:
    return jnp.sum(x / max(x.shape[axis], 1), axis, keepdims=True)


class torch_adafactor(LeafRule):
    """``torch.optim.Adafactor``, with the same arguments. Its ``eps`` is ``(eps1, eps2)`` here.

    Unlike optax's Adafactor, it factors the second moment over the last two axes of every leaf of
    rank 2 or more, bounds the second moment from below instead of adding an epsilon, and caps the
    relative step size at ``1 / sqrt(count)``.
    """

    learning_rate: ScalarOrSchedule = rate()
    beta2_decay: Scalar = hyperparameter(-0.8, at_most=0)
    eps1: Scalar | None = non_negative(default=None)
    eps2: Scalar = non_negative(default=1e-3)
    d: Scalar = hyperparameter(1.0, at_least=1)
    weight_decay: Scalar = non_negative(default=0.0)

    def slots(self) -> Slots:
        return _factored_slots()

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        grad_sq = square(grad)
        floor = jnp.finfo(grad_sq.dtype).eps if self.eps1 is None else self.eps1
        new = _factored_moment(slots, grad_sq, step.count**self.beta2_decay)
        if "v" in new:
            denominator = root(new["v"])
        else:
            rows = divide(new["v_row"], jnp.maximum(_mean(new["v_row"], -2), floor))
            denominator = root(rows) * root(new["v_col"])
        direction, sqrt_size = (
            divide(grad, jnp.maximum(denominator, floor)),
            math.sqrt(max(grad.size, 1)),
        )
        direction /= jnp.maximum(1, norm(direction) / (sqrt_size * self.d))
        lr: Any = self.learning_rate
        relative_step = jnp.minimum(lr, lax.rsqrt(step.count))
        step_size = relative_step * jnp.maximum(self.eps2, norm(step.param) / sqrt_size)
        return -step_size * direction - lr * self.weight_decay * step.param, new


class transformers_adafactor(LeafRule):
    """The ``Adafactor`` of Hugging Face's transformers. No learning rate is ``relative_step=True``.

    Unlike PyTorch's, it adds ``eps1`` to the squares, does not cap a given rate, may average its
    steps, and multiplies the weight decay by the leaf's scale.
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    eps1: Scalar = non_negative(default=1e-30)
    eps2: Scalar = non_negative(default=1e-3)
    clip_threshold: Scalar = hyperparameter(1.0, above=0)
    decay_rate: Scalar = hyperparameter(-0.8, at_most=0)
    beta1: Scalar | None = hyperparameter(None, at_least=0, at_most=1)
    weight_decay: Scalar = non_negative(default=0.0)
    scale_parameter: bool = True
    warmup_init: bool = False

    def slots(self) -> Slots:
        return {**_factored_slots(), **({} if self.beta1 is None else {"mu": Slot()})}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        new = _factored_moment(slots, square(grad) + self.eps1, step.count**self.decay_rate)
        if "v" in new:
            direction = divide(grad, root(new["v"]))
        else:
            rows = divide(root(new["v_row"]), root(_mean(new["v_row"], -2)))
            direction = divide(divide(grad, rows), root(new["v_col"]))
        sqrt_size = math.sqrt(max(grad.size, 1))
        direction /= jnp.maximum(1, norm(direction) / (sqrt_size * self.clip_threshold))
        lr: Any = self.learning_rate
        if lr is None:
            lr = jnp.minimum(1e-6 * step.count if self.warmup_init else 1e-2, lax.rsqrt(step.count))
        if self.scale_parameter:
            lr = lr * jnp.maximum(self.eps2, norm(step.param) / sqrt_size)
        change = lr * direction
        if self.beta1 is not None:
            change = new["mu"] = self.beta1 * slots["mu"] + (1 - self.beta1) * change
        return -change - lr * self.weight_decay * step.param, new


def _as_triple(value: object, what: str) -> tuple[float, ...]:
    if not (isinstance(value, list | tuple) and len(value) == 3):
        raise ValueError(f"{what} must be three numbers, got {value!r}.")
    return tuple(as_number(x, what) for x in value)


class scale_by_torch_muon(LeafRule):
    """The update direction of ``torch.optim.Muon``, with the same arguments.

    Unlike optax's Muon, it applies no bias correction to the momentum, and orthogonalizes in
    bfloat16. The update's scale depends on which axis holds the outputs: the first, or the last in
    the leaves that ``transposed`` selects.
    """

    momentum: ScalarOrSchedule = scheduled_decay()
    nesterov: bool = True
    ns_coefficients: tuple[float, ...] = checked(_as_triple, default=(3.4445, -4.775, 2.0315))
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
        transposed_paths = (
            () if self.transposed is None else flow.select(self.transposed, "transposed")
        )
        return {path: {"transposed": path in transposed_paths} for path in flow.leaves}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("momentum", slots["mu"], grad)
        mean = self.blend("momentum", mu, grad) if self.nesterov else mu
        outputs, inputs = mean.shape[::-1] if self.transposed else mean.shape
        needs_transpose = (outputs > inputs) != self.transposed
        matrix = self._orthogonalize(mean.T if needs_transpose else mean).astype(grad.dtype)
        factor = math.sqrt(max(1, outputs / max(inputs, 1)))
        if self.adjust_lr_fn == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(outputs, inputs))
        return factor * (matrix.T if needs_transpose else matrix), {"mu": mu}

    def _orthogonalize(self, wide: Array) -> Array:
        """Runs the Newton-Schulz iteration on a matrix with no more rows than columns.

        It rounds to bfloat16 wherever PyTorch stores a result, since that changes the output by 1%.
        Every operand is then a bfloat16 value, so a device's fastest precision loses nothing.
        """

        def to_bfloat16(x: Array) -> Array:
            return lax.reduce_precision(x.astype(jnp.float32), 8, 7)

        product = functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT)
        a, b, c = self.ns_coefficients
        x = to_bfloat16(wide)
        x = to_bfloat16(divide(x, to_bfloat16(jnp.maximum(norm(x), self.eps))))
        for _ in range(self.ns_steps):
            gram = to_bfloat16(product(x, x.T))
            x = to_bfloat16(a * x + product(to_bfloat16(b * gram + c * product(gram, gram)), x))
        return x
