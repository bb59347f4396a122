"""Wherever a kernel cannot run, the default runs on XLA, and ``fused=True`` says why."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P
from jax.experimental import checkify

import gradtx as g
from tests.backends.native.steps import calls, stepper, steps
from tests.runs import abstract, assert_close, normal, run, tree

TX = g.lazy(g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1)))
IDS = np.int32([3, 40_000, 3, 7] * 2)


def params():
    return {"table": normal(0, 2**16, 8), "head": normal(1, 8)}


def loss(params, ids):
    return jnp.mean((params["table"][ids] @ params["head"] - 1) ** 2)


def once(step, start=None, ids=IDS):
    start = params() if start is None else start
    return step(start, TX.init(start), ids)[0]


def exported(step, ids=IDS):
    return jax.export.export(step)(params(), TX.init(params()), ids)


def with_any_number_of_ids(step):
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    return once(exported(step, ids).call)


def under_scan(step):
    def body(carry, ids):
        return step(*carry, ids)[:2], None

    return jax.lax.scan(body, (params(), TX.init(params())), IDS[None])[0][0]


def under_pmap(step):
    ends = jax.pmap(lambda ids: once(step, ids=ids))(np.stack([IDS, IDS]))
    return jax.tree.map(lambda x: np.asarray(x)[1], ends)


def on_a_mesh(spec):
    return NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), spec)


def differentiated(step):
    return jax.jit(jax.grad(lambda start: loss(once(step, start), IDS)))(params())


USES = {
    "alone": (once, None),
    "not donated": (lambda step: once(jax.jit(step)), None),
    "scan": (under_scan, None),
    "checkify": (lambda step: once(lambda *x: checkify.checkify(step)(*x)[1]), None),
    "export": (
        lambda step: once(exported(step).call),
        "jax.export",
    ),
    "vmap": (
        lambda step: jax.vmap(lambda ids: once(step, ids=ids))(np.stack([IDS, IDS + 1])),
        "vmap",
    ),
    "grad": (differentiated, "differentiated"),
    "remat": (lambda step: differentiated(jax.checkpoint(step)), "differentiated"),
    "jvp": (
        lambda step: jax.jvp(functools.partial(once, step), [params()], [params()]),
        "differen",
    ),
    "pmap": (under_pmap, None),
    "sharded": (lambda step: once(step, jax.device_put(params(), on_a_mesh(P("x")))), "on a mesh"),
    "out_shardings": (lambda step: once(jax.jit(step, out_shardings=on_a_mesh(P()))), "several"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some donated buffers")  # JAX warns on both back ends.
@pytest.mark.filterwarnings("ignore:train_step is inside another jit")
@pytest.mark.parametrize("use", USES)
def test_a_step_works_under_every_transformation(use):
    function, obstacle = USES[use]
    step = functools.partial(g.train_step, loss, TX, sparse=True)
    want = function(step(fused=False))
    assert_close(function(step()), want)
    if obstacle is None:
        assert_close(function(step(fused=True)), want)
        return
    with pytest.raises(ValueError, match=f"(?s){obstacle}.*Leave fused at None"):
        function(step(fused=True))


@pytest.mark.slow
def test_a_dense_step_is_exported_for_any_batch_size():
    want = once(g.train_step(loss, TX, fused=False))
    assert_close(with_any_number_of_ids(g.train_step(loss, TX)), want)


@pytest.mark.slow
def test_only_a_step_for_the_cpu_has_native_calls():
    arguments = params(), TX.init(params()), IDS
    step = functools.partial(g.train_step, loss, TX, sparse=True)
    assert [calls(step(), *arguments, kind=kind) for kind in ("lookup", "kernel")] == [1, 3]
    assert "custom_call" not in step(fused=False).lower(*arguments).as_text()
    assert "gradtx_" not in step().trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(ValueError, match=r"compiled for.*cuda"):
        step(fused=True).trace(*arguments).lower(lowering_platforms=("cuda",))


def shared_folder(path):
    path.chmod(0o777)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("GRADTX_FUSED", lambda _: "0", "GRADTX_FUSED=0 turns native kernels off"),
        ("CXX", lambda path: path / "none", "there is no C.. compiler .* name one in CXX"),
        ("CXX", lambda _: "true", "the compiler 'true' built nothing"),
        ("CXX", lambda _: "c++ -Dsummed=", "the compiler .* failed .*error"),
        ("GRADTX_CACHE_DIR", lambda _: f"{__file__}/x", "cache cannot be used .* Set GRADTX_CACHE"),
        ("GRADTX_CACHE_DIR", lambda _: "~nobody-here/x", "cache cannot be used .*home directory"),
        ("GRADTX_CACHE_DIR", shared_folder, "other users can write"),
    ],
)
def test_without_a_compiler_or_a_cache_xla_runs_the_step(variable, value, reason, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, str(value(tmp_path)))
        assert not calls(stepper(TX, None), tree(0), tree(1), TX.init(tree(0)))
        got = once(g.train_step(loss, TX, sparse=True))
        assert "\nXLA       all " in str(g.summary(TX, tree(0)))
        with pytest.raises(ValueError, match=reason):
            steps(TX, tree(0), [tree(1)], True)
    assert_close(got, once(g.train_step(loss, TX, sparse=True, fused=True)))


def test_another_system_runs_on_xla(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert g.summary(TX, tree(0)).backends["bias"].reason.endswith("this is darwin")


def test_a_mistyped_switch_is_an_error(monkeypatch):
    with pytest.raises(TypeError, match="fused must be None, True or False, got 'auto'"):
        g.train_step(loss, TX, fused="auto")
    monkeypatch.setenv("GRADTX_FUSED", "of")
    with pytest.raises(ValueError, match="GRADTX_FUSED must be 0"):
        steps(TX, tree(0), [tree(1)], None)


class Doubling(g.sgd):
    def update(self, updates, state, params=None):
        return super().update(jax.tree.map(lambda x: 2 * x, updates), state, params)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("tx", "kernels"),
    [(optax.adam(0.1), 0), (Doubling(0.1), 0), (g.chain(optax.clip(1.0), g.adam(0.1)), 2)],
)
def test_a_foreign_update_runs_as_it_is(tx, kernels):
    assert_close(steps(tx, tree(0), [tree(1)], None), run(tx, tree(0), [tree(1)]))
    assert calls(stepper(tx, None), tree(0), tree(1), tx.init(tree(0))) == kernels
    with pytest.raises(ValueError, match="not gradtx's own"):
        steps(tx, tree(0), [tree(1)], True)


def test_a_summary_gives_each_leafs_back_end_and_why():
    shapes = {"w": abstract(4, 4), "b": abstract(4), "z": abstract(4, dtype="complex64"), "n": 1}
    summary = g.summary(g.contrib.muon(0.1), shapes)
    assert {path: (x.name, x.reason) for path, x in summary.backends.items()} == {
        "w": ("XLA", "scale_by_muon needs the whole leaf"),
        "b": ("native", "one fused kernel"),
        "z": ("XLA", "native kernels have no complex64 numbers"),
    }
    assert "scale_by_muon needs the whole leaf" in str(summary)
    assert "one fused kernel" in summary._repr_html_()


@pytest.mark.usefixtures("standard_promotion")
def test_a_summary_needs_no_extra_arguments_and_survives_a_step_that_fails():
    def names(tx):
        return {x.name for x in g.summary(tx, tree(0)).backends.values()}

    assert names(g.chain(optax.scale_by_zoom_linesearch(3), g.adam(0.1))) == {"native"}
    assert names(g.MultiSteps(g.lazy(g.adam(0.1)), 2, max_rows={"table": 3})) == {"native"}
    assert names(g.contrib.scale_by_muon()) == {"unknown"}


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match=r"swapped. Call apply_gradients\(tx, params, grads, state"):
        g.apply_gradients(TX, tree(0), TX.init(tree(0)), tree(1))
