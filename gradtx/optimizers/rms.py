"""Optimizers that divide by the root of past squared gradients: RMSProp, Adagrad and relatives."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import jax.numpy as jnp

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.optimizers.sgd import decoupled_decay_stages
from gradtx.rule import fields
from gradtx.rule.fields import (
    checked,
    decay_rate,
    limit,
    momentum_rate,
    non_negative,
    rate,
    selector,
    starting_value,
    whole_number,
)
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.factored import scale_by_factored_rms
from gradtx.transforms.layerwise import scale_by_param_block_rms
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.rms import (
    scale_by_adadelta,
    scale_by_rms,
    scale_by_rowwise_rss,
    scale_by_rss,
    scale_by_stddev,
)
from gradtx.transforms.scale import scale, scale_by_learning_rate
from gradtx.transforms.sm3 import scale_by_sm3


class rmsprop(Optimizer):
    """RMSProp, which divides the gradient by its recent root mean square.

    RMSProp is common in reinforcement learning and for recurrent networks. By default it has
    neither momentum nor bias correction, so its first steps are larger than the learning rate:

        nu = decay * nu + (1 - decay) * grad**2
        step = learning_rate * grad / sqrt(nu + eps)
        if momentum is not None:
            step = momentum * previous_step + step
        param -= step

    As in optax, the learning rate is applied before the momentum, and ``eps`` is inside the square
    root. PyTorch does the opposite in both cases.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense.

    Papers: Tieleman and Hinton, 2012 (lecture slides), and for the centered form Graves, 2013,
    https://arxiv.org/abs/1308.0850

    Args:
        learning_rate: The step size, as a number or a schedule.
        decay: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, to avoid dividing by zero.
        initial_scale: The initial value of ``nu``.
        eps_in_sqrt: Whether ``eps`` is inside the square root. If false, the denominator is
            ``sqrt(nu) + eps``.
        centered: Whether to use the variance ``nu - mu**2`` in place of ``nu``, where ``mu`` is a
            running mean of the gradient with the same decay rate.
        momentum: The decay rate of the momentum, in [0, 1]. ``None`` turns momentum off and stores
            none.
        nesterov: Whether the momentum is Nesterov momentum.
        bias_correction: Whether to divide ``nu`` and ``mu`` by ``1 - decay**t`` at step ``t``.
        state_dtype: How to store ``nu`` and the momentum: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters. With ``centered``, it
            applies to the momentum only.
        decoupled_weight_decay: If given, each step also subtracts
            ``learning_rate * decoupled_weight_decay * param``, outside the momentum, as Keras and
            ``adamw`` do. A number or a schedule. ``update`` then needs ``params``.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Under a steady gradient, the steps shrink toward the learning rate as ``nu`` builds up.

        >>> import gradtx
        >>> tx, w = gradtx.rmsprop(1.0, decay=0.5), 1.0
        >>> state = tx.init(w)
        >>> for grad in 4.0, 4.0, 4.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -1.41
        -1.15
        -1.07
    """

    learning_rate: ScalarOrSchedule = rate()
    decay: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-8)
    initial_scale: Scalar = starting_value(default=0.0)
    eps_in_sqrt: bool = True
    centered: bool = False
    momentum: Scalar | None = momentum_rate(default=None)
    nesterov: bool = False
    bias_correction: bool = False
    _: KW_ONLY
    decoupled_weight_decay: ScalarOrSchedule | None = rate(default=None)
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        scaling = stage(self, scale_by_stddev if self.centered else scale_by_rms)
        momentum = stage_if(self, "momentum", trace, decay="momentum")
        decay = decoupled_decay_stages(self)
        return [scaling, stage(self, scale_by_learning_rate), *momentum, *decay]


class adagrad(Optimizer):
    """Adagrad, which slows each weight down according to all of its past gradients.

    Weights that seldom get a gradient keep large steps, which suits embedding tables and sparse
    features. The sum never decays, so steps keep shrinking in a long run:

        sum_of_squares += grad**2
        param -= learning_rate * grad / sqrt(sum_of_squares + eps)

    As in optax, ``eps`` is inside the square root. PyTorch adds it outside.

    Sparse gradients: the step is sparse.

    Paper: Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html

    Args:
        learning_rate: The step size, as a number or a schedule.
        initial_accumulator_value: The initial value of ``sum_of_squares``. Lower it if the
            gradients are far smaller than its root and the weights barely move.
        eps: Added inside the square root, to avoid dividing by zero.
        state_dtype: How to store ``sum_of_squares``: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters.

    Examples:
        Under a steady gradient, step ``t`` has the size ``1 / sqrt(t)``.

        >>> import gradtx
        >>> tx, w = gradtx.adagrad(1.0, initial_accumulator_value=0.0), 1.0
        >>> state = tx.init(w)
        >>> for grad in 3.0, 3.0, 3.0, 3.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -1.00
        -0.71
        -0.58
        -0.50
    """

    learning_rate: ScalarOrSchedule = rate()
    initial_accumulator_value: Scalar = starting_value(default=0.1)
    eps: Scalar = non_negative(default=1e-7)

    stage_types = scale_by_rss, scale_by_learning_rate


class rowwise_adagrad(adagrad):
    """Adagrad with one number of state for each row, for very large embedding tables.

    Rows that seldom get a gradient keep large steps, and the elements of a row share a step size. A
    row is a slice along the first axis, or the first two of stacked tables, so vectors and scalars
    get plain Adagrad:

        sum_of_squares += mean(grad**2 over the row)
        param -= learning_rate * grad / sqrt(sum_of_squares + eps)

    Sparse gradients: the step is sparse.

    Paper: none for this variant, which FBGEMM also implements. Adagrad is from Duchi et al., 2011,
    https://jmlr.org/papers/v12/duchi11a.html

    Args:
        learning_rate: The step size, as a number or a schedule.
        initial_accumulator_value: The initial value of ``sum_of_squares``. Lower it if the
            gradients are far smaller than its root and the weights barely move.
        eps: Added inside the square root, to avoid dividing by zero.
        state_dtype: How to store ``sum_of_squares``: a float dtype such as ``"bfloat16"``. Here
            ``"int8"`` also gives bfloat16. By default float32, or float64 for float64 parameters.

    Examples:
        Update one row of a table. The state has one number for each row, and only one changes.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.rowwise_adagrad(0.1), jnp.zeros((3, 2))
        >>> grad = gradtx.SparseRows(jnp.array([1]), jnp.array([[1.0, 7.0]]), num_rows=3)
        >>> updates, state = tx.update(grad, tx.init(table))
        >>> print(jnp.array_str(updates.to_dense()[1], precision=2))
        [-0.02 -0.14]
        >>> print(jnp.array_str(gradtx.tree.get(state, "sum_of_squares"), precision=1))
        [ 0.1 25.1  0.1]
    """

    stage_types = scale_by_rowwise_rss, scale_by_learning_rate


class adadelta(Optimizer):
    """Adadelta, which sizes each step from the recent steps and so needs little tuning.

    Adadelta keeps running means of the squared gradient, ``e_g``, and of the squared step, ``e_x``.
    The paper has no learning rate, which corresponds to ``learning_rate=1.0``:

        grad += weight_decay * param
        e_g = rho * e_g + (1 - rho) * grad**2
        step = grad * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x = rho * e_x + (1 - rho) * step**2
        param -= learning_rate * step

    As in optax, the weight decay is added to the gradient, and is not decoupled. ``update`` needs
    ``params``.

    Sparse gradients: the step is sparse with ``catch_up``, which needs ``weight_decay=0``.
    Otherwise it is dense, under ``TrainState`` too.

    Paper: Zeiler, 2012, https://arxiv.org/abs/1212.5701

    Args:
        learning_rate: The step size, as a number or a schedule. As in optax, ``None`` returns
            ``step`` without negating it, so ``apply_updates`` would go uphill.
        rho: The decay rate of both running means, in [0, 1).
        eps: Added inside both square roots. It sets the size of the first steps.
        weight_decay: The strength of the L2 penalty, as a number or a schedule.
        weight_decay_mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the running means: a float dtype such as ``"bfloat16"``. Here
            ``"int8"`` also gives bfloat16. By default float32, or float64 for float64 parameters.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic. A larger ``eps`` speeds up the first steps.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.adadelta(1.0, eps=1e-3), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    rho: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-6)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_decay_mask: Selector = selector(default=None)
    _: KW_ONLY
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        steps = [stage(self, scale_by_adadelta), stage(self, scale_by_learning_rate)]
        # A weight decay stage before Adadelta cannot catch up, even if its strength is zero.
        if self.catch_up and isinstance(self.weight_decay, float) and self.weight_decay == 0:
            return steps
        return [stage(self, add_decayed_weights, mask="weight_decay_mask"), *steps]


