import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g


@pytest.mark.parametrize(
    "make",
    [
        lambda: g.warmup_constant_schedule(0, 0.5, 0),
        lambda: g.warmup_cosine_decay_schedule(0, 0.5, 0, 9),
        lambda: g.warmup_exponential_decay_schedule(0, 0.5, 0, 9, 0.5),
        lambda: g.warmup_stable_decay_schedule(0, 0.5, 0, 0, 9),
        lambda: g.sgdr_schedule(
            [{"init_value": 0, "peak_value": 0.5, "warmup_steps": 0, "decay_steps": 9}]
        ),
        lambda: g.cosine_onecycle_schedule(9, 0.5, 0),
    ],
)
def test_with_no_warm_up_a_schedule_starts_at_its_peak(make):
    with jax.debug_nans(True):
        assert make()(0) == 0.5


def test_schedule_free_training_with_no_warm_up_moves():
    tx = g.contrib.schedule_free_adamw(0.5, warmup_steps=0)
    assert tx.update(1.0, tx.init(0.0), 0.0)[0] == pytest.approx(-0.5)


@pytest.mark.parametrize(("kind", "middle"), [("linear", 0.875), ("cosine", 0.75 + 2**-2.5)])
def test_warm_up_stable_decay_has_its_three_phases_and_holds_the_end(kind, middle):
    schedule = g.warmup_stable_decay_schedule(0.0, 1.0, 2, 3, 4, 0.5, decay_type=kind)
    got = schedule(jnp.array([0, 1, 2, 5, 6, 9, 10**9]))
    np.testing.assert_allclose(got, [0, 0.5, 1, 1, middle, 0.5, 0.5], rtol=1e-6)


def test_a_staircase_steps_exactly_at_its_period_under_jit():
    schedule = g.inverse_time_schedule(1.0, 1.0, transition_steps=41, staircase=True)
    assert jax.jit(schedule)(jnp.array([40, 41, 81])).tolist() == [1, 0.5, 0.5]


@pytest.mark.slow
def test_a_schedule_differentiates_by_its_arguments():
    assert jax.grad(lambda peak: g.warmup_cosine_decay_schedule(0, peak, 4, 9)(1))(1.0) == 0.25
