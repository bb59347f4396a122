import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.catalogue import SCHEDULES, TRANSFORMS, from_source, name
from tests.runs import assert_close, run, tree


@pytest.mark.parametrize("tx", TRANSFORMS + SCHEDULES, ids=name)
def test_a_value_survives_repr_pickle_and_copying(tx):
    for twin in (
        from_source(repr(tx)),
        pickle.loads(pickle.dumps(tx)),
        copy.deepcopy(tx),
    ):
        assert twin == tx
        assert hash(twin) == hash(tx)


def test_different_values_differ():
    assert len(set(TRANSFORMS + SCHEDULES)) == len(TRANSFORMS + SCHEDULES)


@pytest.mark.parametrize("value", TRANSFORMS + SCHEDULES, ids=name)
def test_every_number_is_checked(value):
    numbers = [x.name for x in dataclasses.fields(value) if type(getattr(value, x.name)) is float]
    for field in numbers:
        for wrong in float("nan"), "1e-3":
            with pytest.raises((TypeError, ValueError), match=f"{name(value)}: {field} must be"):
                dataclasses.replace(value, **{field: wrong})


def test_a_transform_is_a_frozen_pair():
    tx = g.adam(0.1)
    assert isinstance(tx, g.GradientTransformation)
    assert list(tx) == [tx.init, tx.update] == [tx[0], tx[1]]
    assert dataclasses.replace(tx, b1=0.5) == g.adam(0.1, 0.5) != tx
    for each in tx, g.GradientTransformation(*tx):
        with pytest.raises(dataclasses.FrozenInstanceError):
            each.init = None


def test_arrays_and_lists_become_plain_values():
    typed = g.adamw(jnp.array(0.5), np.float64(0.25), mu_dtype="bfloat16", mask={"w": np.True_})
    plain = g.adamw(0.5, 0.25, mu_dtype=jnp.bfloat16, mask={"w": True})
    assert len({typed, plain}) == 1
    assert type(typed.learning_rate) is type(typed.b1) is float
    assert hash(g.adamw(1, mask=["a", "b"])) == hash(g.adamw(1.0, mask=("a", "b")))


@pytest.mark.slow
def test_traced_hyperparameters_are_accepted():
    def final(lr, b1):
        return run(g.adamw(lr, b1), tree(0), [tree(1), tree(2)])[0]["bias"]

    swept = jax.vmap(final)(jnp.array([0.1, 0.3]), jnp.array([0.9, 0.5]))
    assert_close(swept[1], final(0.3, 0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: g.adam(-0.1), "adam: learning_rate must be finite and at least 0, got -0.1."),
        (lambda: g.sgd(float("nan")), "sgd: learning_rate must be finite and at least 0, got nan."),
        (lambda: g.adam(0.1, b1=1), "adam: b1 must be in [0, 1), got 1.0."),
        (lambda: g.adamw(0.1, b2=1.5), "adamw: b2 must be in [0, 1), got 1.5."),
        (lambda: g.rmsprop(0.1, eps=-1), "rmsprop: eps must be finite and at least 0"),
        (lambda: g.sgd(0.1, 1.5), "sgd: momentum must be in [0, 1], got 1.5."),
        (lambda: g.sgd(0.1, True), "sgd: momentum must be a number or a schedule, got True."),
        (lambda: g.clip(-1), "clip: max_delta must be at least 0"),
        (lambda: g.clip_by_global_norm(-1), "max_norm must be at least 0"),
        (lambda: g.scale(float("inf")), "scale: step_size must be finite"),
        (
            lambda: g.adam("1e-3"),
            "must be a number or a schedule, got '1e-3'. Write it without the quotes.",
        ),
        (lambda: g.adam(None), "learning_rate must be a number or a schedule, got None."),
        (lambda: g.adam(g.inverse_time_schedule), "Call it to get a schedule."),
        (lambda: g.adam(0.1, b1=lambda step: 0.9), "b1 must be a number"),
        (lambda: g.adam(0.1, np.ones(2)), "got an array of shape (2,)"),
        (lambda: g.adam(0.1, nesterov="no"), "nesterov must be True or False"),
        (lambda: g.adam(0.1, mu_dtype="int8"), "mu_dtype must be a float dtype"),
        (lambda: g.adamw(0.1, mask={"w": 1.0}), "adamw: mask must be a glob"),
        (lambda: g.inverse_time_schedule(0.1, -1), "decay_rate must be finite and at least 0"),
        (
            lambda: g.adam(g.linear_schedule(0.1, -0.1, 9)),
            "at every step of its schedule, must be finite",
        ),
        (
            lambda: g.adam(0.1, state_dtype="int4"),
            "state_dtype must be a float dtype of 16 bits or more",
        ),
        (lambda: g.rprop(g.constant_schedule(0.1)), "rprop: learning_rate must be a number"),
        (lambda: g.scale_by_lion(mode="soft"), "mode must be one of ['hard', 'smooth', 'refined']"),
        (lambda: g.adafactor(min_dim_size_to_factor=1.5), "must be a whole number"),
        (
            lambda: g.join_schedules([g.constant_schedule(1)] * 3, [5]),
            "one boundary between each two",
        ),
        (lambda: g.join_schedules([g.constant_schedule(1)] * 3, [5, 2]), "boundaries must rise"),
        (lambda: g.warmup_cosine_decay_schedule(0, 1, 10, 10), "decay_steps includes the warm-up"),
        (lambda: g.cosine_decay_schedule(1, 0), "decay_steps must be finite and above 0"),
        (lambda: g.named_chain(("a", g.identity()), ("a", g.identity())), "'a' is used twice"),
        (lambda: g.contrib.muon(0.1, ns_coeffs="fast"), "one of ['standard', 'dion']"),
        (lambda: g.contrib.prodigy(betas=(0.9, 1.5)), "betas must be in [0, 1)"),
        (lambda: g.inject_hyperparams(g.adam)(-1.0), "learning_rate must be finite and at least 0"),
        (
            lambda: g.inject_hyperparams(g.adam, (), "bfloat16")(0.1),
            "got 1.0. That is after rounding",
        ),
        (lambda: g.inject_hyperparams(g.adam, "lr"), "static_args names ['lr']"),
        (
            lambda: g.chain(g.clip(1), g.dynamic_loss_scale(g.sgd(1))),
            "Wrap the whole optimizer in it",
        ),
        (lambda: g.chain(g.adam), "chain: argument 1 must be a transformation"),
        (lambda: g.chain([g.identity()]), "chain(*transforms)"),
        (lambda: g.adam(lr=0.1), "argument 'lr'. Its arguments are learning_rate, b1, b2, eps,"),
        (lambda: g.adam(0.1, weight_decay=0.1), "use adamw, or chain it with add_decayed_weights"),
        (lambda: g.densify(eps=0.1), "It takes no arguments."),
        (lambda: g.GradientTransformation(1, 2), "takes two functions"),
    ],
)
def test_a_bad_argument_is_an_error_at_construction(call, message):
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    assert message in str(caught.value)
