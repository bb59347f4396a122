"""The state of an optimizer from ``gradtx.optax`` is optax's, at every step."""

import collections
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradtx
from gradtx import optax as ours
from tests.interop.optax.programs import PROGRAMS, falling, program_name
from tests.runs import assert_close, assert_equal, normal, run, tree

pytestmark = pytest.mark.usefixtures("standard_promotion")
GRADS = [tree(seed) for seed in range(1, 8)]


def numbers(state):
    is_key = lambda x: jnp.issubdtype(jnp.asarray(x).dtype, jax.dtypes.prng_key)  # noqa: E731
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)


def assert_same_form(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    types = [[(x.shape, x.dtype) for x in jax.tree.leaves(each)] for each in (got, want)]
    assert types[0] == types[1]


def assert_interchangeable(program, params, grads, part=lambda state: state, **extra):
    """Each library resumes the other's run half way."""
    mine, theirs, half = program(ours), program(optax), len(grads) // 2
    assert isinstance(mine, optax.GradientTransformationExtraArgs | optax.MultiSteps)
    assert_same_form(mine.init(params), theirs.init(params))
    assert_close(numbers(mine.init(params)), numbers(theirs.init(params)))

    def resumed(first, second):
        start, state = run(first, params, grads[:half], **extra)
        return run(second, start, grads[half:], state, **extra)

    want = resumed(theirs, theirs)
    for got in resumed(theirs, mine), resumed(mine, theirs):
        assert_same_form(got, want)
        assert_close(got[0], want[0])
        assert_close(*(numbers(part(state)) for _, state in (got, want)))


@pytest.mark.exhaustive("adamw1", "sgd1", "partition0", "MultiSteps0", "Injected0")
@pytest.mark.parametrize("program", PROGRAMS, ids=program_name)
def test_either_library_resumes_the_others_run(program):
    has_frozen_moments = "freeze(" in repr(program(gradtx))  # optax goes on updating those.
    assert_interchangeable(program, tree(0), GRADS, lambda x: () if has_frozen_moments else x)


def layers(seed):
    return {"encoder": tree(seed), "head": {"w": normal(seed + 5, 3, 2), "t": normal(seed + 7)}}


BY_PREFIX = {"encoder": "a", "head": "b"}
NESTED = {
    "prefix labels": lambda m: m.partition({"a": m.adam(falling), "b": m.novograd(0.1)}, BY_PREFIX),
    "optax's own under a prefix": lambda m: m.partition(
        {"a": m.chain(m.clip(1.0), m.contrib.adopt(0.1)), "b": m.contrib.acprop(0.1)}, BY_PREFIX
    ),
    "optax's own mask": lambda m: m.chain(
        optax.masked(optax.trace(0.9), {"encoder": False, "head": True}), m.adam(0.1)
    ),
    "an empty group": lambda m: m.partition(
        {"a": m.sgd(0.1), "b": m.lion(0.1), "c": m.adam(0.1), "d": m.contrib.adopt(0.1)}, BY_PREFIX
    ),
    "chains in chains": lambda m: m.chain(
        m.chain(m.scale_by_schedule(falling), m.adam(0.5)), m.apply_every(2), m.adam(falling)
    ),
    "wrappers in wrappers": lambda m: m.apply_if_finite(
        m.MultiSteps(m.masked(m.inject_hyperparams(m.trace)(falling), True), 2), 3
    ),
    "inside optax's own": lambda m: m.flatten(m.chain(m.clip(1.0), m.adamw(falling))),
    "whole numbers injected": lambda m: m.inject_hyperparams(m.contrib.schedule_free)(
        m.sgd(0.1), 1, weight_lr_power=1
    ),
    "optax's own injected": lambda m: m.inject_hyperparams(m.contrib.adopt, "clip_value_fn")(0.1),
    "a mask of numbers": lambda m: m.adamw(0.1, mask=lambda _: {"encoder": 0, "head": 1.0}),
    "an injected key": lambda m: m.inject_hyperparams(m.noisy_sgd)(0.1, key=jax.random.key(3)),
    "Muon's axes": lambda m: m.contrib.muon(
        0.1,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: m.contrib.MuonDimensionNumbers(1, 0) if x.ndim == 2 else None, params
        ),
    ),
    "an injected dtype": lambda m: m.inject_hyperparams(m.adafactor, "min_dim_size_to_factor")(0.1),
    "a negative rate": lambda m: m.adamw(-0.1, weight_decay=0.3),
    "a negative schedule": lambda m: m.sgd(m.linear_schedule(-0.1, 0.1, 5), 0.9),
    "a negative injected rate": lambda m: m.inject_hyperparams(m.sgd)(-0.1),
}


