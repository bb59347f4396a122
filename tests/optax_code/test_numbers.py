"""The same code, run with ``gradtx`` and with ``optax``."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.catalogue import SCHEDULES, name
from tests.runs import assert_close, normal, run, run_optax, tree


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
adabelief(0.05)
adabelief(falling, 0.8, 0.9, 1e-3, 1e-2, 0.1, matrices, nesterov=True)
adadelta()
adadelta(falling, 0.8, 1e-2, 0.1, matrices)
adafactor(0.05)
adafactor(None, 2)
adafactor(falling, 4, 0.5, 0, False, None, 0.9, jnp.float32, 0.01, 1e-2, True, matrices)
adafactor(0.1, 2, clipping_threshold=0.5, factored=False)
scale_by_factored_rms(True, 0.7, 0, 2, 1e-3, lambda step, rate: rate * step / (step + 1.0))
adamax(0.05)
adamaxw(falling, 0.8, 0.9, 1e-2, 0.1, matrices)
adamaxw(0.05)
adan(0.05)
adan(falling, 0.8, 0.7, 0.9, 1e-2, 1e-3, 0.1, matrices)
amsgrad(0.05)
amsgrad(falling, 0.8, 0.5, 1e-2, 1e-3, None, False, False)
amsgrad(0.1, 0.8, 0.5, bias_correction_mu=False)
lamb(0.05)
lamb(falling, 0.8, 0.9, 1e-2, 1e-3, 0.1, matrices)
lars(1.0)
lars(falling, 0.1, matrices, 0.5, 1e-2, {"table": False, "bias": True}, 0.5, True)
lion(0.05)
lion(falling, 0.5, 0.8, None, 0.1, matrices)
scale_by_lion(mode="smooth", smooth_beta=3.0)
scale_by_lion(0.1, mode="refined")
nadam(0.05)
nadamw(falling, 0.8, weight_decay=0.1)
novograd(0.05)
novograd(falling, 0.5, 0.9, 1e-2, 1e-3, 0.1)
radam(0.01)
radam(falling, 0.8, 0.9, 1e-2, 1e-3, 4.5, nesterov=True)
rprop(0.05)
rprop(0.1, 0.3, 1.5, 0.02, 0.2)
sign_sgd(falling)
yogi(0.05)
scale_by_yogi(0.8, 0.9, 1e-2, 1e-3, 0.5)
clip_by_block_rms(0.9)
adaptive_grad_clip(0.5)
adaptive_grad_clip(0.7, 2.0, -1)
scale_by_trust_ratio()
scale_by_trust_ratio(3.0, 0.1, 0.5)
scale_by_param_block_rms(0.9)
add_noise(0.1, 0.55, 7)
add_noise(0.3, 0.0, jax.random.key(1))
centralize()
zero_nans()
set_to_zero()
stateless(lambda updates, params: jax.tree.map(lambda u, p: u - p / 2, updates, params))
multi_transform({"a": lion(0.1), "b": set_to_zero()}, {"table": "a", "bias": "b"})
masked(adam(0.1), matrices)
chain(freeze({"table": False, "bias": True}), adamw(0.1, weight_decay=0.5))
selective_transform(chain(clip_by_global_norm(1.0), sgd(0.1)), freeze_mask=matrices(START))
named_chain(("clip", clip(0.5)), ("adam", adam(falling)))
apply_if_finite(adam(falling), 2)
inject_hyperparams(adamw)(falling, b1=linear_schedule(0.9, 0.5, 8), weight_decay=0.1)
inject_hyperparams(lambda rate, bound: chain(clip(bound), sgd(rate)))(falling, 1)
contrib.muon(0.02)
contrib.muon(falling, "dion", 5, 0.8, 1e-3, 0.1, True, nesterov=False, consistent_rms=0.2)
contrib.muon(0.01, adaptive=True, adam_learning_rate=0.1, adam_b1=0.5, adam_weight_decay=0.1)
contrib.muon(0.02, preconditioning="spectral", ns_steps=3)
contrib.muon(0.02, preconditioning="aol")
contrib.muon(0.02, preconditioning="schatten")
contrib.schedule_free_adamw()
contrib.schedule_free_adamw(0.1, 4, 0.8, 0.9, 1e-2, 0.1, 1.0)
contrib.schedule_free_adamw(falling)
contrib.prodigy()
contrib.prodigy(falling, (0.8, 0.9), 0.7, 1e-2, 0.1, 30.0, 0.1, True, matrices)
contrib.prodigy(1.0, (0.1, 0.5), estim_lr0=0.05, estim_lr_coef=9.0)
contrib.ademamix(0.05)
contrib.ademamix(falling, 0.8, 0.9, linear_schedule(0.9, 0.99, 5), falling, 1e-2, 1e-3, None, 0.1)
contrib.schedule_free(rmsprop(falling), falling, 0.8, 1.0)
contrib.schedule_free_sgd(0.1, 3, weight_decay=0.1)
contrib.sam(adam(falling), chain(contrib.normalize(), sgd(0.1)))
contrib.sam(adamw(0.1, weight_decay=0.5), adam(0.05), 3)
contrib.sam(sgd(0.1), sgd(falling, 0.9), 3, False)
sm3(0.1)
scale_by_sm3(0.5, 0.9, 1e-2)
fromage(0.1)
fromage(falling, 3.0)
noisy_sgd(falling, 0.1, key=7)
signum(0.1, 0.5)
scale_by_lbfgs(3, False)
keep_params_nonnegative()
normalize_by_update_norm(-2.0, 0.1)
scale_by_param_block_norm(3.0)
stateless_with_tree_map(lambda update, param: update - param / 2)
conditionally_mask(adam(falling), lambda step: step % 3 > 0)
conditionally_transform(adam(falling), lambda step: step % 3 > 0)
adamw(jnp.array([0.1, 0.2, 0.0, 0.3]), weight_decay=jnp.array([0.0, 1.0, 2.0, 0.5]))
chain(scale_by_adam(), scale(-0.1), add_decayed_weights(-0.01))
""".strip().splitlines()


