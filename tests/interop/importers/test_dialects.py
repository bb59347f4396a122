import json

import numpy as np
import pytest

import gradtx as g
from tests.interop.importers.loading import imported
from tests.recorded import cases, has_a_bug, replay
from tests.runs import assert_close, run, tree

DIALECTS = "torch", "keras", "tensorflow", "tfjs", "bigdl"
CASES = [case for dialect in DIALECTS for case in cases(dialect)]
KERAS_2_AND_LAMB = cases("keras_more")
FALLING = {"class_name": "CosineDecay", "config": {"initial_learning_rate": 1, "decay_steps": 9}}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda x: f"{x['dialect']}-{x['name']}")


@pytest.mark.exhaustive
@each([case for case in CASES + KERAS_2_AND_LAMB if not has_a_bug(case)])
def test_each_step_matches_the_framework_after_a_trip_through_json(case):
    tx = g.from_config(case["config"], case["dialect"])
    twin = g.from_config(json.loads(json.dumps(g.to_config(tx), allow_nan=False)))
    assert twin == tx
    replay(twin, case)


@pytest.mark.exhaustive
@each([case for case in CASES if not has_a_bug(case)])
def test_an_import_has_a_learning_rate_and_is_written_back(case):
    dialect = case["dialect"]
    tx = g.from_config(case["config"], dialect)
    assert "learning_rate" in g.hyperparams(tx, tx.init(0.0))
    written = json.loads(json.dumps(g.to_config(tx, dialect=dialect), allow_nan=False))
    assert g.from_config(written, dialect) == tx
    if dialect != "tensorflow":  # A class is written back as an op.
        given = case["config"]["config"]
        for key in written["config"].keys() & given.keys() - {"learning_rate", "dampening"}:
            assert written["config"][key] == given[key] or key == "decoupled_weight_decay"


def corrected_call(name, **options):
    with pytest.raises(ValueError, match="a bug that gradtx does not reproduce") as caught:
        imported("tfjs", name, **options)
    return eval(str(caught.value).rpartition(" is ")[2].rstrip("."), {"gradtx": g})


def test_tensorflow_js_adadelta_is_refused_with_a_call_that_follows_the_paper():
    tx = corrected_call("Adadelta", learningRate=0.5, rho=0.8, epsilon=0.01)
    grads, weight, e_g, e_x = [1.0, -2.0, 0.5], 0, 0, 0
    for grad in grads:
        e_g = 0.8 * e_g + 0.2 * grad**2
        step = grad * np.sqrt((e_x + 0.01) / (e_g + 0.01))
        weight, e_x = weight - 0.5 * step, 0.8 * e_x + 0.2 * step**2
    assert_close(run(tx, 0.0, grads)[0], weight)


def test_tensorflow_js_centered_rmsprop_is_refused_unless_it_has_no_epsilon():
    options = {"learningRate": 0.1, "momentum": 0.5, "centered": True}
    grads = [2e-3, -1e-3, 3e-3]  # Small enough for the default epsilon to matter.
    for tx, eps in (
        (corrected_call("RMSProp", **options), 1e-7),
        (imported("tfjs", "RMSProp", **options, epsilon=0), 0),
    ):
        weight = mean = square = velocity = 0
        for grad in grads:
            mean, square = 0.9 * mean + 0.1 * grad, 0.9 * square + 0.1 * grad**2
            velocity = 0.5 * velocity + 0.1 * grad / np.sqrt(square - mean**2 + eps)
            weight -= velocity
        assert_close(run(tx, 0.0, grads)[0], weight)


@pytest.mark.exhaustive
@each(
    [
        case
        for case in CASES
        if case["name"].endswith("_defaults") and case["dialect"] in ("torch", "keras", "bigdl")
    ]
)
def test_omitted_keys_take_the_frameworks_defaults(case):
    full, bare = case["config"], {"class_name": case["config"]["class_name"].upper()}
    ends = [
        run(g.from_config(x, case["dialect"]), tree(0), [tree(1), tree(2)])[0] for x in (full, bare)
    ]
    assert_close(*ends, 1e-7)


