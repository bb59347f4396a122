"""Each of optax's public names is defined, is forwarded, or raises an error whose advice works."""

import functools
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.recorded import DATA
from tests.runs import assert_close, run, run_optax, tree

NAMESPACES = [(gradtx, optax)] + [
    (getattr(gradtx, name), getattr(optax, name))
    for name in ("contrib", "schedules", "transforms", "tree", "tree_utils")
]
SHARED = [
    (ours, theirs, name)
    for ours, theirs in NAMESPACES
    for name in (ours.__all__ if ours in (gradtx, gradtx.contrib, gradtx.tree) else ())
    if hasattr(theirs, name) and name[0].islower() and callable(getattr(ours, name))
] + [(gradtx, optax, "MultiSteps")]
# None stands for optax's float32, and for its built-in formula. The line search is gradtx's.
OWN_DEFAULTS = {
    ("MultiSteps", "accumulator_dtype"),
    ("scale_by_factored_rms", "decay_rate_fn"),
    ("lbfgs", "linesearch"),
}

WITH_DEFAULTS = """
    scale_by_distance_over_gradients scale_by_optimistic_gradient cocob dadapt_adamw dog dowg momo
    momo_adam scale_by_acprop scale_by_adopt scale_by_cocob scale_by_galore
    scale_by_simplified_ademamix
"""
WITH_A_RATE = """
    optimistic_adam optimistic_adam_v2 optimistic_gradient_descent acprop adopt galore madgrad
    scale_by_madgrad simplified_ademamix sophia
"""
ABSENT = {
    "apply_every": lambda x, lib: x(2),
    "flatten": lambda x, lib: x(lib.adam(0.1)),
    "measure_with_ema": lambda x, lib: x(lambda updates: updates, 0.5),
    "monitor": lambda x, lib: x({"mean": lib.ema(0.5)}),
    "snapshot": lambda x, lib: x("norm", lib.tree.norm),
    "mechanize": lambda x, lib: x(lib.adam(1.0)),
    "split_real_and_imaginary": lambda x, lib: x(lib.adam(0.1)),
    **dict.fromkeys(WITH_DEFAULTS.split(), lambda x, lib: x()),
    **dict.fromkeys(WITH_A_RATE.split(), lambda x, lib: x(0.1)),
}


@pytest.mark.parametrize(("module", "peer", "name"), SHARED, ids=[name for *_, name in SHARED])
def test_a_shared_name_takes_optaxs_arguments_and_only_adds_keywords(module, peer, name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (module, peer))
    positional = [[k for k, p in x.items() if p.kind is not p.KEYWORD_ONLY] for x in (ours, theirs)]
    assert positional[0] == positional[1]
    for key, parameter in theirs.items():
        assert ours[key].default == parameter.default or (name, key) in OWN_DEFAULTS


@pytest.mark.parametrize(("module", "peer"), NAMESPACES, ids=lambda x: x.__name__)
def test_every_name_is_ours_or_a_forwarded_one_that_is_no_optimizer_or_absent(module, peer):
    names = {x for x in dir(peer) if x[0] != "_"} - {"functools", "typing"}
    assert names
    for name in names & ABSENT.keys():
        with pytest.raises(AttributeError, match=f"does not have optax's '{name}'"):
            getattr(module, name)
    for name in names - ABSENT.keys():
        found = getattr(module, name)
        if found is getattr(peer, name) and inspect.isfunction(found):
            assert "GradientTransformation" not in str(inspect.signature(found).return_annotation)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ABSENT)
def test_an_absent_optimizer_works_in_a_chain_as_its_error_says(name, standard_promotion):
    def chain(lib):
        theirs = getattr(gradtx.optax, name, None) or getattr(gradtx.optax.contrib, name)
        return lib.chain(lib.clip(1.0), ABSENT[name](theirs, lib))

    keywords = {"value": jnp.float32(1)}
    if name == "sophia":
        keywords = {"obj_fn": lambda params: optax.tree.norm(params, squared=True)}
    got, _ = run(chain(gradtx), tree(0), [tree(1), tree(2)], jit=True, **keywords)
    assert_close(got, run_optax(chain(optax), tree(0), [tree(1), tree(2)], jit=True, **keywords))


@pytest.mark.filterwarnings("ignore:optax.* is deprecated")
def test_every_public_name_that_fourteen_repositories_use_is_there():
    used = json.loads((DATA / "optax-names.json").read_text())
    assert len(used) == 14
    for names in used.values():
        for name in names:
            functools.reduce(getattr, name.split("."), gradtx)


def test_a_near_miss_gets_a_guess():
    with pytest.raises(AttributeError, match="Did you mean 'adamw'"):
        gradtx.adam_w  # noqa: B018
    with pytest.raises(AttributeError, match="has no attribute 'NoSuchState'"):
        gradtx.NoSuchState  # noqa: B018


@pytest.mark.slow
def test_without_optax_the_optimizers_work_and_a_forwarded_name_says_what_to_install():
    code = """
import sys
sys.modules["optax"] = None
import gradtx
def update(grads, state, params):
    assert isinstance(grads["b"], gradtx.MaskedNode) and grads["b"] == gradtx.MaskedNode()
    return grads, state
tx = gradtx.masked(gradtx.GradientTransformation(gradtx.init_empty_state, update), "w")
tx.update({"w": 1.0, "b": 1.0}, tx.init({"w": 1.0, "b": 1.0}))
for call in lambda: gradtx.l2_loss, lambda: gradtx.TraceState, lambda: gradtx.as_optax(tx):
    try:
        call()
    except (AttributeError, ImportError) as error:
        print(error)
"""
    root = Path(gradtx.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert printed.count("pip install 'gradtx[optax]'") == 3
    assert re.search(r'^optax = \["optax', (root / "pyproject.toml").read_text(), re.MULTILINE)


@pytest.mark.slow
def test_the_helpers_give_optaxs_numbers(standard_promotion):
    def results(lib):
        waves = jax.tree.map(lambda x: x * (1 + 2j), tree(1))
        examples = jax.tree.map(lambda *xs: jnp.stack(xs), tree(1), lib.tree.scale(0.1, tree(2)))
        return (
            lib.update_moment(tree(1), tree(2), 0.9, 3),
            [lib.update_moment_per_elem_norm(waves, tree(2), 0.9, order) for order in (1, 2)],
            lib.update_infinity_moment(tree(1), tree(2), 0.9, 0.1),
            [lib.bias_correction(tree(1), decay, 3) for decay in (0.0, 0.9, jnp.float32(0.5))],
            [lib.safe_increment(x) for x in (jnp.int32(2**31 - 1), jnp.uint8(3), jnp.float16(1))],
            lib.per_example_global_norm_clip(examples, 1.0),
        )

    assert_close(results(gradtx), results(optax))
