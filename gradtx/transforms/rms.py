"""Stages that divide the gradient by the root of its past squares."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import Scalar
from gradtx.core.rule import Rule
from gradtx.rule.arithmetic import divide, root, row_mean, saturated, square
from gradtx.rule.fields import decay_rate, non_negative, starting_value
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays, HalfSlot, Slot, Slots, WideSlot
from gradtx.rule.step import Step


class scale_by_rms(Rule):
    """Divides the gradient by the root of a running mean of its square, as RMSProp does.

    This is ``rmsprop`` without the learning rate and the momentum:

        nu = decay * nu + (1 - decay) * grad**2
        update = grad / sqrt(nu + eps)

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. It cannot catch up after momentum or weight decay.

    Paper: Tieleman and Hinton, 2012,
    https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf

    Args:
        decay: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, to avoid dividing by zero.
        initial_scale: The initial value of ``nu``.
        eps_in_sqrt: Whether ``eps`` goes inside the square root, as in optax. Otherwise it is added
            to the root, as in PyTorch.
        bias_correction: Whether to divide ``nu`` by ``1 - decay**t`` at step ``t``, counted from 1.
        state_dtype: How to store ``nu``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        The size of the gradient cancels out. Without bias correction, the first update is
        ``1 / sqrt(1 - decay)``.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.scale_by_rms(), jnp.array([100.0, -0.1])
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(jnp.array_str(updates, precision=2))
        [ 3.16 -3.16]
    """

    decay: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-8)
    initial_scale: Scalar = starting_value(default=0.0)
    eps_in_sqrt: bool = True
    bias_correction: bool = False
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.FADES

    def slots(self) -> Slots:
        return {"nu": Slot(self.initial_scale, real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        nu = self.blend("decay", slots["nu"], square(grad))
        return _divide_by_root(self, grad, self._corrected(nu, step)), {"nu": nu}

    def _corrected(self, mean: Array, step: Step) -> Array:
        return mean / self.one_minus("decay", step.count) if self.bias_correction else mean


class scale_by_stddev(scale_by_rms):
    """Divides the gradient by its running standard deviation, as centered RMSProp does.

    Steps are larger than RMSProp's where the gradient is steady:

        mu = decay * mu + (1 - decay) * grad
        nu = decay * nu + (1 - decay) * grad**2
        update = grad / sqrt(max(nu - mu**2, 0) + eps)

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. It cannot catch up after momentum or weight decay.

    Paper: Graves, 2013, https://arxiv.org/abs/1308.0850

    Args:
        decay: The decay rate of both moments, in [0, 1).
        eps: Added to the denominator, to avoid dividing by zero.
        initial_scale: The initial value of ``nu``.
        eps_in_sqrt: Whether ``eps`` goes inside the square root, as in optax. Otherwise it is added
            to the root, as in PyTorch.
        bias_correction: Whether to divide both moments by ``1 - decay**t`` at step ``t``, counted
            from 1.
        state_dtype: Has no effect. The moments stay in float32 or wider, since the variance can be
            a small difference between them.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        A steady gradient gets a larger update than one that changes sign.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_stddev(decay=0.5)
        >>> _, state = tx.update(jnp.array([1.0, -1.0]), tx.init(jnp.zeros(2)))
        >>> updates, state = tx.update(jnp.array([1.0, 1.0]), state)
        >>> print(jnp.array_str(updates, precision=2))
        [2.31 1.21]
    """

    when_idle = Idle.FADES

    def slots(self) -> Slots:
        # Under a steady gradient, the variance is a small difference between nu and mu**2.
        return {"mu": WideSlot(), "nu": WideSlot(self.initial_scale, real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("decay", slots["mu"], grad)
        nu = self.blend("decay", slots["nu"], square(grad))
        variance = self._corrected(nu, step) - square(self._corrected(mu, step))
        # Rounding can take the variance below zero under a steady gradient.
        return _divide_by_root(self, grad, jnp.maximum(variance, 0)), {"mu": mu, "nu": nu}


class scale_by_rss(Rule):
    """Divides the gradient by the root of the sum of its past squares, as Adagrad does.

    Weights that rarely get a gradient keep a large step size, which suits embedding tables:

        sum_of_squares += grad**2
        update = grad / sqrt(sum_of_squares + eps)

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Paper: Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html

    Args:
        initial_accumulator_value: The initial value of the sum.
        eps: Added to the denominator, to avoid dividing by zero.
        state_dtype: How to store the sum: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        global_step: Has no effect on this stage.
        eps_in_sqrt: Whether ``eps`` goes inside the square root, as in optax. Otherwise it is added
            to the root, as in PyTorch and TensorFlow's kernels.

    Examples:
        Row 0 has had a gradient before, so it gets a smaller update than row 2.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.scale_by_rss(initial_accumulator_value=0.0), jnp.zeros(3)
        >>> _, state = tx.update(gradtx.SparseRows([0, 1], [4.0, 4.0], num_rows=3), tx.init(table))
        >>> updates, state = tx.update(gradtx.SparseRows([0, 2], [3.0, 3.0], num_rows=3), state)
        >>> print(jnp.array_str(updates.to_dense(), precision=2))
        [0.6 0.  1. ]
    """

    initial_accumulator_value: Scalar = starting_value(default=0.1)
    eps: Scalar = non_negative(default=1e-7)
    _: KW_ONLY
    eps_in_sqrt: bool = True

    when_idle = Idle.RESTS

    def slots(self) -> Slots:
        return {"sum_of_squares": Slot(self.initial_accumulator_value, real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        total = saturated(slots["sum_of_squares"] + self._square(grad))
        return _divide_by_root(self, grad, total), {"sum_of_squares": total}

    def _square(self, grad: Array) -> Array:
        return square(grad)


class scale_by_rowwise_rss(scale_by_rss):
    """Rescales the gradient as Adagrad does, but with one sum of squares for each row.

    The state is one number for each row, which suits the largest embedding tables. Each element of
    a vector counts as a row.

        sum_of_squares += mean(grad**2 over the row)
        update = grad / sqrt(sum_of_squares + eps)

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Paper: none for this variant, which FBGEMM also implements. Adagrad is from Duchi et al., 2011,
    https://jmlr.org/papers/v12/duchi11a.html

    Args:
        initial_accumulator_value: The initial value of the sum.
        eps: Added to the denominator, to avoid dividing by zero.
        state_dtype: How to store the sum: a float dtype such as ``"bfloat16"``. ``"int8"`` stores
            it in bfloat16 too. By default float32, or float64 for float64 parameters.
        global_step: Has no effect on this stage.
        eps_in_sqrt: Whether ``eps`` goes inside the square root, as in optax. Otherwise it is added
            to the root, as in PyTorch and TensorFlow's kernels.

    Examples:
        Update one row of a table. The row keeps the gradient's direction.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_rowwise_rss(initial_accumulator_value=0.0)
        >>> table = jnp.zeros((3, 2))
        >>> grads = gradtx.SparseRows([1], [[1.0, 7.0]], num_rows=3)
        >>> updates, state = tx.update(grads, tx.init(table))
        >>> print(jnp.array_str(updates.to_dense()[1], precision=2))
        [0.2 1.4]
        >>> print(state["scale_by_rowwise_rss"]["sum_of_squares"])
        [ 0. 25.  0.]
    """

    def slots(self) -> Slots:
        return {"sum_of_squares": Slot(self.initial_accumulator_value, real=True, per_row=True)}

    def _square(self, grad: Array) -> Array:
        return row_mean(square(grad))


class scale_by_adadelta(Rule):
    """Scales the gradient by the ratio of past updates to past gradients, as Adadelta does.

    The update has the units of the weights, so the method was designed to need no learning rate:

        e_g = rho * e_g + (1 - rho) * grad**2
        update = grad * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x = rho * e_x + (1 - rho) * update**2

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. It cannot catch up after momentum or weight decay.

    Paper: Zeiler, 2012, https://arxiv.org/abs/1212.5701

    Args:
        rho: The decay rate of both running means, in [0, 1).
        eps: Added inside both square roots. It also sets the size of the first updates.
        state_dtype: How to store the running means: a float dtype such as ``"bfloat16"``.
            ``"int8"`` stores them in bfloat16 too. By default float32, or float64 for float64
            parameters.
        global_step: Has no effect on this stage.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        The size of the first update comes from ``eps``, and not from the gradient.

        >>> import jax.numpy as jnp, gradtx
        >>> for eps in 1e-6, 1e-4:
        ...     tx, grads = gradtx.scale_by_adadelta(eps=eps), jnp.array([1.0, 100.0])
        ...     print(jnp.array_str(tx.update(grads, tx.init(grads))[0], precision=3))
        [0.003 0.003]
        [0.032 0.032]
    """

    rho: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-6)
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.FADES

    def slots(self) -> Slots:
        return {"e_g": HalfSlot(real=True), "e_x": HalfSlot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        e_g = self.blend("rho", slots["e_g"], square(grad))
        update = root(slots["e_x"] + self.eps) * divide(grad, root(e_g + self.eps))
        e_x = self.blend("rho", slots["e_x"], square(update))
        return update, {"e_g": e_g, "e_x": e_x}


def _divide_by_root(rule: scale_by_rms | scale_by_rss, grad: Array, squares: Array) -> Array:
    return divide(grad, root(squares + rule.eps) if rule.eps_in_sqrt else root(squares) + rule.eps)
