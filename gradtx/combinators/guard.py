"""Skipping steps whose gradients are not finite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import meshes
from gradtx.base.aliases import ArrayLike, OptState, Params, TransformationLike, Updates
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_member
from gradtx.engine.flow import Flow
from gradtx.rule.fields import checked, whole_number
from gradtx.rule.slots import incremented
from gradtx.transforms.clipping import global_norm


class ApplyIfFiniteState(NamedTuple):
    """The state of ``apply_if_finite``, with optax's field names.

    Attributes:
        notfinite_count: The number of consecutive steps, up to the latest, whose gradients held a
            NaN or an infinity. A finite step resets it to 0.
        last_finite: Whether the gradients of the latest step were finite.
        total_notfinite: The number of steps since ``init`` whose gradients were not finite.
        inner_state: The state of the wrapped optimizer.
    """

    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: OptState


class apply_if_finite(Wrapper):
    """Skips and counts each step whose gradients hold a NaN or an infinity.

    Use it so that one bad batch does not ruin a run. A skipped step returns zero updates for every
    leaf, and leaves the state of ``inner`` unchanged. Only the incoming gradients are checked, not
    the updates that ``inner`` computes.

    Sparse gradients: the step is as sparse as that of ``inner``. Only the gradient's rows are
    checked. To catch up, put the whole chain inside this wrapper.

    Args:
        inner: The optimizer to protect.
        max_consecutive_errors: The most steps to skip in a row. As in optax, further non-finite
            gradients reach ``inner``, so that a run that has diverged shows it.

    Examples:
        The first NaN is skipped. The second in a row is over the limit, and gets through.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.apply_if_finite(gradtx.sgd(0.5), max_consecutive_errors=1)
        >>> state = tx.init(0.0)
        >>> for grad in (2.0, jnp.nan, jnp.nan):
        ...     update, state = tx.update(grad, state)
        ...     print(update, state.total_notfinite)
        -1.0 0
        0.0 1
        nan 2
    """

    inner: TransformationLike = checked(as_member)
    max_consecutive_errors: int = whole_number(at_least=0)

    _keeps_bare_state = True
    state_type = ApplyIfFiniteState
    inner_state_keys = ("inner_state",)
    reads_updates = False
    skips_steps = hands_idle_rows_on = True

    def init_stage(self, flow: Flow) -> ApplyIfFiniteState:
        consecutive, total = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return ApplyIfFiniteState(consecutive, jnp.ones((), bool), total, super().init_stage(flow))

    def update_stage(self, flow: Flow, state: ApplyIfFiniteState) -> ApplyIfFiniteState:
        finite = all_finite(flow)
        consecutive = jnp.where(finite, 0, incremented(state.notfinite_count))
        due = finite | (consecutive > min(self.max_consecutive_errors, 2**31 - 1))
        inner_state, _ = update_if(due, self.pipeline, flow, state.inner_state)
        total = incremented(state.total_notfinite, ~finite)
        return ApplyIfFiniteState(consecutive, finite, total, inner_state)


def all_finite(flow: Flow) -> Array:
    finite = jnp.all(jnp.array([True, *(jnp.all(jnp.isfinite(leaf.values)) for leaf in flow)]))
    over = tuple(dict.fromkeys(axis for leaf in flow for axis in flow.split_of(leaf)))
    return ~meshes.on_any_device(~finite, over) if over else finite


def skip_not_finite(
    updates: Updates, gradient_step: ArrayLike, params: Params
) -> tuple[Array, dict[str, Array]]:
    """Tells ``MultiSteps`` to drop a batch whose gradients hold a NaN or an infinity.

    Pass this function as ``should_skip_update_fn``.

    Args:
        updates: The gradients of one batch.
        gradient_step: Unused. ``MultiSteps`` passes the number of optimizer steps so far.
        params: Unused. ``MultiSteps`` passes the parameters.

    Returns:
        Whether to skip the batch, and a dict of ``"should_skip"`` and ``"num_not_finite"``, the
        number of bad elements. ``MultiSteps`` keeps the dict as ``state.skip_state``.

    Examples:
        The NaN is dropped, so the update comes from the mean of 1 and 3.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.MultiSteps(gradtx.sgd(1.0), 2, should_skip_update_fn=gradtx.skip_not_finite)
        >>> state = tx.init(0.0)
        >>> for grad in (1.0, jnp.nan, 3.0):
        ...     update, state = tx.update(grad, state)
        >>> print(update)
        -2.0
    """
    counts = (jnp.sum(~jnp.isfinite(x), dtype=jnp.int32) for x in jax.tree.leaves(updates))
    totals = (meshes.device_sum(x, meshes.split_axes(x)) for x in counts)
    count = sum(totals, jnp.zeros((), jnp.int32))
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


def skip_large_updates(
    updates: Updates, gradient_step: ArrayLike, params: Params, max_squared_norm: ArrayLike
) -> tuple[Array, dict[str, Array]]:
    """Tells ``MultiSteps`` to drop a batch whose gradients have too large a global norm.

    Bind ``max_squared_norm`` with ``functools.partial``, and pass the result as
    ``should_skip_update_fn``. A batch whose norm is NaN is dropped too.

    Args:
        updates: The gradients of one batch.
        gradient_step: Unused. ``MultiSteps`` passes the number of optimizer steps so far.
        params: Unused. ``MultiSteps`` passes the parameters.
        max_squared_norm: A batch is kept only if its squared global L2 norm is below this bound.

    Returns:
        Whether to skip the batch, and a dict of ``"should_skip"`` and ``"norm_squared"``.
        ``MultiSteps`` keeps the dict as ``state.skip_state``.

    Examples:
        The outlier 50 is dropped, so the update comes from the mean of 1 and 3.

        >>> import functools, gradtx
        >>> skip = functools.partial(gradtx.skip_large_updates, max_squared_norm=100.0)
        >>> tx = gradtx.MultiSteps(gradtx.sgd(1.0), 2, should_skip_update_fn=skip)
        >>> state = tx.init(0.0)
        >>> for grad in (1.0, 50.0, 3.0):
        ...     update, state = tx.update(grad, state)
        >>> print(update)
        -2.0
    """
    squared = global_norm(updates) ** 2
    skip = ~(squared < max_squared_norm)
    return skip, {"should_skip": skip, "norm_squared": squared}
