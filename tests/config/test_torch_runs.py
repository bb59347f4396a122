"""PyTorch runs resumed in JAX, compared with the steps that PyTorch itself took next."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from gradtx.testing import check_contract
from tests.data.recorders.torch_runs import AFTER, BEFORE, gradient
from tests.recorded import cases
from tests.runs import assert_close

RUNS = cases("torch_runs")


def label(run):
    return f"{run['class_name']}-{run.get('scheduler', {}).get('class_name')}"


def recorded_run(name):
    return copy.deepcopy(next(run for run in RUNS if label(run) == name))


def as_flax(arrays):
    """PyTorch's arrays as a Flax model has them."""
    tree = {}
    for path, array in arrays.items():
        *layer, name = path.split("/")
        array = np.float32(array).T if name == "kernel" and np.ndim(array) == 2 else array
        array = np.transpose(array, (2, 1, 0)) if np.ndim(array) == 3 else array
        (tree.setdefault(layer[0], {}) if layer else tree)[name] = jnp.asarray(array)
    return tree


def resumed(run, **changes):
    arguments = {key: run.get(key) for key in ("class_name", "state_dict", "names", "scheduler")}
    arguments |= {"params": as_flax(run["params"]), "transposed": "*/kernel"}
    return g.from_torch(**arguments | changes)


def check_next_steps(run, tx, state):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        params = g.apply_updates(carry[0], updates)
        return (params, state), params

    steps = range(BEFORE, BEFORE + AFTER)
    grads = [as_flax({name: gradient(name, n) for name in run["names"]}) for n in steps]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *grads)
    history = jax.device_get(jax.lax.scan(step, (as_flax(run["params"]), state), stacked)[1])
    for done, want in run["after"].items():
        assert_close(jax.tree.map(lambda x, n=int(done): x[n - 1], history), as_flax(want), 5e-5)


@g.register
def harmonic(step):
    return 1 / (1 + step)


@pytest.mark.exhaustive
@pytest.mark.parametrize("run", RUNS, ids=label)
def test_the_next_steps_are_pytorchs_after_a_trip_through_json(run):
    if label(run).endswith("LambdaLR"):
        run = {**run, "scheduler": harmonic}
    tx, state = resumed(run)
    twin = g.from_config(json.loads(json.dumps(g.to_config(tx), allow_nan=False)))
    assert twin == tx
    check_next_steps(run, twin, state)


@pytest.mark.slow
def test_a_function_stands_for_any_scheduler_as_the_errors_say():
    run = recorded_run("AdamW-LambdaLR")
    with pytest.raises(ValueError, match=r'does not say what its rates are.*"schedule": function'):
        resumed(run)
    with pytest.raises(ValueError, match="CyclicLR is a real PyTorch scheduler, but is not"):
        resumed(run, scheduler={**run["scheduler"], "class_name": "CyclicLR"})
    check_next_steps(run, *resumed(run, scheduler={**run["scheduler"], "schedule": harmonic}))


def test_a_function_in_place_of_a_momentum_cycle_gives_a_warning():
    run = recorded_run("AdamW-OneCycleLR")
    for group in run["state_dict"]["param_groups"]:
        group["lr"] = group["initial_lr"] * harmonic(BEFORE)
    with pytest.warns(UserWarning, match="cycles the momentum"):
        resumed(run, scheduler=harmonic)


def test_a_chained_scheduler_is_refused_and_gives_a_function_its_count():
    run = recorded_run("AdamW-LambdaLR")
    chained = {
        "class_name": "ChainedScheduler",
        "config": {"_schedulers": [{"last_epoch": BEFORE}]},
    }
    with pytest.raises(ValueError, match="ChainedScheduler is a real"):
        resumed(run, scheduler=chained)
    check_next_steps(run, *resumed(run, scheduler={**chained, "schedule": harmonic}))


def test_states_that_do_not_say_enough_are_refused():
    run = recorded_run("AdamW-CosineAnnealingWarmRestarts")
    run["scheduler"]["config"]["T_cur"] = 4.0
    with pytest.raises(ValueError, match="fractions of an epoch"):
        resumed(run)
    run = recorded_run("AdamW-SequentialLR")
    state = run["scheduler"]["config"]
    state["_schedulers"][0] = copy.deepcopy(state)
    with pytest.raises(ValueError, match="starts with another SequentialLR"):
        resumed(run)


def test_a_buffer_that_is_left_from_an_earlier_momentum_is_not_used():
    saved = saved_momentum([5.0])
    saved["param_groups"][0]["momentum"] = 0
    tx, state = g.from_torch("SGD", saved, {"w": jnp.ones(1)}, ["w"])
    assert tx.update({"w": jnp.ones(1)}, state)[0]["w"] == -1


