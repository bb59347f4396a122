"""Stages that keep slots."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any

from gradtx.core.fields import as_state_dtype, checked
from gradtx.core.flow import Flow
from gradtx.core.slots import COUNT, LEAF_COUNTS, OVERRIDES, Slot
from gradtx.core.store import SlotStore, init_slots, slot_keys
from gradtx.core.tunable import Tunable
from gradtx.core.value import Value


class Narrowable(Value):
    """Gives rules and optimizers their ``state_dtype``."""

    _: KW_ONLY
    state_dtype: Any = checked(as_state_dtype, default=None)


class Slotted(Tunable):
    """A stage with arrays for each parameter. A rule over the whole tree reads them itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, slot in self.slots().items():
            if not isinstance(slot, Slot):
                raise TypeError(f"{type(self).__name__}: {name!r} must be a Slot, got {slot!r}.")
            if name in (COUNT, LEAF_COUNTS, OVERRIDES) or name.endswith("_scales"):
                raise ValueError(f"{type(self).__name__}: {name!r} is taken. Rename that slot.")

    @property
    def stored_as(self) -> Any:
        return getattr(self, "state_dtype", None)

    def acts_on(self, flow: Flow) -> Flow:
        for field in dataclasses.fields(self):
            selector = getattr(self, field.name)
            if field.metadata.get("selects") and selector is not None:
                flow = flow.part(flow.select(selector, f"{self.stage_name}: {field.name}"))
        return flow

    def store(self, flow: Flow, state: Any) -> SlotStore:
        return SlotStore(self.slots(), state, flow, self.stage_name, self.stored_as)

    def state_keys(self) -> set[str]:
        keys = slot_keys(self.slots(), self.stored_as)
        return super().state_keys() | ({LEAF_COUNTS, *keys} if keys else set())

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        slots = init_slots(self.slots(), self.acts_on(flow), self.stored_as)
        return {**super().init_stage(flow), **slots}
