"""A dense step that donates its parameters and state allocates nothing of a leaf's size."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import gradtx as g
from tests.runs import abstract, assert_close, dense_scratch, normal, run

LEAF_BYTES = 2**20
PARAMS = [abstract(512, 512)] * 2


class Cautious(g.Rule):
    """A user's rule, whose update and slots share intermediate values."""

    def slots(self):
        return {"mean": g.Slot(), "power": g.Slot(real=True)}

    def apply(self, grad, slots, step):
        soft = grad / (1 + jnp.abs(grad))
        mean, power = 0.9 * slots["mean"] + soft, jnp.sqrt(slots["power"] ** 2 + soft**2)
        return jnp.where(mean * soft > 0, mean / (1 + power), 0), {"mean": mean, "power": power}


OLDER_XLA = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="Older XLA copies a slot that the update reads."
)
ELEMENTWISE = [
    *(kind(0.1) for kind in (g.adamw, g.nadam, g.amsgrad, g.adabelief, g.adamax, g.radam, g.yogi)),
    *(kind(0.1) for kind in (g.rmsprop, g.adagrad)),
    g.sgd(0.1, 0.9, nesterov=True),
    g.rmsprop(0.1, centered=True, momentum=0.9),
    Cautious(),
    *(pytest.param(kind(0.1), marks=OLDER_XLA) for kind in (g.adan, g.lion, g.rprop, g.ftrl)),
    pytest.param(g.scale_by_adadelta(), marks=OLDER_XLA),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("tx", ELEMENTWISE, ids=lambda tx: type(tx).__name__)
def test_on_xla_an_elementwise_rule_needs_no_scratch_memory(tx, state_dtype):
    tx = dataclasses.replace(tx, state_dtype=state_dtype)
    assert dense_scratch(tx, PARAMS, fused=False) < LEAF_BYTES / 100


@pytest.mark.slow
def test_large_leaves_whose_outputs_share_no_arithmetic_get_the_same_numbers_as_small_ones():
    tx, grads = g.chain(Cautious(), g.amsgrad(0.1)), [normal(seed, 20_000) for seed in range(3)]
    large = run(tx, grads[0], grads, jit=True)[0]
    small = run(tx, grads[0][:64], [x[:64] for x in grads], jit=True)[0]
    assert_close(large[:64], small, 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
def test_a_global_norm_needs_no_scratch_memory(fused):
    tx = g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1))
    assert dense_scratch(tx, PARAMS, fused=fused) < LEAF_BYTES / 100


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
def test_multisteps_needs_at_most_one_copy_of_the_parameters(fused):
    assert dense_scratch(g.MultiSteps(g.adam(0.1), 4), PARAMS, fused=fused) < 2.01 * LEAF_BYTES
