import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.core.transformation import pipeline_of
from gradtx.engine import nested
from gradtx.engine.layout import codecs_of
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.value import with_values
from tests.catalogue import TRANSFORMS, name
from tests.runs import assert_close, assert_equal, dense, is_rows, normal, run, tree

X = {"table": g.SparseRows([4, 0, 4, -1], normal(1, 4, 4), 6), "bias": normal(2, 4)}
Y = {"table": g.SparseRows([[0], [5]], normal(3, 2, 1, 4), 6), "bias": normal(4, 4)}
NEGATIVE = g.SparseRows([1, 1], [-1.0, -2.0], 3)
FULL = g.SparseRows([1, 0, 1], [-1.0, -2.0, -3.0], 2)
STAY_SPARSE = {
    "add": lambda t, x, y: t.add(x, y, x),
    "sub": lambda t, x, y: t.sub(x, y),
    "scale": lambda t, x, y: t.scale(3.0, x),
    "add_scale": lambda t, x, y: t.add_scale(x, 3.0, y),
    "mul": lambda t, x, y: t.mul(tree(0), t.mul(x, y)),
    "div": lambda t, x, y: t.div(x, tree(0)),
    "clip": lambda t, x, y: t.clip(x, -0.5, 0.25),
    "cast": lambda t, x, y: t.real(t.conj(t.cast(x, jnp.complex64))),
    "cast_like": lambda t, x, y: t.cast_like(x, y),
    "zeros_like": lambda t, x, y: t.zeros_like(x),
    "where": lambda t, x, y: t.add(t.where(True, x, y), t.where(False, x, t.scale(2.0, x))),
    "bias_correction": lambda t, x, y: t.bias_correction(x, 0.9, 2),
}
OTHERS = {
    "add": lambda t, x, y: t.add(tree(0), x),
    "clip": lambda t, x, y: t.clip(x, 0.1, 0.5),
    "where": lambda t, x, y: t.where(False, x, tree(0)),
    "norm": lambda t, x, y: [t.norm(x, p, s) for p in (None, 1, "inf") for s in (False, True)],
    "sums": lambda t, x, y: (t.sum(x), t.sum(x, True), t.vdot(x, y), t.size(x)),
    "extremes": lambda t, x, y: (t.max(x), t.min(x), t.allclose(x, x), t.allclose(x, y)),
    "filled": lambda t, x, y: (t.ones_like(x), t.full_like(x, 3), t.batch_shape(x, (2,))),
    "random": lambda t, x, y: t.random_like(jax.random.key(0), x),
    "moment": lambda t, x, y: t.update_moment(x, tree(0), 0.9, 2),
    "infinity": lambda t, x, y: t.update_infinity_moment(x, tree(0), 0.9, 0.1),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "call", [*STAY_SPARSE.values(), *OTHERS.values()], ids=[*STAY_SPARSE, *OTHERS]
)
def test_rows_give_what_optax_gives_for_their_tables(call, standard_promotion):
    got = jax.jit(lambda x, y: call(g.tree, x, y))(X, Y)
    want = jax.jit(lambda x, y: call(optax.tree, x, y))(dense(X), dense(Y))
    assert_close(dense(got), want)
    assert call not in STAY_SPARSE.values() or is_rows(got["table"])


def test_rows_that_are_left_out_count_as_zeros_in_a_maximum():
    assert (g.tree.max(NEGATIVE), g.tree.min(NEGATIVE), g.tree.max(FULL)) == (0, -3, -2)


def test_sums_of_16_bit_floats_are_right():
    assert g.tree.norm([jnp.full(4, 300, jnp.float16)]) == 600
    assert g.tree.sum([jnp.ones((), jnp.bfloat16)] * 300) == 300


def falling(count):
    return 0.1 / (1 + jnp.asarray(count, float))


def of_class(kind):
    return lambda path, _: getattr(path[-1], "tuple_name", None) == kind