@pytest.mark.exhaustive("optax's own under a prefix", "a negative rate")
@pytest.mark.parametrize("name", NESTED)
def test_nested_optimizers_and_parameters_too(name):
    def part(state):  # optax calls the dtype with the count, and keeps the result.
        return (state.hyperparams_states, state.inner_state) if "dtype" in name else state

    assert_interchangeable(NESTED[name], layers(0), [layers(seed) for seed in range(1, 7)], part)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "extra"),
    [
        (lambda m: m.polyak_sgd(0.5, falling), {"value": 2.0}),
        (lambda m: m.chain(m.sgd(0.1), m.contrib.reduce_on_plateau(0.5, 1)), {"value": 2.0}),
        (lambda m: m.contrib.reduce_on_plateau(accumulation_size=4), {"value": 2.0}),
        (
            lambda m: m.contrib.sam(m.adam(0.1), m.sgd(0.1, 0.5), opaque_mode=True),
            {"grad_fn": lambda params, _: params},
        ),
    ],
)
def test_optimizers_with_extra_arguments_too(program, extra):
    assert_interchangeable(program, tree(0), GRADS, **extra)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        lambda m: m.lbfgs(memory_size=3),
        lambda m: m.lbfgs(
            falling, 3, linesearch=m.scale_by_backtracking_linesearch(9, store_grad=True)
        ),
        lambda m: m.lbfgs(linesearch=optax.scale_by_zoom_linesearch(9)),
    ],
)
def test_lbfgs_takes_turns_with_optax(program, x64):
    def loss(x):
        return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def trained(*libraries):
        def step(tx, x, state):
            value, grad = ours.value_and_grad_from_state(loss)(x, state=state)
            updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
            return x + updates, state

        steps = [jax.jit(step, static_argnums=0), [program(x) for x in libraries]]
        x = jnp.zeros(4)
        state = steps[1][0].init(x)
        for n in range(9):
            x, state = steps[0](steps[1][n // 2 % len(libraries)], x, state)
        return x, state

    got, want = trained(ours, optax), trained(optax)
    assert_same_form(got, want)
    assert_close((got[0], got[1][0]), (want[0], want[1][0]), 1e-8)


@pytest.mark.slow
def test_lookahead_takes_optaxs_pair_of_weights():
    def trained(m):
        tx = m.lookahead(m.adam(0.1), 3, 0.5, reset_state=True)
        return run(tx, m.LookaheadParams.init_synced(tree(0)), GRADS)

    assert_same_form(trained(ours), trained(optax))
    assert_close(trained(ours), trained(optax))


def saved_and_restored(how, state, template, folder):
    if how == "flax":
        return serialization.from_bytes(template, serialization.to_bytes(state))
    if how == "pickle":
        return pickle.loads(pickle.dumps(jax.device_get(state)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", template)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["flax", "pickle", "orbax"])
@pytest.mark.parametrize("order", [(optax, ours), (ours, optax)], ids=["to gradtx", "to optax"])
def test_checkpoints_move_with_the_programs_own_code(how, order, tmp_path):
    def program(m):
        groups = {"a": m.inject_hyperparams(m.adamw)(falling), "b": m.adafactor(falling)}
        return m.chain(m.clip_by_global_norm(1.0), m.partition(groups, BY_PREFIX))

    (first, second), grads = map(program, order), [layers(seed) for seed in range(1, 5)]
    params, state = run(first, layers(0), grads[:2])
    state = saved_and_restored(how, state, second.init(params), tmp_path)
    assert_close(run(second, params, grads[2:], state)[0], run(first, layers(0), grads)[0])


EDITS = {
    "every count": lambda m, state: m.tree.set(state, count=1000),
    "the schedule's count": lambda m, x: (x[0], x[1], x[2]._replace(count=jnp.int32(50))),
    "Adam's count": lambda m, x: [x[0]._replace(count=0), *x[1:]],
    "a moment": lambda m, x: m.tree_map_params(m.adamw(falling), jnp.abs, x),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_state_has_optaxs_effect(edit):
    def trained(m):
        params, state = run(m.adamw(falling), tree(0), GRADS[:2])
        return run(m.adamw(falling), params, GRADS[2:4], EDITS[edit](m, state))[0]

    assert_close(trained(ours), trained(optax))


def with_one_schedule_ahead(m, name):
    tx = m.inject_hyperparams(m.adamw)(falling, weight_decay=lambda count: count / 2)
    state = tx.init(tree(0))
    state.hyperparams["b1"] = 0
    state.hyperparams_states[name] = state.hyperparams_states[name]._replace(count=7)
    return tx, state


def test_train_state_refuses_schedules_that_are_at_different_steps():
    tx, state = with_one_schedule_ahead(ours, "weight_decay")
    with pytest.raises(ValueError, match="at different steps"):
        gradtx.TrainState.create(params=tree(0), tx=tx, opt_state=state)


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay"])
def test_an_injected_value_or_a_schedules_count_can_be_assigned(name):
    def trained(m):
        tx, state = with_one_schedule_ahead(m, name)
        params, state = run(tx, tree(0), GRADS[:3], state, jit=True)
        return params, state.hyperparams, state.hyperparams_states

    assert_close(trained(ours), trained(optax))


def test_an_injected_whole_number_that_cannot_change_says_so():
    build, params = ours.inject_hyperparams(ours.adafactor, "min_dim_size_to_factor"), tree(0)
    _, state = run(build(0.1), params, GRADS[:2])
    state.hyperparams["decay_offset"] = 1
    for update in build(0.1).update, jax.jit(build(0.1).update):
        with pytest.raises(Exception, match="decay_offset cannot change during a run"):
            jax.block_until_ready(update(tree(1), state, params))
    got, _ = run(build(0.1, decay_offset=1), params, GRADS[:2], state, jit=True)
    theirs = optax.adafactor(0.1, decay_offset=1)
    assert_close(got, run(theirs, params, GRADS[:2], state.inner_state)[0])


def test_an_injected_private_key_stays_out_of_the_state():
    state = ours.inject_hyperparams(ours.contrib.dpsgd)(0.1, 1.0, 1.0, 12345).init(tree(0))
    assert state.hyperparams["key"] == 0
    tx = ours.inject_hyperparams(lambda rng: ours.contrib.dpsgd(0.1, 1.0, 1.0, rng))(
        jax.random.key(5)
    )
    assert not numbers(tx.init(tree(0)).hyperparams["rng"]).any()


def test_a_stateful_schedule_runs():
    class Halving:
        def init(self):
            return jnp.float32(1)

        def update(self, state, **extra_args):
            return state / 2

        def __call__(self, state, **extra_args):
            return state

    assert_interchangeable(lambda m: m.inject_hyperparams(m.sgd)(Halving()), tree(0), GRADS[:4])


def test_gradtxs_own_stages_keep_their_own_state_in_the_chain():
    tx = ours.chain(ours.clip(1.0), gradtx.rowwise_adagrad(0.1))
    params, state = run(tx, tree(0), GRADS[:2])
    want = run(gradtx.chain(gradtx.clip(1.0), gradtx.rowwise_adagrad(0.1)), tree(0), GRADS[:2])
    assert_equal((params, state[1]), (want[0], {k: want[1][k] for k in state[1]}))
    with pytest.raises(ValueError, match="Remove that option"):
        ours.chain(gradtx.adam(0.1, catch_up=True))


def test_setting_the_count_reaches_those_too():
    def trained(m, adam):
        tx = m.chain(m.clip(1.0), adam(0.1))
        return run(tx, tree(0), GRADS[:2], m.tree.set(tx.init(tree(0)), count=1000))[0]

    assert_close(trained(ours, gradtx.adam), trained(optax, optax.adam))


def test_integer_parameters_have_optaxs_moments_and_are_left_alone():
    params = {"w": jnp.ones(2), "steps": jnp.arange(3)}
    grads = jax.grad(lambda x: x["w"].sum(), allow_int=True)(params)
    new, state = run(ours.adam(0.1), params, [grads])
    assert_same_form(state, optax.adam(0.1).init(params))
    assert_close(new, {"w": jnp.full(2, 0.9), "steps": jnp.arange(3)})


def test_a_state_that_began_as_whole_numbers_takes_float_gradients():
    def second_update(m):
        tx, grads = m.sgd(0.1, 0.9), jnp.array([0.5, 0.25])
        return tx.update(grads, tx.update(grads, tx.init(jnp.array([0, 0])))[1])

    assert_close(second_update(ours), second_update(optax))


def test_a_bad_batch_is_remembered_in_a_checkpoint_and_then_forgotten():
    def program(m):
        return m.MultiSteps(m.apply_if_finite(m.sgd(1.0), 5), 2)

    w, bad = jnp.zeros(2), jnp.array([1.0, jnp.nan])
    for first in ours, optax:
        _, state = run(program(first), w, [bad])
        assert_same_form(state, program(optax).init(w))
        assert_equal(run(program(ours), w, [w + 1, w + 2, w + 4], state)[0], w - 3)


@pytest.mark.parametrize(
    ("tx", "other", "fact"),
    [
        (ours.adam(falling), optax.adam(0.1), "adam needs a ScaleByScheduleState"),
        (ours.sgd(0.1), optax.sgd(0.1, 0.9), r"sgd has no use for \['trace'\] at '0'"),
        (ours.rmsprop(0.1, bias_correction=True), optax.rmsprop(0.1), "ScaleByRmsWithCountState"),
        (ours.chain(ours.adam(0.1)), optax.adam(0.1), "a chain of 1 needs"),
        (ours.masked(ours.trace(0.9), True), optax.adam(0.1), "has no entry 'inner_state'"),
        (ours.inject_hyperparams(ours.sgd)(0.1), optax.masked(optax.sgd(0.1), True), "hyperparams"),
        (ours.adam(0.1), gradtx.adam(0.1), "adam needs a ScaleByAdamState"),
    ],
)
def test_another_optimizers_state_is_refused(tx, other, fact):
    with pytest.raises(ValueError, match=f"not a state of this optimizer: .*{fact}"):
        tx.update(tree(1), other.init(tree(0)), tree(0))


def test_a_schedule_that_optax_could_not_count_is_refused_and_the_advice_works():
    with pytest.raises(TypeError, match="Wrap it in inject_hyperparams"):
        ours.trace(falling).init(tree(0))
    got, _ = run(ours.inject_hyperparams(ours.trace)(falling), tree(0), GRADS[:3])
    assert_close(got, run(gradtx.trace(falling), tree(0), GRADS[:3])[0])


@pytest.mark.parametrize("kind", ["adamw", "yogi", "adafactor"])
def test_migrate_moves_a_run_between_the_two_forms(kind):
    adapted, own = (getattr(m, kind)(falling) for m in (ours, gradtx))
    want, _ = run(own, tree(0), GRADS[:4])
    for first, second in (adapted, own), (own, adapted):
        params, state = run(first, tree(0), GRADS[:2])
        state, report = gradtx.migrate(state, second, params, old_tx=first)
        assert not report.fresh
        assert_close(run(second, params, GRADS[2:4], state)[0], want)


@pytest.mark.parametrize("kind", ["lion", "amsgrad", "adadelta", "rprop", "signum"])
def test_migrate_recognizes_optaxs_state_by_the_same_table(kind):
    params, state = run(getattr(optax, kind)(0.1), tree(0), GRADS[:2])
    state, _ = gradtx.migrate(state, tx := getattr(gradtx, kind)(0.1), params)
    assert_close(run(tx, params, GRADS[2:4], state)[0], run(tx, tree(0), GRADS[:4])[0])


def compiled_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return ours.apply_updates(params, updates), state

    params = {"w": jnp.ones((300, 200)), "b": jnp.ones(200)}
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params).compile()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "program",
    [
        lambda m: m.chain(m.clip_by_global_norm(1.0), m.adamw(falling)),
        lambda m: m.partition({"a": m.sgd(0.1, 0.9), "b": m.adan(0.1)}, {"w": "a", "b": "b"}),
        lambda m: m.MultiSteps(m.inject_hyperparams(m.adam)(falling), 2),
        lambda m: m.adafactor(0.1),
    ],
)
def test_the_conversion_adds_nothing_to_a_compiled_step(program):
    def passes(compiled):
        return collections.Counter(
            re.findall(r"f32\[300,200\]\S* (fusion|copy)\(", compiled.as_text())
        )

    got, own = compiled_step(program(ours)), compiled_step(program(gradtx))
    assert passes(got)
    assert passes(got) <= passes(own)
    assert got.cost_analysis()["bytes accessed"] <= own.cost_analysis()["bytes accessed"]


def test_no_two_arrays_of_a_state_share_a_buffer():
    tx = ours.chain(ours.contrib.ademamix(falling), ours.fromage(falling))
    params = tree(0)
    for state in tx.init(params), run(tx, params, GRADS[:1])[1]:
        buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
        assert len(set(buffers)) == len(buffers)


def test_a_split_parameters_moments_are_split_like_it():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    w, tx = jax.device_put(np.ones((8, 2), np.float32), sharding), ours.adam(falling)
    _, state = run(tx, w, [w], jit=True)
    assert state[0].mu.sharding.is_equivalent_to(sharding, 2)
    assert_close(state, run(optax.adam(falling), jnp.ones((8, 2)), [jnp.ones((8, 2))])[1])
