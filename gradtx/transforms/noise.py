"""Gradient noise, and the PRNG key of a stage."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.aliases import Scalar
from gradtx.core.spec.fields import as_count, checked, non_negative
from gradtx.core.spec.slots import COUNT
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule


def as_key(value: Any, what: str) -> Any:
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


def check_one_key(rule: Any) -> None:
    if rule.key is not None and rule.seed is not None:
        name = type(rule).__name__
        raise ValueError(f"{name}: seed is another name for key. Give only one of them.")


def key_data(rule: Any) -> Array:
    """From its field ``key`` or ``seed``, or else from the seed 0."""
    key = next((x for x in (rule.key, rule.seed) if x is not None), 0)
    return jnp.asarray(key, jnp.uint32) if np.ndim(key) else jax.random.PRNGKey(key)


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
    key: Any = checked(as_key, default=None)
    _: KW_ONLY
    seed: Any = checked(as_key, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_one_key(self)

    def shared(self) -> dict[str, Any]:
        return {"key_data": key_data(self)}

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
