"""Records ``keras_more.json``: Keras 2's optimizers, from tf_keras, and Keras 3's Lamb.

usage: python tests/data/recorders/keras_runs.py
"""

import json
from pathlib import Path

import numpy as np

SMALL = {"epsilon": 1e-2}  # Large enough for its place to show.
LEGACY = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "decay": 0.3}),
    ("Adam", {**SMALL, "decay": 0.3, "clipvalue": 0.7, "clipnorm": 1.0}),
    ("Adam", {**SMALL, "amsgrad": True}),
    ("Adamax", SMALL),
    ("Nadam", SMALL),
    ("RMSprop", SMALL),
    ("RMSprop", {**SMALL, "centered": True, "decay": 0.3}),
    ("RMSprop", {**SMALL, "momentum": 0.5, "decay": 0.3}),
    ("Adagrad", SMALL),
    ("Adadelta", SMALL),
    ("Ftrl", {"l1_regularization_strength": 0.1, "beta": 0.5}),
]
NEWER = [(x, SMALL) for x in ("Adam", "AdamW", "Adamax", "Nadam", "RMSprop", "Adagrad", "Adadelta")]
NEWER += [("SGD", {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3})]


def record(tf, name, optimizer, config, variable, sparse=False):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(4, 2)).astype(np.float32)
    weights, steps = variable(start), []
    for step in range(5):
        values = rng.normal(size=(2 if sparse else 4, 2)).astype(np.float32)
        grad, written = tf.constant(values), values.tolist()
        if sparse:
            ids = [step % 2, 3 - step % 3 % 2]
            grad = tf.IndexedSlices(grad, tf.constant(ids), tf.constant([4, 2]))
            written = {"indices": ids, "values": written}
        optimizer.apply_gradients([(grad, weights)])
        steps.append({"grads": {"w": written}, "params": {"w": weights.numpy().tolist()}})
    case = {"name": name + "_sparse" * sparse, "dialect": "keras", "dtype": "float32"}
    return {**case, "config": config, "params": {"w": start.tolist()}, "steps": steps}


if __name__ == "__main__":
    import keras
    import tensorflow as tf
    import tf_keras

    cases = []
    for module, kinds in (tf_keras.optimizers.legacy, LEGACY), (tf_keras.optimizers, NEWER):
        for kind, options in kinds:
            # On rows, the legacy Nadam is neither dense nor frozen, and gradtx has no such form.
            has_rows = kinds is LEGACY and "clipnorm" not in options and kind != "Nadam"
            for sparse in (False, True)[: 1 + has_rows]:
                optimizer = getattr(module, kind)(learning_rate=0.1, **options)
                config = tf_keras.optimizers.serialize(optimizer, use_legacy_format=True)
                name = f"{'legacy' if kinds is LEGACY else 'keras2'}_{kind}"
                cases.append(record(tf, name, optimizer, config, tf.Variable, sparse))
    for decay in None, 0.5:
        optimizer = keras.optimizers.Lamb(0.1, weight_decay=decay, **SMALL)
        config = keras.optimizers.serialize(optimizer)
        cases.append(record(tf, "lamb", optimizer, config, keras.Variable))
    source = f"tf_keras {tf_keras.__version__}, keras {keras.__version__}"
    text = json.dumps({"source": source, "cases": cases}, separators=(",", ":"), default=float)
    (Path(__file__).parents[1] / "keras_more.json").write_text(text + "\n")
