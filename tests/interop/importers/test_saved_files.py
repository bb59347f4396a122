"""Loading the optimizer from a file that describes a whole model or training run."""

import json
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.interop.importers.loading import imported, load
from tests.recorded import DATA
from tests.runs import assert_close, dense, normal, run, sparse_gradients

TORCH = imported("torch", "AdamW", lr=0.002)
KERAS = imported("keras", "Adam", learning_rate=0.002)
FILES = {
    "model.json": ("keras", KERAS),
    "keras3_config.json": ("keras", KERAS),
    "hydra_optax.yaml": ("gradtx", g.adamw(0.002)),
    "hydra_torch.yaml": ("torch", TORCH),
    "lightning.yaml": ("torch", TORCH),
    "torchtune.yaml": ("torch", TORCH),
    "mmengine.json": ("torch", imported("torch", "SGD", lr=0.002)),
    "deepspeed.json": ("deepspeed", imported("torch", "AdamW", lr=0.002, weight_decay=0)),
}


@pytest.mark.parametrize("name", FILES)
def test_the_optimizer_is_found_and_a_wrong_dialect_names_the_right_one(name):
    dialect, want = FILES[name]
    assert g.load_config(DATA / "saved" / name, dialect) == want
    for other in {"gradtx", "torch", "keras", "tfjs"} - {dialect}:
        with pytest.raises(ValueError, match=f"Pass dialect='{dialect}'"):
            g.load_config(DATA / "saved" / name, other)


def test_a_bare_config_of_another_dialect_is_told_which_would_read_it():
    with pytest.raises(ValueError, match="pass dialect='keras'"):
        imported("torch", "Adam", beta_1=0.5)


GAN = """
lr: 2e-3
model:
  encoder: {_target_: my.models.CLIP, type: clip}
  optimizers:
  - {_target_: torch.optim.AdamW, _partial_: true, lr: "${lr}"}
  - {_target_: torch.optim.Adam, betas: !!python/tuple [0.5, 0.9]}
"""


def test_several_optimizers_are_listed_for_at(tmp_path):
    with pytest.raises(ValueError, match="at='model/optimizers/0', at='model/optimizers/1'"):
        load(tmp_path, "a.yaml", GAN, dialect="torch")
    with pytest.raises(ValueError, match=r"nothing at 'optimizer'\. Pick one"):
        load(tmp_path, "a.yaml", GAN, dialect="torch", at="optimizer")
    got = [load(tmp_path, "a.yaml", GAN, dialect="torch", at=f"model/optimizers/{n}") for n in "01"]
    assert got == [TORCH, imported("torch", "Adam", betas=[0.5, 0.9])]


def test_a_class_alone_has_its_defaults(tmp_path):
    got = load(tmp_path, "a.yaml", "model: {optimizer: torch.optim.Adam}", dialect="torch")
    assert got == imported("torch", "Adam")


def test_a_hydra_chain_of_optaxs_names_is_read_with_its_schedule(tmp_path):
    text = """
    tx:
      _target_: optax.chain
      _args_:
      - {_target_: optax.clip_by_global_norm, _args_: [1.0]}
      - _target_: optax.sgd
        learning_rate: {_target_: optax.schedules.cosine_decay_schedule, _args_: [0.1, 9]}
    """
    want = g.chain(g.clip_by_global_norm(1.0), g.sgd(g.cosine_decay_schedule(0.1, 9)))
    assert load(tmp_path, "a.yaml", text) == want


def test_a_schedule_that_the_optimizer_refers_to_is_not_lost(tmp_path):
    text = """
    schedule: {_target_: optax.cosine_decay_schedule, init_value: 0.1, decay_steps: 9}
    tx: {_target_: optax.sgd, learning_rate: "${schedule}"}
    """
    assert load(tmp_path, "a.yaml", text) == g.sgd(g.cosine_decay_schedule(0.1, 9))


