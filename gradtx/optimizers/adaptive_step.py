"""Optimizers that compute their step size from the loss."""

import math
from collections.abc import Sequence
from typing import Literal

from gradtx.base.aliases import Scalar, ScalarOrSchedule, TransformationLike
from gradtx.core.foreign import as_member
from gradtx.core.transformation import Transform, stages_of
from gradtx.engine.stage import Stage
from gradtx.line_search.stages import scale_by_zoom_linesearch
from gradtx.optimizers.recipe import stage
from gradtx.rule.fields import (
    checked,
    finite,
    hyperparameter,
    non_negative,
    one_of,
    optional,
    rate,
    whole_number,
)
from gradtx.transforms.global_scale import scale_by_polyak
from gradtx.transforms.lbfgs import scale_by_lbfgs
from gradtx.transforms.scale import scale, scale_by_learning_rate

_ZOOM_SEARCH = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


class lbfgs(Transform):
    """L-BFGS with a line search, for smooth losses on a fixed batch.

    L-BFGS estimates the inverse Hessian from the latest changes of the parameters and of the
    gradient. It needs far fewer steps than gradient descent on ill-conditioned problems, but is not
    suited to noisy minibatch gradients:

        direction = -learning_rate * inverse_hessian_estimate @ grad
        param += step_size * direction, where the line search picks step_size

    The line search evaluates the loss, and ``train_step`` passes it what it needs. In a loop of
    your own, call ``update(grads, state, params, value=loss, grad=grads, value_fn=loss_fn)``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Liu and Nocedal, 1989,
    https://users.iems.northwestern.edu/~nocedal/PDFfiles/limited-memory.pdf

    Args:
        learning_rate: Scales the direction before the line search, as a number or a schedule.
            ``None`` means 1.
        memory_size: How many past steps the estimate uses. Each costs two copies of the parameters.
        scale_init_precond: Whether to scale the initial estimate, the identity, by
            ``dot(s, y) / dot(y, y)``, where ``s`` and ``y`` are the last changes of the parameters
            and of the gradient. It also limits the norm of the first direction to
            ``learning_rate``.
        linesearch: The line search, such as ``scale_by_backtracking_linesearch(20)``. By default, a
            zoom line search of at most 20 trials. With ``None``, ``step_size`` is 1.

    Examples:
        Minimize the Rosenbrock function.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2
        >>> tx, w = gradtx.lbfgs(), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(40):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [1. 1.]
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    memory_size: int = whole_number(at_least=1, default=10)
    scale_init_precond: bool = True
    linesearch: TransformationLike | None = checked(optional(as_member), default=_ZOOM_SEARCH)

    def _stages(self) -> Sequence[Stage]:
        if self.learning_rate is None:
            descent = stage(self, scale, {"step_size": -1.0})
        else:
            descent = stage(self, scale_by_learning_rate)
        stages = [stage(self, scale_by_lbfgs), descent]
        if self.linesearch is not None:
            stages += stages_of(as_member(self.linesearch, "lbfgs: linesearch"))
        return stages


class polyak_sgd(Transform):
    """Gradient descent with the stochastic Polyak step size, which is computed from the loss.

    Use it in place of a tuned learning rate when the lowest possible loss is known, as for a model
    that can fit its training data exactly. With the L2 norm over all the parameters:

        direction = scaling * grad
        step_size = min((loss - f_min) / (norm(direction)**2 + eps), max_learning_rate)
        param -= step_size * direction

    As in optax, the step size is 0 if the denominator is at most 2.2e-16. ``train_step`` passes the
    loss. In a loop of your own, call ``update(grads, state, params, value=loss)``.

    Sparse gradients: the step is sparse.

    Papers: Loizou et al., 2021, https://arxiv.org/abs/2002.10542, and for ``"sps+"`` Garrigos et
    al., 2023, https://arxiv.org/abs/2307.14528

    Args:
        max_learning_rate: The upper bound of the step size.
        scaling: Multiplies the gradient before the step size is computed, as a number or a
            schedule. As in optax, a smaller value gives a longer step until ``max_learning_rate``
            applies.
        f_min: The lowest possible loss.
        eps: Added to the squared norm.
        variant: What to do when the loss is below ``f_min``: ``"sps"`` steps uphill, and ``"sps+"``
            takes no step.

    Examples:
        Minimize a steep quadratic without choosing a learning rate.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return 1000 * jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.polyak_sgd(), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(20):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
    """

    max_learning_rate: Scalar = hyperparameter(1.0, at_least=0, at_most=math.inf)
    scaling: ScalarOrSchedule = rate(default=1.0)
    f_min: Scalar = finite(default=0.0)
    eps: Scalar = non_negative(default=0.0)
    variant: Literal["sps", "sps+"] = one_of("sps", "sps+", default="sps")

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, scale_by_learning_rate, learning_rate="scaling"),
            stage(self, scale_by_polyak),
        ]
