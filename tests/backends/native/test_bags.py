"""The kernels for bags and for many tables: stray input, threads, calls and meshes."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import gradtx as g
from gradtx.backends.native import lookup
from gradtx.sparse.bags import Bags
from gradtx.sparse.rows import pooled_rows
from tests.backends.native.steps import calls
from tests.runs import abstract, assert_close, normal
from tests.sparse.test_bags import OPTIMIZERS, ROWS, batch, loss_of, trained, trained_densely

every_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("NATIVE_SEEDS", "4"))))


def with_strays(rng, count, size):
    strays = rng.choice([-1, -2, size, size + 1, 2**31 - 1, -(2**31)], count)
    return np.int32(np.where(rng.random(count) < 0.3, strays, rng.integers(0, size, count)))


@pytest.mark.exhaustive
@every_seed
def test_the_kernels_drop_every_id_and_every_bag_that_is_outside_its_array(seed):
    """Nothing cleans the ids before these calls."""
    rng = np.random.default_rng(seed)
    rows, count, size, width = (int(rng.choice([1, 3, 65, 700])) for _ in range(4))
    ids, bag_of = with_strays(rng, count, rows), with_strays(rng, count, size)
    weights, real = np.float32(rng.normal(size=count)), (ids >= 0) & (ids < rows)
    real &= (bag_of >= 0) & (bag_of < size)
    matrix = np.zeros((size, rows))
    np.add.at(matrix, (bag_of[real], ids[real]), weights[real])
    table, tx = normal(0, rows, width), g.sgd(1.0)

    @jax.jit
    def run(table, ids, bags):
        grad = pooled_rows(ids, bags, rows, table.dtype)
        new, _ = g.apply_gradients(tx, table, grad, tx.init(table), fused=True)
        return (
            lookup.read_rows(table, ids, bags),
            jnp.linalg.norm(lookup.with_the_same_norm(grad)),
            new,
        )

    bags = Bags(normal(1, size, width), bag_of, weights)
    grad, wide = matrix.T @ np.float64(bags.rows), np.float64(table)
    want = matrix @ wide, np.linalg.norm(grad), wide - grad
    assert_close(run(table, ids, bags), jax.tree.map(np.float32, want))


@pytest.mark.exhaustive
@every_seed
@pytest.mark.parametrize("name", ["clipped adagrad", "adamw"])
def test_stray_ids_and_offsets_that_fall_repeat_or_overshoot_give_xlas_result(name, seed):
    rng, tx = np.random.default_rng(seed), OPTIMIZERS[name](g)

    def loss(tables, ids, offsets):
        pooled = [g.lookup(t, ids, offsets=offsets, combine="sum") for t in tables]
        return sum(jnp.sin(jnp.nan_to_num(x)).sum() for x in pooled)

    rising = np.sort(rng.integers(0, 60, (3, 12)) // 4 * 4)
    offsets = [*rising, rising[0][::-1], 3 * rising[1], with_strays(rng, 12, 61)]
    batches = [(with_strays(rng, 60, 9 * ROWS), np.int32(x)) for x in offsets]
    batches += [(np.int32(rng.integers(-1, ROWS, 60)), np.int32(rising[0]))]
    tables = [normal(n, ROWS + n, 19) for n in range(5)]
    got, want = (trained(loss, tx, tables, batches, fused=fused) for fused in (True, False))
    assert_close(got, want)
    assert not np.array_equal(got[0][0], tables[0])


THREADED = """
import hashlib, sys, jax, numpy as np, gradtx as g
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
rng = np.random.default_rng(0)
tables = [np.float32(rng.normal(size=(9000 + n, 64))) for n in range(5)]
tx = g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1))
loss = lambda tables, ids: sum((t[ids].sum(1) ** 2).sum() for t in tables)
state = g.TrainState.create(params=tables, tx=tx)
for _ in range(3):
    state, _ = state.minimize(loss, rng.integers(0, 9000, (400, 20)), fused=True)
