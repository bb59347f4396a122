"""The same code, run with ``gradtx`` and with ``optax``."""

import inspect

import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.runs import assert_close, run, run_optax, tree


def falling(count):
    return 0.1 / (1 + jnp.asarray(count, float))


def matrices(params):
    return {name: x.ndim > 1 for name, x in params.items()}


PROGRAMS = """
identity()
scale(-0.3)
scale_by_learning_rate()
scale_by_learning_rate(falling, flip_sign=False)
scale_by_schedule(falling)
trace(0.8, True)
ema(0.9)
ema(0.7, False)
clip(0.5)
clip_by_global_norm(1.0)
clip_by_global_norm(100.0)
add_decayed_weights(falling, {"table": False, "bias": True})
scale_by_rms()
scale_by_stddev(0.8, 1e-3, 0.5, False, False)
scale_by_adam(0.8, 0.9, 1e-3, 1e-2)
scale_by_rss(0.0, 1e-3)
sgd(0.1)
sgd(falling, 0.9)
sgd(0.1, 0.5, True)
rmsprop(0.01)
rmsprop(falling, 0.8, 1e-2, 1.0, False, False, 0.9, True, True)
rmsprop(falling, eps=1e-2, centered=True, momentum=0.5, bias_correction=True)
adam(0.01)
adam(falling, 0.5, 0.9, 1e-2, 1e-3, nesterov=True)
adam(0.1, 0.0, 0.0)
adamw(0.1)
adamw(falling, weight_decay=0.3, mask=matrices, nesterov=True)
adagrad(0.1)
adagrad(falling, 0.0, 1e-2)
chain(clip_by_global_norm(1.0), adamw(0.1), ema(0.9), scale(2.0), scale(0.25))
partition({"a": adam(0.1), "b": sgd(falling, 0.9)}, {"table": "a", "bias": "b"})
partition({True: chain(clip_by_global_norm(1.0), sgd(0.1)), False: adam(0.1)}, matrices)
MultiSteps(adamw(falling), 3)
MultiSteps(sgd(0.1, 0.9), lambda step: step + 1, use_grad_mean=False)
MultiSteps(adam(0.1), 2, should_skip_update_fn=lambda g, *_: (g["bias"][0] > 0.5, g["bias"]))
""".strip().splitlines()


def build(program, library):
    return eval(program, {**vars(library), "falling": falling, "matrices": matrices})


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_dozen_steps_give_optaxs_numbers(program):
    grads = [tree(seed) for seed in range(1, 13)]
    got, _ = run(build(program, gradtx), tree(0), grads)
    assert_close(got, run_optax(build(program, optax), tree(0), grads))


NOT_BY_SIGNATURE = {"MultiStepsState"}


@pytest.mark.parametrize("name", sorted(set(gradtx.__all__) & set(dir(optax)) - NOT_BY_SIGNATURE))
def test_a_shared_name_takes_optaxs_arguments_and_only_adds_keywords(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (gradtx, optax))
    assert list(ours)[: len(theirs)] == list(theirs)
    for key, parameter in ours.items():
        if key not in theirs:
            assert parameter.kind is parameter.KEYWORD_ONLY
        elif (name, key) != ("MultiSteps", "accumulator_dtype"):  # None there means float32 too.
            assert (parameter.kind, parameter.default) == (theirs[key].kind, theirs[key].default)
