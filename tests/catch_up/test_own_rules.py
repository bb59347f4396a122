"""A user's rule that declares its catch-up."""

import math

import jax.numpy as jnp
import pytest

import gradtx as g
from gradtx.testing import CHECKS, check_contract
from tests.runs import assert_close, dense, normal, run, sparse_gradients

OTHER_CHECKS = set(CHECKS) - {"catches_up"}


class Mean(g.Rule):
    decay: float = g.hyperparameter(0.8, at_least=0, below=1)
    catch_up: bool = False

    when_idle = g.Idle.LINEAR

    def slots(self):
        return {"mean": g.Slot()}

    def apply(self, grad, slots, step):
        mean = self.blend("decay", slots["mean"], grad)
        return mean + 0.1 * step.param, {"mean": mean}


class SignOfMean(Mean):
    def apply(self, grad, slots, step):
        mean = self.blend("decay", slots["mean"], grad)
        return jnp.sign(mean), {"mean": mean}


class Declared(SignOfMean):
    when_idle = g.Idle.COASTS

    def idle_end(self, slots, factors, sums):
        return sums["update"] * jnp.sign(slots["mean"]), {"mean": factors["mean"] * slots["mean"]}


class Peak(g.Rule):
    """A rule with no ``catch_up`` option, which catches up whenever its chain does."""

    when_idle = g.Idle.FADES

    def slots(self):
        return {"peak": g.Slot(1.0, real=True)}

    def apply(self, grad, slots, step):
        peak = jnp.maximum(0.9 * slots["peak"], jnp.abs(grad))
        return grad / peak, {"peak": peak}


def stepping(*rules):
    return g.chain(*rules, g.scale_by_learning_rate(g.linear_schedule(0.1, 0.01, 40)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [(Mean(catch_up=True),), (Declared(catch_up=True),), (Peak(), g.trace(0.9, catch_up=True))],
    ids=["linear", "coasts", "fades"],
)
def test_a_declared_catch_up_keeps_the_contract(rules):
    check_contract(stepping(*rules), skip=OTHER_CHECKS - {"backends_agree"})


@pytest.mark.slow
@pytest.mark.parametrize("role", [g.Idle.LINEAR, g.Idle.FADES, g.Idle.RESTS])
def test_the_contract_finds_a_wrong_declaration(role):
    class Wrong(SignOfMean):
        when_idle = role

    tx = stepping(Wrong(catch_up=True), g.trace(0.5, catch_up=True))
    with pytest.raises(AssertionError, match="fails catches_up"):
        check_contract(tx, skip=OTHER_CHECKS)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_the_contract_finds_a_slot_that_fades_slowly_in_a_rule_that_claims_to_rest(state_dtype):
    class Slow(Peak):
        when_idle = g.Idle.RESTS

        def apply(self, grad, slots, step):
            return grad, {"peak": 0.9999 * slots["peak"]}

    tx = stepping(Slow(state_dtype=state_dtype), g.trace(0.5, catch_up=True))
    with pytest.raises(AssertionError, match="a zero gradient changes its slot 'peak'"):
        check_contract(tx, skip=OTHER_CHECKS)


class ByLeaf(g.Rule):
    when_idle = g.Idle.LINEAR

    def apply(self, grad, slots, step):
        decay = 0.5 * step.param if step.param.ndim > 1 else 0
        return (grad + decay) * (3 if step.path == ("b",) else 1) / math.prod(grad.shape[1:]), {}


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
def test_a_rule_may_go_by_the_leafs_path_rank_and_width(jit):
    params = {"a": normal(0, 9, 3), "b": normal(0, 9, 3), "c": normal(0, 9)}
    rows = sparse_gradients(8, 9, 2)
    grads = [{"a": x, "b": x, "c": g.SparseRows(x.indices, x.values[:, 0], 9)} for x in rows]
    tx = stepping(g.trace(0.9, catch_up=True), ByLeaf())
    want, _ = run(stepping(g.trace(0.9), ByLeaf()), params, dense(grads))
    assert_close(g.flush(tx, *run(tx, params, grads, jit=jit))[0], want)


def test_a_subclass_that_overrides_apply_inherits_no_catch_up():
    class SignAdam(g.scale_by_adam):
        def apply(self, grad, slots, step):
            update, slots = super().apply(grad, slots, step)
            return jnp.sign(update), slots

    class Squared(g.scale):
        def apply(self, grad, slots, step):
            return grad**2, {}

    for build in (
        lambda: SignAdam(catch_up=True),
        lambda: SignOfMean(catch_up=True),
        lambda: g.chain(g.adam(0.1, catch_up=True), Squared(1.0)),
    ):
        with pytest.raises(ValueError, match="can declare when_idle"):
            build()


def test_a_rule_that_coasts_must_say_how_far():
    class Silent(SignOfMean):
        when_idle = g.Idle.COASTS

    with pytest.raises(TypeError, match=r"must define idle_end\(slots, factors, sums\)"):
        Silent()