def test_other_spellings_work():
    momentum = {"learningRate": 0.1, "momentum": 0.9}
    assert g.from_config({"className": "MomentumOptimizer", "config": momentum}, "tfjs") == g.chain(
        g.sgd(0.1, 0.9)
    )
    assert imported("tfjs", "Adam", epsilon=None) == imported("tfjs", "Adam")
    assert imported("bigdl", "Adam", epsilon=0.1, learningrate_decay=1) == imported(
        "bigdl", "Adam", Epsilon=0.1, learningRateDecay=1
    )
    serialized = {
        "module": "keras.optimizers",
        "class_name": "Lion",
        "config": {},
        "registered_name": None,
    }
    assert g.from_config(serialized, "keras") == imported("keras", "Lion")
    assert imported("torch", "SGD", params=[0, 1], foreach=True, lr="1e-3") == imported(
        "torch", "SGD"
    )


def test_the_learning_rate_is_the_base_rate_where_the_decay_is_separate():
    tx = imported("bigdl", "Adam", learningRate=0.5, learningRateDecay=1.0)
    assert g.hyperparams(tx, run(tx, 1.0, [1.0] * 3)[1])["learning_rate"] == 0.5


def test_keras_unscales_and_accumulates():
    tx = imported(
        "keras", "SGD", learning_rate=1, loss_scale_factor=4, gradient_accumulation_steps=2
    )
    assert run(tx, 0.0, [4.0, 12.0, 100.0])[0] == -2


def test_keras_averages_and_overwrites_a_weight_that_has_no_gradient():
    tx = imported(
        "keras", "SGD", learning_rate=1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3
    )
    grads = [{"w": np.float32(x)} for x in (1, 2)] + [{"w": None}]
    # The weight is -1, -3 and -3, so its average is -1, -2 and -2.5.
    assert run(tx, {"w": 0.0}, grads)[0] == {"w": -2.5}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: imported("torch", "Adm"), "unknown torch class 'Adm'. Did you mean 'Adam'?"),
        (lambda: imported("pytorch", "Adam"), "Did you mean 'torch'?"),
        (
            lambda: imported("torch", "Adam", learning_rate=0.1),
            "unknown key 'learning_rate'. Did you mean 'lr'?",
        ),
        (lambda: imported("torch", "Adam", betas=[0, 9, 0, 999]), "decimal comma"),
        (lambda: imported("torch", "Adam", lr="0,001"), "lr: '0,001' has a decimal comma"),
        (lambda: imported("torch", "Adam", lr=None), "lr must be a number"),
        (lambda: imported("torch", "Adam", amsgrad="maybe"), "amsgrad must be True or False"),
        (lambda: imported("torch", "Adam", lr=-1), "in torch Adam: sgd: learning_rate must be"),
        (lambda: imported("torch", "SGD", nesterov=True), "nesterov needs a momentum"),
        (lambda: imported("keras", "Adam", clipnorm=1, clipvalue=1), "only one of"),
        (lambda: imported("keras", "Adam", loss_scale_factor=-2), "loss_scale_factor must be"),
        (lambda: imported("keras", "Adam", beta_1={"class_name": "X"}), "must be a number"),
        (
            lambda: imported("keras", "Adam", use_ema=True, gradient_accumulation_steps=2),
            "is not supported",
        ),
        (
            lambda: imported("keras", "Adam", learning_rate={"class_name": "CosineDecayRestarts"}),
            "unsupported",
        ),
        (
            lambda: imported("tensorflow", "ResourceApplyMomentum", lr=0.1),
            "'momentum' has no default",
        ),
        (
            lambda: imported(
                "tensorflow", "ResourceApplyAdagradV2", lr=1, epsilon=0, update_slots=False
            ),
            "update_",
        ),
        (
            lambda: imported("keras", "SGD", learning_rate=FALLING, gradient_accumulation_steps=2),
            "every batch",
        ),
        (lambda: imported("tfjs", "SGD"), "'learningRate' has no default"),
        (lambda: imported("bigdl", "Adam", epsilon=1, Epsilon=2), "duplicate key"),
    ],
)
def test_a_config_that_cannot_be_followed_is_an_error(call, message):
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    assert message in str(caught.value)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tx", "dialect", "name"),
    [
        (g.adamw(0.1, weight_decay=0.2), "torch", "AdamW"),
        (g.chain(g.add_decayed_weights(0.1), g.sgd(0.1, 0.9, True)), "torch", "SGD"),
        (g.rmsprop(0.1, eps_in_sqrt=False), "torch", "RMSprop"),
        (g.adadelta(0.5), "torch", "Adadelta"),
        (g.sgd(0.1, 0.9, True), "tfjs", "Momentum"),
        (g.adagrad(0.1), "tfjs", "Adagrad"),
        (g.sgd(0.1), "tensorflow", "ResourceApplyMomentum"),
        (g.lazy(g.sgd(0.1, 0.9)), "tensorflow", "ResourceSparseApplyMomentum"),
        (g.lazy(g.adam(0.1, eps_hat=True)), "torch", "SparseAdam"),
        (g.lazy(g.sgd(0.1)), "torch", "SGD"),
        (g.rmsprop(0.1, momentum=0.5), "tensorflow", "ResourceApplyRMSProp"),
        (g.adam(g.inverse_time_schedule(0.1, 0.5), eps_hat=True), "bigdl", "Adam"),
        (
            g.sgd(g.piecewise_constant_schedule(0.1, {2: 0.5}), 0.9, lr_in_trace=True),
            "keras",
            "SGD",
        ),
        (g.lion(g.linear_schedule(0.1, 0.0, 9)), "keras", "Lion"),
        (
            g.adamw(g.warmup_cosine_decay_schedule(0, 0.3, 2, 9, 0.1), eps_hat=True),
            "keras",
            "AdamW",
        ),
    ],
)
def test_an_optimizer_of_gradtxs_own_is_written_with_the_same_numbers(tx, dialect, name):
    config, grads = g.to_config(tx, dialect=dialect), [tree(seed) for seed in range(1, 5)]
    assert config["class_name"] == name
    assert_close(*(run(tx, tree(0), grads)[0] for tx in (g.from_config(config, dialect), tx)))


