"""Stages that zero or center the update, or keep the weights from turning negative."""

import jax.numpy as jnp
from jax import Array

from gradtx.base import meshes
from gradtx.base.aliases import Selector
from gradtx.base.paths import Path
from gradtx.core.rule import Rule
from gradtx.engine.flow import Flow
from gradtx.rule.arithmetic import row_mean
from gradtx.rule.fields import selector
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays, Shape, Slot, Slots
from gradtx.rule.step import Step


class set_to_zero(Rule):
    """Replaces every update with zeros, even one that is NaN or infinite.

    Use it in ``partition`` as the optimizer of the parameters that should not train. They are
    frozen for the whole chain, as with ``freeze``.

    Sparse gradients: the step is sparse.

    Args:
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.partition(
        ...     {"frozen": gradtx.set_to_zero(), "trained": gradtx.sgd(0.5)},
        ...     {"frozen": "encoder", "trained": "head"},
        ... )
        >>> grads = {"encoder": jnp.array(jnp.nan), "head": jnp.array(2.0)}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(updates["encoder"], updates["head"])
        0.0 -1.0
    """

    when_idle = Idle.SCALES
    _freezes = True

    def _frozen(self, flow: Flow) -> set[Path]:
        return set(flow.leaves)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.zeros_like(grad), {}


class freeze(set_to_zero):
    """Freezes the parameters that ``mask`` selects, wherever it stands in a chain.

    Every other stage skips them, so they are not decayed, and their gradients count in no norm.
    They still have moments in the state, which ``selective_transform`` saves.

    Sparse gradients: the step is sparse.

    Args:
        mask: The parameters to freeze: a glob such as ``"encoder/*"``, a list of globs, a pytree of
            booleans, or a function that returns one.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.chain(gradtx.sgd(0.5), gradtx.freeze("encoder/*"))
        >>> grads = {"encoder": {"kernel": jnp.array(2.0)}, "head": jnp.array(2.0)}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(updates["encoder"]["kernel"], updates["head"])
        0.0 -1.0
    """

    mask: Selector = selector()


class zero_nans(Rule):
    """Replaces each NaN in the update with 0, so that it cannot spread to the weights.

    Infinities pass through. To skip the whole step instead, use ``apply_if_finite``. The state's
    ``found_nan`` has one boolean for each array, which says whether its last update had a NaN.

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Args:
        state_dtype: Has no effect, since this stage stores only booleans.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.zero_nans(), jnp.array([1.0, jnp.nan])
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates, state["zero_nans"]["found_nan"])
        [1. 0.] True
    """

    when_idle = Idle.RESTS

    def slots(self) -> Slots:
        return {"found_nan": Slot(False, dtype=jnp.bool_, real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        is_nan = jnp.isnan(grad)
        found = meshes.on_any_device(jnp.any(is_nan, keepdims=True), step.split_over)
        return jnp.where(is_nan, 0, grad), {"found_nan": found}

    def _runs_alone(self) -> bool:
        return True  # found_nan reduces over the whole leaf, and other rules need not wait for it.


class centralize(Rule):
    """Subtracts from each row of the gradient its mean (gradient centralization).

    The mean is taken over every axis but the first, as in optax. The paper takes it over each
    output unit's inputs, which is the same for a kernel whose first axis is the output. Vectors and
    scalars pass through unchanged.

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Paper: Yong et al., 2020, https://arxiv.org/abs/2004.01461

    Args:
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.centralize(), jnp.array([[1.0, 3.0], [10.0, 20.0]])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [[-1.  1.]
         [-5.  5.]]
    """

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad - row_mean(grad) if grad.ndim > 1 else grad, {}

    def _row_depth(self, shape: Shape) -> int:
        return 1  # As in optax, whatever the shape.


class keep_params_nonnegative(Rule):
    """Changes any update that would make a weight negative, so that the weight ends at 0.

    It goes last in a chain, and ``update`` needs ``params``. A weight that is already negative is
    also raised to 0.

        update = max(update, -param)

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Args:
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.keep_params_nonnegative())
        >>> w = jnp.array([0.5, 3.0])
        >>> updates, _ = tx.update(jnp.array([2.0, 2.0]), tx.init(w), w)
        >>> print(gradtx.apply_updates(w, updates))
        [0. 1.]
    """

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.where((step.param + grad).real < 0, -step.param, grad), {}
