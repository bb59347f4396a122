"""Deciding which old stage each new one continues, among stages of one kind.

Their keys cannot tell: removing ``ema`` renames ``ema_2``.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from gradtx.engine.nested import Keys
from gradtx.rule.value import are_equal
from gradtx.state.places import Place, arguments_of, numbered

Places: TypeAlias = Sequence[Place]
_Trait: TypeAlias = Callable[[Place], object]


class Pairing:
    """Pairs old stages with new ones. A new stage that is in neither attribute starts fresh.

    Attributes:
        pairs: The old stage that each new one continues.
        doubts: For each new stage that is undecided, the old ones that it may continue. ``None``
            among them means that it may also be new.
    """

    def __init__(self, olds: Places, news: Places) -> None:
        self.pairs: dict[Place, Place] = {}
        self.doubts: dict[Place, list[Place | None]] = {}
        self._decided: set[Place | None] = set()
        self._is_known = all(x.stage for x in olds)
        self._names = {label for x in news for label in x.labels}
        traits = (_arguments, _wrappers, _contents) if self._is_known else ()
        self._pair(olds, news, (self.labels, *traits))

    def labels(self, place: Place) -> Keys:
        """Returns the user's names for a stage. With no old optimizer, any key may be one."""
        if self._is_known:
            return place.labels
        return tuple(key for key in place.keys if key in self._names)

    def family(self, place: Place) -> Keys:
        """Returns a stage's keys without the numbers, which change when a chain is edited."""
        return tuple(key if key in self._names else numbered(key)[0] for key in place.keys)

    def _pair(self, olds: Places, news: Places, traits: Sequence[_Trait]) -> None:
        """Pairs the stages that share the first trait, and then the rest, by the other traits."""
        for n, trait in enumerate(traits):
            for group in _groups(self._open(olds), self._open(news), trait):
                self._pair(*group, traits[n + 1 :])
        if self._is_known:
            self._pair_by_neighbours(olds, news)
        else:
            self._pair_by_keys(olds, news)
        olds, news = self._open(olds), self._open(news)
        if not (olds and news):
            return
        pairs = list(zip(self._in_order(olds), news, strict=False))
        if len(olds) == len(news) == len(pairs) and not any(self._crosses(*x) for x in pairs):
            self._join(pairs)
            return
        if self._are_named_apart(olds, news):
            return
        may_be_new = [None] * (len(news) > len(olds) or len(olds) == len(news) == len(pairs))
        self.doubts |= {new: [*olds, *may_be_new] for new in news}
        self._decided.update(olds, news)

    def _pair_by_neighbours(self, olds: Places, news: Places) -> None:
        """Pairs two stages if they have more neighbours in common than with any other."""
        olds, news = self._open(olds), self._open(news)
        common = {(old, new): _common_neighbours(old, new) for old in olds for new in news}
        for (old, new), shared in common.items():
            others = itertools.chain(
                ((old, x) for x in news if x is not new), ((x, new) for x in olds if x is not old)
            )
            if any(shared) and all(len(common[x]) < len(shared) for x in others):
                self._join([(old, new)])

    def _pair_by_keys(self, olds: Places, news: Places) -> None:
        """Pairs the stages in each family whose size is unchanged, if no stage was removed."""
        olds, news = self._open(olds), self._open(news)
        if not olds or len(olds) > len(news):
            return
        whole = {x: self.family(x) for x in (*olds, *news)}
        inner: dict[Place, Keys] = {}
        for side in olds, news:  # A wrapper around them all may have been added or removed.
            levels = zip(*(whole[x][:-1] for x in side), strict=False)
            depth = len(list(itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)))
            inner |= {x: whole[x][depth:] for x in side}
        is_same = sorted(map(inner.__getitem__, olds)) == sorted(map(inner.__getitem__, news))
        for old, new in _groups(olds, news, (inner if is_same else whole).get):
            if len(old) == len(new):
                self._join(list(zip(sorted(old, key=_numbers), new, strict=True)))

    def _in_order(self, olds: Places) -> Places:
        """Returns the stages in the order in which they ran, or none if that is unknown."""
        if self._is_known:
            return olds
        olds = sorted(olds, key=_numbers)
        for first, second in itertools.pairwise(map(_numbers, olds)):
            fork = next(((x, y) for x, y in zip(first, second, strict=False) if x != y), None)
            if not fork or fork[0][0] != fork[1][0]:
                return []
        return olds

    def _crosses(self, old: Place, new: Place) -> bool:
        """Returns whether this pair would have moved past another, on the same parameters.

        One stage may then have been removed, and another added.
        """
        others = [(x, y) for y, x in self.pairs.items() if y.leaves & new.leaves]
        if not self._is_known:
            return bool(others) and self.labels(old) != self.labels(new)
        if are_equal(_arguments(old), _arguments(new)) or (new.labels and old.labels == new.labels):
            return False
        return any((x.position < old.position) != (y.position < new.position) for x, y in others)

    def _are_named_apart(self, olds: Places, news: Places) -> bool:
        """Returns whether these stages have other names, in a chain whose names do hold."""
        before, after = ({x.labels for x in side} for side in (olds, news))
        named = [new for new, old in self.pairs.items() if new.labels == old.labels != ()]
        holds = all(any(x.leaves & new.leaves for x in named) for new in news)
        return holds and all(before | after) and before.isdisjoint(after)

    def _join(self, pairs: Sequence[tuple[Place, Place]]) -> None:
        self.pairs |= {new: old for old, new in pairs}
        self._decided.update(*pairs)

    def _open(self, places: Places) -> Places:
        return [x for x in places if x not in self._decided]


def _groups(olds: Places, news: Places, trait: _Trait) -> Iterator[tuple[Places, Places]]:
    """Yields the old and the new stages that share each value. A trait may have no hash."""
    values = {x: trait(x) for x in (*olds, *news)}
    while news:
        value = values[news[0]]
        old, new = ([x for x in side if are_equal(values[x], value)] for side in (olds, news))
        news = [x for x in news if x not in new]
        if old and value:
            yield old, new


def _arguments(place: Place) -> object:
    return arguments_of(place.stage)


def _wrappers(place: Place) -> object:
    return "inside", *map(arguments_of, place.wrappers)


def _contents(place: Place) -> object:
    inners = place.stage.inners().values() if place.stage else ()
    return [arguments_of(stage) for inner in inners for stage in inner.walk()]


def _common_neighbours(old: Place, new: Place) -> list[object]:
    """Returns the neighbours in common. A chain's end is ``None``, and is no proof alone."""
    pairs = zip(map(arguments_of, old.neighbours), map(arguments_of, new.neighbours), strict=True)
    return [x for x, y in pairs if are_equal(x, y)]


def _numbers(place: Place) -> list[tuple[str, int]]:
    return list(map(numbered, place.keys))
