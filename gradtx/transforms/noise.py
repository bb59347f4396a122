"""Gradient noise, and the PRNG key of a stage."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike, OptState, Scalar
from gradtx.base.jax_internals import Tracer
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.fields import as_count, checked, non_negative
from gradtx.rule.slots import COUNT, Arrays

SeedOrKey = TypeAliasType("SeedOrKey", ArrayLike | Sequence[int])
"""An integer seed, a PRNG key, or the integers of a key's data."""


class _HasKey(Protocol):
    @property
    def key(self) -> object: ...

    @property
    def seed(self) -> object: ...


def as_key(value: Any, what: str) -> SeedOrKey | None:
    """Checks a seed or a PRNG key, and converts it to Python integers, which can be hashed."""
    if value is None:
        return None
    if dtypes.is_kind(value, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, Tracer):
        return value
    if np.ndim(value) == 0:
        is_int = type(value) is int
        return value if is_int else as_count(value, what, "a seed or a PRNG key", at_least=-(2**63))
    if np.shape(value) != jax.eval_shape(jax.random.PRNGKey, 0).shape:
        raise TypeError(f"{what} must be a seed or one key of JAX's default kind, got {value!r}.")
    return tuple(as_count(word, what, "a PRNG key", at_least=0) for word in np.asarray(value))


def check_one_key(rule: _HasKey) -> None:
    if rule.key is not None and rule.seed is not None:
        name = type(rule).__name__
        raise ValueError(f"{name}: seed is another name for key. Give only one of them.")


def key_data(key: Any) -> Array:
    """Returns the raw PRNG key for a result of ``as_key``. All the bits of a seed count."""
    if np.ndim(key):
        return jnp.asarray(key, jnp.uint32)
    if not isinstance(key, int) or -(2**31) <= key < 2**32:
        return jax.random.PRNGKey(key)
    data = jax.random.PRNGKey(int(key < 0))
    for shift in range(0, key.bit_length(), 32):
        data = jax.random.fold_in(data, np.uint32((abs(key) >> shift) % 2**32))
    return data


class add_noise(TreeRule):
    """Adds Gaussian noise that fades over time, which can help very deep networks train.

    At step ``t``, counted from 1:

        update = grad + sqrt(eta / t**gamma) * normal()

    The state holds the PRNG key, so a resumed run draws the same noise.

    Sparse gradients: the step is dense, unless it is inside ``lazy``. There, only the touched rows
    get noise.

    Paper: Neelakantan et al., 2015, https://arxiv.org/abs/1511.06807

    Args:
        eta: The variance of the noise in the first step.
        gamma: The exponent with which the variance falls. With 0 it stays constant.
        key: An integer seed or a PRNG key. By default, the seed 0. Two stages with the same key
            draw the same numbers.
        seed: Another name for ``key``. Give only one of the two.

    Examples:
        The variance is 4 in the first step, and half of that in the second.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.add_noise(eta=4.0, gamma=1.0, key=0), jnp.zeros(10_000)
        >>> state = tx.init(grads)
        >>> for _ in range(2):
        ...     updates, state = tx.update(grads, state)
        ...     print(f"{updates.var():.0f}")
        4
        2
    """

    eta: Scalar = non_negative()
    gamma: Scalar = non_negative()
    key: SeedOrKey | None = checked(as_key, default=None)
    _: KW_ONLY
    seed: SeedOrKey | None = checked(as_key, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_one_key(self)

    def shared(self) -> Arrays:
        return {"key_data": key_data(next((x for x in (self.key, self.seed) if x is not None), 0))}

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> Arrays:
        now = stage.in_force(state, flow.real_dtype)
        deviation = jnp.sqrt(
            now.eta / (jnp.asarray(state[COUNT], flow.real_dtype) + 1) ** now.gamma
        )
        next_key, step_key = jax.random.split(jax.random.wrap_key_data(state["key_data"]))
        leaves = list(flow)
        for leaf, key in zip(leaves, jax.random.split(step_key, len(leaves)), strict=True):
            key = meshes.device_key(key, flow.split_of(leaf))
            noise = deviation * jax.random.normal(key, leaf.values.shape, leaf.dtype)
            leaf.values = leaf.values.astype(leaf.dtype) + noise.astype(leaf.dtype)
        return {"key_data": jax.random.key_data(next_key)}
