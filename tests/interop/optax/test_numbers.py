"""The same code, run with ``gradtx`` and with ``optax``."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.catalogue import SHARED_SCHEDULES
from tests.interop.optax.programs import PROGRAMS, program_name
from tests.runs import assert_close, normal, run, run_optax, tree


@pytest.mark.exhaustive("adamw0", "sgd1", "rmsprop0")
@pytest.mark.parametrize("program", PROGRAMS, ids=program_name)
def test_a_dozen_steps_give_optaxs_numbers(program):
    grads = [tree(seed) for seed in range(1, 13)]
    got, _ = run(program(gradtx), tree(0), grads)
    assert_close(got, run_optax(program(optax), tree(0), grads))


@pytest.mark.slow
def test_radams_direction_is_that_of_jitted_optax():
    # Outside jit, optax computes b2**t differently, and is 3e-4 from its own jitted result.
    grads = [tree(seed) for seed in range(1, 13)]
    got, _ = run(gradtx.scale_by_radam(), tree(0), grads)
    assert_close(got, run_optax(optax.scale_by_radam(), tree(0), grads, jit=True))


def test_rprop_leaves_a_minimum_as_optaxs_does_and_without_the_lag_stays(standard_promotion):
    def worst_late_loss(tx):
        def step(carry, _):
            params, state = carry
            updates, state = tx.update(params - target, state, params)
            return (params + updates, state), jnp.sum((params - target) ** 2)

        start, target = normal(0, 200), normal(1, 200)
        return jax.lax.scan(step, (start, tx.init(start)), length=1000)[1][100:].max()

    assert min(worst_late_loss(m.rprop(0.01)) for m in (gradtx, optax)) > 1
    papers = gradtx.chain(gradtx.scale_by_rprop(0.01, lags=False), gradtx.scale(-1))
    assert worst_late_loss(papers) < 1e-9


def test_an_offset_adafactor_waits_where_optax_gives_nan():
    tx = gradtx.adafactor(0.1, decay_offset=5)
    assert_close(
        run(tx, tree(0), [tree(1)])[0], run_optax(optax.adafactor(0.1), tree(0), [tree(1)])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        lambda m: m.adafactor(0.1, 3),
        lambda m: m.adaptive_grad_clip(0.3),
        lambda m: m.centralize(),
        lambda m: m.sm3(0.1),
        lambda m: m.contrib.muon(
            0.02,
            muon_weight_dimension_numbers={
                "a": m.contrib.MuonDimensionNumbers(),
                "b": m.contrib.MuonDimensionNumbers((3, 0), -2),
                "c": None,
            },
        ),
    ],
)
def test_leaves_of_higher_rank_give_optaxs_numbers(program):
    def ranks(seed):
        return {"a": normal(seed, 4, 5, 4), "b": normal(seed, 3, 2, 5, 4), "c": normal(seed, 1, 3)}

    grads = [ranks(seed) for seed in (1, 2, 3)]
    got, _ = run(program(gradtx), ranks(0), grads)
    assert_close(got, run_optax(program(optax), ranks(0), grads))


@pytest.mark.slow
def test_schedule_free_evaluation_weights_are_optaxs(standard_promotion):
    def evaluated(library):
        tx = library.contrib.schedule_free_adamw(0.1, 2)
        params, state = run(tx, tree(0), [tree(seed) for seed in range(1, 6)])
        return library.contrib.schedule_free_eval_params(state, params)

    assert_close(evaluated(gradtx), evaluated(optax))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arguments", [(0.5, 2), (0.5, 1, 0.1, 0.05, 2, 2, 0.3)])
def test_reduce_on_plateau_follows_optax(arguments, standard_promotion):
    def scales(library):
        tx = library.contrib.reduce_on_plateau(*arguments)
        values = jnp.array([5.0, 4, 4, 4.1, 3.9, 4, 4, 4, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 1, 1])
        step = lambda state, value: tx.update(jnp.ones(()), state, value=value)[::-1]  # noqa: E731
        return jax.lax.scan(step, tx.init(jnp.ones(())), values)[1]

    assert_close(scales(gradtx), scales(optax))


@pytest.mark.filterwarnings("ignore:optax.global_norm")
@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.global_norm(tree(0)),
        lambda m: m.incremental_update(tree(0), jax.tree.map(jnp.cos, tree(0)), 0.1),
        lambda m: [
            m.periodic_update(tree(0), jax.tree.map(jnp.cos, tree(0)), n, 3) for n in (5, 6)
        ],
        lambda m: m.skip_not_finite([jnp.array([1, jnp.inf, jnp.nan])], 0, None),
        lambda m: [m.skip_large_updates(tree(0), 0, None, bound) for bound in (1.0, 99.0)],
    ],
)
def test_functions_give_optaxs_results(call, standard_promotion):
    assert_close(call(gradtx), call(optax))


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", SHARED_SCHEDULES, ids=program_name)
def test_schedules_give_optaxs_numbers(program):
    counts = jnp.arange(90)
    with jax.numpy_dtype_promotion("standard"):
        want = jnp.stack([jnp.float32(program(optax)(count)) for count in range(90)])
    assert_close(jax.jit(jax.vmap(program(gradtx)))(counts), want, 1e-6)
    assert_close(program(gradtx)(2**31 - 1), program(gradtx)(2**20), 1e-6)
