"""Finding the part of an old state that each stage of a new optimizer continues from."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gradtx.base import dtypes
from gradtx.base.paths import Path, quote, quote_all
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine.layout import Role, codecs_of, keys_of, with_role
from gradtx.engine.pipeline import Part
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.slots import COUNT, OVERRIDES
from gradtx.state.old_state import Node, OldState
from gradtx.state.pairing import Pairing, Places
from gradtx.state.places import Place, numbered, places_of

_SAM_ASCENT_STATE = "adv_state"

_PASS_OLD_TX = (
    "Pass the optimizer that made the state: migrate(old_state, tx, params, old_tx=...). If that "
    "is optax's, migrate to gradtx's copy of it first."
)
_NAME_THEM = (
    "Migrate twice: first to the old optimizer with these stages named by named_chain, and then "
    "to the new one, in which each stage that continues has its name."
)


class Origins:
    """Answers where a new stage's entries come from, and raises where a guess could be wrong."""

    def __init__(
        self, old: OldState, old_tx: Transform | None, news: Places, fresh: Mapping[Path, Any]
    ) -> None:
        self._old, self._fresh = old, fresh
        self._new = {x.part: x for x in news if x.part}
        self._known = places_of(pipeline_of(old_tx)) if old_tx else []
        for x in self._known:
            if isinstance(x.stage, RuleStage) and COUNT not in old.children.get(x.keys, ()):
                raise ValueError(
                    f"migrate: old_state has no {quote(x.keys)}, so old_tx did not make it. Pass "
                    "the optimizer that did, or leave old_tx out."
                )
        self.entries = functools.cache(self._entries)
        self._namesakes = functools.cache(self._find_namesakes)
        self._unknown = functools.cache(Place)
        self._pairing = functools.cache(Pairing)

    def of_leaf(self, part: Part, leaf: Path) -> Node | None:
        """Returns the old stage whose slots for this leaf the new stage takes."""
        new, (olds, news) = self._new[part], self._namesakes(part)
        names = [codec.name for codec in codecs_of(part.entries)]
        pairing = self._pairing(olds, news)
        pairs = pairing.pairs
        olds = tuple(x for x in olds if any(self._node(x).find(k, *leaf) for k in names))
        news = tuple(x for x in news if any((*x.keys, k, *leaf) in self._fresh for k in names))
        if pairs.get(new) in olds:
            return self._node(pairs[new])
        if new not in pairing.doubts:
            staying = {y for x in news if pairs.get(x) in olds for y in (x, pairs[x])}
            # A leaf can move between stages that run side by side, but not along a chain.
            before_or_after = {old for x, old in pairs.items() if x.leaves & new.leaves}
            if own := pairs.get(new):
                before_or_after |= {x for x in olds if self._overlap(x, own, names)}
            else:  # The pairing has already refused it the stages that no other one continues.
                before_or_after |= set(olds) - set(pairs.values())
            olds = tuple(x for x in olds if x not in staying | before_or_after)
            news = tuple(x for x in news if x not in staying)
        paths = [(name, *leaf) for name in names]
        old = self._decide(new, _choices(self._pairing(olds, news), new), paths)
        return self._node(old) if old else None

    def of_stage(self, part: Part, sources: Collection[Node]) -> tuple[Node | None, bool]:
        """Returns the old stage whose count and shared values the new stage takes.

        ``sources`` are those that gave it slots. The second result tells whether it also takes the
        overrides, which it does not from a stage that continues under the same name.
        """
        new, (olds, news) = self._new[part], self._namesakes(part)
        pairing = self._pairing(olds, news)
        choices = _choices(pairing, new)
        kept = {x for y, x in pairing.pairs.items() if y is not new and _stays(pairing, x, y)}
        if new not in pairing.pairs:
            # A stage that was split into groups continues in each of them.
            families = set(map(pairing.family, news))
            gone = tuple(x for x in olds if x not in kept and pairing.family(x) not in families)
            rivals = tuple(x for x in news if x is new or x.leaves & new.leaves)
            if len(rivals) < len(news) and {*choices} <= {*gone, None}:
                choices = _choices(self._pairing(gone, rivals), new)
        if givers := [x for x in olds if self._node(x) in sources]:
            choices = [x for x in choices if x in givers] or [*givers]
        paths = [x for x in self.entries(part) if _matters(part, x)]
        if not (has_settings := kept.isdisjoint(choices)):
            paths = [x for x in paths if x[0] not in with_role(part.entries, Role.SETTING)]
        old = self._decide(new, choices, paths)
        return self._node(old) if old else None, has_settings

    def _decide(
        self, new: Place, choices: Sequence[Place | None], paths: Sequence[Path]
    ) -> Place | None:
        """Picks one of the choices, provided that they agree on the entries at ``paths``."""

        def value(old: Place | None, path: Path) -> Any:
            found = self._node(old).get(*path) if old else None
            return self._fresh.get(new.keys + path) if found is None else found

        for path in paths:
            if not all(_same(value(x, path), value(choices[0], path)) for x in choices[1:]):
                raise _ambiguity_error(new, choices, path)
        return next((x for x in choices if x and x.keys == new.keys), choices[-1])

    def _entries(self, part: Part) -> dict[Path, Any]:
        """Returns a stage's fresh entries by relative path, without those of its inner stages."""
        depth, inners = len(part.keys), part.stage.inners()
        below = {path[depth:]: x for path, x in self._fresh.items() if path[:depth] == part.keys}
        return {p: x for p, x in below.items() if not any(p[: len(at)] == at for at in inners)}

    def _find_namesakes(self, part: Part) -> tuple[tuple[Place, ...], ...]:
        """Returns the old and the new stages of a stage's kind."""
        olds = [x for x in self._known if x.part and _kind(x.part) == _kind(part)]
        olds = olds or list(map(self._unknown, self._search(part)))
        news = [x for x in self._new.values() if x.part and _kind(x.part) == _kind(part)]
        if part.stage.is_foreign:
            own = self.entries(part).keys()
            olds = [x for x in olds if _are_alike(own, self._node(x))]
            news = [x for x in news if x.part and _are_alike(own, Node((), self.entries(x.part)))]
        # SAM's ascent and descent optimizers may have stages of the same name. Keep them apart.
        ascends = _SAM_ASCENT_STATE in part.keys
        return tuple(
            tuple(x for x in side if (_SAM_ASCENT_STATE in x.keys) == ascends)
            for side in (olds, news)
        )

    def _search(self, part: Part) -> list[Path]:
        """Returns the keys in the old state at which a stage of this kind could be."""
        old, stage, kind = self._old, part.stage, _kind(part)
        fields = {path[0] for path in self.entries(part) if path}
        if isinstance(stage, Wrapper) and stage.state_type:
            trees = {codec.name for codec in codecs_of(part.entries)}
            own = {path[0] for path in self.entries(part) if len(path) == 1} - trees
            telling = set(stage.state_type._fields) - {COUNT}
            return [x.keys for x in old.holding(own) if telling & old.children[x.keys]]
        everywhere = [*old.children, *(old.arrays if stage.is_foreign else ())]
        named = [x for x in everywhere if x and kind in (x[-1], numbered(x[-1])[0])]
        if stage.is_foreign:  # Alone, or alone in a wrapper, it has no key of its own.
            bare = {_family(x.keys) for x in self._new.values() if x.stage and x.stage.is_foreign}
            found = [x for x in everywhere if x in named or _family(x) in bare]
            return found if () in found else [*found, ()]
        needed = {COUNT} if isinstance(stage, RuleStage) else fields
        needs_count = getattr(stage.value, "bias_correction", False)
        from_optax = [x.keys for x in old.from_optax(kind, needs_count)]
        return [x for x in named if needed & old.children[x]] + from_optax

    def _overlap(self, first: Place, second: Place, slots: Collection[str]) -> bool:
        """Returns whether two old stages have slots for the same leaf."""
        common = self._node(first).arrays.keys() & self._node(second).arrays.keys()
        return any(path[0] in slots for path in common)

    def _node(self, old: Place) -> Node:
        return self._old.node(old.keys)


