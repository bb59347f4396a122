"""Transformations in sequence."""

import dataclasses
from collections.abc import Mapping, Sequence

from gradtx.aliases import TransformationLike
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_transform
from gradtx.core.spec.idle import Idle
from gradtx.core.transformation import Transform, stages_of
from gradtx.core.tree.caveats import Caveats
from gradtx.core.tree.runner import LeafRunner
from gradtx.core.tree.stage import Stage
from gradtx.selectors import FrozenMap
from gradtx.transforms.scale import identity


class chain(Transform):
    """Applies transformations in order, optax's included.

    The state has one entry for each stage, under its name, however the chains are nested. A name
    that repeats is numbered, and a stage that is not gradtx's own is called ``custom``.

    >>> import gradtx
    >>> tx = chain(gradtx.scale(2.0), gradtx.sgd(0.1, 0.9), gradtx.scale(0.5))
    >>> list(tx.init(0.0))
    ['scale', 'scale_2', 'scale_by_learning_rate', 'trace']
    """

    transforms: tuple[Transform, ...]

    def __init__(self, *args: TransformationLike) -> None:
        links = (as_transform(tx, f"chain: argument {n}") for n, tx in enumerate(args, start=1))
        object.__setattr__(self, "transforms", tuple(links))
        self.__post_init__()

    def _stages(self) -> Sequence[Stage]:
        stages = [stage for tx in self.transforms for stage in stages_of(tx)]
        if (caveats := vars(self).get("_caveats")) and isinstance(stages[0], LeafRunner):
            stages[0] = dataclasses.replace(stages[0], caveats=caveats)
        return stages or stages_of(identity())

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.transforms))})"


def with_caveats(links: Sequence[Transform], caveats: Caveats) -> chain:
    """A chain that gives these warnings, and is otherwise equal to a plain one."""
    tx = object.__new__(chain)
    object.__setattr__(tx, "_caveats", caveats)
    chain.__init__(tx, *links)
    return tx


class named_chain(Transform):
    """A chain of ``(name, transformation)`` pairs, whose state has each one's under its name.

    >>> import gradtx
    >>> tx = named_chain(("clip", gradtx.clip(1.0)), ("adam", gradtx.adam(0.1)))
    >>> list(tx.init(0.0)["adam"])
    ['scale_by_adam', 'scale_by_learning_rate']
    """

    transforms: Mapping[str, Transform]

    def __init__(self, *args: tuple[str, TransformationLike]) -> None:
        links: dict[str, Transform] = {}
        for pair in args:
            if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)):
                raise TypeError(f"named_chain takes (name, transformation) pairs, got {pair!r}.")
            if pair[0] in links:
                raise ValueError(f"named_chain: the name {pair[0]!r} is used twice. Rename one.")
            links[pair[0]] = as_transform(pair[1], f"named_chain: {pair[0]!r}")
        object.__setattr__(self, "transforms", FrozenMap(links))
        self.__post_init__()

    def _stages(self) -> Sequence[Stage]:
        return [_Link(name, tx) for name, tx in self.transforms.items()] or stages_of(identity())

    def __repr__(self) -> str:
        return f"named_chain({', '.join(map(repr, self.transforms.items()))})"


class _Link(Wrapper):
    name: str
    inner: Transform

    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = needs_state = False

    @property
    def stage_name(self) -> str:
        return self.name
