import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx.testing import CHECKS, check_contract
from tests.catalogue import EXAMPLES, name

SKIPPED = {"densify": ["no_table_scratch"]}


@pytest.mark.parametrize("tx", EXAMPLES, ids=name)
def test_each_transformation_keeps_the_contract(tx):
    check_contract(tx, skip=SKIPPED.get(name(tx), ()))


def test_the_catalogue_has_every_exported_transformation():
    exported = [getattr(gradtx, each) for each in gradtx.__all__]
    kinds = {
        x for x in exported if isinstance(x, type) and issubclass(x, gradtx.GradientTransformation)
    }
    assert kinds - {type(tx) for tx in EXAMPLES} == {gradtx.Rule, gradtx.GradientTransformation}


def pair(init=lambda params: (), update=lambda grads, state, params: (grads, state)):
    return gradtx.GradientTransformation(init, update)


@pytest.mark.parametrize(
    ("check", "tx"),
    [
        ("stable_types", pair(lambda p: p["bias"] * 0, lambda g, s, p: (g, g["bias"]))),
        ("donation", pair(init=lambda params: params)),
        ("none_leaves", pair(update=lambda g, s, p: ({**g, "bias": p["bias"]}, s))),
        ("all_rows_equal_dense", pair(update=lambda g, s, p: (_clipped(g), s))),
        ("no_table_scratch", gradtx.chain(gradtx.densify(), gradtx.adam(0.1))),
        ("converges", gradtx.scale_by_learning_rate(0.1, flip_sign=False)),
    ],
)
def test_the_contract_catches_a_transformation_that_breaks_it(check, tx):
    with pytest.raises(AssertionError, match=f"fails {check}"):
        check_contract(tx, skip=set(CHECKS) - {check})


def _clipped(grads):
    return jax.tree.map(lambda x: jnp.clip(x, -1, 1), grads)
