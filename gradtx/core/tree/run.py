"""A run: rules in a row that each work on one leaf at a time, and so can share one pass over it."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import dtypes
from gradtx.core.backends import dispatch
from gradtx.core.backends.batch import Batch, Member, Result
from gradtx.core.backends.dispatch import Kernels
from gradtx.core.backends.native.fused import is_empty
from gradtx.core.leaf.catch_up import CLOCK, Time
from gradtx.core.leaf.hyperparameters import bound, resolve
from gradtx.core.leaf.link import Link, Numbers
from gradtx.core.leaf.step import LeafStep, Scalars
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import COUNT, OVERRIDES
from gradtx.core.tree.apply import rounding_key
from gradtx.core.tree.clock import Clock
from gradtx.core.tree.flow import Flow, Leaf, Pending
from gradtx.core.tree.reuse import is_plain_data, pattern_of
from gradtx.core.tree.runner import LeafRunner, counted
from gradtx.core.tree.store import SlotStore
from gradtx.sparse.rows import at_depth, depth_of, is_coalesced


@dataclasses.dataclass(frozen=True)
class Run:
    """Its rules by name, and the pipeline's clock if any of them catches up."""

    runners: Mapping[str, LeafRunner]
    clock: Clock | None = None

    @property
    def stamps_rows(self) -> bool:
        return self.clock is not None and self.clock.last in self.runners

    def update(self, flow: Flow, states: Mapping[str, Any]) -> dict[str, Any]:
        """Changes the flow's updates, and returns the next state of each stage that it changes."""
        return _Pass(self, flow, states, flushing=False).run()

    def flush(self, flow: Flow, states: Mapping[str, Any]) -> dict[str, Any]:
        """Catches every row's slots up, and sets each leaf's drift."""
        if self.clock is None:
            return {}
        runners = {name: x for name, x in self.runners.items() if name in self.clock.rules}
        return _Pass(Run(runners, self.clock), flow, states, flushing=True).run()


def resolve_leaves(flow: Flow) -> None:
    """Makes the updates ready for a stage that reads them."""
    for leaf in flow:
        raw = leaf.is_sparse and not is_coalesced(leaf.update) and not is_empty(leaf.update)
        if raw and flow.kernels:  # A run of no rules sums the repeats, and does no more.
            batch = Batch(Scalars({}, None, (), None), {}, [Member(leaf.update, None, None, {})])
            kernels = Kernels(flow.kernels.required)
            (result,) = dispatch.run(LeafStep(()), batch, [leaf.path], kernels, reusable=True)
            leaf.update = result.update
        leaf.resolve()


def _fit_rows_to_slots(leaf: Leaf, stores: Iterable[SlotStore]) -> None:
    """Where the rows of a stacked table share their slots, it is updated as one row."""
    if depth_of(leaf.update) == 2 and not all(x.keeps_stacked_rows_apart(leaf) for x in stores):
        leaf.settle()
        leaf.update = at_depth(leaf.update, 1)


class _Active:
    """One rule during one call."""

    def __init__(self, key: str, runner: LeafRunner, flow: Flow, state: Any, steps: bool) -> None:
        self.key, self.runner, self.state = key, runner, state
        own = runner.acts_on(flow)
        self.paths = own.leaves.keys()
        self.fields = runner.before_run(own) if steps else {}
        self.store = runner.store(own, state) if runner.codecs else None
        self.shared = runner.rule.next_shared(state) if steps else {}
        self.in_force = functools.cache(
            lambda dtype: resolve(runner.rule, runner.stage_name, state, dtype)
        )

    def link(self, leaf: Leaf, dtype: Any, role: Idle | None, history: bool) -> Link:
        runner, rule = self.runner, self.runner.rule
        formats = self.store.formats(leaf) if self.store else ()
        slots = (codec.slot for codec in runner.codecs)
        return Link(
            key=self.key,
            name=runner.stage_name,
            label=runner.typed_name,
            rule=bound(pattern_of(rule, keep_schedules=history), {}, **self.fields_of(leaf)),
            dtype=dtypes.wide(dtype, *(each.dtype for each in formats)),
            formats=formats,
            guards=any(x.real and x.dtype is None and x.axes != () for x in slots),
            global_step=rule.global_step,
            role=role,
        )

    def fields_of(self, leaf: Leaf) -> Mapping[str, Any]:
        return self.fields.get(leaf.path, {})

    def numbers(self, dtype: Any, history: bool) -> Numbers:
        counts = self.store.counts if self.store else None
        overrides = self.state[OVERRIDES] if history else None
        count = jnp.asarray(self.state[COUNT])
        return Numbers(self.in_force(dtypes.real(dtype)), self.shared, count, counts, overrides)


