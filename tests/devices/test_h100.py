"""What XLA makes of gradtx's steps on an H100. ``make check-h100`` runs these, with no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from benchmarks.modes import Mode, bytes_sent
from gradtx.optimizers.recipe import Optimizer
from tests.catalogue import TRANSFORMS, WITH_MORE_INPUTS, name
from tests.devices import h100
from tests.runs import abstract

pytestmark = pytest.mark.skipif(not h100.is_available(), reason="needs make check-h100")

CLIPPED = g.chain(g.clip_by_global_norm(1.0), g.adamw(1e-3, catch_up=True))
WRAPPERS = "MultiSteps", "apply_if_finite", "dynamic_loss_scale", "lookahead", "sam", "lazy"
OPTIMIZERS = [
    tx
    for tx in TRANSFORMS
    if isinstance(tx, Optimizer) or repr(tx).startswith("contrib.") or name(tx) in WRAPPERS
    if not name(tx).startswith("scale_by")
] + [g.adam(0.1, state_dtype="int8"), g.adam(0.1, state_dtype="bfloat16")]
ROWS, WIDTH = 100_000, 64


def loss(params, ids):
    return jnp.mean(jnp.sin(params["table"][ids] @ params["bias"]))


def with_one_reader(params, ids):
    return jnp.mean(jnp.sin(params["table"][ids])) + jnp.sum(params["bias"] ** 2)


def minimizing(tx, bias=(WIDTH,), loss=loss, **options):
    params = {"table": abstract(ROWS, WIDTH), "bias": abstract(*bias)}
    state = jax.eval_shape(lambda params: g.TrainState.create(params=params, tx=tx), params)

    def step(state, ids):
        return state.minimize(loss, ids, fused=False, **options)

    return h100.compiled(step, state, abstract(256, dtype=np.int32))


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("tx", OPTIMIZERS, ids=name)
def test_the_step_compiles_and_copies_no_table(tx, sparse):
    assert h100.largest_copy(minimizing(tx, sparse=sparse)) < ROWS * WIDTH


def test_nor_does_a_dense_step_whose_loss_needs_the_rows_once_more():
    assert h100.largest_copy(minimizing(g.adam(0.1), loss=with_one_reader, sparse=False)) < 1e6


def test_l_bfgs_compiles_and_that_reading_shows_the_copy_with_which_it_shifts_its_memory():
    (tx,) = (x for x in WITH_MORE_INPUTS if name(x) == "lbfgs")
    assert h100.largest_copy(minimizing(tx)) >= ROWS * WIDTH


def test_a_caught_up_step_copies_no_dense_leaf():
    program = minimizing(g.adamw(1e-3), bias=(WIDTH, 20_000))
    assert h100.largest_copy(program, in_loops_too=False) < 1e5
    assert " conditional(" not in program.as_text().partition("\nENTRY")[2]


@pytest.mark.parametrize(
    ("tables", "rows", "ids", "most"), [(1, 10**7, 65_536, 30), (26, 200_000, 4096, 260)]
)
def test_a_clipped_caught_up_adamw_step_has_few_launches(tables, rows, ids, most):
    def loss(params, ids):
        return sum(jnp.mean((x[own] - 1) ** 2) for x, own in zip(params, ids, strict=True))

    params, batch = [abstract(rows, WIDTH)] * tables, [abstract(ids, dtype=np.int32)] * tables
    step = g.train_step(loss, CLIPPED, sparse=True, fused=False)
    program = h100.compiled(
        step, params, jax.eval_shape(CLIPPED.init, params), batch, donate=(0, 1)
    )
    assert 5 * tables < h100.launches(program) <= most


def test_a_table_split_over_eight_devices_is_neither_sent_nor_copied():
    mode = Mode("rows", 8, available=h100.devices(1, 8))
    program = h100.compile_lowered(mode.lowered(CLIPPED, 10**8, WIDTH, 8 * 4096))
    assert 1e6 < bytes_sent(program) < 8e6
    assert program.memory_analysis().temp_size_in_bytes < 5e7