def _kind(part: Part) -> str:
    return part.name if part.stage.is_clock else part.stage.stage_name


def _family(keys: Path) -> Path:
    return tuple(numbered(key)[0] for key in keys)


def _choices(pairing: Pairing, new: Place) -> list[Place | None]:
    return pairing.doubts.get(new) or [pairing.pairs.get(new)]


def _stays(pairing: Pairing, old: Place, new: Place) -> bool:
    labels = pairing.labels(old)
    return old.keys == new.keys or bool(labels and labels == pairing.labels(new))


def _are_alike(paths: Collection[Path], other: Node) -> bool:
    """Returns whether two custom stages are of one kind. Many kinds have a count."""
    telling = [path for path in paths if path[-1:] != (COUNT,)]
    if telling:
        return any(other.find(*path) is not None for path in telling)
    return set(paths) == other.arrays.keys()


def _matters(part: Part, path: Path) -> bool:
    """Returns whether this entry belongs to the whole stage, and affects its updates."""
    stage = part.stage
    if path == (COUNT,) and isinstance(stage, RuleStage):
        has_schedule = any(map(callable, stage.hyperparameters().values()))
        counts_by_leaf = stage.codecs and not getattr(stage.rule, "global_step", True)
        return has_schedule or (stage.needs_state and not counts_by_leaf)
    by_leaf = with_role(part.entries, Role.SLOT, Role.STAMP, Role.LEAF_COUNT, Role.HISTORY)
    return keys_of(by_leaf).isdisjoint(path[:1])


def _same(first: Any, second: Any) -> bool:
    def plain(x: Any) -> Any:
        return jax.random.key_data(x) if dtypes.is_kind(x, jax.dtypes.prng_key) else x

    return np.array_equal(plain(first), plain(second))


def _ambiguity_error(new: Place, choices: Sequence[Place | None], path: Path) -> ValueError:
    olds = [x for x in choices if x]
    advice = _NAME_THEM if all(x.stage for x in olds) else _PASS_OLD_TX
    if path[:1] == (OVERRIDES,):
        advice += f" Or first clear the override of {path[1]}, by giving set_hyperparams None."
    return ValueError(
        f"migrate: cannot tell which old stage {quote(new.keys)} continues: "
        f"{quote_all(x.keys for x in olds)}{', or none' * (None in choices)}. That decides its "
        f"{quote(path) if path else 'state'}.\n  {advice}"
    )
