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
from tests.interop.importers.loading import imported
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
        assert_close(jax.tree.map(lambda x, n=int(done): x[n - 1], history), as_flax(want), 4e-6)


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


def test_a_function_in_place_of_a_momentum_cycle_needs_one_for_the_momentum():
    def one_cycle(*levels):
        return lambda step: jnp.interp(
            jnp.float32(step), jnp.array([0, 7.4, 27]), np.float32(levels)
        )

    run = recorded_run("SGD-OneCycleLR")
    scheduler = {**run["scheduler"], "schedule": one_cycle(1, 25, 1e-4)}
    with pytest.raises(ValueError, match=r'cycles the momentum.*"momentum": function'):
        resumed(run, scheduler=scheduler)
    with pytest.raises(ValueError, match="the momentum itself"):
        resumed(run, scheduler={**scheduler, "momentum": one_cycle(1, 0.9, 1)})
    scheduler["momentum"] = one_cycle(0.95, 0.85, 0.95)
    check_next_steps(run, *resumed(run, scheduler=scheduler))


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
    def with_function(multiplier):
        group = {"lr": 0.025, "initial_lr": 0.1, "params": [0]}
        saved = {"state": {}, "param_groups": [group]}
        return g.from_torch("SGD", saved, {"w": 0.0}, ["w"], scheduler=multiplier)

    tx, state = with_function(harmonic)
    assert_close(tx.update({"w": 1.0}, state)[0]["w"], -0.025)
    with pytest.raises(ValueError, match="keeps no step count"):
        with_function(lambda step: jnp.where(step < 3, 1, 0.25))


def test_a_scheduler_that_may_step_once_an_epoch_is_not_guessed_at():
    run = copy.deepcopy(next(x for x in RUNS if x.get("scheduler", {}).get("steps_per_epoch") == 3))
    del run["scheduler"]["steps_per_epoch"]
    with pytest.raises(
        ValueError, match=r"taken 2 steps, and the optimizer has taken 7.*steps_per_epoch"
    ):
        resumed(run)
    run = recorded_run("SGD-MultiStepLR")
    del run["scheduler"]["steps_per_epoch"]
    with pytest.raises(ValueError, match=r"has no step count.*steps_per_epoch"):
        resumed(run)


def halved_each_epoch(class_name, state, epoch, **keys):
    group = {"lr": 0.5**epoch, "initial_lr": 1.0, "params": [0]}
    config = {"gamma": 0.5, "base_lrs": [1.0], "last_epoch": epoch}
    scheduler = {"class_name": "ExponentialLR", "config": config, **keys}
    saved = {"state": state, "param_groups": [group]}
    return g.from_torch(class_name, saved, {"w": 0.0}, ["w"], scheduler=scheduler)


@pytest.mark.parametrize(("steps", "epoch"), [(0, 0), (1, 0), (2, 1), (3, 6)])
def test_counts_that_fit_several_epoch_lengths_are_refused(steps, epoch):
    state = {0: {"step": steps, "sum": 1.0}}
    with pytest.raises(ValueError, match='Add "steps_per_epoch"'):
        halved_each_epoch("Adagrad", state, epoch)
    tx, state = halved_each_epoch("Adagrad", state, epoch, steps_per_epoch=1)
    assert_close(g.hyperparams(tx, state)["learning_rate"], 0.5**epoch)


def test_the_step_in_an_epoch_must_be_given_if_the_counts_do_not_show_it():
    for class_name, state in ("SGD", {}), ("Adagrad", {0: {"step": 9, "sum": 1.0}}):
        with pytest.raises(ValueError, match='Add "step_in_epoch"'):
            halved_each_epoch(class_name, state, 1, steps_per_epoch=3)
    with pytest.raises(ValueError, match="must be below steps_per_epoch"):
        halved_each_epoch("SGD", {}, 1, steps_per_epoch=3, step_in_epoch=3)
    for step, rates in (0, [0.5, 0.5, 0.5, 0.25]), (2, [0.5, 0.25, 0.25, 0.25, 0.125]):
        tx, state = halved_each_epoch("SGD", {}, 1, steps_per_epoch=3, step_in_epoch=step)
        for rate in rates:
            updates, state = tx.update({"w": 1.0}, state)
            assert_close(updates["w"], -rate)


def test_a_scheduled_run_needs_its_scheduler_even_before_the_rate_has_changed():
    saved = saved_momentum([2.0])
    saved["param_groups"][0]["initial_lr"] = 1.0
    with pytest.raises(ValueError, match=r"scheduler=.*remove \['initial_lr'\]"):
        g.from_torch("SGD", saved, {"w": jnp.ones(1)}, ["w"])
    del saved["param_groups"][0]["initial_lr"]
    tx, state = g.from_torch("SGD", saved, {"w": jnp.ones(1)}, ["w"])
    assert tx.update({"w": jnp.ones(1)}, state)[0]["w"] == -2