class _Pass:
    """One call of a run: it sorts the leaves by type, and gives each type to a back end."""

    def __init__(self, run: Run, flow: Flow, states: Mapping[str, Any], flushing: bool) -> None:
        self.plan, self.flow, self.states, self.flushing = run, flow, states, flushing
        self.rules = [_Active(k, x, flow, states[k], not flushing) for k, x in run.runners.items()]
        self.stores = {each.key: each.store for each in self.rules if each.store}
        self.time: Time | None = None
        self.clock_entries: dict[str, Any] = {}
        if run.clock:
            self.stores[CLOCK] = store = run.clock.store(flow, states[CLOCK])
            steps = int(run.stamps_rows and not flushing)
            self.time, self.clock_entries = run.clock.tick(flow, store, states, steps=steps)

    def run(self) -> dict[str, Any]:
        alike: dict[Hashable, list[tuple[Leaf, Member]]] = {}
        key = self.flow.key if self.flow.is_final else None
        for leaf in self.flow:
            rules = self._rules_of(leaf)
            stores = self._stores_of(rules)
            if not all(store.holds(leaf) for store in stores.values()):
                leaf.update = None
            elif rules or self.plan.stamps_rows:
                _fit_rows_to_slots(leaf, stores.values())
                slots = {name: store.get(leaf) for name, store in stores.items()}
                member = leaf.member(slots, rounding_key(leaf.param, leaf.path, key))
                alike.setdefault(self._type_of(leaf, member, rules), []).append((leaf, member))
        for group in alike.values():
            self._step(*map(list, zip(*group, strict=True)))
        return self._states()

    def _rules_of(self, leaf: Leaf) -> list[_Active]:
        return [each for each in self.rules if leaf.path in each.paths]

    def _stores_of(self, rules: Sequence[_Active]) -> dict[str, Any]:
        keys = {CLOCK, *(each.key for each in rules)}
        return {key: store for key, store in self.stores.items() if key in keys}

    def _type_of(self, leaf: Leaf, member: Member, rules: Sequence[_Active]) -> Hashable:
        """Equal for leaves that can share a step and its scalars."""
        arrays, structure = jax.tree.flatten(member)
        fields = ((each.key, *each.fields_of(leaf).values()) for each in rules)
        numbers = map(id, (leaf.enabled, *leaf.pending.factors, *leaf.pending.links))
        stays = bool(self.flow.kernels and leaf.path in self.flow.kernels.staying)
        return *fields, *numbers, stays, structure, *map(jax.typeof, arrays)

    def _step(self, leaves: list[Leaf], members: list[Member]) -> None:
        first, rules = leaves[0], self._rules_of(leaves[0])
        stores, (factors, links, numbers) = self._stores_of(rules), first.pending
        for each in rules:
            role, history = self._part_in_catch_up(each, links)
            link = each.link(first, links[-1].dtype if links else first.dtype, role, history)
            links += (link,)
            numbers = {**numbers, link.key: each.numbers(link.dtype, history)}
        if self._can_wait(rules):
            # Numbered, since a later run may have rules of the same names.
            links = tuple(dataclasses.replace(x, key=f"#{n}") for n, x in enumerate(links))
            numbers = dict(zip((x.key for x in links), numbers.values(), strict=True))
            for leaf in leaves:
                leaf.pending = Pending(factors, links, numbers)
            return
        stamps = stores[CLOCK].formats(first) if CLOCK in stores else ()
        places = {
            key: np.array([store.positions[leaf.path] for leaf in leaves], np.uint32)
            for key, store in stores.items()
        }
        results = dispatch.run(
            LeafStep(
                links, stamps, self.plan.stamps_rows, self.flushing, self.flow.is_final, first.path
            ),
            Batch(Scalars(numbers, self.time, factors, first.enabled), places, members),
            [leaf.path for leaf in leaves],
            self._kernels_for(leaves, rules),
            reusable=all(is_plain_data(link.rule) for link in links),
        )
        for leaf, result in zip(leaves, results, strict=True):
            self._take(leaf, result, stores)

    def _can_wait(self, rules: Sequence[_Active]) -> bool:
        """Whether these rules are better left to the kernel of the next run."""
        apart = any(each.runner.needs_whole_leaf or each.runner.runs_alone for each in rules)
        writes = self.flow.is_final or self._stores_of(rules)
        return self.flow.kernels is not None and not (writes or apart)

    def _part_in_catch_up(self, rule: _Active, before: Sequence[Link]) -> tuple[Idle | None, bool]:
        """Its role, and whether its schedules are read at the steps that a row missed."""
        if not (self.plan.clock and rule.key in self.plan.clock.rules):
            return None, False
        role = rule.runner.when_idle
        scales_momentum = role is Idle.SCALES and any(x.role is Idle.COASTS for x in before)
        return role, scales_momentum and any(map(callable, rule.runner.hyperparameters().values()))

    def _kernels_for(self, leaves: list[Leaf], rules: list[_Active]) -> Kernels | None:
        if not (kernels := self.flow.kernels):
            return None
        paths, runners = [leaf.path for leaf in leaves], [each.runner for each in rules]
        for runner in (x for x in runners if x.needs_whole_leaf):
            kernels.keep_on_xla(paths, f"{runner.stage_name} needs the whole leaf")
        if is_empty(leaves[0].update):
            kernels.keep_on_xla(paths, "it has no elements")
        if alone := [x.stage_name for x in runners if x.runs_alone]:
            kernels.leave_to_xla(paths, f"{alone[0]} runs on its own")
        elif not (self.flow.is_final or leaves[0].is_sparse or kernels.required):
            # A kernel would write the whole update out, where XLA passes it on in registers.
            kernels.keep_on_xla(paths, "a later stage reads its dense update")
        return None if alone or paths[0] in kernels.staying else kernels

    def _take(self, leaf: Leaf, result: Result, stores: Mapping[str, Any]) -> None:
        for key, arrays in result.slots.items():
            stores[key].put(leaf, arrays)
        leaf.drift, leaf.pending = result.drift, Pending()
        if not self.flushing:
            leaf.update, leaf.stepped = result.update, result.param
            for store in stores.values():
                store.tick(leaf)

    def _states(self) -> dict[str, Any]:
        states = {}
        for each in self.rules:
            changes = {**each.shared, **(each.store.state() if each.store else {})}
            state = {**each.state, **changes}
            states[each.key] = state if self.flushing else counted(state)
        if self.plan.stamps_rows:
            states[CLOCK] = {**self.clock_entries, **self.stores[CLOCK].state()}
        return states
