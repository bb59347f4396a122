"""The base of everything that is compared, hashed and printed by its fields."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

import numpy as np

from gradtx.core import fields


@dataclass_transform(
    frozen_default=True,
    field_specifiers=(
        fields.checked,
        fields.rate,
        fields.decay_rate,
        fields.momentum_rate,
        fields.non_negative,
        fields.limit,
        fields.starting_value,
        fields.slot_dtype,
        fields.selector,
    ),
)
class Value:
    """Each subclass is a frozen dataclass that checks its fields as it is built."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, repr=False, init="__init__" not in vars(cls))(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check = (
                fields.as_flag if isinstance(field.default, bool) else field.metadata.get("check")
            )
            if check:
                value = check(getattr(self, field.name), f"{type(self).__name__}: {field.name}")
                object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value) is not type(field.default) or value != field.default:
                text = repr(value.name if isinstance(value, np.dtype) else value)
                shown.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"
