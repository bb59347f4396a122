"""Adam and its variants."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, StageTypes, stage, stage_if
from gradtx.rule.fields import decay_rate, hyperparameter, non_negative, rate, selector, slot_dtype
from gradtx.transforms.adam import scale_by_adam, scale_by_rowwise_adam
from gradtx.transforms.adam_variants import (
    scale_by_adamax,
    scale_by_adan,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class adam(Optimizer):
    """Adam, a general-purpose optimizer that adapts the step size of each weight.

    Adam divides a running mean of the gradient by the root of a running mean of its square, so the
    steps hardly depend on the scale of the gradient. For weight decay, use ``adamw``. At step
    ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * direction

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense.

    Paper: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, as ``nadam`` does.
        eps_hat: Whether to add ``eps`` and ``eps_root`` before the bias correction of ``nu``.
            TensorFlow and Keras add ``eps`` there.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic whose two gradients differ in scale by a factor of about 1,000.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return 1000 * (w[0] - 1) ** 2 + (w[1] + 2) ** 2
        >>> tx, w = gradtx.adam(0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = False
    eps_hat: bool = False
    catch_up: bool = False

    stage_types: ClassVar[StageTypes] = scale_by_adam, scale_by_learning_rate


class adamw(adam):
    """Adam with decoupled weight decay, the usual choice for transformers.

    Adam divides a running mean of the gradient by the root of a running mean of its square. AdamW
    also shrinks the weights directly, so the decay does not pass through those means. At step
    ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * (direction + weight_decay * param)

    As in optax and PyTorch, the decay is multiplied by the learning rate. ``update`` needs
    ``params``.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense.

    Paper: Loshchilov and Hutter, 2019, https://arxiv.org/abs/1711.05101

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, as ``nadamw`` does.
        eps_hat: Whether to add ``eps`` and ``eps_root`` before the bias correction of ``nu``.
            TensorFlow and Keras add ``eps`` there.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic. The decay holds the weights a little short of the target.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.adamw(0.1, weight_decay=0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 0.99 -1.93]
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    stage_types = scale_by_adam, add_decayed_weights, scale_by_learning_rate


class rowwise_adam(adam):
    """Adam with one second moment for each row, to nearly halve an embedding table's state.

    The elements of a row share a denominator, so their steps keep their relative sizes. A row is a
    slice along the first axis, or the first two of stacked tables, so vectors and scalars get plain
    Adam. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * mean(grad**2 over the row)
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * direction

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense.

    Paper: none for this variant, which FBGEMM calls partial row-wise Adam. Adam is from Kingma and
    Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, as ``nadam`` does.
        eps_hat: Whether to add ``eps`` and ``eps_root`` before the bias correction of ``nu``.
            TensorFlow and Keras add ``eps`` there.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Update one row of a table. The second moment has one number for each row.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.rowwise_adam(0.1), jnp.zeros((3, 2))
        >>> grad = gradtx.SparseRows(jnp.array([1]), jnp.array([[1.0, 7.0]]), num_rows=3)
        >>> updates, state = tx.update(grad, tx.init(table))
        >>> print(jnp.array_str(updates[1], precision=2))
        [-0.02 -0.14]
        >>> gradtx.tree.get(state, "nu").shape
        (3,)
    """

    stage_types = scale_by_rowwise_adam, scale_by_learning_rate


class nadam(adam):
    """Adam with Nesterov momentum, which reacts sooner when the gradient changes.

    NAdam looks one step ahead, by mixing the current gradient into the first moment a second time.
    At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        mean = b1 * mu / (1 - b1**(t + 1)) + (1 - b1) * grad / (1 - b1**t)
        direction = mean / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * direction

    As in optax, ``b1`` is constant. For the momentum schedule of PyTorch's and Keras's NAdam, use
    ``scale_by_nadam``.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense.

    Paper: Dozat, 2016, https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum. Without it, this optimizer is ``adam``.
        eps_hat: Whether to add ``eps`` and ``eps_root`` before the bias correction of ``nu``.
            TensorFlow and Keras add ``eps`` there.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.nadam(0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
    """

    _: KW_ONLY
    nesterov: bool = True


class nadamw(adamw):
    """Adam with Nesterov momentum and decoupled weight decay, an alternative to ``adamw``.

    NAdamW looks one step ahead, by mixing the current gradient into the first moment a second time.
    It also shrinks the weights directly. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        mean = b1 * mu / (1 - b1**(t + 1)) + (1 - b1) * grad / (1 - b1**t)
        direction = mean / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * (direction + weight_decay * param)

    As in optax, ``b1`` is constant. For the momentum schedule of PyTorch's and Keras's NAdam, use
    ``scale_by_nadam``. ``update`` needs ``params``.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense.

    Papers: Dozat, 2016, https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ, and Loshchilov and
    Hutter, 2019, https://arxiv.org/abs/1711.05101

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum. Without it, this optimizer is ``adamw``.
        eps_hat: Whether to add ``eps`` and ``eps_root`` before the bias correction of ``nu``.
            TensorFlow and Keras add ``eps`` there.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic. The decay holds the weights a little short of the target.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.nadamw(0.1, weight_decay=0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 0.99 -1.93]
    """

    _: KW_ONLY
    nesterov: bool = True


class amsgrad(Optimizer):
    """Adam that divides by the largest second moment so far, for problems where Adam diverges.

    Adam forgets a rare large gradient, and its steps grow again. AMSGrad's denominator never
    shrinks. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        nu_max = max(nu_max, nu / (1 - b2**t))
        param -= learning_rate * (mu / (1 - b1**t)) / (sqrt(nu_max + eps_root) + eps)

    As in optax, the maximum is taken after the bias correction. The paper and PyTorch take the
    maximum of the uncorrected ``nu``, as ``scale_by_amsgrad(max_first=True)`` does.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense.

    Paper: Reddi et al., 2018, https://openreview.net/forum?id=ryQu7f-RZ

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        bias_correction_mu: Whether to divide ``mu`` by ``1 - b1**t``.
        bias_correction_nu: Whether to divide ``nu`` by ``1 - b2**t``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        After one gradient of 10, the denominator stays at 10, however fast ``nu`` decays.

        >>> import gradtx
        >>> tx, w = gradtx.amsgrad(1.0, b1=0.0, b2=0.5), 1.0
        >>> state = tx.init(w)
        >>> for grad in 10.0, 1.0, 1.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -1.00
        -0.10
        -0.10
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    _: KW_ONLY
    catch_up: bool = False

    stage_types = scale_by_amsgrad, scale_by_learning_rate


class adamax(Optimizer):
    """Adam that divides by the largest recent gradient, in place of the root mean square.

    A spike in the gradient enters the denominator at once and in full, which limits the step that
    the spike causes. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = max(b2 * nu, abs(grad) + eps)
        param -= learning_rate * (mu / (1 - b1**t)) / nu

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**24``. Otherwise it is dense.

    Paper: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the running maximum ``nu``, in [0, 1).
        eps: Added to the gradient's magnitude, to avoid dividing by zero.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        The denominator jumps to the spike of 10, and then halves in each step.

        >>> import gradtx
        >>> tx, w = gradtx.adamax(1.0, b1=0.0, b2=0.5), 1.0
        >>> state = tx.init(w)
        >>> for grad in 1.0, 10.0, 1.0, 1.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -1.00
        -1.00
        -0.20
        -0.40
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    _: KW_ONLY
    catch_up: bool = False

    stage_types: ClassVar[StageTypes] = scale_by_adamax, scale_by_learning_rate


class adamaxw(adamax):
    """Adamax with decoupled weight decay.

    Adamax divides a running mean of the gradient by the largest recent gradient, which limits the
    step that a spike causes. AdamaxW also shrinks the weights directly. At step ``t``, counted from
    1:

        mu = b1 * mu + (1 - b1) * grad
        nu = max(b2 * nu, abs(grad) + eps)
        param -= learning_rate * ((mu / (1 - b1**t)) / nu + weight_decay * param)

    ``update`` needs ``params``.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**24``. Otherwise it is dense.

    Papers: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980, and Loshchilov and Hutter, 2019,
    https://arxiv.org/abs/1711.05101

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the running maximum ``nu``, in [0, 1).
        eps: Added to the gradient's magnitude, to avoid dividing by zero.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic. The decay holds the weights short of the target.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.adamaxw(0.1, weight_decay=0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 0.92 -1.72]
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    stage_types = scale_by_adamax, add_decayed_weights, scale_by_learning_rate


class adabelief(Optimizer):
    """Adam that divides by the gradient's deviation from its running mean.

    AdaBelief takes larger steps than Adam where the gradient is steady, and similar steps where the
    gradient is mostly noise. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * (grad - mu)**2 + eps_root
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t)) + eps)
        param -= learning_rate * (direction + weight_decay * param)

    Sparse gradients: the step is dense, under ``TrainState`` and with ``catch_up`` too, unless it
    is inside ``lazy``.

    Paper: Zhuang et al., 2020, https://arxiv.org/abs/2010.07468

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the variance estimate ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added to the stored ``nu`` in every step, so it accumulates there.
        weight_decay: The strength of decoupled weight decay, as a number or a schedule. If it is
            given, ``update`` needs ``params``.
        weight_decay_mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, as ``nadam`` does.
        catch_up: Whether the state can hold rows that lag. The steps are dense all the same, since
            catch-up could be 1% away from the dense run.

    Examples:
        Under a steady gradient the steps grow. Adam's would all be -1.

        >>> import gradtx
        >>> tx, w = gradtx.adabelief(1.0), 1.0
        >>> state = tx.init(w)
        >>> for grad in 2.0, 2.0, 2.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -1.11
        -1.17
        -1.23
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-16)
    eps_root: Scalar = non_negative(default=1e-16)
    weight_decay: ScalarOrSchedule | None = rate(default=None)
    weight_decay_mask: Selector = selector(default=None)
    _: KW_ONLY
    nesterov: bool = False
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        decay = stage_if(self, "weight_decay", add_decayed_weights, mask="weight_decay_mask")
        return [stage(self, scale_by_belief), *decay, stage(self, scale_by_learning_rate)]


class radam(Optimizer):
    """Rectified Adam, which has a built-in warm-up.

    Early in training, the second moment rests on too few gradients to be reliable. RAdam tracks
    ``rho``, the effective number of samples in the second moment. It takes plain momentum steps
    until ``rho`` reaches ``threshold``, and then phases Adam's steps in. At step ``t``, counted
    from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        rho_max = 2 / (1 - b2) - 1
        rho = rho_max - 2 * t * b2**t / (1 - b2**t)
        direction = mu / (1 - b1**t)
        if rho >= threshold:
            r = sqrt(f(rho) / f(rho_max)), where f(x) = (x - 4) * (x - 2) / x
            direction *= r / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * direction

    The first steps are not normalized, so their size depends on the scale of the gradient.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Liu et al., 2020, https://arxiv.org/abs/1908.03265

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        threshold: The value of ``rho`` from which steps are adaptive. At least 4.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, as ``nadam`` does.

    Examples:
        The first step is plain momentum. The tenth is a small fraction of Adam's step of -1.

        >>> import gradtx
        >>> tx = gradtx.radam(1.0)
        >>> first, state = tx.update(3.0, tx.init(0.0))
        >>> for _ in range(9):
        ...     tenth, state = tx.update(3.0, state)
        >>> print(f"{first:.2f} {tenth:.2f}")
        -3.00 -0.05
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    threshold: Scalar = hyperparameter(5.0, at_least=4)
    _: KW_ONLY
    nesterov: bool = False

    stage_types = scale_by_radam, scale_by_learning_rate


class yogi(Optimizer):
    """Adam with an additive update of the second moment, which keeps steps from growing quickly.

    When gradients become small, Adam's second moment decays geometrically. Yogi's changes only in
    proportion to the new squared gradient. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu += (1 - b2) * sign(grad**2 - nu) * grad**2
        param -= learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t)) + eps)

    ``nu`` starts from 1e-6. As in optax, and unlike the paper, both moments are bias-corrected.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Zaheer et al., 2018,
    https://proceedings.neurips.cc/paper/2018/file/90365351ccc7437a1309dc64e4db32a3-Paper.pdf

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: Sets how slowly the second moment ``nu`` changes, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.

    Examples:
        Minimize a quadratic.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.yogi(0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-3)

    stage_types = scale_by_yogi, scale_by_learning_rate


class adan(Optimizer):
    """Adaptive Nesterov momentum, which also tracks how the gradient changes between steps.

    Adan aims to need fewer steps than ``adamw``, and keeps four arrays for each parameter in place
    of two. At step ``t``, counted from 1:

        change = grad - previous_grad, or 0 in the first step
        m = b1 * m + (1 - b1) * grad
        v = b2 * v + (1 - b2) * change
        n = b3 * n + (1 - b3) * (grad + (1 - b2) * change)**2
        mean = m / (1 - b1**t) + (1 - b2) * v / (1 - b2**t)
        direction = mean / (sqrt(n / (1 - b3**t) + eps_root) + eps)
        param -= learning_rate * (direction + weight_decay * param)

    As in optax, ``change`` in ``n`` and ``v`` in ``mean`` are weighted by ``1 - b2``, where the
    authors' code has ``b2``. ``update`` needs ``params``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Xie et al., 2022, https://arxiv.org/abs/2208.06677

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of ``m``, the running mean of the gradient, in [0, 1).
        b2: The decay rate of ``v``, the running mean of the gradient's change, in [0, 1).
        b3: The decay rate of the second moment ``n``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments and the previous gradient: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.

    Examples:
        Minimize a quadratic.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.adan(0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(800):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.98)
    b2: Scalar = decay_rate(default=0.92)
    b3: Scalar = decay_rate(default=0.99)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)

    stage_types = scale_by_adan, add_decayed_weights, scale_by_learning_rate