@pytest.mark.parametrize(
    ("node", "dialect", "message"),
    [
        ({"_target_": "os.system", "command": "true"}, "torch", "os.system is not supported"),
        ({"_target_": "transformers.AdamW"}, "torch", "transformers.AdamW is not supported"),
        ({"_target_": "torch.optim.LBFGS"}, "torch", "real torch class, but is not supported"),
        ({"_target_": "torch.optim.SGD", "lr": "${base.lr}"}, "torch", "does not resolve"),
        ({"_target_": "torch.optim.SGD", "lr": "${.lr}"}, "torch", "does not resolve"),
        ({"type": "AdamW", "params": {"lr": "auto"}}, "deepspeed", "TrainingArguments"),
        ({"class_name": "Adafactor"}, "keras", "real keras class, but is not supported"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, node, dialect, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "a.json", json.dumps({"optimizer": node}), dialect=dialect)


@pytest.mark.parametrize(
    ("options", "kind", "decay"),
    [
        ({"weight_decay": 0.1}, "AdamW", 0.1),
        ({"weight_decay": 0.1, "adam_w_mode": False}, "Adam", 0.1),
        ({"torch_adam": True}, "AdamW", 0.01),
    ],
)
def test_deepspeeds_adam_decouples_the_decay_by_default(options, kind, decay):
    tx = g.from_config({"type": "Adam", "params": options}, "deepspeed")
    assert tx == imported("torch", kind, weight_decay=decay)
    assert g.from_config(g.to_config(tx, dialect="deepspeed"), "deepspeed") == tx


def test_keras_2s_spellings_are_read():
    assert imported("keras", "Custom>Adam", learning_rate=0.002, is_legacy_optimizer=False) == KERAS
    assert imported("keras", "Adam", lr=0.002, epsilon=None) == KERAS
    with pytest.raises(ValueError, match="duplicate key"):
        imported("keras", "Adam", lr=0.002, learning_rate=0.1)


def test_tensorflows_adam_takes_its_powers():
    inputs = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-7}
    want = imported("tensorflow", "ResourceApplyAdam", **inputs)
    inputs |= {"beta1_power": 0.9, "beta2_power": 0.99}
    assert imported("tensorflow", "ResourceApplyAdam", **inputs) == want


def test_tensorflows_adam_from_a_later_step_is_refused_and_resumes_as_the_error_says():
    inputs = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-7}
    powers = {"beta1_power": 0.9**4, "beta2_power": 0.99**4}
    with pytest.raises(ValueError, match=r"from a later step.*count=steps_taken, mu=m, nu=v"):
        imported("tensorflow", "ResourceApplyAdam", **inputs, **powers)
    tx = imported("tensorflow", "ResourceApplyAdam", **inputs)
    params, m, v = ({"w": jnp.full(2, x)} for x in (1.0, 0.3, 0.2))
    state = g.tree.set(tx.init(params), count=3, mu=m, nu=v)
    rate = 0.1 * np.sqrt(1 - powers["beta2_power"]) / (1 - powers["beta1_power"])
    want = -rate * (0.9 * 0.3 + 0.1 * 2) / (np.sqrt(0.99 * 0.2 + 0.01 * 4) + 1e-7)
    assert_close(tx.update({"w": jnp.full(2, 2.0)}, state)[0]["w"], np.full(2, want))


@pytest.mark.parametrize("added", [{"initial_lr": 0.1}, {"initial_lr": 0.002, "max_lr": 0.1}])
def test_a_group_whose_rate_a_scheduler_has_set_is_refused(added):
    with pytest.raises(ValueError, match=r"from_torch.*lr=0.002, remove \['initial_lr'"):
        imported("torch", "AdamW", lr=0.002, **added)