def test_a_mismatched_scheduler_is_refused():
    run = recorded_run("AdamW-LinearLR")
    with pytest.raises(ValueError, match="state of LinearLR, and not of StepLR"):
        resumed(run, scheduler={**run["scheduler"], "class_name": "StepLR"})
    run["state_dict"]["param_groups"][1]["lr"] /= 2
    with pytest.raises(ValueError, match="gives group 1 the rate"):
        resumed(run)


NAMES = ["dense/kernel", "dense/bias", "conv/kernel", "table"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transposed": False}, r"'conv/kernel' has shape \(2, 3, 2\)|Select it with transposed"),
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


@pytest.mark.parametrize("shape", [(2, 2), (2, 3, 2)])
def test_a_layout_that_the_shape_hides_must_be_stated(shape):
    buffer = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    params = {"w": jnp.zeros(shape)}
    with pytest.raises(ValueError, match=r"layout of 'w'.*transposed=False"):
        g.from_torch("SGD", saved_momentum(buffer), params, ["w"])
    for transposed, want in ("w", buffer.T), (False, buffer), ([], buffer):
        tx, state = g.from_torch(
            "SGD", saved_momentum(buffer), params, ["w"], transposed=transposed
        )
        assert_close(tx.update(params, state)[0]["w"], -0.5 * want)
    g.from_torch("SGD", saved_momentum(None), params, ["w"])  # With no state, it has no effect.


def test_globs_may_not_overlook_a_square_kernel():
    buffer = np.float32([[0, 2], [0, 0]])
    params = {name: {"w": jnp.zeros((2, 2))} for name in "ab"} | {"table": jnp.zeros((2, 2))}
    saved = {
        "state": {n: {"momentum_buffer": buffer} for n in range(3)},
        "param_groups": [{"lr": 1.0, "momentum": 0.5, "params": [0, 1, 2]}],
    }

    def step(transposed):
        tx, state = g.from_torch(
            "SGD", saved, params, ["a/w", "b/w", "table"], transposed=transposed
        )
        return tx.update(params, state)[0]["b"]["w"]

    with pytest.raises(ValueError, match=r"layout of 'b/w' is.*'!' and its path"):
        step("a/w")
    assert_close(step(["a/w", "b/w"]), -0.5 * buffer.T)
    assert_close(step(["a/w", "!b/w"]), -0.5 * buffer)
    assert_close(step({"a": True, "b": False, "table": False}), -0.5 * buffer)


@pytest.mark.parametrize(("transposed", "factor"), [(False, 2), ("w", 1)])
def test_muon_needs_the_layout_of_a_matrix_that_has_no_state(transposed, factor):
    """With no iterations, the step is the unit gradient times sqrt(max(1, outputs / inputs))."""
    options, params = {"lr": 1.0, "weight_decay": 0, "ns_steps": 0}, {"w": jnp.ones((4, 1))}
    saved = {"state": {}, "param_groups": [{**options, "params": [0]}]}
    with pytest.raises(ValueError, match="transposed=False"):
        g.from_torch("Muon", saved, params, ["w"])
    with pytest.raises(ValueError, match='Add "transposed" to its options'):
        imported("torch", "Muon", **options)
    configured = imported("torch", "Muon", **options, transposed=transposed)
    assert g.from_config(json.loads(json.dumps(g.to_config(configured)))) == configured
    for tx in configured, g.from_torch("Muon", saved, params, ["w"], transposed=transposed)[0]:
        updates, _ = tx.update(params, tx.init(params), params)
        assert_close(updates["w"], np.full((4, 1), -0.5 * factor))


def test_muon_that_matches_adamws_rms_is_the_same_in_both_layouts():
    tx, grad = imported("torch", "Muon", adjust_lr_fn="match_rms_adamw"), gradient("table", 0)
    straight, turned = (tx.update(x, tx.init(x), x)[0] for x in (grad, grad.T))
    assert_close(straight, turned.T)


def test_adafactor_needs_a_convolution_in_pytorchs_layout_even_with_no_state():
    saved, params = {"state": {}, "param_groups": [{"params": [0]}]}, {"w": jnp.ones((2, 3, 4))}
    with pytest.raises(ValueError, match="transposed=False"):
        g.from_torch("Adafactor", saved, params, ["w"])
    with pytest.raises(ValueError, match="Keep that leaf in PyTorch's layout"):
        g.from_torch("Adafactor", saved, params, ["w"], transposed="w")
    g.from_torch("Adafactor", saved, params, ["w"], transposed=False)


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
    (rule,) = imported("torch", "Adafactor").transforms  # The import refuses complex leaves.
    check_contract(rule)
