"""Differentially private SGD."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import OptState, Scalar, ScalarOrSchedule
from gradtx.base.paths import Leaves, path_of, quote
from gradtx.contrib._private_axes import division_of
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.order import PRIVACY_ADVICE
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.stage import Stage
from gradtx.interop.frameworks import is_masked
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.rule.fields import (
    check_of,
    checked,
    hyperparameter,
    limit,
    momentum_rate,
    non_negative,
    optional,
    rate,
)
from gradtx.rule.secret import Secret
from gradtx.sparse.collective import AxisName
from gradtx.sparse.rows import is_rows
from gradtx.transforms.momentum import trace
from gradtx.transforms.noise import SeedOrKey, as_key, check_one_key, key_data
from gradtx.transforms.per_example import clipped_sums
from gradtx.transforms.scale import scale_by_learning_rate

_MASK_STREAM = 0x7FFFFFFF  # Beyond the number of leaves, so it is no key that a step splits off.
_ADVICE = "Use jax.vmap(jax.grad(loss), in_axes=(None, 0))(params, batch), and then update."


def _as_secret(key: object, what: str) -> Secret | None:
    return key if key is None or isinstance(key, Secret) else Secret(as_key(key, what))


def _as_axis_name(name: object, what: str) -> object:
    return tuple(name) if isinstance(name, list) else name


class differentially_private_aggregate(TreeRule):
    """Turns per-example gradients into one differentially private gradient.

    Put it first in a chain to train privately with any optimizer. It clips each example's gradient,
    and adds Gaussian noise to their sum:

        clipped[i] = grad[i] * min(1, l2_norm_clip / norm(grad[i]))
        update = (sum(clipped) + noise_multiplier * l2_norm_clip * normal()) / batch_size

    Each gradient needs a leading axis for the example, as
    ``jax.vmap(jax.grad(loss), in_axes=(None, 0))`` gives it. An example whose gradient is infinite
    or NaN adds nothing. This must be the first stage, and take every parameter that is not frozen.

    gradtx does no privacy accounting. Tell your accountant which of these two forms you use:

    - Without ``batch_size``, batches have a fixed, public size, as when sampling without
      replacement. Neighboring data sets differ by replacing one example, which changes the sum by
      at most ``2 * l2_norm_clip``.
    - With it, batches may come from Poisson sampling, and be padded with zero gradients.
      Neighboring data sets differ by adding or removing one example, which changes the sum by at
      most ``l2_norm_clip``.

    Sparse gradients: ``SparseRows`` are an error, since it needs a dense gradient for each example.

    Paper: Abadi et al., 2016, https://arxiv.org/abs/1607.00133

    Args:
        l2_norm_clip: The largest L2 norm of one example's gradient, over all the parameters.
        noise_multiplier: The standard deviation of the noise, as a multiple of ``l2_norm_clip``.
        key: An integer seed or a PRNG key, which is required. Whoever knows it can remove the
            noise, so draw it with ``secrets.randbits(64)``. It is left out of ``repr``,
            ``summary``, the config and the state. A resumed run may have another key, and
            ``reset`` does not restart the noise.
        seed: Another name for ``key``. Give only one of the two.
        batch_size: The divisor, for Poisson sampling: the expected number of examples, on all
            devices together. By default, the number of examples that the gradients hold.
        axis_name: Under ``pmap``, the axis over which the batch is split. The stage then adds up
            the devices' examples, so reduce nothing yourself. ``shard_map`` needs no name.

    Examples:
        With the noise off, the outlier 30 is clipped to 1 before the mean is taken.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> tx = gradtx.contrib.differentially_private_aggregate(1.0, noise_multiplier=0.0, key=0)
        >>> update, state = jax.jit(tx.update)(jnp.array([0.5, 30.0]), tx.init(0.0), 0.0)
        >>> print(f"{update:.2f}")
        0.75
    """

    l2_norm_clip: Scalar = limit()
    noise_multiplier: Scalar = non_negative()
    key: SeedOrKey | None = checked(_as_secret, default=None, secret=True)
    _: KW_ONLY
    seed: SeedOrKey | None = checked(_as_secret, default=None, secret=True)
    batch_size: Scalar | None = checked(optional(check_of(hyperparameter(above=0))), default=None)
    axis_name: AxisName | None = checked(_as_axis_name, default=None, text=True)

    takes_examples = needs_examples = True
    _lasting = ("key_data",)  # Two steps with the same noise would reveal their difference.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_one_key(self)
        if self.key is None and self.seed is None:
            raise TypeError(
                "a private optimizer needs a secret key, since anyone could remove the noise of a "
                "default one. Pass key=secrets.randbits(64), to from_config or load_config too."
            )

    def shared(self) -> dict[str, Any]:
        first, mask = self._key_and_mask()
        return {"key_data": first ^ mask}

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> dict[str, Any]:
        leaves, name = list(flow), stage.user_facing_name
        if not leaves or flow.is_dry_run:
            return {}
        _check_gradients(flow, name)
        named = None if self.axis_name is None else meshes.as_axes(self.axis_name)
        over, now = division_of(flow, named, name), stage.in_force(state, flow.real_dtype)
        count = self.batch_size
        if count is None and not (count := len(leaves[0].values)):
            raise ValueError(f"{name}: the batch is empty. For Poisson sampling, pass batch_size.")
        count *= meshes.device_count(over.examples) if self.batch_size is None else 1

        grads = flow.grads.rebuild({leaf.path: leaf.values for leaf in leaves})
        sums = Leaves(clipped_sums(grads, now.l2_norm_clip, over.leaves)[0])
        deviation = now.noise_multiplier * jnp.where(now.noise_multiplier > 0, now.l2_norm_clip, 0)
        _, mask = self._key_and_mask()
        key = jax.random.wrap_key_data(state["key_data"] ^ mask)
        next_key, *keys = jax.random.split(key, len(leaves) + 1)
        for leaf, key in zip(leaves, keys, strict=True):
            total = meshes.device_sum(sums[leaf.path], over.examples)
            key = meshes.device_key(key, (*over.leaves[leaf.path], *over.models))
            noise = deviation * jax.random.normal(key, total.shape, leaf.dtype)
            if leaf.dtype.kind == "c":  # JAX divides the variance between the two parts.
                noise *= math.sqrt(2)
            leaf.values = ((total + noise) / count).astype(leaf.dtype)
        return {"key_data": jax.random.key_data(next_key) ^ mask}

    def _key_and_mask(self) -> tuple[jax.Array, jax.Array]:
        """Returns the first step's key, and the bits with which the state hides each step's.

        A checkpoint then reveals no noise, and any key that resumes it decides the noise to come.
        """
        secret: Any = self.seed if self.key is None else self.key
        first = key_data(secret.value)
        return first, jax.random.fold_in(first, _MASK_STREAM)


def _check_gradients(flow: Flow, name: str) -> None:
    for leaf in flow:
        shape = dtypes.shape_of(leaf.update)
        wanted = shape[1:] if leaf.param is None else dtypes.shape_of(leaf.param)
        if is_rows(flow.grads.get(leaf.path)) or not shape or shape[1:] != wanted:
            raise ValueError(
                f"{name} needs a dense gradient for each example, along a first axis, but that of "
                f"{quote(leaf.path)} has shape {shape}.\n  {_ADVICE}"
            )
    nodes = jax.tree.leaves_with_path(flow.grads.tree, is_leaf=is_masked)
    hidden = {path_of(keys) for keys, x in nodes if is_masked(x)}  # By optax's wrappers.
    given = {path for path, grad in flow.grads.items() if dtypes.is_trainable(grad)}
    for path in sorted(hidden | (given - flow.leaves.keys() - flow.frozen)):
        raise ValueError(
            f"{name} does not get {quote(path)}, so an example's influence on the whole model "
            f"is not bounded.\n  {PRIVACY_ADVICE}"
        )


class dpsgd(Optimizer):
    """DP-SGD: stochastic gradient descent with differential privacy.

    Use it to limit what a model can reveal about any one training example. It clips each example's
    gradient, adds Gaussian noise to their sum, and takes an SGD step:

        clipped[i] = grad[i] * min(1, l2_norm_clip / norm(grad[i]))
        private = (sum(clipped) + noise_multiplier * l2_norm_clip * normal()) / batch_size
        trace = momentum * trace + private
        param -= learning_rate * trace

    Each gradient needs a leading axis for the example, as
    ``jax.vmap(jax.grad(loss), in_axes=(None, 0))`` gives it. An example whose gradient is infinite
    or NaN adds nothing. This must be the first stage, and take every parameter that is not frozen.

    gradtx does no privacy accounting. Tell your accountant which of these two forms you use:

    - Without ``batch_size``, batches have a fixed, public size, as when sampling without
      replacement. Neighboring data sets differ by replacing one example, which changes the sum by
      at most ``2 * l2_norm_clip``.
    - With it, batches may come from Poisson sampling, and be padded with zero gradients.
      Neighboring data sets differ by adding or removing one example, which changes the sum by at
      most ``l2_norm_clip``.

    To accumulate gradients, chain ``differentially_private_aggregate`` with a ``MultiSteps`` around
    ``sgd``. ``MultiSteps`` itself takes no per-example gradients.

    Sparse gradients: ``SparseRows`` are an error, since it needs a dense gradient for each example.

    Paper: Abadi et al., 2016, https://arxiv.org/abs/1607.00133

    Args:
        learning_rate: The step size, as a number or a schedule.
        l2_norm_clip: The largest L2 norm of one example's gradient, over all the parameters.
        noise_multiplier: The standard deviation of the noise, as a multiple of ``l2_norm_clip``.
        key: An integer seed or a PRNG key, which is required. Whoever knows it can remove the
            noise, so draw it with ``secrets.randbits(64)``. It is left out of ``repr``,
            ``summary``, the config and the state. A resumed run may have another key, and
            ``reset`` does not restart the noise.
        momentum: The decay rate of the momentum ``trace``, in [0, 1]. By default there is no
            momentum.
        nesterov: Whether to use Nesterov momentum.
        state_dtype: How to store the momentum: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        seed: Another name for ``key``. Give only one of the two.
        batch_size: The divisor, for Poisson sampling: the expected number of examples, on all
            devices together. By default, the number of examples that the gradients hold.
        axis_name: Under ``pmap``, the axis over which the batch is split. The stage then adds up
            the devices' examples, so reduce nothing yourself. ``shard_map`` needs no name.

    Examples:
        Estimate a mean of about 2. Clipping keeps the one outlier from pulling it to 12.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> data = jnp.array([2.0] * 99 + [1000.0])
        >>> tx = gradtx.contrib.dpsgd(0.2, l2_norm_clip=1.0, noise_multiplier=1.0, key=42)
        >>> @jax.jit
        ... def step(w, state):
        ...     grads = jax.vmap(jax.grad(lambda w, x: (w - x) ** 2), in_axes=(None, 0))(w, data)
        ...     update, state = tx.update(grads, state, w)
        ...     return w + update, state
        >>> w, state = jnp.zeros(()), tx.init(jnp.zeros(()))
        >>> for _ in range(50):
        ...     w, state = step(w, state)
        >>> print(f"{w:.1f}")
        2.0
    """

    learning_rate: ScalarOrSchedule = rate()
    l2_norm_clip: Scalar = limit()
    noise_multiplier: Scalar = non_negative()
    key: SeedOrKey | None = checked(_as_secret, default=None, secret=True)
    momentum: Scalar | None = momentum_rate(default=None)
    nesterov: bool = False
    _: KW_ONLY
    seed: SeedOrKey | None = checked(_as_secret, default=None, secret=True)
    batch_size: Scalar | None = checked(optional(check_of(hyperparameter(above=0))), default=None)
    axis_name: AxisName | None = checked(_as_axis_name, default=None, text=True)

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, differentially_private_aggregate),
            *stage_if(self, "momentum", trace, decay="momentum"),
            stage(self, scale_by_learning_rate),
        ]
