import jax.numpy as jnp
import pytest

import gradtx as g

PARAMS = {"dense": {"kernel": jnp.ones((3, 1))}, "bias": jnp.ones(2)}


def with_kernel(kernel):
    return {**PARAMS, "dense": {"kernel": kernel}}


def consumers():
    adam, sgd, multi = g.adam(0.1), g.sgd(0.1), g.MultiSteps(g.sgd(0.1), 2)
    return {
        "update": lambda grads: sgd.update(grads, sgd.init(PARAMS), PARAMS),
        "update without params": lambda grads: adam.update(grads, adam.init(PARAMS)),
        "apply_updates": lambda grads: g.apply_updates(PARAMS, grads),
        "MultiSteps": lambda grads: multi.update(grads, multi.init(PARAMS), PARAMS),
    }


@pytest.mark.parametrize("consumer", consumers())
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (with_kernel(jnp.ones(3)), r"'dense/kernel' has shape \(3,\), but .* has shape \(3, 1\)"),
        (with_kernel(g.SparseRows([0], [[1.0]], 4)), "'dense/kernel' is SparseRows .* num_rows"),
        (with_kernel(g.SparseRows([0], [1.0], 3)), r"'dense/kernel' is SparseRows .* shape \(3,\)"),
        (with_kernel(jnp.ones((3, 1), complex)), "'dense/kernel' is complex"),
        (with_kernel("oops"), "'dense/kernel' must be an array"),
        ({"dense": PARAMS["dense"]}, "Missing: 'bias'"),
        ({**PARAMS, "extra": 1.0}, "Not expected: 'extra'"),
    ],
)
def test_gradients_that_do_not_fit_are_an_error_that_names_the_leaf(consumer, grads, message):
    with pytest.raises((TypeError, ValueError), match=message):
        consumers()[consumer](grads)


@pytest.mark.parametrize("tx", [g.adam(0.1), g.identity(), g.MultiSteps(g.sgd(0.1), 2)], ids=repr)
def test_swapped_arguments_are_an_error_that_says_so(tx):
    state = tx.init(PARAMS)
    with pytest.raises(TypeError, match="the gradients and the state are swapped"):
        tx.update(state, PARAMS)
    with pytest.raises(TypeError, match="the parameters and the state are swapped"):
        tx.update(PARAMS, PARAMS, state)
    with pytest.raises(TypeError, match="the parameters and the state are swapped"):
        g.flush(tx, state, PARAMS)


@pytest.mark.parametrize(
    "other",
    [
        g.adamw(0.1),
        g.rmsprop(0.1),
        g.sgd(0.1),
        g.adam(0.1, catch_up=True),
        g.MultiSteps(g.adam(0.1), 2),
    ],
    ids=repr,
)
def test_the_state_of_another_optimizer_is_an_error_that_says_so(other):
    for tx, source in (g.adam(0.1), other), (other, g.adam(0.1)):
        with pytest.raises(ValueError, match="state of another optimizer"):
            tx.update(PARAMS, source.init(PARAMS), PARAMS)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda tx: tx.update(PARAMS, tx.init(PARAMS)),
            r"needs the parameters.*update\(grads, state, params\)",
        ),
        (lambda tx: tx.update(1.0, tx.init(1), 1.0), "state was made for"),
        (lambda tx: g.apply_updates(g.SparseRows([0], [1.0], 1), jnp.ones(1)), "swapped"),
        (lambda tx: g.adamw(0.1, mask="kernal").init(PARAMS), "'kernal' matches nothing"),
        (lambda tx: g.adamw(0.1, mask={"bias": True}).init(PARAMS), "no entry for 'dense/kernel'"),
        (
            lambda tx: g.adamw(0.1, mask={"bias": True, "dense": True, "x": True}).init(PARAMS),
            "'x'",
        ),
        (lambda tx: (sgd := g.sgd(lambda _: jnp.ones(2))).update(1.0, sgd.init(1.0)), "one number"),
    ],
)
def test_other_mistakes_are_errors_that_say_what_is_wrong(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(g.adamw(0.1))
