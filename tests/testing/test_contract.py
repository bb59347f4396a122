import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx.core.transformation import Transform
from gradtx.schedules.base import Curve
from gradtx.testing import CHECKS, check_contract
from tests import contract
from tests.catalogue import NAMES, SCHEDULES, TRANSFORMS, WITH_MORE_INPUTS, name


@pytest.mark.exhaustive("adamw")
@pytest.mark.parametrize("tx", contract.CASES, ids=name)
def test_each_transformation_keeps_the_contract(tx):
    contract.check(tx)


def test_the_catalogue_has_every_exported_transformation_and_schedule():
    kinds = {x for x in NAMES.values() if isinstance(x, type)}
    wanted = {x for x in kinds if issubclass(x, Transform | Curve)}
    assert wanted - {type(x) for x in TRANSFORMS + WITH_MORE_INPUTS + SCHEDULES} == {
        gradtx.Rule,
        gradtx.LeafRule,
    }


class ForgetsThatItSquares(gradtx.Rule):
    def slots(self):
        return {"total": gradtx.Slot()}

    def apply(self, grad, slots, step):
        total = slots["total"] + grad**2
        return grad / jnp.sqrt(total), {"total": total}


class MixesRows(gradtx.Rule):
    how: str

    def apply(self, grad, slots, step):
        mixed = {
            "mean": lambda: grad - grad.mean(0, keepdims=True),
            "norm": lambda: grad / jnp.linalg.norm(grad),
            "when large": lambda: grad / jnp.maximum(1, jnp.abs(grad).max() / 100),
            "when late": lambda: jnp.where(step.count > 10, grad - grad.mean(), grad),
            "at rank 3": lambda: grad - grad.mean() if grad.ndim == 3 else grad,
            "neighbour": lambda: grad + 0.1 * jnp.roll(grad, 1, 0),
        }
        return mixed[self.how](), {}


def pair(init=lambda params: (), update=lambda grads, state, params: (grads, state)):
    return gradtx.GradientTransformation(init, update)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("check", "tx"),
    [
        ("stable_types", pair(lambda p: p["bias"] * 0, lambda g, s, p: (g, g["bias"]))),
        ("donation", pair(init=lambda params: params)),
        ("none_leaves", pair(update=lambda g, s, p: ({**g, "bias": p["bias"]}, s))),
        ("all_rows_equal_dense", pair(update=lambda g, s, p: (_clipped(g), s))),
        *(
            ("all_rows_equal_dense", MixesRows(how))
            for how in ("mean", "neighbour", "when large", "when late", "at rank 3")
        ),
        ("all_rows_equal_dense", gradtx.chain(MixesRows("norm"), gradtx.sgd(0.1))),
        ("no_table_scratch", gradtx.chain(gradtx.densify(), gradtx.adam(0.1))),
        ("converges", gradtx.scale_by_learning_rate(0.1, flip_sign=False)),
        ("converges", gradtx.chain(gradtx.scale_by_adam(), gradtx.scale(0.05))),
        (
            "converges",
            gradtx.apply_if_finite(
                gradtx.named_chain(("a", gradtx.trace(0.5)), ("b", gradtx.scale(0.01))), 3
            ),
        ),
        ("converges", gradtx.chain(gradtx.adam(0.05), gradtx.scale(-1.0))),
        ("converges", gradtx.sgd(lambda step: jnp.where(step < 20, 0.01, 0.0))),
        ("converges", gradtx.sgd(0.05, momentum=1.0)),
        ("converges", gradtx.sgd(2.5)),
        ("converges", gradtx.sign_sgd(3.0)),
        ("converges", gradtx.selective_transform(gradtx.sgd(0.1), freeze_mask="table")),
        ("mismatches", pair()),
        ("odd_leaves", pair(update=lambda g, s, p: ({**g, "number": jnp.nan} if g else g, s))),
        ("narrow_parameters", pair(update=lambda g, s, p: (jax.tree.map(jnp.exp, g), s))),
        ("extreme_gradients", ForgetsThatItSquares()),
        ("strict_modes", ForgetsThatItSquares()),
        ("differentiable", ForgetsThatItSquares()),
        ("last_count", pair(lambda p: {"count": jnp.int32(0)}, lambda g, s, p: (g, _next(s)))),
    ],
)
def test_the_contract_catches_a_transformation_that_breaks_it(check, tx):
    with pytest.raises(AssertionError, match=f"fails {check}"):
        check_contract(tx, skip=set(CHECKS) - {check})


@pytest.mark.exhaustive
@pytest.mark.parametrize("rate", [1e-5, 1e-3, 5e-3, gradtx.linear_schedule(0.0, 1e-3, 1000)])
@pytest.mark.parametrize("kind", [gradtx.adam, gradtx.sgd])
def test_a_small_learning_rate_is_no_failure_to_converge(kind, rate):
    check_contract(kind(rate), skip=set(CHECKS) - {"converges"})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.ftrl(0.01),
        gradtx.lookahead(gradtx.sgd(0.01), 5, 0.5),
        gradtx.contrib.schedule_free_adamw(),
        gradtx.adagrad(1e-3),
        gradtx.dynamic_loss_scale(gradtx.sgd(0.1)),
        gradtx.chain(gradtx.sgd(0.1), gradtx.contrib.reduce_on_plateau()),
    ],
    ids=name,
)
def test_optimizers_converge_that_are_slow_or_read_the_weights_or_the_loss(tx):
    check_contract(tx, skip=set(CHECKS) - {"converges"})


@pytest.mark.slow
def test_only_a_stage_may_return_the_uphill_direction():
    uphill, others = gradtx.scale(0.5), set(CHECKS) - {"converges"}
    with pytest.raises(AssertionError, match="fails converges"):
        check_contract(gradtx.GradientTransformation(*uphill), skip=others, is_optimizer=True)
    stage = gradtx.chain(gradtx.scale_by_adam(), uphill)
    with pytest.raises(AssertionError, match="pass is_optimizer=False"):
        check_contract(stage, skip=others)
    check_contract(stage, skip=others, is_optimizer=False)


def _clipped(grads):
    return jax.tree.map(lambda x: jnp.clip(x, -1, 1) if x.dtype == jnp.float32 else x, grads)


def _next(state):
    return {"count": state["count"] + 1}
