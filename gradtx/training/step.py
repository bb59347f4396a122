"""One training step as a pure function, shared by ``train_step`` and ``nnx.train_step``.

Under catch-up, a stored row lags behind dense training until it is read. To flush a leaf is to
bring all its rows up to date.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import OptState, Params, PyTree, Selector, Updates
from gradtx.base.paths import Leaves, Path
from gradtx.base.selectors import freeze_selector
from gradtx.catch_up.optimizer import flush_dense, views
from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.precision import scale_loss
from gradtx.core.apply_gradients import apply_step, dense_leaves
from gradtx.core.apply_updates import check_key
from gradtx.core.choosing_backends import backend_for, checked_fused
from gradtx.core.foreign import Foreign
from gradtx.core.transformation import (
    Transform,
    catches_up,
    check_not_swapped,
    pipeline_of,
    stages_of,
)
from gradtx.engine.backend import Backend
from gradtx.engine.dense_cost import LARGE_TABLE
from gradtx.engine.stage import Stage
from gradtx.interop import frameworks
from gradtx.interop.mutation import without_changes
from gradtx.line_search.line import Objective
from gradtx.rule.fields import as_count
from gradtx.sparse.autodiff import differentiated
from gradtx.sparse.bags import Bags
from gradtx.sparse.collective import AxisName, reduced
from gradtx.sparse.exchange import Owners
from gradtx.sparse.fence import fence
from gradtx.sparse.indexing import Shape, is_known_greater
from gradtx.sparse.loss_call import check_loss, loss_and_aux
from gradtx.sparse.rows import SparseRows, bags_of, densified, is_rows, set_bags
from gradtx.sparse.split_table import Specs, owners_of
from gradtx.sparse.tracing.forward import plain_table
from gradtx.sparse.tracing.values import Dense
from gradtx.training import devices
from gradtx.training.divisors import LossGraph
from gradtx.training.microbatches import (
    Batch,
    GradFn,
    GradResult,
    Weight,
    accumulate_gradients,
    first_part,
    shares_of,
    weight_of,
)

Loss: TypeAlias = Callable[[Params, PyTree, Batch], tuple[Any, PyTree, dict[Path, Array]]]
"""A function ``(params, model_state, batch) -> (output, changed, written)``.

``output`` is what the user's loss returns, ``changed`` holds the entries of ``model_state`` that
the call changed, and ``written`` holds the parameters that the call overwrote.
"""


class StepResult(NamedTuple):
    """The result of one step. ``model_state`` holds only the entries that changed."""

    params: Params
    state: OptState
    model_state: PyTree
    output: Any


def plain_loss(loss_fn: Callable[..., Any]) -> Loss:
    """Adapts a loss that changes none of the model's variables."""

    def loss(params: Params, _: PyTree, batch: Batch) -> tuple[Any, PyTree, dict[Path, Array]]:
        def call(given: tuple[Params, Batch]) -> Any:
            return loss_fn(given[0], *given[1].args, **given[1].kwargs)

        copies = params, frameworks.without_static_leaves(batch)
        return without_changes(call, copies, "train_step", "train_step"), {}, {}

    return loss


