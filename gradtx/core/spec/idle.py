"""What a stage does to a row that gets no gradient."""

import enum


class Idle(enum.Enum):
    """What a stage does in a step in which a row's gradient is zero."""

    UNKNOWN = enum.auto()
    RESTS = enum.auto()  # Zero in, zero out, and no slot changes.
    WAKES = enum.auto()  # Gives the row a gradient of zero, so that no later stage sees it idle.
    SCALES = enum.auto()  # Multiplies whatever comes by `factor`.
    FADES = enum.auto()  # Zero in, zero out, and the slots change as `idle` says.
    COASTS = enum.auto()  # The slots change as `idle` says, and give the movement `drift`.
    DECAYS = enum.auto()  # Adds the weights times `factor`.
    WATCHES = enum.auto()  # Leaves the update alone, and its slots follow the weights.
    DELEGATES = enum.auto()  # Does to each leaf just what an inner pipeline does.


HAS_A_PART = frozenset({Idle.FADES, Idle.COASTS, Idle.DECAYS, Idle.WATCHES})
"""The roles of rules that take part in catch-up only with ``catch_up=True``."""
