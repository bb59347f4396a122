"""One model and one step in each way of spreading it over devices, and what the step sends."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import NamedSharding, P
from jax.sharding import AxisType

import gradtx

TABLE_SPECS = {"replicated": P(), "rows": P("data"), "columns": P(None, "data"), "zero": P()}
_COLLECTIVES = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"


def loss(params: Any, ids: jax.Array, targets: jax.Array) -> jax.Array:
    table = params["table"]
    explicit = jax.typeof(table).sharding.mesh.explicit_axes
    rows = table.at[ids].get(out_sharding=P("data") if explicit else None)
    return jnp.mean((jnp.sum(rows * params["head"][None], 1) - targets) ** 2)


@dataclasses.dataclass
class Mode:
    """``name`` is a key of ``TABLE_SPECS``, or ``"shard_map"``."""

    name: str
    devices: int
    axis_type: AxisType = AxisType.Auto
    available: Sequence[Any] = ()

    def __post_init__(self) -> None:
        devices = (self.available or jax.devices())[: self.devices]
        self.mesh = jax.sharding.Mesh(devices, ("data",), axis_types=(self.axis_type,))
        table, head = (NamedSharding(self.mesh, x) for x in (TABLE_SPECS.get(self.name, P()), P()))
        self.params, self.batch = (
            {"table": table, "head": head},
            NamedSharding(self.mesh, P("data")),
        )
        self.split_over = "data" if self.name == "zero" else None

    def step(self, tx: Any, sparse: Any = True) -> Any:
        if self.name != "shard_map":
            return gradtx.train_step(loss, tx, sparse=sparse)
        step = gradtx.train_step(loss, tx, sparse=sparse, axis_name="data")
        specs = P(), P(), P("data"), P("data")
        mapped = jax.shard_map(step, mesh=self.mesh, in_specs=specs, out_specs=P())
        return jax.jit(mapped, donate_argnums=(0, 1))

    def compiled(self, tx: Any, rows: int, columns: int, ids: int, sparse: Any = True) -> Any:
        return self.lowered(tx, rows, columns, ids, sparse).compile()

    def lowered(self, tx: Any, rows: int, columns: int, ids: int, sparse: Any = True) -> Any:
        """From shapes alone, so the table may be of any size."""

        def placed(shapes: Any, shardings: Any) -> Any:
            return jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)

        shape = jax.ShapeDtypeStruct
        shapes = {"table": shape((rows, columns), "float32"), "head": shape((columns,), "float32")}
        params = placed(shapes, self.params)
        shardings = gradtx.state_shardings(tx, params, split_over=self.split_over)
        state = placed(jax.eval_shape(tx.init, shapes), shardings)
        batch = (shape((ids,), kind, sharding=self.batch) for kind in ("int32", "float32"))
        with jax.set_mesh(self.mesh):
            return self.step(tx, sparse).lower(params, state, *batch)


def bytes_sent(compiled: Any, kinds: str = _COLLECTIVES) -> int:
    """The size of the results of the step's collectives, on one device. A loop counts once."""
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-done)?\(", compiled.as_text())
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", " ".join(results))
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
        for bits, dims in arrays
    )
