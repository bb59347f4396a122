"""Native kernels against NumPy, optax and the XLA back end."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.sparse import indexing
from gradtx.sparse.rows import coalesced_rows
from gradtx.testing.subject import assert_same_to_rounding
from tests.backends.native.steps import calls, stepper, steps, unchecked_rows
from tests.catalogue import TRANSFORMS, name
from tests.runs import (
    abstract,
    assert_close,
    assert_equal,
    dense_scratch,
    history_bytes,
    normal,
    run,
    run_optax,
    sparse_gradients,
    tree,
)

COSINE = g.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)
ON_XLA = {
    *("scale_by_factored_rms", "scale_by_novograd", "scale_by_trust_ratio", "scale_by_muon"),
    *("scale_by_param_block_rms", "clip_by_block_rms", "adaptive_grad_clip"),
    *("adafactor", "lamb", "lars", "novograd", "prodigy", "sm3", "fromage"),
    *("scale_by_param_block_norm", "scale_by_sm3", "scale_by_lbfgs"),
    # Alone, these have no rule to fuse. In a chain, the rules around them are fused.
    *("add_noise", "zero_nans", "stateless", "clip_by_global_norm", "densify", "reduce_on_plateau"),
    *("stateless_with_tree_map", "normalize", "normalize_by_update_norm", "scale_by_polyak"),
    *("polyak_sgd", "clip_by_block_norm"),
    *("set_to_zero", "freeze"),  # A frozen leaf takes no step.
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", TRANSFORMS, ids=name)
def test_every_rule_that_needs_no_whole_leaf_gets_a_kernel(tx):
    """``check_contract`` compares the kernel's results with XLA's, in other tests."""
    kind, params = name(tx), tree(0)
    if kind == "scale_by_muon":
        params = params["table"]
    found = calls(stepper(tx, True, value=1.0), params, params, tx.init(params))
    assert (found == 0) == (kind in ON_XLA)


@pytest.mark.slow
def test_adamw_on_repeated_ids_equals_numpy_in_float64(x64):
    grads = sparse_gradients(6, rows=900, ids=3000, columns=7, dtype=np.float64)[:3]
    grads += sparse_gradients(3, rows=900, ids=700, columns=7, dtype=np.float64)
    table = np.array(normal(0, 900, 7, dtype=np.float64))
    got, _ = steps(g.lazy(g.adamw(0.1, weight_decay=0.1)), table, grads, True)
    mu, nu = np.zeros((2, 900, 7))
    for t, rows in enumerate(grads, start=1):
        whole, ids = np.zeros((900, 7)), np.unique(rows.indices)
        np.add.at(whole, np.asarray(rows.indices), np.asarray(rows.values))
        mu[ids] = 0.9 * mu[ids] + 0.1 * whole[ids]
        nu[ids] = 0.999 * nu[ids] + 0.001 * whole[ids] ** 2
        direction = mu[ids] / (1 - 0.9**t) / (np.sqrt(nu[ids] / (1 - 0.999**t)) + 1e-8)
        table[ids] -= 0.1 * (direction + 0.1 * table[ids])
    assert_close(got, table, 1e-12)


@pytest.mark.slow
def test_many_dense_leaves_equal_optax_in_one_call_for_each_shape():
    shapes = [(300, 501), (7,), (), (40, 3, 5)] * 5
    params, *grads = ([normal(9 * s + n, *x) for n, x in enumerate(shapes)] for s in range(4))
    ours, theirs = (m.chain(m.clip_by_global_norm(1.0), m.adamw(0.1)) for m in (g, optax))
    assert_close(steps(ours, params, grads, True)[0], run_optax(theirs, params, grads))
    assert calls(stepper(ours, None), params, params, ours.init(params)) == 4


@pytest.mark.slow
def test_each_leaf_of_a_call_has_its_own_step_count():
    tx, params = g.adam(0.1, state_dtype="bfloat16"), [normal(n, 5) for n in range(4)]
    _, state = run(tx, params, [[params[0], None, None, params[3]], [params[0], None, *params[2:]]])
    assert_same_to_rounding(*(steps(tx, params, [params], x, state) for x in (True, False)))


CHAINS = {
    "adamw": g.lazy(g.adamw(COSINE, weight_decay=0.1)),
    "caught up": g.chain(g.adamw(COSINE, catch_up=True), g.params_ema(0.9, catch_up=True)),
    "row-wise": g.lazy(g.chain(g.centralize(), g.rowwise_adam(0.1), g.cap_row_norms(1.0))),
    "bfloat16 state": g.lazy(g.amsgrad(0.1, state_dtype="bfloat16")),
    "float16 state": g.lazy(g.rmsprop(0.1, momentum=0.9, state_dtype="float16")),
    "int8 state": g.lazy(g.adam(0.1, state_dtype="int8")),
    "clipped": g.lazy(g.chain(g.zero_nans(), g.clip_by_global_norm(1.0), g.sgd(0.1, 0.9))),
    "guarded": g.apply_if_finite(g.partition({"a": g.adagrad(0.1)}, "a"), 5),
    "not last": g.master_weights(g.sgd(0.1, 0.9, catch_up=True)),
    "made dense": g.chain(g.clip(1.0), g.adamw(COSINE, weight_decay=0.1)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(int(os.environ.get("NATIVE_SEEDS", "4"))))
@pytest.mark.parametrize("chain", CHAINS)
def test_odd_shapes_and_empty_stray_and_nan_batches_give_xlas_result(chain, seed):
    tx, rng = CHAINS[chain], np.random.default_rng([seed, *chain.encode()])
    rows = int(rng.choice([1, 2, 37, 700]))
    row_shape = [(), (1,), (3,), (17,), (64,), (130,), (192,), (3, 5)][rng.integers(8)]
    count, dtype = int(rng.choice([0, 1, 5, 37, 900])), rng.choice([jnp.float32, jnp.bfloat16])
    params = {x: normal(seed, rows, *row_shape, dtype=dtype) for x in ("sparse", "dense")}
    state, native, xla = tx.init(params), stepper(tx, True), stepper(tx, False)
    for poison in None, None, rng.choice([np.nan, np.inf, 1e30]):
        ids = (rng.zipf(1.3, count) % rows).astype(np.int32)
        strays = rng.choice([-1, -2, rows, 2**31 - 1, -(2**31)], count).astype(np.int32)
        values, whole = (rng.normal(size=(n, *row_shape)).astype(dtype) for n in (count, rows))
        if poison is not None:
            values.flat[:1] = whole.flat[-1:] = poison
        ids = np.where(rng.random(count) < 0.2, strays, ids)
        grads = {"sparse": unchecked_rows(ids, values, rows), "dense": whole}
        got, (params, state) = native(params, grads, state), xla(params, grads, state)
        assert_same_to_rounding(got, (params, state))


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", [g.lazy(g.sgd(1.0, 0.5)), g.sgd(1.0, 0.5)], ids=name)
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_no_id_outside_the_table_changes_anything(dtype, tx, x64):
    info = np.iinfo(dtype)
    ids = np.array([info.min or 9, info.max, 9, min(2**32 + 1, info.max), 3], dtype)
    table = jnp.zeros((9, 2))
    got, state = steps(tx, table, [unchecked_rows(ids, np.ones((5, 2)), 9)], True)
    assert_equal((got, state["trace"]["trace"]), (table.at[3].set(-1), table.at[3].set(1)))


def test_a_kernel_checks_ids_itself_even_in_rows_that_claim_to_be_coalesced():
    rows = coalesced_rows(np.int32([2**30, -7, 4]), np.ones((3, 2), np.float32), 9)
    table = jnp.zeros((9, 2))
    with mock.patch.object(indexing, "clean_ids", lambda ids, num_rows: ids):
        got, _ = steps(g.lazy(g.sgd(1.0, 0.5)), table, [rows], True)
    assert_equal(got, table.at[4].set(-1))


def test_a_state_with_too_few_rows_never_reaches_a_kernel():
    tx, table = g.lazy(g.trace(0.5, state_dtype="int8")), jnp.zeros((9, 8))
    state = tx.init(table)
    state["trace"]["trace_scales"] = state["trace"]["trace_scales"][:5]
    with pytest.raises(ValueError, match="does not have the shapes that init gives"):
        steps(tx, table, sparse_gradients(1, 9, 2, columns=8), True, state)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_weight_is_rounded_to_a_neighbor_of_the_sum_and_as_xla_rounds_it(dtype):
    weights = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = weights.astype(np.float32)
        # XLA and the kernels both flush float32's subnormals to zero.
        kept = (wide == 0) | ~(np.abs(wide) < 1e-30)
        for share in 0, 2.0**-8, 2.0**-11, -0.3:
            grads = np.float32(share) * wide
            got, by_xla = (steps(g.identity(), weights, [grads], x)[0] for x in (True, False))
            got, total = np.asarray(got).astype("f")[kept], (wide + grads)[kept]
            np.testing.assert_array_equal(got, np.asarray(by_xla).astype("f")[kept])
            near = total.astype(dtype)
            toward = np.where(near.astype("f") < total, np.inf, -np.inf).astype(dtype)
            other = np.where(near.astype("f") == total, near, np.nextafter(near, toward))
            fits = (got == near.astype("f")) | (got == other.astype("f"))
            assert (fits | (np.isnan(total) & np.isnan(got))).all()


@pytest.mark.slow
@pytest.mark.parametrize("ids", [5, 50, None])
def test_a_key_rounds_weights_as_it_does_in_apply_updates(ids):
    tx, table, key = g.sgd(2.0**-6), normal(0, 20, 3, dtype=jnp.bfloat16), jax.random.key(1)
    grads = sparse_gradients(1, 20, ids)[0] if ids else normal(1, 20, 3)
    want = g.apply_updates(table, tx.update(grads, tx.init(table))[0], key=key)
    assert_equal(steps(tx, table, [grads], True, key=key)[0], want)
    assert not np.array_equal(steps(tx, table, [grads], True)[0], want)


@pytest.mark.slow
def test_a_live_hyperparameter_reaches_the_kernel_and_one_kernel_serves_every_value():
    tx, table, grads = g.lazy(g.adam(0.1)), normal(0, 9, 3), sparse_gradients(2, 9, 4)
    state = g.set_hyperparams(tx, tx.init(table), learning_rate=0.5, b1=0.5)
    want, _ = run(g.lazy(g.adam(0.5, 0.5)), table, grads)
    assert_close(steps(tx, table, grads, True, state)[0], want)
    others = (tx, table), (g.adam(COSINE, 0.5), abstract(70, 5, 2))
    assert len({g.summary(*x).backends[""].source for x in others}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: g.MultiSteps(tx, 2, max_rows={"table": 4}),
        lambda tx: g.dynamic_loss_scale(g.master_weights(tx)),
        lambda tx: g.selective_transform(tx, freeze_mask="bias"),
        lambda tx: g.named_chain(("clip", g.clip_by_global_norm(1.0)), ("step", tx)),
        lambda tx: g.partition({"a": g.chain(tx, g.params_ema(0.9, catch_up=True))}, "a"),
    ],
)
def test_wrappers_keep_their_kernels_also_where_a_gradient_is_none(wrap):
    tx, params = wrap(g.adamw(0.1, catch_up=True)), {"table": normal(0, 9, 3), "bias": normal(1, 3)}
    biases = normal(2, 3), None, None, None
    grads = [
        {"table": x, "bias": y} for x, y in zip(sparse_gradients(4, 9, 4), biases, strict=True)
    ]
    assert_close(steps(tx, params, grads, True), run(tx, params, grads))
    assert calls(stepper(tx, None), params, grads[0], tx.init(params))


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, True])
def test_outside_jit_the_arguments_stay_as_they_are(fused):
    tx, params = g.lazy(g.adamw(0.1)), {"table": normal(0, 9, 3), "bias": normal(1, 3)}
    grads, state = {**params, "table": sparse_gradients(1, 9, 4)[0]}, tx.init(params)
    assert_close(g.apply_gradients(tx, params, grads, state, fused=fused), run(tx, params, [grads]))
    assert_equal((params["table"], state), (normal(0, 9, 3), tx.init(params)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "read",
    [
        lambda table, ids: table[ids],
        lambda table, ids: jnp.take(2 * table, ids, 0, fill_value=3.0),
        lambda table, ids: table.at[ids].get(mode="fill", fill_value=3.0),
        lambda table, ids: jax.vmap(lambda row: table.at[row].get(mode="clip"))(ids),
        lambda table, ids: jax.lax.map(lambda row: table[row], ids),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_native_lookup_reads_what_jax_reads(read, dtype):
    def loss(table, ids):
        return jnp.sum(read(table, ids).astype(jnp.float32)), read(table, ids)

    tx, table = g.sgd(0.1), normal(0, 40_000, 33, dtype=dtype)
    ids = np.random.default_rng(0).integers(-50_000, 50_000, (3, 700), np.int32)
    step, want = g.train_step(loss, tx, sparse=True, has_aux=True), read(table, ids)
    assert calls(step, table, tx.init(table), ids, kind="lookup")
    assert_equal(step(table, tx.init(table), ids)[2][1], want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("chain", ["adamw", "caught up", "guarded", "int8 state"])
def test_a_donated_sparse_step_copies_no_table(chain):
    tx, table = CHAINS[chain], abstract(10**7, 64)
    step = g.train_step(lambda table, ids: jnp.sum(table[ids] ** 2), tx, sparse=True, fused=True)
    program = step.lower(table, jax.eval_shape(tx.init, table), abstract(64, dtype=np.int32))
    assert program.compile().memory_analysis().temp_size_in_bytes < 1e6 + history_bytes(tx, table)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        g.adadelta(0.1),
        g.rowwise_adam(0.1),
        g.adam(0.1, state_dtype="int8"),
        g.contrib.schedule_free_adamw(0.1),
        g.chain(g.clip(1.0), g.masked(g.add_decayed_weights(0.1), "0"), g.lion(0.1)),
        g.named_chain(("clip", g.clip_by_global_norm(1.0)), ("step", g.adamw(0.1))),
    ],
    ids=lambda tx: type(tx).__name__,
)
def test_a_donated_dense_step_needs_no_scratch_of_a_leafs_size(tx):
    assert dense_scratch(tx, [abstract(512, 512)] * 2, fused=None) < 2**20 / 10


@pytest.mark.slow
def test_rules_with_no_slots_join_the_next_kernel_across_wrappers():
    def optimizer(m):
        decay = m.masked(m.add_decayed_weights(0.5), {"table": True, "bias": False})
        groups = m.partition({"a": m.chain(m.clip(0.5), m.adam(0.1))}, lambda _: "a")
        return m.chain(m.clip_by_global_norm(3.0), m.clip(0.7), decay, m.scale(2.0), groups)

    tx, grads = optimizer(g), [tree(1), tree(2)]
    assert_close(steps(tx, tree(0), grads, True)[0], run_optax(optimizer(optax), tree(0), grads))
    assert calls(stepper(tx, None), tree(0), tree(1), tx.init(tree(0))) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("chain", ["adamw", "bfloat16 state", "float16 state", "int8 state"])
def test_gcc_vectorizes_a_kernels_inner_loops(chain, tmp_path, monkeypatch):
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("It reads GCC's report on x86.")
    monkeypatch.setenv("CXX", f"g++ -fopt-info-vec-optimized={tmp_path}/report")
    source = g.summary(CHAINS[chain], abstract(9, 64)).backends[""].source
    report = (tmp_path / "report").read_text()
    loops = set(re.findall(r"(\w+\.(?:cc|h):\d+):\d+: optimized: loop vectorized", report))
    assert len(loops) >= source.count("#pragma omp simd") > 0


THREADED = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, gradtx as g
from tests.backends.native.steps import steps
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
rng = np.random.default_rng(0)
values = (rng.normal(size=(9000, 67)) * 10.0 ** rng.integers(-25, 5, (9000, 1))).astype("f")
grads = {"rows": g.SparseRows(rng.zipf(1.1, 9000) % 20_000, values, 20_000), "whole": values}
params = {"rows": np.ones((20_000, 67), "f"), "whole": values}
tx = g.lazy(g.chain(g.scale_by_rowwise_rss(), g.scale_by_lion(mode="smooth"), g.adam(0.1)))
arrays = jax.tree.leaves(steps(tx, params, [grads] * 2, True))
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest())
"""


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads():
    """XLA's pool has a thread for each core or for each device, whichever is more."""
    run_with = functools.partial(subprocess.check_output, env={**os.environ, "XLA_FLAGS": ""})
    assert len({run_with([sys.executable, "-c", THREADED, n]) for n in ("1", "7")}) == 1