CHAINS = {
    "adam": lambda lib: lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(0.1)),
    "schedule": lambda lib: lib.chain(lib.clip(1.0), lib.sgd(falling, 0.9)),
    "accumulated": lambda lib: lib.chain(lib.clip(1.0), lib.MultiSteps(lib.adam(0.1), 2)),
    "injected": lambda lib: lib.inject_hyperparams(lib.sgd)(0.1, 0.5),
    "groups": lambda lib: lib.partition(
        {"a": lib.adam(0.1), "b": lib.sgd(0.1, 0.9)}, {"table": "a", "bias": "b"}
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_get_and_set_do_what_they_do_to_optaxs_state(chain, standard_promotion):
    def outcome(lib):
        tx = chain(lib)
        params, state = run(tx, tree(0), [tree(seed) for seed in range(1, 5)])
        found = {key: lib.tree.get(state, key) for key in ("count", "mu", "trace", "learning_rate")}
        for key, value in found.items():  # Given several at once, optax misses those in a chain.
            state = (
                state if value is None else lib.tree.set(state, **{key: lib.tree.scale(7, value)})
            )
        after = run(tx, params, [tree(5), tree(6)], state)[0]
        return {key: jax.tree.leaves(x) for key, x in found.items()}, after

    assert_close(outcome(g), outcome(optax))


def test_optaxs_classes_pick_a_stage_and_several_matches_are_an_error():
    tx = g.chain(g.scale_by_adam(), g.scale_by_schedule(falling))
    state = g.tree.set(tx.init(tree(0)), of_class("ScaleByScheduleState"), count=9)
    assert g.tree.get(state, "count", filtering=of_class("ScaleByScheduleState")) == 9
    assert g.tree.get(state, "ScaleByAdamState").count == 0
    with pytest.raises(KeyError, match=r"\['scale_by_adam'\].count, \['scale_by_schedule'\].count"):
        g.tree.get(state, "count")


def test_setting_a_rate_that_is_not_in_the_state_is_an_error():
    with pytest.raises(KeyError, match="set_hyperparams"):
        g.tree.set(g.adam(0.1).init(tree(0)), learning_rate=0.5)


@pytest.mark.slow
def test_setting_the_count_does_not_change_how_lagging_rows_catch_up():
    tx, rows = g.sgd(0.1, 0.9, catch_up=True), [g.SparseRows([n], [1.0], 9) for n in range(3)]
    params, state = run(tx, jnp.zeros(9), rows)
    assert_equal(g.flush(tx, params, g.tree.set(state, count=50))[0], g.flush(tx, params, state)[0])


NARROW = [x for x in TRANSFORMS if hasattr(x, "state_dtype") and name(x) != "scale_by_muon"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", NARROW, ids=name)
def test_get_decodes_every_narrow_slot_as_the_engine_does(tx):
    tx = with_values(tx, state_dtype="float16")
    state = jax.tree.map(lambda x: np.full(x.shape, 3, x.dtype), jax.eval_shape(tx.init, tree(0)))
    for part in (x for x in pipeline_of(tx).parts() if isinstance(x.stage, RuleStage)):
        own = nested.get(state, part.keys)
        for codec in (x for x in codecs_of(part.entries) if own[x.name]["table"] is not None):
            got = g.tree.get({part.name: own}, codec.name)["table"]
            assert_equal(got, codec.read({codec.name: own[codec.name]["table"]}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_set_and_map_params_decode_and_encode_narrow_slots(dtype):
    tx, params = g.adam(0.1, state_dtype=dtype), {"w": normal(0, 3, 64)}
    _, state = run(tx, params, [{"w": 1 + normal(1, 3, 64) ** 2}])
    nu = g.tree.get(state, "nu")
    for changed in (
        g.tree.set(state, nu=g.tree.scale(4.0, nu)),
        g.tree_map_params(tx, lambda x: 4 * x, state),
    ):
        assert jax.tree.map(jax.typeof, changed) == jax.tree.map(jax.typeof, state)
        np.testing.assert_allclose(g.tree.get(changed, "nu")["w"], 4 * nu["w"], 1e-6)


@pytest.mark.parametrize("lib", [g, optax], ids=["ours", "optax's"])
@pytest.mark.parametrize(
    "tx",
    [
        g.adamw(0.1, mask={"table": True, "bias": False}, catch_up=True),
        g.masked(g.scale_by_adam(), "table"),
        g.partition({"a": g.adam(0.1), "b": optax.adam(0.1)}, {"a": "table", "b": "*"}),
        g.inject_hyperparams(g.contrib.muon)(0.1),
        optax.chain(optax.clip(1.0), g.masked(g.scale_by_adam(), lambda params: "table")),
    ],
)
def test_map_params_reaches_each_slot_under_masks(tx, lib):
    state = tx.init(tree(0))
    if lib is g:
        names = {"table": "T", "bias": "B"}
        mapped = g.tree_map_params(
            tx, lambda _, x: x, state, names, transform_non_params=lambda _: "-"
        )
    else:
        mapped = optax.tree_map_params(tx, lambda x: "BT"[x.ndim - 1], state)
    assert jax.tree.structure(mapped) == jax.tree.structure(state)
    for path, leaf in jax.tree.leaves_with_path(mapped):
        *_, slot, key = "", *jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        if slot in ("mu", "nu"):
            assert leaf == key[0].upper()
        elif lib is g:
            assert leaf == "-"


def test_a_stage_is_read_and_written_as_optaxs_class():
    tx = g.adam(0.1, state_dtype="bfloat16")
    _, state = run(tx, jnp.zeros(2), [jnp.full(2, 5.0)])
    assert_close(g.tree.get(state, "ScaleByAdamState").mu, jnp.full(2, 0.5), 0)
    theirs = optax.ScaleByAdamState(jnp.int32(7), jnp.full(2, 2.0), jnp.full(2, 4.0))
    same = g.tree.set(state, **theirs._asdict())["scale_by_adam"]
    assert_equal(g.tree.set(state, ScaleByAdamState=theirs), {**state, "scale_by_adam": same})
    with pytest.raises(TypeError, match="takes a NamedTuple"):
        g.tree.set(state, ScaleByAdamState={"mu": 1})


def test_codes_are_not_cast_and_migrate_converts_them():
    _, state = run(g.adam(0.1, state_dtype="bfloat16"), jnp.zeros(2), [jnp.full(2, 5.0)])
    with pytest.raises(ValueError, match=r"encoded in a narrow format.*migrate"):
        g.tree.cast(state, jnp.float32)
    with pytest.raises(ValueError, match=r"encoded in a narrow format.*migrate"):
        g.tree.cast_like(state, jax.tree.map(np.float32, state))
    wide = g.migrate(state, g.adam(0.1), jnp.zeros(2))[0]
    assert_close(wide["scale_by_adam"]["mu"], jnp.full(2, 0.5), 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "use",
    [
        lambda tx, state: g.tree.get(state, "trace"),
        lambda tx, state: g.tree.set(state, trace=jnp.zeros(900)),
        lambda tx, state: g.tree.map_params(tx, jnp.zeros_like, state),
    ],
)
def test_the_slots_of_lagging_rows_are_an_error_until_a_flush(use):
    tx, rows = g.sgd(0.1, 0.9, catch_up=True), [g.SparseRows([n], [1.0], 900) for n in range(3)]
    params, state = run(tx, jnp.zeros(900), rows)
    with pytest.raises(ValueError, match="flush"):
        use(tx, state)
    use(tx, g.flush(tx, params, state)[1])


@pytest.mark.parametrize(
    "tx",
    [
        g.contrib.schedule_free(g.adam(0.1, b1=0.0), 0.1),
        g.chain(g.contrib.prodigy(), g.ema(0.9)),
    ],
    ids=["schedule-free", "prodigy"],
)
def test_the_count_beside_these_stages_is_not_ambiguous(tx):
    w = jnp.ones(2)
    assert g.tree.get(tx.update(w, tx.init(w), w)[1], "count") == 1
