"""Layer-wise optimizers, which scale the step of each parameter array by a norm of that array."""

from collections.abc import Sequence

from gradtx.base.aliases import Scalar, ScalarOrSchedule, Selector
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.rule.fields import decay_rate, momentum_rate, non_negative, rate, selector
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.layerwise import fromage_step, scale_by_novograd, scale_by_trust_ratio
from gradtx.transforms.momentum import trace
from gradtx.transforms.scale import scale_by_learning_rate


class lamb(Optimizer):
    """AdamW with a layer-wise trust ratio, for training transformers with very large batches.

    LAMB rescales AdamW's step so that each parameter array moves by the fraction ``learning_rate``
    of its own L2 norm. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        direction += weight_decay * param
        param -= learning_rate * direction * norm(param) / norm(direction)

    If either norm is zero, their ratio is taken as 1. ``update`` needs ``params``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: You et al., 2020, https://arxiv.org/abs/1904.00962

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.

    Examples:
        Each parameter moves by 1% of its size, whatever the size of its gradient.

        >>> import gradtx
        >>> tx = gradtx.lamb(0.01)
        >>> params, grads = {"large": 50.0, "small": 2.0}, {"large": 0.1, "small": 30.0}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(f"{updates['large']:.2f} {updates['small']:.2f}")
        -0.50 -0.02
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-6)
    eps_root: Scalar = non_negative(default=0.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, scale_by_adam),
            stage(self, add_decayed_weights),
            stage(self, scale_by_trust_ratio, {"eps": 0.0, "mask": None}),
            stage(self, scale_by_learning_rate),
        ]


class lars(Optimizer):
    """Momentum SGD with a layer-wise trust ratio, for very large batches in convolutional models.

    LARS rescales the gradient of each parameter array in proportion to the L2 norm of its weights:

        grad += weight_decay * param
        ratio = trust_coefficient * norm(param) / (norm(grad) + eps)
        step = momentum * step + learning_rate * ratio * grad
        param -= step

    If either norm is zero, ``ratio`` is 1. The learning rate is applied before the momentum.
    ``update`` needs ``params``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: You et al., 2017, https://arxiv.org/abs/1708.03888

    Args:
        learning_rate: The step size, as a number or a schedule.
        weight_decay: The strength of the L2 penalty, as a number or a schedule.
        weight_decay_mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default, all of them.
        trust_coefficient: The norm of the rescaled gradient, as a fraction of the norm of the
            weights.
        eps: Added to the norm of the gradient.
        trust_ratio_mask: The parameters to rescale: a glob such as ``"*/kernel"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default, all of them. The
            others get plain momentum SGD.
        momentum: The decay rate of the momentum, in [0, 1].
        nesterov: Whether to use Nesterov momentum.
        state_dtype: How to store the momentum: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.

    Examples:
        The first step moves each parameter by 1% of its size, however large its gradient.

        >>> import gradtx
        >>> tx = gradtx.lars(1.0, trust_coefficient=0.01)
        >>> params, grads = {"large": 50.0, "small": 2.0}, {"large": 0.1, "small": 30.0}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(f"{updates['large']:.2f} {updates['small']:.2f}")
        -0.50 -0.02
    """

    learning_rate: ScalarOrSchedule = rate()
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_decay_mask: Selector = selector(default=True)
    trust_coefficient: Scalar = non_negative(default=0.001)
    eps: Scalar = non_negative(default=0.0)
    trust_ratio_mask: Selector = selector(default=True)
    momentum: Scalar = momentum_rate(default=0.9)
    nesterov: bool = False

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, add_decayed_weights, mask="weight_decay_mask"),
            stage(self, scale_by_trust_ratio, mask="trust_ratio_mask"),
            stage(self, scale_by_learning_rate),
            stage(self, trace, decay="momentum"),
        ]


class novograd(Optimizer):
    """Momentum SGD on gradients that are normalized layer by layer, with half of Adam's state.

    NovoGrad's second moment ``nu`` is a single number for each parameter array, and starts from the
    first gradient's squared L2 norm:

        nu = b2 * nu + (1 - b2) * norm(grad)**2
        mu = b1 * mu + grad / (sqrt(nu + eps_root) + eps) + weight_decay * param
        param -= learning_rate * mu

    ``update`` needs ``params``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Ginsburg et al., 2019, https://arxiv.org/abs/1905.11286

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the momentum ``mu``, in [0, 1].
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        weight_decay: The strength of the decay, as a number or a schedule.
        state_dtype: How to store ``mu``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.

    Examples:
        The first step keeps the gradient's direction, and its norm is the learning rate.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.novograd(0.1), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([300.0, -400.0]), tx.init(w), w)
        >>> print(jnp.array_str(updates, precision=2))
        [-0.06  0.08]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = momentum_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.25)
    eps: Scalar = non_negative(default=1e-6)
    eps_root: Scalar = non_negative(default=0.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)

    stage_types = scale_by_novograd, scale_by_learning_rate


class fromage(Optimizer):
    """Frobenius matched gradient descent, which moves each layer by a fraction of its own norm.

    Fromage keeps no moments, and its learning rate is a relative change, so one value such as 0.01
    suits many models. The final division offsets the growth in norm that a step at right angles to
    the weights would cause. For each parameter array:

        step = grad * max(norm(param), min_norm) / max(norm(grad), min_norm)
        param = (param - learning_rate * step) / sqrt(1 + learning_rate**2)

    Weights that start at zero move very slowly. ``update`` needs ``params``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Bernstein et al., 2020, https://arxiv.org/abs/2002.03432

    Args:
        learning_rate: The step size as a fraction of each array's L2 norm: a number or a schedule.
        min_norm: The lower bound of both norms.
        state_dtype: Has no effect, since this optimizer keeps no arrays for the parameters.

    Examples:
        Each parameter moves by about 1% of its size, whatever the size of its gradient.

        >>> import gradtx
        >>> tx = gradtx.fromage(0.01)
        >>> params, grads = {"large": 50.0, "small": 2.0}, {"large": 0.1, "small": 30.0}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(f"{updates['large']:.2f} {updates['small']:.2f}")
        -0.50 -0.02
    """

    learning_rate: ScalarOrSchedule = rate()
    min_norm: Scalar = non_negative(default=1e-6)

    stage_types = scale_by_trust_ratio, fromage_step
