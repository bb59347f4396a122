"""From a loss and an optimizer to a training step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes, meshes
from gradtx.combinators.precision import dynamic_loss_scale, scale_loss
from gradtx.copies import DonationWatch
from gradtx.core.apply_gradients import applied, checked_fused, dense_leaves, kernels_for
from gradtx.core.backends.native import lookup
from gradtx.core.catching_up import catches_up, views, with_current
from gradtx.core.foreign import Foreign, as_transform, sparse_rows_error
from gradtx.core.transformation import check_not_swapped, pipeline_of
from gradtx.paths import Leaves, Path, PyTree
from gradtx.selectors import Selector
from gradtx.sparse.autodiff import differentiated, value_and_grad
from gradtx.sparse.collective import all_reduce
from gradtx.sparse.indexing import Shape
from gradtx.sparse.rows import SparseRows, plain_rows
from gradtx.sparse.tracing.forward import plain_table
from gradtx.sparse.tracing.values import Dense


def train_step(
    loss_fn: Callable[..., Any],
    tx: Any,
    *,
    sparse: Selector = False,
    has_aux: bool = False,
    axis_name: Any = None,
    fused: bool | None = None,
) -> jax.stages.Wrapped:
    """The jitted ``step(params, state, *batch) -> (params, state, loss)``.

    It donates ``params`` and ``state``, so use the ones that it returns. Donation is what keeps a
    sparse step from copying the tables, and only the outermost ``jit`` can do it: if you wrap the
    step in another ``jit`` or in ``pmap``, donate there. It warns if you do not.

    Args:
        loss_fn: ``loss_fn(params, *batch)``, a real scalar, or ``(scalar, aux)`` with ``has_aux``.
        tx: The optimizer. Stages that read the loss, such as ``reduce_on_plateau``, get it as
            ``value``. Under ``dynamic_loss_scale`` the loss is scaled, and returned unscaled.
        sparse: Which leaves get ``SparseRows``, as in ``value_and_grad``. Rows that a batch does
            not touch are then frozen, unless the optimizer catches up. If it does, the loss reads
            every row up to date.
        has_aux: Whether the step's last result is ``(loss, aux)``.
        axis_name: Under ``pmap`` or ``shard_map``, the axis to average the gradients and the loss
            over. ``aux`` stays each device's own. Sharded arrays need none, and come back
            sharded as they were.
        fused: Whether the update and the lookups run as native kernels on the CPU: ``None`` where
            that is safe, ``True`` or else an error, ``False`` never. See ``apply_gradients``.

    >>> import gradtx
    >>> tx, table = gradtx.sgd(0.5), jnp.ones(4)
    >>> step = train_step(lambda table, ids: table[ids].sum(), tx, sparse=True)
    >>> table, state, loss = step(table, tx.init(table), jnp.array([1, 1, 3]))
    >>> print(table, loss)
    [1.  0.  1.  0.5] 3.0
    """
    transform = as_transform(tx, "train_step: tx")
    stages = list(pipeline_of(transform).walk())
    fused = checked_fused(fused, "train_step")
    value_and_grad(loss_fn, sparse=sparse)  # Checks these now, and not at the first step.

    def gradients(params: PyTree, state: Any, batch: Any, wholes: Any = None) -> tuple[Any, PyTree]:
        """With ``wholes``, lookups catch their rows up, and other reads of a leaf get that."""
        may_fuse = bool(kernels_for(transform, fused, (params, state, batch)))
        found = {} if wholes is None else views(transform, params, state, may_fuse=may_fuse)
        params, wholes = _each_devices_own((params, wholes), axis_name)

        def as_input(path: Path, array: Array) -> Dense:
            if path not in found:
                return plain_table(array, lookup.read_rows if may_fuse else None)
            return Dense(wholes[path], is_table=True, read_rows=found[path].rows, is_computed=True)

        if not isinstance(stages[0], dynamic_loss_scale):
            return differentiated(loss_fn, 0, has_aux, sparse, as_input)(params, *batch)

        def scaled(params: PyTree, *batch: Any) -> tuple[Any, Any]:
            output = loss_fn(params, *batch)
            return scale_loss(tx, state, output[0] if has_aux else output), output

        (_, output), grads = differentiated(scaled, 0, True, sparse, as_input)(params, *batch)
        return output, grads

    def up_to_date(params: PyTree, state: Any, batch: Any) -> tuple[PyTree, Any, Any, PyTree]:
        """Parameters and state with the dense leaves flushed, the output, and the gradients."""
        may_fuse = bool(kernels_for(transform, fused, (params, state, batch)))
        if sparse is False:
            params, state = with_current(
                transform, params, state, Leaves(params), may_fuse=may_fuse
            )
            return params, state, *gradients(params, state, batch)

        # Only the trace tells which leaves are dense, and those must be flushed before it runs.
        @jax.jit(inline=True)
        def traced_once(params: PyTree, state: Any, wholes: Any) -> tuple[Any, PyTree]:
            output, grads = gradients(params, state, batch, wholes)
            return output, jax.tree.map(_plain, grads, is_leaf=_is_rows)

        dense = dense_leaves(traced_once.eval_shape(params, state, dict(Leaves(params)))[1])
        params, state = with_current(transform, params, state, dense, may_fuse=may_fuse)
        found = views(transform, params, state, may_fuse=False)
        wholes = {path: x.whole() for path, x in found.items() if path not in dense}
        return params, state, *traced_once(params, state, {**Leaves(params), **wholes})

    tables: dict[Path, Shape] = {}

    def step(params: PyTree, state: Any, *batch: Any) -> tuple[PyTree, Any, Any]:
        check_not_swapped(transform, state, None, params, "step(params, state, *batch)")
        if catches_up(transform):
            params, state, output, grads = up_to_date(params, state, batch)
        else:
            output, grads = gradients(params, state, batch)
        loss = output[0] if has_aux else output
        if axis_name is not None:
            loss, grads = all_reduce((loss, grads), axis_name)
        sparse_grads = {p: x for p, x in Leaves(grads).items() if isinstance(x, SparseRows)}
        for path, grad in sparse_grads.items():
            if isinstance(transform, Foreign):
                raise sparse_rows_error(path)
            tables[path] = grad.shape
        # For a complex parameter, steepest descent is against the conjugate of JAX's gradient.
        grads = jax.tree.map(_conjugate, grads, is_leaf=_is_rows)
        extra_args = {"value": loss} if any(stage.reads_loss for stage in stages) else {}
        current = dense_leaves(grads)
        params, state = applied(tx, params, grads, state, fused, None, extra_args, current)
        return params, state, (loss, output[1]) if has_aux else loss

    return _Step(step, tables)


def _is_rows(grad: Any) -> bool:
    return isinstance(grad, SparseRows)


def _plain(grad: Any) -> Any:
    """Without the checksum, which would be compared once the rows had left a ``jit``."""
    return plain_rows(grad.indices, grad.values, grad.num_rows) if _is_rows(grad) else grad


def _conjugate(grad: Any) -> Any:
    return jax.tree.map(jnp.conj, grad) if dtypes.is_kind(grad, jnp.complexfloating) else grad


def _each_devices_own(params: PyTree, axis_name: Any) -> PyTree:
    """``shard_map`` would otherwise sum the gradients of what the devices share, unasked."""
    manual = meshes.manual_axes(axis_name)
    return jax.tree.map(lambda x: meshes.varying(x, manual), params) if manual else params


class _Step:
    """A jitted step whose parameters and state keep their shardings.

    On Auto axes the compiler may choose others, and a trace cannot see the ones that came in.

    Args:
        tables: The leaves that have had sparse gradients, which tracing ``step`` fills in.
    """

    def __init__(self, step: Callable[..., Any], tables: Mapping[Path, Shape]) -> None:
        self._watch = DonationWatch(tables)
        self._jit = functools.partial(jax.jit, step, donate_argnums=(0, 1))
        self._plain = self._jit()
        self._pinned: dict[Any, Any] = {}

    def __call__(self, params: PyTree, state: Any, *batch: Any) -> Any:
        params, state, output = self._for(params, state)(params, state, *batch)
        if isinstance(output[0] if isinstance(output, tuple) else output, jax.core.Tracer):
            params = self._watch.attached(params, state)
        return params, state, output

    def trace(self, params: PyTree, state: Any, *batch: Any) -> jax.stages.Traced:
        return self._for(params, state).trace(params, state, *batch)

    def lower(self, params: PyTree, state: Any, *batch: Any) -> jax.stages.Lowered:
        return self.trace(params, state, *batch).lower()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_plain"), name)

    def _for(self, params: PyTree, state: Any) -> Any:
        first = next(iter(jax.tree.leaves(params)), None)
        if isinstance(first, jax.core.Tracer) or not meshes.known_sharding(first):
            return self._plain
        leaves, structure = jax.tree.flatten((params, state))
        key = structure, tuple(map(meshes.known_sharding, leaves))
        if key not in self._pinned:
            self._pinned[key] = self._jit(
                out_shardings=(*jax.tree.unflatten(structure, key[1]), None)
            )
        return self._pinned[key]
