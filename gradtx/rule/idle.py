"""What a stage does to an idle row: a row that gets no gradient in a step."""

import enum


class Idle(enum.Enum):
    """What a ``Rule`` does to a row whose gradient is zero. Set it as the class's ``when_idle``.

    Sparse gradients skip most rows of a table, and this declaration tells gradtx whether the step
    may skip them too. With ``RESTS`` and ``SCALES`` it always may. With ``LINEAR``, ``FADES`` and
    ``COASTS`` it may under ``TrainState`` or with ``catch_up=True``: a row then makes up the steps
    that it missed later, in closed form. Any other step is dense, unless it is inside ``lazy``.
    ``gradtx.testing.check_contract`` tests the declaration against dense training. A subclass that
    overrides ``apply`` must set it again.

    Attributes:
        UNKNOWN: The default. The step is dense, and a chain with such a rule cannot catch up.
        RESTS: A zero gradient gives a zero update, and changes no slot, as in Adagrad.
        SCALES: The rule has no slots, and multiplies the update by a number, such as a learning
            rate.
        LINEAR: The update and the new slots are linear in the gradient, the slots and the
            parameter, as in momentum and weight decay.
        FADES: A zero gradient gives a zero update, and multiplies each slot by a number, as in RMS
            scaling.
        COASTS: A zero gradient still gives an update, as in Adam. The rule must define
            ``idle_end``.
        _WAKES: Internal. The stage gives idle rows a zero gradient, as ``densify`` does, so no
            later stage sees an idle row.
        _WATCHES: Internal. Like ``LINEAR``, but the update passes through unchanged, as in
            ``params_ema``.
        _DELEGATES: Internal. A wrapper that does to each leaf only what the stages inside it do.

    Examples:
        Row 0 gets one gradient, and then makes up its momentum: 1 + 0.5 + 0.25.

        >>> import jax.numpy as jnp, gradtx
        >>> class Momentum(gradtx.Rule):
        ...     catch_up: bool = True
        ...     when_idle = gradtx.Idle.LINEAR
        ...
        ...     def slots(self):
        ...         return {"trace": gradtx.Slot()}
        ...
        ...     def apply(self, grad, slots, step):
        ...         trace = 0.5 * slots["trace"] + grad
        ...         return trace, {"trace": trace}
        >>> tx, table = Momentum(), jnp.zeros(2)
        >>> state = tx.init(table)
        >>> for row, grad in (0, 1.0), (1, 0.0), (0, 0.0):
        ...     updates, state = tx.update(gradtx.SparseRows([row], [grad], 2), state, table)
        ...     table = gradtx.apply_updates(table, updates)
        >>> print(table[0])
        1.75
    """

    UNKNOWN = enum.auto()
    RESTS = enum.auto()
    SCALES = enum.auto()
    LINEAR = enum.auto()
    FADES = enum.auto()
    COASTS = enum.auto()
    _WAKES = enum.auto()
    _WATCHES = enum.auto()
    _DELEGATES = enum.auto()


INERT = frozenset({Idle.RESTS, Idle.SCALES})
"""Roles for which skipping a row is the same as giving it a zero gradient."""
MOVES_IDLE_ROWS = frozenset({Idle.LINEAR, Idle.COASTS})
"""Roles that update a row even when its gradient is zero."""
NEEDS_CATCH_UP = MOVES_IDLE_ROWS | {Idle.FADES, Idle._WATCHES}
"""Roles for which a skipped row misses an update or a change to its slots."""

FINER_TERMS = "_first_refinement", "_second_refinement"
"""Terms of ``idle_step`` that only ``TrainState`` records. The state of ``catch_up=True`` is a
stored format, which has no rows for them."""


def idle_role(rule: object) -> Idle:
    """Returns the rule's ``when_idle``, or ``UNKNOWN`` if ``apply`` was overridden after it."""
    for cls in type(rule).__mro__:
        if isinstance(role := vars(cls).get("when_idle"), Idle):
            return role
        if "apply" in vars(cls):
            break
    return Idle.UNKNOWN


class CannotCatchUp(ValueError):
    """The steps that a row misses have no closed form. ``reason`` is a clause that says why."""

    def __init__(self, reason: str, way_out: str) -> None:
        super().__init__(reason, way_out)
        self.reason, self.way_out = reason, way_out

    def __str__(self) -> str:
        return f"this chain cannot catch up: {self.reason}.\n  {self.way_out}."
