"""Choosing the back end for a call, from the argument ``fused``."""

from gradtx.backends.native.availability import Unavailable, check_environment
from gradtx.backends.native.backend import Native
from gradtx.backends.native.build import begin_step
from gradtx.backends.native.choice import required_error
from gradtx.backends.routed import Routed
from gradtx.backends.xla import Xla
from gradtx.base import meshes
from gradtx.base.aliases import PyTree
from gradtx.core.foreign import is_own_update
from gradtx.core.transformation import Transform
from gradtx.engine.backend import Backend
from gradtx.rule.fields import as_flag


def checked_fused(fused: object, caller: str) -> bool | None:
    try:
        return None if fused is None else as_flag(fused, "fused")
    except TypeError:
        raise TypeError(f"{caller}: fused must be None, True or False, got {fused!r}.") from None


def backend_for(tx: Transform, fused: bool | None, arrays: PyTree) -> Backend:
    """Returns the back end for one call on these arrays."""
    xla = Routed() if meshes.is_partitioned(arrays) else Xla()
    if fused is False:
        return xla
    try:
        check_may_fuse(tx, arrays, required=bool(fused))
    except Unavailable as reason:
        if fused:
            raise required_error(str(reason)) from None
        return xla
    return Native(required=bool(fused))


def check_may_fuse(tx: Transform, arrays: PyTree, *, required: bool) -> None:
    """Raises ``Unavailable``, with the reason, if this step cannot use native kernels."""
    check_environment(arrays, required=required)
    if not is_own_update(tx):
        raise Unavailable("the optimizer's update is not gradtx's own")
    begin_step(required=required)
