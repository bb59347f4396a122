"""``jax.tree.map`` and the like on ``SparseRows``, against the same code on dense gradients."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify

import gradtx as g
from tests.runs import assert_close, assert_equal, is_rows, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

TABLE, IDS = normal(0, 50, 2), jnp.array([[3, 7, 0], [4, 9, 3]])
tree_map = jax.tree.map


def loss(table, ids):
    return jnp.sin(table[ids]).sum()


def if_float(f):
    return lambda x: f(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def accumulated(a, b):
    stacked = tree_map(lambda *xs: jnp.stack(xs), a, b)
    zeros = tree_map(jnp.zeros_like, a)
    return lax.scan(lambda total, x: (tree_map(jnp.add, total, x), None), zeros, stacked)[0]


def over_devices(reduce):
    def run(a, b):
        stacked = tree_map(lambda *xs: jnp.stack(xs), a, b)
        return tree_map(lambda x: x[0], jax.vmap(lambda x: reduce(x, "n"), axis_name="n")(stacked))

    return run


CHANGE_THE_IDS = {
    "add": lambda a, b: tree_map(jnp.add, a, b),
    "add to itself": lambda a, b: tree_map(jnp.add, a, a),
    "subtract": lambda a, b: tree_map(jnp.subtract, a, b),
    "extrapolate": lambda a, b: tree_map(lambda x, y: 2 * x - y, a, b),
    "optax's add": lambda a, b: optax.tree.add(a, b),
    "accumulate in a scan": accumulated,
    "sum over a vmap": lambda a, b: tree_map(lambda *xs: jnp.stack(xs).sum(0), a, b),
    "times a count": lambda a, b: tree_map(lambda x: x * (IDS > 0).sum(), a),
    "scale and cast back": lambda a, b: tree_map(lambda x: (x * 0.5).astype(x.dtype), a),
    "scale to almost nothing": lambda a, b: tree_map(lambda x: (x * 1e-12).astype(x.dtype), a),
    "negate": lambda a, b: tree_map(jnp.negative, a),
    "clip": lambda a, b: tree_map(lambda x: jnp.clip(x, -1, 1), a),
    "clip widely": lambda a, b: tree_map(lambda x: jnp.clip(x, -1000, 1000), a),
    "abs": lambda a, b: tree_map(jnp.abs, a),
    "sign": lambda a, b: tree_map(jnp.sign, a),
    "square": lambda a, b: tree_map(jnp.square, a),
    "ones_like": lambda a, b: tree_map(jnp.ones_like, a),
    "psum": over_devices(lax.psum),
    "after coalescing": lambda a, b: tree_map(jnp.negative, a.coalesce()),
    "on updates": lambda a, b: tree_map(
        jnp.negative, g.scale(1.0).update(a, g.scale(1.0).init(TABLE))[0]
    ),
}
MAKE_THEM_FLOATS = {
    "mean": lambda a, b: tree_map(lambda x, y: (x + y) / 2, a, b),
    "times a float": lambda a, b: tree_map(lambda x: x * 0.5, a),
    "cast": lambda a, b: tree_map(lambda x: x.astype(jnp.bfloat16), a),
    "pmean": over_devices(lax.pmean),
}
LEAVE_THEM_ALONE = {
    "conj": lambda a, b: tree_map(jnp.conj, a),
    "copy": lambda a, b: tree_map(jnp.copy, a),
    "nan_to_num": lambda a, b: tree_map(jnp.nan_to_num, a),
    "stop_gradient": lambda a, b: lax.stop_gradient(a),
    "floats only": lambda a, b: tree_map(if_float(lambda x: x * 0.5), a),
    "whole leaves": lambda a, b: tree_map(lambda x, y: x - y / 2, a, b, is_leaf=is_rows),
    "choose": lambda a, b: tree_map(lambda x, y: jnp.where(IDS[0, 0] > 5, x, y), a, b),
    "cond": lambda a, b: lax.cond(IDS[0, 0] > 0, lambda: a, lambda: tree_map(jnp.zeros_like, a)),
    "zeros_like": lambda a, b: tree_map(jnp.zeros_like, a),
    "add to zeros": lambda a, b: tree_map(jnp.add, tree_map(jnp.zeros_like, a), a),
    "times a flag": lambda a, b: tree_map(lambda x: x * (IDS[0, 0] > 5), a),
    "stack and pick": lambda a, b: tree_map(lambda *xs: jnp.stack(xs)[1], a, b),
    "scan": lambda a, b: tree_map(lambda x: x[1], lax.scan(lambda x, _: (b, x), a, length=2)[1]),
    "isfinite": lambda a, b: tree_map(
        lambda x: x * jnp.array([jnp.isfinite(y).all() for y in jax.tree.leaves(b)]).all(), a
    ),
}


def step_using(idiom, grad=g.grad, fused=None, check=False):
    def step(table):
        grads, tx = idiom(*(grad(loss)(table, ids) for ids in IDS)), g.sgd(0.5)
        if check:
            grads.check_ids()
        return g.apply_gradients(tx, table, grads, tx.init(table), fused=fused)[0]

    return step


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CHANGE_THE_IDS)
def test_arithmetic_on_ids_is_an_error_or_under_jit_nan_that_check_ids_explains(name):
    idiom, message = CHANGE_THE_IDS[name], "has done arithmetic on the row ids"
    with pytest.raises(ValueError, match=message):
        step_using(idiom)(TABLE)
    error, table = jax.jit(checkify.checkify(step_using(idiom, fused=False, check=True)))(TABLE)
    assert message in error.get()
    for got in table, jax.jit(step_using(idiom))(TABLE):
        assert jnp.isnan(got).any()
        assert_equal(jnp.where(jnp.isnan(got), TABLE, got), TABLE)


@pytest.mark.parametrize("name", MAKE_THEM_FLOATS)
def test_ids_that_became_floats_are_an_error_under_jit_too(name):
    with pytest.raises(TypeError, match="something has done arithmetic"):
        jax.jit(step_using(MAKE_THEM_FLOATS[name]))(TABLE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", LEAVE_THEM_ALONE)
def test_code_that_leaves_the_ids_alone_gives_the_dense_result(name, wrap):
    idiom = LEAVE_THEM_ALONE[name]
    assert_close(wrap(step_using(idiom))(TABLE), step_using(idiom, jax.grad)(TABLE))


@pytest.mark.slow
def test_zeroed_rows_touch_nothing():
    tx, zeros = g.adamw(0.1), tree_map(jnp.zeros_like, g.grad(loss)(TABLE, IDS))
    assert_equal(g.apply_gradients(tx, TABLE, zeros, tx.init(TABLE))[0], TABLE)


@pytest.mark.slow
def test_rows_survive_the_host_pickle_stacking_and_reordering():
    rows, want = g.grad(loss)(TABLE, IDS), jax.grad(loss)(TABLE, IDS)
    stacked = jax.vmap(g.grad(loss), (None, 0))(TABLE, IDS)
    for got in jax.device_get(rows), pickle.loads(pickle.dumps(rows)), stacked:
        assert_close(got.to_dense(), want)
    full = g.SparseRows([0, 1, 1], [1.0, 2.0, 3.0], 2).coalesce()
    assert (np.zeros(2, np.float32) + tree_map(lambda x: x[::-1], full)).tolist() == [1, 5]


def test_a_step_that_does_not_touch_the_gradient_tree_computes_no_checksum():
    step = g.train_step(loss, g.adam(0.1), sparse=True)
    assert "xor" not in step.lower(TABLE, g.adam(0.1).init(TABLE), IDS).as_text()
    changed = jax.jit(step_using(LEAVE_THEM_ALONE["conj"]))
    assert "xor" in changed.lower(TABLE).as_text()
