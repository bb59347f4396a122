"""Stages that zero, centre or perturb the update."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.core.leaf.arithmetic import row_mean
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import Scalar, as_count, checked, non_negative, selector
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import COUNT, Arrays, Slot, Slots
from gradtx.core.spec.step import Step
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule
from gradtx.selectors import Selector


class set_to_zero(Rule):
    """``update = 0``, even for a gradient that is not finite.

    >>> tx = set_to_zero()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    when_idle = Idle.RESTS
    _freezes = True

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.zeros_like(grad), {}


class freeze(set_to_zero):
    """Zeroes the updates of the leaves that the selector ``mask`` picks.

    It is only a stage. Before ``adamw``, the leaves still decay and have slots. After it, they have
    counted in any global norm. ``selective_transform`` has neither trap.

    >>> tx = freeze("*")
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    mask: Selector = selector()


class zero_nans(Rule):
    """Replaces NaN with 0. The slot ``found_nan`` tells whether each leaf's last update had any.

    >>> tx = zero_nans()
    >>> print(f"{tx.update(jnp.nan, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    when_idle = Idle.RESTS

    def slots(self) -> Slots:
        return {"found_nan": Slot(False, dtype=jnp.bool_, real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        missing = jnp.isnan(grad)
        return jnp.where(missing, 0, grad), {"found_nan": jnp.any(missing, keepdims=True)}

    def _runs_alone(self) -> bool:
        return True  # Its slot sums up the whole leaf, which the other rules need not wait for.


class centralize(Rule):
    """Takes each row's mean from it (Yong et al., 2020). Vectors pass unchanged.

    >>> tx, weights = centralize(), jnp.ones((1, 2))
    >>> print(tx.update(jnp.array([[3.0, -4.0]]), tx.init(weights), weights)[0].round(2))
    [[ 3.5 -3.5]]
    """

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad - row_mean(grad) if grad.ndim > 1 else grad, {}


def _as_key(value: Any, what: str) -> Any:
    """A seed, or the words of a key, since a transform holds no arrays."""
    if value is None:
        return None
    if dtypes.is_kind(value, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) == 0:
        return as_count(value, what, "a seed or a PRNG key", at_least=-(2**63))
    if np.shape(value) != jax.eval_shape(jax.random.PRNGKey, 0).shape:
        raise TypeError(f"{what} must be a seed or one key of JAX's default kind, got {value!r}.")
    return tuple(as_count(word, what, "a PRNG key", at_least=0) for word in np.asarray(value))


class add_noise(TreeRule):
    """Adds Gaussian noise of variance ``eta / count**gamma`` (Neelakantan et al., 2015).

    Of a sparse update, only the rows touched get noise.

    Args:
        eta: The variance in the first step.
        gamma: How fast it falls.
        key: A seed or a PRNG key. By default 0.
        seed: Another name for ``key``.

    >>> tx = add_noise(0.0, 0.55, key=0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    eta: Scalar = non_negative()
    gamma: Scalar = non_negative()
    key: Any = checked(_as_key, default=None)
    _: KW_ONLY
    seed: Any = checked(_as_key, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key is not None and self.seed is not None:
            raise ValueError("add_noise: seed is another name for key. Give only one of them.")

    def shared(self) -> dict[str, Any]:
        key = next((x for x in (self.key, self.seed) if x is not None), 0)
        return {
            "key_data": jnp.asarray(key, jnp.uint32) if np.ndim(key) else jax.random.PRNGKey(key)
        }

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        now = runner.in_force(state, flow.real_dtype)
        deviation = jnp.sqrt(
            now.eta / (jnp.asarray(state[COUNT], flow.real_dtype) + 1) ** now.gamma
        )
        later, own = jax.random.split(jax.random.wrap_key_data(state["key_data"]))
        leaves = list(flow)
        for leaf, key in zip(leaves, jax.random.split(own, len(leaves)), strict=True):
            noise = deviation * jax.random.normal(key, leaf.values.shape, leaf.dtype)
            leaf.values = leaf.values.astype(leaf.dtype) + noise.astype(leaf.dtype)
        return {"key_data": jax.random.key_data(later)}
