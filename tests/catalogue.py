"""One example of each exported transformation and schedule."""

import gradtx as g

NAMES = {name: getattr(x, name) for x in (g, g.contrib) for name in x.__all__}


@g.register
def unchanged(updates, params):
    return updates


@g.register
def unless_second(step):
    return step != 1


def from_source(text):
    """Reads a repr, or a key of a stored fixture, which is the call that built its optimizer."""
    return eval(text, {**NAMES, "unchanged": unchanged, "unless_second": unless_second})


TRANSFORMS = [
    g.identity(),
    g.scale(-0.5),
    g.scale_by_learning_rate(0.1),
    g.scale_by_schedule(g.inverse_time_schedule(0.1, 0.01)),
    g.scale_by_inverse_time(0.01),
    g.scale_by_group({"bias": 0.5}),
    g.trace(0.9, dampening=0.1),
    g.ema(0.9),
    g.scale_by_rms(),
    g.scale_by_stddev(),
    g.scale_by_rss(),
    g.scale_by_rowwise_rss(),
    g.scale_by_adadelta(),
    g.scale_by_adam(),
    g.scale_by_rowwise_adam(),
    g.scale_by_amsgrad(max_first=True),
    g.scale_by_adamax(eps_in_max=False),
    g.scale_by_belief(),
    g.scale_by_yogi(),
    g.scale_by_radam(b2=0.9, threshold=4),
    g.scale_by_nadam(),
    g.scale_by_adan(),
    g.scale_by_sign(),
    g.scale_by_lion(mode="smooth"),
    g.scale_by_rprop(0.1),
    g.scale_by_factored_rms(min_dim_size_to_factor=2),
    g.scale_by_novograd(),
    g.scale_by_trust_ratio(),
    g.scale_by_param_block_rms(),
    g.contrib.scale_by_muon(),
    g.add_decayed_weights(0.01, mask="table"),
    g.add_noise(0.001, 0.55, 3),
    g.centralize(),
    g.zero_nans(),
    g.set_to_zero(),
    g.freeze("bias"),
    g.stateless(unchanged),
    g.clip(1.0),
    g.clip_by_global_norm(1.0),
    g.clip_by_block_rms(0.5),
    g.clip_by_block_norm(1.0),
    g.adaptive_grad_clip(0.1),
    g.cap_row_norms(100.0),
    g.densify(),
    g.params_ema(0.9),
    g.sgd(0.1, 0.9, catch_up=True),
    g.rmsprop(0.01, momentum=0.5, centered=True, catch_up=True),
    g.adagrad(0.1),
    g.rowwise_adagrad(0.1),
    g.adadelta(1.0),
    g.adafactor(0.1, 2, momentum=0.9, weight_decay_rate=1e-4),
    g.adam(0.01),
    g.adamw(0.01),
    g.nadam(0.01),
    g.nadamw(0.01),
    g.rowwise_adam(0.01),
    g.amsgrad(0.01),
    g.adamax(0.01),
    g.adamaxw(0.01),
    g.adabelief(0.01),
    g.radam(0.01),
    g.yogi(0.01),
    g.adan(0.01),
    g.lamb(0.01),
    g.lars(1.0),
    g.novograd(0.01),
    g.lion(0.01),
    g.sign_sgd(0.01),
    g.rprop(0.01),
    g.ftrl(0.5, l1=0.001),
    g.contrib.muon(
        0.02,
        muon_weight_dimension_numbers={"table": g.contrib.MuonDimensionNumbers(1, 0), "bias": None},
    ),
    g.contrib.schedule_free_adamw(0.1, 2),
    g.contrib.prodigy(estim_lr0=1e-3),
    g.contrib.reduce_on_plateau(0.99, 2),
    g.chain(
        g.clip_by_global_norm(1.0), g.adamw(0.01, catch_up=True), g.params_ema(0.9, catch_up=True)
    ),
    g.named_chain(("clip", g.clip(1.0)), ("step", g.sgd(0.1, 0.5))),
    g.partition({"a": g.adam(0.1), "b": g.sgd(0.1, 0.5)}, {"a": "table", "b": "*"}),
    g.masked(g.trace(0.5), "table"),
    g.selective_transform(g.sgd(0.1, 0.5), freeze_mask={"table": False, "bias": True}),
    g.MultiSteps(g.adam(0.1), 2),
    g.apply_if_finite(g.sgd(0.1, 0.5), 3),
    g.inject_hyperparams(g.sgd)(learning_rate=g.linear_schedule(0.1, 0.05, 10), momentum=0.5),
    g.master_weights(g.sgd(0.1, 0.5)),
    g.dynamic_loss_scale(g.sgd(0.1, 0.5), initial_scale=2, factor=1),
    g.stateless_with_tree_map(unchanged),
    g.keep_params_nonnegative(),
    g.contrib.normalize(),
    g.normalize_by_update_norm(),
    g.scale_by_param_block_norm(),
    g.scale_by_polyak(),
    g.scale_by_sm3(),
    g.contrib.scale_by_ademamix(),
    g.scale_by_lbfgs(2),
    g.polyak_sgd(0.5),
    g.sm3(0.1),
    g.fromage(0.01),
    g.noisy_sgd(0.1, 0.001, key=3),
    g.signum(0.01, 0.5),
    g.contrib.ademamix(0.01, b3=0.99),
    g.contrib.schedule_free(g.rmsprop(0.1), 0.1),
    g.contrib.schedule_free_sgd(0.1, 2),
    g.contrib.shampoo(0.02, precondition_frequency=2, max_precond_dim=4),
    g.contrib.soap(0.02, precondition_frequency=2, max_precond_dim=4),
    g.lookahead(g.sgd(0.1, 0.5), 2, 0.5, True),
    g.contrib.sam(g.sgd(0.1, 0.5), g.sgd(0.01)),
    g.conditionally_mask(g.sgd(0.1, 0.5), unless_second),
    g.conditionally_transform(g.trace(0.5), unless_second),
    g.lazy(g.adamw(0.01)),
]

