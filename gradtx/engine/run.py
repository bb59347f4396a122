"""A run: adjacent rules that each work on one leaf at a time, and so share one pass over it."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep, Paths
from gradtx.engine.rule_stage import BoundRule, RuleStage
from gradtx.engine.seam import ClockStage, Lagging
from gradtx.engine.store import SlotStore, positions_of
from gradtx.rule.slots import StageState
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, at_depth, depth_of, is_coalesced
from gradtx.storage.codec import Format
from gradtx.storage.weights import leaf_seed


@dataclasses.dataclass(frozen=True)
class Run:
    """Adjacent rules of a chain.

    Attributes:
        stages: The rules, by their key in the state.
        clock: The chain's clock, if rows catch up in this run.
    """

    stages: Mapping[str, RuleStage]
    clock: ClockStage | None = None

    def update(self, flow: Flow, states: Mapping[str, StageState]) -> dict[str, Any]:
        """Changes the flow's updates in place, and returns the stage states that changed."""
        rules = [stage.stepping(key, flow, states[key]) for key, stage in self.stages.items()]
        lagging = self.clock.lagging(flow, states, rules) if self.clock else None
        for group in _by_type(flow, rules, lagging):
            step = group.step(flow.goal)
            if group.stores or not flow.backend.postpones(step):
                group.store(flow.backend.run(step, group.arrays))
            else:
                for leaf in group.leaves:
                    leaf.pending = step
        enabled = flow.is_enabled
        new = {each.key: each.state_after_step(enabled) for each in rules}
        return new | (lagging.next_states() if lagging else {})


@dataclasses.dataclass
class _Group:
    """Leaves of one type: their shapes, dtypes, kinds of gradient and rules are equal.

    Tables with sparse gradients may differ in their numbers of rows.

    Attributes:
        lagging: The chain's lagging rows, if those of these leaves catch up in this step.
        stores: The stores of all the slots that the step changes.
    """

    rules: list[BoundRule]
    lagging: Lagging | None
    stores: dict[str, SlotStore]
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    arrays: list[LeafArrays[Array]] = dataclasses.field(default_factory=list)

    def step(self, goal: Goal) -> LeafStep:
        first = self.leaves[0]
        pending = first.pending or LeafStep()
        steps = list(pending.rules)
        for rule in self.rules:
            steps.append(rule.step_for(first, steps[-1].dtype if steps else first.dtype))
            for leaf in self.leaves:
                leaf.note(rule.record(leaf, steps[-1]))
        return LeafStep(
            rules=tuple(steps),
            factors=pending.factors,
            catch_up=self.lagging.for_step(first) if self.lagging else None,
            enabled=first.enabled,
            positions=positions_of(self.stores, self.leaves),
            goal=goal,
            paths=Paths(leaf.path for leaf in self.leaves),
            owners=first.owners,
        )

    def store(self, results: list[LeafArrays[Array]]) -> None:
        for leaf, result in zip(self.leaves, results, strict=True):
            for key, arrays in result.slots.items():
                self.stores[key].put(leaf, arrays)
            leaf.update, leaf.stepped = result.update, result.param
            leaf.drift, leaf.pending = result.drift, None
            for rule in self.rules:
                if rule.store:
                    rule.store.count_step(leaf)


def _by_type(flow: Flow, all_rules: Sequence[BoundRule], lagging: Lagging | None) -> list[_Group]:
    """Groups the leaves that can share a traced step, and collects each one's arrays."""
    groups: dict[Hashable, _Group] = {}
    for leaf in flow:
        rules = [rule for rule in all_rules if leaf.path in rule.flow.leaves]
        may_lag = leaf.is_sparse or leaf.path not in flow.current
        lagging_stores = lagging.stores(leaf) if lagging and may_lag else {}
        stores = {rule.key: rule.store for rule in rules if rule.store} | lagging_stores
        if not all(store.holds(leaf) for store in stores.values()):
            leaf.update = None
            continue
        if not (rules or stores):
            continue
        if leaf.is_stack:
            _fit_stack(leaf, rules, stores.values())
        own = lagging if lagging_stores else None
        history = own.begin_step(leaf) if own else None
        is_rounded = flow.goal is Goal.PARAM and flow.seed is not None
        seed = leaf_seed(flow.seed, leaf.param, leaf.path) if is_rounded else None
        slots = {key: store.get(leaf) for key, store in stores.items()}
        arrays = leaf.arrays(slots, history=history, seed=seed)
        formats = tuple(each for store in stores.values() for each in store.formats(leaf))
        shared = id(leaf.enabled), id(leaf.pending), *(rule.kind_for(leaf) for rule in rules)
        key = *shared, flow.split_of(leaf), leaf.owners, formats, _type_of(arrays, formats)
        group = groups.setdefault(key, _Group(rules, own, stores))
        group.leaves.append(leaf)
        group.arrays.append(arrays)
    return list(groups.values())


def _type_of(arrays: LeafArrays[Array], formats: Iterable[Format]) -> Hashable:
    """Returns the arrays' types. A sparse step's do not include the table's number of rows."""
    rows, tables = arrays.update, (arrays.slots, arrays.param, arrays.rounded)
    is_table = (
        isinstance(rows, SparseRows)
        and depth_of(rows) == 1
        and not any(x.is_shaped for x in formats)
    )
    if not (is_table and indexing.is_known_greater(rows.num_rows, len(rows.indices))):
        return jax.tree.structure(arrays), *map(jax.typeof, jax.tree.leaves(arrays))

    def row_type(array: Array) -> Hashable:
        aval = jax.typeof(array)
        return aval.update(shape=(0, *aval.shape[1:])) if aval.shape[:1] == rows.shape[:1] else aval

    rest = arrays._replace(update=(rows.indices, rows.values), slots={}, param=None, rounded=None)
    types = *map(row_type, jax.tree.leaves(tables)), *map(jax.typeof, jax.tree.leaves(rest))
    return is_coalesced(rows), jax.tree.structure((tables, rest)), types


def _fit_stack(leaf: Leaf, rules: Sequence[BoundRule], stores: Iterable[SlotStore]) -> None:
    """Treats each table of a stack as a single row, if a rule or a slot does."""
    depths = {rule.stage.row_depth(leaf.update.shape) for rule in rules}
    if 1 in depths or not all(store.keeps_stacked_rows_apart(leaf) for store in stores):
        leaf.settle()
        leaf.update = at_depth(leaf.update, 1)