def build(program, library):
    return eval(program, {**vars(library), **globals(), "START": tree(0)})


@pytest.mark.exhaustive("adamw(0.1)", "sgd(falling, 0.9)", "rmsprop(0.01)")
@pytest.mark.filterwarnings("ignore:masked leaves out")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_dozen_steps_give_optaxs_numbers(program):
    grads = [tree(seed) for seed in range(1, 13)]
    got, _ = run(build(program, gradtx), tree(0), grads)
    assert_close(got, run_optax(build(program, optax), tree(0), grads))


@pytest.mark.slow
def test_radams_direction_is_that_of_jitted_optax():
    # Outside jit optax takes b2**t another way, and is itself 3e-4 from this.
    grads = [tree(seed) for seed in range(1, 13)]
    got, _ = run(gradtx.scale_by_radam(), tree(0), grads)
    assert_close(got, run_optax(optax.scale_by_radam(), tree(0), grads, jit=True))


def test_an_offset_adafactor_waits_where_optax_gives_nan():
    tx = gradtx.adafactor(0.1, decay_offset=5)
    assert_close(
        run(tx, tree(0), [tree(1)])[0], run_optax(optax.adafactor(0.1), tree(0), [tree(1)])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "adafactor(0.1, 3)",
        "adaptive_grad_clip(0.3)",
        "centralize()",
        "sm3(0.1)",
        "contrib.muon(0.02, muon_weight_dimension_numbers={'a': contrib.MuonDimensionNumbers(), "
        "'b': contrib.MuonDimensionNumbers((3, 0), -2), 'c': None})",
    ],
)
def test_leaves_of_higher_rank_give_optaxs_numbers(program):
    def ranks(seed):
        return {"a": normal(seed, 4, 5, 4), "b": normal(seed, 3, 2, 5, 4), "c": normal(seed, 1, 3)}

    grads = [ranks(seed) for seed in (1, 2, 3)]
    got, _ = run(build(program, gradtx), ranks(0), grads)
    assert_close(got, run_optax(build(program, optax), ranks(0), grads))


@pytest.mark.slow
def test_schedule_free_evaluation_weights_are_optaxs(standard_promotion):
    def evaluated(library):
        tx = library.contrib.schedule_free_adamw(0.1, 2)
        params, state = run(tx, tree(0), [tree(seed) for seed in range(1, 6)])
        return library.contrib.schedule_free_eval_params(state, params)

    assert_close(evaluated(gradtx), evaluated(optax))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arguments", [(0.5, 2), (0.5, 1, 0.1, 0.05, 2, 2, 0.3), (0.5, 0)])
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
        "global_norm(START)",
        "incremental_update(START, jax.tree.map(jnp.cos, START), 0.1)",
        "[periodic_update(START, jax.tree.map(jnp.cos, START), n, 3) for n in (5, 6)]",
        "skip_not_finite([jnp.array([1, jnp.inf, jnp.nan])], 0, None)",
        "[skip_large_updates(START, 0, None, bound) for bound in (1.0, 99.0)]",
    ],
)
def test_functions_give_optaxs_results(call, standard_promotion):
    assert_close(build(call, gradtx), build(call, optax))


@pytest.mark.exhaustive
@pytest.mark.parametrize("code", [x for x in SCHEDULES if hasattr(optax, name(x))], ids=name)
def test_schedules_give_optaxs_numbers(code):
    counts = jnp.arange(90)
    with jax.numpy_dtype_promotion("standard"):
        want = jnp.stack([jnp.float32(build(code, optax)(count)) for count in range(90)])
    assert_close(jax.jit(jax.vmap(build(code, gradtx)))(counts), want, 1e-6)
    assert_close(build(code, gradtx)(2**31 - 1), build(code, gradtx)(2**20), 1e-6)
