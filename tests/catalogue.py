"""One example of each exported transformation."""

import gradtx as g

EXAMPLES = [
    g.identity(),
    g.scale(-0.5),
    g.scale_by_learning_rate(0.1),
    g.scale_by_schedule(g.inverse_time_schedule(0.1, 0.01)),
    g.trace(0.9),
    g.ema(0.9),
    g.scale_by_rms(),
    g.scale_by_stddev(),
    g.scale_by_rss(),
    g.scale_by_rowwise_rss(),
    g.scale_by_adam(),
    g.scale_by_rowwise_adam(),
    g.add_decayed_weights(0.01, mask="table"),
    g.clip(1.0),
    g.clip_by_global_norm(1.0),
    g.cap_row_norms(100.0),
    g.densify(),
    g.params_ema(0.9),
    g.sgd(0.1, 0.9, catch_up=True),
    g.rmsprop(0.01, momentum=0.5, centered=True, catch_up=True),
    g.adagrad(0.1),
    g.rowwise_adagrad(0.1),
    g.adam(0.01, nesterov=True),
    g.adamw(0.01),
    g.rowwise_adam(0.01),
    g.ftrl(0.5, l1=0.001),
    g.chain(
        g.clip_by_global_norm(1.0), g.adamw(0.01, catch_up=True), g.params_ema(0.9, catch_up=True)
    ),
    g.partition({"a": g.adam(0.1), "b": g.sgd(0.1, 0.5)}, {"a": "table", "b": "*"}),
    g.MultiSteps(g.adam(0.1), 2),
]


def name(tx):
    return type(tx).__name__
