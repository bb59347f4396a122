"""From a loss and an optimizer to a training step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.combinators.precision import dynamic_loss_scale, scale_loss
from gradtx.core.apply import apply_updates
from gradtx.core.foreign import Foreign, as_transform, sparse_rows_error
from gradtx.paths import Leaves, PyTree
from gradtx.selectors import Selector
from gradtx.sparse.autodiff import value_and_grad
from gradtx.sparse.rows import SparseRows


def train_step(
    loss_fn: Callable[..., Any], tx: Any, *, sparse: Selector = False, has_aux: bool = False
) -> jax.stages.Wrapped:
    """The jitted ``step(params, state, *batch) -> (params, state, loss)``.

    It donates ``params`` and ``state``, so use the ones that it returns. Donation is what keeps a
    sparse step from copying the tables, and only the outermost ``jit`` can do it: if you wrap the
    step in another ``jit`` or in ``pmap``, donate there.

    Args:
        loss_fn: ``loss_fn(params, *batch)``, a real scalar, or ``(scalar, aux)`` with ``has_aux``.
        tx: The optimizer. Stages that read the loss, such as ``reduce_on_plateau``, get it as
            ``value``. Under ``dynamic_loss_scale`` the loss is scaled, and returned unscaled.
        sparse: Which leaves get ``SparseRows``, as in ``value_and_grad``. Rows that a batch does
            not touch are then frozen, unless the optimizer catches up.
        has_aux: Whether the step's last result is ``(loss, aux)``.

    >>> import gradtx
    >>> tx, table = gradtx.sgd(0.5), jnp.ones(4)
    >>> step = train_step(lambda table, ids: table[ids].sum(), tx, sparse=True)
    >>> table, state, loss = step(table, tx.init(table), jnp.array([1, 1, 3]))
    >>> print(table, loss)
    [1.  0.  1.  0.5] 3.0
    """
    transform = as_transform(tx, "train_step: tx")
    stages = list(transform.pipeline().walk())
    is_foreign = isinstance(transform, Foreign)
    differentiate = value_and_grad(loss_fn, has_aux=has_aux, sparse=sparse)

    def with_loss_scale(params: PyTree, state: Any, batch: Any) -> tuple[Any, PyTree]:
        def scaled(params: PyTree, *batch: Any) -> tuple[Any, Any]:
            output = loss_fn(params, *batch)
            return scale_loss(tx, state, output[0] if has_aux else output), output

        (_, output), grads = value_and_grad(scaled, has_aux=True, sparse=sparse)(params, *batch)
        return output, grads

    def step(params: PyTree, state: Any, *batch: Any) -> tuple[PyTree, Any, Any]:
        if isinstance(stages[0], dynamic_loss_scale):
            output, grads = with_loss_scale(params, state, batch)
        else:
            output, grads = differentiate(params, *batch)
        for path, grad in Leaves(grads).items():
            if is_foreign and isinstance(grad, SparseRows):
                raise sparse_rows_error(path)
        # For a complex parameter, steepest descent is against the conjugate of JAX's gradient.
        grads = jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, grads)
        loss = {"value": output[0] if has_aux else output}
        extra_args = loss if any(stage.reads_loss for stage in stages) else {}
        updates, state = tx.update(grads, state, params, **extra_args)
        return apply_updates(params, updates), state, output

    return jax.jit(step, donate_argnums=(0, 1))
