"""A run: adjacent rules that each work on one leaf at a time, and so share one pass over it."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from gradtx.backends import dispatch
from gradtx.backends.batch import Batch, Member, Result
from gradtx.backends.dispatch import Kernels
from gradtx.backends.native.fused import is_empty
from gradtx.catch_up.clock import Clock
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.engine.bound_rule import BoundRule
from gradtx.engine.flow import Flow, Leaf, Pending
from gradtx.engine.leaf_step import LeafStep, Scalars
from gradtx.engine.reuse import is_safe_to_cache
from gradtx.engine.rule_stage import LeafRunner
from gradtx.engine.seeds import leaf_seed
from gradtx.engine.store import SlotStore, leaf_indices
from gradtx.rule.idle import INERT
from gradtx.rule.slots import StageState
from gradtx.sparse.rows import at_depth, depth_of, is_coalesced


@dataclasses.dataclass(frozen=True)
class Run:
    """Adjacent rules of a chain.

    Attributes:
        runners: The rules, by their key in the state.
        clock: The chain's clock, if rows catch up in this run.
    """

    runners: Mapping[str, LeafRunner]
    clock: Clock | None = None

    def update(self, flow: Flow, states: Mapping[str, StageState]) -> dict[str, Any]:
        """Changes the flow's updates in place, and returns the stage states that changed."""
        return _RunCall(self, flow, states).run()


def resolve_leaves(flow: Flow) -> None:
    """Coalesces rows and does any pending work, for a stage that reads the updates."""
    for leaf in flow:
        raw = leaf.is_sparse and not is_coalesced(leaf.update) and not is_empty(leaf.update)
        if raw and flow.kernels:  # A kernel with no rules only sums the repeated ids.
            batch = Batch(Scalars({}, None, (), None), {}, [Member(leaf.update, None, None, {})])
            kernels = Kernels(flow.kernels.required)
            (result,) = dispatch.run(LeafStep(()), batch, [leaf.path], kernels, reusable=True)
            leaf.update = result.update
        leaf.resolve()


def _fit_rows(leaf: Leaf, rules: Sequence[BoundRule], stores: Iterable[SlotStore]) -> None:
    """Treats each table of a stack as a single row, if a rule or a slot does."""
    if depth_of(leaf.update) == 1:
        return
    depths = {each.runner.row_depth(leaf.update.shape) for each in rules}
    if 1 in depths or not all(x.keeps_stacked_rows_apart(leaf) for x in stores):
        leaf.settle()
        leaf.update = at_depth(leaf.update, 1)


