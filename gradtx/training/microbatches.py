"""Gradient accumulation within one step: a batch is split into microbatches to save memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from typing_extensions import TypeAliasType

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike, PyTree, Updates
from gradtx.base.paths import Leaves, Path, quote, quote_all, with_leaves
from gradtx.interop import frameworks
from gradtx.sparse import device_rows
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.rows import SparseRows, plain_rows, row_count, row_shape, set_bags, unsealed


class Batch(NamedTuple):
    """The arguments of the loss that follow the parameters."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class GradResult(NamedTuple):
    """The result of differentiating the loss on one batch.

    Attributes:
        grads: The gradients.
        loss: The loss, without loss scaling.
        aux: The loss's auxiliary output, or ``None``.
        model_state: The model's other variables that the loss changed, such as batch statistics and
            random streams.
        written: The parameters that the loss overwrote, by path.
    """

    grads: Updates
    loss: Array
    aux: Any
    model_state: dict[Any, Any]
    written: dict[Path, Array]


GradFn: TypeAlias = Callable[[PyTree, Batch, Array | None], GradResult]
"""A function of the model's state, a part of the batch, and a factor for that part's loss."""
Weight = TypeAliasType("Weight", Callable[..., ArrayLike])
"""A function from a part of the batch to how much it counts, such as its number of real tokens."""


def accumulate_gradients(
    grad_fn: GradFn, model_state: PyTree, batch: Batch, count: int, shares: Array | None
) -> GradResult:
    """Runs ``grad_fn`` on ``count`` equal microbatches in turn.

    The gradients and losses are averaged, each times its share, and the ``aux`` values are stacked.
    """
    if count == 1:
        share = None if shares is None else shares[0]
        return _zero_unless(share, grad_fn(model_state, batch, share))
    parts = _split(batch, count), shares

    @jax.jit(inline=True)  # jit caches the trace, which eval_shape and the loop then share.
    def on_part(model_state: PyTree, part: tuple[dict[int, Array], Array | None]) -> GradResult:
        found = _zero_unless(part[1], grad_fn(model_state, with_leaves(batch, part[0]), part[1]))
        grads = Leaves(found.grads)
        return found._replace(grads=grads.rebuild({k: _flattened(x) for k, x in grads.items()}))

    traced = on_part.eval_shape(model_state, jax.tree.map(lambda x: x[0], parts))
    _check_repeatable(traced, model_state)
    like = Leaves(traced.grads)

    def step(carry: Any, part: Any) -> tuple[Any, Any]:
        found = on_part(model_state | carry[0], part)
        grads = Leaves(found.grads)
        totals = {path: _add_to_total(total, grads[path]) for path, total in carry[1].items()}
        rows = {
            k: (x.indices, x.values) for k, x in grads.items() if x is not None and k not in totals
        }
        return (found.model_state, totals), (found.loss, found.aux, rows)

    start = {k: _empty_total(x) for k, x in like.items() if x is not None and _is_summed(x, count)}
    changing = {path: model_state[path] for path in traced.model_state}
    (changed, totals), (losses, aux, rows) = lax.scan(step, (changing, start), parts)
    for path, pair in rows.items():
        mesh = jax.typeof(pair[1]).sharding.mesh
        rows[path] = tuple(device_rows.flattened(x, mesh) for x in pair)
    rows |= {path: x.rows() for path, x in totals.items() if isinstance(x, Total)}
    means = {path: x / count for path, x in totals.items() if path not in rows}
    for path, (ids, values) in rows.items():
        values = values.astype(dtypes.wide(values.dtype))
        means[path] = plain_rows(ids, values / count, like[path].num_rows)
    return GradResult(like.rebuild(means), losses.mean(), aux, changed, {})


def first_part(batch: Batch, count: int) -> Batch:
    if count == 1:
        return batch
    return with_leaves(batch, {n: x[0] for n, x in _split(batch, count).items()})


def weight_of(weight: Weight, part: Batch) -> ArrayLike:
    args, kwargs = frameworks.without_static_leaves(part)
    value = weight(*args, **kwargs)
    if dtypes.dtype_of(value) is None or dtypes.shape_of(value):
        raise TypeError(
            f"weight must return one number for a part of the batch, got {value!r:.80}. "
            "Add it up with .sum()."
        )
    return value


def shares_of(weight: Weight, batch: Batch, count: int, over: meshes.MeshAxes) -> Array:
    """Returns each microbatch's weight, divided by the mean weight on all the devices."""

    def of_part(arrays: dict[int, Array]) -> Array:
        return jnp.asarray(weight_of(weight, with_leaves(batch, arrays))).astype(float)

    weights = of_part({})[None] if count == 1 else lax.map(of_part, _split(batch, count))
    weights = meshes.varying(lax.stop_gradient(weights), meshes.manual_axes(over))
    mean = meshes.device_sum(weights.mean(), over) / meshes.device_count(over)
    return weights / jnp.where(mean == 0, 1, mean)


