import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.runner import Runner
from gradtx.schedules.base import Curve
from gradtx.testing import CHECKS, check_contract
from tests.catalogue import NAMES, SCHEDULES, TRANSFORMS, WITH_MORE_INPUTS, name

# These checks take most of the time. A stage gets them as part of its optimizer.
COMPILED = (
    "donation",
    "transformations",
    "backends_agree",
    "no_table_scratch",
    "converges",
    "extreme_gradients",
    "last_count",
)
IN_A_RECIPE = {
    type(stage.value).__name__
    for tx in TRANSFORMS + WITH_MORE_INPUTS
    for stage in pipeline_of(tx).walk()
    if isinstance(stage, Runner) and stage.recipe
}
SKIPPED = {
    "densify": ["no_table_scratch"],
    "master_weights": ["narrow_parameters"],  # Its updates make up for earlier rounding.
    "set_to_zero": ["converges"],
    "freeze": ["converges"],
    "keep_params_nonnegative": ["converges"],
    "selective_transform": ["converges"],
    "lookahead": ["last_count"],  # With reset_state, these two start an optimizer's count again.
    "sam": ["last_count"],
}
# In the catalogue these name the contract's two leaves, so they fit no other tree.
FOR_ANY_TREE = {
    "add_decayed_weights": gradtx.add_decayed_weights(0.01),
    "freeze": gradtx.freeze(False),
    "scale_by_group": gradtx.scale_by_group({True: 0.5}),
    "masked": gradtx.masked(gradtx.trace(0.5), True),
    "muon": gradtx.contrib.muon(0.02),
    "partition": gradtx.partition({"a": gradtx.adam(0.1)}, "a"),
    "selective_transform": gradtx.selective_transform(gradtx.sgd(0.1, 0.5), freeze_mask=False),
}


@pytest.mark.exhaustive("adamw")
@pytest.mark.filterwarnings("ignore:partition. no parameter has the label")
@pytest.mark.parametrize("tx", TRANSFORMS, ids=name)
def test_each_transformation_keeps_the_contract(tx):
    kind = name(tx)
    skip = SKIPPED.get(kind, [])
    if kind in IN_A_RECIPE:
        skip = [*skip, *COMPILED]
    if kind == "scale_by_muon":
        tx = gradtx.masked(tx, lambda params: jax.tree.map(lambda x: jnp.ndim(x) == 2, params))
    if kind in FOR_ANY_TREE:
        check_contract(FOR_ANY_TREE[kind], skip=set(CHECKS) - {"odd_leaves"})
        skip = [*skip, "odd_leaves"]
    check_contract(tx, skip=skip, extra_args={"value": 1.0})


@pytest.mark.slow
@pytest.mark.parametrize("tx", WITH_MORE_INPUTS[3:], ids=name)
def test_so_does_each_optimizer_that_needs_more_than_a_gradient(tx):
    # JAX has no reverse derivative of the loop in a line search.
    check_contract(tx, skip=["differentiable"] * (name(tx) != "dpsgd"))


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


def _clipped(grads):
    return jax.tree.map(lambda x: jnp.clip(x, -1, 1), grads)


def _next(state):
    return {"count": state["count"] + 1}
