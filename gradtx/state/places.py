"""Where each stage sits in an optimizer, which is what tells it from others of its kind."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gradtx.base.paths import Path
from gradtx.combinators.chain import _Link
from gradtx.combinators.partition import partition
from gradtx.core.transformation import Transform
from gradtx.engine.flow import Flow
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Part, Pipeline
from gradtx.engine.stage import Stage

_NUMBERED = re.compile(r"(?:(.*)_)?(\d+)")
_SAME_STATE_WITH_ANY = "state_dtype", "catch_up"


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """A stage's place. For a state whose optimizer is unknown, only ``keys`` is set.

    Attributes:
        keys: The path of the stage's state.
        part: The stage.
        position: Its index among all the optimizer's stages, in the order in which they run.
        labels: The names that ``named_chain`` and ``partition`` give to what is around it.
        wrappers: The stages around it, outermost first.
        neighbours: The stages before and after it in its chain, or ``None`` at an end.
        leaves: The parameters that it acts on, if the parameters are known.
    """

    keys: Keys
    part: Part | None = None
    position: int = 0
    labels: tuple[str, ...] = ()
    wrappers: tuple[Stage, ...] = ()
    neighbours: tuple[Stage | None, Stage | None] = None, None
    leaves: frozenset[Path] = frozenset()

    @property
    def stage(self) -> Stage | None:
        return self.part.stage if self.part else None


class _Part(Part):
    """A part that can key a cache, even if a stage's arguments have no hash."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def places_of(pipeline: Pipeline, flow: Flow | None = None) -> list[Place]:
    """Returns the place of each of ``pipeline.parts()``."""
    places = _places(pipeline, flow, Place(()))
    return [dataclasses.replace(x, position=n) for n, x in enumerate(places)]


def _places(pipeline: Pipeline, flow: Flow | None, outer: Place) -> Iterator[Place]:
    stages = [None, *pipeline.owners.values(), None]
    for n, (name, stage) in enumerate(pipeline.owners.items()):
        keys = (*outer.keys, *pipeline.keys_of(name))
        before, after = (None if x and x.is_clock else x for x in (stages[n], stages[n + 2]))
        yield dataclasses.replace(
            outer,
            keys=keys,
            part=_Part(name, keys, stage),
            neighbours=(before, after),
            leaves=frozenset(stage.acts_on(flow).leaves if flow else ()),
        )
        flows = stage.inner_flows(flow) if flow else {}
        for at, inner in stage.inners().items():
            label = at if isinstance(stage, partition) else (name,) * isinstance(stage, _Link)
            labels, wrappers = outer.labels + label, (*outer.wrappers, stage)
            inside = Place(keys + at, labels=labels, wrappers=wrappers)
            yield from _places(inner, flows.get(at), inside)


def numbered(key: str) -> tuple[str, int]:
    """Splits ``ema_2`` into its kind and its number. An index in optax's tuples has no kind."""
    found = _NUMBERED.fullmatch(key)
    return (found[1] or "", int(found[2])) if found else (key, 1)


def arguments_of(stage: Stage | None) -> tuple[Any, ...] | None:
    """Returns a stage's kind and its own arguments, without the optimizers that it wraps."""
    if stage is None or stage.is_clock:
        return None
    names = (x.name for x in dataclasses.fields(stage.value) if x.name not in _SAME_STATE_WITH_ANY)
    values = (getattr(stage.value, name) for name in names)
    return stage.stage_name, *(x for x in values if not _is_optimizer(x))


def _is_optimizer(value: object) -> bool:
    values = value.values() if isinstance(value, Mapping) else [value]
    return any(isinstance(x, Transform) for x in values)
