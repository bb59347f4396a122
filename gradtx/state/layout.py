"""The parts of a state, and where each one is."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.precision import master_weights
from gradtx.core.catch_up.clock import CLOCK
from gradtx.core.foreign import as_transform
from gradtx.core.nested import Keys
from gradtx.core.slots import Slot
from gradtx.core.slotted import Slotted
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
        yield Part(name, keys, stage, _slots(stage))
        for inner_keys, inner in stage.inners().items():
            yield from parts(inner, (*keys, *inner_keys))


def owner_of(tx: Any, state: Any, caller: str) -> Transform:
    """``tx`` as a transform, once the state is known to be its own."""
    transform = as_transform(tx, f"{caller}: tx")
    for _ in transform.pipeline().walk_with_state(state):
        pass
    return transform


def _slots(stage: Stage) -> Mapping[str, Slot]:
    if isinstance(stage, Slotted):
        return stage.slots()
    if isinstance(stage, MultiSteps):
        return {"acc_grads": Slot(dtype=stage.accumulator_dtype)}
    return {"master": Slot()} if isinstance(stage, master_weights) else {}