def test_sgd_has_no_count_so_a_functions_step_comes_from_the_rate():
    def imported(multiplier):
        group = {"lr": 0.025, "initial_lr": 0.1, "params": [0]}
        saved = {"state": {}, "param_groups": [group]}
        return g.from_torch("SGD", saved, {"w": 0.0}, ["w"], scheduler=multiplier)

    tx, state = imported(harmonic)
    assert_close(tx.update({"w": 1.0}, state)[0]["w"], -0.025)
    with pytest.raises(ValueError, match="keeps no step count"):
        imported(lambda step: jnp.where(step < 3, 1, 0.25))


def test_a_scheduler_that_may_step_once_an_epoch_is_not_guessed_at():
    run = copy.deepcopy(next(x for x in RUNS if x.get("scheduler", {}).get("steps_per_epoch") == 3))
    del run["scheduler"]["steps_per_epoch"]
    with pytest.raises(ValueError, match=r"taken 2 steps, but the optimizer 7.*steps_per_epoch"):
        resumed(run)
    run = recorded_run("SGD-MultiStepLR")
    del run["scheduler"]["steps_per_epoch"]
    with pytest.warns(UserWarning, match="steps_per_epoch"):
        resumed(run)


def test_a_missing_or_mismatched_scheduler_is_loud():
    run = recorded_run("AdamW-LinearLR")
    with pytest.warns(UserWarning, match="A scheduler has set"):
        resumed(run, scheduler=None)
    with pytest.raises(ValueError, match="state of LinearLR, and not of StepLR"):
        resumed(run, scheduler={**run["scheduler"], "class_name": "StepLR"})
    run["state_dict"]["param_groups"][1]["lr"] /= 2
    with pytest.raises(ValueError, match="gives group 1 the rate"):
        resumed(run)


NAMES = ["dense/kernel", "dense/bias", "conv/kernel", "table"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transposed": None}, r"'conv/kernel' has shape \(2, 3, 2\)|Select it with transposed"),
        ({"transposed": ["*/kernel", "table"]}, "'table' has shape.*Leave it out of transposed"),
        ({"names": NAMES[::-1]}, "Check the order of names"),
        ({"names": NAMES[:3]}, "3 paths, but the optimizer has 4"),
        ({"names": [*NAMES[:3], "tabel"]}, "Did you mean 'table'"),
        ({"names": [*NAMES[:3], NAMES[0]]}, "twice"),
        ({"class_name": "Adamax"}, "has no 'exp_inf'.*class_name"),
        ({"class_name": "ASGD"}, "ASGD is a real torch class, but is not supported"),
        ({"state_dict": {"model": {}, "optimizer": {}}}, "often under 'optimizer'"),
    ],
)
def test_what_does_not_fit_is_an_error(changes, message):
    with pytest.raises(ValueError, match=message):
        resumed(recorded_run("SparseAdam-None"), **changes)


def saved_momentum(buffer):
    group = {"lr": 1.0, "momentum": 0.5, "params": [0]}
    return {"state": {0: {"momentum_buffer": buffer}}, "param_groups": [group]}


def test_a_square_kernel_that_is_not_transposed_gives_a_warning():
    with pytest.warns(UserWarning, match="'kernel' is square"):
        g.from_torch("SGD", saved_momentum(np.eye(2)), {"kernel": jnp.eye(2)}, ["kernel"])


def test_leaves_that_pytorch_did_not_train_are_frozen():
    params = {"a": {"w": jnp.ones(2)}, "b": jnp.ones(2), "n": jnp.array(3)}
    tx, state = g.from_torch("torch.optim.SGD", saved_momentum([2, 4]), params, ["a.w"])
    new, _ = g.apply_gradients(tx, params, {**params, "n": None}, state)
    assert_close(new, {**params, "a": {"w": jnp.array([-1.0, -2.0])}})


def test_with_catch_up_untouched_rows_go_on_with_their_saved_momentum():
    table = {"t": jnp.zeros(300)}
    tx, state = g.from_torch("SGD", saved_momentum(np.ones(300)), table, ["t"], catch_up=True)
    for _ in range(2):
        table, state = g.apply_gradients(tx, table, {"t": g.SparseRows([0], [0.0], 300)}, state)
    assert_close(g.flush(tx, table, state)[0]["t"], jnp.full(300, -0.75))


@pytest.mark.slow
def test_pytorchs_adafactor_keeps_the_contract():
    check_contract(g.from_config({"class_name": "Adafactor"}, "torch"))
