"""Turning catch-up on in each chain of an optimizer where it gives the dense result.

The stages keep their names and slots, so the result's state is the optimizer's own, plus a clock
for each chain that catches up. Every other chain takes dense steps, and its stages say why.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from gradtx.base.flat_tree import Flat
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import join
from gradtx.catch_up.clock import clocks_of
from gradtx.catch_up.order import NOT_CLOSE
from gradtx.catch_up.rows import LAST_STEP
from gradtx.combinators.inject import Injected
from gradtx.core.foreign import Foreign, is_own_update
from gradtx.core.transformation import StageList, Transform, pipeline_of, stages_of
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage, joins_runs
from gradtx.engine.stage import Stage
from gradtx.rule.idle import NEEDS_CATCH_UP, CannotCatchUp, Idle
from gradtx.rule.slots import LEAF_COUNTS, Arrays, StageState
from gradtx.transforms.densify import densify


def sparse_tx_for(tx: Transform) -> StageList:
    if not is_own_update(tx):
        return StageList((tx if isinstance(tx, Foreign) else Foreign(tx),), bare=True)
    stages = list(pipeline_of(tx).walk())
    if not any(stage.is_lazy for stage in stages):
        tx = _without_densify(tx)
    for stage in (x for x in stages if x.reads_objective):
        return _turned_off(tx, f"{stage.user_facing_name} evaluates the loss at other parameters")
    return _turned_on(tx, judges_values=True)


def needed_arguments(sparse_tx: Transform, slots: Flat) -> Iterator[tuple[str, jax.Array]]:
    """Yields a key such as ``"scale_by_adam/eps=1e-08"`` for each argument that lagging rows read.

    With another value they would catch up to other weights. Checkpoint libraries compare only keys,
    so these make it an error to restore the arrays into such a state.
    """
    for at, clock in clocks_of(pipeline_of(sparse_tx)).items():
        if not any(key.startswith(join((*at, LAST_STEP))) for key in slots):
            continue
        for key, stage in clock.rules.items():
            for name in (
                x for x in clock.unrecorded(key) if isinstance(getattr(stage.rule, x), float)
            ):
                zeros = jnp.zeros_like(
                    slots[join((*at, LEAF_COUNTS))]
                )  # It has a mesh, if they do.
                yield f"{join((*at[:-1], key, name))}={getattr(stage.rule, name)}", zeros


def _turned_on(tx: Transform, *, judges_values: bool) -> StageList:
    """Turns catch-up on in the chain's own rules, or if none of them needs it, in its wrappers.

    Without ``judges_values`` the result does not depend on any hyperparameter's value. A step then
    finds out whether catch-up is close enough.
    """
    stages = stages_of(tx)
    own = [x for x in stages if _needs_catch_up(x)]
    for obstacle in _obstacles(stages, judges_values):
        return _turned_off(tx, obstacle)
    has_own = any(stage.when_idle is not Idle._WATCHES for stage in own)
    inside = functools.partial(_wrapper_turned_on, judges_values=judges_values)
    try:
        sparse_tx = _rebuilt(
            tx, None, (lambda x: _wrapper_turned_off(x, None)) if has_own else inside
        )
        if not (obstacle := pipeline_of(sparse_tx).why_dense or ""):
            return sparse_tx
    except CannotCatchUp as error:
        obstacle = error.reason
    if own and not has_own:  # An average of the weights can still follow the rows that stay sparse.
        return _rebuilt(tx, None, lambda x: _wrapper_turned_off(x, obstacle))
    return _turned_off(tx, obstacle)


def _turned_off(tx: Transform, obstacle: str | None) -> StageList:
    return _rebuilt(tx, obstacle or "", lambda x: _wrapper_turned_off(x, obstacle))


def _rebuilt(
    tx: Transform, obstacle: str | None, change_wrapper: Callable[[Stage], Stage]
) -> StageList:
    """Rebuilds a chain. Its rules catch up if ``obstacle`` is ``None``."""

    def changed(stage: Stage) -> Stage:
        if stage.is_lazy:
            return stage
        if not isinstance(stage, RuleStage):
            return change_wrapper(stage)
        needs = _needs_catch_up(stage)
        return dataclasses.replace(
            stage, catch_up=needs and obstacle is None, obstacle=obstacle if needs else None
        )

    return StageList(tuple(map(changed, stages_of(tx))), tx._keeps_bare_state)


def _wrapper_turned_on(stage: Stage, *, judges_values: bool) -> Stage:
    if not (stage.hands_idle_rows_on and stage.allows_catch_up):
        return _wrapper_turned_off(stage, f"rows cannot catch up inside {stage.user_facing_name}")
    if not isinstance(stage, Injected):
        return stage.with_inners(functools.partial(_turned_on, judges_values=judges_values))
    # Its optimizer is built again in each step, from values that may be traced.
    turn_on = functools.partial(_turned_on, judges_values=False)
    scheduled: list[str] = []
    stage.scheduled_inner(lambda inner: scheduled.extend(_traced_rates(turn_on(inner))))
    for name in scheduled:
        return _wrapper_turned_off(stage, f"rows cannot catch up under a schedule for {name}")
    return stage.with_inners(turn_on)


def _wrapper_turned_off(stage: Stage, obstacle: str | None) -> Stage:
    return stage.with_inners(functools.partial(_turned_off, obstacle=obstacle))


def _needs_catch_up(stage: Stage) -> bool:
    return isinstance(stage, RuleStage) and stage.when_idle in NEEDS_CATCH_UP and not stage.is_lazy


def _obstacles(stages: list[Stage], judges_values: bool) -> Iterator[str]:
    """Yields the reasons against catch-up that lie in a rule, and not in the order of the chain."""
    for stage in (x for x in stages if joins_runs(x) and not x.is_lazy):
        if stage.needs_whole_leaf:
            yield f"{stage.user_facing_name} needs the whole array"
        elif _needs_catch_up(stage) and (obstacle := stage.rule._catch_up_obstacle()):
            yield obstacle
        elif judges_values and stage.rule._catches_up_closely() is False:
            yield NOT_CLOSE


def _traced_rates(tx: Transform) -> Iterator[str]:
    """Yields the traced hyperparameters on which it depends whether catch-up is right."""
    for clock in clocks_of(pipeline_of(tx)).values():
        for key, stage in clock.rules.items():
            values = stage.hyperparameters()
            traced = [name for name, x in values.items() if isinstance(x, Tracer)]
            yield from (name for name in traced if name in clock.unrecorded(key))
            if isinstance(stage.rule._catches_up_closely(), Tracer):
                yield from traced


class _Skipped(densify):
    """Keeps the place of ``densify`` in the state. A dense step would give the same result."""

    when_idle = Idle.RESTS

    @property
    def stage_name(self) -> str:
        return "densify"

    def transform(self, flow: Flow, state: StageState, stage: RuleStage) -> Arrays:
        return {}


def _without_densify(tx: Transform) -> Transform:
    """Skips a leading ``densify()``, with which Keras's optimizers are imported."""
    first, *rest = stages_of(tx)
    if not isinstance(first.value, densify):
        return tx
    return StageList((*stages_of(_Skipped()), *rest))
