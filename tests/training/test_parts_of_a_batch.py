"""Microbatches and devices give the whole batch's step, or an error that names the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import gradtx as g
from tests.runs import assert_close, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

TX, TABLE = g.sgd(1.0), normal(0, 16, 2)
IDS = jnp.asarray(np.random.default_rng(0).integers(16, size=(8, 5)))
REAL = jnp.asarray(np.arange(5) < np.array([[5], [1], [0], [0], [2], [4], [3], [5]]))


def errors(table, ids):
    return jnp.sum((table[ids] - 1) ** 2, -1)


def plain_mean(table, ids, real):
    return jnp.mean(errors(table, ids) * real)


def token_mean(table, ids, real):
    return jnp.sum(errors(table, ids) * real) / real.sum() + 0.1 * jnp.mean(table[:2] ** 2)


def tokens(ids, real):
    return real.sum()


def whole(loss, real=REAL):
    value, grads = jax.value_and_grad(loss)(TABLE, IDS, real)
    return TABLE - grads, value


def mapped(fn, in_specs, out_specs=None, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), "d")
    specs = {"in_specs": in_specs, "out_specs": out_specs or P()}
    return jax.jit(jax.shard_map(fn, mesh=mesh, **specs, **options))


def stepper(loss, **options):
    return lambda w, *batch: g.train_step(loss, TX, **options)(w, TX.init(w), *batch)[::2]


def in_microbatches(loss, real=REAL, **options):
    return stepper(loss, microbatches=4, **options)(jnp.copy(TABLE), IDS, real)


def under_shard_map(loss, check_vma=True, **options):
    step = stepper(loss, axis_name="d", **options)
    return mapped(step, (P(), P("d"), P("d")), check_vma=check_vma)(TABLE, IDS, REAL)


def under_pmap(loss, **options):
    step = jax.pmap(stepper(loss, axis_name="d", **options), "d", in_axes=(None, 0, 0))
    got = step(TABLE, IDS.reshape(4, 2, 5), REAL.reshape(4, 2, 5))
    return jax.tree.map(lambda x: np.asarray(x)[0], got)


def through_train_state(loss, **options):
    state = g.TrainState.create(params=TABLE, tx=TX)
    state, value = state.minimize(loss, IDS, real=REAL, microbatches=4, **options)
    return state.params, value


DEVICES = {
    "shard_map": under_shard_map,
    "unchecked": lambda loss, **options: under_shard_map(loss, False, **options),
    "pmap": under_pmap,
}
SPLITS = {
    "microbatches": in_microbatches,
    "minimize": through_train_state,
    "both": lambda loss, **options: under_shard_map(loss, microbatches=2, sparse=True, **options),
    **DEVICES,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SPLITS)
def test_a_mean_over_real_tokens_is_an_error_until_a_weight_makes_it_the_whole_batchs(name):
    with pytest.raises(ValueError, match=r"divides by a number(.|\n)*real\.sum(.|\n)*weight="):
        SPLITS[name](token_mean)
    assert_close(SPLITS[name](token_mean, weight=tokens), whole(token_mean))


def in_a_loop(table, ids, real):
    def add(sums, x):
        return (sums[0] + jnp.sum(errors(table, x[0]) * x[1]), sums[1] + x[1].sum()), None

    (total, count), _ = lax.scan(add, (0.0, 0), (ids, real))
    return total / jnp.maximum(count, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "loss",
    [
        lambda t, ids, real: jnp.mean(errors(t, ids), where=real),
        lambda t, ids, real: jnp.average(errors(t, ids), weights=real),
        lambda t, ids, real: jnp.sum(errors(t, ids) * (real / (real.sum(1).sum() + 1e-9))),
        lambda t, ids, real: jnp.sum(errors(t, ids) * real) * jnp.reciprocal(1.0 * real.sum()),
        lambda *x: lax.cond(x[2].sum() > 0, token_mean, lambda *_: 0.0, *x),
        lambda t, ids, real: jnp.nanmean(jnp.where(real, errors(t, ids), jnp.nan)),
        jax.checkpoint(token_mean),
        in_a_loop,
    ],
)
def test_other_spellings_of_that_mean_are_seen_too(loss):
    with pytest.raises(ValueError, match="divides by a number that comes from its batch"):
        in_microbatches(loss)
    assert_close(in_microbatches(loss, weight=tokens, sparse=True), whole(loss))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "loss",
    [
        lambda t, ids, real: jnp.mean(jnp.sum(errors(t, ids) * real, 1) / (real.sum(1) + 1)),
        lambda t, ids, real: plain_mean(t / jnp.linalg.norm(t), ids, real),
        lambda t, ids, real: optax.softmax_cross_entropy(errors(t, ids), real * 1.0).mean(),
    ],
)
def test_a_divisor_of_each_example_or_of_the_model_needs_no_weight(loss):
    assert_close(in_microbatches(loss), whole(loss))


def test_a_count_that_divides_only_aux_or_is_given_for_the_whole_batch_needs_no_weight():
    def loss(table, ids, real, count):
        return plain_mean(table, ids, real) / count, 1 / real.sum()

    got, _ = stepper(loss, microbatches=2, has_aux=True)(jnp.copy(TABLE), IDS, REAL, jnp.ones(()))
    assert_close(got, whole(plain_mean)[0])


def test_a_weight_that_is_written_inside_the_loop_compiles_the_step_once():
    def loss(*arguments):
        traces.append(None)
        return token_mean(*arguments)

    state, traces, counts = g.TrainState.create(params=TABLE, tx=TX), [], []
    for _ in range(3):
        state, _ = state.minimize(loss, IDS, REAL, microbatches=2, weight=lambda _, x: x.sum())
        counts.append(len(traces))
    assert counts[0] == counts[-1]


def test_a_batch_of_padding_alone_takes_no_step():
    got = in_microbatches(token_mean, jnp.zeros_like(REAL), weight=tokens)
    assert_close(got, (TABLE, jnp.zeros(())), 0)


@pytest.mark.parametrize(
    ("weight", "message"),
    [(REAL, "must be a function of the batch"), (lambda ids, real: real, "must return one number")],
)
def test_a_weight_that_is_no_function_to_a_number_is_an_error(weight, message):
    with pytest.raises(TypeError, match=message):
        in_microbatches(token_mean, weight=weight)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", DEVICES)
def test_a_loss_that_takes_the_mean_over_the_devices_itself_gives_the_same_step(name, sparse):
    def ends_in_pmean(*arguments):
        return lax.pmean(plain_mean(*arguments), "d")

    def over_all_tokens(table, ids, real):
        return lax.psum(jnp.sum(errors(table, ids) * real), "d") / lax.psum(real.sum(), "d")

    assert_close(DEVICES[name](ends_in_pmean, sparse=sparse), whole(plain_mean))
    want = whole(lambda t, ids, real: jnp.mean(errors(t, ids), where=real))
    assert_close(DEVICES[name](over_all_tokens, sparse=sparse), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DEVICES)
def test_a_collective_that_would_undo_or_repeat_the_weighing_is_an_error(name):
    def over(collective):
        return lambda t, ids, real: jnp.sum(errors(t, ids) * real) / collective(real.sum(), "d")

    for options in {}, {"weight": tokens}:
        with pytest.raises(ValueError, match="Leave out the pmean or psum, and pass weight="):
            DEVICES[name](lambda *x: lax.pmean(token_mean(*x), "d"), **options)
    for collective, options in (lax.psum, {}), (lax.pmean, {"weight": tokens}):
        with pytest.raises(ValueError, match="Divide by the part's own, and pass weight="):
            DEVICES[name](over(collective), **options)
    want = whole(lambda t, ids, real: jnp.mean(errors(t, ids), where=real))
    assert_close(DEVICES[name](over(lax.pmean)), want)


def test_terms_with_different_divisors_are_an_error_whose_advice_works():
    def two_terms(table, ids, real):
        return token_mean(table, ids, real) + 0.5 * jnp.mean(table[ids])

    def advised(table, ids, scaled):
        return (
            plain_mean(table, ids, scaled) + 0.1 * jnp.mean(table[:2] ** 2) + table[ids].mean() / 2
        )

    with pytest.raises(ValueError, match=r"one weight cannot suit both(.|\n)*by its mean"):
        in_microbatches(two_terms, weight=tokens)
    assert_close(in_microbatches(advised, REAL / REAL.mean()), whole(two_terms))


def test_a_constant_weight_gives_the_mean_of_the_parts():
    def of_parts(table, ids, real):
        parts = zip(ids.reshape(4, 2, 5), real.reshape(4, 2, 5), strict=True)
        return sum(token_mean(table, *x) for x in parts) / 4

    real = REAL.at[:, 0].set(True)
    assert_close(in_microbatches(token_mean, real, weight=lambda *_: 1), whole(of_parts, real))


@pytest.mark.slow
def test_a_mean_over_devices_whose_gradients_nothing_averages_is_an_error():
    step = jax.pmap(stepper(lambda *x: lax.pmean(plain_mean(*x), "d")), "d", in_axes=(None, 0, 0))
    with pytest.raises(ValueError, match=r"only its own gradient(.|\n)*Pass axis_name='d'"):
        step(TABLE, IDS.reshape(4, 2, 5), REAL.reshape(4, 2, 5))


@pytest.mark.slow
def test_axis_name_with_a_split_parameter_is_an_error_whose_advice_works():
    def loss(shard, ids, real):
        return lax.pmean(plain_mean(lax.all_gather(shard, "d", tiled=True), ids, real), "d")

    def step(**options):
        return mapped(stepper(loss, **options), P("d"), (P("d"), P()))(TABLE, IDS, REAL)

    with pytest.raises(ValueError, match=r"split the root leaf over(.|\n)*leave out axis_name"):
        step(axis_name="d")
    assert_close(step(), whole(plain_mean))


def test_a_loss_of_each_device_that_nothing_averages_is_an_error():
    step = mapped(lambda *x: stepper(plain_mean)(*x)[0], (P(), P("d"), P("d")))
    with pytest.raises(ValueError, match=r"would add up their gradients(.|\n)*Pass axis_name='d'"):
        step(TABLE, IDS, REAL)


@pytest.mark.exhaustive
@pytest.mark.parametrize("grad", [jax.grad, g.grad])
def test_all_reduce_of_a_gradient_that_is_already_summed_is_an_error_whose_advice_works(grad):
    def step(gradient):
        update = mapped(lambda *x: g.apply_updates(x[0], -gradient(*x)), (P(), P("d"), P("d")))
        return update(TABLE, IDS, REAL)

    with pytest.raises(ValueError, match=r"already the same on each(.|\n)*Leave all_reduce out"):
        step(lambda *x: g.all_reduce(grad(plain_mean)(*x), "d"))
    assert_close(step(grad(lambda *x: lax.pmean(plain_mean(*x), "d"))), whole(plain_mean)[0])
