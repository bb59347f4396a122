"""Telling whether an update goes on to another transformation, or to the weights.

Nothing in optax's protocol says which. But a transformation is known by its arguments, so the call
stack shows whether one is waiting for the result.
"""

import traceback
from types import FrameType

import jax

from gradtx.base import dtypes
from gradtx.base.aliases import Params, Updates

_HAND_UPDATES_ON = (
    "optax._src.base",
    "optax.schedules._inject",
    "optax.transforms._accumulation",
    "optax.transforms._conditionality",
    "optax.transforms._masking",
)


def is_inside_a_transformation(caller: FrameType, grads: Updates, params: Params) -> bool:
    """Looks for a call like ``f(grads, state, params)``, except in a wrapper that hands on."""

    def is_an_update(frame: FrameType) -> bool:
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        names = names[1:] if names[:1] == ("self",) else names
        if len(names) != 3 or frame.f_globals.get("__name__") in _HAND_UPDATES_ON:
            return False
        first, _, third = map(frame.f_locals.get, names)
        return third is params and _shapes(first) == _shapes(grads)

    return any(is_an_update(frame) for frame, _ in traceback.walk_stack(caller))


def _shapes(tree: Updates) -> list[tuple[int, ...]]:
    return list(map(dtypes.shape_of, jax.tree.leaves(tree)))
