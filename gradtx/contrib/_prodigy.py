"""Prodigy, which estimates its own learning rate."""

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from gradtx.base import meshes
from gradtx.base.aliases import DType, OptState, Scalar, ScalarOrSchedule, Selector
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.arithmetic import clip_for_squaring, divide, root, square
from gradtx.rule.fields import (
    as_state_dtype,
    check_of,
    checked,
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
)
from gradtx.rule.hyperparameters import blend, one_minus
from gradtx.rule.slots import COUNT, Slot, Slots
from gradtx.sparse.fence import fence


def _as_betas(value: object, what: str) -> tuple[Scalar, ...]:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise TypeError(f"{what} must be a pair such as (0.9, 0.999), got {value!r}.")
    return tuple(check_of(decay_rate())(beta, what) for beta in value)


class prodigy(TreeRule):
    """Prodigy: AdamW that estimates its own learning rate.

    Use it when you do not want to tune the learning rate. The estimate ``d``, which is ``estim_lr``
    in the state, starts tiny and never falls. It grows while the gradients keep pointing the way
    that the parameters have moved from their initial values ``params0``. The state is four times
    the size of the parameters. At step ``t``, counted from 1, with sums over all the parameters:

        step = d * learning_rate * sqrt(1 - b2**t) / (1 - b1**t)
        mu = b1 * mu + (1 - b1) * d * grad
        nu = b2 * nu + (1 - b2) * (d * grad)**2
        grad_sum = beta3 * grad_sum + (d / estim_lr0) * step * grad
        numerator = beta3 * numerator + (d / estim_lr0) * step * sum(grad * (params0 - param))
        d = max(d, estim_lr_coef * numerator / sum(abs(grad_sum)))
        param -= step * (mu / (sqrt(nu) + d * eps) + weight_decay * param)

    ``update`` needs ``params``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Mishchenko and Defazio, 2023, https://arxiv.org/abs/2306.06101

    Args:
        learning_rate: A multiplier of the estimate, as a number or a schedule. Leave it at 1, or
            give a schedule that peaks at 1.
        betas: The decay rates ``(b1, b2)`` of the first and second moments, each in [0, 1).
            ``set_hyperparams`` knows them as ``b1`` and ``b2``.
        beta3: The decay rate of the two sums behind the estimate. By default ``sqrt(b2)``.
        eps: Added to the denominator, times the estimate, to avoid dividing by zero.
        estim_lr0: The initial estimate. It should be too small, since the estimate only grows.
        estim_lr_coef: A multiplier of each new estimate. Raise it for larger steps.
        weight_decay: The strength of the decay, as a number or a schedule.
        safeguard_warmup: Whether ``grad_sum`` uses ``d`` in place of ``step``, which keeps a
            learning rate warmup from inflating the estimate.
        weight_decay_mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments, ``grad_sum`` and ``params0``: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.

    Examples:
        Minimize a quadratic without choosing a learning rate.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.contrib.prodigy(), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(300):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=1))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate(default=1.0)
    betas: tuple[Scalar, Scalar] = checked(_as_betas, default=(0.9, 0.999))
    beta3: Scalar | None = decay_rate(default=None)
    eps: Scalar = non_negative(default=1e-8)
    estim_lr0: Scalar = checked(check_of(hyperparameter(above=0)), default=1e-6, numeric=True)
    estim_lr_coef: Scalar = non_negative(default=1.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    safeguard_warmup: bool = False
    weight_decay_mask: Selector = selector(default=None)
    _: KW_ONLY
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    _applies_a_rate = True

    def _hyperparameters(self) -> dict[str, Any]:
        return {**super()._hyperparameters(), "b1": self.betas[0], "b2": self.betas[1]}

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        values = dict(values)
        betas = values.pop("b1", self.betas[0]), values.pop("b2", self.betas[1])
        return dataclasses.replace(self, betas=betas, **values)

    def slots(self) -> Slots:
        return {
            "mu": Slot(),
            "nu": Slot(real=True),
            "grad_sum": Slot(),
            "params0": Slot(jnp.asarray),
        }

    def shared(self) -> dict[str, Any]:
        return {"estim_lr": self.estim_lr0, "numerator": np.float32(0)}

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> dict[str, Any]:
        flow.densify("prodigy needs sums over every row")
        store, estimate = stage.store(flow, state), jnp.asarray(state["estim_lr"])
        now = stage.in_force(state, estimate.dtype)
        count = jnp.asarray(state[COUNT], estimate.dtype) + 1
        beta3 = jnp.sqrt(now.b2) if now.beta3 is None else now.beta3
        bias_correction = jnp.sqrt(one_minus(now, "b2", count)) / one_minus(now, "b1", count)
        step_size = estimate * now.learning_rate * bias_correction
        growth = estimate / self.estim_lr0
        numerator, denominator, moments = beta3 * state["numerator"], jnp.zeros_like(estimate), {}
        for leaf in filter(store.holds, flow):
            dtype = store.dtype(leaf)
            old, grad = store.read(leaf), clip_for_squaring(leaf.values.astype(dtype))
            weights = leaf.weights("prodigy")  # They may have been loaded after init.
            # Apart from the sums below, so that a GPU writes it in place.
            start = fence(jnp.where(store.steps_of(leaf) == 0, weights, old["params0"]))
            displacement = start - weights
            weight = growth * (estimate if self.safeguard_warmup else step_size)
            moments[leaf.path] = new = {
                "mu": blend(now, "b1", old["mu"], estimate * grad),
                "nu": blend(now, "b2", old["nu"], square(clip_for_squaring(estimate * grad))),
                "grad_sum": beta3 * old["grad_sum"] + weight * grad,
                "params0": start,
            }
            sums = jnp.sum(grad.conj() * displacement).real, jnp.sum(jnp.abs(new["grad_sum"]))
            progress, size = (meshes.device_sum(x, flow.split_of(leaf)) for x in sums)
            numerator, denominator = numerator + growth * step_size * progress, denominator + size
        candidate = now.estim_lr_coef * divide(numerator, denominator)
        estimate = jnp.maximum(estimate, candidate).astype(estimate.dtype)
        decayed = stage.selected(flow).leaves
        for leaf in filter(store.holds, flow):
            new = moments[leaf.path]
            direction = divide(new["mu"], root(new["nu"]) + estimate * now.eps)
            if leaf.path in decayed:
                direction += now.weight_decay * leaf.weights("prodigy")
            leaf.values = (-step_size * direction).astype(store.dtype(leaf))
            store.write(leaf, new)
        return {
            **store.state(),
            "estim_lr": estimate,
            "numerator": numerator.astype(estimate.dtype),
        }
