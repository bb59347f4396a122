"""Prodigy, which estimates its own learning rate."""

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from gradtx.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.leaf.arithmetic import divide, root, square
from gradtx.core.leaf.hyperparameters import blend, one_minus
from gradtx.core.leaf.squares import squarable
from gradtx.core.spec.fields import (
    as_state_dtype,
    check_of,
    checked,
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
)
from gradtx.core.spec.slots import COUNT, Slot, Slots
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule


def _as_betas(value: Any, what: str) -> tuple[Any, ...]:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise TypeError(f"{what} must be a pair such as (0.9, 0.999), got {value!r}.")
    return tuple(check_of(decay_rate())(beta, what) for beta in value)


class prodigy(TreeRule):
    """Prodigy (Mishchenko and Defazio, 2024): AdamW that finds its own step size.

    The state's ``estim_lr`` grows with the gradients' correlation with the way come so far. It
    needs ``params``, and dense gradients.

    Args:
        learning_rate: Multiplies the estimate. Leave it at 1, or give a schedule that peaks there.
        betas: Adam's ``b1`` and ``b2``, and known by those names to ``set_hyperparams``.
        beta3: The decay of the estimate's sums. By default ``sqrt(b2)``.
        eps: As in Adam.
        estim_lr0: The first estimate.
        estim_lr_coef: Multiplies each later one.
        weight_decay: As in ``adamw``, for the leaves that ``weight_decay_mask`` selects.
        safeguard_warmup: Keeps a warm-up from inflating the estimate.

    >>> tx = prodigy(estim_lr0=0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.100
    """

    learning_rate: ScalarOrSchedule = rate(default=1.0)
    betas: tuple[Any, Any] = checked(_as_betas, default=(0.9, 0.999))
    beta3: Scalar | None = decay_rate(default=None)
    eps: Scalar = non_negative(default=1e-8)
    estim_lr0: Scalar = checked(check_of(hyperparameter(above=0)), default=1e-6, numeric=True)
    estim_lr_coef: Scalar = non_negative(default=1.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    safeguard_warmup: bool = False
    weight_decay_mask: Selector = selector(default=None)
    _: KW_ONLY
    state_dtype: DType | None = checked(as_state_dtype, default=None)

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

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        flow.refuse_rows("prodigy needs sums over every row")
        store, estimate = runner.store(flow, state), jnp.asarray(state["estim_lr"])
        now = runner.in_force(state, estimate.dtype)
        count = jnp.asarray(state[COUNT], estimate.dtype) + 1
        beta3 = jnp.sqrt(now.b2) if now.beta3 is None else now.beta3
        debias = jnp.sqrt(one_minus(now, "b2", count)) / one_minus(now, "b1", count)
        step_size = estimate * now.learning_rate * debias
        growth = estimate / self.estim_lr0
        numerator, denominator, moments = beta3 * state["numerator"], jnp.zeros_like(estimate), {}
        for leaf in filter(store.holds, flow):
            dtype = store.dtype(leaf)
            old, grad = store.read(leaf), squarable(leaf.values.astype(dtype))
            way = old["params0"] - leaf.weights("prodigy")
            weight = growth * (estimate if self.safeguard_warmup else step_size)
            moments[leaf.path] = new = {
                "mu": blend(now, "b1", old["mu"], estimate * grad),
                "nu": blend(now, "b2", old["nu"], square(squarable(estimate * grad))),
                "grad_sum": beta3 * old["grad_sum"] + weight * grad,
                "params0": old["params0"],
            }
            numerator += growth * step_size * jnp.sum(grad.conj() * way).real
            denominator += jnp.sum(jnp.abs(new["grad_sum"]))
        found = now.estim_lr_coef * divide(numerator, denominator)
        estimate = jnp.maximum(estimate, found).astype(estimate.dtype)
        decayed = runner.selected(flow).leaves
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
