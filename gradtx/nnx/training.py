"""``train_step`` for NNX modules."""

from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx
from jax import Array

from gradtx.aliases import PyTree, Selector
from gradtx.core.apply_gradients import checked_fused
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import as_count
from gradtx.frameworks import without_static_leaves
from gradtx.nnx.calls import Call, is_object
from gradtx.nnx.optimizer import check_optimizer, params_of, put_state, state_of
from gradtx.paths import Leaves, Path
from gradtx.sparse.autodiff import value_and_grad
from gradtx.training.arguments import StaticArguments, explaining_ties
from gradtx.training.microbatches import Batch
from gradtx.training.step import TrainingStep


def train_step(
    loss_fn: Callable[..., Any],
    *,
    sparse: Selector = False,
    has_aux: bool = False,
    axis_name: Any = None,
    fused: bool | None = None,
    microbatches: int = 1,
    static_argnames: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """The jitted ``step(model, optimizer, *batch, **keywords) -> loss``, which updates in place.

    It trains the variables that the ``nnx.Optimizer`` was made for. It donates the model's and the
    optimizer's arrays, so copy a state that must outlive the step. The batch may hold other NNX
    objects, such as ``nnx.Rngs`` or metrics, and they change too.

    Args:
        loss_fn: ``loss_fn(model, *batch, **keywords)``. The other arguments, and the step's keyword
            ``rounding_key``, are those of ``gradtx.train_step``. With ``microbatches``, running
            means and random streams advance once for each part.
    """
    fused = checked_fused(fused, "train_step")
    options = sparse, has_aux, axis_name, fused, as_count(microbatches, "train_step: microbatches")
    value_and_grad(loss_fn, sparse=sparse)  # Checks these now, and not at the first step.
    static = StaticArguments(loss_fn, static_argnames)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: nnx.Module, optimizer: nnx.Optimizer, args: Any, kwargs: Any, key: Any) -> Any:
        call = Call((model, Batch(args, kwargs)), [(model, optimizer.wrt)])
        itself, batch = call.arguments

        def on_copies(arguments: tuple[nnx.Module, Batch]) -> Any:
            args, kwargs = without_static_leaves(arguments[1], is_leaf=is_object)
            return loss_fn(arguments[0], *args, **kwargs)

        def loss(params: PyTree, rest: Any, batch: Batch) -> tuple[Any, Any, dict[Path, Array]]:
            output, rest, written = call.run(on_copies, [params], rest, (itself, batch))
            return output, rest, {k[1:]: x for k, x in Leaves(nnx.from_flat_state(written)).items()}

        pure = TrainingStep(loss, as_transform(optimizer.tx, "train_step: optimizer.tx"), *options)
        params = nnx.as_pure(call.params[0])
        new = pure(params, state_of(optimizer, "train_step"), call.rest, batch, key)
        call.update(new.model_state)
        nnx.update(model, new.params)
        put_state(optimizer, new.state)
        optimizer.step[...] += 1
        return new.output

    def calling(jitted: Callable[..., Any]) -> Callable[..., Any]:
        def call(
            model: Any, optimizer: Any, /, *batch: Any, rounding_key: Any = None, **keywords: Any
        ) -> Any:
            check_optimizer(optimizer, "train_step")
            tied = "give both modules the same nnx.Param"
            with explaining_ties(lambda: (params_of(model, optimizer), (batch, keywords)), tied):
                return jitted(model, optimizer, *static.wrapped(batch, keywords), rounding_key)

        return call

    run: Any = calling(step)
    run.lower, run.trace = calling(step.lower), calling(step.trace)
    return run
