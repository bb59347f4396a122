"""The mean gradient of a batch, taken in parts to save memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes, meshes
from gradtx.aliases import PyTree
from gradtx.paths import Leaves, Path, quote, quote_all
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.rows import SparseRows, plain_rows, row_count, row_shape


class Batch(NamedTuple):
    """The loss's arguments after the first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Outcome(NamedTuple):
    """What differentiating the loss gives.

    Attributes:
        model_state: What the model has changed as it ran, such as running means and random streams.
        written: The parameters that it has overwritten.
    """

    grads: PyTree
    loss: Array
    aux: Any
    model_state: dict[Any, Any]
    written: dict[Path, Array]


def accumulated(
    one: Callable[[Any, Batch], Outcome], model_state: Any, batch: Batch, count: int
) -> Outcome:
    """``one`` on ``count`` equal parts in turn. The losses are averaged, and the aux stacked."""
    if count == 1:
        return one(model_state, batch)
    leaves, structure = jax.tree.flatten(batch)
    parts = _split(batch, count)

    @jax.jit(inline=True)  # Traced once, for the shapes and for the loop.
    def on_part(model_state: Any, part: dict[int, Array]) -> Outcome:
        found = one(
            model_state, jax.tree.unflatten(structure, [part.get(*x) for x in enumerate(leaves)])
        )
        grads = Leaves(found.grads)
        return found._replace(grads=grads.rebuild({k: _flat(x) for k, x in grads.items()}))

    traced = on_part.eval_shape(model_state, {n: x[0] for n, x in parts.items()})
    _check_repeatable(traced, model_state)
    like = Leaves(traced.grads)

    def step(carry: Any, part: dict[int, Array]) -> tuple[Any, Any]:
        found = on_part(model_state | carry[0], part)
        grads = Leaves(found.grads)
        totals = {path: _added(total, grads[path]) for path, total in carry[1].items()}
        rows = {k: x.flat() for k, x in grads.items() if x is not None and k not in totals}
        return (found.model_state, totals), (found.loss, found.aux, rows)

    start = {k: _zero(x) for k, x in like.items() if x is not None and _is_summed(x, count)}
    changing = {path: model_state[path] for path in traced.model_state}
    (changed, totals), (losses, aux, rows) = lax.scan(step, (changing, start), parts)
    rows |= {path: x.rows() for path, x in totals.items() if isinstance(x, Total)}
    means = {path: x / count for path, x in totals.items() if path not in rows}
    for path, (ids, values) in rows.items():
        values = values.reshape(ids.size, *row_shape(like[path])).astype(dtypes.wide(values.dtype))
        means[path] = plain_rows(ids.ravel(), values / count, like[path].num_rows)
    return Outcome(like.rebuild(means), losses.mean(), aux, changed, {})


def _split(batch: Batch, count: int) -> dict[int, Array]:
    """The leaves that differ between the parts, by position, with a first axis for the part."""
    parts: dict[int, Array] = {}
    sizes: dict[int, str] = {}
    for position, (keys, leaf) in enumerate(jax.tree.leaves_with_path(batch)):
        if shape := dtypes.shape_of(leaf):
            sizes.setdefault(shape[0], _argument(keys))
            if len(sizes) > 1 or shape[0] % count:
                raise _uneven_error(sizes, count)
            parts[position] = jnp.reshape(leaf, (count, shape[0] // count, *shape[1:]))
        elif dtypes.is_kind(leaf, jax.dtypes.prng_key):  # Or all parts would have one dropout mask.
            parts[position] = jax.random.split(leaf, count)
    if not sizes:
        raise ValueError(f"train_step: microbatches={count}, but the step got no array to split.")
    return parts


def _argument(keys: Any) -> str:
    inside = jax.tree_util.keystr(keys[2:])
    return f"{keys[1].key}{inside}" if keys[0].name == "kwargs" else f"batch{keys[1]}{inside}"


def _uneven_error(sizes: dict[int, str], count: int) -> ValueError:
    found = " and ".join(f"{name} has {size}" for size, name in sizes.items())
    advice = (
        "Only scalars are shared by the parts. Make a PRNG key with jax.random.key, and let the "
        "loss close over constants. For a model's state, accumulate with MultiSteps instead"
        if len(sizes) > 1
        else f"Use a batch size that {count} divides"
    )
    return ValueError(
        f"train_step: microbatches={count} splits the first axis of every array in the batch, but "
        f"{found} entries there.\n  {advice}."
    )


def _check_repeatable(traced: Outcome, model_state: Any) -> None:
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


def _flat(grad: Any) -> Any:
    return plain_rows(*grad.flat(), grad.num_rows) if isinstance(grad, SparseRows) else grad


def _is_summed(grad: Any, count: int) -> bool:
    """Rows are kept side by side instead, unless they would outgrow their table."""
    if not isinstance(grad, SparseRows):
        return True
    size = math.prod(row_shape(grad))
    return outgrow_the_table(count * grad.indices.size, row_count(grad.num_rows), size)


def _zero(grad: Any) -> Any:
    if not isinstance(grad, SparseRows):
        return jnp.zeros_like(grad, dtypes.wide(grad.dtype))
    total = Total.empty(row_count(grad.num_rows), row_shape(grad), grad.dtype)
    return Total(*(meshes.varying(x, meshes.varying_axes(grad.values)) for x in total))


def _added(total: Any, grad: Any) -> Any:
    return (
        total.added(*grad.flat()) if isinstance(total, Total) else total + grad.astype(total.dtype)
    )
