"""Differentially private SGD."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import dtypes
from gradtx.aliases import Scalar, ScalarOrSchedule
from gradtx.core.spec.fields import checked, limit, momentum_rate, non_negative, rate
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree.stage import Stage
from gradtx.core.tree_rule import TreeRule
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.paths import quote
from gradtx.transforms.momentum import trace
from gradtx.transforms.noise import as_key, check_one_key, key_data
from gradtx.transforms.per_example import per_example_global_norm_clip
from gradtx.transforms.scale import scale_by_learning_rate

_HOW = "Use jax.vmap(jax.grad(loss), in_axes=(None, 0))(params, batch), and then update."


class differentially_private_aggregate(TreeRule):
    """Turns a gradient for each example into one private gradient (Abadi et al., 2016).

    It clips each example's gradient, sums them, adds Gaussian noise and divides by their number. It
    goes first in a chain, and each gradient has a leading axis for the example. It does no privacy
    accounting.

    Args:
        l2_norm_clip: The largest L2 norm of an example's gradient, over the whole tree.
        noise_multiplier: The noise's standard deviation, over ``l2_norm_clip``.
        key: A seed or a PRNG key. Whoever knows it can remove the noise, and it is in the config
            and in the state. ``reset`` does not start the noise again.
        seed: Another name for ``key``.

    >>> tx = differentially_private_aggregate(1.0, 0.0, key=0)
    >>> print(tx.update(jnp.array([0.5, 30.0]), tx.init(0.0), 0.0)[0])
    0.75
    """

    l2_norm_clip: Scalar = limit()
    noise_multiplier: Scalar = non_negative()
    key: Any = checked(as_key, default=None)
    _: KW_ONLY
    seed: Any = checked(as_key, default=None)

    takes_examples = needs_examples = True
    _lasting = ("key_data",)  # Two steps with the same noise would reveal their difference.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_one_key(self)
        if self.key is None and self.seed is None:
            warnings.warn(
                "differentially_private_aggregate has no key, so its noise is that of the seed 0, "
                "which anyone can remove. Pass key=.",
                stacklevel=2,
            )

    def shared(self) -> dict[str, Any]:
        return {"key_data": key_data(self)}

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        leaves = list(flow)
        if not leaves or (flow.kernels and flow.kernels.is_dry_run):
            return {}
        for leaf in leaves:
            shape = dtypes.shape_of(leaf.update)
            wanted = shape[1:] if leaf.param is None else dtypes.shape_of(leaf.param)
            if leaf.is_sparse or not shape or shape[1:] != wanted:
                raise ValueError(
                    f"{runner.user_facing_name} needs a dense gradient for each example, along a first "
                    f"axis, but that of {quote(leaf.path)} has shape {shape}.\n  {_HOW}"
                )
        now, grads = runner.in_force(state, flow.real_dtype), [leaf.values for leaf in leaves]
        sums, _ = per_example_global_norm_clip(grads, now.l2_norm_clip)
        deviation = now.noise_multiplier * jnp.where(now.noise_multiplier > 0, now.l2_norm_clip, 0)
        later, *keys = jax.random.split(jax.random.wrap_key_data(state["key_data"]), len(sums) + 1)
        for leaf, total, key in zip(leaves, sums, keys, strict=True):
            noise = deviation * jax.random.normal(key, total.shape, leaf.dtype)
            leaf.values = ((total + noise) / len(grads[0])).astype(leaf.dtype)
        return {"key_data": jax.random.key_data(later)}


class dpsgd(Optimizer):
    """DP-SGD (Abadi et al., 2016): ``differentially_private_aggregate``, and then ``sgd``.

    >>> tx, x = dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=0.0, key=0), jnp.zeros(())
    >>> loss, batch = lambda x, target: (x - target) ** 2, jnp.array([0.25, 30.0])
    >>> grads = jax.vmap(jax.grad(loss), in_axes=(None, 0))(x, batch)
    >>> print(f"{tx.update(grads, tx.init(x), x)[0]:.3f}")
    0.075
    """

    learning_rate: ScalarOrSchedule = rate()
    l2_norm_clip: Scalar = limit()
    noise_multiplier: Scalar = non_negative()
    key: Any = checked(as_key, default=None)
    momentum: Scalar | None = momentum_rate(default=None)
    nesterov: bool = False
    _: KW_ONLY
    seed: Any = checked(as_key, default=None)

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, differentially_private_aggregate),
            *stage_if(self, "momentum", trace, decay="momentum"),
            stage(self, scale_by_learning_rate),
        ]