class Options(NamedTuple):
    """The options of a step, in a form that can be hashed. ``train_step`` documents them."""

    sparse: Selector = True
    has_aux: bool = False
    axis_name: AxisName | None = None
    fused: bool | None = None
    microbatches: int = 1
    weight: Weight | None = None

    def checked(self, caller: str) -> "Options":
        sparse, has_aux, axis_name, fused, microbatches, weight = self
        if not (weight is None or callable(weight)):
            raise TypeError(
                f"{caller}: weight must be a function of the batch, such as lambda tokens, mask: "
                f"mask.sum(), got {weight!r:.80}. Pass the loss's own weight by position."
            )
        return Options(
            sparse if isinstance(sparse, bool) else freeze_selector(sparse, "sparse"),
            has_aux,
            tuple(axis_name) if isinstance(axis_name, list) else axis_name,
            checked_fused(fused, caller),
            as_count(microbatches, f"{caller}: microbatches"),
            weight,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingStep:
    """A training step before ``jit``.

    Attributes:
        dense_leaves_may_lag: Whether a leaf that gets a dense gradient may need a flush first.
        specs: How the parameters are split over a mesh, if the caller has seen that.
        tables: The shapes of the leaves that have sparse gradients. Tracing the step fills it in.
    """

    loss: Loss
    tx: Transform
    options: Options
    dense_leaves_may_lag: bool = True
    specs: Specs = ()
    tables: dict[Path, Shape] = dataclasses.field(default_factory=dict)

    def __call__(
        self, params: Params, state: OptState, model_state: PyTree, batch: Batch, key: Array | None
    ) -> StepResult:
        check_not_swapped(self.tx, state, None, params, "step(params, state, *batch)")
        check_key(key, "train_step: rounding_key")
        devices.check_replicated(params, self._axes)
        shares = self._shares(params, model_state, batch)
        backend = type(
            backend_for(self.tx, self.options.fused, (params, state, model_state, batch))
        )
        owners = owners_of(params, self.specs)

        def gradients(params: Params, state: OptState, whole_tables: PyTree = None) -> GradResult:
            grad_fn = self._make_grad_fn(params, state, whole_tables, backend, owners)
            return accumulate_gradients(
                grad_fn, model_state, batch, self.options.microbatches, shares
            )

        if catches_up(self.tx):
            params, state, found = self._caught_up_gradients(gradients, params, state, backend)
        else:
            found = gradients(params, state)
        (loss, grads), old = self._loss_and_descent_grads(found), Leaves(params)
        loss, grads = _after_every_lookup(loss, grads)
        for path, grad in Leaves(grads).items():
            if is_rows(grad):
                self.tables[path] = grad.shape
        stages = list(pipeline_of(self.tx).walk())
        _check_loss_fits_gradients(stages)
        extra = {"value": loss} if any(stage.reads_loss for stage in stages) else {}
        if wanted := self._objective_names(stages):
            given = self._objective_keywords(lambda params: gradients(params, state), grads, state)
            extra |= {name: given[name] for name in wanted}
        params = old.rebuild({**old, **found.written})
        tx = self.tx.pair if isinstance(self.tx, Foreign) else self.tx
        new = apply_step(
            tx, params, grads, state, self.options.fused, key, extra, dense_leaves(grads), owners
        )
        return StepResult(
            *new, found.model_state, (loss, found.aux) if self.options.has_aux else loss
        )

    @property
    def _axes(self) -> meshes.MeshAxes:
        return meshes.as_axes(self.options.axis_name)

    def _shares(self, params: Params, model_state: PyTree, batch: Batch) -> Array | None:
        """Returns how much each microbatch counts, or ``None`` if all the parts count alike."""
        count, weight, axes = self.options.microbatches, self.options.weight, self._axes
        is_split = count * meshes.device_count(axes) > 1
        if not (is_split or devices.has_unchecked_axis(axes)):
            return None

        def loss(model: tuple[Params, PyTree], part: Batch) -> Array:
            return check_loss(loss_and_aux(self.loss(*model, part)[0], self.options.has_aux)[0])

        model, part = (
            (devices.with_own_gradients(params, axes), model_state),
            first_part(batch, count),
        )
        graph = LossGraph(loss, model, part, axes, count)
        graph.check_averages_only_over(axes)
        graph.check_bags_are_whole()
        if not is_split or (weight and type(weight_of(weight, part)) in (int, float)):
            return None
        graph.check_counts(has_weight=weight is not None)
        return None if weight is None else shares_of(weight, batch, count, axes)

    def _loss_and_descent_grads(self, found: GradResult) -> tuple[Array, Updates]:
        """Averages the loss and gradients over devices, and conjugates complex gradients."""
        loss, grads = found.loss, found.grads
        if self.options.axis_name is not None:
            loss, grads = reduced((loss, grads), self.options.axis_name)
        # For a complex parameter, the direction of steepest descent is -conj(JAX's gradient).
        return loss, jax.tree.map(_conjugate, grads, is_leaf=is_rows)

    def _objective_names(self, stages: list[Stage]) -> tuple[str, ...]:
        """Returns the keywords that a stage needs to evaluate the loss, as a line search does."""
        for stage in (x for x in stages if x.reads_objective):
            if catches_up(self.tx):
                raise ValueError(
                    f"train_step: {stage.user_facing_name} evaluates the loss at other parameters, "
                    "whose rows would not be caught up. Turn catch_up off."
                )
            return "grad", "value_fn", "grad_fn"
        # Another library's optimizer may be a line search, such as optax.lbfgs. It differentiates
        # value_fn itself, and across devices would get each device's own gradient.
        may_search = any(x.is_foreign and x.reads_loss for x in stages_of(self.tx))
        is_safe = self.options.axis_name is None and not catches_up(self.tx)
        return ("grad", "value_fn") if may_search and is_safe else ()

    def _objective_keywords(
        self, at: Callable[[Params], GradResult], grads: Updates, state: OptState
    ) -> dict[str, Any]:
        """Returns ``update``'s keywords for a stage that reevaluates the loss on this batch."""
        scale = scale_loss(self.tx, state, 1.0)

        def unscaled(grads: Updates) -> Updates:
            if not isinstance(scale, Array):
                return grads
            given = Leaves(grads)
            trained = {path: x for path, x in given.items() if dtypes.is_trainable(x)}
            return given.rebuild({path: x / scale for path, x in trained.items()})

        def value_and_grad(params: Params) -> tuple[Array, Updates]:
            loss, grads = self._loss_and_descent_grads(at(params))
            return loss, unscaled(grads)

        with jax.numpy_dtype_promotion("standard"):
            return {
                "grad": unscaled(densified(grads)),
                "value_fn": Objective(value_and_grad),
                "grad_fn": lambda params, step: value_and_grad(params)[1],
            }

    def _make_grad_fn(
        self,
        params: Params,
        state: OptState,
        whole_tables: PyTree,
        backend: type[Backend],
        owners: Mapping[Path, Owners],
    ) -> GradFn:
        """Returns a function that differentiates the loss on one batch or microbatch.

        ``whole_tables`` is given under catch-up. Lookups then catch up only the rows that they
        read, and any other use of a leaf reads the caught-up array in ``whole_tables``.
        """
        pipeline = pipeline_of(self.tx)
        found = {} if whole_tables is None else views(pipeline, params, state, backend, owners)
        params, whole_tables = devices.with_own_gradients((params, whole_tables), self._axes)

        def as_input(path: Path, array: Array) -> Dense:
            array = whole_tables[path] if path in found else array
            whole = plain_table(array, backend().lookup(), owners.get(path))
            if not (view := found.get(path)):
                return whole

            def read_rows(ids: Array, depth: int) -> Array | None:
                if whole.read_rows and not view.saves_work(ids, depth):
                    return whole.read_rows(ids, depth)
                return view.rows(ids, depth)

            def pool_rows(ids: Array, depth: int, bags: Bags) -> Array | None:
                if whole.pool_rows and not view.saves_work(ids, depth):
                    return whole.pool_rows(ids, depth, bags)
                return view.rows(ids, depth, bags)

            pools = whole.pool_rows and pool_rows
            return dataclasses.replace(
                whole, read_rows=read_rows, pool_rows=pools, is_computed=True
            )

        def scaled(
            params: Params, model_state: PyTree, batch: Batch, share: Array | None
        ) -> tuple[Any, Any]:
            output, *changed = self.loss(params, model_state, batch)
            loss, aux = loss_and_aux(output, self.options.has_aux)
            loss = devices.as_own_loss(check_loss(loss), params, self._axes)
            if share is not None:
                wide = dtypes.wide(dtypes.dtype_of(loss))
                loss = jnp.asarray(loss, wide) * share.astype(wide)
            return scale_loss(self.tx, state, loss), (loss, aux, *changed)

        def grad_fn(model_state: PyTree, batch: Batch, share: Array | None) -> GradResult:
            both = differentiated(scaled, 0, True, self.options.sparse, as_input)
            (_, results), grads = both(params, model_state, batch, share)
            return GradResult(grads, *results)

        return grad_fn

    def _caught_up_gradients(
        self,
        gradients: Callable[..., GradResult],
        params: Params,
        state: OptState,
        backend: type[Backend],
    ) -> tuple[Params, OptState, GradResult]:
        """Flushes the dense leaves, and takes the gradients at the caught-up parameters."""
        if self.options.sparse is False:
            params, state = self._flush(params, state, Leaves(params), backend)
            return params, state, gradients(params, state)
        given = Leaves(params)

        def trained(params: Params) -> dict[Path, Any]:
            leaves = Leaves(params, static_floats=True).items()
            return {path: x for path, x in leaves if dtypes.is_trainable(x)}

        # Dense and overwritten leaves must be flushed before the loss runs, but only tracing the
        # loss reveals which leaves those are. jit caches that trace for the real call.
        @jax.jit(inline=True)
        def traced_once(
            arrays: dict[Path, Array], state: OptState, whole_tables: PyTree
        ) -> tuple[GradResult, dict[Path, Bags]]:
            found = gradients(given.rebuild({**given, **arrays}), state, whole_tables)
            return found, {k: x for k, grad in Leaves(found.grads).items() if (x := bags_of(grad))}

        traced, _ = traced_once.eval_shape(trained(params), state, trained(params))
        dense = dense_leaves(traced.grads) | traced.written.keys()
        params, state = self._flush(params, state, dense, backend)
        lagging = views(pipeline_of(self.tx), params, state)
        whole_tables = {path: x.whole() for path, x in lagging.items() if path not in dense}
        found, all_bags = traced_once(trained(params), state, trained(params) | whole_tables)
        grads = Leaves(found.grads)
        for path, bags in all_bags.items():  # jit rebuilt the rows without them.
            set_bags(grads[path], bags)
        return params, state, found

    def _flush(
        self, params: Params, state: OptState, dense: Collection[Path], backend: type[Backend]
    ) -> tuple[Params, OptState]:
        lagging = dense if self.dense_leaves_may_lag else ()
        return flush_dense(pipeline_of(self.tx), params, state, lagging, backend)


def _check_loss_fits_gradients(stages: list[Stage]) -> None:
    inners = (x for each in stages if isinstance(each, MultiSteps) for x in each.pipeline.walk())
    for stage in inners:
        if stage.reads_objective or getattr(stage.value, "needs_same_batch", False):
            raise ValueError(
                f"train_step: inside MultiSteps, {stage.user_facing_name} would get the gradient "
                "of several batches with the loss of only the last. Remove MultiSteps, and pass "
                "the batches as one with train_step(..., microbatches=k)."
            )


def _conjugate(grad: Array | SparseRows) -> Array | SparseRows:
    return jax.tree.map(jnp.conj, grad) if dtypes.is_kind(grad, jnp.complexfloating) else grad


def _after_every_lookup(loss: Array, grads: Updates) -> tuple[Array, Updates]:
    """Holds back the dense step of what may be a table, until the loss has read it for good.

    A GPU would otherwise look the rows up again afterward, and so copy the table first.
    """
    leaves = Leaves(grads)
    dense = {path: x for path, x in leaves.items() if isinstance(x, Array)}
    if not any(map(_is_large_and_tall, dense.values())):
        return loss, grads
    loss, dense = fence((loss, dense), on_cpu=False)
    return loss, leaves.rebuild({**leaves, **dense})


def _is_large_and_tall(x: Array) -> bool:
    is_large = x.ndim > 1 and is_known_greater(x.size, LARGE_TABLE)
    return is_large and is_known_greater(x.size, 16 * x.shape[-1] ** 2)
