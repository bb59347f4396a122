"""One training step as a pure function."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes, frameworks, meshes
from gradtx.aliases import PyTree, Selector
from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.precision import master_weights, scale_loss
from gradtx.core.apply_gradients import applied, dense_leaves, kernels_for
from gradtx.core.backends.native import lookup
from gradtx.core.catching_up import catches_up, views, with_current
from gradtx.core.foreign import Foreign, sparse_rows_error
from gradtx.core.transformation import Transform, check_not_swapped, pipeline_of
from gradtx.core.tree.apply import check_key
from gradtx.core.tree.stage import Stage
from gradtx.line_search.line import Objective
from gradtx.paths import Leaves, Path, quote
from gradtx.sparse.autodiff import differentiated
from gradtx.sparse.collective import all_reduce
from gradtx.sparse.indexing import Shape
from gradtx.sparse.loss_call import check_loss, loss_and_aux
from gradtx.sparse.rows import SparseRows, plain_rows
from gradtx.sparse.tracing.forward import plain_table
from gradtx.sparse.tracing.values import Dense
from gradtx.training.microbatches import Batch, Outcome, accumulated

Loss: TypeAlias = Callable[[PyTree, Any, Batch], tuple[Any, Any, dict[Path, Array]]]
"""From the parameters, the model's other state and a batch, to the user's output, the entries of
that state which the call has changed, and any parameters that it has overwritten."""


class Stepped(NamedTuple):
    """``model_state`` has only the entries that have changed."""

    params: PyTree
    state: Any
    model_state: Any
    output: Any


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingStep:
    """The options are ``train_step``'s.

    Attributes:
        tables: Filled in by a trace, with the shapes of the leaves that have sparse gradients.
    """

    loss: Loss
    tx: Transform
    sparse: Selector
    has_aux: bool
    axis_name: Any
    fused: bool | None
    microbatches: int
    tables: dict[Path, Shape] = dataclasses.field(default_factory=dict)

    def __call__(
        self, params: PyTree, state: Any, model_state: Any, batch: Batch, key: Array | None
    ) -> Stepped:
        check_not_swapped(self.tx, state, None, params, "step(params, state, *batch)")
        check_key(key, "train_step: rounding_key")
        may_fuse = bool(kernels_for(self.tx, self.fused, (params, state, model_state, batch)))

        def gradients(params: PyTree, state: Any, wholes: Any = None) -> Outcome:
            one = self._on_one_batch(params, state, wholes, may_fuse)
            return accumulated(one, model_state, batch, self.microbatches)

        if catches_up(self.tx):
            params, state, found = self._up_to_date(gradients, params, state, may_fuse)
        else:
            found = gradients(params, state)
        _check_no_master_copy(self.tx, state, found.written)
        (loss, grads), old = self._for_descent(found), Leaves(params)
        for path, grad in Leaves(grads).items():
            if _is_rows(grad):
                if isinstance(self.tx, Foreign):
                    raise sparse_rows_error(path)
                self.tables[path] = grad.shape
        stages = list(pipeline_of(self.tx).walk())
        _check_loss_fits_gradients(stages)
        extra = {"value": loss} if any(stage.reads_loss for stage in stages) else {}
        for stage in [each for each in stages if each.reads_objective][:1]:
            if catches_up(self.tx):
                raise ValueError(
                    f"train_step: {stage.user_facing_name} evaluates the loss at other parameters, where "
                    "rows would not be up to date. Do without catch_up."
                )
            extra |= self._objective(lambda params: gradients(params, state), grads, state)
        params = old.rebuild({**old, **found.written})
        tx = self.tx.pair if isinstance(self.tx, Foreign) else self.tx
        new = applied(tx, params, grads, state, self.fused, key, extra, dense_leaves(grads))
        return Stepped(*new, found.model_state, (loss, found.aux) if self.has_aux else loss)

    def _for_descent(self, found: Outcome) -> tuple[Array, PyTree]:
        """The loss and the gradients over all devices."""
        loss, grads = found.loss, found.grads
        if self.axis_name is not None:
            loss, grads = all_reduce((loss, grads), self.axis_name)
        # For a complex parameter, steepest descent is against the conjugate of JAX's gradient.
        return loss, jax.tree.map(_conjugate, grads, is_leaf=_is_rows)

    def _objective(
        self, at: Callable[[PyTree], Outcome], grads: PyTree, state: Any
    ) -> dict[str, Any]:
        """The keywords of ``update`` for a stage that evaluates this batch at other parameters."""
        scale = scale_loss(self.tx, state, 1.0)

        def unscaled(grads: PyTree) -> PyTree:
            if not isinstance(scale, Array):
                return grads
            given = Leaves(grads)
            trained = {path: x for path, x in given.items() if dtypes.is_trainable(x)}
            return given.rebuild({path: x / scale for path, x in trained.items()})

        def value_and_grad(params: PyTree) -> tuple[Array, PyTree]:
            loss, grads = self._for_descent(at(params))
            return loss, unscaled(grads)

        with jax.numpy_dtype_promotion("standard"):
            return {
                "grad": unscaled(grads),
                "value_fn": Objective(value_and_grad),
                "grad_fn": lambda params, step: value_and_grad(params)[1],
            }

    def _on_one_batch(
        self, params: PyTree, state: Any, wholes: Any, may_fuse: bool
    ) -> Callable[[Any, Batch], Outcome]:
        """With ``wholes``, lookups catch their rows up, and other reads of a leaf get that."""
        found = {} if wholes is None else views(self.tx, params, state, may_fuse=may_fuse)
        params, wholes = _each_devices_own((params, wholes), self.axis_name)

        def as_input(path: Path, array: Array) -> Dense:
            if path not in found:
                return plain_table(array, lookup.read_rows if may_fuse else None)
            return Dense(wholes[path], is_table=True, read_rows=found[path].rows, is_computed=True)

        def scaled(params: PyTree, model_state: Any, batch: Batch) -> tuple[Any, Any]:
            output, *changed = self.loss(params, model_state, batch)
            loss, aux = loss_and_aux(output, self.has_aux)
            return scale_loss(self.tx, state, check_loss(loss)), (loss, aux, *changed)

        def one(model_state: Any, batch: Batch) -> Outcome:
            both = differentiated(scaled, 0, True, self.sparse, as_input)
            (_, results), grads = both(params, model_state, batch)
            return Outcome(grads, *results)

        return one

    def _up_to_date(
        self, gradients: Callable[..., Outcome], params: PyTree, state: Any, may_fuse: bool
    ) -> tuple[PyTree, Any, Outcome]:
        """The parameters and the state with the dense leaves flushed, and the gradients there."""
        if self.sparse is False:
            params, state = with_current(self.tx, params, state, Leaves(params), may_fuse=may_fuse)
            return params, state, gradients(params, state)
        given = Leaves(params)

        def trained(params: PyTree) -> dict[Path, Any]:
            leaves = Leaves(params, static_floats=True).items()
            return {path: x for path, x in leaves if dtypes.is_trainable(x)}

        # Only the trace tells which leaves are dense or overwritten, and those are flushed first.
        @jax.jit(inline=True)
        def traced_once(arrays: Any, state: Any, wholes: Any) -> Outcome:
            found = gradients(given.rebuild({**given, **arrays}), state, wholes)
            return found._replace(grads=jax.tree.map(_plain, found.grads, is_leaf=_is_rows))

        traced = traced_once.eval_shape(trained(params), state, trained(params))
        dense = dense_leaves(traced.grads) | traced.written.keys()
        params, state = with_current(self.tx, params, state, dense, may_fuse=may_fuse)
        lagging = views(self.tx, params, state, may_fuse=False)
        wholes = {path: x.whole() for path, x in lagging.items() if path not in dense}
        return params, state, traced_once(trained(params), state, trained(params) | wholes)


def _check_loss_fits_gradients(stages: list[Stage]) -> None:
    inners = (x for each in stages if isinstance(each, MultiSteps) for x in each.pipeline.walk())
    for stage in inners:
        if stage.reads_objective or getattr(stage.value, "needs_same_batch", False):
            raise ValueError(
                f"train_step: inside MultiSteps, {stage.user_facing_name} would get the gradient of "
                "several batches with the loss of only the last. Do without MultiSteps: pass the "
                "batches as one, with train_step(..., microbatches=k)."
            )


def _check_no_master_copy(tx: Transform, state: Any, written: dict[Path, Array]) -> None:
    for stage, own in pipeline_of(tx).walk_with_state(state) if written else ():
        masters: Any = Leaves(own["master"]) if isinstance(stage, master_weights) else {}
        for path in (path for path in written if masters.get(path) is not None):
            raise ValueError(
                f"train_step: the loss overwrites {quote(path)}, but master_weights would bring "
                "the old value back.\n  Keep that parameter in float32."
            )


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

    def varying(leaf: Any) -> Any:
        return meshes.varying(leaf, manual) if frameworks.is_array(leaf) else leaf

    return jax.tree.map(varying, params) if manual else params
