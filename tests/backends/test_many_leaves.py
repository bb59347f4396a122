"""Under jit, leaves of one type share a traced rule, and small ones are stacked."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import gradtx as g
from tests.runs import abstract, assert_close, assert_equal, normal, run

SHAPES = [(6, 8), ()] * 9 + [(4,), (0, 2)] * 2


def leaves(seed, shapes=SHAPES):
    return [normal(seed + 9 * n, *shape) for n, shape in enumerate(shapes)]


def update_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return g.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def compiled(tx, params):
    return update_step(tx).lower(params, jax.eval_shape(tx.init, params), params).compile()


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        g.chain(g.adamw(0.1, mask="*1"), g.zero_nans()),
        g.chain(g.scale_by_nadam(), g.scale_by_radam(state_dtype="bfloat16"), g.scale(0.1)),
        g.rowwise_adam(0.1, state_dtype="int8"),
        g.contrib.schedule_free_adamw(0.1),
    ],
    ids=["adamw", "narrow", "rowwise", "shared"],
)
def test_grouped_leaves_get_the_same_updates_and_step_counts_as_ungrouped_ones(tx):
    skipped = [None if n in (1, 4, 18) else x for n, x in enumerate(leaves(1))]
    params, state = run(tx, leaves(0), [skipped], jit=False)
    assert_close(*(run(tx, params, [leaves(2)], state, jit=x) for x in (True, False)), 1e-5)


@pytest.mark.slow
def test_groups_of_unequal_size_under_vmap_and_grad_equal_optax(standard_promotion):
    params, grads = leaves(0, [(3,)] * 17), leaves(1, [(3,)] * 17)

    def slopes(library):
        def after_a_step(size):
            tx = library.adam(0.1, eps=0.5)
            updates, _ = tx.update([size * x for x in grads], tx.init(params))
            return jnp.vdot(jnp.stack(updates), jnp.stack(params))

        return jax.jit(jax.vmap(jax.value_and_grad(after_a_step)))(jnp.array([0.5, 2.0]))

    assert_close(slopes(g), slopes(optax), 2e-5)


class RunningSum(g.Rule):
    def slots(self):
        return {"total": g.Slot()}

    def apply(self, grad, slots, step):
        total = slots["total"] + self.visit(grad)
        return total, {"total": total}


def test_a_rule_that_calls_python_sees_each_leaf_once():
    seen, params = [], leaves(0, [(3,)] * 8)

    class Doubled(RunningSum):
        def visit(self, grad):
            return jax.pure_callback(lambda x: 2 * np.asarray(x), grad, grad)

    class Watched(RunningSum):
        def visit(self, grad):
            jax.debug.callback(lambda x: seen.append(np.array(x)), grad, ordered=True)
            return 2 * grad

    for tx in Doubled(), Watched():
        assert_equal(jax.jit(tx.update)(params, tx.init(params))[0], [2 * x for x in params])
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, params)


@pytest.mark.slow
def test_large_leaves_have_three_kernels_each_and_no_scratch_of_their_size():
    program = compiled(g.adamw(0.1), [abstract(1000, 64)] * 60)
    assert program.as_text().count(" fusion(") < 3.5 * 60
    assert program.memory_analysis().temp_size_in_bytes < 64_000


@pytest.mark.slow
def test_small_leaves_share_their_arithmetic():
    assert compiled(g.adamw(0.1), [abstract(64)] * 64).as_text().count(" sqrt(") <= 4


@pytest.mark.slow
def test_nothing_is_stacked_on_a_mesh_or_an_accelerator():
    tx, params = g.adam(0.1), [abstract(64)] * 16
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put([jnp.ones(64)] * 16, NamedSharding(mesh, P("x")))
    for platform, tree in ("cpu", params), ("cuda", params), ("tpu", params), ("cpu", split):
        traced = update_step(tx).trace(tree, jax.eval_shape(tx.init, tree), tree)
        stacked = "16x64xf32" in traced.lower(lowering_platforms=(platform,)).as_text()
        assert stacked == (platform == "cpu" and tree is params)