def _zero_unless(share: Array | None, found: GradResult) -> GradResult:
    """Drops a part that does not count, such as one of padding alone, whose mean loss is NaN."""
    if share is None:
        return found

    def kept(x: Any) -> Any:
        if isinstance(x, SparseRows):
            return plain_rows(x.indices, kept(x.values), x.num_rows)
        return jnp.where(share == 0, 0, x) if dtypes.is_trainable(x) else x

    grads = Leaves(found.grads)
    kept_grads = grads.rebuild({path: kept(x) for path, x in grads.items()})
    return found._replace(grads=kept_grads, loss=kept(found.loss))


def _split(batch: Batch, count: int) -> dict[int, Array]:
    """Splits the batch's arrays and PRNG keys along a new leading axis of size ``count``.

    The result is keyed by leaf position, and omits the leaves that all microbatches share.
    """
    matrices = frameworks.loaded("jax.experimental.sparse", "JAXSparse")
    for keys, node in jax.tree.leaves_with_path(batch, lambda x: isinstance(x, matrices)):
        if isinstance(node, matrices):
            raise TypeError(
                f"train_step: microbatches cannot split the sparse matrix {_argument_name(keys)}.\n"
                "  Leave microbatches at 1, and accumulate smaller batches with MultiSteps."
            )
    parts: dict[int, Array] = {}
    sizes: dict[int, str] = {}
    for position, (keys, leaf) in enumerate(jax.tree.leaves_with_path(batch)):
        if shape := dtypes.shape_of(leaf):
            sizes.setdefault(shape[0], _argument_name(keys))
            if len(sizes) > 1 or shape[0] % count:
                raise _uneven_error(sizes, count)
            parts[position] = jnp.reshape(leaf, (count, shape[0] // count, *shape[1:]))
        elif dtypes.is_kind(leaf, jax.dtypes.prng_key):  # Or all parts would share a dropout mask.
            parts[position] = jax.random.split(leaf, count)
    if not sizes:
        raise ValueError(f"train_step: microbatches={count}, but the step got no array to split.")
    return parts


def _argument_name(keys: jax.tree_util.KeyPath[Any]) -> str:
    inside = jax.tree_util.keystr(keys[2:])
    return f"{keys[1].key}{inside}" if keys[0].name == "kwargs" else f"batch{keys[1]}{inside}"


def _uneven_error(sizes: dict[int, str], count: int) -> ValueError:
    found = " and ".join(f"{name} has {size}" for size, name in sizes.items())
    advice = (
        "Only scalars are passed to every microbatch unsplit. Make PRNG keys with jax.random.key, "
        "and let the loss close over constant arrays. If the batch holds a model's state or "
        "ragged bags, accumulate gradients with MultiSteps instead"
        if len(sizes) > 1
        else f"Use a batch size that {count} divides"
    )
    return ValueError(
        f"train_step: microbatches={count} splits the first axis of every array in the batch, but "
        f"{found} entries there.\n  {advice}."
    )


def _check_repeatable(traced: GradResult, model_state: PyTree) -> None:
    """Refuses a loss whose side effects cannot be carried from one microbatch to the next."""
    if added := [path for path in traced.model_state if path not in model_state]:
        change = f"adds the variable {quote(tuple(map(str, added[0][1:])))}"
    elif traced.written:
        change = f"overwrites the parameter {quote_all(traced.written, 1)}"
    else:
        return
    raise ValueError(
        f"train_step: the loss {change}, which it cannot do with microbatches. Leave microbatches "
        "at 1, and accumulate smaller batches with MultiSteps."
    )


def _flattened(grad: Array | SparseRows | None) -> Array | SparseRows | None:
    return set_bags(unsealed(grad), None) if isinstance(grad, SparseRows) else grad


def _is_summed(grad: Array | SparseRows, count: int) -> bool:
    """Returns whether a gradient is accumulated in a running sum.

    ``SparseRows`` are concatenated instead, unless the result would be larger than the table.
    """
    if not isinstance(grad, SparseRows):
        return True
    size = math.prod(row_shape(grad))
    return outgrow_the_table(count * grad.indices.size, row_count(grad.num_rows), size)


def _empty_total(grad: Array | SparseRows) -> Any:
    if not isinstance(grad, SparseRows):
        return jnp.zeros_like(grad, dtypes.wide(grad.dtype))
    total = Total.empty(row_count(grad.num_rows), row_shape(grad), grad.dtype)
    return Total(*(meshes.varying(x, meshes.varying_axes(grad.values)) for x in total))


def _add_to_total(total: Any, grad: Any) -> Any:
    return (
        total.added(*grad.flat()) if isinstance(total, Total) else total + grad.astype(total.dtype)
    )
