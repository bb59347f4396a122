"""A wrapper that declares nothing about sparse gradients, as a contributor's first one would."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_transform
from gradtx.rule.fields import checked
from gradtx.testing import CHECKS, check_contract
from tests.runs import assert_close, normal, run, run_optax

ROWS = 2000


class clip_afterward(Wrapper):
    inner: object = checked(as_transform)

    def update_stage(self, flow, state):
        state = self.pipeline.update(flow, state)
        flow.resolve()
        for leaf in flow:
            leaf.values = jnp.clip(leaf.values, -0.01, 0.01)
        return state


@pytest.mark.parametrize("how", ["TrainState", "catch_up"])
def test_it_gives_the_dense_result_where_rows_would_otherwise_catch_up_behind_its_back(how):
    table, rng = normal(0, ROWS, 4), np.random.default_rng(0)
    grads = [g.SparseRows(rng.integers(0, 9, 2), normal(n, 2, 4), ROWS) for n in range(5)]
    want = run_optax(optax.chain(optax.adam(0.1), optax.clip(0.01)), table, grads)
    if how == "TrainState":
        state = g.TrainState.create(params=table, tx=clip_afterward(g.adam(0.1)))
        for each in grads:
            state = state.apply_gradients(grads=each)
        got = state.params
    else:
        tx = clip_afterward(g.adam(0.1, catch_up=True))
        got, _ = g.flush(tx, *run(tx, table, grads))
    assert_close(got, want)


def test_an_error_inside_the_contract_names_its_check():
    with pytest.raises(ValueError, match="This was in the check odd_leaves"):
        check_contract(clip_afterward(g.sgd(0.1)), skip=set(CHECKS) - {"odd_leaves"})
