"""Lowering for hardware that need not be present."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.catalogue import NEED_WHOLE_LEAVES, TRANSFORMS, catches_up, name
from tests.runs import abstract, assert_close, normal

CASES = [x for x in TRANSFORMS if name(x) != "scale_by_muon"] + [g.adam(0.1, state_dtype="int8")]


def exported(tx, sparse):
    params = {"table": abstract(9, 8), "bias": abstract(8)}
    step = g.train_step(lambda p, ids: (p["table"][ids] @ p["bias"]).sum(), tx, sparse=sparse)
    export = jax.export.export(step, platforms=["tpu", "cuda"])
    return export(params, jax.eval_shape(tx.init, params), abstract(4, dtype=np.int32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", CASES, ids=name)
def test_the_dense_and_the_sparse_step_lower_for_tpu_and_gpu(tx):
    assert exported(tx, sparse=False).platforms == ("tpu", "cuda")
    if name(tx) == "MultiSteps":
        tx = g.MultiSteps(tx.opt, 2, max_rows={"table": 4})
    elif name(tx) in NEED_WHOLE_LEAVES:
        assert exported(tx, sparse=True).platforms == ("tpu", "cuda")
        return
    on_rows = tx if catches_up(tx) else g.lazy(tx)
    writes_rows = "stablehlo.scatter" in exported(on_rows, sparse=True).mlir_module()
    assert writes_rows == (name(tx) != "set_to_zero")


def in_a_scan(params, ids):
    return jax.lax.map(lambda i: jnp.sin(params["table"][i]).sum(), ids.reshape(-1, 8)).sum()


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [100, 100_000])
@pytest.mark.parametrize(
    ("tx", "loss"),
    [
        (g.adamw(0.1, catch_up=True), lambda p, ids: jnp.sin(p["table"][ids]).sum()),
        (g.chain(g.densify(), g.sgd(0.1)), lambda p, ids: p["table"][ids].sum()),
        (g.MultiSteps(g.sgd(0.1), 2, max_rows={"table": 8192}), in_a_scan),
        (g.lazy(g.adamw(0.1)), lambda p, ids: jnp.sin(p["table"][ids]).sum()),
    ],
    ids=["adamw", "densify", "accumulated scan", "lazy"],
)
def test_on_a_gpu_no_scatter_has_repeated_ids_so_replicas_and_reruns_agree(tx, loss, rows):
    params, mesh = (
        {"table": abstract(rows, 64)},
        jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,)),
    )
    step = g.train_step(loss, tx, sparse=True, axis_name="data")
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    arguments = params, jax.eval_shape(tx.init, params), abstract(8192, dtype=np.int32)
    traced = jax.jit(jax.shard_map(step, mesh=mesh, **specs), donate_argnums=(0, 1)).trace(
        *arguments
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"stablehlo.scatter.*unique_indices = (\w+)", text)) == {"true"}
    assert set(re.findall(r"stablehlo.sort.*is_stable = (\w+)", text)) == {"true"}


@pytest.mark.parametrize(
    "tx",
    [g.contrib.muon(0.1), g.contrib.muon(0.1, preconditioning="aol"), g.contrib.soap(0.1)],
    ids=name,
)
def test_matrix_products_ask_for_float32_and_not_a_devices_default(tx):
    params = {"w": abstract(9, 8)}
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    products = re.findall(r"stablehlo.dot_general.*", traced.lower().as_text())
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in x for x in products)


@pytest.mark.slow
def test_what_an_accelerator_does_with_many_tables_gives_the_cpus_result(monkeypatch):
    """It stacks them, to save launches."""

    def loss(tables, ids):
        return sum(jnp.sin(x[own]).sum() for x, own in zip(tables, ids, strict=True))

    def trained():
        jax.clear_caches()
        tables = [normal(n, 1000 + 8 * n, 8) for n in range(3)]
        state = g.TrainState.create(
            params=tables, tx=g.chain(g.clip_by_global_norm(1), g.adamw(0.1))
        )
        for ids in np.random.default_rng(0).zipf(1.2, (4, 3, 900)) % 1000:
            state, _ = state.minimize(loss, ids, fused=False)
        return state.params, state.opt_state

    want, choose = trained(), jax.lax.platform_dependent
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *x, default, cpu: choose(*x, default=default)
    )
    got = trained()
    jax.clear_caches()
    assert_close(got, want)
