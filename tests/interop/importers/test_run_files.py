"""A whole file gives the steps of the run that it describes, or an error that says how to go on."""

import ast
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.interop.importers.loading import imported, load
from tests.recorded import DATA
from tests.runs import assert_close, run

RECORDED = json.loads((DATA / "run_files.json").read_text())
GRADS = {"a": jnp.array(3.0), "b": jnp.array(4.0)}
ADAMW = "optimizer: {_target_: torch.optim.AdamW, lr: 0.002}\n"
ALONE = imported("torch", "AdamW", lr=0.002)


def first_step(tx):
    params = jax.tree.map(jnp.ones_like, GRADS)
    return [float(x) for x in tx.update(GRADS, tx.init(params), params)[0].values()]


def refusal(tmp_path, text, dialect="torch", **options):
    with pytest.raises(ValueError, match="cannot import the whole run") as error:
        load(tmp_path, "a.yaml", text, dialect=dialect, **options)
    return str(error.value)


def advised_overrides(message):
    return ast.literal_eval(re.search(r"add .*overrides=(\{.*\}) to the call", message)[1])


@pytest.mark.parametrize("case", RECORDED["runs"], ids=lambda x: x["tool"])
def test_a_file_replays_its_recorded_run(tmp_path, case):
    text, options = json.dumps(case["file"]), {"dialect": "torch"}
    if case["tool"] == "deepspeed":
        options["dialect"] = "deepspeed"
    elif case["tool"] != "hydra" and re.search("Step|Cos|Poly|Exp|One|cosine", text):
        batches = re.search(r'accum\w*": (\d)', text)
        options["steps_per_epoch"] = 6 // int(batches[1] if batches else 1)
        if "PolyLR" in text:  # It counts batches.
            del options["steps_per_epoch"]
        else:
            assert "add steps_per_epoch=... to the call" in refusal(tmp_path, text)
    tx = load(tmp_path, "a.json", text, **options)
    assert g.from_config(json.loads(json.dumps(g.to_config(tx)))) == tx

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        params = g.apply_updates(carry[0], updates)
        return (params, state), params

    start, grads = jnp.array(RECORDED["start"]), jnp.array(RECORDED["grads"] * 5)
    after = jax.lax.scan(step, (start, tx.init(start)), grads)[1][5::6]
    np.testing.assert_allclose(after, case["after_each_epoch"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "rest",
    [
        "lr_scheduler: {_target_: my.get_cosine_schedule_with_warmup}",
        "scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau}",
        "scheduler: {_target_: timm.StepLR, step_size: 2}",
        "param_scheduler: [{type: LinearLR}]",
        "decay: {_target_: torch.optim.lr_scheduler.StepLR}",
        "train: {warmup_epochs: 5}",
        "TRAINER: {GRADIENT_CLIP_VAL: 1.0}",
        "max_grad_norm: 1.0",
        "clip_max_norm: 0.1",
        "milestones: [30, 60]",
        "iter_size: 4",
        "l2_reg: 0.001",
        "optimizer.init_args.betas: [0.5, 0.9]",
        "optimizer_config: {type: GradientCumulativeOptimizerHook, cumulative_iters: 4}",
        "model: {trainable_backbone_layers: 0, train_backbone: false}",
        "callbacks: [{class_path: lightning.LearningRateFinder}]",
        "gradient_accumulation_steps: 4",
        "callbacks: [{class_path: GradientAccumulationScheduler}]",
        "callbacks: [{class_path: lightning.BackboneFinetuning}]",
        "defaults: [{trainer: large}, _self_]",
        "trainer: trainer.yaml",
        "_base_: [default_runtime.py]",
        "paramwise_cfg: {bias_decay_mult: 0}",
        "model: {backbone: {frozen_stages: 0}}",
        "model: {freeze_encoder: yes}",
        "model: {lora_attn_modules: [q_proj]}",
        "layers: [{trainable: false}]",
        "model: {backbone_lr: 0.002}",
        "momentum: 0.5",
        "auto_scale_lr: {enable: true, base_batch_size: 16}",
    ],
)
def test_what_is_not_imported_is_refused_and_the_advised_calls_go_on(tmp_path, rest):
    message = refusal(tmp_path, ADAMW + rest)
    assert f"\n  {rest.split(':')[0]}" in message
    assert "at='optimizer'" in message
    for options in {"at": "optimizer"}, {"overrides": advised_overrides(message)}:
        got = load(tmp_path, "a.yaml", ADAMW + rest, dialect="torch", **options)
        assert got == ALONE


def test_an_unknown_wrapper_is_not_dropped(tmp_path):
    text = f"optimizer:\n  _target_: my.Lookahead\n  {ADAMW}"
    for at in None, "optimizer":
        message = refusal(tmp_path, text, at=at)
        assert "wraps the optimizer in Lookahead" in message
    for options in {"at": "optimizer/optimizer"}, {"overrides": advised_overrides(message)}:
        assert load(tmp_path, "a.yaml", text, dialect="torch", **options) == ALONE


def test_settings_that_change_nothing_are_no_error(tmp_path):
    rest = """
scheduler: null
base_lr: 2e-3
weight_decay: 0.01
accumulative_counts: 1
defaults: [_self_, {override hydra/job_logging: none}]
trainer: {gradient_clip_val: null, accumulate_grad_batches: 1, use_grad_clip: 'no'}
model: {_target_: my.SimCLR, frozen_stages: -1, norm: {momentum: 0.1}, clip_len: 8}
noise_scheduler: {_target_: diffusers.DDPMScheduler, beta_schedule: linear}
default_hooks: {param_scheduler: {type: ParamSchedulerHook}}
auto_scale_lr: {enable: false, base_batch_size: 16}
profiler: {warmup_steps: 3}
layer: {kernel_regularizer: {class_name: L2, config: {l2: 0.1}}}
callbacks: {lr_monitor: {_target_: lightning.LearningRateMonitor}}
"""
    assert load(tmp_path, "a.yaml", ADAMW + rest, dialect="torch") == ALONE


@pytest.mark.parametrize(
    ("optimizer", "beside", "want"),
    [
        ("{_target_: torch.optim.SGD, lr: 1}", "weight_decay: 0.5", [-3.5, -4.5]),
        ("{name: SGD, args: {lr: 1}}", "learning_rate: 0.25", [-0.75, -1]),
        ("{type: SGD, args: {lr: 1}}", "lr: 0.25", [-0.75, -1]),
        ("{class_path: torch.optim.AdamW, init_args: {lr: 1}}", "weight_decay: 0", [-1, -1]),
    ],
)
def test_the_advice_moves_a_rate_or_decay_into_the_optimizer(tmp_path, optimizer, beside, want):
    text = f"optimizer: {optimizer}\n{beside}"
    overrides = advised_overrides(refusal(tmp_path, text))
    tx = load(tmp_path, "a.yaml", text, dialect="torch", overrides=overrides)
    np.testing.assert_allclose(first_step(tx), want, rtol=1e-6)


def test_one_error_lists_every_setting_and_at_takes_those_in_its_block(tmp_path):
    text = """
    param_scheduler: [{type: StepLR, step_size: 1}]
    _base_: other.py
    optim_wrapper: {optimizer: {type: SGD, lr: 1}, clip_grad: {max_norm: 2}}
    """
    message = refusal(tmp_path, text)
    assert "param_scheduler counts epochs.\n  _base_ includes" in message
    assert "add steps_per_epoch=..., overrides={'_base_': None} to the call" in message
    for at, want in ("optim_wrapper", [-1.2, -1.6]), ("optim_wrapper/optimizer", [-3, -4]):
        tx = load(tmp_path, "a.yaml", text, dialect="torch", at=at)
        np.testing.assert_allclose(first_step(tx), want, rtol=1e-6)


DEEPSPEED = "optimizer: {type: SGD, params: {lr: 1}}\n"


@pytest.mark.parametrize(
    ("rest", "missing", "value", "want"),
    [
        ("train_batch_size: 8", "gradient_clipping", 1, [-0.6, -0.8]),
        ("train_batch_size: 8", "gradient_clipping", 0, [-3, -4]),
        ("gradient_clipping: auto", "gradient_clipping", 1, [-0.6, -0.8]),
        (
            "gradient_clipping: 0\ntrain_batch_size: 8\ntrain_micro_batch_size_per_gpu: 2",
            *("gradient_accumulation_steps", 2, [0, 0]),
        ),
    ],
)
def test_deepspeed_asks_for_what_its_file_leaves_open(tmp_path, rest, missing, value, want):
    text = DEEPSPEED + rest
    assert f"overrides={{{missing!r}: ...}}" in refusal(tmp_path, text, "deepspeed")
    tx = load(tmp_path, "a.yaml", text, dialect="deepspeed", overrides={missing: value})
    np.testing.assert_allclose(first_step(tx), want, rtol=1e-6)
    alone = load(tmp_path, "a.yaml", text, dialect="deepspeed", at="optimizer")
    assert first_step(alone) == [-3, -4]


def test_every_auto_of_a_deepspeed_file_is_listed_at_once(tmp_path):
    text = """
    gradient_clipping: auto
    train_batch_size: auto
    gradient_accumulation_steps: auto
    optimizer: {type: SGD, params: {lr: auto}}
    scheduler: {type: WarmupLR, params: {warmup_min_lr: auto, warmup_max_lr: auto}}
    """
    overrides = dict.fromkeys(advised_overrides(refusal(tmp_path, text, "deepspeed")), 1)
    tx = load(tmp_path, "a.yaml", text, dialect="deepspeed", overrides=overrides)
    np.testing.assert_allclose(first_step(tx), [-0.6, -0.8], rtol=1e-6)


MMENGINE = "optim_wrapper: {optimizer: {type: SGD, lr: 1}}\nparam_scheduler: "
BY_BATCH = "by_epoch: false, end: 9"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DEEPSPEED + "scheduler: {type: WarmupLR}", "default was 0.001"),
        (DEEPSPEED + "scheduler: {type: WarmupLR, params: {warmup_type: Linear}}", "'log' or"),
        (ADAMW + "scheduler: {name: LinearLR, args: {last_epoch: 4}}", "use from_torch"),
        (MMENGINE + "{type: StepLR, step_size: 1}\ntrain_cfg: {by_epoch: false}", "has none"),
        (MMENGINE + "{type: StepLR}\ndefault_hooks: {param_scheduler: null}", "turns off the hook"),
        (MMENGINE + "{type: PolyLR, by_epoch: false}", "needs its end"),
        (MMENGINE + "{type: LinearMomentum}", "'LinearMomentum' is none of"),
        (
            MMENGINE
            + f"[{{type: LinearLR, {BY_BATCH}}}, {{type: PolyLR, eta_min: 0.1, {BY_BATCH}}}]",
            "no closed form",
        ),
        (
            "optim_wrapper: {optimizer: {type: SGD}, clip_grad: {max_norm: 1, norm_type: inf}}",
            "norm_type",
        ),
    ],
)
def test_a_setting_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    assert cause in refusal(tmp_path, text, "deepspeed" if DEEPSPEED in text else "torch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps_per_epoch": 3}, "Leave out steps_per_epoch"),
        (
            {"overrides": {"optimiser/amsgrad": True}},
            "'optimiser/amsgrad', and the file has nothing there",
        ),
        ({"overrides": {"scheduler": None}}, "'scheduler', and the file has nothing there"),
        ({"overrides": {"optimizer/lr": ...}}, "Write the run's value in its place"),
        ({"overrides": {"optimizer/_target_": None}}, "no optimizer was found among the keys"),
        ({"overrides": ["lr=1"]}, "must be a dict from paths to values"),
    ],
)
def test_an_argument_that_would_do_nothing_is_an_error(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(tmp_path, "a.yaml", ADAMW, dialect="torch", **options)


def test_an_override_supplies_a_reference_and_leaves_an_alias_alone(tmp_path):
    text = "a: &x {lr: '${oc.env:LR}'}\noptimizer: {name: AdamW, args: *x}"
    overrides = {"optimizer/args/lr": 0.002}
    with pytest.raises(ValueError, match=r"overrides=\{'optimizer/args/lr': \.\.\.\}"):
        load(tmp_path, "a.yaml", text, dialect="torch")
    assert "\n  a/lr is beside" in refusal(tmp_path, text, overrides=overrides)
    assert (
        load(tmp_path, "a.yaml", text, dialect="torch", overrides={**overrides, "a": None}) == ALONE
    )


@pytest.mark.parametrize(
    ("version", "name", "options", "want"),
    [
        ("2.2.4", "SGD", {"clipnorm": 1}, [-0.6, -0.8]),
        ("2.3.1", "SGD", {"clipnorm": 1, "clipvalue": 0.7}, [-0.6, -0.7]),
        ("2.2.4-tf", "SGD", {"clipnorm": 1}, [-1, -1]),
        ("2.4.0", "SGD", {"clipnorm": 1}, [-1, -1]),
        ("2.10.0", "SGD", {"clipnorm": 1}, [-1, -1]),
        ("2.2.4", "Adagrad", {}, [-1, -1]),
    ],
)
def test_stand_alone_keras_clips_the_global_norm(tmp_path, version, name, options, want):
    node = {"class_name": name, "config": {"lr": 1, "decay": 0, **options}}
    text = json.dumps({"keras_version": version, "training_config": {"optimizer_config": node}})
    for at in None, "training_config/optimizer_config":
        tx = load(tmp_path, "a.json", text, dialect="keras", at=at)
        np.testing.assert_allclose(first_step(tx), want, rtol=1e-6)
        assert isinstance(tx, g.lazy) == (version not in ("2.2.4", "2.3.1"))


def test_an_old_keras_config_with_no_version_must_say_what_clipnorm_means():
    with pytest.raises(ValueError, match='Add "is_standalone": True or False'):
        imported("keras", "SGD", lr=1, clipnorm=1)
    tx = imported("keras", "SGD", lr=1, clipnorm=1, is_standalone=True)
    np.testing.assert_allclose(first_step(tx), [-0.6, -0.8], rtol=1e-6)


def test_an_imported_run_takes_sparse_steps_with_the_dense_numbers(tmp_path):
    text = json.dumps(next(x["file"] for x in RECORDED["runs"] if x["tool"] == "mmengine"))
    tx = load(tmp_path, "a.json", text, dialect="torch", steps_per_epoch=1)
    rows = [g.SparseRows([n], [2.0], 9) for n in range(6)]
    want, _ = run(tx, jnp.ones(9), [x.to_dense() for x in rows])
    tx = load(tmp_path, "a.json", text, dialect="torch", steps_per_epoch=1, catch_up=True)
    assert_close(g.flush(tx, *run(tx, jnp.ones(9), rows, jit=True))[0], want)


def test_the_advised_clip_acts_on_the_mean_of_the_batches(tmp_path):
    text = "optimizer: {name: SGD, args: {lr: 1}}\ngrad_clip: 1\ndefaults: [{trainer: large}]"
    message = refusal(tmp_path, text)
    assert "at 'trainer/gradient_clip_val'" in message
    overrides = {"trainer/gradient_clip_val": 1, "trainer/accumulate_grad_batches": 2}
    tx = load(
        tmp_path, "a.yaml", text, dialect="torch", overrides=advised_overrides(message) | overrides
    )
    assert run(tx, jnp.zeros(()), [jnp.array(10.0), jnp.array(-2.0)])[0] == -1
    assert tx.transforms[0].opt == g.chain(g.clip_by_global_norm(1), g.sgd(1))


def test_the_recipes_for_schedules_frozen_layers_and_groups(tmp_path):
    text = """
    optim_wrapper:
      optimizer: {type: SGD, lr: 1, weight_decay: 0.5}
      clip_grad: {max_norm: 1}
    """

    def loaded(**changes):
        overrides = {f"optim_wrapper/{key}": value for key, value in changes.items()}
        return load(tmp_path, "a.yaml", text, dialect="torch", overrides=overrides)

    halved = g.chain(loaded(), g.scale_by_schedule(lambda step: 0.5))
    np.testing.assert_allclose(first_step(halved), [-0.55, -0.65], rtol=1e-6)
    np.testing.assert_allclose(first_step(g.chain(g.freeze("a"), loaded())), [0, -1.5], rtol=1e-6)
    groups = {
        "no_decay": loaded(clip_grad=None, **{"optimizer/weight_decay": 0}),
        "rest": loaded(clip_grad=None),
    }
    tx = g.chain(g.clip_by_global_norm(1), g.partition(groups, {"no_decay": "a", "rest": "*"}))
    np.testing.assert_allclose(first_step(tx), [-0.6, -1.3], rtol=1e-6)
