"""``lazy``: an optimizer that leaves alone the rows that a sparse gradient does not touch."""

import copy
from collections.abc import Sequence

from gradtx.base.aliases import TransformationLike
from gradtx.core.foreign import as_member
from gradtx.core.transformation import Transform, pipeline_of, stages_of
from gradtx.engine.stage import Stage
from gradtx.rule.fields import checked


class lazy(Transform):
    """Updates only the rows that a ``SparseRows`` gradient holds, as PyTorch's ``SparseAdam`` does.

    Every other row keeps its weights and its optimizer state: its momentum does not carry it on,
    and weight decay does not shrink it. That is another algorithm than dense training, and can
    train worse. Use it to reproduce ``SparseAdam`` or TensorFlow's sparse kernels, or to keep the
    step sparse for an optimizer that cannot catch up, such as ``ftrl`` or ``radam``.

    It has no state of its own, so a checkpoint of ``inner`` is a checkpoint of ``lazy(inner)``, in
    a chain too. On dense gradients it is ``inner``.

    Sparse gradients: the step is sparse. A row that is in the gradient with a value of zero counts
    as touched. A stage that needs the whole array, such as ``lamb`` or one from optax, raises an
    error, and so does a stage before this wrapper that makes the gradient dense.

    Args:
        inner: The optimizer or stage. Apart from ``params_ema``, it must not have ``catch_up``.

    Examples:
        Row 0 has momentum, but stays where it is in the second step.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.lazy(gradtx.sgd(1.0, momentum=0.5)), jnp.zeros(2)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     grads = gradtx.SparseRows([row], [1.0], num_rows=2)
        ...     table, state = gradtx.apply_gradients(tx, table, grads, state)
        >>> print(table)
        [-1. -1.]
    """

    inner: TransformationLike = checked(as_member)

    @property
    def wrapped(self) -> Transform:
        return as_member(self.inner, "lazy: inner")

    @property
    def _keeps_bare_state(self) -> bool:  # type: ignore[override]
        return self.wrapped._keeps_bare_state

    def _stages(self) -> Sequence[Stage]:
        for stage in (x for x in pipeline_of(self.wrapped).walk() if x.requires_catch_up):
            raise ValueError(
                f"lazy leaves untouched rows alone, but {stage.user_facing_name} has "
                "catch_up=True, which moves them. Keep one of the two."
            )
        marked = [copy.copy(stage) for stage in stages_of(self.wrapped)]
        for stage in marked:
            object.__setattr__(stage, "is_lazy", True)
        return marked