# On SparseRows these take a dense step, which lazy refuses.
NEED_WHOLE_LEAVES = {
    *("scale_by_factored_rms", "scale_by_novograd", "scale_by_trust_ratio", "scale_by_muon"),
    *("scale_by_param_block_rms", "clip_by_block_rms", "adaptive_grad_clip"),
    *("adafactor", "lamb", "lars", "novograd", "muon", "prodigy", "sm3", "fromage", "shampoo"),
    *("soap", "stateless", "stateless_with_tree_map", "scale_by_param_block_norm", "scale_by_sm3"),
    *("scale_by_lbfgs", "lookahead", "sam", "MultiSteps"),
}

# These need a loss function, or a gradient for each example.
WITH_MORE_INPUTS = [
    g.scale_by_zoom_linesearch(5),
    g.scale_by_backtracking_linesearch(5),
    g.contrib.differentially_private_aggregate(9.0, 0.001, 3),
    g.lbfgs(memory_size=2, linesearch=g.scale_by_zoom_linesearch(5, 1.0)),
    g.chain(g.sgd(1.0), g.scale_by_backtracking_linesearch(5, store_grad=True)),
    g.contrib.dpsgd(0.1, 9.0, 0.001, 3, 0.5),
]

# Each takes the library, gradtx or optax.
SHARED_SCHEDULES = [
    lambda m: m.constant_schedule(0.3),
    lambda m: m.linear_schedule(1.0, 0.1, 7, 3),
    lambda m: m.linear_schedule(0.5, 0.1, 0),
    lambda m: m.polynomial_schedule(1.0, 0.1, 2.5, 41, -2),
    lambda m: m.exponential_decay(1.0, 3, 0.5),
    lambda m: m.exponential_decay(1.0, 41, 0.5, 2, True, 0.3),
    lambda m: m.exponential_decay(0.1, 4, 1.5, end_value=0.9),
    lambda m: m.exponential_decay(1.0, 3, 0.0),
    lambda m: m.cosine_decay_schedule(1.0, 10),
    lambda m: m.cosine_decay_schedule(2.0, 41, 0.1, 0.5),
    lambda m: m.cosine_onecycle_schedule(20, 1.0),
    lambda m: m.cosine_onecycle_schedule(33, 0.5, 0.5, 4.0, 10.0),
    lambda m: m.linear_onecycle_schedule(20, 1.0),
    lambda m: m.linear_onecycle_schedule(33, 0.5, 0.2, 0.6, 4.0, 10.0),
    lambda m: m.piecewise_constant_schedule(1.0),
    lambda m: m.piecewise_constant_schedule(1.0, {9: 0.1, 3: 2.0, 0: 0.5}),
    lambda m: m.piecewise_interpolate_schedule("linear", 1.0, {9: 0.1, 3: 2.0}),
    lambda m: m.piecewise_interpolate_schedule("cosine", 1.0, {0: 2.0, 5: 0.5}),
    lambda m: m.join_schedules(
        [m.linear_schedule(0, 1, 4), m.linear_schedule(1, 0, 9), m.constant_schedule(2)], [4, 20]
    ),
    lambda m: m.sgdr_schedule(
        [{"init_value": 0, "peak_value": x, "warmup_steps": 2, "decay_steps": 9} for x in (1, 0.5)]
    ),
    lambda m: m.warmup_constant_schedule(0.1, 1.0, 5),
    lambda m: m.warmup_cosine_decay_schedule(0.0, 1.0, 2.5, 20, 0.1, 2.0),
    lambda m: m.warmup_cosine_decay_schedule(0.5, 0.0, 10, 50, 0.25),
    lambda m: m.warmup_exponential_decay_schedule(0.0, 1.0, 4, 3, 0.5, 2, True, 0.1),
]
SCHEDULES = [
    *(make(g) for make in SHARED_SCHEDULES),
    g.warmup_stable_decay_schedule(0.0, 1.0, 2, 3, 4, 0.5, decay_type="cosine"),
    g.inverse_time_schedule(1.0, 0.5, transition_steps=3, staircase=True),
]


def name(value):
    return repr(value).split("(")[0].removeprefix("contrib.")


def catches_up(tx):
    return "catch_up=True" in repr(tx)
