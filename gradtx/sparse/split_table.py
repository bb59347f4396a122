"""Tables whose rows are split over devices: finding them, and reading and writing their rows.

Each function gives the same result for any real sharding of its arrays, so a wrong guess about a
table costs time and nothing else.
"""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from gradtx.base import meshes
from gradtx.base.aliases import Params
from gradtx.base.paths import Leaves, Path, join
from gradtx.sparse import device_rows, indexing
from gradtx.sparse.duplicates import Total
from gradtx.sparse.exchange import Owners, Request, exchange
from gradtx.sparse.indexing import AnyArray
from gradtx.sparse.rows import SparseRows, coalesced_rows, leading_sizes, row_count, row_shape

Specs: TypeAlias = tuple[tuple[str, tuple[Any, ...]], ...]
"""The path and ``PartitionSpec`` of each split parameter, which Auto axes hide from a trace."""


def specs_of(params: Params) -> Specs:
    if not any(map(_spec_of, jax.tree.leaves(params))):
        return ()
    return tuple((_name(k), spec) for k, x in Leaves(params).items() if (spec := _spec_of(x)))


def owners_of(params: Params, specs: Specs = ()) -> dict[Path, Owners]:
    """Returns the owners of each parameter that is split along just one of its row axes."""
    found, seen = {}, dict(specs)
    for path, x in () if jax.config.jax_disable_jit else Leaves(params).items():
        if not isinstance(x, Array) or (mesh := jax.typeof(x).sharding.mesh).empty:
            continue
        spec = _spec_of(x) or seen.get(_name(path), ())
        split = [(n, meshes.as_axes(over)) for n, over in enumerate(spec) if over]
        if len(split) != 1 or mesh.manual_axes or jax.sharding.get_abstract_mesh().manual_axes:
            continue
        ((axis, over),) = split
        if axis < min(max(x.ndim - 1, 1), 2) and set(over) <= set(mesh.axis_names):
            auto = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
            found[path] = Owners(auto, over, axis)
    return {path: owners for path, owners in found.items() if owners.count > 1}


def _spec_of(x: object) -> tuple[Any, ...]:
    sharding = meshes.known_sharding(x)
    return tuple(sharding.spec) if sharding and any(sharding.spec) else ()


def _name(path: Path) -> str:
    return join(path) or "root"


def look_up(owners: Owners, table: Array, ids: Array, depth: int) -> Array | None:
    """Returns the rows at clean ids, or ``None`` if the owners cannot serve them."""
    if not owners.can_serve(sizes := table.shape[:depth], ids):
        return None

    def serve(request: Request, shard: Array, _: None) -> tuple[Array, Array]:
        return shard, indexing.read_rows(shard, request.ids, depth)

    def read(table: Array, ids: Array) -> Array:
        return exchange(owners, sizes, serve, ids, tables=table).rows

    return device_rows.for_table(jax.typeof(table), len(ids), read, table, ids)


def read_rows(owners: Owners | None, table: AnyArray, ids: Array, depth: int) -> Array:
    """As ``indexing.read_rows``, for a table that may have owners."""
    is_sparse = owners and len(ids) < math.prod(table.shape[:depth])
    rows = look_up(owners, jnp.asarray(table), ids, depth) if owners and is_sparse else None
    return indexing.read_rows(table, ids, depth) if rows is None else rows


def write_rows(
    owners: Owners | None, table: AnyArray, ids: Array, rows: Array, depth: int
) -> Array:
    """As ``indexing.write_rows``, for a table that may have owners."""
    sizes = table.shape[:depth]
    if not (owners and owners.can_serve(sizes, ids) and len(ids) < math.prod(sizes)):
        return indexing.write_rows(table, ids, rows, depth)

    def serve(request: Request, shard: Array, _: None) -> tuple[Array, None]:
        return indexing.write_rows(shard, request.ids, request.values, depth), None

    return exchange(owners, sizes, serve, ids, rows, table).tables


def coalesced(owners: Owners | None, rows: SparseRows) -> SparseRows:
    """Sums the values of repeated ids, which must be a clean vector."""
    sizes, count, ids = leading_sizes(rows.num_rows), row_count(rows.num_rows), rows.indices
    if not (owners and owners.can_serve(sizes, ids)):
        return rows.coalesce()
    if len(ids) < count:
        reply = exchange(owners, sizes, lambda x, *_: (None, x.values), ids, rows.values)
        return coalesced_rows(reply.ids, reply.rows, rows.num_rows)

    def serve(request: Request, total: Total, _: None) -> tuple[Total, None]:
        new = jnp.ones(len(request.ids), bool), request.values
        pairs = zip(total, new, strict=True)
        return Total(*(indexing.write_rows(x, request.ids, y, len(sizes)) for x, y in pairs)), None

    empty = Total.empty(count, row_shape(rows), rows.dtype)
    empty = Total(*(x.reshape(*sizes, *x.shape[1:]) for x in empty))
    total = exchange(owners, sizes, serve, ids, rows.values, empty).tables
    total = Total(*(x.reshape(count, *x.shape[len(sizes) :]) for x in total))
    return coalesced_rows(*total.rows(), rows.num_rows)
