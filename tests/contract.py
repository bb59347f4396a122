"""Which checks of the contract apply to each transformation in the catalogue."""

import jax
import jax.numpy as jnp

import gradtx
from gradtx.core.transformation import pipeline_of
from gradtx.engine.rule_stage import RuleStage
from gradtx.testing import CHECKS, check_contract
from tests.catalogue import TRANSFORMS, WITH_MORE_INPUTS, name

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
    if isinstance(stage, RuleStage) and stage.recipe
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
    # JAX has no reverse derivative of the loop in a line search.
    "lbfgs": ["differentiable"],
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


# The first three that need more inputs are checked inside the other three.
CASES = TRANSFORMS + WITH_MORE_INPUTS[3:]


def check(tx):
    kind = name(tx)
    skip = SKIPPED.get(kind, [])
    if kind == "chain" and tx in WITH_MORE_INPUTS:
        skip = SKIPPED["lbfgs"]
    if kind in IN_A_RECIPE:
        skip = [*skip, *COMPILED]
    if kind == "scale_by_muon":
        tx = gradtx.masked(tx, lambda params: jax.tree.map(lambda x: jnp.ndim(x) == 2, params))
    if kind in FOR_ANY_TREE:
        check_contract(FOR_ANY_TREE[kind], skip=set(CHECKS) - {"odd_leaves"})
        skip = [*skip, "odd_leaves"]
    check_contract(tx, skip=skip)
