"""Optimizers that find their step size from the loss."""

import math
from collections.abc import Sequence
from typing import Any

from gradtx.aliases import Scalar, ScalarOrSchedule
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import (
    checked,
    finite,
    hyperparameter,
    non_negative,
    one_of,
    optional,
    rate,
    whole_number,
)
from gradtx.core.transformation import Transform, stages_of
from gradtx.core.tree.stage import Stage
from gradtx.line_search.stages import scale_by_zoom_linesearch
from gradtx.optimizers.recipe import stage
from gradtx.transforms.global_scale import scale_by_polyak
from gradtx.transforms.lbfgs import scale_by_lbfgs
from gradtx.transforms.scale import scale, scale_by_learning_rate

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


class lbfgs(Transform):
    """L-BFGS (Liu and Nocedal, 1989) with a line search, for smooth losses on a fixed batch.

    ``train_step`` passes the line search what it needs. A loop of your own calls
    ``update(grads, state, params, value=loss, grad=grads, value_fn=loss_fn)``. Gradients must be
    dense.

    Args:
        learning_rate: Scales the direction before the line search. By default 1.
        memory_size: How many past steps estimate the curvature.
        scale_init_precond: See ``scale_by_lbfgs``.
        linesearch: A stage such as ``scale_by_backtracking_linesearch``, or ``None``.

    >>> import gradtx, jax.numpy as jnp
    >>> tx, x = lbfgs(), jnp.zeros(2)
    >>> step = gradtx.train_step(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, tx)
    >>> state = tx.init(x)
    >>> for _ in range(40):
    ...     x, state, loss = step(x, state)
    >>> print(x.round(3))
    [1. 1.]
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    memory_size: int = whole_number(at_least=1, default=10)
    scale_init_precond: bool = True
    linesearch: Any = checked(optional(as_transform), default=_ZOOM)

    def _stages(self) -> Sequence[Stage]:
        has_rate = self.learning_rate is not None
        return [
            stage(self, scale_by_lbfgs),
            stage(self, scale_by_learning_rate) if has_rate else stage(self, scale, _DOWNHILL),
            *(() if self.linesearch is None else stages_of(self.linesearch)),
        ]


_DOWNHILL = {"step_size": -1.0}


class polyak_sgd(Transform):
    """Gradient descent with the stochastic Polyak step size (Loizou et al., 2021).

    With ``u = -scaling * grad``, the update is
    ``u * min((loss - f_min) / (|u|**2 + eps), max_learning_rate)``. It needs
    ``update(grads, state, params, value=loss)``, and ``train_step`` passes the loss. See
    ``scale_by_polyak``.

    >>> import gradtx, jax.numpy as jnp
    >>> tx, x = polyak_sgd(), jnp.ones(())
    >>> print(gradtx.train_step(lambda x: x**2, tx)(x, tx.init(x))[0])
    0.5
    """

    max_learning_rate: Scalar = hyperparameter(1.0, at_least=0, at_most=math.inf)
    scaling: ScalarOrSchedule = rate(default=1.0)
    f_min: Scalar = finite(default=0.0)
    eps: Scalar = non_negative(default=0.0)
    variant: str = one_of("sps", "sps+", default="sps")

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, scale_by_learning_rate, learning_rate="scaling"),
            stage(self, scale_by_polyak),
        ]
