"""Under ``TrainState``, an optimizer from ``gradtx.optax`` is sparse, and shows optax's state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization
from flax.training import checkpoints, train_state

import gradtx
from gradtx import optax as ours
from tests.interop.optax.programs import falling
from tests.interop.optax.test_adapter_states import assert_same_form
from tests.runs import abstract, assert_close, assert_equal, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
BATCHES = list(np.random.default_rng(0).integers(0, 30, (8, 4)))


def loss(params, ids):
    return jnp.sin(params["table"][ids] @ params["head"]).mean()


def start():
    return {"table": normal(0, 3000, 4), "head": normal(1, 4)}


def trained(state, batches, loss=loss):
    for ids in batches:
        if isinstance(state, gradtx.TrainState):
            state, _ = state.minimize(loss, ids)
        else:
            state = state.apply_gradients(grads=jax.grad(loss)(state.params, ids))
    return state


def both(program):
    return (
        kind.create(apply_fn=None, params=start(), tx=program(m))
        for kind, m in ((gradtx.TrainState, ours), (train_state.TrainState, optax))
    )


def assert_same_run(got, want):
    assert_same_form(got.opt_state, jax.tree.map(jnp.asarray, want.opt_state))
    assert_close((got.params, got.opt_state), (want.params, want.opt_state))


PROGRAMS = {
    "adamw": lambda m: m.chain(m.clip_by_global_norm(0.1), m.adamw(falling, weight_decay=0.1)),
    "momentum": lambda m: m.sgd(0.1, 0.9),
    "ascent": lambda m: m.adamw(-0.01, weight_decay=0.5),
    "injected": lambda m: m.inject_hyperparams(m.adamw)(falling),
    "groups": lambda m: m.multi_transform(
        {"rows": m.adagrad(0.1), "rest": m.contrib.adopt(0.1)}, {"table": "rows", "head": "rest"}
    ),
    "guarded": lambda m: m.apply_if_finite(m.rmsprop(0.01), 3),
}


@pytest.mark.exhaustive("adamw")
@pytest.mark.parametrize("name", PROGRAMS)
def test_sparse_steps_give_optaxs_run_and_either_resumes_the_other(name):
    mine, theirs = (trained(x, BATCHES[:4]) for x in both(PROGRAMS[name]))
    assert mine.summary(loss, BATCHES[0]).steps["table"][0]
    assert_same_run(mine, theirs)
    want = trained(theirs, BATCHES[4:])
    fresh = next(both(PROGRAMS[name]))
    for resumed in (
        serialization.from_bytes(fresh, serialization.to_bytes(theirs)),
        gradtx.TrainState.create(params=theirs.params, tx=mine.tx, opt_state=theirs.opt_state),
    ):
        assert_same_run(trained(resumed, BATCHES[4:]), want)
    back = serialization.from_bytes(list(both(PROGRAMS[name]))[1], serialization.to_bytes(mine))
    assert back.step == 4
    assert_close(trained(back, BATCHES[4:]).params, want.params)


def test_a_state_with_more_than_optaxs_form_holds_is_saved_whole():
    state, fresh = (next(both(PROGRAMS["momentum"])) for _ in range(2))
    state = trained(state, BATCHES[:2]).set_hyperparams(learning_rate=0.5)
    restored = serialization.from_bytes(fresh, serialization.to_bytes(state))
    assert_equal(*(trained(x, BATCHES[2:]).params for x in (restored, state)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("m", [ours, gradtx], ids=["adapted", "own"])
def test_a_restore_that_would_give_only_the_step_is_an_error_and_the_advice_works(m, tmp_path):
    flaxs = train_state.TrainState.create(apply_fn=None, params=start(), tx=m.adam(0.1))
    checkpoints.save_checkpoint(tmp_path, want := trained(flaxs, BATCHES[:2]), 2)
    fresh = gradtx.TrainState.create(params=start(), tx=flaxs.tx)
    with pytest.raises(ValueError, match="Restore that into Flax's class"):
        checkpoints.restore_checkpoint(tmp_path, fresh)
    old = checkpoints.restore_checkpoint(tmp_path, flaxs)
    state = gradtx.TrainState.create(
        params=old.params, opt_state=old.opt_state, step=old.step, tx=flaxs.tx
    )
    checkpoints.save_checkpoint(tmp_path, trained(state, BATCHES[2:4]), 4)
    state = checkpoints.restore_checkpoint(tmp_path, fresh)
    assert state.step == 4
    assert_close(state.params, trained(want, BATCHES[2:4]).params)


def test_the_step_is_the_one_that_gradtxs_own_optimizer_compiles():
    def program(m):
        def create(table):
            return gradtx.TrainState.create(
                params={**start(), "table": table}, tx=PROGRAMS["adamw"](m)
            )

        step = jax.jit(lambda state, ids: state.minimize(loss, ids), donate_argnums=0)
        return step.lower(jax.eval_shape(create, abstract(10**6, 4)), BATCHES[0]).as_text()

    assert program(ours) == program(gradtx)


@pytest.mark.slow
def test_a_flax_program_needs_the_import_the_class_and_minimize():
    model = linen.Sequential([linen.Embed(3000, 4), linen.Dense(1)])
    params = model.init(jax.random.key(0), BATCHES[0])

    def of_model(params, ids):
        return ours.l2_loss(model.apply(params, ids), jnp.ones((4, 1))).mean()

    got, want = (
        trained(
            kind.create(apply_fn=model.apply, params=params, tx=m.adamw(0.1)), BATCHES, of_model
        )
        for kind, m in ((gradtx.TrainState, ours), (train_state.TrainState, optax))
    )
    assert_same_run(got, want)


def test_edits_in_optaxs_form_count():
    def edited(state):
        state = trained(state, BATCHES[:2])
        state.opt_state[1].hyperparams["learning_rate"] = jnp.float32(0.5)
        state = trained(state, BATCHES[2:4])
        return trained(
            state.replace(opt_state=optax.tree.set(state.opt_state, count=0)), BATCHES[4:]
        )

    got, want = map(
        edited, both(lambda m: m.chain(m.clip(1), m.inject_hyperparams(m.sgd)(0.1, 0.9)))
    )
    assert_close(got.params, want.params)


@pytest.mark.slow
def test_gradtxs_own_methods_work_and_survive_an_edit():
    def used(m):
        state = trained(gradtx.TrainState.create(params=start(), tx=m.adamw(0.1)), BATCHES[:2])
        state = state.set_hyperparams(learning_rate=0.3).reset(where="head")
        state = trained(state.replace(opt_state=state.opt_state), BATCHES[2:4])
        params = {**state.params, "table": jnp.pad(state.params["table"], ((0, 9), (0, 0)))}
        state, _ = state.migrate(params=params, tx=m.chain(m.clip(1.0), m.adamw(0.1)))
        state = trained(state.write_rows("table", [3], jnp.ones((1, 4))), BATCHES[4:])
        return state.params, state.hyperparams()

    assert_equal(used(ours), used(gradtx))


@pytest.mark.slow
def test_the_state_is_optaxs_for_a_stack_of_runs_and_for_shapes():
    state = next(both(PROGRAMS["adamw"]))
    want = PROGRAMS["adamw"](optax).init(start())
    assert_same_form(jax.eval_shape(lambda x: x, state).opt_state, want)
    stack = jax.tree.map(lambda x: jnp.stack([x, x]), state)
    stack = stack.replace(opt_state=optax.tree.set(stack.opt_state, count=jnp.array([3, 4])))
    assert stack.opt_state[1][0].count.tolist() == [3, 4]


def test_functions_that_take_a_state_take_optaxs():
    tx = PROGRAMS["adamw"](ours)
    params, state, _ = gradtx.train_step(loss, tx)(start(), tx.init(start()), BATCHES[0])
    want = trained(list(both(PROGRAMS["adamw"]))[1], BATCHES[:1])
    assert_close((params, state), (want.params, want.opt_state))