class adafactor(Optimizer):
    """Adafactor, an adaptive optimizer for models that are too large for Adam's state.

    For a large matrix, Adafactor stores only the row means and the column means of the second
    moment ``v``, and estimates ``v`` from their outer product. Steps are clipped, and are relative
    to the size of the weights. For each parameter array, at step ``t``, counted from 1:

        decay = 1 - max(t - decay_offset, 1)**-decay_rate
        v = decay * v + (1 - decay) * (grad**2 + eps)
        step = grad / sqrt(v)
        step /= max(1, rms(step) / clipping_threshold)
        step *= learning_rate * max(rms(param), 0.001)
        if momentum is not None:
            step = momentum * previous_step + (1 - momentum) * step
        param -= step + weight_decay_rate * param

    ``rms`` is the root mean square over the array. ``update`` needs ``params``, unless
    ``multiply_by_parameter_scale`` and the weight decay are both off.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Shazeer and Stern, 2018, https://arxiv.org/abs/1804.04235

    Args:
        learning_rate: The step size, as a number or a schedule. ``None`` means 1: the paper's
            decaying step size is not built in.
        min_dim_size_to_factor: An array is factored along its two longest axes if both are at least
            this long. Other arrays store all of ``v``.
        decay_rate: The exponent in the formula for ``decay``. A larger value gives ``v`` a longer
            memory.
        decay_offset: Subtracted from the step count, to restart the schedule of ``decay`` for
            fine-tuning. Earlier steps count as the first.
        multiply_by_parameter_scale: Whether to multiply the step by ``max(rms(param), 0.001)``.
        clipping_threshold: The bound on ``rms(step)`` before the learning rate, or ``None`` for no
            clipping.
        momentum: The decay rate of a running mean of the steps, in [0, 1), which costs a full array
            for each parameter. ``None`` turns momentum off.
        dtype_momentum: The dtype in which to store the momentum. Any dtype but the default,
            float32, overrides ``state_dtype``.
        weight_decay_rate: The strength of the weight decay, as a number or a schedule, or ``None``.
            As in optax, it is not multiplied by the learning rate.
        eps: Added to the squared gradient, to avoid dividing by zero.
        factored: Whether to factor any array.
        weight_decay_mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs,
            a pytree of booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the momentum and any unfactored ``v``: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.
            The row and column means keep that default.

    Examples:
        A 128 x 256 matrix needs 384 numbers of state, and a step is 1% of the weights' size.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.adafactor(0.01), jnp.full((128, 256), 5.0)
        >>> updates, state = tx.update(jnp.ones((128, 256)), tx.init(w), w)
        >>> gradtx.tree.get(state, "v_row").shape, gradtx.tree.get(state, "v_col").shape
        ((128,), (256,))
        >>> print(f"{updates[0, 0]:.2f}")
        -0.05
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    min_dim_size_to_factor: int = whole_number(at_least=0, default=128)
    decay_rate: Scalar = non_negative(default=0.8)
    decay_offset: int = whole_number(at_least=0, default=0)
    multiply_by_parameter_scale: bool = True
    clipping_threshold: Scalar | None = checked(
        fields.optional(fields.check_of(limit())), default=1.0, numeric=True
    )
    momentum: Scalar | None = fields.decay_rate(default=None)
    dtype_momentum: DType | None = checked(fields.as_narrower_dtype, default=jnp.float32)
    weight_decay_rate: ScalarOrSchedule | None = rate(default=None)
    eps: Scalar = non_negative(default=1e-30)
    factored: bool = True
    weight_decay_mask: Selector = selector(default=None)

    def _stages(self) -> Sequence[Stage]:
        relative = self.multiply_by_parameter_scale
        ema_names = {"decay": "momentum", "accumulator_dtype": "dtype_momentum"}
        decay_names = {"weight_decay": "weight_decay_rate", "mask": "weight_decay_mask"}
        return [
            stage(self, scale_by_factored_rms, step_offset="decay_offset", epsilon="eps"),
            *stage_if(
                self, "clipping_threshold", clip_by_block_rms, threshold="clipping_threshold"
            ),
            stage(self, scale_by_learning_rate, {"flip_sign": False}),
            *([stage(self, scale_by_param_block_rms)] if relative else []),
            *stage_if(self, "momentum", ema, {"debias": False}, **ema_names),
            *stage_if(self, "weight_decay_rate", add_decayed_weights, {}, **decay_names),
            stage(self, scale, {"step_size": -1.0}),
        ]


class sm3(Optimizer):
    """SM3, a form of Adagrad that stores one accumulator for each index of each axis.

    For an ``m`` x ``n`` matrix, SM3 keeps ``m + n`` sums of squares in place of ``m * n``. The
    momentum is still a full array, even with ``momentum=0``. For element ``[i, j]`` of a matrix:

        total[i, j] = min(row[i], column[j]) + grad[i, j]**2
        row[i], column[j] = max(total[i, :]), max(total[:, j])
        step = momentum * step + (1 - momentum) * grad / sqrt(total + eps)
        param -= learning_rate * step

    In the state, ``mu`` holds the accumulators, axis after axis, and ``nu`` holds ``step``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Anil et al., 2019, https://arxiv.org/abs/1901.11150

    Args:
        learning_rate: The step size, as a number or a schedule.
        momentum: The decay rate of the running mean ``step``, in [0, 1).
        eps: Added inside the square root, to avoid dividing by zero.
        state_dtype: How to store the momentum: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters. The accumulators keep that
            default.

    Examples:
        The accumulators of a 2 x 3 matrix are the largest squares in its 2 rows and 3 columns.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.sm3(0.1)
        >>> grad = jnp.array([[1.0, 2.0, 3.0], [4.0, 1.0, 1.0]])
        >>> updates, state = tx.update(grad, tx.init(jnp.zeros((2, 3))))
        >>> print(gradtx.tree.get(state, "mu"))
        [ 9. 16. 16.  4.  9.]
    """

    learning_rate: ScalarOrSchedule = rate()
    momentum: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-8)

    def _stages(self) -> Sequence[Stage]:
        return [stage(self, scale_by_sm3, b1="momentum"), stage(self, scale_by_learning_rate)]
