"""``gradtx.optax`` has optax's names and types, and gradtx's checks."""

import functools
import importlib
import inspect
import pickle
import subprocess
import sys
import types

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpyro
import optax
import pytest

import gradtx
from gradtx import optax as ours
from gradtx.core.transformation import pipeline_of
from gradtx.interop.adapters import adapter_of
from tests.interop.optax.programs import PROGRAMS, falling, program_name
from tests.runs import assert_close, assert_equal, run, run_optax, tree

pytestmark = pytest.mark.usefixtures("standard_promotion")
MODULES = ["", *(f".{k}" for k, x in vars(optax).items() if inspect.ismodule(x) and k[0] != "_")]


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_there_with_optaxs_signature(name):
    mine, theirs = (importlib.import_module(x + name) for x in ("gradtx.optax", "optax"))
    assert {x for x in dir(mine) if x[0] != "_"} == {x for x in dir(theirs) if x[0] != "_"}
    for key, value in vars(theirs).items():
        if key[0] == "_" or isinstance(value, types.ModuleType) or getattr(mine, key) is value:
            continue
        assert set(inspect.signature(value).parameters) <= {
            *inspect.signature(getattr(mine, key)).parameters
        }


def test_a_name_is_one_object_in_every_module_and_old_and_private_names_resolve():
    from gradtx.optax.losses import l2_loss
    from gradtx.optax.transforms import chain

    assert (l2_loss, chain) == (optax.l2_loss, ours.chain)
    assert ours.schedules.inject_hyperparams is ours.inject_hyperparams
    assert (ours.__version__, ours._src.base) == (optax.__version__, optax._src.base)
    with pytest.warns(DeprecationWarning, match="use optax.contrib.dpsgd"):
        assert ours.dpsgd is ours.contrib.dpsgd
    assert not hasattr(ours, "rowwise_adagrad")


def test_a_constructor_is_pickled_as_itself():
    for x in ours.adam, ours.nadam, ours.contrib.muon, ours.inject_hyperparams, ours.MultiSteps:
        assert pickle.loads(pickle.dumps(x)) is x


@pytest.mark.parametrize("program", PROGRAMS, ids=program_name)
def test_inside_is_gradtxs_optimizer(program):
    inside, own = adapter_of(program(ours)).transform, program(gradtx)
    assert type(inside) is type(own)
    assert list(pipeline_of(inside).stages) == list(pipeline_of(own).stages)
    assert not pipeline_of(inside).has("is_foreign")


def test_it_can_be_saved_as_a_config_and_put_in_gradtxs_wrappers():
    tx = ours.chain(ours.clip(1.0), ours.adamw(ours.linear_schedule(0.1, 0.0, 9)))
    own = gradtx.chain(gradtx.clip(1.0), gradtx.adamw(gradtx.linear_schedule(0.1, 0.0, 9)))
    assert gradtx.from_config(gradtx.to_config(tx, state=tx.init(tree(0)))) == own
    assert gradtx.lazy(tx) == gradtx.lazy(own)


def test_replaced_functions_are_called():
    tx = ours.sgd(1.0)

    @functools.wraps(tx.update)
    def twice(*args, **kwargs):
        updates, state = tx.update(*args, **kwargs)
        return ours.tree.scale(2, updates), state

    class Twice(ours.MultiSteps):
        def update(self, *args):
            updates, state = super().update(*args)
            return ours.tree.scale(2, updates), state

    for each in tx._replace(update=twice), Twice(tx, 1):
        assert run(ours.chain(each), 0.0, [1.0])[0] == -2


def test_a_constant_schedule_gives_the_number_itself():
    assert type(ours.constant_schedule(0.1)(5)) is float


def test_multi_steps_is_optaxs_class():
    tx = ours.MultiSteps(inner := ours.sgd(1.0), every_k_schedule=2)
    assert isinstance(tx, optax.MultiSteps)
    assert tx.inner_opt is inner
    w, state = run(tx.gradient_transformation(), 0.0, [1.0, 3.0])
    assert (w, tx.has_updated(state)) == (-2, True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ours.adam(0.1, b1=1.5), "adam: b1 must be"),
        (lambda: ours.sgd(float("-inf")), "sgd: learning_rate"),
        (lambda: ours.chain(ours.adam), "must be a transformation"),
        (lambda: ours.adam(0.1, state_dtype="int8"), "Only gradtx.adam takes that"),
        (lambda: ours.masked(ours.trace(0.9), "table"), "gradtx.masked takes globs"),
        (lambda: ours.partition({0: ours.sgd(1.0)}, {0: "*"}), "gradtx.partition takes globs"),
        (lambda: run(ours.sgd(0.1), tree(0), [{**tree(1), "bias": jnp.ones(1)}]), "'bias'"),
        (
            lambda: run(ours.masked(ours.sgd(1), {"table": 1, "bias": 0}), tree(0), [tree(1)]),
            "raw gradients",
        ),
    ],
)
def test_mistakes_get_gradtxs_errors(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_frozen_leaf_is_skipped_by_every_stage():
    tx = ours.chain(ours.freeze({"table": True, "bias": False}), ours.adamw(0.1, weight_decay=0.5))
    assert_equal(run(tx, tree(0), [tree(1)])[0]["table"], tree(0)["table"])


def test_extra_arguments_pass_through_optaxs_wrappers():
    def program(m):
        inner = m.chain(m.sgd(1.0), m.contrib.reduce_on_plateau(0.5, 1))
        return optax.MultiSteps(optax.apply_if_finite(optax.chain(inner), 1), 2)

    got, _ = run(program(ours), tree(0), [tree(1)] * 6, value=1.0)
    assert_close(got, run_optax(program(optax), tree(0), [tree(1)] * 6, value=1.0))


@pytest.mark.parametrize(
    "program",
    [
        lambda rate: ours.sgd(rate),
        lambda rate: ours.chain(ours.masked(ours.sgd(rate), True), optax.identity()),
        lambda rate: ours.inject_hyperparams(ours.sgd)(rate),
    ],
)
def test_a_rate_that_is_an_array_does_not_retrace(program):
    traces = []

    @eqx.filter_jit
    def step(tx, w):
        traces.append(None)
        return tx.update(w, tx.init(w), w)[0]

    for rate in 0.5, 0.25, -1.0:
        assert step(eqxi.closure_to_pytree(program(jnp.array(rate))), jnp.ones(())) == -rate
    assert len(traces) == 1


def test_a_rate_can_be_differentiated_and_mapped_over():
    def final(m, rate):
        return run(m.adamw(rate), tree(0), [tree(1), tree(2)])[0]["bias"].sum()

    got, want = (
        jax.vmap(jax.value_and_grad(functools.partial(final, m)))(jnp.array([0.1, -0.2]))
        for m in (ours, optax)
    )
    assert_close(got, want)


@pytest.mark.slow
def test_numpyro_takes_it_as_it_is():
    def fitted(m):
        def model():
            mean = numpyro.param("mean", 0.0)
            numpyro.sample("x", numpyro.distributions.Normal(mean), obs=jnp.ones(3))

        svi = numpyro.infer.SVI(model, lambda: None, m.adam(falling), numpyro.infer.Trace_ELBO())
        return svi.run(jax.random.key(0), 20, progress_bar=False).params

    assert_close(fitted(ours), fitted(optax))


@pytest.mark.slow
def test_without_optax_it_says_what_to_install():
    code = "import sys; sys.modules['optax'] = None; from gradtx import optax"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'gradtx[optax]'" in done.stderr
