"""``gradtx.optax`` returns optax's 16-bit dtypes, and small steps still count."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradtx import optax as ours
from tests.runs import normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
ONES = jnp.ones(4096, jnp.bfloat16)


def scanned(tx, params, grads, steps, apply=eqx.apply_updates, state=None):
    def step(carry, _):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (apply(carry[0], updates), state), None

    state = tx.init(params) if state is None else state
    return jax.lax.scan(step, (params, state), length=steps)[0]


def mean(x):
    return float(np.float32(x).mean())


@pytest.mark.exhaustive("Equinox-sgd", "optax-adam")
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(lambda m: m.sgd(1e-4), id="sgd"),
        pytest.param(lambda m: m.adam(1e-4), id="adam"),
        pytest.param(lambda m: m.chain(m.scale_by_adam(), m.scale(-1e-4)), id="stages"),
        pytest.param(lambda m: m.MultiSteps(m.lion(2e-4), 2), id="accumulated"),
        pytest.param(lambda m: optax.apply_if_finite(m.sgd(1e-4), 1), id="in optax's wrapper"),
        pytest.param(lambda m: m.chain(m.clip(1.0), m.contrib.adopt(1e-4)), id="optax's own"),
    ],
)
@pytest.mark.parametrize(
    "apply",
    [eqx.apply_updates, optax.apply_updates, ours.apply_updates],
    ids=["Equinox", "optax", "ours"],
)
def test_a_bfloat16_model_stays_so_and_moves_as_a_float32_one(program, apply):
    got, _ = scanned(program(ours), ONES, ONES, 1000, apply)
    want, _ = scanned(program(optax), *[jnp.ones(1)] * 2, 1000)
    assert got.dtype == jnp.bfloat16
    assert want[0] < 0.95
    assert mean(got) == pytest.approx(mean(want), abs=0.003)


@pytest.mark.parametrize(
    ("weights", "grads"),
    [
        ("bfloat16", "bfloat16"),
        ("float16", "float16"),
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
    ],
)
def test_updates_have_optaxs_dtype(weights, grads):
    def dtype(m, params):
        tx = m.adam(0.1, eps=1e-3)
        return tx.update(jnp.ones(2, grads), tx.init(w), params)[0].dtype

    w = jnp.ones(2, weights)
    assert dtype(ours, w) == dtype(optax, w)
    assert dtype(ours, None) == grads


def test_a_stage_that_applies_no_rate_is_not_rounded_to_the_weights():
    grads = normal(0, 4096).astype(jnp.bfloat16) / 4096
    tx = ours.clip(1.0)
    assert (tx.update(grads, tx.init(ONES), ONES)[0] == grads).all()


def grafted(inner):
    def graft(g, s, p=None):
        step, s = inner.update(g, s, p)
        return -g * (jnp.linalg.norm(step) / jnp.linalg.norm(g)), s

    return optax.GradientTransformation(inner.init, graft)


@pytest.mark.parametrize(
    "around",
    [
        grafted,
        lambda tx: ours.chain(grafted(tx)),
        lambda tx: optax.chain(tx, optax.scale_by_trust_ratio(), optax.scale(0.01)),
    ],
    ids=["a stage of your own", "in a chain", "optax's chain"],
)
def test_nor_is_an_update_that_another_transformation_goes_on_with(around):
    def update(m):
        tx = around(m.sgd(1e-4))
        return np.float32(tx.update(ONES, tx.init(ONES), ONES)[0])

    np.testing.assert_allclose(update(ours), update(optax), rtol=0.01)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)], ids=["weights first", "weights last"])
def test_a_training_step_with_three_arguments_is_not_taken_for_one(order):
    tx = ours.sgd(1e-3)

    def step(a, b, c):
        w, state, batch = ((a, b, c)[n] for n in order)
        return w + tx.update(batch * ONES, state, w)[0]

    arguments = ONES, tx.init(ONES), jnp.ones((), jnp.bfloat16)
    assert mean(jax.jit(step)(*(arguments[n] for n in order))) == pytest.approx(0.999, abs=1e-4)


def test_moments_are_float32_unless_asked():
    state = ours.adam(0.1, mu_dtype=jnp.bfloat16).init(ONES)[0]
    assert (state.mu.dtype, state.nu.dtype) == (jnp.bfloat16, jnp.float32)


def test_a_bfloat16_checkpoint_keeps_its_dtypes_and_its_moments_go_on_moving():
    old = optax.adam(0.1).init(ONES)
    _, (state, _) = scanned(ours.adam(0.0), ONES, ONES, 3000, state=old)
    assert state.nu.dtype == jnp.bfloat16
    assert mean(state.nu) == pytest.approx(1 - 0.999**3000, abs=0.005)
    assert mean(scanned(optax.adam(0.0), ONES, ONES, 3000)[1][0].nu) != pytest.approx(
        0.95, abs=0.02
    )


def test_a_narrow_momentum_with_no_count_beside_it_does_not_stall():
    tx, ones = ours.trace(0.999, accumulator_dtype=jnp.bfloat16), jnp.ones(4096)
    _, state = scanned(tx, ones, ones, 2000)
    assert state.trace.dtype == jnp.bfloat16
    assert mean(state.trace) == pytest.approx(1000 * (1 - 0.999**2000), rel=0.01)


def test_squares_from_a_float16_checkpoint_are_widened():
    w = jnp.ones(2, jnp.float16)
    _, state = ours.adam(0.1).update(w / 1000, optax.adam(0.1, eps=1e-3).init(w), w)
    assert mean(state[0].nu) == pytest.approx(1e-9, rel=0.01)


def test_a_target_network_keeps_its_dtype_and_follows():
    def step(target, _):
        return ours.incremental_update({"w": 2 * ONES, "n": 3}, target, 0.001), None

    target, _ = jax.lax.scan(step, {"w": ONES, "n": 3}, length=1000)
    assert mean(target["w"]) == pytest.approx(2 - 0.999**1000, abs=0.005)
