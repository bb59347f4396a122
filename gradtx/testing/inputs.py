"""Supplies per-example gradients or a loss function to the stages that need them."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from gradtx.base.aliases import OptState, PyTree, TransformationLike
from gradtx.base.paths import Leaves
from gradtx.combinators.wrapper import Wrapper
from gradtx.engine.flow import Flow
from gradtx.line_search.line import Objective
from gradtx.rule.arithmetic import square
from gradtx.testing.subject import all_stages


def with_its_inputs(tx: TransformationLike) -> TransformationLike:
    stages = all_stages(tx)
    if any(stage.needs_examples for stage in stages):
        return _AsOneExample(tx)
    return _WithLoss(tx) if any(stage.reads_objective for stage in stages) else tx


class _AsOneExample(Wrapper):
    """Passes each gradient on as that of a batch of one example."""

    inner: Any

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        for leaf in flow:
            leaf.update = leaf.update[None]
        return super().update_stage(flow, state)


class _WithLoss(Wrapper):
    """Passes on a quadratic loss that is 0 at the parameters and has the given gradient there."""

    inner: Any

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        grads = {leaf.path: leaf.values.astype(leaf.dtype) for leaf in flow}
        start = {leaf.path: leaf.weights("the loss") for leaf in flow}

        def value_and_grad(params: PyTree) -> tuple[Any, PyTree]:
            now = Leaves(params)
            moves = {path: now[path] - x for path, x in start.items()}
            rises = (jnp.sum((grads[k].conj() * x).real + square(x) / 2) for k, x in moves.items())
            return sum(rises, 0.0), now.rebuild({k: grads[k] + x for k, x in moves.items()})

        def grad_fn(params: PyTree, step: int) -> PyTree:
            return value_and_grad(params)[1]

        keywords = {"value": 0.0, "grad": flow.grads.rebuild(grads), "grad_fn": grad_fn}
        keywords["value_fn"] = Objective(value_and_grad)
        return super().update_stage(dataclasses.replace(flow, extra_args=keywords), state)
