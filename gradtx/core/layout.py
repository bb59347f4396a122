"""The parts of a state, and where each one is."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from gradtx.core.catch_up.clock import CLOCK
from gradtx.core.nested import Keys
from gradtx.core.slots import Slot

if TYPE_CHECKING:
    from gradtx.core.transformation import Stage, Transform


@dataclasses.dataclass(frozen=True)
class Part:
    """The entries of one stage, or of a clock, whose ``stage`` is ``None``."""

    name: str
    keys: Keys
    stage: Stage | None
    slots: Mapping[str, Slot]
    """Its trees like the parameters."""


def parts(tx: Transform, at: Keys = ()) -> Iterator[Part]:
    """Each wrapper comes before what it wraps."""
    pipeline = tx.pipeline()
    if pipeline.clock:
        yield Part(CLOCK, (*at, CLOCK), None, pipeline.clock.slots)
    for name, stage in pipeline.stages.items():
        keys = (*at, *pipeline.place(name))
        yield Part(name, keys, stage, stage.slots())
        for inner_keys, inner in stage.inners().items():
            yield from parts(inner, (*keys, *inner_keys))
