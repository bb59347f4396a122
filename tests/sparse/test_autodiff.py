"""``grad`` against ``jax.grad``."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import gradtx
from tests.flax_nnx import import_nnx
from tests.runs import abstract, assert_close, assert_equal, dense, is_rows, normal, scratch_bytes

pytestmark = pytest.mark.usefixtures("standard_promotion")

TABLE = normal(0, 7, 3)
IDS = jnp.array([1, 5, 1, -2])
STRAY = jnp.array([1, 7, -9, 400, -1, 6])


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-2 * g,))


def linen(table, ids, dtype=None):
    return nn.Embed(*table.shape, dtype=dtype).apply({"params": {"embedding": table}}, ids)


def nnx_embed(table, ids, dtype=None):
    nnx = import_nnx()
    graph, state = nnx.split(
        nnx.eval_shape(lambda: nnx.Embed(*table.shape, dtype=dtype, rngs=nnx.Rngs(0)))
    )
    return nnx.merge(graph, jax.tree.map(lambda _: table, state))(ids)


def recurrent(read, table, ids, **options):
    def cell(hidden, step_ids):
        hidden = jnp.tanh(hidden + read(table, step_ids).sum())
        return hidden, hidden

    last, all_steps = lax.scan(cell, jnp.ones(2), ids, **options)
    return last.sum() + all_steps


def take(table, ids):
    return table[ids]


LOOKUPS = {
    "brackets": take,
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i[:, None], axis=0),
    "traced scalar id": lambda t, i: t[i[0]],
    "constant scalar id": lambda t, i: t[3] * t[-1],
    "ids of rank 3": lambda t, i: t[i.reshape(2, 1, -1)],
    "int8 ids": lambda t, i: t[i.astype(jnp.int8)],
    "no ids": lambda t, i: t[i[:0]].sum() + t[i],
    "some columns": lambda t, i: t[i, 1:] * t[i, :1] + t[i, 2].sum() + t[i[0], 1],
    "elements": lambda t, i: t[i, i % 3],
    "pooled bags": lambda t, i: jax.ops.segment_sum(t[i], jnp.arange(i.size) // 3, 2),
    "several": lambda t, i: t[i] * t[i[::-1]] + t[i[1]],
    "scaled": lambda t, i: (-t * 3 / jnp.sqrt(2.0 + i[0]))[i],
    "scaled by column": lambda t, i: (t * jnp.arange(3.0))[i],
    "scaled by row": lambda t, i: (t / jnp.arange(1.0, len(t) + 1)[:, None])[i],
    "linen": linen,
    "nnx": nnx_embed,
    "equinox": lambda t, i: jax.vmap(eqx.nn.Embedding(weight=t))(i),
    "jit": jax.jit(lambda t, i: jax.jit(take)(t, i) + t[i]),
    "checkpoint": jax.checkpoint(lambda t, i: jnp.cos(t[i])),
    "custom_vjp": lambda t, i: reversed_gradient(t[i]),
    "scan": lambda t, i: recurrent(take, t, i),
    "reversed scan": lambda t, i: recurrent(linen, t, i.reshape(2, -1), reverse=True, unroll=2),
    "scan of checkpoints": lambda t, i: recurrent(jax.checkpoint(take), t * 2, i) + t[i].sum(),
    "scan in a scan": lambda t, i: recurrent(
        lambda t, j: recurrent(take, t, j), t, i.reshape(2, -1)
    ),
    "fori_loop": lambda t, i: lax.fori_loop(0, 3, lambda n, x: x * t[i[n]], jnp.ones(3)),
    "sliced by columns": lambda t, i: t[:, 1:][i] * t[:, ::2][i[::-1]] + t[:, 0][i][:, None],
    "split by columns": lambda t, i: jnp.split(t, [1], 1)[1][i],
    "chosen columns": lambda t, i: t[:, i % 3][i],
    "moving columns": lambda t, i: lax.dynamic_slice_in_dim(t, i[0], 2, 1)[i],
    "reshaped": lambda t, i: jnp.concatenate([t, -t], 1).reshape(-1, 2, 3).swapaxes(1, 2)[i, 1],
    "masked": lambda t, i: jnp.where((jnp.arange(len(t)) != 1)[:, None], t, 0)[i],
    "masked by a product": lambda t, i: (t * (jnp.arange(len(t)) != 1)[:, None])[i],
    "one row set": lambda t, i: t.at[1].set(0.0).at[5].multiply(2.0)[i],
    "normalized": lambda t, i: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[i],
    "standardized": lambda t, i: recurrent(take, jax.nn.standardize(t), i),
    "padding row first": lambda t, i: jnp.concatenate([jnp.zeros((1, 3)), t])[i - 1],
    "padding row last": lambda t, i: jnp.vstack([t, jnp.ones(3)])[i + 1],
    "padded": lambda t, i: jnp.take(jnp.pad(t, ((2, 0), (0, 1))), i, axis=0),
    "first row dropped": lambda t, i: t[1:][i],
    "cond": lambda t, i: lax.cond(i[0] > 0, take, lambda t, i: -t[i], t, i),
    "cond not taken": lambda t, i: lax.cond(i[0] > 1, lambda: t[i] ** 2, lambda: jnp.ones((4, 3))),
    "switch": lambda t, i: lax.switch(
        i[0], [lambda: t[i].sum(), lambda: (t * t)[i[:2]].sum(), lambda: t[0, 0]]
    ),
    "cond in a scan": lambda t, i: recurrent(
        lambda t, j: lax.cond(j > 1, lambda: t[j], lambda: jnp.cos(t[j + 1])), t, i
    ),
    "masked softmax": lambda t, i: jax.nn.softmax(t[i], where=(i > 1)[:, None], axis=0),
    "norm of bags": lambda t, i: jnp.linalg.norm(jax.ops.segment_sum(t[i], i % 2, 3)),
    "lookup": lambda t, i: gradtx.lookup(t, i.reshape(2, 2), padding_id=-2, combine="mean"),
}
NARROW_LOOKUPS = {
    "linen bfloat16": lambda t, i: linen(t, i, jnp.bfloat16) * linen(t, i[::-1], jnp.bfloat16),
    "nnx bfloat16": lambda t, i: nnx_embed(t, i, jnp.bfloat16),
    "bfloat16 in a scan": lambda t, i: recurrent(lambda *x: linen(*x, jnp.bfloat16), t, i),
}


def loss_of(lookup):
    return lambda table, ids: jnp.sin(lookup(table, ids).astype(float)).sum()


def assert_like_jax(loss, params, *args, sparse, tol=2e-5, wrap=jax.jit):
    value, grads = wrap(gradtx.value_and_grad(loss))(params, *args)
    assert jax.tree.map(is_rows, grads, is_leaf=is_rows) == sparse
    assert_close((value, dense(grads)), jax.jit(jax.value_and_grad(loss))(params, *args), tol)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_gives_rows_that_equal_jaxs_gradient(name):
    assert_like_jax(loss_of(LOOKUPS[name]), TABLE, IDS, sparse=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["take", "several", "scaled", "scan", "checkpoint"])
def test_a_lookup_gives_rows_without_jit_too(name):
    assert_like_jax(loss_of(LOOKUPS[name]), TABLE, IDS, sparse=True, wrap=lambda f: f)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NARROW_LOOKUPS)
def test_a_bfloat16_lookup_gives_rows_to_the_precision_of_bfloat16(name):
    assert_like_jax(loss_of(NARROW_LOOKUPS[name]), TABLE, IDS, sparse=True, tol=2**-7)


# JAX 0.10.2 saves a copy of the table that a branch squares, for the backward pass.
NOT_FOR_LARGE_TABLES = {"int8 ids", "scaled by row", *["switch"] * (jax.__version_info__ < (0, 11))}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted({*LOOKUPS, *NARROW_LOOKUPS} - NOT_FOR_LARGE_TABLES))
def test_the_step_holds_nothing_of_the_tables_size(name):
    loss, rows = loss_of({**LOOKUPS, **NARROW_LOOKUPS}[name]), 10_000_000
    ids = abstract(4, dtype=np.int32)
    assert scratch_bytes(loss, gradtx.sgd(0.1), abstract(rows, 3), ids) < 1_000_000


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "lookup",
    [
        take,
        lambda t, i: t[i[1]] + t[i[2]],
        lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
        lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
        lambda t, i: jnp.take(t * 2, i, axis=0, mode="fill", fill_value=5),
        lambda t, i: jnp.nan_to_num(jnp.take(t / 2, i, axis=0)),
        lambda t, i: t.at[i].get(mode="drop", fill_value=0, wrap_negative_indices=False),
        lambda t, i: t.at[i, i].get(mode="fill", fill_value=0) + t.at[i, i].get(mode="clip"),
        LOOKUPS["equinox"],
    ],
)
def test_ids_out_of_range_get_the_gradient_that_their_mode_gives(lookup):
    assert_like_jax(loss_of(lookup), TABLE, STRAY, sparse=True)


WHOLE_USES = {
    "tied": lambda t, i: t[i] @ t.T,
    "penalty": lambda t, i: t[i].sum() + jnp.sum(t**2),
    "columns": lambda t, i: t[:, i % 3],
    "slice": lambda t, i: t[1:4],
    "window": lambda t, i: lax.dynamic_slice_in_dim(t, i[0], 2),
    "running sum": lambda t, i: jnp.cumsum(t, 0)[i],
    "whole in a branch": lambda t, i: lax.cond(i[0] > 0, take, lambda t, i: t[i] * t.mean(), t, i),
    "normalized by column": lambda t, i: (t / jnp.linalg.norm(t, axis=0))[i],
    "flattened": lambda t, i: t.ravel()[i],
    "whole in a scan": lambda t, i: recurrent(lambda t, j: t[j] * t.mean(), t, i),
    "scanned over": lambda t, i: recurrent(lambda _, row: row[i[0]], None, t),
    "carried": lambda t, i: lax.scan(lambda t, j: (jnp.tanh(t) * t[j], t[j]), t, i)[1],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WHOLE_USES)
def test_a_table_that_is_used_whole_gets_jaxs_dense_gradient(name):
    assert_like_jax(loss_of(WHOLE_USES[name]), TABLE, IDS, sparse=False)


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scaled": lambda f: lambda t, i: f(t * 0.5, i),
    "scan": lambda f: lambda t, i: recurrent(f, t, jnp.stack([i, i[::-1]])),
    "vmap": lambda f: lambda t, i: jax.vmap(f, (None, 0))(t, jnp.stack([i, i // 2])),
}
GENERATED = {
    **{name: LOOKUPS[name] for name in list(LOOKUPS)[:15]},
    **{name: WHOLE_USES[name] for name in ("tied", "penalty", "running sum")},
}
terms = st.tuples(
    st.sampled_from("ab"),
    st.sampled_from(sorted(GENERATED)),
    st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=3),
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(terms, min_size=1, max_size=3), st.lists(st.integers(-1, 6), min_size=4, max_size=4)
)
def test_generated_programs_get_jaxs_gradient_and_rows_wherever_they_can(program, ids):
    def loss(params, ids):
        total = 1.0
        for table, name, wrappers in program:
            lookup = GENERATED[name]
            for wrapper in wrappers:
                lookup = WRAPPERS[wrapper](lookup)
            total = jnp.cos(total) * jnp.sin(lookup(params[table], ids)).mean()
        return total

    uses = {key: [name in LOOKUPS for table, name, _ in program if table == key] for key in "ab"}
    has_no_ids = any(name == "no ids" for _, name, _ in program)  # An unused leaf then has no rows.
    sparse = {key: (bool(each) or has_no_ids) and all(each) for key, each in uses.items()}
    assert_like_jax(loss, {"a": TABLE, "b": normal(1, 7, 3)}, jnp.array(ids), sparse=sparse)


@pytest.mark.slow
def test_tables_of_any_rank_and_a_learned_scale_work():
    params = {"vector": normal(1, 7), "cube": normal(2, 7, 2, 3), "scale": normal(3)}

    def loss(p, ids):
        return jnp.sin(p["vector"][ids][:, None, None] * (p["cube"] * p["scale"])[ids]).sum()

    assert_like_jax(loss, params, IDS, sparse={"vector": True, "cube": True, "scale": False})
    large = {"vector": abstract(10**7), "cube": abstract(10**7, 2, 3), "scale": abstract()}
    assert scratch_bytes(loss, gradtx.lazy(gradtx.adam(0.1)), large, IDS) < 1_000_000


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_table_that_gets_no_ids_has_no_rows(wrap):
    def loss(p, ids):
        return p["a"][ids].sum() + linen(p["b"] * 2, ids).sum() + p["stack"][0, ids, 1:].sum()

    params = {"a": TABLE, "b": TABLE, "stack": jnp.ones((2, 7, 3))}
    grads = wrap(gradtx.grad(loss))(params, IDS[:0])
    assert [(x.indices.size, x.num_rows) for x in grads.values()] == [(0, 7), (0, 7), (0, (2, 7))]


def test_no_ids_are_noticed_in_a_closure_and_otherwise_an_unused_leaf_is_dense():
    @jax.jit
    def gradients(params, ids):
        return gradtx.grad(lambda p: p["a"][ids].sum() + p["a"][0, 1:].sum())(params)

    for ids, want in (IDS[:0], True), (IDS, False):
        assert is_rows(gradients({"a": TABLE, "idle": TABLE}, ids)["idle"]) == want


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_empty_batch_moves_no_row_of_a_lazy_table(accumulates):
    tx = gradtx.lazy(gradtx.adam(0.1))
    tx = gradtx.MultiSteps(tx, 1, max_rows={"t": 8}) if accumulates else tx
    state = gradtx.TrainState.create(params={"t": jnp.ones((50, 4))}, tx=tx)

    def loss(params, ids):
        return jnp.sum(params["t"][ids] ** 2)

    for ids in [1], []:
        state, _ = state.minimize(loss, np.int32(ids))
        np.testing.assert_allclose(state.params["t"][:2, 0], [1, 0.9], 1e-6)


def unrolled(step):
    def loss(table, ids):
        total = 0.0
        for k in range(400):
            table, rows = step(table, ids + k)
            total += rows.sum()
        return total + table[ids].sum()

    return loss


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda t, i: (t, t[i]),
        lambda t, i: (t * t, i),
        lambda t, i: (jnp.zeros_like(t).at[i].add(t[i]), i),
    ],
    ids=["lookups", "squares", "scatters"],
)
def test_long_unrolled_programs_neither_recurse_nor_explode(step):
    ours, jaxs = (jax.make_jaxpr(x.grad(unrolled(step)))(TABLE, IDS) for x in (gradtx, jax))
    assert len(ours.eqns) < 4 * len(jaxs.eqns)


def test_without_a_cotangent_nothing_becomes_rows():
    def loss(weights):
        pooled = jax.ops.segment_sum(TABLE[IDS] @ weights, jnp.array([0, 0, 1, 0]), 2)
        return jnp.sqrt(jnp.mean(pooled * pooled))

    weights = normal(1, 3, 3)
    ours, jaxs = (jax.jit(x.value_and_grad(loss))(weights) for x in (gradtx, jax))
    assert_equal(ours, jaxs)


def test_a_checkpoint_still_recomputes():
    loss = loss_of(LOOKUPS["checkpoint"])
    assert "optimization_barrier" in str(jax.make_jaxpr(gradtx.grad(loss, sparse=[]))(TABLE, IDS))


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_aux_argnums_and_keyword_arguments_work_as_in_jax(wrap):
    def loss(ids, table, scale, *, power):
        return jnp.sum((table[ids] * scale) ** power), {"rows": table[ids], "note": "text"}

    got, aux = wrap(gradtx.grad(loss, (1, -1), has_aux=True))(IDS, TABLE, jnp.array(2.0), power=2)
    want, want_aux = jax.grad(loss, (1, 2), has_aux=True)(IDS, TABLE, 2.0, power=2)
    assert is_rows(got[0])
    assert_close((dense(got), aux["rows"]), (want, want_aux["rows"]))
    assert aux["note"] == "text"


def test_without_jit_the_loss_may_branch_on_values():
    rows = gradtx.grad(lambda t: t[IDS].sum() if t[0, 0] > 0 else 0.0)(jnp.ones((7, 3)))
    assert rows.indices.tolist() == [1, 5, 1, 5]


@pytest.mark.slow
def test_grad_composes_with_vmap_and_a_second_grad():
    loss, ids = loss_of(LOOKUPS["several"]), jnp.stack([IDS, IDS + 1])

    def second_order(grad):
        sizes = jax.vmap(lambda t, i: jnp.sum(dense(grad(loss)(t, i)) ** 2), (None, 0))
        return jax.jit(jax.grad(lambda t: sizes(t, ids).sum()))(TABLE)

    assert_close(second_order(gradtx.grad), second_order(jax.grad))


def model_loss(params, ids):
    hidden = params["embed"]["table"][ids] + params["other"][ids]
    return jnp.sum(hidden @ params["other"].T) + params["bias"][ids].sum()


PARAMS = {"embed": {"table": TABLE}, "other": TABLE, "bias": normal(1, 7), "idle": TABLE, "n": 3}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sparse", "want"),
    [
        (True, ["bias", "embed"]),
        (False, []),
        ("*/table", ["embed"]),
        (["bias", "idle"], ["bias", "idle"]),
        ({**dict.fromkeys(PARAMS, False), "embed": True}, ["embed"]),
        (lambda params: {name: name == "bias" for name in params}, ["bias"]),
    ],
)
def test_sparse_chooses_the_leaves_and_integers_get_none(sparse, want):
    grads = gradtx.grad(model_loss, sparse=sparse)(PARAMS, IDS)
    assert [k for k, g in grads.items() if any(map(is_rows, jax.tree.leaves(g, is_rows)))] == want
    assert grads["n"] is None
    assert_equal(dense(grads["idle"]), jnp.zeros((7, 3)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_named_table_that_is_used_whole_is_an_error_that_points_at_the_line(wrap):
    line = inspect.getsourcelines(model_loss)[1] + 2
    with pytest.raises(ValueError, match=rf"'other'.*`dot_general` at .*test_autodiff.py:{line},"):
        wrap(gradtx.grad(model_loss, sparse="other"))(PARAMS, IDS)


def test_the_blame_skips_library_code_and_reaches_into_a_scan():
    def attend(table, ids):
        embed, variables = nn.Embed(7, 3), {"params": {"embedding": table}}
        return embed.apply(variables, embed.apply(variables, ids), method="attend")

    loss = loss_of(lambda t, i: recurrent(attend, t, i))
    reason = gradtx.explain_sparsity(loss)(TABLE, IDS)[""].reason
    assert "dot_general" in reason
    assert 'method="attend"' in reason


def test_explain_sparsity_gives_each_leafs_reason_from_shapes_alone():
    params = {**PARAMS, "bias": abstract(10**9)}
    report = gradtx.explain_sparsity(model_loss)(params, abstract(4, dtype=np.int32))
    assert {path: each.sparse for path, each in report.items()} == {
        "bias": True,
        "embed/table": True,
        "idle": False,
        "other": False,
    }
    assert "4 ids of 1,000,000,000 rows" in report["bias"].reason
    assert "does not depend" in report["idle"].reason
    assert "dot_general" in report["other"].reason


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gradtx.grad(lambda t: t[0])(TABLE), "must be a real scalar, got float32"),
        (lambda: gradtx.grad(lambda t: (t.sum(), 1))(TABLE), "pass has_aux=True"),
        (lambda: gradtx.grad(jnp.sum, has_aux=True)(TABLE), "must return a pair"),
        (lambda: gradtx.grad(jnp.sum)(IDS), "no real or complex array"),
        (lambda: gradtx.grad(jnp.sum, 1)(TABLE), "argnums is 1"),
        (lambda: gradtx.grad(model_loss, sparse="table")(PARAMS, IDS), r"Did you mean '\*/table'"),
        (lambda: gradtx.grad(model_loss, sparse="n")(PARAMS, IDS), "'n' .* not a real or complex"),
        (lambda: gradtx.grad(model_loss, sparse=1), "must be a glob"),
        (lambda: gradtx.grad(model_loss, sparse=None), "must be a glob"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_is_wrong(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
