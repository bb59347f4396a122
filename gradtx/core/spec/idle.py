"""What a stage does to a row that gets no gradient."""

import enum
from typing import Any


class Idle(enum.Enum):
    """What a ``Rule`` does to a row with a zero gradient. Set it as the class's ``when_idle``.

    Attributes:
        UNKNOWN: The default. A chain with such a rule cannot catch up.
        RESTS: A zero gradient gives a zero update, and changes no slot.
        SCALES: It has no slots, and multiplies the update by a number.
        LINEAR: The update and the new slots are linear in the gradient, the slots and the
            parameter, as in momentum and weight decay.
        FADES: A zero gradient gives a zero update, and multiplies each slot by a number.
        COASTS: A zero gradient still gives an update, as in Adam. The rule defines ``idle_end``.
    """

    UNKNOWN = enum.auto()
    RESTS = enum.auto()
    SCALES = enum.auto()
    LINEAR = enum.auto()
    FADES = enum.auto()
    COASTS = enum.auto()
    # For gradtx's own stages.
    _WAKES = enum.auto()  # Gives the row a gradient of zero, so that no later stage sees it idle.
    _WATCHES = enum.auto()  # LINEAR, and leaves the update alone.
    _DELEGATES = enum.auto()  # Does to each leaf just what an inner pipeline does.


INERT = frozenset({Idle.RESTS, Idle.SCALES})
"""The roles of stages to which a row with a zero gradient is the same as no row."""
MOVES = frozenset({Idle.LINEAR, Idle.COASTS})
"""Those of rules that give such a row an update."""
HAS_A_PART = MOVES | {Idle.FADES, Idle._WATCHES}
"""Those of rules that miss something when a row is left out."""


def idle_role(rule: Any) -> Idle:
    """Its ``when_idle``, unless that was declared for an ``apply`` which it overrides."""
    for cls in type(rule).__mro__:
        if isinstance(role := vars(cls).get("when_idle"), Idle):
            return role
        if "apply" in vars(cls):
            break
    return Idle.UNKNOWN