def test_a_group_at_its_initial_rate_is_imported():
    assert imported("torch", "AdamW", lr=0.002, initial_lr=0.002) == TORCH


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dialect", "name", "options", "densifies"),
    [
        ("torch", "SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}, False),
        ("torch", "AdamW", {"lr": 0.1}, False),
        ("torch", "Adagrad", {"lr_decay": 0.5}, False),
        ("torch", "Adam", {"weight_decay": 0.1}, True),
        ("torch", "NAdam", {}, True),
        ("keras", "AdamW", {"learning_rate": 0.1}, False),
        ("keras", "SGD", {"use_ema": True}, True),
        ("keras", "Adam", {"clipnorm": 1.0}, False),
        ("keras", "Ftrl", {"learning_rate": 0.1}, True),
        ("tfjs", "Adamax", {"decay": 0.1}, False),
        ("gradtx", "rmsprop", {"learning_rate": 0.1, "momentum": 0.5}, False),
    ],
)
def test_catch_up_gives_rows_the_dense_numbers(dialect, name, options, densifies):
    config = {"class_name": name, "config": options}
    with warnings.catch_warnings(record=True, action="always") as caught:
        tx = g.from_config(config, dialect, catch_up=True)
    assert ("densify" in repr(tx)) == densifies == any("densify" in str(x.message) for x in caught)
    table, rows = normal(0, 300, 3), sparse_gradients(5, 300, 2)
    want, _ = run(g.from_config(config, dialect), table, [x.to_dense() for x in rows], jit=True)
    assert_close(g.flush(tx, *run(tx, table, rows, jit=True))[0], want)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dialect", "name", "options"),
    [
        ("torch", "AdamW", {"lr": 0.1}),
        ("torch", "SGD", {"lr": 0.1, "momentum": 0.9}),
        ("torch", "Adagrad", {"lr_decay": 0.5}),
        ("torch", "NAdam", {}),
        ("keras", "Adam", {"clipnorm": 1.0}),
        ("keras", "SGD", {"momentum": 0.9, "use_ema": True}),
        ("keras", "Adam", {"is_legacy_optimizer": True}),
        ("tfjs", "Adamax", {"decay": 0.1}),
        ("bigdl", "Adam", {}),
        ("tensorflow", "ResourceApplyMomentum", {"lr": 0.1, "momentum": 0.9}),
    ],
)
def test_without_catch_up_rows_get_the_dense_numbers_and_no_warning(dialect, name, options):
    tx, table, rows = (
        imported(dialect, name, **options),
        normal(0, 30, 3),
        sparse_gradients(4, 30, 2),
    )
    assert_close(run(tx, table, rows), run(tx, table, dense(rows)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dialect", "name", "options"),
    [
        ("torch", "SparseAdam", {}),
        ("keras", "SGD", {"momentum": 0.9, "is_legacy_optimizer": True}),
        ("tensorflow", "ResourceSparseApplyMomentum", {"lr": 0.1, "momentum": 0.9}),
    ],
)
def test_an_optimizer_that_is_lazy_in_its_framework_is_imported_lazy(dialect, name, options):
    tx, rows = imported(dialect, name, **options), [g.SparseRows([n], [1.0], 3) for n in (0, 1)]
    assert isinstance(tx, g.lazy)
    assert run(tx, jnp.zeros(3), rows)[0][0] == run(tx, jnp.zeros(3), rows[:1])[0][0] < 0


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {}), ("AdamW", {"maximize": True}), ("SparseAdam", {}), ("Adafactor", {})],
)
def test_a_complex_leaf_is_refused(name, options):
    tx, params = imported("torch", name, **options), {"z": jnp.ones(2, complex)}
    with pytest.raises(ValueError, match=r"'z' is complex.*real arrays"):
        run(g.chain(g.scale(2.0), tx), params, [params])
    with pytest.raises(ValueError, match=r"'z' is complex.*real arrays"):
        g.TrainState.create(params=params, tx=tx).minimize(lambda x: abs(x["z"]).sum())


@pytest.mark.parametrize("catch_up", [False, True])
def test_a_complex_table_is_refused_in_a_sparse_step(catch_up):
    tx = g.from_config({"class_name": "AdamW"}, "torch", catch_up=catch_up)
    state = g.TrainState.create(params={"z": jnp.ones((5000, 2), complex)}, tx=tx)
    with pytest.raises(ValueError, match="'z' is complex"):
        state.minimize(lambda x, ids: abs(x["z"][ids]).sum(), jnp.array([1, 2]))


def test_the_two_parts_of_a_complex_leaf_get_pytorchs_step_and_sgd_takes_it_whole():
    tx = imported("torch", "Adam", lr=0.1)
    assert_close(run(tx, jnp.zeros(2), [jnp.array([3.0, 4.0])])[0], jnp.full(2, -0.1))
    tx = imported("torch", "SGD", lr=0.1, momentum=0.5)
    assert_close(run(tx, jnp.zeros((), complex), [jnp.array(3 + 4j)] * 2)[0], -0.75 - 1j)