print(hashlib.sha256(np.concatenate(state.params)).hexdigest())
"""


@pytest.mark.slow
def test_results_do_not_depend_on_whether_threads_share_tables_or_take_whole_ones():
    """XLA's pool has a thread for each core or for each device, whichever is more."""
    run_with = functools.partial(subprocess.check_output, env={**os.environ, "XLA_FLAGS": ""})
    assert len({run_with([sys.executable, "-c", THREADED, n]) for n in ("1", "7")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("tx", [g.rowwise_adagrad(0.1), g.adamw(0.1, catch_up=True)])
def test_sixteen_tables_of_different_sizes_are_updated_in_one_call(tx):
    def updates(count):
        tables = [abstract(100_000 + 7000 * n, 64) for n in range(count)]
        step = g.train_step(loss_of("sum"), tx, sparse=True)
        compiled = step.lower(tables, jax.eval_shape(tx.init, tables), *batch(0)).compile()
        return compiled.as_text().count('custom_call_target="gradtx_')

    # Each further table adds only its lookup.
    assert updates(16) - updates(1) == 15


def under_pmap(step, state):
    copies = jax.tree.map(lambda x: np.stack([x] * jax.device_count()), state)
    mapped = jax.pmap(step, "x")
    split = functools.partial(
        jax.tree.map, lambda x: x.reshape(jax.device_count(), -1, x.shape[-1])
    )
    return mapped, copies, split, functools.partial(jax.tree.map, lambda x: np.asarray(x)[-1])


def under_shard_map(step, state, check_vma=True):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    specs = {"in_specs": (P(), P(), P("x"), P("x")), "out_specs": P()}
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=check_vma, **specs))
    return mapped, state, lambda x: x, jax.device_get


MAPS = {
    "pmap": under_pmap,
    "shard_map": under_shard_map,
    "unchecked": functools.partial(under_shard_map, check_vma=False),
}


@pytest.mark.exhaustive("shard_map-sum-clipped adagrad")
@pytest.mark.parametrize("name", ["clipped adagrad", "adamw"])
@pytest.mark.parametrize("form", ["sum", "weighted mean", "a bag and a row"])
@pytest.mark.parametrize("how", MAPS)
def test_kernels_run_on_every_device_of_a_data_parallel_step(how, form, name, standard_promotion):
    tx = g.adamw(0.01, weight_decay=0.1, catch_up=True) if name == "adamw" else OPTIMIZERS[name](g)
    params, loss = [normal(0, ROWS, 16)], loss_of(form)
    batches = [batch(seed, 2 * jax.device_count()) for seed in range(3)]
    step = g.train_step(loss, tx, sparse=True, axis_name="x", fused=True)
    mapped, state, split, first = MAPS[how](lambda *x: step(*x)[:2], (params, tx.init(params)))
    for kind in ["kernel"] if name == "adamw" else ["kernel", "pool"]:  # Catch-up pools by itself.
        assert calls(mapped, *state, *split(batches[0]), kind=kind)
    for each in batches:
        state = mapped(*state, *split(each))
    want, _ = trained_densely(loss, OPTIMIZERS[name](optax), params, batches)
    assert_close(g.flush(tx, *first(state))[0], want)


@pytest.mark.slow
def test_each_device_updates_its_own_shard_in_a_kernel(standard_promotion):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    params, grads = ({"split": normal(n, 64, 8), "whole": normal(n, 8)} for n in (0, 1))
    tx, peer = (m.chain(m.clip_by_global_norm(1.0), m.adamw(0.1)) for m in (g, optax))

    def step(params, grads):
        return g.apply_gradients(tx, params, grads, tx.init(params), fused=True)[0]

    spec = {"split": P("x"), "whole": P()}
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(spec, spec), out_specs=spec))
    assert calls(mapped, params, grads) == 2
    want = optax.apply_updates(params, peer.update(grads, peer.init(params), params)[0])
    assert_close(mapped(params, grads), want)


@pytest.mark.slow
@pytest.mark.parametrize("catch_up", [False, True])
@pytest.mark.parametrize("how", MAPS)
def test_a_donated_step_on_every_device_copies_no_table(how, catch_up):
    tx = g.adamw(0.1, catch_up=True) if catch_up else g.rowwise_adagrad(0.1)
    step, tables = (
        g.train_step(loss_of("sum"), tx, sparse=True, axis_name="x"),
        [abstract(10**7, 8)],
    )
    count, state = jax.device_count(), (tables, jax.eval_shape(tx.init, tables))
    arguments = *state, *batch(0, 2 * count)
    if how == "pmap":
        mapped = jax.pmap(step, "x", donate_argnums=(0, 1))
        arguments = jax.tree.map(lambda x: abstract(count, *x.shape, dtype=x.dtype), arguments)
    else:
        mapped = jax.jit(MAPS[how](step, state)[0], donate_argnums=(0, 1))
    assert calls(mapped, *arguments)
    assert mapped.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 1e7
