"""Optimizers written once, to be built with any library that has optax's names."""

import jax
import jax.numpy as jnp

import gradtx
from tests.catalogue import name
from tests.runs import tree


def falling(count):
    return 0.1 / (1 + jnp.asarray(count, float))


def matrices(params):
    return {name: x.ndim > 1 for name, x in params.items()}


# Each program takes the library, gradtx or optax, and builds a transformation.
PROGRAMS = [
    lambda m: m.identity(),
    lambda m: m.scale(-0.3),
    lambda m: m.scale_by_learning_rate(),
    lambda m: m.scale_by_learning_rate(falling, flip_sign=False),
    lambda m: m.scale_by_schedule(falling),
    lambda m: m.trace(0.8, True),
    lambda m: m.ema(0.9),
    lambda m: m.ema(0.7, False),
    lambda m: m.clip(0.5),
    lambda m: m.clip_by_global_norm(1.0),
    lambda m: m.clip_by_global_norm(100.0),
    lambda m: m.add_decayed_weights(falling, {"table": False, "bias": True}),
    lambda m: m.scale_by_rms(),
    lambda m: m.scale_by_stddev(0.8, 1e-3, 0.5, False, False),
    lambda m: m.scale_by_adam(0.8, 0.9, 1e-3, 1e-2),
    lambda m: m.scale_by_rss(0.0, 1e-3),
    lambda m: m.sgd(0.1),
    lambda m: m.sgd(falling, 0.9),
    lambda m: m.sgd(0.1, 0.5, True),
    lambda m: m.rmsprop(0.01),
    lambda m: m.rmsprop(falling, 0.8, 1e-2, 1.0, False, False, 0.9, True, True),
    lambda m: m.rmsprop(falling, eps=1e-2, centered=True, momentum=0.5, bias_correction=True),
    lambda m: m.adam(0.01),
    lambda m: m.adam(falling, 0.5, 0.9, 1e-2, 1e-3, nesterov=True),
    lambda m: m.adam(0.1, 0.0, 0.0),
    lambda m: m.adamw(0.1),
    lambda m: m.adamw(falling, weight_decay=0.3, mask=matrices, nesterov=True),
    lambda m: m.adagrad(0.1),
    lambda m: m.adagrad(falling, 0.0, 1e-2),
    lambda m: m.chain(
        m.clip_by_global_norm(1.0), m.adamw(0.1), m.ema(0.9), m.scale(2.0), m.scale(0.25)
    ),
    lambda m: m.partition(
        {"a": m.adam(0.1), "b": m.sgd(falling, 0.9)}, {"table": "a", "bias": "b"}
    ),
    lambda m: m.partition(
        {True: m.chain(m.clip_by_global_norm(1.0), m.sgd(0.1)), False: m.adam(0.1)}, matrices
    ),
    lambda m: m.MultiSteps(m.adamw(falling), 3),
    lambda m: m.MultiSteps(m.sgd(0.1, 0.9), lambda step: step + 1, use_grad_mean=False),
    lambda m: m.MultiSteps(
        m.adam(0.1), 2, should_skip_update_fn=lambda g, *_: (g["bias"][0] > 0.5, g["bias"])
    ),
    lambda m: m.adabelief(0.05),
    lambda m: m.adabelief(falling, 0.8, 0.9, 1e-3, 1e-2, 0.1, matrices, nesterov=True),
    lambda m: m.adadelta(),
    lambda m: m.adadelta(falling, 0.8, 1e-2, 0.1, matrices),
    lambda m: m.adafactor(0.05),
    lambda m: m.adafactor(None, 2),
    lambda m: m.adafactor(
        falling, 4, 0.5, 0, False, None, 0.9, jnp.float32, 0.01, 1e-2, True, matrices
    ),
    lambda m: m.adafactor(0.1, 2, clipping_threshold=0.5, factored=False),
    lambda m: m.scale_by_factored_rms(
        True, 0.7, 0, 2, 1e-3, lambda step, rate: rate * step / (step + 1.0)
    ),
    lambda m: m.adamax(0.05),
    lambda m: m.adamaxw(falling, 0.8, 0.9, 1e-2, 0.1, matrices),
    lambda m: m.adamaxw(0.05),
    lambda m: m.adan(0.05),
    lambda m: m.adan(falling, 0.8, 0.7, 0.9, 1e-2, 1e-3, 0.1, matrices),
    lambda m: m.amsgrad(0.05),
    lambda m: m.amsgrad(falling, 0.8, 0.5, 1e-2, 1e-3, None, False, False),
    lambda m: m.amsgrad(0.1, 0.8, 0.5, bias_correction_mu=False),
    lambda m: m.lamb(0.05),
    lambda m: m.lamb(falling, 0.8, 0.9, 1e-2, 1e-3, 0.1, matrices),
    lambda m: m.lars(1.0),
    lambda m: m.lars(falling, 0.1, matrices, 0.5, 1e-2, {"table": False, "bias": True}, 0.5, True),
    lambda m: m.lion(0.05),
    lambda m: m.lion(falling, 0.5, 0.8, None, 0.1, matrices),
    lambda m: m.scale_by_lion(mode="smooth", smooth_beta=3.0),
    lambda m: m.scale_by_lion(0.1, mode="refined"),
    lambda m: m.nadam(0.05),
    lambda m: m.nadamw(falling, 0.8, weight_decay=0.1),
    lambda m: m.novograd(0.05),
    lambda m: m.novograd(falling, 0.5, 0.9, 1e-2, 1e-3, 0.1),
    lambda m: m.radam(0.01),
    lambda m: m.radam(falling, 0.8, 0.9, 1e-2, 1e-3, 4.5, nesterov=True),
    lambda m: m.rprop(0.05),
    lambda m: m.rprop(0.1, 0.3, 1.5, 0.02, 0.2),
    lambda m: m.sign_sgd(falling),
    lambda m: m.yogi(0.05),
    lambda m: m.scale_by_yogi(0.8, 0.9, 1e-2, 1e-3, 0.5),
    lambda m: m.clip_by_block_rms(0.9),
    lambda m: m.adaptive_grad_clip(0.5),
    lambda m: m.adaptive_grad_clip(0.7, 2.0, -1),
    lambda m: m.scale_by_trust_ratio(),
    lambda m: m.scale_by_trust_ratio(3.0, 0.1, 0.5),
    lambda m: m.scale_by_param_block_rms(0.9),
    lambda m: m.add_noise(0.1, 0.55, 7),
    lambda m: m.add_noise(0.3, 0.0, jax.random.key(1)),
    lambda m: m.centralize(),
    lambda m: m.zero_nans(),
    lambda m: m.set_to_zero(),
    lambda m: m.stateless(
        lambda updates, params: jax.tree.map(lambda u, p: u - p / 2, updates, params)
    ),
    lambda m: m.multi_transform(
        {"a": m.lion(0.1), "b": m.set_to_zero()}, {"table": "a", "bias": "b"}
    ),
    lambda m: m.masked(m.scale_by_adam(), matrices),
    lambda m: m.chain(m.adamw(0.1, weight_decay=0.5), m.freeze({"table": False, "bias": True})),
    lambda m: m.selective_transform(
        m.chain(m.clip_by_global_norm(1.0), m.sgd(0.1)), freeze_mask=matrices(tree(0))
    ),
    lambda m: m.named_chain(("clip", m.clip(0.5)), ("adam", m.adam(falling))),
    lambda m: m.apply_if_finite(m.adam(falling), 2),
    lambda m: m.inject_hyperparams(m.adamw)(
        falling, b1=m.linear_schedule(0.9, 0.5, 8), weight_decay=0.1
    ),
    lambda m: m.inject_hyperparams(lambda rate, bound: m.chain(m.clip(bound), m.sgd(rate)))(
        falling, 1
    ),
    lambda m: m.contrib.muon(0.02),
    lambda m: m.contrib.muon(
        falling, "dion", 5, 0.8, 1e-3, 0.1, True, nesterov=False, consistent_rms=0.2
    ),
    lambda m: m.contrib.muon(
        0.01, adaptive=True, adam_learning_rate=0.1, adam_b1=0.5, adam_weight_decay=0.1
    ),
    lambda m: m.contrib.muon(0.02, preconditioning="spectral", ns_steps=3),
    lambda m: m.contrib.muon(0.02, preconditioning="aol"),
    lambda m: m.contrib.muon(0.02, preconditioning="schatten"),
    lambda m: m.contrib.schedule_free_adamw(),
    lambda m: m.contrib.schedule_free_adamw(0.1, 4, 0.8, 0.9, 1e-2, 0.1, 1.0),
    lambda m: m.contrib.schedule_free_adamw(falling),
    lambda m: m.contrib.prodigy(),
    lambda m: m.contrib.prodigy(falling, (0.8, 0.9), 0.7, 1e-2, 0.1, 30.0, 0.1, True, matrices),
    lambda m: m.contrib.prodigy(1.0, (0.1, 0.5), estim_lr0=0.05, estim_lr_coef=9.0),
    lambda m: m.contrib.ademamix(0.05),
    lambda m: m.contrib.ademamix(
        falling, 0.8, 0.9, m.linear_schedule(0.9, 0.99, 5), falling, 1e-2, 1e-3, None, 0.1
    ),
    lambda m: m.contrib.schedule_free(m.rmsprop(falling), falling, 0.8, 1.0),
    lambda m: m.contrib.schedule_free_sgd(0.1, 3, weight_decay=0.1),
    lambda m: m.contrib.sam(m.adam(falling), m.chain(m.contrib.normalize(), m.sgd(0.1))),
    lambda m: m.contrib.sam(m.adamw(0.1, weight_decay=0.5), m.adam(0.05), 3),
    lambda m: m.contrib.sam(m.sgd(0.1), m.sgd(falling, 0.9), 3, False),
    lambda m: m.sm3(0.1),
    lambda m: m.scale_by_sm3(0.5, 0.9, 1e-2),
    lambda m: m.fromage(0.1),
    lambda m: m.fromage(falling, 3.0),
    lambda m: m.noisy_sgd(falling, 0.1, key=7),
    lambda m: m.signum(0.1, 0.5),
    lambda m: m.scale_by_lbfgs(3, False),
    lambda m: m.keep_params_nonnegative(),
    lambda m: m.normalize_by_update_norm(-2.0, 0.1),
    lambda m: m.scale_by_param_block_norm(3.0),
    lambda m: m.stateless_with_tree_map(lambda update, param: update - param / 2),
    lambda m: m.conditionally_mask(m.adam(falling), lambda step: step % 3 > 0),
    lambda m: m.conditionally_transform(m.adam(falling), lambda step: step % 3 > 0),
    lambda m: m.adamw(
        jnp.array([0.1, 0.2, 0.0, 0.3]), weight_decay=jnp.array([0.0, 1.0, 2.0, 0.5])
    ),
    lambda m: m.chain(m.scale_by_adam(), m.scale(-0.1), m.add_decayed_weights(-0.01)),
]


def program_name(program):
    return name(program(gradtx))