@pytest.mark.parametrize(
    ("tx", "dialect", "message"),
    [
        (g.adam(0.1), "keras", "scale_by_adam has eps_hat=False here, and True there"),
        (g.sgd(0.1, 0.9), "keras", "['trace', 'scale_by_learning_rate'] here"),
        (g.amsgrad(0.1), "torch", "max_first=False"),
        (g.adamw(0.1, mask="w"), "torch", "mask='w'"),
        (g.adam(0.1, state_dtype="int8"), "torch", "state_dtype"),
        (g.adam(g.cosine_decay_schedule(0.1, 9)), "torch", "lr follows cosine_decay_schedule"),
        (g.adam(g.inverse_time_schedule(0.1, 1)), "tfjs", "learning_rate=inverse_time_schedule"),
        (g.chain(g.clip(1.0), g.adam(0.1)), "tfjs", "clip does not fit"),
        (g.lion(0.1), "bigdl", "scale_by_lion does not fit"),
        (g.chain(g.scale_by_adadelta(), g.scale_by_learning_rate(1)), "tfjs", "a bug that"),
        (g.lazy(g.adam(0.1)), "torch", "lazy stages are ['scale_by_adam'] here, and [] there"),
        (g.lazy(g.adam(0.1, eps_hat=True)), "tensorflow", "Add or remove lazy"),
        (g.adam(0.1, eps_hat=True), "torch", "lazy stages are [] here"),
        (g.scale_by_adam(), "torch", "has no learning rate"),
    ],
)
def test_what_a_framework_cannot_express_is_refused_with_the_reason(tx, dialect, message):
    with pytest.raises(ValueError, match="to_config") as caught:
        g.to_config(tx, dialect=dialect)
    assert message in str(caught.value)