class _RunCall:
    """One call of a run. It groups the leaves by type, and gives each group to a back end."""

    def __init__(self, run: Run, flow: Flow, states: Mapping[str, StageState]) -> None:
        self.flow = flow
        self.rules = [BoundRule(k, x, flow, states[k], steps=True) for k, x in run.runners.items()]
        self.lagging = run.clock and LaggingRows(run.clock, flow, states, self.rules)

    def run(self) -> dict[str, Any]:
        by_type: dict[Hashable, list[tuple[Leaf, Member]]] = {}
        seed = self.flow.seed if self.flow.is_final else None
        for leaf in self.flow:
            rules, lagging = self._rules_of(leaf), self._arrears_of(leaf)
            stores = self._stores_of(leaf, rules)
            if not all(each.holds(leaf) for each in stores.values()):
                leaf.update = None
            elif rules or lagging:
                _fit_rows(leaf, rules, stores.values())
                slots = {name: each.get(leaf) for name, each in stores.items()}
                if lagging:
                    _begin_step(lagging, leaf)
                    slots |= lagging.slots(leaf)
                member = leaf.member(slots, leaf_seed(seed, leaf.param, leaf.path))
                by_type.setdefault(self._type_of(leaf, member, rules), []).append((leaf, member))
        for group in by_type.values():
            self._step(*map(list, zip(*group, strict=True)))
        enabled = self.flow.is_enabled
        states = {each.key: each.state_after_step(enabled) for each in self.rules}
        return states | (self.lagging.next_states() if self.lagging else {})

    def _rules_of(self, leaf: Leaf) -> list[BoundRule]:
        return [each for each in self.rules if leaf.path in each.paths]

    def _arrears_of(self, leaf: Leaf) -> LaggingRows | None:
        """Returns ``None`` for a leaf that has nothing to catch up, and so takes the plain step."""
        may_lag = leaf.is_sparse or leaf.path not in self.flow.current
        return self.lagging if self.lagging and may_lag and self.lagging.tracks(leaf) else None

    def _stores_of(self, leaf: Leaf, rules: Sequence[BoundRule]) -> dict[str, SlotStore]:
        own, lagging = {x.key: x.store for x in rules if x.store}, self._arrears_of(leaf)
        return own | (lagging.stores(leaf) if lagging else {})

    def _type_of(self, leaf: Leaf, member: Member, rules: Sequence[BoundRule]) -> Hashable:
        """Returns a key that is equal for leaves that can share a traced step and its scalars."""
        arrays, structure = jax.tree.flatten(member)
        fields = ((each.key, *each.fields_of(leaf).values()) for each in rules)
        numbers = map(id, (leaf.enabled, *leaf.pending.factors, *leaf.pending.links))
        stays = bool(self.flow.kernels and leaf.path in self.flow.kernels.staying)
        split = self.flow.split_of(leaf)
        return *fields, *numbers, stays, split, structure, *map(jax.typeof, arrays)

    def _step(self, leaves: list[Leaf], members: list[Member]) -> None:
        first, rules = leaves[0], self._rules_of(leaves[0])
        stores, (factors, links, numbers) = self._stores_of(first, rules), first.pending
        for each in rules:
            link = each.link(first, links[-1].dtype if links else first.dtype)
            links += (link,)
            numbers = {**numbers, link.key: each.numbers(first, link.dtype)}
            for leaf in leaves:
                leaf.note(each.record(leaf, link, numbers[link.key]))
        if not stores and self._can_wait(rules):
            # The links get numbers as keys, since a later run may have rules of the same names.
            links = tuple(dataclasses.replace(x, key=f"#{n}") for n, x in enumerate(links))
            numbers = dict(zip((x.key for x in links), numbers.values(), strict=True))
            for leaf in leaves:
                leaf.pending = Pending(factors, links, numbers)
            return
        catch_up = time = None
        if lagging := self._arrears_of(first):
            catch_up, time, of_parts = lagging.plan(first, ticks=first.is_sparse)
            numbers = {**of_parts, **numbers}
        step = LeafStep(links, catch_up, is_final=self.flow.is_final, path=first.path)
        results = dispatch.run(
            step,
            Batch(
                Scalars(numbers, time, factors, first.enabled),
                leaf_indices(stores, leaves),
                members,
            ),
            [leaf.path for leaf in leaves],
            self._kernels_for(leaves, rules),
            reusable=is_safe_to_cache(step.rules),
        )
        for leaf, result in zip(leaves, results, strict=True):
            _store_result(leaf, result, stores, rules)

    def _can_wait(self, rules: Sequence[BoundRule]) -> bool:
        """Returns whether to defer these rules, which have no slots, to the next run's kernel."""
        apart = any(each.runner.needs_xla or each.runner.runs_alone for each in rules)
        return self.flow.kernels is not None and not (self.flow.is_final or apart)

    def _kernels_for(self, leaves: list[Leaf], rules: list[BoundRule]) -> Kernels | None:
        """Returns permission to use a native kernel, or records why not and returns ``None``."""
        if not (kernels := self.flow.kernels):
            return None
        paths, runners = [leaf.path for leaf in leaves], [each.runner for each in rules]
        for runner in (x for x in runners if x.needs_xla):
            kernels.keep_on_xla(paths, f"{runner.stage_name} needs the whole leaf")
        if is_empty(leaves[0].update):
            kernels.keep_on_xla(paths, "it has no elements")
        if alone := [x.stage_name for x in runners if x.runs_alone]:
            kernels.note_xla_stage(paths, f"{alone[0]} runs on its own")
        elif not (self.flow.is_final or leaves[0].is_sparse or kernels.required):
            # A kernel would write the whole update to memory, which XLA avoids by fusing.
            kernels.keep_on_xla(paths, "a later stage reads its dense update")
        return None if alone or paths[0] in kernels.staying else kernels


def _begin_step(lagging: LaggingRows, leaf: Leaf) -> None:
    if not leaf.is_sparse:
        lagging.mark_flushed(leaf)
        return
    if any(link.role not in INERT for link in leaf.pending.links):
        leaf.resolve()  # Pending rules without catch_up must not see the overdue rows.
    lagging.begin_sparse_step(leaf)


def _store_result(
    leaf: Leaf, result: Result, stores: Mapping[str, SlotStore], rules: list[BoundRule]
) -> None:
    for key, arrays in result.slots.items():
        stores[key].put(leaf, arrays)
    leaf.drift, leaf.pending = result.drift, Pending()
    leaf.update, leaf.stepped = result.update, result.param
    for each in rules:
        if each.store:
            each.store.count_step(leaf)
